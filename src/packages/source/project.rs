//! The files of the user's own project: those that none of its ignore files names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::history::{self, Repository};
use super::local::{read_without, refuse_cached_models};
use super::{Dockerignore, Files, Matcher};
use crate::format::Format;
use crate::text;

/// A backend fails without these, and a `.dockerignore` that is written for a Dockerfile often names them.
const DESCRIBING: [&str; 9] = [
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "MANIFEST.in",
    ".gitignore",
    ".gitattributes",
    "README",
    "LICEN",
    "COPYING",
];

/// What a backend sees. In a Python package `.gitignore` does not count, as generated modules belong in the wheel.
pub fn read_project(root: &Path, format: Format) -> Result<Files> {
    let mut rules = Rules::new(root, format)?;
    let mut files = read_without(root, |path, real, is_folder| {
        let is_describing = !is_folder && !path.contains('/') && DESCRIBING.iter().any(|start| path.starts_with(start));
        let mut below = real.ancestors().take(path.split('/').count());
        let is_ignored =
            rules.git_ignores(path, real, is_folder)? && !below.any(|folder| folder.join("__init__.py").exists());
        Ok(is_made(real, is_folder) || is_ignored || (rules.docker_ignores(path, is_folder) && !is_describing))
    })?;
    if let Some(repository) = rules.repository.filter(|_| history::is_asked_for(root)) {
        files.0.extend(repository.excerpt()?.0);
    }
    Ok(files)
}

/// What a `[[copy]]` of the project takes.
pub fn read_unignored(root: &Path, exclude: &Matcher, format: Format) -> Result<Files> {
    let mut rules = Rules::new(root, format)?;
    read_without(root, |path, real, is_folder| {
        let is_left_out = rules.git_ignores(path, real, is_folder)?
            || rules.docker_ignores(path, is_folder)
            || is_made(real, is_folder)
            || exclude.matches(path, is_folder);
        if !is_left_out && !path.is_empty() {
            refuse_cached_models(real)?;
        }
        Ok(is_left_out)
    })
}

/// Environments, images and the leavings of builds.
fn is_made(real: &Path, is_folder: bool) -> bool {
    let name = real.file_name().unwrap_or_default().to_string_lossy();
    ["__pycache__", ".pixi", ".env"].contains(&&*name)
        || name.ends_with(".egg-info")
        || (is_folder && ["pyvenv.cfg", "conda-meta", "oci-layout"].iter().any(|sign| real.join(sign).exists()))
}

/// To be asked about each path of a walk, parents first.
#[derive(Default)]
struct Rules {
    /// Those of the folders above the path, the outermost first.
    git: Vec<Gitignore>,
    docker: Dockerignore,
    repository: Option<Repository>,
    /// With their folders. git is only asked once a rule matches.
    tracked: Option<BTreeSet<PathBuf>>,
    /// The folders that a rule names, and that are entered for their tracked files.
    entered: Vec<PathBuf>,
}

impl Rules {
    fn new(root: &Path, format: Format) -> Result<Self> {
        let mut rules = Self::default();
        let Some(real) = root.canonicalize().ok().filter(|_| format.follows_project_files) else { return Ok(rules) };
        rules.docker = Dockerignore::of_folder(&real)?;
        let Some(repository) = Repository::around(&real) else { return Ok(rules) };
        let mut folder = repository.top.clone();
        for part in &repository.place {
            rules.read_gitignore(&folder)?;
            folder.push(part);
            // A project in an ignored folder is no part of that repository.
            if rules.is_named(&folder, true) {
                rules.git.clear();
                return Ok(rules);
            }
        }
        rules.repository = Some(repository);
        Ok(rules)
    }

    fn read_gitignore(&mut self, folder: &Path) -> Result<()> {
        if folder.join(".gitignore").is_file() {
            let mut builder = GitignoreBuilder::new(folder);
            // git too passes over a line that it cannot read.
            text::read(&folder.join(".gitignore"))?.lines().for_each(|line| drop(builder.add_line(None, line)));
            self.git.push(builder.build()?);
        }
        Ok(())
    }

    fn is_named(&self, real: &Path, is_folder: bool) -> bool {
        let mut verdicts = self.git.iter().rev().map(|rules| rules.matched(real, is_folder));
        verdicts.find(|found| !found.is_none()).is_some_and(|found| found.is_ignore())
    }

    fn git_ignores(&mut self, path: &str, real: &Path, is_folder: bool) -> Result<bool> {
        self.git.retain(|rules| real.starts_with(rules.path()));
        self.entered.retain(|folder| real.starts_with(folder));
        let is_named = !path.is_empty() && (self.is_named(real, is_folder) || !self.entered.is_empty());
        if is_folder {
            self.read_gitignore(real)?;
        }
        let Some(repository) = self.repository.as_ref().filter(|_| is_named && !is_made(real, is_folder)) else {
            return Ok(is_named);
        };
        let tracked = match &mut self.tracked {
            Some(tracked) => tracked,
            unknown => unknown.insert(repository.tracked()?),
        };
        let is_tracked = tracked.contains(Path::new(path));
        if is_tracked && is_folder {
            self.entered.push(real.to_owned());
        }
        Ok(!is_tracked)
    }

    fn docker_ignores(&self, path: &str, is_folder: bool) -> bool {
        let path = Path::new(path);
        self.docker.leaves_out(path) && !(is_folder && self.docker.reaches_into(path))
    }
}
