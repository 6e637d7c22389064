//! Tells the files of a package manager's cache, which differ on each run, from whatever else is in its folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::oci::layer::{Entry, Kind};
use crate::platform::files;

/// uv's folders have one of these names and a version, as in `archive-v0`.
const UV_BUCKETS: &str = "archive binaries builds built-wheels environments files flat-index git interpreter osv python sdists simple wheels";

/// The folders that variables have moved a cache to, by the tool's name. Paths are relative to the image's root.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Caches(Vec<(String, PathBuf)>);

/// Some of a cache's own files.
pub struct Part {
    /// The cache's folder.
    pub cache: PathBuf,
    holds: Holds,
}

#[derive(PartialEq)]
enum Holds {
    /// Index pages, logs and the like.
    Notes,
    Packages,
    /// What `uv run --with` and `uvx` start from.
    Environments,
}

pub fn is_bucket_of_uv(name: &str) -> bool {
    bucket_of_uv(name).is_some()
}

fn bucket_of_uv(name: &str) -> Option<&str> {
    let (bucket, version) = name.rsplit_once("-v")?;
    (version.parse::<u32>().is_ok() && UV_BUCKETS.split(' ').any(|known| known == bucket)).then_some(bucket)
}

pub fn is_hex(name: &str, length: usize) -> bool {
    name.len() == length && name.bytes().all(|letter| letter.is_ascii_hexdigit())
}

impl Caches {
    /// `None` if the variables tell a package manager to work from its cache alone.
    pub fn of(variables: &BTreeMap<String, String>) -> Option<Self> {
        let is_on = |name: &&str| variables.get(*name).is_some_and(|value| ["1", "true"].contains(&value.as_str()));
        if ["UV_OFFLINE", "npm_config_offline", "NPM_CONFIG_OFFLINE"].iter().any(is_on) {
            return None;
        }
        let moves = [
            ("uv", "UV_CACHE_DIR", ""),
            ("pip", "PIP_CACHE_DIR", ""),
            ("pypoetry", "POETRY_CACHE_DIR", ""),
            ("uv", "XDG_CACHE_HOME", "uv"),
            ("pip", "XDG_CACHE_HOME", "pip"),
            ("pypoetry", "XDG_CACHE_HOME", "pypoetry"),
        ];
        let moved = moves.into_iter().filter_map(|(tool, variable, inner)| {
            Some((tool.to_owned(), files::plain(&Path::new(variables.get(variable)?).join(inner))))
        });
        Some(Self(moved.collect()))
    }

    fn is_of(&self, tool: &str, folder: &Path) -> bool {
        let is_usual = folder.ends_with(tool) && folder.parent().is_some_and(|parent| parent.ends_with(".cache"));
        is_usual || self.0.iter().any(|(owner, moved)| owner == tool && moved == folder)
    }

    /// What `path` is, if it and all that is below it are a cache's own.
    pub fn part(&self, path: &Path) -> Option<Part> {
        let name = path.file_name()?.to_str()?;
        let folder = path.parent()?;
        let own = |cache: &Path, holds| Some(Part { cache: cache.to_owned(), holds });
        if self.is_of("uv", folder) {
            match bucket_of_uv(name) {
                Some("archive" | "files") => return own(folder, Holds::Packages),
                Some("environments") => return own(folder, Holds::Environments),
                Some(_) => return own(folder, Holds::Notes),
                _ if name.starts_with(".tmp") && name.len() == ".tmpXXXXXX".len() => return own(folder, Holds::Notes),
                _ => {}
            }
        }
        let cache = folder.parent()?;
        let holds = match folder.file_name()?.to_str()? {
            "http" | "http-v2" if is_hex(name, 1) && self.is_of("pip", cache) => Holds::Notes,
            "selfcheck" if self.is_of("pip", cache) => Holds::Notes,
            "wheels" if is_hex(name, 2) && self.is_of("pip", cache) => Holds::Packages,
            "artifacts" if is_hex(name, 2) && self.is_of("pypoetry", cache) => Holds::Packages,
            "cache" if name == "repositories" && self.is_of("pypoetry", cache) => Holds::Notes,
            "_cacache" if cache.ends_with(".npm") => Holds::Packages,
            "_logs" if cache.ends_with(".npm") => Holds::Notes,
            "notices" if self.is_of("conda", cache) => Holds::Notes,
            "cache" if (cache.ends_with("pkgs") || self.is_of("conda", cache)) && is_conda_index(name) => Holds::Notes,
            "tmp" if name == "node-compile-cache" => return own(path, Holds::Notes),
            // uv names these by a hash of a path, which may be a temporary one.
            "tmp" if name.starts_with("uv-") && name.ends_with(".lock") => return own(path, Holds::Notes),
            // dnf has a folder for each repository in which it keeps the lists, and beside that a form that it reads faster.
            _ if name == "repodata" && is_of_dnf(cache) => return own(cache, Holds::Notes),
            _ if (name.ends_with(".solv") || name.ends_with(".solvx")) && is_of_dnf(folder) => {
                return own(folder, Holds::Notes);
            }
            // It has the time at which a local project last changed.
            info if name == "uv_cache.json" && info.ends_with(".dist-info") => return own(path, Holds::Notes),
            _ => return None,
        };
        own(cache, holds)
    }
}

fn is_of_dnf(folder: &Path) -> bool {
    ["var/cache/dnf", "var/cache/libdnf5"].iter().any(|cache| folder == Path::new(cache))
}

/// conda and mamba name a channel's index by a hash of its address.
fn is_conda_index(name: &str) -> bool {
    ["cache.lock", "shards"].contains(&name) || name.split_once('.').is_some_and(|(stem, _)| is_hex(stem, 8))
}

/// Whether the image needs the caches that `parts` are of. `changes` are the step's other files.
pub fn are_needed<'a>(parts: &[Part], changes: impl Iterator<Item = &'a Entry>) -> bool {
    let is_in_a_cache = |path: &Path| parts.iter().any(|part| path.starts_with(&part.cache));
    let has = |holds: Holds| parts.iter().any(|part| part.holds == holds);
    let mut did_more = false;
    for entry in changes.filter(|entry| entry.kind != Kind::Folder && !is_in_a_cache(&entry.path)) {
        if let Kind::Symlink(target) = &entry.kind
            && is_in_a_cache(&files::plain(&entry.path.with_file_name("").join(target)))
        {
            return true;
        }
        did_more |= entry.path.extension().is_none_or(|ending| ending != "pyc");
    }
    // A step that fetches packages and installs them nowhere is there to fill the cache.
    has(Holds::Environments) || (has(Holds::Packages) && !did_more)
}

#[test]
fn only_a_tools_own_files_are_its_cache() {
    let variables = ["PIP_CACHE_DIR", "UV_CACHE_DIR"].map(|name| (name.to_owned(), "/cache".to_owned()));
    let caches = Caches::of(&variables.into()).unwrap();
    let is_own = |path: &str| caches.part(Path::new(path)).is_some();
    let own = "cache/http-v2/a cache/wheels/0f cache/archive-v0 cache/files-v0 home/a/.cache/uv/simple-v9 opt/pkgs/cache/0a1b2c3d.json";
    assert!(own.split(' ').all(is_own));
    let others = "cache/hf cache/wheels/a.whl cache/model-v2 archive-v0 home/a/.cache/uv/w.pt app/pkgs/cache/lru.py";
    assert!(!others.split(' ').any(is_own));
}
