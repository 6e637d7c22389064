//! Turns what a job did into tar entries.
//!
//! The upper folder only says where to look. What is written is the difference between the trees
//! before and after, because merely opening a file for writing copies it up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use glob::Pattern;

use super::Capture;
use super::even_out::even_out;
use super::root::{self, EMPTY, MERGED, UPPER};
use crate::layer::{Entry, Kind, padding, whiteout};
use crate::store::Digest;
use crate::util::{Problem, text};

/// Not the overlay's own attributes, nor the host's SELinux labels.
pub fn is_portable_xattr(name: &str) -> bool {
    name == "security.capability" || (name.starts_with("user.") && !name.starts_with("user.overlay."))
}

/// The files that `write` leaves in its folder: a tar without an end, and lines for the user.
pub const ENTRIES: &str = "entries";
pub const NOTES: &str = "notes";

pub fn write(layer_count: usize, capture: &Capture, folder: &Path) -> Result<()> {
    let format = capture.format;
    let ignore =
        if capture.is_like_docker { format.not_captured_of_dockerfiles.to_vec() } else { format.not_captured.concat() };
    let ignore = ignore.into_iter().map(Pattern::new).collect::<Result<_, _>>()?;
    let caches = capture.caches.iter().map(|glob| Pattern::new(glob)).collect::<Result<_, _>>()?;
    let (before, guide) = if capture.everything { (EMPTY, MERGED) } else { (root::mount_before(layer_count)?, UPPER) };
    let mut trees =
        Trees { before: Path::new(before), guide: Path::new(guide), ignore, caches, capture, dropped: BTreeSet::new() };
    let mut output = BufWriter::with_capacity(1 << 18, fs_err::File::create(folder.join(ENTRIES))?);
    let mut first_names = HashMap::new();
    for (mut entry, inode) in trees.changes(Path::new(""), true)? {
        if let Some(inode) = inode {
            let first = first_names.entry(inode).or_insert_with(|| entry.path.clone());
            if *first != entry.path {
                entry.kind = Kind::HardLink(first.clone());
            }
        }
        let real = Path::new(MERGED).join(&entry.path);
        let evened = (capture.evens_out && entry.size() > 0).then(|| even_out(&real)).transpose()?.flatten();
        evened.iter().for_each(|bytes| entry.kind = Kind::File { size: bytes.len() as u64 });
        output.write_all(&entry.header())?;
        if entry.size() > 0 {
            refuse_forbidden(capture, &entry.path)?;
            match evened {
                Some(bytes) => output.write_all(&bytes)?,
                None => drop(io::copy(&mut fs_err::File::open(real)?, &mut output)?),
            }
            output.write_all(padding(entry.size()))?;
        }
    }
    let dropped = trees.dropped.iter().map(|pattern| format!("/{}", pattern.trim_end_matches("/*")));
    let note = format!("Left out of the layer, as logs, caches or a machine's own: {}", text::join(dropped, ", "));
    fs_err::write(folder.join(NOTES), if trees.dropped.is_empty() { "" } else { &note })?;
    Ok(output.flush()?)
}

fn refuse_forbidden(capture: &Capture, path: &Path) -> Result<()> {
    // A clone keeps the address that it came from, where a stand-in does no harm.
    let longest = capture.forbidden.iter().map(|(text, _)| text.len()).max();
    let Some(longest) = longest.filter(|_| !path.iter().any(|part| part == ".git")) else { return Ok(()) };
    let (mut file, mut window) = (fs_err::File::open(Path::new(MERGED).join(path))?, Vec::new());
    while (&mut file).take(1 << 18).read_to_end(&mut window)? > 0 {
        let is_held = |(text, _): &&(String, String)| memchr::memmem::find(&window, text.as_bytes()).is_some();
        if let Some((_, what)) = capture.forbidden.iter().find(is_held) {
            let problem = Problem::failed(format!("/{} holds {what}, which no image may", path.display()));
            bail!(problem.hint("remove that file in the same step"));
        }
        window.drain(..window.len().saturating_sub(longest));
    }
    Ok(())
}

