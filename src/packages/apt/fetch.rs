//! Finding and downloading locked packages. The lock names the distribution's archives only by
//! role, so their addresses come from this machine and the base.

use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::blocking::Response;
use reqwest::header::HeaderMap;
use serde::{Deserialize, Serialize};

use super::plan::{Archive, Deb, Plan, Role};
use super::sources::SourceFiles;
use crate::machine::Machine;
use crate::machine::sandbox::Job;
use crate::oci::image::Platform;
use crate::oci::layer::{Layer, Tree};
use crate::platform::http::{Download, Http, successful};
use crate::platform::store::{Blob, PARALLEL_TRANSFERS};
use crate::platform::{WebUrl, parallel};
use crate::report::Problem;

/// Brings the plan's packages into the store. `layers` and `tree` are the base's.
pub fn fetch(machine: &Machine, plan: &Plan, layers: &[Layer], tree: &Tree) -> Result<()> {
    let missing: Vec<_> = plan.packages.iter().filter(|deb| !machine.store.has(&deb.blob())).collect();
    let finder = Finder::new(machine, layers, tree)?;
    parallel::map(PARALLEL_TRANSFERS, &missing, |deb| {
        finder.fetch(deb, plan.snapshot.as_deref()).with_context(|| format!("cannot get {} {}", deb.name, deb.version))
    })?;
    Ok(())
}

/// Where a deb is once it has left its archive's pool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InSnapshot {
    pub role: Role,
    /// When the archive had it.
    pub time: String,
    /// Below the archive's root.
    pub file: String,
}

/// `layers` are those of an image whose apt may know the service.
pub fn fetch_from_snapshot(machine: &Machine, layers: &[Layer], place: &InSnapshot, blob: Blob) -> Result<()> {
    let InSnapshot { role, time, file } = place;
    let finder = Finder::new(machine, layers, &Tree::of(machine.store, layers, machine.workers)?)?;
    let archive = finder.snapshot(*role, time);
    let archive = archive.with_context(|| format!("no snapshot service is known; set `{role}` under [snapshots]"))?;
    let url = archive.below(&utf8_percent_encode(file, ESCAPED).to_string())?;
    let download = Download { label: &url.file_name(), digest: Some(blob.digest), size: Some(blob.size) };
    download.run(machine.store, |headers| successful(machine.http.get_patiently(&url, headers)?, &url)).map(drop)
}

pub fn download(machine: &Machine, deb: &Deb, archive: &WebUrl) -> Result<()> {
    download_by(Http::get, machine, deb, archive)
}

/// As apt escapes a file's name. S3 takes a bare plus for a space.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'+').add(b'~').add(b' ').add(b'%').add(b'#').add(b'?');

type Get = fn(&Http, &WebUrl, &HeaderMap) -> Result<Response>;

fn download_by(get: Get, machine: &Machine, deb: &Deb, archive: &WebUrl) -> Result<()> {
    let (label, url) =
        (format!("{} {}", deb.name, deb.version), archive.below(&utf8_percent_encode(&deb.file, ESCAPED).to_string())?);
    let download = Download { label: &label, digest: Some(deb.sha256), size: Some(deb.size) };
    download.run(machine.store, |headers| successful(get(&machine.http, &url, headers)?, &url)).map(drop)
}

/// What `apt-config dump` prints on this machine; nothing if it has no apt.
pub fn host_config() -> &'static str {
    static DUMP: OnceLock<String> = OnceLock::new();
    DUMP.get_or_init(|| {
        let output = Command::new("apt-config").arg("dump").output();
        output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
    })
}

pub fn config_value<'a>(dump: &'a str, key: &str) -> Option<&'a str> {
    dump.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(" \"")?.strip_suffix("\";"))
}

struct Finder<'a> {
    machine: &'a Machine<'a>,
    layers: &'a [Layer],
    files: [SourceFiles; 2],
    base_config: OnceLock<String>,
}

