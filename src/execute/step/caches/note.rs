//! What mlimg knows of the files in a cache.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::oci::layer::Layer;
use crate::platform::store::Digest;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Note {
    /// By command, its last run since the cache was emptied.
    pub runs: BTreeMap<Digest, PastRun>,
    /// The files above the base that those runs have seen, by path.
    pub seen: BTreeMap<String, Seen>,
    /// When the last of those runs ended, in seconds since 1970.
    pub ended: u64,
    /// Whether it has files beside a compiler's cache and the usual tools' downloads.
    pub has_others: bool,
    /// Whether those have been found to save a step a download.
    pub hides_downloads: bool,
    pub has_a_secret: bool,
    /// Set for as long as a step runs.
    pub is_in_use: bool,
    /// Its files, as the shared cache last had them.
    pub shared: Option<Layer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PastRun {
    /// Stands for all that it ran from, if it succeeded.
    pub filling: Option<Digest>,
    pub base: Digest,
    /// Of all the runs of that command, each by a hash of its address.
    pub downloads: BTreeSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Seen {
    pub size: u64,
    pub crc: u32,
    /// When it was first seen with this content, unless the cache is younger than that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<SystemTime>,
}
