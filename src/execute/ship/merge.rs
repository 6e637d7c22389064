//! What the layers of some steps leave above their base, as one set of files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::format::EPOCH;
use crate::oci::layer::{Entry, Item, Kind, Loose, Shape, Tree, Whiteout, whiteout};
use crate::packages::owners::Owner;
use crate::report::Problem;

#[derive(Default)]
pub struct Merged {
    pub files: Loose,
    /// For each of those.
    pub origins: BTreeMap<PathBuf, Origin>,
    /// The paths at and below which nothing of the base shows, each with the step that did that.
    cleared: BTreeMap<PathBuf, usize>,
}

pub struct Origin {
    pub step: usize,
    pub owner: Option<Arc<Owner>>,
}

fn shape_in<'t>(base: &'t Tree, path: &Path) -> Option<&'t Shape> {
    base.get(&path.to_string_lossy()).map(|node| &node.shape)
}

impl Merged {
    /// `owners` has one for each item of `layer`.
    pub fn add<'o>(&mut self, step: usize, layer: Loose, owners: impl Iterator<Item = Option<&'o Owner>>, base: &Tree) {
        let mut shared = BTreeMap::new();
        for ((path, mut item), owner) in layer.items.into_iter().zip(owners) {
            if let Some(Whiteout::Path(deleted)) = whiteout(&path) {
                self.remove(&deleted);
                self.cleared.insert(deleted, step);
                continue;
            }
            if item.entry.kind != Kind::Folder {
                self.remove(&path);
                if shape_in(base, &path) == Some(&Shape::Folder) {
                    self.cleared.insert(path.clone(), step);
                }
            }
            // Two steps may have given the same layer, and their files are still no links to each other.
            item.inode = item.inode.map(|(_, number)| (step as u64, number));
            let owner = owner.map(|owner| Arc::clone(shared.entry(owner).or_insert_with(|| owner.clone().into())));
            self.origins.insert(path, Origin { step, owner });
            self.files.add(item);
        }
        self.files.places.extend(layer.places);
    }

    /// With all that is below it.
    fn remove(&mut self, top: &Path) {
        let from_top = self.origins.range::<Path, _>((Bound::Included(top), Bound::Unbounded)).map(|(path, _)| path);
        for path in Vec::from_iter(from_top.take_while(|path| path.starts_with(top)).cloned()) {
            self.origins.remove(&path);
            self.files.items.remove(&path);
        }
    }

    /// After the last layer. Each deletion is of a path that no file has, so it can be in any layer.
    pub fn add_deletions(&mut self, base: &Tree) -> Result<()> {
        let cleared = std::mem::take(&mut self.cleared);
        for (path, step) in &cleared {
            if !path.ancestors().skip(1).any(|folder| cleared.contains_key(folder)) {
                self.hide(path, *step, base)?;
            }
        }
        Ok(())
    }

    fn hide(&mut self, path: &Path, step: usize, base: &Tree) -> Result<()> {
        let Some(node) = base.get(&path.to_string_lossy()) else { return Ok(()) };
        match self.files.items.get(path).map(|item| &item.entry.kind) {
            None => {
                let deletion = Entry::whiteout(path);
                self.origins.insert(deletion.path.clone(), Origin { step, owner: None });
                self.files.add(Item::without_content(deletion));
            }
            // A new folder would merge with the base's.
            Some(Kind::Folder) => {
                for name in node.children.keys() {
                    // A tree has that sign in the place of any byte that is not UTF-8.
                    if name.contains(char::REPLACEMENT_CHARACTER) {
                        let cause = format!("/{} is made anew, and had a name in it that is not UTF-8", path.display());
                        bail!(Problem::failed(cause).hint("delete that folder and make it again in one RUN"));
                    }
                    self.hide(&path.join(&**name), step, base)?;
                }
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// The files at `paths`, and the folders that lead to them. Those have a fixed time, so that the layer stays the
    /// same when another step adds to one.
    pub fn with_parents(&self, paths: &BTreeSet<PathBuf>) -> Result<Loose> {
        let mut part = self.files.only(paths);
        for path in paths {
            for folder in path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
                if part.items.contains_key(folder) {
                    break;
                }
                let item =
                    self.files.items.get(folder).with_context(|| format!("no layer has /{}", folder.display()))?;
                part.add(Item::without_content(Entry { mtime: EPOCH, ..item.entry.clone() }));
            }
        }
        Ok(part)
    }
}
