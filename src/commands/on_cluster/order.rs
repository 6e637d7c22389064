//! What a Job is told, and what it answers.

use oci_spec::distribution::Reference;
use serde::{Deserialize, Serialize};

use crate::machine::grants::Grants;
use crate::packages::accounts::Replacement;
use crate::platform::store::Digest;
use crate::report::Problem;

/// Its name in the Job's Secret.
pub const FILE: &str = "order.json";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub version: String,
    /// A manifest in the first of `cache_to`. It lists the table of a bundle, and then the blobs of that.
    pub inputs: Digest,
    pub cache_from: Vec<Reference>,
    pub cache_to: Vec<Reference>,
    pub user: Option<Replacement>,
    pub grants: Grants,
}

/// The image's digest.
pub type Outcome = Result<Digest, Problem>;
