//! What the user lets steps have and do in this run. A lock cannot grant any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::net::IpAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::machine::sandbox::{Limit, Resource};
use crate::platform::store::Digest;
use crate::report::Problem;

/// As in BuildKit.
const LARGEST_SECRET: u64 = 500 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Grants {
    /// From `--secret`, by ID.
    pub secrets: BTreeMap<String, Vec<u8>>,

    /// The hosts whose logins steps are lent.
    pub logins: Vec<String>,
    /// From `--ssh`, by ID: the key files or the agent's socket. With none, it is what this machine's `ssh` uses.
    pub ssh: BTreeMap<String, Vec<PathBuf>>,
    /// Whether a step's 127.0.0.1 is this machine's.
    pub host_network: bool,
    /// From `--add-host`, by name.
    pub hosts: BTreeMap<String, Host>,
    /// The soft and the hard one of each.
    pub limits: BTreeMap<Resource, (Limit, Limit)>,
    pub shared_memory: Option<u64>,
    pub reruns: Reruns,
    /// Whether a step may give other files than its lock pins.
    pub allows_other_digest: bool,
    /// Whether a step that fails opens a shell.
    pub debug_shell: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Host {
    At(IpAddr),
    ThisMachine,
}

/// The steps that run even if their results are known.
#[derive(Clone, Serialize, Deserialize)]
pub enum Reruns {
    All,
    OfStages(BTreeSet<String>),
}

impl Default for Reruns {
    fn default() -> Self {
        Self::OfStages(BTreeSet::new())
    }
}

impl Reruns {
    pub fn has_any(&self) -> bool {
        self.has(None)
    }

    /// A step has no `stage` if its Dockerfile has only one.
    pub fn has(&self, stage: Option<&str>) -> bool {
        match (self, stage) {
            (Self::All, _) => true,
            (Self::OfStages(stages), None) => !stages.is_empty(),
            (Self::OfStages(stages), Some(stage)) => stages.contains(stage),
        }
    }
}

impl Grants {
    /// `variables` are those of the environment that a manifest on this machine names as secrets.
    pub fn secret(&self, name: &str, variables: &BTreeSet<String>) -> Option<Vec<u8>> {
        let from_variable = || std::env::var_os(name).filter(|_| variables.contains(name));
        self.secrets.get(name).cloned().or_else(|| from_variable().map(OsStringExt::into_vec))
    }

    /// With no lock, a step runs again after a change to these, as in Docker.
    pub fn digest_of_limits(&self) -> Digest {
        Digest::of(format!("{:?} {:?}", self.limits, self.shared_memory))
    }

    /// Where the proxy finds the `hosts`.
    pub fn addresses(&self) -> BTreeMap<String, IpAddr> {
        let address_of = |host: &Host| match host {
            Host::At(address) => *address,
            Host::ThisMachine => std::net::Ipv4Addr::LOCALHOST.into(),
        };
        self.hosts.iter().map(|(name, host)| (name.clone(), address_of(host))).collect()
    }
}

/// `paths` is what follows the ID in `--ssh ID=KEY,KEY`.
pub fn ssh_keys(id: &str, paths: &str) -> Result<(String, Vec<PathBuf>)> {
    let found = paths.split(',').filter(|path| !path.is_empty()).map(fs_err::canonicalize).collect::<Result<_, _>>();
    Ok((id.to_owned(), found.map_err(|error| Problem::usage(format!("--ssh {id}: {error}")))?))
}

/// Where a secret's value comes from.
pub enum Secret<'a> {
    File(&'a Path),
    Variable(&'a str),
    Empty,
}

impl Secret<'_> {
    pub fn read(&self, id: &str) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        match self {
            Self::File(path) => {
                let read =
                    fs_err::File::open(path).and_then(|file| file.take(LARGEST_SECRET + 1).read_to_end(&mut value));
                read.map_err(|error| Problem::usage(format!("the secret {id}: {error}")))?;
            }
            Self::Variable(name) => {
                let missing = || Problem::usage(format!("the secret {id} needs the variable {name}"));
                value = std::env::var_os(name).ok_or_else(missing)?.into_vec();
            }
            Self::Empty => {}
        }
        if value.len() as u64 > LARGEST_SECRET {
            bail!(Problem::usage(format!("the secret {id} has more than {} KiB", LARGEST_SECRET >> 10)));
        }
        Ok(value)
    }
}
