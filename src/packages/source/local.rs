//! Trees from this machine's files.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::files::{At, File, Files, Item, name_of};
use super::patterns::Matcher;
use crate::format::Format;
use crate::platform::store::{Blob, Digest};
use crate::report::Problem;

/// Hashes a file or a folder. What differs between two clones of a project is left out: `.git`,
/// folders marked as caches, empty folders, and mlimg's locks, which would hold their own hash.
pub fn read_local(root: &Path, exclude: &Matcher, format: Format) -> Result<Files> {
    read_without(root, |path, real, is_folder| {
        let is_excluded = exclude.matches(path, is_folder);
        if format.knows_caches && !is_excluded && !path.is_empty() {
            refuse_cached_models(real)?;
        }
        Ok(is_excluded)
    })
}

/// The Hub's client marks its folder as a cache, and an image that lacks a model looks whole.
pub(super) fn refuse_cached_models(folder: &Path) -> Result<()> {
    let is_model =
        |inner: &PathBuf| inner.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"));
    if folder.join("CACHEDIR.TAG").exists() && crate::platform::files::list(folder).iter().any(is_model) {
        let problem = Problem::usage(format!("{} has models, but is marked as a cache", folder.display()));
        bail!(problem.hint("add it to `exclude`; to have its models, copy that folder by itself, or use [model]"));
    }
    Ok(())
}

/// Puts files in the place of the links that lead from a snapshot of the Hub's cache to its blobs, unless `root` has those too.
pub fn follow_snapshot_links(root: &Path, files: &mut Files) -> Result<()> {
    let root = fs_err::canonicalize(root)?;
    for (path, item) in &mut files.0 {
        let (Item::Link(target), link) = (&item, root.join(path)) else { continue };
        let Some(rest) = link.ancestors().zip(0..).find_map(|(folder, depth)| {
            let is_outside = folder.ends_with("snapshots") && root.starts_with(folder) && depth > 0;
            target.strip_prefix(&format!("{}blobs/", "../".repeat(depth))).filter(|_| is_outside)
        }) else {
            continue;
        };
        if !rest.contains('/') {
            let problem =
                |_| Problem::usage(format!("{} leads to no file", link.display())).hint("download the model again");
            let status = link.metadata().map_err(problem)?;
            let blob = Blob { digest: Digest::of_file(&link)?, size: status.len() };
            *item = Item::File(File { blob, is_executable: false, at: At::Host(link) });
        }
    }
    Ok(())
}

/// `is_left_out` gets each path in the tree, the real one, and whether it is a folder, parents first.
pub(super) fn read_without(
    root: &Path,
    mut is_left_out: impl FnMut(&str, &Path, bool) -> Result<bool>,
) -> Result<Files> {
    let real =
        root.canonicalize().map_err(|error| Problem::usage(format!("cannot read {}: {error}", root.display())))?;
    let mut files = Files::default();
    let mut walk = walkdir::WalkDir::new(&real).into_iter();
    while let Some(entry) = walk.next().transpose()? {
        let (path, kind) = (name_of(entry.path().strip_prefix(&real)?)?, entry.file_type());
        let is_own = entry.file_name() == ".git" || entry.path().join("CACHEDIR.TAG").exists() || is_lock(entry.path());
        let is_excluded = is_left_out(&path, entry.path(), kind.is_dir())?;
        if (is_excluded || is_own) && !path.is_empty() {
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

fn opens_with(file: &Path, mark: &str) -> bool {
    let mut start = Vec::new();
    file.is_file()
        && std::fs::File::open(file).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
        && String::from_utf8_lossy(&start).contains(mark)
}

pub fn is_lock_of_manifest(path: &Path) -> bool {
    // In version 2, `Dockerfile.lock` has the same first line, so only the file beside it tells them apart.
    opens_with(path, "Written by `mlimg lock`. Edit the manifest") && !path.with_extension("").is_file()
}

pub fn is_lock(path: &Path) -> bool {
    let has_the_mark = |file: &Path| opens_with(file, "Written by `mlimg lock`");
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("lock") => has_the_mark(path),
        // The folder beside a Dockerfile's.
        Some("files") => has_the_mark(&path.join(".gitattributes")),
        _ => false,
    }
}
