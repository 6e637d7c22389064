//! What a build backend may ask git about the user's own project: its version, and which files are tracked.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::files::{At, File, Files, Item, name_of};
use super::git_command::{git, run};
use crate::platform::store::{Blob, Digest};
use crate::text;

/// In an excerpt, the project's place in its repository.
const PLACE: &str = ".git/mlimg-place";

/// Whether the project's build asks git. Any other is not built anew for each commit.
pub(super) fn is_asked_for(folder: &Path) -> bool {
    let read = |name| text::read(&folder.join(name)).unwrap_or_default();
    let project: toml::Table = read("pyproject.toml").parse().unwrap_or_default();
    let setting = |keys: &[&str]| {
        let value = keys[1..].iter().try_fold(project.get(keys[0])?, |value, key| value.get(key));
        value.map(ToString::to_string)
    };
    let tools = [setting(&["build-system", "requires"]), setting(&["tool", "pdm", "version"])];
    let said = format!("{} {}", text::join(tools.iter().flatten(), " "), read("setup.py")).to_lowercase();
    // `git+` starts a requirement's address.
    let mut words = said.split(|letter: char| !letter.is_alphanumeric() && !"+.".contains(letter));
    words.any(|word| {
        ["git", "scm", "vcs", "pbr", "dunamai", "versioning", "versioningit", "incremental"].contains(&word)
            || word.starts_with("versioneer")
    })
}

pub(super) struct Repository {
    pub top: PathBuf,
    /// The project's folder, from the top.
    pub place: PathBuf,
}

impl Repository {
    /// `folder` has no links.
    pub fn around(folder: &Path) -> Option<Self> {
        let top = folder.ancestors().find(|above| above.join(".git/HEAD").exists() || above.join(".git").is_file())?;
        Some(Self { top: top.to_owned(), place: folder.strip_prefix(top).ok()?.to_owned() })
    }

    fn ask(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        run(git(&self.top).arg("--no-optional-locks").args(arguments))
            .with_context(|| format!("cannot ask git about the project in {}", self.top.display()))
    }

