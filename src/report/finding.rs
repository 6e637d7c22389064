//! The result of one check.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Passed,
    Failed,
    NotRun,
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub status: Status,
    pub detail: String,
    pub warnings: Vec<String>,
    pub hint: Option<String>,
    /// The end of what its command printed.
    pub log: String,
}

impl Finding {
    fn new(status: Status, detail: String) -> Self {
        Self { status, detail, warnings: Vec::new(), hint: None, log: String::new() }
    }

    pub fn passed(detail: impl Into<String>) -> Self {
        Self::new(Status::Passed, detail.into())
    }

    pub fn failed(detail: impl Into<String>) -> Self {
        Self::new(Status::Failed, detail.into())
    }

    pub fn of_error(error: &anyhow::Error) -> Self {
        Self { hint: super::Problem::of(error).hint, ..Self::failed(format!("{error:#}")) }
    }

    pub fn not_run(reason: impl Into<String>) -> Self {
        Self::new(Status::NotRun, reason.into())
    }

    /// Fails with the faults, if there are any.
    pub fn unless(faults: Vec<String>, detail: String) -> Self {
        if faults.is_empty() { Self::passed(detail) } else { Self::failed(faults.join("\n")) }
    }

    pub fn has_passed(&self) -> bool {
        self.status == Status::Passed
    }

    /// The remedy, should this be a failure.
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: (self.status == Status::Failed).then(|| hint.into()), ..self }
    }

    pub fn warning(mut self, warnings: impl IntoIterator<Item = String>) -> Self {
        self.warnings.extend(warnings);
        self
    }
}
