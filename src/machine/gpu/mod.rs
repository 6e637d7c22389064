//! NVIDIA GPUs: finding them, giving them to the sandbox, and whether an image suits them.

mod cdi;
pub mod diagnosis;
pub mod facts;
mod host;
pub mod libraries;
pub mod rules;
mod selection;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;

use crate::machine::sandbox::{Job, Mount};
use crate::platform::settings::Settings;
pub use facts::{Architecture, Precision, Release};
pub use selection::Selection;

/// What a container needs from the host to use its GPUs.
#[derive(Debug, Default)]
pub struct Access {
    /// Where this was found, for a person.
    pub origin: String,
    mounts: Vec<Mount>,
    environment: BTreeMap<String, String>,
    /// Each link's target, and its place.
    links: Vec<(String, String)>,
    /// Folders for the loader's cache.
    libraries: Vec<String>,
    groups: Vec<u32>,
}

impl Access {
    /// Exits 3 if the machine has no GPU.
    pub fn find(settings: &Settings, selection: &Selection) -> Result<Self> {
        let usual = ["/etc/cdi", "/var/run/cdi"].map(PathBuf::from);
        cdi::find(settings.cdi.as_deref().unwrap_or(&usual), selection)?
            .map_or_else(|| host::find(settings.driver_root.as_deref(), selection), Ok)
    }

    fn device(&mut self, source: PathBuf, target: PathBuf) {
        let closed = source.metadata().ok().filter(|status| status.mode() & 0o066 == 0o060);
        self.groups.extend(closed.map(|status| status.gid()));
        self.mounts.push(Mount { source, target, writable: true });
    }

    pub fn give_to(&self, job: Job) -> Job {
        let mut job = job.with_variables(self.environment.clone());
        job.mounts.extend(self.mounts.iter().cloned());
        job.user.iter_mut().for_each(|user| user.groups.extend(&self.groups));
        let release = self.mounts.iter().find_map(|mount| {
            mount.target.file_name()?.to_str()?.strip_prefix("libcuda.so.").filter(|rest| rest.contains('.'))
        });
        let branch = release.and_then(|release| release.split('.').next()).unwrap_or_default();
        let start =
            ["/bin/sh", "-c", include_str!("setup.sh"), "setup", branch, &self.libraries.join("\n")].map(str::to_owned);
        job.setup = start
            .into_iter()
            .chain(self.links.iter().flat_map(|(target, place)| [target.clone(), place.clone()]))
            .collect();
        job
    }
}
