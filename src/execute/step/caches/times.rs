//! An image's times say nothing of when a file was edited, and make, ninja and cargo go by that. So a cache notes the
//! files that its steps have seen, and one that has changed gets the time at which that was first noticed.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::note::{Note, Seen};
use crate::execute::step::setting::Step;
use crate::format::EPOCH;
use crate::oci::layer::{Node, Shape};
use crate::text;

/// For a manifest's step, whose sources are not noted. All that an earlier build left is then older than any file.
pub fn outdate(cache: &Path) {
    let time = Timespec { tv_sec: EPOCH.cast_signed() - 2, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    for entry in walkdir::WalkDir::new(cache).into_iter().flatten() {
        rustix::fs::utimensat(CWD, entry.path(), &times, AtFlags::SYMLINK_NOFOLLOW).ok();
    }
}

/// A file that is new counts as edited only if the command `has_run` before, as it can otherwise have made nothing.
pub fn note_files(step: &Step, note: &mut Note, has_run: bool) -> Result<()> {
    // Some tools compare whole seconds, and the cache may come from a machine whose clock is ahead.
    let now = SystemTime::now().max(SystemTime::UNIX_EPOCH + Duration::from_secs(note.ended + 1));
    let seen = &mut note.seen;
    for (path, (size, crc)) in files_above_base(step)? {
        let since = match seen.get(&path) {
            Some(earlier) if (earlier.size, earlier.crc) == (size, crc) => continue,
            Some(_) => Some(now),
            None => has_run.then_some(now),
        };
        seen.insert(path, Seen { size, crc, since });
    }
    Ok(())
}

/// The files of the step that need another time, by what each of its caches has seen.
pub fn renewed<'n>(
    step: &Step,
    all: impl Iterator<Item = &'n BTreeMap<String, Seen>>,
) -> Result<Vec<(String, SystemTime)>> {
    let mut latest = BTreeMap::new();
    for (path, since) in all.flatten().filter_map(|(path, seen)| Some((path, seen.since?))) {
        latest.entry(path).and_modify(|time| *time = since.max(*time)).or_insert(since);
    }
    if latest.is_empty() {
        return Ok(Vec::new());
    }
    // What the step makes from them must be newer still.
    let ahead = latest.values().filter_map(|time| time.duration_since(SystemTime::now()).ok()).max();
    std::thread::sleep(ahead.unwrap_or_default().min(Duration::from_secs(1)));
    let files = files_above_base(step)?;
    Ok(latest
        .into_iter()
        .filter(|(path, _)| files.contains_key(*path))
        .map(|(path, time)| (path.clone(), time))
        .collect())
}

/// With their sizes and checksums. A folder counts too, by its names, as cargo tells from its time that a file is gone.
fn files_above_base(step: &Step) -> Result<BTreeMap<String, (u64, u32)>> {
    let tree = step.tree_with_mounts()?;
    let first_layer = step.assembly.unshipped.as_ref().map_or(0, |unshipped| unshipped.base.layers.len());
    let mut files = BTreeMap::new();
    let mut folders = Vec::<(String, &Node)>::from_iter(tree.get("").map(|root| (String::new(), root)));
    while let Some((start, folder)) = folders.pop() {
        // A tree has that sign in the place of any byte that is not UTF-8.
        for (name, node) in folder.children.iter().filter(|(name, _)| !name.contains(char::REPLACEMENT_CHARACTER)) {
            match node.shape {
                Shape::Folder => {
                    if node.origin.0 as usize >= first_layer {
                        let names = text::join(node.children.keys(), "/");
                        files.insert(format!("{start}{name}"), (names.len() as u64, crc32fast::hash(names.as_bytes())));
                    }
                    folders.push((format!("{start}{name}/"), node));
                }
                Shape::File { size, crc, .. }
                    if node.origin.0 as usize >= first_layer && !is_compiled(folder, name) =>
                {
                    files.insert(format!("{start}{name}"), (size, crc));
                }
                _ => {}
            }
        }
    }
    Ok(files)
}

/// Python would write the bytecode of such a module anew if it had another time, and that would be in the layer.
fn is_compiled(folder: &Node, name: &str) -> bool {
    let Some((module, bytecode)) = name.strip_suffix("py").zip(folder.children.get("__pycache__")) else {
        return false;
    };
    module.ends_with('.') && bytecode.children.keys().any(|other| other.starts_with(module))
}
