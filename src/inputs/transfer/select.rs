//! Which files `from` means, whatever holds them.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::keys::Transfer;
use crate::oci::layer::{Entry, Kind};
use crate::packages::source::{Dockerignore, pattern};
use crate::platform::files;
use crate::report::Problem;

/// In a pack, what each match of `from` gives is below its number and one of these.
pub const FOLDER: &str = "folder";
pub const FILE: &str = "file";

/// Where a pack of `path` alone has it: if it is a folder, and if it is a file.
pub fn first_match(path: &str) -> [String; 2] {
    [format!("{:08}/{FOLDER}", 0), format!("{:08}/{FILE}/{}", 0, path.rsplit('/').next().unwrap_or_default())]
}

/// Paths are relative, and lead through no link.
pub trait Origin {
    fn entry(&self, path: &Path) -> Result<Option<Entry>>;
    fn names(&self, folder: &Path) -> Result<Vec<OsString>>;
}

/// A path in the origin, and its entry in the pack.
pub type Chosen = (PathBuf, Entry);

pub fn select(origin: &dyn Origin, ignored: &Dockerignore, transfer: &Transfer) -> Result<Vec<Chosen>> {
    let excluded = &Dockerignore::parse(transfer.exclude.iter().map(String::as_str))?;
    let (walk, mut chosen, mut count) = (Walk { origin, ignored, excluded }, Vec::new(), 0);
    let whole = transfer.from.is_empty().then_some(".");
    for glob in transfer.from.iter().map(String::as_str).chain(whole) {
        let before = count;
        for named in walk.matches(&files::plain(Path::new(glob)), transfer.parents)? {
            let real = walk.resolve(&named)?;
            let Some(entry) = origin.entry(&real)? else { continue };
            let is_folder = entry.kind == Kind::Folder;
            let mut top =
                PathBuf::from(format!("{count:08}")).join(if is_folder || transfer.parents { FOLDER } else { FILE });
            let mut found = Vec::new();
            if transfer.parents {
                let dropped =
                    glob.split_once("/./").map_or(0, |(start, _)| files::plain(Path::new(start)).iter().count());
                for (position, name) in named.iter().enumerate().skip(dropped) {
                    top.push(name);
                    let folder = walk.resolve(&named.iter().take(position + 1).collect::<PathBuf>())?;
                    let entry = origin.entry(&folder)?.filter(|_| folder != real);
                    found.extend(entry.map(|entry| (folder, Entry { path: top.clone(), ..entry })));
                }
            } else if !is_folder {
                top.push(named.file_name().unwrap_or_default());
            }
            let inner = if is_folder { Path::new("") } else { Path::new(named.file_name().unwrap_or_default()) };
            let own = walk.below(&real, inner, Entry { path: top, ..entry })?;
            if !own.is_empty() || excluded.leaves_out(inner) {
                count += 1;
                chosen.extend(found.into_iter().chain(own));
            }
        }
        // As in Docker, a pattern may match nothing.
        if count == before && !glob.contains(['*', '?', '[']) {
            let hint = "check the name, the context and its .dockerignore";
            bail!(Problem::usage(format!("there is no `{glob}` to take")).hint(hint));
        }
    }
    Ok(chosen)
}

struct Walk<'a> {
    origin: &'a dyn Origin,
    ignored: &'a Dockerignore,
    excluded: &'a Dockerignore,
}

impl Walk<'_> {
    /// Links are followed as if the origin were the root, so none leads out of it.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let (mut real, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
        while let Some(part) = rest.components().next() {
            let after: PathBuf = rest.components().skip(1).collect();
            match part {
                Component::Normal(name) => real.push(name),
                Component::ParentDir => drop(real.pop()),
                Component::RootDir => real.clear(),
                _ => {}
            }
            rest = after;
            if let Some(Entry { kind: Kind::Symlink(target), .. }) = self.origin.entry(&real)? {
                links += 1;
                ensure!(links <= 40, "the links on the way to {} form a loop", path.display());
                real.pop();
                rest = target.join(rest);
            }
        }
        Ok(real)
    }

    fn names(&self, folder: &Path, follows_links: bool) -> Result<Vec<OsString>> {
        let real = self.resolve(folder)?;
        let is_folder = self.origin.entry(&real)?.is_some_and(|entry| entry.kind == Kind::Folder);
        if is_folder && (follows_links || real == folder) { self.origin.names(&real) } else { Ok(Vec::new()) }
    }

    fn matches(&self, glob: &Path, has_double_star: bool) -> Result<Vec<PathBuf>> {
        let mut found = vec![PathBuf::new()];
        for part in glob.iter().map(|part| part.to_string_lossy()) {
            let (is_deep, mut next) = (has_double_star && part == "**", Vec::new());
            found.reverse();
            while let Some(folder) = found.pop() {
                if is_deep {
                    found.extend(self.names(&folder, false)?.iter().map(|name| folder.join(name)));
                    next.push(folder);
                } else if part.contains(['*', '?', '[']) {
                    let (pattern, names) = (pattern(&part)?, self.names(&folder, true)?);
                    let names = names.iter().filter(|name| pattern.matches(&name.to_string_lossy()));
                    next.extend(names.map(|name| folder.join(name)));
                } else {
                    next.push(folder.join(&*part));
                }
            }
            found = next;
        }
        Ok(found)
    }

    /// `entry` and all below it. A folder that is left out is still there if something in it is.
    fn below(&self, real: &Path, inner: &Path, entry: Entry) -> Result<Vec<Chosen>> {
        let rules = [(self.ignored, real), (self.excluded, inner)];
        let mut found = Vec::new();
        let is_closed = rules.iter().any(|(rules, path)| rules.leaves_out(path) && !rules.reaches_into(path));
        if entry.kind == Kind::Folder && !is_closed {
            for name in self.origin.names(real)? {
                if let Some(child) = self.origin.entry(&real.join(&name))? {
                    let child = Entry { path: entry.path.join(&name), ..child };
                    found.extend(self.below(&real.join(&name), &inner.join(&name), child)?);
                }
            }
        }
        if !found.is_empty() || !rules.iter().any(|(rules, path)| rules.leaves_out(path)) {
            found.insert(0, (real.to_owned(), entry));
        }
        Ok(found)
    }
}
