//! The files of a stack of layers, without their content.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};

use super::{Entry, Kind, Layer, Listed, Shape, Whiteout, list, whiteout};
use crate::platform::parallel;
use crate::platform::store::Store;

#[derive(Debug, Clone)]
pub struct Node {
    pub shape: Shape,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u64,
    /// The positions of the layer, and of the entry in its listing, that have its content. Hard links share them.
    pub origin: (u32, u32),
    pub children: Children,
}

/// Shared until they change, so that each operation can have a tree of its own.
#[derive(Debug, Clone, Default)]
pub struct Children(Option<Arc<Names>>);

type Names = BTreeMap<Box<str>, Node>;

impl Children {
    fn for_changing(&mut self) -> &mut Names {
        Arc::make_mut(self.0.get_or_insert_default())
    }

    fn clear(&mut self) {
        self.0 = None;
    }
}

impl std::ops::Deref for Children {
    type Target = Names;

    fn deref(&self) -> &Names {
        static NONE: Names = Names::new();
        self.0.as_deref().unwrap_or(&NONE)
    }
}

impl<'a> IntoIterator for &'a Children {
    type Item = (&'a Box<str>, &'a Node);
    type IntoIter = std::collections::btree_map::Iter<'a, Box<str>, Node>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl Default for Node {
    fn default() -> Self {
        Self {
            shape: Shape::Folder,
            mode: 0o755,
            uid: 0,
            gid: 0,
            mtime: 0,
            origin: (0, 0),
            children: Children::default(),
        }
    }
}

/// Paths given to a tree may start with a slash. Those it returns do not.
#[derive(Debug, Clone, Default)]
pub struct Tree {
    root: Node,
    layers: u32,
}

fn parts(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('/').filter(|part| !matches!(*part, "" | "."))
}

impl Tree {
    pub fn of(store: &Store, layers: &[Layer], workers: usize) -> Result<Self> {
        let mut tree = Self::default();
        tree.add_layers(store, layers, workers).map(|()| tree)
    }

    pub fn add_layers(&mut self, store: &Store, layers: &[Layer], workers: usize) -> Result<()> {
        // Read in parallel, then applied one by one, so that few listings are in memory at once.
        parallel::map(workers, layers, |layer| list(store, layer).map(drop))?;
        for layer in layers {
            self.apply(list(store, layer)?);
        }
        Ok(())
    }

    fn apply(&mut self, listing: Vec<Listed>) {
        let (layer, mut listing) = (self.layers, Vec::from_iter((0..).zip(listing)));
        self.layers += 1;
        // Whiteouts only affect the layers below, wherever they stand in the tar.
        listing.retain(|(_, listed)| {
            match whiteout(Path::new(&listed.path)) {
                Some(Whiteout::Path(path)) => self.remove(&path.to_string_lossy()),
                Some(Whiteout::Opaque(folder)) => self.make(&folder.to_string_lossy()).children.clear(),
                None => return true,
            }
            false
        });
        for (position, listed) in listing {
            let target = listed.hard_link.and_then(|target| self.get(&target));
            let linked = target.map(|it| (it.shape.clone(), it.origin, it.mtime));
            let real = self.behind_link_of(layer, &listed.path);
            let node = self.make(real.as_ref().unwrap_or(&listed.path));
            (node.shape, node.origin, node.mtime) = linked.unwrap_or((listed.shape, (layer, position), listed.mtime));
            (node.mode, node.uid, node.gid) = (listed.mode, listed.uid, listed.gid);
            if node.shape != Shape::Folder {
                node.children.clear();
            }
        }
    }

    /// Where `path` is, if it leads through a link of its own `layer`. That of a lower layer is hidden instead.
    fn behind_link_of(&self, layer: u32, path: &str) -> Option<String> {
        let (folder, name) = path.rsplit_once('/')?;
        let mut node = &self.root;
        for part in parts(folder) {
            node = node.children.get(part)?;
            if matches!(node.shape, Shape::Symlink(_)) && node.origin.0 == layer {
                return Some(format!("{}/{name}", self.resolve(folder).ok()?));
            }
        }
        None
    }

