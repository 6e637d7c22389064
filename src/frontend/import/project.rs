//! From a Python project, or a conda environment. The manifest goes on reading those files.

use std::path::Path;

use anyhow::Result;

use super::draft::{Copy, Draft};
use crate::oci::image::Platform;
use crate::packages::conda::{Environment, subdir};
use crate::packages::python::project::{Followed, Pyproject};
use crate::platform::files;

const CODE: &str = "/app";

/// `folder` is the manifest's.
pub fn read_project(path: &Path, folder: &Path, draft: &mut Draft) -> Result<()> {
    Followed::read(path, &[], &[], |_| false)?;
    let (root, name) = (files::folder_of(path), path.file_name().unwrap_or_default().to_string_lossy());
    let is_lock_alone = name.starts_with("pylock.") && (name != "pylock.toml" || !root.join("pyproject.toml").exists());
    let relative = files::relative_to(folder, if is_lock_alone { path } else { &root })?.display().to_string();
    if !is_lock_alone && !Pyproject::read(&root)?.is_package() {
        draft.copies.push(Copy {
            from: relative.clone(),
            to: CODE.into(),
            exclude: Vec::new(),
            late: true,
            pin: false,
        });
        draft.image.workdir = Some(CODE.into());
        draft.notes.push(format!(
            "the project is no package, so its files are copied to {CODE}, less what its ignore files name"
        ));
    }
    draft.pip.project = Some(relative);
    Ok(())
}

pub fn read_environment(path: &Path, folder: &Path, draft: &mut Draft) -> Result<()> {
    Environment::read(path, None, subdir(Platform::HOST))?;
    draft.conda.file = Some(files::relative_to(folder, path)?.display().to_string());
    Ok(())
}
