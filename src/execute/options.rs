//! What one build may do, beyond what its graph says.

use std::collections::BTreeSet;

use super::assembly::Listeners;
use crate::platform::store::Digest;

#[derive(Clone, Default)]
pub struct Options {
    pub network: Network,
    /// The variables of the environment that steps may take as secrets.
    pub secret_variables: BTreeSet<String>,
    pub listeners: Listeners,
}

/// What a step gets for a request that its pins lack.
#[derive(Clone, Copy, Default)]
pub enum Network {
    /// Nothing, and the build fails.
    #[default]
    Closed,
    /// The server's answer, and no lock will have it. A step's result is then used for as long as its key stays.
    Open,
    /// The server's answer, for a lock.
    Recorded {
        /// What was recorded under the same number is used again, so that a failure costs no earlier step's recording.
        attempt: Digest,
        proving: Proving,
    },
}

/// Which of the steps that have no proof for their keys are run a second time, to get one.
#[derive(Clone, Copy, PartialEq)]
pub enum Proving {
    /// The lock will be written only if there are any of those.
    ThoseWithNewRequests,
    All,
    /// The same, and what an earlier build made of such a step is not taken for its first run.
    AllAfresh,
}
