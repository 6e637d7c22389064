//! Looks after the folder of a cache mount. What a tool would only download again is told from what it has made.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::caches::{is_bucket_of_uv, is_hex};
use super::forbidden::Forbidden;
use crate::platform::files;

/// Where the tools keep their downloads that leave no other sign, by the end of the path in the image.
const DOWNLOADS: [&str; 15] = [
    "var/cache/apt",
    "var/cache/apk",
    "var/cache/dnf",
    "var/cache/libdnf5",
    "var/cache/yum",
    "cargo/registry",
    ".cargo/registry",
    "cargo/git",
    ".cargo/git",
    "pkg/mod",
    ".npm",
    ".cache/conda",
    ".cache/huggingface",
    ".cache/pip",
    ".cache/yarn",
];
const COMPILERS: [&str; 4] = ["ccache", ".ccache", "sccache", "go-build"];

#[derive(Serialize, Deserialize)]
pub struct Tidying {
    pub folder: PathBuf,
    /// Where the step sees it.
    pub target: PathBuf,
    /// Where the step's variables put a compiler's cache.
    pub of_compilers: Vec<PathBuf>,
    pub removal: Removal,
    /// What is looked for in the files that have changed since then, in seconds since 1970.
    pub secrets: (Vec<Forbidden>, i64),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Removal {
    Nothing,
    Downloads,
    AllButCompilers,
}

/// What a folder has afterwards.
#[derive(Default, Serialize, Deserialize)]
pub struct Holdings {
    pub downloads: Vec<PathBuf>,
    pub has_compiled: bool,
    /// Whether it has any file that is neither.
    pub has_others: bool,
    pub has_a_secret: bool,
}

#[derive(PartialEq)]
enum Purpose {
    Downloads,
    /// Its entries are found by a hash of all that they were made from, so they hide nothing and are never stale.
    Compiled,
}

impl Tidying {
    /// The folders that go are moved into `trash`.
    pub fn run(&self, trash: &Path) -> Result<Holdings> {
        let mut holdings = Holdings::default();
        self.visit(&self.folder, trash, &mut holdings)?;
        holdings.has_a_secret = self.has_a_secret()?;
        Ok(holdings)
    }

    /// Returns whether anything is left in `folder`.
    fn visit(&self, folder: &Path, trash: &Path, holdings: &mut Holdings) -> Result<bool> {
        let inside = files::list(folder);
        let purpose = self.purpose_of(folder, &inside)?;
        if purpose == Some(Purpose::Compiled) {
            holdings.has_compiled |= !inside.is_empty();
            return Ok(true);
        }
        let mut is_any_left = false;
        for path in inside {
            let is_folder = path.symlink_metadata()?.is_dir();
            let goes = match (&purpose, self.removal) {
                (Some(_), Removal::Nothing) => {
                    holdings.downloads.push(path.clone());
                    false
                }
                (Some(_), _) => true,
                (None, removal) if is_folder => {
                    !self.visit(&path, trash, holdings)? && removal == Removal::AllButCompilers
                }
                (None, Removal::AllButCompilers) => true,
                (None, _) => {
                    holdings.has_others = true;
                    false
                }
            };
            match goes {
                true if is_folder => fs_err::rename(path, tempfile::tempdir_in(trash)?.keep())?,
                true => fs_err::remove_file(path)?,
                false => is_any_left = true,
            }
        }
        Ok(is_any_left)
    }

    fn purpose_of(&self, folder: &Path, inside: &[PathBuf]) -> Result<Option<Purpose>> {
        let in_image = files::plain(&self.target.join(folder.strip_prefix(&self.folder)?));
        let names = Vec::from_iter(inside.iter().filter_map(|path| path.file_name()?.to_str()));
        let has = |name: &str| names.contains(&name);
        let has_only = |known: &[&str]| names.iter().all(|name| known.contains(name));
        let is_tagged = |name: &&str| {
            let tag = folder.join(name).join("CACHEDIR.TAG");
            let is_plain = tag.symlink_metadata().is_ok_and(|status| status.is_file() && status.len() < 1000);
            is_hex(name, 1) && is_plain && std::fs::read_to_string(tag).is_ok_and(|text| text.contains("ccache"))
        };
        if COMPILERS.iter().any(|name| in_image.ends_with(name))
            || self.of_compilers.iter().any(|path| files::plain(path) == in_image)
            || names.iter().any(is_tagged)
        {
            return Ok(Some(Purpose::Compiled));
        }
        let of_uv = ["CACHEDIR.TAG", ".gitignore", ".lock"];
        let is_of_uv = |name: &&str| is_bucket_of_uv(name) || of_uv.contains(name) || name.starts_with(".tmp");
        let is_for_downloads = DOWNLOADS.iter().any(|end| in_image.ends_with(end))
            || (has("CACHEDIR.TAG") && names.iter().any(|name| is_bucket_of_uv(name)) && names.iter().all(is_of_uv))
            || ((has("http") || has("http-v2")) && has_only(&["http", "http-v2", "selfcheck", "wheels"]))
            || (in_image.parent().is_some_and(|parent| parent.ends_with("pypoetry"))
                && (in_image.ends_with("artifacts") || in_image.ends_with("cache")))
            || in_image.ends_with("_cacache")
            || (in_image.ends_with("pkgs") && has("urls.txt"));
        Ok(is_for_downloads.then_some(Purpose::Downloads))
    }

    fn has_a_secret(&self) -> Result<bool> {
        let (secrets, since) = &self.secrets;
        if secrets.is_empty() {
            return Ok(false);
        }
        for entry in walkdir::WalkDir::new(&self.folder) {
            let path = entry?.into_path();
            let status = path.symlink_metadata()?;
            let target = path.read_link().unwrap_or_default();
            let names = [path.as_os_str().as_encoded_bytes(), target.as_os_str().as_encoded_bytes()].concat();
            let is_new_file = status.is_file() && status.ctime() >= *since;
            if Forbidden::first_in(secrets, names.as_slice())?.is_some()
                || (is_new_file && Forbidden::first_in(secrets, fs_err::File::open(path)?)?.is_some())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether a cache at `target` is by its name one in which its tool only ever looks things up.
pub fn is_only_for_lookups(target: &Path) -> bool {
    let others = [".cache/uv", ".cache/pypoetry", "conda/pkgs"];
    DOWNLOADS.iter().chain(&COMPILERS).chain(&others).any(|end| target.ends_with(end))
}

#[test]
fn downloads_and_a_compilers_cache_are_told_from_other_files() {
    let folder = tempfile::tempdir().unwrap();
    let all = "any/CACHEDIR.TAG any/wheels-v5/a cc/0/CACHEDIR.TAG ccache/x deps/http/a deps/lib pip/http-v2/0/a";
    for path in all.split(' ').map(|path| folder.path().join(path)) {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, "by ccache").unwrap();
    }
    let left_by = |removal| {
        let folder = folder.path().to_owned();
        let tidying = Tidying { folder, target: "/c".into(), of_compilers: vec![], removal, secrets: (vec![], 0) };
        let has_others = tidying.run(tempfile::tempdir().unwrap().path()).unwrap().has_others;
        (crate::text::join(all.split(' ').filter(|path| tidying.folder.join(path).exists()), " "), has_others)
    };
    assert_eq!(left_by(Removal::Nothing), (all.into(), true));
    assert_eq!(left_by(Removal::Downloads), ("cc/0/CACHEDIR.TAG ccache/x deps/http/a deps/lib".into(), true));
    assert_eq!(left_by(Removal::AllButCompilers), ("cc/0/CACHEDIR.TAG ccache/x".into(), false));
}