struct Trees<'a> {
    before: &'a Path,
    guide: &'a Path,
    ignore: Vec<Pattern>,
    caches: Vec<Pattern>,
    capture: &'a Capture,
    /// The patterns that have kept a file out.
    dropped: BTreeSet<String>,
}

/// An entry, and its device and inode if it is a file with several names.
type Change = (Entry, Option<(u64, u64)>);

impl Trees<'_> {
    /// What changed below `folder`, in order.
    fn changes(&mut self, folder: &Path, was_folder: bool) -> Result<Vec<Change>> {
        let merged = Path::new(MERGED);
        let kept = |tree: &Path| {
            let mut all = names(&tree.join(folder))?;
            all.retain(|name| !self.capture.skip.contains(&folder.join(name)));
            anyhow::Ok(all)
        };
        let now = kept(merged)?;
        let earlier = if was_folder { kept(self.before)? } else { BTreeSet::new() };
        let touched = names(&self.guide.join(folder))?;
        let mut changes: Vec<Change> =
            earlier.difference(&now).map(|gone| (Entry::whiteout(&folder.join(gone)), None)).collect();
        for name in touched.intersection(&now) {
            let path = folder.join(name);
            if let Some(glob) = self.caches.iter().find(|glob| glob.matches(&path.to_string_lossy())) {
                self.dropped.insert(glob.to_string());
                continue;
            }
            let Some(new) = describe(merged, &path)? else { continue };
            if whiteout(&path).is_some() && self.capture.format.refuses_ambiguity {
                let problem = Problem::failed(format!("/{} would mean a deletion in a layer", path.display()));
                bail!(problem.hint("give it a name that does not start with .wh., or remove it in the same step"));
            }
            let old = if earlier.contains(name) { describe(self.before, &path)? } else { None };
            if new.kind == Kind::Folder {
                let below = self.changes(&path, old.as_ref().is_some_and(|old| old.kind == Kind::Folder))?;
                if !below.is_empty() || old.as_ref() != Some(&new) {
                    changes.push((new, None));
                    changes.extend(below);
                }
                continue;
            }
            let content = |tree: &Path| Digest::of_file(&tree.join(&path));
            if old.as_ref() == Some(&new) && (new.size() == 0 || content(self.before)? == content(merged)?) {
                continue;
            }
            if let Some(glob) = self.ignore.iter().find(|glob| glob.matches(&path.to_string_lossy())) {
                self.dropped.insert(glob.to_string());
                continue;
            }
            let status = fs_err::symlink_metadata(self.guide.join(&path))?;
            changes.push((new, (status.is_file() && status.nlink() > 1).then(|| (status.dev(), status.ino()))));
        }
        Ok(changes)
    }
}

fn names(folder: &Path) -> Result<BTreeSet<OsString>> {
    fs_err::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Sockets and devices have no place in a layer.
fn describe(tree: &Path, path: &Path) -> Result<Option<Entry>> {
    let real = tree.join(path);
    let status = fs_err::symlink_metadata(&real)?;
    let kind = match status.file_type() {
        kind if kind.is_dir() => Kind::Folder,
        kind if kind.is_file() => Kind::File { size: status.len() },
        kind if kind.is_symlink() => Kind::Symlink(fs_err::read_link(&real)?),
        kind if kind.is_fifo() => Kind::Fifo,
        _ => return Ok(None),
    };
    let entry = Entry::new(PathBuf::from(path), kind, status.mode() & 0o7777).owned_by(status.uid(), status.gid());
    Ok(Some(Entry { xattrs: xattrs(&real)?, ..entry }))
}

fn xattrs(path: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut buffer = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut buffer).unwrap_or(0);
    let names = String::from_utf8_lossy(&buffer[..length]).into_owned();
    let mut found = BTreeMap::new();
    for name in names.split('\0').filter(|name| is_portable_xattr(name)) {
        let length = rustix::fs::lgetxattr(path, name, &mut buffer)?;
        found.insert(name.to_owned(), buffer[..length].to_vec());
    }
    Ok(found)
}
