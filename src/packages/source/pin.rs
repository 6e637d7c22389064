//! What the lock records of a source, and getting its files by that record.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::files::File;
use super::git_folder::GitRef;
use super::{Files, Item, Name, Patterns, Remote, archive, git, patch, read_local, read_project};
use crate::format::Format;
use crate::machine::Machine;
use crate::platform::http::Download;
use crate::platform::store::key;
use crate::platform::store::{Blob, Digest};
use crate::platform::{WebUrl, files};
use crate::report::Problem;
use crate::text::is_default;

/// One of `git`, `url` and `path`, with its keys. Before it is locked, only the wishes are set.
/// Paths are relative to the lock.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Pin {
    pub git: Option<Remote>,
    pub rev: Option<String>,
    pub commit: Option<String>,
    pub lfs: Option<Patterns>,
    #[serde(skip_serializing_if = "is_default")]
    pub no_submodules: bool,
    /// The name that `.git` is to have for the commit. With none, the files have no `.git`.
    #[serde(skip_serializing_if = "is_default")]
    pub git_folder: Option<String>,
    /// What that name was found to be.
    #[serde(skip_serializing_if = "is_default")]
    pub git_ref: Option<GitRef>,

    pub url: Option<WebUrl>,
    #[serde(serialize_with = "crate::platform::store::bare_digest_if_any")]
    pub sha256: Option<Digest>,
    pub size: Option<u64>,
    pub unpack: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub strip: usize,

    pub path: Option<PathBuf>,
    #[serde(skip_serializing_if = "is_default")]
    pub exclude: Patterns,

    /// The user's own project, whose files are read at each build. The lock has no hash of them.
    #[serde(skip_serializing_if = "is_default")]
    pub own_code: bool,
    /// The digest of all its files, patched.
    pub tree: Option<Digest>,
    #[serde(skip_serializing_if = "is_default")]
    pub submodules: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub lfs_objects: BTreeMap<String, Digest>,
    #[serde(rename = "patch", skip_serializing_if = "is_default")]
    pub patches: Vec<Patch>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Patch {
    pub path: Option<PathBuf>,
    #[serde(serialize_with = "crate::platform::store::bare_digest")]
    pub sha256: Digest,
}

impl Patch {
    /// A patch's bytes, with the line ends that it had before a checkout on Windows.
    pub fn read(path: &Path) -> Result<Vec<u8>> {
        let bytes = std::fs::read(path)
            .map_err(|error| Problem::usage(format!("cannot read the patch {}: {error}", path.display())))?;
        let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes);
        let lines = || bytes.split_inclusive(|byte| *byte == b'\n');
        // A patch for a file with CRLF has it in some lines only.
        let converted: Option<Vec<_>> =
            lines().map(|line| Some([line.strip_suffix(b"\r\n")?, b"\n"].concat())).collect();
        Ok(converted.map_or_else(|| bytes.to_vec(), |lines| lines.concat()))
    }
}

/// The files, the commit, the submodules' commits and the large files.
type Found = (Files, String, BTreeMap<String, String>, BTreeMap<String, Blob>);

key! {
    struct CheckoutOf<'a>: "commit" => Found {
        commit: String,
        no_submodules: bool,
        lfs: &'a Option<Patterns>,
        format: Format,
    }
}

impl Pin {
    /// The commit, or else the start of a hash.
    pub fn version(&self) -> String {
        let origin = self.commit.clone().or(self.sha256.or(self.tree).map(|digest| digest.to_string()));
        let patches = self.patches.iter().map(|patch| format!(" + patch {}", patch.sha256.short()));
        origin.into_iter().chain(patches).collect()
    }

