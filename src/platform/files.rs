//! Paths and whole-file writes.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

/// Replaces the file that `path` leads to in one step, so that a failure leaves what was there. A pipe or a
/// device is written to.
pub fn write_atomically(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let write = || -> Result<()> {
        let mut target = path.to_owned();
        // What /dev/stdout leads to is open already, and is not to be replaced even if it is a file.
        let is_descriptor =
            |link: &Path| folder_of(link).canonicalize().is_ok_and(|folder| folder.starts_with("/proc"));
        for _ in 0..40 {
            let Some(next) = target.read_link().ok().filter(|_| !is_descriptor(&target)) else { break };
            target = folder_of(&target).join(next);
        }
        let earlier = target.symlink_metadata().ok();
        if earlier.as_ref().is_some_and(|status| !status.is_file()) {
            return fill(&mut File::options().append(true).open(target)?);
        }
        let folder = folder_of(&target);
        fs_err::create_dir_all(&folder)?;
        let mode = earlier.map_or(0o666, |status| status.permissions().mode());
        let mut names = tempfile::Builder::new();
        names.prefix(".mlimg-").permissions(Permissions::from_mode(mode));
        // A file with no name leaves nothing behind if mlimg is killed. NFS has no such files.
        let Ok(nameless) =
            rustix::fs::open(&folder, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::from_raw_mode(mode))
        else {
            let mut temporary = names.tempfile_in(folder)?;
            fill(temporary.as_file_mut())?;
            return Ok(temporary.persist(target).map(drop)?);
        };
        let mut file = File::from(nameless);
        fill(&mut file)?;
        let own = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &own, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        // A link cannot replace a file.
        if link(&target).is_err() {
            names.make_in(folder, link)?.persist(target)?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    write_atomically(path, |file| Ok(file.write_all(content.as_ref())?))
}

pub fn folder_of(file: &Path) -> PathBuf {
    match file.parent() {
        Some(parent) if parent != Path::new("") => parent.to_owned(),
        _ => PathBuf::from("."),
    }
}

/// The way from `folder` to `target`. The folder may not exist yet.
pub fn relative_to(folder: &Path, target: &Path) -> Result<PathBuf> {
    let (folder, target) = (real_path(folder)?, real_path(target)?);
    let shared = folder.components().zip(target.components()).take_while(|(a, b)| a == b).count();
    let up = folder.components().skip(shared).map(|_| Component::ParentDir);
    let path: PathBuf = up.chain(target.components().skip(shared)).collect();
    Ok(if path.as_os_str().is_empty() { ".".into() } else { path })
}

/// Resolves the links in as much of `path` as exists.
pub fn real_path(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    for ancestor in path.ancestors() {
        if let Ok(mut real) = ancestor.canonicalize() {
            real.extend(path.strip_prefix(ancestor)?);
            return Ok(real);
        }
    }
    Ok(path)
}

/// The names in a folder, sorted; none if it cannot be read.
pub fn list(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Relative, and without `.` and `..`. Links are not looked at.
pub fn plain(path: &Path) -> PathBuf {
    let mut result = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => result.push(name),
            Component::ParentDir => drop(result.pop()),
            _ => {}
        }
    }
    result
}