    /// The node at `path`, with folders made on the way as an overlay would show them.
    fn make(&mut self, path: &str) -> &mut Node {
        parts(path).fold(&mut self.root, |node, part| {
            if node.shape != Shape::Folder {
                *node = Node::default();
            }
            node.children.for_changing().entry(part.into()).or_default()
        })
    }

    pub fn remove(&mut self, path: &str) {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        if let Some(folder) =
            parts(folder).try_fold(&mut self.root, |node, part| node.children.for_changing().get_mut(part))
        {
            folder.children.for_changing().remove(name);
        }
    }

    /// The latest time of a file or folder that is earlier than `limit`.
    pub fn newest_before(&self, limit: u64) -> u64 {
        let mut newest = 0;
        let mut todo = vec![&self.root];
        while let Some(node) = todo.pop() {
            if node.mtime < limit {
                newest = newest.max(node.mtime);
            }
            todo.extend(node.children.values());
        }
        newest
    }

    /// The absolute paths of all that has this name.
    pub fn paths_named(&self, name: &str) -> Vec<PathBuf> {
        let mut found = Vec::new();
        let mut todo = vec![(PathBuf::from("/"), &self.root)];
        while let Some((folder, node)) = todo.pop() {
            found.extend(node.children.contains_key(name).then(|| folder.join(name)));
            let folders = node.children.iter().filter(|(_, child)| !child.children.is_empty());
            todo.extend(folders.map(|(name, child)| (folder.join(&**name), child)));
        }
        found
    }

    /// Follows no links.
    pub fn get(&self, path: &str) -> Option<&Node> {
        parts(path).try_fold(&self.root, |node, part| node.children.get(part))
    }

    /// Follows all links.
    pub fn find(&self, path: &str) -> Option<&Node> {
        self.get(&self.resolve(path).ok()?)
    }

    /// Those that the file at `path` states, if it describes a package.
    pub fn licences(&self, path: &str) -> Vec<String> {
        match self.find(path) {
            Some(Node { shape: Shape::File { licences, .. }, .. }) => licences.to_vec(),
            _ => Vec::new(),
        }
    }

    /// The real path of `path`, which need not exist.
    pub fn resolve(&self, path: &str) -> Result<String> {
        let mut todo: Vec<_> = parts(path).rev().collect();
        let mut real: Vec<(&str, Option<&Node>)> = Vec::new();
        let mut links = 0;
        while let Some(part) = todo.pop() {
            if part == ".." {
                real.pop();
                continue;
            }
            let folder = real.last().map_or(Some(&self.root), |(_, node)| *node);
            match folder.and_then(|folder| folder.children.get(part)) {
                Some(Node { shape: Shape::Symlink(target), .. }) => {
                    links += 1;
                    if links > 40 {
                        bail!("the links on the way to {path} form a loop");
                    }
                    if target.starts_with('/') {
                        real.clear();
                    }
                    todo.extend(parts(target).rev());
                }
                node => real.push((part, node)),
            }
        }
        Ok(real.iter().map(|(part, _)| *part).collect::<Vec<_>>().join("/"))
    }

    /// Where a file put at `path` lands: links are followed, except at the file itself.
    pub fn place(&self, path: &str) -> Result<String> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let folder = self.resolve(folder)?;
        Ok(if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") })
    }

    /// The topmost paths below `folder` that go if `files` do, with their bytecode. An empty folder would still import.
    pub fn emptied_by(&self, files: &BTreeSet<String>, folder: &str) -> Vec<PathBuf> {
        fn goes(node: &Node, path: &str, files: &BTreeSet<String>, found: &mut Vec<PathBuf>) -> bool {
            let mut below = Vec::new();
            let mut is_emptied = true;
            for (name, child) in &node.children {
                is_emptied &= goes(child, &format!("{path}/{name}"), files, &mut below);
            }
            let source = path
                .rsplit_once("/__pycache__/")
                .and_then(|(folder, name)| Some(format!("{folder}/{}.py", name.split_once('.')?.0)));
            let is_listed = files.contains(path) || source.is_some_and(|source| files.contains(&source));
            let goes = if node.children.is_empty() { is_listed } else { is_emptied };
            found.extend(if goes { vec![path.into()] } else { below });
            goes
        }
        let mut found = Vec::new();
        self.get(folder).map(|node| goes(node, folder, files, &mut found));
        found
    }

