//! Which sources a base, or a release to bootstrap, gets on this machine.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::plan::Role;
use super::sources::{Source, SourceFiles, Trust};
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::oci::layer::Tree;
use crate::platform::store::PARALLEL_TRANSFERS;
use crate::platform::{WebUrl, parallel};
use crate::report::Problem;

const DEBIAN_SUITES: &[&str] =
    &["bullseye", "bookworm", "trixie", "forky", "duke", "sid", "oldstable", "stable", "testing", "unstable"];

/// The base's sources. One that has none, such as a bootstrapped one, gets those of its release.
pub fn base_sources(machine: &Machine, tree: &Tree, platform: Platform) -> Result<Vec<Source>> {
    let mut sources = SourceFiles::of_image(machine, tree)?.sources(platform);
    if sources.is_empty()
        && let Some(suite) = tree.read_text(machine.store, "etc/os-release")?.as_deref().and_then(codename)
    {
        return Release { suite, mirror: None, keyring: None }.sources(machine, platform);
    }
    for source in &mut sources {
        if let Some(url) = source.role.and_then(|role| machine.settings.archives.get(&role.to_string())) {
            source.url = url.clone();
        }
    }
    parallel::map(PARALLEL_TRANSFERS, &sources, |source| Ok(by_origin(machine, source)))
}

/// With the role that its release file claims, where that names an origin. apt checks the file's signature before
/// any package is taken, and the lock has each package's hash.
fn by_origin(machine: &Machine, source: &Source) -> Source {
    let url =
        source.url.below(&format!("dists/{}/InRelease", source.suite)).ok().filter(|_| !source.suite.ends_with('/'));
    let release = url.and_then(|url| machine.http.bytes(&url).ok()).unwrap_or_default();
    let release = String::from_utf8_lossy(&release);
    let field = |name| release.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let role = match field("Origin:") {
        None => source.role,
        Some("Ubuntu") if source.role == Some(Role::UbuntuPorts) => source.role,
        Some(origin) => Role::claimed_by(origin, field("Label:")),
    };
    Source { role, ..source.clone() }
}

/// By role, as the settings have them: those of this machine's apt, where the settings name none.
pub fn archives_of_machine(machine: &Machine) -> BTreeMap<String, WebUrl> {
    let mut archives = machine.settings.archives.clone();
    for source in SourceFiles::of_host(&machine.http).sources(Platform::HOST) {
        if let Some(role) = source.role {
            archives.entry(role.to_string()).or_insert(source.url);
        }
    }
    archives
}

fn codename(os_release: &str) -> Option<String> {
    // Ubuntu's derivatives give their own name as VERSION_CODENAME.
    let value = |key: &str| os_release.lines().find_map(|line| line.strip_prefix(key));
    Some(value("UBUNTU_CODENAME=").or_else(|| value("VERSION_CODENAME="))?.trim_matches('"').to_owned())
}

/// A release of Debian or Ubuntu.
pub struct Release {
    pub suite: String,
    pub mirror: Option<WebUrl>,
    pub keyring: Option<Trust>,
}

impl Release {
    pub fn host_suite() -> Result<String> {
        let suite = std::fs::read_to_string("/etc/os-release").ok().as_deref().and_then(codename);
        Ok(suite.ok_or_else(|| {
            Problem::machine("this machine is not Debian or Ubuntu")
                .hint("give `suite`, `mirror` and `keyring` in [base]")
        })?)
    }

    /// The release's own suite comes first, then its updates.
    pub fn sources(&self, machine: &Machine, platform: Platform) -> Result<Vec<Source>> {
        let (suite, is_debian) = (&self.suite, DEBIAN_SUITES.contains(&self.suite.as_str()));
        let (role, security, components) = match (is_debian, platform) {
            (true, _) => (Role::Debian, Role::DebianSecurity, &["main"][..]),
            (false, Platform::Amd64) => (Role::Ubuntu, Role::Ubuntu, &["main", "universe"][..]),
            (false, Platform::Arm64) => (Role::UbuntuPorts, Role::UbuntuPorts, &["main", "universe"][..]),
        };
        let trust = self
            .keyring
            .clone()
            .map_or_else(|| host_keyring(if is_debian { "debian" } else { "ubuntu" }, suite), Ok)?;
        if let Some(mirror) = &self.mirror {
            return Ok(vec![Source::new(mirror.clone(), suite, components, trust)]);
        }
        let mut host = SourceFiles::of_host(&machine.http).sources(platform);
        // A company's mirror may be at an address that tells nothing.
        if host.iter().all(|source| source.role.is_none()) && machine.settings.archives.is_empty() {
            host = host.iter().map(|source| by_origin(machine, source)).collect();
        }
        let address = |role: Role| {
            let on_host = || host.iter().find(|source| source.role == Some(role)).map(|source| &source.url);
            machine.settings.archives.get(&role.to_string()).or_else(on_host)
        };
        let source = |role: Role, suite: &str| {
            let url = role.or_else().into_iter().find_map(address)?;
            Some(Source { role: Some(role), ..Source::new(url.clone(), suite, components, trust.clone()) })
        };
        let Some(main) = source(role, suite) else {
            let problem = Problem::machine(format!("this machine's apt has no {role} archive to take {suite} from"));
            bail!(
                problem.hint(format!("give `mirror` in [base], or set `{role}` under [archives] in mlimg's settings"))
            );
        };
        let updates = [source(role, &format!("{suite}-updates")), source(security, &format!("{suite}-security"))];
        let has_updates = !matches!(suite.as_str(), "sid" | "unstable");
        Ok([main].into_iter().chain(updates.into_iter().flatten().filter(|_| has_updates)).collect())
    }
}

fn host_keyring(distribution: &str, suite: &str) -> Result<Trust> {
    let path = format!("/usr/share/keyrings/{distribution}-archive-keyring.gpg");
    Trust::keyring(std::fs::read(&path).map_err(|_| {
        Problem::machine(format!("{path} is missing, so the archive of `{suite}` cannot be checked")).hint(format!(
            "check the suite's name, then install {distribution}'s archive keyring or give `keyring` in [base]"
        ))
    })?)
}
