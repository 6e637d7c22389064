//! The files in which two runs of a step differ.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::oci::layer::{Layer, Listed, list};
use crate::platform::store::Store;

/// What one run has put into its layer, by path.
pub struct Files(pub BTreeMap<String, Listed>);

impl Files {
    pub fn of(store: &Store, layer: Option<Layer>) -> Result<Self> {
        let listing = layer.map(|layer| list(store, &layer)).transpose()?.unwrap_or_default();
        Ok(Self(listing.into_iter().map(|listed| (listed.path.clone(), listed)).collect()))
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    /// Extended attributes are not compared.
    pub fn differing_from(&self, other: &Self) -> BTreeSet<String> {
        let all = self.0.keys().chain(other.0.keys());
        all.filter(|path| self.0.get(*path) != other.0.get(*path)).cloned().collect()
    }
}

/// Empty for a path at the root.
pub fn parent_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}
