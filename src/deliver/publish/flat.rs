//! The files that some layers leave, as one tar. Each layer is read once, and nothing is unpacked.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tar::{Builder, EntryType, Header};

use crate::machine::Machine;
use crate::oci::layer::{Layer, Node, Shape, TarEntry, Tree, clean_path, each_listed, is_portable_xattr};
use crate::report::progress::Task;

/// What a tree has, by path.
#[derive(Default)]
pub struct Sorted<'t> {
    pub folders: BTreeMap<String, &'t Node>,
    /// The paths of each other entry, by its origin.
    others: BTreeMap<(u32, u32), Vec<String>>,
}

impl<'t> Sorted<'t> {
    pub fn of(tree: &'t Tree) -> Self {
        let mut sorted = Self::default();
        tree.get("").into_iter().for_each(|root| sorted.add_children(root, ""));
        sorted
    }

    fn add_children(&mut self, node: &'t Node, path: &str) {
        for (name, child) in &node.children {
            let path = format!("{path}{name}");
            if child.shape == Shape::Folder {
                self.add_children(child, &format!("{path}/"));
                self.folders.insert(path, child);
            } else {
                self.others.entry(child.origin).or_default().push(path);
            }
        }
    }

    /// All but the folders, below `prefix`, in the order of the `layers` that the tree was made of.
    pub fn append_others(
        mut self,
        machine: &Machine,
        layers: &[Layer],
        prefix: &Path,
        tar: &mut Builder<impl Write>,
    ) -> Result<()> {
        let task = Task::start("Writing the image's files", Some(layers.iter().map(|layer| layer.blob.size).sum()));
        for (number, layer) in (0..).zip(layers) {
            let mut position = 0;
            each_listed(layer, task.watch(machine.store.open_blob(&layer.blob.digest)?), |listed, entry| {
                position += 1;
                let Some(paths) = self.others.remove(&(number, position - 1)) else { return Ok(()) };
                // A listing has names as text, and the entry as they are.
                let own = clean_path(&entry.path()?)?;
                let paths =
                    paths.into_iter().map(|path| if path == listed { prefix.join(&own) } else { prefix.join(path) });
                append(tar, &paths.collect::<Vec<_>>(), entry).with_context(|| format!("cannot add /{listed}"))
            })?;
        }
        Ok(())
    }
}

pub fn append_all(machine: &Machine, layers: &[Layer], prefix: &Path, tar: &mut Builder<impl Write>) -> Result<()> {
    machine.store.gather(layers.iter().map(|layer| layer.blob))?;
    let tree = Tree::of(machine.store, layers, machine.workers)?;
    let sorted = Sorted::of(&tree);
    for (path, node) in &sorted.folders {
        let mut header = header(EntryType::Directory, node.mode, 0, node.mtime);
        header.set_uid(node.uid.into());
        header.set_gid(node.gid.into());
        tar.append_data(&mut header, prefix.join(path), io::empty())?;
    }
    sorted.append_others(machine, layers, prefix, tar)
}

/// Of root's.
pub fn header(kind: EntryType, mode: u32, size: u64, time: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(time);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// Files keep their times, on which a base's bytecode depends.
fn append(tar: &mut Builder<impl Write>, paths: &[PathBuf], entry: &mut TarEntry) -> Result<()> {
    let Some((first, others)) = paths.split_first() else { return Ok(()) };
    let stated = entry.header().clone();
    let mode = stated.mode()? & 0o7777;
    let header_of = |kind, size| {
        let mut header = header(kind, mode, size, stated.mtime().unwrap_or(0));
        header.set_uid(stated.uid().unwrap_or(0));
        header.set_gid(stated.gid().unwrap_or(0));
        header
    };
    match stated.entry_type() {
        kind @ EntryType::Symlink => {
            tar.append_link(&mut header_of(kind, 0), first, entry.link_name()?.unwrap_or_default())?
        }
        kind @ EntryType::Fifo => tar.append_data(&mut header_of(kind, 0), first, io::empty())?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let records = entry.pax_extensions()?.into_iter().flatten().flatten();
            let records = records.filter_map(|record| Some((record.key().ok()?, record.value_bytes())));
            tar.append_pax_extensions(
                records.filter(|(key, _)| key.strip_prefix("SCHILY.xattr.").is_some_and(is_portable_xattr)),
            )?;
            let size = entry.size();
            tar.append_data(&mut header_of(EntryType::Regular, size), first, entry.take(size))?;
        }
        // The runtimes bring their own devices.
        _ => return Ok(()),
    }
    others.iter().try_for_each(|path| Ok(tar.append_link(&mut header_of(EntryType::Link, 0), path, first)?))
}