    /// The content of one of the files that listings keep.
    pub fn read(&self, store: &Store, path: &str) -> Result<Option<Vec<u8>>> {
        match self.find(path) {
            Some(Node { shape: Shape::File { kept: Some(digest), .. }, .. }) => store.read(digest).map(Some),
            _ => Ok(None),
        }
    }

    pub fn read_text(&self, store: &Store, path: &str) -> Result<Option<String>> {
        Ok(self.read(store, path)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Adds to `entries` the folders that lead to them, with the modes and owners they have here.
    /// A runtime would otherwise reset those.
    pub fn add_parents<T>(&self, entries: &mut BTreeMap<PathBuf, T>, wrap: impl Fn(Entry) -> T) -> Result<()> {
        let mut parents = BTreeMap::new();
        for path in entries.keys() {
            for folder in path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
                if parents.contains_key(folder) {
                    break;
                }
                let new = Node::default();
                let node = self.get(&folder.to_string_lossy()).unwrap_or(&new);
                if node.shape != Shape::Folder {
                    bail!("/{} cannot be added, because /{} is not a folder", path.display(), folder.display());
                }
                let entry = Entry::new(folder, Kind::Folder, node.mode).owned_by(node.uid, node.gid);
                parents.insert(folder.to_owned(), entry);
            }
        }
        for (folder, entry) in parents {
            entries.entry(folder).or_insert_with(|| wrap(entry));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(layers: &[&[&str]]) -> Tree {
        let listed = |text: &&str| {
            let (path, shape) = match text.split_once(" -> ") {
                Some((path, target)) => (path, Shape::Symlink(target.into())),
                None => (*text, Shape::File { size: 0, crc: 0, kept: None, licences: Box::default() }),
            };
            Listed { path: path.into(), shape, mode: 0o644, uid: 0, gid: 0, mtime: 0, hard_link: None }
        };
        let mut tree = Tree::default();
        layers.iter().for_each(|layer| tree.apply(layer.iter().map(listed).collect()));
        tree
    }

    #[test]
    fn an_opaque_marker_hides_only_the_layers_below() {
        let tree = tree(&[&["d/old", "e/gone", "e/kept"], &["d/new", "d/.wh..wh..opq", "e/.wh.gone"]]);
        let names = |path| tree.get(path).unwrap().children.keys().map(|name| &**name).collect::<Vec<_>>();
        assert_eq!((names("d"), names("e")), (vec!["new"], vec!["kept"]));
    }

    #[test]
    fn an_entry_goes_through_a_link_of_its_own_layer_alone() {
        let tree = tree(&[&["d/kept", "own -> d", "lower -> d", "own/x"], &["lower/y"]]);
        assert!(tree.get("d/x").is_some() && tree.find("own/kept").is_some());
        assert!(tree.get("lower/y").is_some() && tree.get("d/y").is_none());
    }

    #[test]
    fn links_resolve_inside_the_image() {
        let tree =
            tree(&[&["usr/lib/x", "lib -> usr/lib", "usr/lib/up -> ../../../..", "abs -> /lib", "loop -> loop"]]);
        assert_eq!(tree.place("/abs/new/y.so").unwrap(), "usr/lib/new/y.so");
        assert_eq!(tree.place("/lib/up").unwrap(), "usr/lib/up");
        assert_eq!(tree.resolve("/lib/up/etc").unwrap(), "etc");
        assert!(tree.resolve("loop/x").is_err());
    }
}