    /// With its paths, which start at `from`, made to start at `to`.
    pub fn moved(mut self, from: &Path, to: &Path) -> Result<Self> {
        let repository = if let Some(Remote::Local(path)) = &mut self.git { Some(path) } else { None };
        let patches = self.patches.iter_mut().filter_map(|patch| patch.path.as_mut());
        for path in patches.chain(&mut self.path).chain(repository) {
            *path = files::relative_to(to, &from.join(&path))?;
        }
        Ok(self)
    }

    /// Keeps what `earlier` found, if it was asked the same.
    pub fn inherit(&mut self, earlier: &Self) {
        if (&self.git, &self.rev, &self.url) == (&earlier.git, &earlier.rev, &earlier.url) {
            self.commit.clone_from(&earlier.commit);
            if self.sha256.is_none() || self.sha256 == earlier.sha256 {
                (self.sha256, self.size) = (earlier.sha256, earlier.size);
            }
        }
    }

    /// That of its repository or its file.
    pub fn address(&self) -> String {
        self.url.as_ref().map(ToString::to_string).or(self.git.as_ref().map(ToString::to_string)).unwrap_or_default()
    }

    /// Whether it is what was found for `wish`, which is a repository or a URL.
    pub fn fulfils(&self, wish: &Self) -> bool {
        let is_same_file = self.url == wish.url && wish.sha256.is_none_or(|hash| self.sha256 == Some(hash));
        let is_same_commit = self.git == wish.git && self.rev == wish.rev;
        is_same_file && is_same_commit && self.no_submodules == wish.no_submodules && self.git_folder == wish.git_folder
    }

    /// It takes no path from `found`, which may be anyone's.
    pub fn with_findings_of(&self, found: &Self) -> Self {
        let Self { commit, git_ref, sha256, size, tree, submodules, lfs_objects, .. } = found.clone();
        Self { commit, git_ref, sha256, size, tree, submodules, lfs_objects, ..self.clone() }
    }

    pub fn forget_local_paths(&mut self) {
        self.path = None;
        self.git.take_if(|remote| matches!(remote, Remote::Local(_)));
        self.patches.iter_mut().for_each(|patch| patch.path = None);
    }

    /// Gets the files, and fills in what is not pinned yet. `folder` is the lock's.
    pub fn complete(&mut self, machine: &Machine, folder: &Path, format: Format) -> Result<Files> {
        let store = machine.store;
        if let Some(files) = self.tree.and_then(|tree| Files::recall(store, &tree)) {
            return Ok(files);
        }
        let mut files = match (self.git.clone(), self.url.clone(), &self.path) {
            (Some(remote), ..) => self.read_git(machine, &remote.within(folder), format)?,
            (_, Some(url), _) => self.read_url(machine, &url)?,
            (_, _, Some(path)) if folder.join(path).is_file() => bail!("{} is not a folder", path.display()),
            (_, _, Some(path)) if self.own_code => read_project(&folder.join(path), format)?,
            (_, _, Some(path)) => read_local(&folder.join(path), &self.exclude.matcher(format)?, format)?,
            _ => bail!("it was made from local files, which this lock does not name"),
        };
        for Patch { path, sha256 } in &self.patches {
            let path = path.as_ref().context("this lock does not name its patches' files")?;
            if store.find(sha256).is_none() {
                let kept = store.put_expected(Patch::read(&folder.join(path))?.as_slice(), sha256);
                kept.with_context(|| format!("{} has changed", path.display()))?;
            }
            files = patch::apply(store, files, sha256).with_context(|| format!("{} does not apply", path.display()))?;
        }
        if *self.tree.get_or_insert(files.digest()) != files.digest() {
            bail!(Problem::failed("its files are not the ones that were locked").hint("run `mlimg lock` again"));
        }
        files.keep(store)
    }

