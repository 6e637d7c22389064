//! From a Python project, or a conda environment. The manifest goes on reading those files.

use std::path::Path;

use anyhow::Result;

use super::draft::{Copy, Draft};
use crate::oci::image::Platform;
use crate::packages::conda::{Environment, subdir};
use crate::packages::python::project::{Followed, Pyproject};
use crate::platform::files;
use crate::text;

const CODE: &str = "/app";

/// `folder` is the manifest's.
pub fn read_project(path: &Path, folder: &Path, draft: &mut Draft) -> Result<()> {
    Followed::read(path, &[], &[], |_| false)?;
    let (root, name) = (files::folder_of(path), path.file_name().unwrap_or_default().to_string_lossy());
    let is_lock_alone = name.starts_with("pylock.") && (name != "pylock.toml" || !root.join("pyproject.toml").exists());
    let relative = files::relative_to(folder, if is_lock_alone { path } else { &root })?.display().to_string();
    let project = (!is_lock_alone).then(|| Pyproject::read(&root)).transpose()?;
    project.iter().for_each(|project| propose(project, draft));
    if project.is_some_and(|project| !project.is_package()) {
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

/// A command for the image, and notes on what the project has that the manifest leaves out.
fn propose(project: &Pyproject, draft: &mut Draft) {
    match &project.scripts()[..] {
        [] => {}
        all if !project.is_package() => {
            draft
                .notes
                .push(format!("a project that is no package installs none of its scripts: {}", text::join(all, ", ")));
        }
        [first, others @ ..] if others.is_empty() || project.is_called(first) => {
            draft.image.cmd = Some(vec![(*first).to_owned()])
        }
        all => draft
            .notes
            .push(format!("the image has no command; set `cmd` in [image] to one of: {}", text::join(all, ", "))),
    }
    for (key, names) in
        ["extras", "groups"].into_iter().zip(project.optional_parts()).filter(|(_, names)| !names.is_empty())
    {
        draft
            .notes
            .push(format!("these are installed only if `{key}` in [pip] names them: {}", text::join(names, ", ")));
    }
}

pub fn read_environment(path: &Path, folder: &Path, draft: &mut Draft) -> Result<()> {
    Environment::read(path, None, subdir(Platform::HOST))?;
    draft.conda.file = Some(files::relative_to(folder, path)?.display().to_string());
    Ok(())
}
