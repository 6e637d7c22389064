//! What verification saw.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use crate::machine::gpu::Release;
use crate::machine::gpu::diagnosis::remedy;
use crate::machine::gpu::facts::Gpu;
use crate::machine::sandbox::Output;
use crate::platform::store::Digest;
use crate::report::{Finding, Problem, Status, progress::Task};
use crate::text;

const LONGEST_LOG: usize = 1 << 16;

/// By a command's exit code.
pub fn finding(output: &Output) -> Result<Finding> {
    let stdout = output.text()?;
    let log = text::redact(format!("{stdout}\n{}", output.stderr).trim());
    let (said, log) =
        (text::tail(&log, 12), log[log.ceil_char_boundary(log.len().saturating_sub(LONGEST_LOG))..].to_owned());
    let finding = match output.code {
        Some(0) => Finding::passed(stdout.lines().next().unwrap_or_default()),
        Some(code) => {
            Finding { hint: remedy(&said).map(str::to_owned), ..Finding::failed(format!("exit code {code}\n{said}")) }
        }
        None => Finding::failed(format!("it ran out of time\n{said}"))
            .hint("if it is only slow, raise --timeout, or `timeout` in [verify]"),
    };
    Ok(Finding { log, ..finding })
}

#[derive(Debug, derive_more::Display)]
#[display("the image has no /bin/sh")]
pub struct NoShell;

impl std::error::Error for NoShell {}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    #[serde(flatten)]
    pub finding: Finding,
    pub seconds: f64,
}

#[derive(Debug, Default, Serialize)]
pub struct Checks(pub Vec<Check>);

impl Checks {
    /// Returns whether it passed. One that cannot be carried out has failed, unless the machine is to blame.
    pub fn add(&mut self, name: &str, find: impl FnOnce() -> Result<Finding>) -> Result<bool> {
        let (started, _task) = (Instant::now(), Task::start(&format!("Checking {name}"), None));
        let finding = match find() {
            Err(error) if Problem::is_the_machines(&error) => {
                return Err(error);
            }
            Err(error) if error.is::<NoShell>() => Finding::not_run(NoShell.to_string()),
            result => result.unwrap_or_else(|error| Finding::of_error(&error)),
        };
        let has_passed = finding.has_passed();
        self.0.push(Check { name: name.to_owned(), finding, seconds: started.elapsed().as_secs_f64() });
        Ok(has_passed)
    }

    pub fn count(&self, status: Status) -> usize {
        self.0.iter().filter(|check| check.finding.status == status).count()
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub name: String,
    /// Unknown only from inside the image.
    pub digest: Option<Digest>,
    pub runtime: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub gpus: Vec<Gpu>,
    pub driver: Option<Release>,
    /// No check that ran has failed.
    pub ok: bool,
    pub checks: Checks,
}
