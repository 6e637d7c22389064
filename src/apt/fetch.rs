//! Finding and downloading locked packages. The lock names the distribution's archives only by
//! role, so their addresses come from this machine and the base.

use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};

use super::plan::{Archive, Deb, Plan, Role};
use super::sources::SourceFiles;
use crate::http::Download;
use crate::layer::{Layer, Tree};
use crate::machine::Machine;
use crate::sandbox::Job;
use crate::store::PARALLEL_TRANSFERS;
use crate::util::{Problem, WebUrl, parallel};

/// Brings the plan's packages into the store. `layers` and `tree` are the base's.
pub fn fetch(machine: &Machine, plan: &Plan, layers: &[Layer], tree: &Tree) -> Result<()> {
    let missing: Vec<_> = plan.packages.iter().filter(|deb| !machine.store.has(&deb.blob())).collect();
    let files = [SourceFiles::of_image(machine.store, tree)?, SourceFiles::of_host()];
    let finder = Finder { machine, layers, files, base_config: OnceLock::new() };
    parallel::map(PARALLEL_TRANSFERS, &missing, |deb| {
        finder.fetch(deb, plan.snapshot.as_deref()).with_context(|| format!("cannot get {} {}", deb.name, deb.version))
    })?;
    Ok(())
}

pub fn download(machine: &Machine, deb: &Deb, archive: &WebUrl) -> Result<()> {
    let label = format!("{} {}", deb.name, deb.version);
    let download = Download { label: &label, digest: Some(deb.sha256), size: Some(deb.size) };
    download.get(&machine.http, machine.store, &archive.below(&deb.file)?).map(drop)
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

impl Finder<'_> {
    fn fetch(&self, deb: &Deb, snapshot: Option<&str>) -> Result<()> {
        self.machine.http.require_network()?;
        let role = match &deb.from {
            Archive::Url(url) => return download(self.machine, deb, url),
            Archive::Role(role) => *role,
        };
        let mut failures = Vec::new();
        let mut attempt = |url: &WebUrl| {
            download(self.machine, deb, url).map_err(|error| failures.push(format!("{error:#}"))).is_ok()
        };
        if self.archives(role).iter().any(&mut attempt) {
            return Ok(());
        }
        // Archives drop a version once it is superseded.
        match snapshot.and_then(|time| self.snapshot(role, time)) {
            Some(url) if attempt(&url) => return Ok(()),
            Some(_) => {}
            None => failures.push("no snapshot service is known for it".into()),
        }
        bail!(Problem::failed(format!("the {role} archive does not have it:\n    {}", failures.join("\n    "))).hint(
            format!(
                "run `mlimg lock MANIFEST --upgrade {}`, or set `{role}` under [archives] or [snapshots] in mlimg's settings",
                deb.name
            )
        ))
    }

    fn archives(&self, role: Role) -> Vec<WebUrl> {
        if let Some(url) = self.machine.settings.archives.get(&role.to_string()) {
            return vec![url.clone()];
        }
        let mut urls = Vec::new();
        for source in self.files.iter().flat_map(SourceFiles::sources) {
            if source.role == Some(role) && !urls.contains(&source.url) {
                urls.push(source.url);
            }
        }
        urls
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
        let base_config = || {
            let dump = || self.machine.sandbox.output(self.layers, &Job::new(["apt-config", "dump"]))?.text();
            self.base_config.get_or_init(|| dump().unwrap_or_default()).as_str()
        };
        if let Some(template) = config_value(host_config(), key).or_else(|| config_value(base_config(), key)) {
            return WebUrl::foreign(&template.replace("@SNAPSHOTID@", time)).ok();
        }
        // Before apt knew of snapshots, Debian's images named theirs in a comment in the sources.
        let marker = format!("/archive/{role}/");
        let mut words = self.files.iter().flat_map(|files| &files.0).flat_map(|(_, text)| text.split_whitespace());
        words.find_map(|word| WebUrl::foreign(&format!("{}{marker}{time}", word.split_once(&marker)?.0)).ok())
    }
}
