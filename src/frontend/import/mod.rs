//! Manifests from what a project already has.

mod draft;
mod project;

use std::path::Path;

use anyhow::{Result, bail};

use crate::packages::python::requirements_file::Requirements;
use crate::platform::files;
use crate::report::Problem;
use crate::text;
pub use draft::Draft;

/// Whether `init` takes the file for a Dockerfile, whatever its name.
pub fn has_from(path: &Path) -> bool {
    let is_other = [".toml", ".lock", ".py", ".yml", ".yaml"].iter().any(|end| path.to_string_lossy().ends_with(end));
    let is_from = |line: &str| line.trim_start().to_uppercase().starts_with("FROM ");
    !is_other && text::read(path).is_ok_and(|content| content.lines().any(is_from))
}

/// From any file but a Dockerfile. `folder` is the manifest's.
pub fn draft(from: Option<&Path>, folder: &Path, base: Option<&str>) -> Result<Draft> {
    let mut draft = Draft { base: base.map(str::to_owned), ..Draft::default() };
    if let Some(path) = from {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        if ["pyproject.toml", "uv.lock", "poetry.lock", "setup.py"].contains(&&*name)
            || (name.starts_with("pylock.") && name.ends_with(".toml"))
        {
            text::read(path)?;
            project::read_project(path, folder, &mut draft)?;
        } else if name == "pixi.lock" || name.ends_with(".yml") || name.ends_with(".yaml") {
            project::read_environment(path, folder, &mut draft)?;
        } else if [".toml", ".lock", ".py", ".cfg"].iter().any(|end| name.ends_with(end)) {
            let problem = Problem::usage(format!("{} is of a kind that cannot be imported", path.display()));
            bail!(problem.hint("name a requirements file, a pyproject.toml, a pylock.toml, an environment.yml, a pixi.lock or a Dockerfile"));
        } else {
            Requirements::default().read(path, false)?;
            draft.pip.requirements.push(files::relative_to(folder, path)?.display().to_string());
        }
    }
    Ok(draft)
}
