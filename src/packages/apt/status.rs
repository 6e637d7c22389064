//! dpkg's record of what is installed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use deb822_fast::Deb822;

pub struct Installed {
    pub version: String,
    pub architecture: String,
    /// The name and version of its source package, by which advisories go.
    pub source: (String, String),
    pub is_held: bool,
    pub is_configured: bool,
}

/// Reads /var/lib/dpkg/status. A package of a foreign architecture is `name:architecture`.
pub fn installed(status: &str, architecture: &str) -> Result<BTreeMap<String, Installed>> {
    let paragraphs: Deb822 = status.parse().context("dpkg's status file is damaged")?;
    let packages = paragraphs.iter().filter_map(|paragraph| {
        let (name, status) = (paragraph.get("Package")?, paragraph.get("Status")?);
        let state = status.rsplit(' ').next().filter(|state| !matches!(*state, "not-installed" | "config-files"))?;
        let version = paragraph.get("Version")?.to_owned();
        let mut source = paragraph.get("Source").unwrap_or(name).split([' ', '(', ')']).filter(|it| !it.is_empty());
        let source = (source.next().unwrap_or(name).to_owned(), source.next().unwrap_or(&version).to_owned());
        let name = match paragraph.get("Architecture") {
            Some(other) if other != "all" && other != architecture => format!("{name}:{other}"),
            _ => name.to_owned(),
        };
        let architecture = paragraph.get("Architecture").unwrap_or("all").to_owned();
        let (is_held, is_configured) = (status.starts_with("hold"), state == "installed");
        Some((name, Installed { version, architecture, source, is_held, is_configured }))
    });
    Ok(packages.collect())
}
