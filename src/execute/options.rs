//! What one build may do, beyond what its graph says.

use std::collections::BTreeSet;

use super::assembly::Listeners;
use crate::platform::store::Digest;

#[derive(Clone, Default)]
pub struct Options {
    pub network: Network,
    /// The variables of the environment that steps may take as secrets.
    pub secret_variables: BTreeSet<String>,
    /// Texts that no file beside a lock may hold.
    pub private_values: Vec<String>,
    pub listeners: Listeners,
}

/// What a step gets for a request that its pins lack.
///
/// What was done under the same `attempt` is used again, so that a failure costs no earlier step's run.
#[derive(Clone, Copy, Default)]
pub enum Network {
    /// Nothing, and the build fails.
    #[default]
    Closed,
    /// The server's answer, and no lock will have it. A step's result is then used for as long as its key stays.
    Open,
    /// The server's answer, for a lock that pins it whole. The step is proven at once.
    Recorded { attempt: Digest },
    /// The server's answer, for a lock that will have it cut.
    Discovering { attempt: Digest, earlier_results: EarlierResults },
    /// Nothing. Each step that has no proof gets one, by comparing it with its first run.
    Proving { attempt: Digest },
}

/// Whether what an earlier build made of an unproven step counts as its first run.
#[derive(Clone, Copy, PartialEq)]
pub enum EarlierResults {
    Taken,
    Ignored,
}