    fn ask_text(&self, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8(self.ask(arguments)?)?)
    }

    /// The project's tracked files and their folders.
    pub fn tracked(&self) -> Result<BTreeSet<PathBuf>> {
        let listed = self.ask(&["ls-files", "-z", "--recurse-submodules"])?;
        let own = records(&listed).flat_map(|path| Path::new(OsStr::from_bytes(path)).strip_prefix(&self.place));
        Ok(own.flat_map(Path::ancestors).map(Path::to_owned).collect())
    }

    /// A `.git` with the commits and tags up to HEAD, the files of HEAD alone, and the index. It has no remote, hook
    /// or setting, which may hold a login.
    pub fn excerpt(&self) -> Result<Files> {
        let folder = Arc::new(tempfile::tempdir()?);
        let made = folder.path().join(".git");
        let hash = self.ask_text(&["rev-parse", "--show-object-format"])?;
        run(git(folder.path()).args(["init", "--quiet", "--template=", &format!("--object-format={}", hash.trim())]))?;
        let branch = self.ask_text(&["symbolic-ref", "--quiet", "HEAD"]).ok();
        let index = self.ask(&["ls-files", "--stage", "-z"])?;
        let staged = records(&index).map(String::from_utf8_lossy).filter(|record| !record.starts_with("160000"));
        let mut objects = text::join(staged.filter_map(|record| Some(record.split(' ').nth(1)?.to_owned() + "\n")), "");
        // A new repository has no commit yet.
        if let Ok(head) = self.ask_text(&["rev-parse", "--verify", "--quiet", "HEAD"]) {
            let mut references =
                self.ask_text(&["for-each-ref", "--merged=HEAD", "--format=%(objectname) %(refname)", "refs/tags"])?;
            objects +=
                &text::join(references.lines().filter_map(|line| Some(line.split(' ').next()?.to_owned() + "\n")), "");
            objects += &self.ask_text(&["rev-list", "HEAD", "--"])?;
            objects += &self.ask_text(&["rev-list", "--objects", "--no-object-names", "--no-walk", "HEAD", "--"])?;
            match &branch {
                Some(branch) => references += &format!("{} {branch}", head.trim()),
                None => fs_err::write(made.join("HEAD"), head)?,
            }
            fs_err::write(made.join("packed-refs"), references)?;
        }
        if let Some(branch) = branch {
            fs_err::write(made.join("HEAD"), format!("ref: {branch}"))?;
        }
        let shallow = self.top.join(self.ask_text(&["rev-parse", "--git-path", "shallow"])?.trim());
        if shallow.is_file() {
            fs_err::copy(shallow, made.join("shallow"))?;
        }
        self.pack(&objects, folder.path())?;
        self.write_index(&index, folder.path())?;
        // git knows a repository by this folder, and a tree has no empty ones.
        fs_err::write(made.join("refs/.keep"), "")?;
        fs_err::write(folder.path().join(PLACE), name_of(&self.place)?)?;

        let mut files = Files::default();
        for entry in walkdir::WalkDir::new(&made) {
            let entry = entry?;
            if entry.file_type().is_file() {
                let blob = Blob { digest: Digest::of_file(entry.path())?, size: entry.metadata()?.len() };
                let name = name_of(entry.path().strip_prefix(folder.path())?)?;
                let at = At::Temporary { path: entry.into_path(), _folder: folder.clone() };
                files.0.insert(name, Item::File(File { blob, is_executable: false, at }));
            }
        }
        Ok(files)
    }

    fn pack(&self, objects: &str, new: &Path) -> Result<()> {
        let mut pack = tempfile::tempfile()?;
        // With one thread, two runs give the same bytes.
        let packing = ["pack-objects", "--quiet", "--stdout", "--threads=1", "--window=0"];
        run(git(&self.top).args(packing).stdin(input(objects.as_bytes())?).stdout(pack.try_clone()?))?;
        pack.rewind()?;
        run(git(new).args(["index-pack", "--stdin"]).stdin(pack)).map(drop)
    }

    /// The build lacks the files that are ignored or outside the project, which git would take for changes.
    fn write_index(&self, index: &[u8], new: &Path) -> Result<()> {
        run(git(new).args(["update-index", "-z", "--index-info"]).stdin(input(index)?))?;
        let status = self.ask(&["status", "--porcelain", "-z", "--untracked-files=no", "--no-renames"])?;
        let changed: BTreeSet<_> = records(&status)
            .filter(|record| record.get(1) != Some(&b' '))
            .filter_map(|record| record.get(3..))
            .collect();
        let listed = self.ask(&["ls-files", "-z"])?;
        let unchanged: Vec<_> = records(&listed).filter(|path| !changed.contains(path)).collect();
        let marking = ["update-index", "--assume-unchanged", "-z", "--stdin"];
        run(git(new).args(marking).stdin(input(&unchanged.join(&0))?)).map(drop)
    }
}

fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|record| !record.is_empty())
}

fn input(bytes: &[u8]) -> Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

impl Files {
    pub fn has_history(&self) -> bool {
        self.0.contains_key(PLACE)
    }

    /// Laid out as in its repository, if it has an excerpt of one; and the project's place in that.
    pub fn into_repository_layout(self, store: &crate::platform::store::Store) -> Result<(Self, Option<String>)> {
        let Some(place) = self.text(store, PLACE)?.filter(|place| !place.is_empty()) else { return Ok((self, None)) };
        let place = name_of(Path::new(&place))?;
        let moved = |(path, item): (String, Item)| {
            (if path.starts_with(".git/") { path } else { format!("{place}/{path}") }, item)
        };
        Ok((Self(self.0.into_iter().map(moved).collect()), Some(place)))
    }
}
