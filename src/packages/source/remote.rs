//! The addresses of git repositories.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::files::name_of;
use crate::platform::WebUrl;
use crate::text;
use crate::text::serde_as_text;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Remote {
    Web(WebUrl),
    /// `ssh://…`, `git://…` or `USER@HOST:PATH`, which only git reaches.
    Other(String),
    #[display("{}", _0.display())]
    Local(PathBuf),
}

impl Remote {
    fn parse(text: &str, web: fn(&str) -> Result<WebUrl>) -> Result<Self> {
        let invalid = || format!("`{}` is not the address of a git repository", text::redact(text));
        ensure!(!text.is_empty() && !text.starts_with('-') && !text.contains("::"), invalid());
        Ok(match text.split_once("://") {
            Some(("http" | "https", _)) => Self::Web(web(text)?),
            Some(("file", path)) => Self::Local(path.into()),
            Some(("ssh" | "git", _)) if url::Url::parse(text).is_ok_and(|url| url.password().is_none()) => {
                Self::Other(text.to_owned())
            }
            Some(_) => bail!(invalid()),
            None if text.split('/').next().is_some_and(|first| first.contains(':')) => Self::Other(text.to_owned()),
            None => Self::Local(text.into()),
        })
    }

    /// A relative path is taken to start at `folder`.
    pub fn within(&self, folder: &Path) -> Self {
        if let Self::Local(path) = self { Self::Local(folder.join(path)) } else { self.clone() }
    }

    /// The repository that this one's `.gitmodules` means by `stated`.
    pub(super) fn submodule(&self, stated: &str) -> Result<Self> {
        if !stated.starts_with("./") && !stated.starts_with("../") {
            let remote = Self::parse(stated, WebUrl::foreign)?;
            let is_local = |remote: &Self| matches!(remote, Self::Local(_));
            ensure!(is_local(self) || !is_local(&remote), "a remote repository names the local folder {stated}");
            return Ok(remote);
        }
        if let Self::Local(path) = self {
            return Ok(Self::Local(path.join(stated)));
        }
        let mut address = format!("{}/", self.to_string().trim_end_matches('/'));
        for part in stated.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if part == ".." {
                let end = match address.trim_end_matches('/').split_once("://") {
                    Some((scheme, rest)) => rest.rfind('/').map(|end| scheme.len() + "://".len() + end),
                    None => address.trim_end_matches('/').rfind(['/', ':']),
                };
                let end = end.context("it climbs above its host")?;
                address.truncate(end + 1);
            } else {
                address += &format!("{part}/");
            }
        }
        self.submodule(address.trim_end_matches('/'))
    }

    /// For SSH: the `[USER@]HOST`, the port and the path.
    pub fn ssh(&self) -> Option<(String, Option<u16>, String)> {
        let Self::Other(address) = self else { return None };
        if !address.contains("://") {
            return address.split_once(':').map(|(host, path)| (host.to_owned(), None, path.to_owned()));
        }
        let url = url::Url::parse(address).ok().filter(|url| url.scheme() == "ssh")?;
        let host = format!("{}@{}", url.username(), url.host_str()?);
        Some((host.trim_start_matches('@').to_owned(), url.port(), url.path().to_owned()))
    }
}

impl FromStr for Remote {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, str::parse)
    }
}

serde_as_text!(Remote);

/// pip's `git+URL[@REV][#subdirectory=PATH][&egg=NAME]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GitLink {
    pub remote: Remote,
    pub rev: Option<String>,
    pub subfolder: String,
    /// The `egg`, else the last folder's or the repository's name.
    pub likely_name: String,
}

impl FromStr for GitLink {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (address, options) = text.split_once('#').unwrap_or((text, ""));
        let address = address.strip_prefix("git+").unwrap_or(address);
        let option = |key| options.split('&').find_map(|pair| pair.strip_prefix(key));
        // An at sign before the path belongs to the login.
        let path_start = address.match_indices('/').nth(2).map_or(0, |(position, _)| position);
        let (address, rev) = match address.rfind('@').filter(|at| *at > path_start) {
            Some(at) => (&address[..at], Some(address[at + 1..].to_owned())),
            None => (address, None),
        };
        let subfolder = name_of(Path::new(option("subdirectory=").unwrap_or_default()))?;
        let last = if subfolder.is_empty() { address } else { &subfolder }.trim_end_matches('/').rsplit('/').next();
        let likely_name = option("egg=").or(last).unwrap_or_default().trim_end_matches(".git").to_owned();
        Ok(Self { remote: address.parse()?, rev, subfolder, likely_name })
    }
}

impl fmt::Display for GitLink {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if matches!(self.remote, Remote::Local(_)) { "file://" } else { "" };
        write!(formatter, "git+{scheme}{}", self.remote)?;
        self.rev.iter().try_for_each(|rev| write!(formatter, "@{rev}"))?;
        if self.subfolder.is_empty() { Ok(()) } else { write!(formatter, "#subdirectory={}", self.subfolder) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submodules_are_found_as_git_finds_them() {
        let of = |parent: &str, stated| parent.parse::<Remote>().unwrap().submodule(stated).map(|url| url.to_string());
        assert_eq!(of("https://h.test/a/b.git", "../../c/d.git").unwrap(), "https://h.test/c/d.git");
        assert_eq!(of("git@h.test:a/b.git", "../../c/d").unwrap(), "git@h.test:c/d");
        for hostile in ["/home/me/private", "file:///x", "ext::sh -c x", "-oProxyCommand=x", "../../../../.."] {
            assert!(of("https://h.test/a/b", hostile).is_err(), "{hostile}");
        }
    }

    #[test]
    fn a_git_requirement_keeps_its_revision_and_loses_its_login() {
        let link: GitLink = "git+https://me:secret@h.test/a/b.git@fix/x#egg=pkg&subdirectory=py".parse().unwrap();
        assert_eq!(link.to_string(), "git+https://h.test/a/b.git@fix/x#subdirectory=py");
        assert_eq!(link.likely_name, "pkg");
        assert_eq!("git+ssh://git@h.test/a/b.git".parse::<GitLink>().unwrap().rev, None);
    }
}
