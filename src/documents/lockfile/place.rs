//! Where a manifest's lock goes, and where a named lock is looked for.

use std::path::{Path, PathBuf};

use crate::oci::image::Platform;
use crate::platform::files::folder_of;

pub fn is_lock(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "lock")
}

pub fn is_dockerfile(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    (name.contains("dockerfile") || name.contains("containerfile")) && !name.ends_with(".toml") && !is_lock(path)
}

/// Its whole name counts, as in `Dockerfile.gpu.lock`. That has all platforms, but one that has a lock of its own keeps it.
pub fn of_dockerfile(dockerfile: &Path, platform: Option<Platform>) -> PathBuf {
    let own = platform.map(|platform| dockerfile.with_added_extension(format!("{}.lock", platform.architecture())));
    own.filter(|own| own.exists()).unwrap_or_else(|| dockerfile.with_added_extension("lock"))
}

pub fn of_manifest(manifest: &Path, platform: Option<Platform>) -> PathBuf {
    if is_dockerfile(manifest) {
        return of_dockerfile(manifest, platform);
    }
    let folder = folder_of(manifest);
    let mut name = manifest.file_stem().unwrap_or_default().to_owned();
    name.push(platform.map_or(".lock".to_owned(), |platform| format!(".{}.lock", platform.architecture())));
    let beside =
        if folder.ends_with("images") { folder.with_file_name("lockfiles") } else { folder.join("../lockfiles") };
    let is_in_images = folder.canonicalize().is_ok_and(|folder| folder.ends_with("images"));
    if is_in_images && beside.is_dir() { beside.join(name) } else { manifest.with_file_name(name) }
}

pub fn find(lock: &Path) -> PathBuf {
    let shelved = Path::new("lockfiles").join(lock);
    if !lock.exists() && lock.components().count() == 1 && shelved.exists() { shelved } else { lock.to_owned() }
}

/// The manifest that a lock of this name would be made from, if there is one.
pub fn manifest_of(lock: &Path) -> Option<PathBuf> {
    let (beside, folder) = (lock.with_extension("toml"), folder_of(lock));
    let name = beside.file_name()?;
    let project = if folder.ends_with("lockfiles") { folder.parent()? } else { lock.parent()? };
    let dockerfile = Some(lock.with_extension("")).filter(|path| is_dockerfile(path));
    [beside.clone(), project.join("images").join(name)].into_iter().chain(dockerfile).find(|path| path.is_file())
}

/// The lock or manifest that was probably meant by a name with another ending, or none.
pub fn nearest(mistyped: &Path) -> Option<PathBuf> {
    let lock = mistyped.with_extension("lock");
    Some(find(&lock)).filter(|lock| lock.is_file()).or_else(|| manifest_of(&lock)).filter(|meant| meant != mistyped)
}
