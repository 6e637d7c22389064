//! `init`: a first manifest, from what a project already has.

mod commands;
mod copies;
mod dockerfile;
mod dockerignore;
mod downloads;
mod draft;
mod options;
mod packages;
mod project;
mod secrets;
mod shell;
mod stage;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::python::requirements_file::Requirements;

use crate::util::{Problem, files, text};
#[cfg(test)]
pub use dockerignore::Dockerignore;
pub use draft::Draft;

pub struct Request<'a> {
    pub from: Option<&'a Path>,
    /// The manifest's.
    pub folder: PathBuf,
    pub base: Option<&'a str>,
    /// These three are as for `docker build`.
    pub context: &'a Path,
    pub target: Option<&'a str>,
    pub arguments: BTreeMap<String, String>,
}

impl Request<'_> {
    pub fn draft(&self) -> Result<Draft> {
        let mut draft = Draft::default();
        if let Some(path) = self.from {
            let (name, content) =
                (path.file_name().unwrap_or_default().to_string_lossy().to_lowercase(), text::read(path)?);
            let has_from = content.lines().any(|line| line.trim_start().to_uppercase().starts_with("FROM "));
            if ["pyproject.toml", "uv.lock", "poetry.lock", "setup.py"].contains(&&*name)
                || (name.starts_with("pylock.") && name.ends_with(".toml"))
            {
                project::read_project(path, &self.folder, &mut draft)?;
            } else if name == "pixi.lock" || name.ends_with(".yml") || name.ends_with(".yaml") {
                project::read_environment(path, &self.folder, &mut draft)?;
            } else if has_from || name.contains("dockerfile") || name.contains("containerfile") {
                draft = dockerfile::read(self, path, &content)?;
            } else if [".toml", ".lock", ".py", ".cfg"].iter().any(|end| name.ends_with(end)) {
                let problem = Problem::usage(format!("{} is of a kind that cannot be imported", path.display()));
                bail!(problem.hint("name a requirements file, a pyproject.toml, a pylock.toml, an environment.yml, a pixi.lock or a Dockerfile"));
            } else {
                Requirements::default().read(path, false)?;
                draft.pip.requirements.push(files::relative_to(&self.folder, path)?.display().to_string());
            }
        }
        draft.base = self.base.map(str::to_owned).or(draft.base.take());
        if draft.base.is_none() && draft.conda.file.is_none() {
            draft.apt.packages.extend(["python3", "ca-certificates"].map(str::to_owned));
        }
        if !draft.is_from_dockerfile {
            draft.user = Some(draft::User { name: "ml".into(), uid: Some(1000), ..Default::default() });
        }
        Ok(draft)
    }
}
