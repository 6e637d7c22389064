//! apt's sources files, of an image or of this machine.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use deb822_fast::Deb822;

use super::plan::{Archive, Role};
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::oci::layer::Tree;
use crate::platform::http::Http;
use crate::platform::{WebUrl, files};

pub(super) const SNAPSHOT: &str = "Snapshot";

/// As a `.list` file and a `.sources` file spell each.
const OPTIONS: [(&str, &str); 12] = [
    ("arch", "Architectures"),
    ("arch+", "Architectures-Add"),
    ("arch-", "Architectures-Remove"),
    ("allow-insecure", "Allow-Insecure"),
    ("allow-weak", "Allow-Weak"),
    ("allow-downgrade-to-insecure", "Allow-Downgrade-To-Insecure"),
    ("check-valid-until", "Check-Valid-Until"),
    ("valid-until-min", "Valid-Until-Min"),
    ("valid-until-max", "Valid-Until-Max"),
    ("check-date", "Check-Date"),
    ("date-max-future", "Date-Max-Future"),
    ("snapshot", SNAPSHOT),
];

/// What apt takes a word for.
pub(super) fn truth(word: &str) -> Option<bool> {
    match word.trim().to_lowercase().as_str() {
        "yes" | "true" | "with" | "on" | "enable" | "1" => Some(true),
        "no" | "false" | "without" | "off" | "disable" | "0" => Some(false),
        _ => None,
    }
}

#[derive(Debug, Clone)]
pub struct Source {
    pub url: WebUrl,
    pub suite: String,
    pub components: Vec<String>,
    pub trust: Trust,
    pub(super) role: Option<Role>,
    /// The one that the sources file names, by which a `Pin: origin` knows it.
    pub(super) host: String,
    /// Its other options, as the fields of a `.sources` file.
    pub(super) options: BTreeMap<&'static str, String>,
}

#[derive(Debug, Clone)]
pub enum Trust {
    /// As the sources file said: a `Signed-By` value, or none for apt's own keys.
    Stated(Option<String>),
    Keyring(Vec<u8>),
    Unchecked,
}

impl Trust {
    /// Takes binary or ASCII-armoured keys. gpgv reads only the first kind.
    pub fn keyring(bytes: Vec<u8>) -> Result<Self> {
        let text = String::from_utf8_lossy(&bytes);
        let mut binary = Vec::new();
        for block in text.split("-----BEGIN PGP PUBLIC KEY BLOCK-----").skip(1) {
            let lines = block.lines().map(str::trim).take_while(|line| !line.starts_with(['=', '-']));
            binary.extend(BASE64_STANDARD.decode(lines.filter(|line| !line.contains(':')).collect::<String>())?);
        }
        let keyring = if binary.is_empty() { bytes } else { binary };
        // Every OpenPGP packet starts with this bit set.
        anyhow::ensure!(keyring.first().is_some_and(|byte| byte & 0x80 != 0), "it is not an OpenPGP public key");
        Ok(Self::Keyring(keyring))
    }
}

impl Source {
    pub fn new(url: WebUrl, suite: &str, components: &[impl ToString], trust: Trust) -> Self {
        let components = components.iter().map(ToString::to_string).collect();
        Self {
            host: url.url().host_str().unwrap_or_default().to_owned(),
            url,
            suite: suite.to_owned(),
            components,
            trust,
            role: None,
            options: BTreeMap::new(),
        }
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        self.url.as_folder() == other.url.as_folder()
            && self.suite.trim_matches(['.', '/']) == other.suite.trim_matches(['.', '/'])
    }

    pub(super) fn archive(&self) -> Archive {
        self.role.map_or_else(|| Archive::Url(self.url.clone()), Archive::Role)
    }

    /// A first guess at the distribution's own archives, and mirrors of them, by their key or else their address.
    fn with_role(self) -> Self {
        let address = self.url.as_folder();
        let is_of = |distribution: &str| match &self.trust {
            Trust::Stated(Some(key)) => key.contains(&format!("/{distribution}-archive-")),
            _ => {
                let last = address.rsplit('/').next().unwrap_or_default();
                let parts = ["main", "universe", "restricted", "multiverse", "contrib", "non-free"];
                last.starts_with(distribution)
                    && !address.contains("ppa")
                    && self.components.iter().any(|component| parts.contains(&component.as_str()))
            }
        };
        let role = match (is_of("debian"), is_of("ubuntu")) {
            (true, _) if self.suite.ends_with("-security") => Some(Role::DebianSecurity),
            (true, _) => Some(Role::Debian),
            (_, true) if address.contains("ports") => Some(Role::UbuntuPorts),
            (_, true) => Some(Role::Ubuntu),
            _ => None,
        };
        Self { role, ..self }
    }
}

/// The text of a machine's or an image's sources files, by name.
pub(super) struct SourceFiles(pub Vec<(PathBuf, String)>);

/// The addresses in a mirror list, the best first. A line has an address, and may have a `priority:N`.
fn mirrors_in(list: &str) -> Vec<WebUrl> {
    let mirror = |line: &str| {
        let priority = line.split_whitespace().find_map(|word| word.strip_prefix("priority:")?.parse().ok());
        Some((priority.unwrap_or(u32::MAX), WebUrl::foreign(line.split_whitespace().next()?).ok()?))
    };
    let mut mirrors: Vec<_> = list.lines().filter_map(mirror).collect();
    mirrors.sort_by_key(|(priority, _)| *priority);
    mirrors.into_iter().map(|(_, url)| url).collect()
}

