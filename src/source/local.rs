//! Trees from this machine's files.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;

use super::files::{At, File, Files, Item, name_of};
use super::patterns::Matcher;
use crate::store::{Blob, Digest};
use crate::util::Problem;

/// Hashes a file or a folder. What differs between two clones of a project is left out: `.git`,
/// folders marked as caches, empty folders, and mlimg's locks, which would hold their own hash.
pub fn read_local(root: &Path, exclude: &Matcher) -> Result<Files> {
    let real =
        root.canonicalize().map_err(|error| Problem::usage(format!("cannot read {}: {error}", root.display())))?;
    let mut files = Files::default();
    let mut walk = walkdir::WalkDir::new(&real).into_iter();
    while let Some(entry) = walk.next().transpose()? {
        let (path, kind) = (name_of(entry.path().strip_prefix(&real)?)?, entry.file_type());
        let is_own = entry.file_name() == ".git" || entry.path().join("CACHEDIR.TAG").exists() || is_lock(entry.path());
        if !path.is_empty() && (is_own || exclude.matches(&path, kind.is_dir())) {
            if kind.is_dir() {
                walk.skip_current_dir();
            }
        } else if kind.is_symlink() {
            files.0.insert(path, Item::Link(fs_err::read_link(entry.path())?.to_string_lossy().into_owned()));
        } else if kind.is_file() {
            let status = fs_err::metadata(entry.path())?;
            let blob = Blob { digest: Digest::of_file(entry.path())?, size: status.len() };
            let is_executable = status.permissions().mode() & 0o100 != 0;
            files.0.insert(path, Item::File(File { blob, is_executable, at: At::Host(entry.into_path()) }));
        }
    }
    Ok(files)
}

fn is_lock(path: &Path) -> bool {
    let mut start = [0; 32];
    path.extension().is_some_and(|extension| extension == "lock")
        && path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && String::from_utf8_lossy(&start).contains("Written by `mlimg lock`")
}