    fn read_git(&mut self, machine: &Machine, remote: &Remote, format: Format) -> Result<Files> {
        let rev = self.commit.as_deref().or(self.rev.as_deref()).unwrap_or("HEAD");
        // By commit, so that trying another patch fetches nothing.
        let key = |commit: &str| CheckoutOf {
            commit: commit.to_owned(),
            no_submodules: self.no_submodules,
            lfs: &self.lfs,
            format,
        };
        if let Some(name) = self.git_folder.as_ref().filter(|_| self.commit.is_none()) {
            self.git_ref = git::find_ref(machine, remote, name)?;
        }
        let keeps_git_folder = self.git_folder.is_some();
        let known =
            machine.store.recall(&key(rev)).filter(|found| !keeps_git_folder && found.0.is_stored(machine.store));
        let fetch = || {
            let request = git::Request {
                remote,
                rev,
                with_submodules: !self.no_submodules,
                keeps_git_folder,
                git_ref: self.git_ref.as_ref(),
                lfs: self.lfs.as_ref(),
                format,
            };
            let git::Checkout { files, commit, submodules, lfs_objects } = git::checkout(machine, &request)?;
            let found = (files, commit, submodules, lfs_objects);
            if !keeps_git_folder {
                machine.store.remember(&key(&found.1), &found)?;
            }
            anyhow::Ok(found)
        };
        let (files, commit, submodules, objects) = known.map_or_else(fetch, Ok)?;
        (self.commit, self.submodules) = (Some(commit), submodules);
        self.lfs_objects = objects.into_iter().map(|(path, blob)| (path, blob.digest)).collect();
        Ok(files)
    }

    fn read_url(&mut self, machine: &Machine, url: &WebUrl) -> Result<Files> {
        let (store, name) = (machine.store, url.file_name());
        let name = if matches!(name.as_str(), "" | "." | "..") || name.contains('/') { "file".into() } else { name };
        let blob = Download { label: &name, digest: self.sha256, size: self.size }.get(&machine.http, store, url)?;
        (self.sha256, self.size) = (Some(blob.digest), Some(blob.size));
        let file = store.open_blob(&blob.digest)?;
        if !*self.unpack.get_or_insert_with(|| archive::is_archive(file, &name)) {
            return Ok(Files([(name, Item::File(File::stored(blob, false)))].into()));
        }
        let files = archive::unpack_stored(store, &blob.digest, &name)?.stripped(self.strip).checked()?;
        if files.0.is_empty() {
            bail!(Problem::failed(format!("no file of {name} is left with `strip = {}`", self.strip)));
        }
        Ok(files)
    }
}

/// A lock's sources, with their files in the store.
#[derive(Default)]
pub struct Sources(pub BTreeMap<Name, (Pin, Files)>);

impl Sources {
    pub fn fetch(machine: &Machine, pins: &BTreeMap<Name, Pin>, folder: &Path, format: Format) -> Result<Self> {
        let mut sources = Self::default();
        pins.iter().try_for_each(|(name, pin)| sources.add(machine, name, pin.clone(), folder, format))?;
        Ok(sources)
    }

    pub fn add(&mut self, machine: &Machine, name: &Name, mut pin: Pin, folder: &Path, format: Format) -> Result<()> {
        let files = pin.complete(machine, folder, format).with_context(|| format!("cannot get the source {name}"))?;
        self.0.insert(name.clone(), (pin, files));
        Ok(())
    }

    pub fn pins(&self) -> BTreeMap<Name, Pin> {
        self.0.iter().map(|(name, (pin, _))| (name.clone(), pin.clone())).collect()
    }

    pub fn get(&self, name: &Name) -> Result<&(Pin, Files)> {
        self.0.get(name).ok_or_else(|| Problem::usage(format!("there is no [source.{name}]")).into())
    }

    /// A file or folder of a source. A source that is one plain file stands for that file.
    pub fn below(&self, name: &Name, path: &str) -> Result<Files> {
        let (pin, files) = self.get(name)?;
        let only = files.0.keys().next().filter(|_| path.is_empty() && pin.unpack == Some(false));
        files.below(only.map_or(path, String::as_str)).with_context(|| format!("cannot read the source {name}"))
    }
}