impl<'a> Finder<'a> {
    fn new(machine: &'a Machine<'a>, layers: &'a [Layer], tree: &Tree) -> Result<Self> {
        let files = [SourceFiles::of_image(machine, tree)?, SourceFiles::of_host(&machine.http)];
        Ok(Self { machine, layers, files, base_config: OnceLock::new() })
    }
    fn fetch(&self, deb: &Deb, snapshot: Option<&str>) -> Result<()> {
        self.machine.http.require_network()?;
        let mut failures = Vec::new();
        let mut attempt = |get: Get, url: &WebUrl| {
            download_by(get, self.machine, deb, url).map_err(|error| failures.push(format!("{error:#}"))).is_ok()
        };
        let (places, name, setting) = match &deb.from {
            Archive::Url(url) => (vec![url.clone()], url.to_string(), "a copy of it under [mirrors]".to_owned()),
            Archive::Role(role) => {
                (self.archives(*role), role.to_string(), format!("`{role}` under [archives] or [snapshots]"))
            }
        };
        if places.iter().any(|url| attempt(Http::get, url)) {
            return Ok(());
        }
        // Archives drop a version once it is superseded.
        let snapshot = snapshot.and_then(|time| match &deb.from {
            Archive::Url(url) => self.snapshot_of_host(url, time),
            Archive::Role(role) => self.snapshot(*role, time),
        });
        match snapshot {
            Some(url) if attempt(Http::get_patiently, &url) => return Ok(()),
            Some(_) => {}
            None => failures.push("no snapshot service is known for it".into()),
        }
        bail!(
            Problem::failed(format!("the {name} archive does not have it:\n    {}", failures.join("\n    "))).hint(
                format!("run `mlimg lock MANIFEST --upgrade {}`, or set {setting} in mlimg's settings", deb.name)
            )
        )
    }

    fn archives(&self, role: Role) -> Vec<WebUrl> {
        if let Some(url) = self.machine.settings.archives.get(&role.to_string()) {
            return vec![url.clone()];
        }
        let sources: Vec<_> = self.files.iter().flat_map(|files| files.sources(Platform::HOST)).collect();
        let with_role = |role: Option<Role>| {
            let stated = role.and_then(|role| self.machine.settings.archives.get(&role.to_string()));
            stated.into_iter().chain(sources.iter().filter(move |source| source.role == role).map(|source| &source.url))
        };
        let mut urls: Vec<WebUrl> = Vec::new();
        // Last those whose address tells nothing, which `lock` may have known by their release file.
        for url in role.or_else().into_iter().map(Some).chain([None]).flat_map(with_role) {
            if !urls.contains(url) {
                urls.push(url.clone());
            }
        }
        urls
    }

    /// From this machine's apt, or else the base's.
    fn setting(&self, keys: &[String]) -> Option<&str> {
        let base_config = || {
            let dump = || self.machine.sandbox.output(self.layers, &Job::new(["apt-config", "dump"]))?.text();
            self.base_config.get_or_init(|| dump().unwrap_or_default()).as_str()
        };
        let find = |dump| keys.iter().find_map(|key| config_value(dump, key));
        find(host_config()).or_else(|| find(base_config()))
    }

    /// apt knows the service of a PPA by its host, or by a domain of that.
    fn snapshot_of_host(&self, archive: &WebUrl, time: &str) -> Option<WebUrl> {
        let host = archive.url().host_str()?;
        let names = [host].into_iter().chain(host.match_indices('.').map(|(dot, _)| &host[dot..]));
        let template =
            self.setting(&Vec::from_iter(names.map(|name| format!("Acquire::Snapshots::URI::Host::{name}"))))?;
        WebUrl::foreign(
            &template.replace("@PATH@", archive.url().path().trim_matches('/')).replace("@SNAPSHOTID@", time),
        )
        .ok()
    }

    fn snapshot(&self, role: Role, time: &str) -> Option<WebUrl> {
        if let Some(url) = self.machine.settings.snapshots.get(&role.to_string()) {
            return url.below(time).ok();
        }
        let key = match role {
            Role::Debian => "Acquire::Snapshots::URI::Origin::Debian",
            Role::DebianSecurity => "Acquire::Snapshots::URI::Override::Label::Debian-Security",
            Role::Ubuntu | Role::UbuntuPorts => "Acquire::Snapshots::URI::Origin::Ubuntu",
        };
        if let Some(template) = self.setting(&[key.into()]) {
            return WebUrl::foreign(&template.replace("@SNAPSHOTID@", time)).ok();
        }
        // Before apt knew of snapshots, Debian's images named theirs in a comment in the sources.
        let marker = format!("/archive/{role}/");
        let mut words = self.files.iter().flat_map(|files| &files.0).flat_map(|(_, text)| text.split_whitespace());
        words.find_map(|word| WebUrl::foreign(&format!("{}{marker}{time}", word.split_once(&marker)?.0)).ok())
    }
}
