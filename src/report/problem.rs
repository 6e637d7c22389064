//! An error that carries an exit code and a remedy.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize, derive_more::Display)]
#[display("{message}")]
pub struct Problem {
    pub exit_code: u8,
    pub message: String,
    pub hint: Option<String>,
    /// Whether locking again would mend it.
    pub is_stale: bool,
}

impl Problem {
    /// The job failed.
    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(1, message.into())
    }

    /// The command line, manifest or lockfile is wrong.
    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(2, message.into())
    }

    /// The lock is missing, or does not fit what is to be built.
    pub fn stale(message: impl Into<String>) -> Self {
        Self { is_stale: true, ..Self::usage(message) }
    }

    /// This machine cannot do what was asked.
    pub fn machine(message: impl Into<String>) -> Self {
        Self::new(3, message.into())
    }

    fn new(exit_code: u8, message: String) -> Self {
        Self { exit_code, message, hint: None, is_stale: false }
    }

    /// With the whole chain of causes as its message.
    pub fn of(error: &anyhow::Error) -> Self {
        Self { message: format!("{error:#}"), ..error.downcast_ref().cloned().unwrap_or(Self::failed("")) }
    }

    pub fn is_the_machines(error: &anyhow::Error) -> bool {
        Self::of(error).exit_code == 3
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }
}

impl std::error::Error for Problem {}
