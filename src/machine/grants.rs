//! What the user lets steps have and do in this run. A lock cannot grant any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStringExt;

#[derive(Default)]
pub struct Grants {
    /// From `--secret`, by ID.
    pub secrets: BTreeMap<String, Vec<u8>>,

    /// The hosts whose logins steps are lent.
    pub logins: Vec<String>,
    /// Whether a step's 127.0.0.1 is this machine's.
    pub host_network: bool,
    /// Whether a step may give other files than its lock pins.
    pub allows_other_digest: bool,
    /// Whether a step that fails opens a shell.
    pub debug_shell: bool,
}

impl Grants {
    /// `variables` are those of the environment that a manifest on this machine names as secrets.
    pub fn secret(&self, name: &str, variables: &BTreeSet<String>) -> Option<Vec<u8>> {
        let from_variable = || std::env::var_os(name).filter(|_| variables.contains(name));
        self.secrets.get(name).cloned().or_else(|| from_variable().map(OsStringExt::into_vec))
    }
}
