//! What the user lets steps have and do in this run. A lock cannot grant any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStringExt;
use std::sync::Mutex;

use crate::util::held;

#[derive(Default)]
pub struct Grants {
    /// From `--secret`, by ID.
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// The variables of the environment that a manifest on this machine names as secrets.
    pub variables: Mutex<BTreeSet<String>>,
    /// The hosts whose logins steps are lent.
    pub logins: Vec<String>,
    /// Whether a step's 127.0.0.1 is this machine's.
    pub host_network: bool,
    /// Whether a step may give other files than its lock pins.
    pub allows_other_digest: bool,
}

impl Grants {
    pub fn secret(&self, name: &str) -> Option<Vec<u8>> {
        let from_variable = || std::env::var_os(name).filter(|_| held(&self.variables).contains(name));
        self.secrets.get(name).cloned().or_else(|| from_variable().map(OsStringExt::into_vec))
    }
}