impl SourceFiles {
    /// With each `mirror+file:` address replaced by the first of its list, which falls back on the others.
    fn new(http: &Http, mut files: Vec<(PathBuf, String)>, read: impl Fn(&str) -> Option<String>) -> Self {
        let first_of = |word: &str| {
            let path = word.strip_prefix("mirror+file:")?.trim_end();
            let mirrors = mirrors_in(&read(&format!("/{}", path.trim_matches('/')))?);
            let (first, others) = mirrors.split_first()?;
            http.fall_back(first, others);
            Some(format!("{first}{}", &word[word.trim_end().len()..]))
        };
        for (_, text) in &mut files {
            *text = text
                .split_inclusive(char::is_whitespace)
                .map(|word| first_of(word).unwrap_or_else(|| word.into()))
                .collect();
        }
        Self(files)
    }

    pub fn of_host(http: &Http) -> Self {
        let paths = [PathBuf::from("/etc/apt/sources.list")]
            .into_iter()
            .chain(files::list(Path::new("/etc/apt/sources.list.d")));
        let files = paths.filter_map(|path| Some((path.clone(), std::fs::read_to_string(path).ok()?)));
        Self::new(http, files.collect(), |list| std::fs::read_to_string(list).ok())
    }

    pub fn of_image(machine: &Machine, tree: &Tree) -> Result<Self> {
        let store = machine.store;
        let parts = tree.find("etc/apt/sources.list.d").into_iter().flat_map(|folder| folder.children.keys());
        let paths = ["etc/apt/sources.list".to_owned()]
            .into_iter()
            .chain(parts.map(|name| format!("etc/apt/sources.list.d/{name}")));
        let mut found = Vec::new();
        for path in paths {
            found.extend(tree.read_text(store, &path)?.map(|text| (path.into(), text)));
        }
        Ok(Self::new(&machine.http, found, |list| tree.read_text(store, list).ok()?))
    }

    /// The binary sources that are reached over HTTP.
    pub fn sources(&self, platform: Platform) -> Vec<Source> {
        let parse = |(path, text): &(PathBuf, String)| {
            let text = text.replace("$(ARCH)", platform.architecture());
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("list") => text.lines().filter_map(parse_line).collect(),
                Some("sources") => parse_paragraphs(&text),
                _ => Vec::new(),
            }
        };
        self.0.iter().flat_map(parse).map(Source::with_role).collect()
    }
}

fn parse_line(line: &str) -> Option<Source> {
    let rest = line.split('#').next()?.trim().strip_prefix("deb")?.strip_prefix([' ', '\t'])?.trim();
    let (options, rest) = rest.strip_prefix('[').map_or(Some(("", rest)), |rest| rest.split_once(']'))?;
    let option =
        |name: &str| options.split_whitespace().find_map(|option| option.strip_prefix(name)?.strip_prefix('='));
    let words: Vec<_> = rest.split_whitespace().collect();
    let [url, suite, components @ ..] = words.as_slice() else { return None };
    let trust = stated_trust(option("trusted"), option("signed-by"));
    let options = OPTIONS.iter().filter_map(|(name, field)| Some((*field, option(name)?.replace(',', " ")))).collect();
    Some(Source { options, ..Source::new(WebUrl::foreign(url).ok()?, suite, components, trust) })
}

fn parse_paragraphs(text: &str) -> Vec<Source> {
    let lines: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
    let mut sources = Vec::new();
    for paragraph in lines.join("\n").parse::<Deb822>().iter().flat_map(Deb822::iter) {
        let get =
            |field: &str| paragraph.iter().find(|(name, _)| name.eq_ignore_ascii_case(field)).map(|(_, value)| value);
        let words = |field| get(field).unwrap_or_default().split_whitespace().collect::<Vec<_>>();
        if !words("Types").contains(&"deb") || get("Enabled").and_then(truth) == Some(false) {
            continue;
        }
        let trust = stated_trust(get("Trusted"), get("Signed-By"));
        let stated = OPTIONS.iter().filter(|(_, field)| get(field).is_some());
        let options: BTreeMap<_, _> = stated.map(|(_, field)| (*field, words(field).join(" "))).collect();
        for url in words("URIs").iter().filter_map(|url| WebUrl::foreign(url).ok()) {
            sources.extend(words("Suites").iter().map(|suite| Source {
                options: options.clone(),
                ..Source::new(url.clone(), suite, &words("Components"), trust.clone())
            }));
        }
    }
    sources
}

fn stated_trust(trusted: Option<&str>, signed_by: Option<&str>) -> Trust {
    if trusted.and_then(truth) == Some(true) { Trust::Unchecked } else { Trust::Stated(signed_by.map(str::to_owned)) }
}

#[cfg(test)]
pub fn parse_any(text: &str) {
    drop((parse_line(text), parse_paragraphs(text), mirrors_in(text)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_formats_are_read_and_only_the_distribution_has_roles() {
        let list = "# deb http://off.test/ubuntu noble main\n\
            deb http://mirror.test/ubuntu/ noble universe # why\n\
            deb-src http://mirror.test/ubuntu noble main\n\
            deb http://ppa.test/someone/tool/ubuntu noble main\n\
            deb [arch=amd64 signed-by=/k/cuda.gpg] https://cuda.test/ubuntu2204 /\n";
        let paragraphs = "Types: deb\n# note\nURIs: http://mirror.test/any\nSuites: bookworm bookworm-security\n\
            Components: main\nSigned-By: /usr/share/keyrings/debian-archive-keyring.gpg\n\n\
            Types: deb\nenabled: False\nURIs: http://off.test/\nSuites: a\n";
        let files = SourceFiles(vec![("a.list".into(), list.into()), ("b.sources".into(), paragraphs.into())]);
        let roles: Vec<_> = files.sources(Platform::Amd64).iter().map(|source| source.role).collect();
        assert_eq!(roles, [Some(Role::Ubuntu), None, None, Some(Role::Debian), Some(Role::DebianSecurity)]);
    }
}
