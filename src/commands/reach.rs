//! Which of this machine's files a lock may read. Anyone can edit a lock in a pull request, where few read it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::documents::lockfile::Lock;
use crate::documents::manifest::Manifest;
use crate::packages::source::{Place, Remote};
use crate::platform::files;
use crate::platform::store::Store;
use crate::report::Problem;

/// The git work tree that the lock's `folder` is in, or else that folder.
fn project_around(folder: &Path) -> Result<PathBuf> {
    let folder = files::real_path(folder)?;
    let own = folder.parent().filter(|_| folder.ends_with("lockfiles")).unwrap_or(&folder);
    Ok(folder.ancestors().find(|above| above.join(".git").exists()).unwrap_or(own).to_owned())
}

/// git's own folder may have a login.
fn is_in_project(project: &Path, real: &Path) -> bool {
    real.strip_prefix(project).is_ok_and(|inner| inner.iter().all(|part| part != ".git"))
}

/// A Dockerfile's context as the lock in `folder` has it.
pub fn context_of_lock(folder: &Path, context: &Path) -> Result<PathBuf> {
    let path = folder.join(context);
    let real = files::real_path(&path)?;
    if !is_in_project(&project_around(folder)?, &real) && real != std::env::current_dir()? {
        let problem = Problem::usage(format!("the lock's context {} is outside its project", real.display()));
        bail!(problem.hint("if that is meant, build the Dockerfile with --context or --build-context"));
    }
    Ok(path)
}

/// The files whose content would reach the image or a step. A base or a wheel is taken only if it has the locked hash.
fn read_by(lock: &Lock) -> Vec<&Path> {
    let mut paths = Vec::new();
    for stage in lock.with_stages() {
        for copy in &stage.copies {
            paths.extend(if let Some(Place::Local(path)) = &copy.from { Some(path) } else { None });
        }
        for pin in stage.sources.values() {
            paths.extend(if let Some(Remote::Local(path)) = &pin.git { Some(path) } else { None });
            paths.extend(pin.path.iter().chain(pin.patches.iter().flat_map(|patch| &patch.path)));
        }
        let transfers = stage.steps.iter().flat_map(|step| step.copy.iter().chain(&step.mounts));
        paths.extend(transfers.flat_map(|transfer| &transfer.context));
    }
    paths.into_iter().map(PathBuf::as_path).collect()
}

/// `folder` is the lock's, and `manifest` the one on disk that it is fresh for.
pub fn check(store: &Store, lock: &Lock, folder: &Path, manifest: Option<&Manifest>) -> Result<()> {
    let project = project_around(folder)?;
    let mut outside = Vec::new();
    for path in read_by(lock) {
        let real = files::real_path(&folder.join(path))?;
        outside.extend((!is_in_project(&project, &real)).then_some(real));
    }
    if let Some(manifest) = manifest.filter(|_| !outside.is_empty()) {
        let named =
            manifest.named_paths(store)?.iter().map(|path| files::real_path(path)).collect::<Result<Vec<_>>>()?;
        outside.retain(|path| !named.contains(path));
    }
    if let Some(path) = outside.first() {
        let problem = Problem::usage(format!(
            "the lock reads {}, which is outside its project, and which no manifest here names",
            path.display()
        ));
        bail!(problem.hint("see who changed the lock; to use that path, name it in the manifest and lock again"));
    }
    Ok(())
}
