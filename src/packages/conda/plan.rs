//! What the lock records of conda packages, and fetching them by that record.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use rattler_conda_types::PackageRecord;
use serde::{Deserialize, Serialize};

use super::Channel;
use super::repodata::Repodata;
use crate::machine::Machine;
use crate::platform::http::Download;
use crate::platform::store::{Blob, Digest, PARALLEL_TRANSFERS, bare_digest};
use crate::platform::{WebUrl, held, parallel};
use crate::text::{AbsolutePath, is_default};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Plan {
    pub prefix: AbsolutePath,
    /// Where packages for any Python go, relative to the prefix.
    pub site_packages: Option<String>,
    /// Whether those packages are compiled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytecode: bool,
    /// The packages with a post-link script, in the order of installing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub post_link: Vec<String>,
    /// What the solver was told of the machine.
    #[serde(default, rename = "virtual", skip_serializing_if = "is_default")]
    pub virtual_packages: BTreeMap<String, String>,
    /// The base's packages that go, each with its `VERSION-BUILD`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub removed: BTreeMap<String, String>,
    /// Where a folder really is that one package writes to and another makes a link.
    #[serde(default, skip_serializing_if = "is_default")]
    pub linked_folders: BTreeMap<String, String>,
    /// What activating the environment sets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    #[serde(default, rename = "package", skip_serializing_if = "is_default")]
    pub packages: Vec<Pin>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Pin {
    pub name: String,
    pub version: String,
    pub build: String,
    pub channel: Channel,
    pub subdir: String,
    pub file: String,
    #[serde(serialize_with = "bare_digest")]
    pub sha256: Digest,
    pub size: u64,
    pub license: Option<String>,
    /// The paths that a package installed after it has too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub yields: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub required_by: Vec<String>,
}

impl Plan {
    /// Whether something runs once the packages are in place.
    pub fn runs_commands(&self) -> bool {
        self.bytecode || !self.post_link.is_empty()
    }
}

impl Pin {
    /// Downloads the file if the record lacks its hash or size.
    pub fn of(machine: &Machine, record: &PackageRecord, channel: Channel, file: String) -> Result<Self> {
        let stated = record.sha256.map(|hash| Digest::from_bytes(hash.into()));
        let blob = match stated.zip(record.size) {
            Some((digest, size)) => Blob { digest, size },
            None => {
                download(machine, &channel, &record.subdir, &Download { label: &file, digest: stated, size: None })?
            }
        };
        Ok(Self {
            name: record.name.as_normalized().to_owned(),
            version: record.version.to_string(),
            build: record.build.to_string(),
            channel,
            subdir: record.subdir.clone(),
            file,
            sha256: blob.digest,
            size: blob.size,
            license: record.license.clone(),
            yields: Vec::new(),
            required_by: Vec::new(),
        })
    }

    pub fn blob(&self) -> Blob {
        Blob { digest: self.sha256, size: self.size }
    }

    pub fn stem(&self) -> String {
        format!("{}-{}-{}", self.name, self.version, self.build)
    }

    pub fn fetch(&self, machine: &Machine) -> Result<()> {
        if !machine.store.has(&self.blob()) {
            let wanted = Download { label: &self.file, digest: Some(self.sha256), size: Some(self.size) };
            download(machine, &self.channel, &self.subdir, &wanted)
                .with_context(|| format!("cannot get {} {}", self.name, self.version))?;
        }
        Ok(())
    }
}

fn download(machine: &Machine, channel: &Channel, subdir: &str, file: &Download) -> Result<Blob> {
    let path = format!("{subdir}/{}", file.label);
    ensure!(!path.contains(".."), "{path} leads out of its channel");
    machine.http.require_network()?;
    let get = |url| file.get(&machine.http, machine.store, &url);
    get(channel.address(&machine.settings)?.below(&path)?).or_else(|error| match moved(machine, channel, subdir) {
        Some(folder) => get(folder.below(file.label)?),
        None => Err(error),
    })
}

/// Where a channel says that its files are. It is asked here and not locked, as a mirror has another answer.
fn moved(machine: &Machine, channel: &Channel, subdir: &str) -> Option<WebUrl> {
    static KNOWN: Mutex<BTreeMap<String, Option<WebUrl>>> = Mutex::new(BTreeMap::new());
    let ask = || Repodata::fetch(machine, channel, subdir).ok()??.base_url;
    held(&KNOWN).entry(format!("{channel}/{subdir}")).or_insert_with(ask).clone()
}

pub fn fetch_all(machine: &Machine, pins: &[Pin]) -> Result<()> {
    let mut pins = Vec::from_iter(pins);
    pins.sort_by_key(|pin| std::cmp::Reverse(pin.size));
    parallel::map(PARALLEL_TRANSFERS, &pins, |pin| pin.fetch(machine)).map(drop)
}
