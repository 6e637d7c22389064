//! What to run in the sandbox, and with what.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::caches::Caches;
use super::forbidden::Forbidden;
use super::trust::Certificate;
use crate::format::{BUILD_VARIABLES, EPOCH, Format};
use crate::oci::image::DEFAULT_PATH;

/// Where a job's input folder appears. It is on the sandbox's own /dev, so it leaves no trace.
pub const INPUTS: &str = "/dev/.mlimg";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub workdir: Option<String>,
    /// Root, if there is none.
    pub user: Option<Identity>,
    /// The host's network. Otherwise there is only a loopback device.
    pub network: bool,
    /// Where to hand out a [`super::Port`] on that device.
    pub port: Option<PathBuf>,
    /// Shows the host's /sys and gives `localhost` an address, as a container runtime would. A
    /// build does without, and has no address randomisation either.
    pub like_a_container: bool,
    /// Folders laid over the layers. Like those, they are writable and stay as they are.
    pub overlays: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    /// Folders to keep in memory, with programs allowed in them.
    pub tmpfs: Vec<String>,
    /// A command that root runs first, once everything is mounted.
    pub setup: Vec<String>,
    pub limits: BTreeMap<Resource, Limit>,
    /// For those of `limits` whose soft one is lower.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub soft_limits: BTreeMap<Resource, Limit>,
    pub shared_memory: Option<u64>,
    pub timeout: Option<Duration>,
    /// Goes with `port`. Without it, only programs that heed the proxy's variables reach that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interception: Option<Interception>,
    /// Contents that are shown, from memory, in place of those of files that exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secret_files: Vec<(PathBuf, Vec<u8>)>,
    /// Folders that take the place of the image's, and their owners and modes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caches: Vec<Mount>,
    /// Paths of the image that still show, though they are inside those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inside_caches: Vec<PathBuf>,
    /// The targets of those that get each file which they hide and lack.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seeded_caches: Vec<PathBuf>,
    /// Files that have these times while it runs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub renewed: Vec<(String, SystemTime)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Interception {
    pub authority: Certificate,
    /// The files of trusted certificates that get the authority whenever they exist.
    pub bundles: Vec<PathBuf>,
    pub host_ports: HostPorts,
    /// For a machine on which connections cannot be intercepted.
    pub proxy_variables: BTreeMap<String, String>,
}

/// The ports of 127.0.0.1 that lead to the proxy too, while the job has no server of its own there.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum HostPorts {
    All,
    Only(BTreeSet<u16>),
}

impl HostPorts {
    pub fn has(&self, port: u16) -> bool {
        match self {
            Self::All => true,
            Self::Only(ports) => ports.contains(&port),
        }
    }
}

impl Job {
    /// A job with the fixed environment of a build.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let epoch = EPOCH.to_string();
        let environment = BUILD_VARIABLES.into_iter().chain([("PATH", DEFAULT_PATH), ("SOURCE_DATE_EPOCH", &epoch)]);
        Self::default().running(command).with_variables(environment.map(|(name, value)| (name.into(), value.into())))
    }

    pub fn running(&self, command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: command.into_iter().map(Into::into).collect(), ..self.clone() }
    }

    pub fn with_variables(mut self, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        self.environment.extend(variables);
        self
    }

    /// The size of /dev/shm in bytes.
    pub fn shared_memory_size(&self) -> u64 {
        self.shared_memory.unwrap_or(1 << 30)
    }

    /// Shows `folder` at [`INPUTS`].
    pub fn with_inputs(mut self, folder: impl Into<PathBuf>, writable: bool) -> Self {
        self.mounts.push(Mount { source: folder.into(), target: INPUTS.into(), writable });
        self
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Capture {
    /// All the files, not just those that the job changed.
    pub everything: bool,
    /// Where to put the files, as their layer would be unpacked. No layer is made then, and the large files are
    /// searched for what is `forbidden` only when the folder is taken in.
    pub folder: Option<PathBuf>,
    /// Folders that are left out, whatever happened to them.
    pub skip: Vec<PathBuf>,
    pub format: Format,
    pub leaves_out: LeftOut,
    /// Whether times are taken out of the files that are known to hold them.
    pub evens_out: bool,
    /// The time of the files that the job changed. With none, all have the time of every other file.
    pub time: Option<u64>,
    /// Whether bytecode that is checked by a hash only because of mlimg's `SOURCE_DATE_EPOCH` is checked by its time.
    pub dates_bytecode: bool,
    /// What takes the place of a machine ID that a package's script has drawn.
    pub machine_id: Option<String>,
    /// The package caches to leave out, unless the image needs them.
    pub caches: Option<Caches>,
    /// In their place in format 2: globs for files and folders that are left out.
    pub cache_globs: Vec<String>,
    pub forbidden: Vec<Forbidden>,
    /// The proxy's. It is taken out of the copies that the job made of bundles, and is forbidden elsewhere.
    pub authority: Option<Certificate>,
}

/// The files that stay out of a layer, beside package caches. The format has the lists.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum LeftOut {
    /// Temporary files, logs, and the keys that each machine must make for itself.
    #[default]
    Scratch,
    /// Only what package managers write that holds a time.
    Traces,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    Core,
    Memlock,
    Nofile,
    Nproc,
    Stack,
}

impl Resource {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn kind(self) -> rustix::process::Resource {
        use rustix::process::Resource as Kind;
        match self {
            Self::Core => Kind::Core,
            Self::Memlock => Kind::Memlock,
            Self::Nofile => Kind::Nofile,
            Self::Nproc => Kind::Nproc,
            Self::Stack => Kind::Stack,
        }
    }
}

/// `None` is no limit.
pub type Limit = Option<u64>;
