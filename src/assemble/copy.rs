//! The layer of a `[[copy]]`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::assembly::{Assembly, cached_layer};
use super::transfers::{files_of, stage_layers};
use crate::accounts::Accounts;
use crate::layer::{Entry, Kind, LayerWriter, Shape, Tree};
use crate::manifest::Copy;
use crate::source::{Files, Item, Place};
use crate::store::{Digest, Store};
use crate::util::{Problem, progress::Task, text};

/// A copy with its files at hand.
pub struct CopiedFiles<'a> {
    copy: &'a Copy,
    files: Files,
    /// Of a single file.
    name: String,
}

impl<'a> CopiedFiles<'a> {
    pub fn gather(assembly: &Assembly, copy: &'a Copy) -> Result<Self> {
        let (store, sources, folder) = (assembly.machine.store, assembly.sources, assembly.folder);
        let mut name = copy.file_name();
        let mut gather = || match (&copy.from, &copy.link) {
            (Some(Place::Source(source, path)), _) if let Some(layers) = stage_layers(assembly, source)? => {
                files_of(store, layers, path)
            }
            (Some(Place::Source(source, path)), _) => {
                if path.is_empty() {
                    name = sources.get(source)?.1.0.keys().next().cloned().unwrap_or_default();
                }
                sources.below(source, path)
            }
            (Some(Place::Step(step, path)), _) => assembly
                .state
                .results
                .get(step)
                .with_context(|| format!("the step {step} has not run"))?
                .outputs
                .below(path),
            (None, Some(target)) => Ok(Files::single(Item::Link(target.clone()))),
            _ if let Some((files, kept)) = copy.tree.and_then(|tree| recall(store, &tree)) => {
                name = kept;
                Ok(files)
            }
            _ => match copy.local_files(folder, assembly.format)? {
                Some((files, digest)) if copy.tree == Some(digest) => Ok(files),
                _ => {
                    bail!(Problem::usage("its files are not the ones that were locked").hint("run `mlimg lock` again"))
                }
            },
        };
        let files = gather().with_context(|| format!("cannot copy to {}", copy.to))?;
        let excluded = copy.exclude.matcher(assembly.format)?;
        Ok(Self { copy, files: files.retain(|path, item| !excluded.matches(path, matches!(item, Item::Folder))), name })
    }
}

/// Lets a copy of these local files be built without them. Returns the hash that a lock has for them.
pub fn keep_copied(store: &Store, files: Files, name: &str) -> Result<Digest> {
    let tree = Copy::hash(&files, name)?;
    store.remember("copied", &tree, &(files.keep(store)?, name)).map(|()| tree)
}

fn recall(store: &Store, tree: &Digest) -> Option<(Files, String)> {
    let is_usable =
        |(files, name): &(Files, String)| Copy::hash(files, name).ok() == Some(*tree) && files.is_stored(store);
    store.recall("copied", tree).filter(is_usable)
}

pub fn add(assembly: &mut Assembly, copy: &Copy, label: &str) -> Result<()> {
    let (store, to, copied) = (assembly.machine.store, &copy.to, CopiedFiles::gather(assembly, copy)?);
    let entries = entries(assembly, &copied).with_context(|| format!("cannot copy to {to}"))?;
    let key: Vec<_> = entries
        .values()
        .map(|(entry, item)| {
            let content = if let Some(Item::File(file)) = item { Some(file.blob.digest) } else { None };
            (Digest::of(entry.header()), content)
        })
        .collect();
    let layer = cached_layer(assembly.machine, assembly.format, "copy", &key, || {
        let (task, mut writer) =
            (Task::start(&format!("Writing {to}"), Some(copied.files.size())), LayerWriter::new(store)?);
        for (entry, item) in entries.values() {
            match item {
                Some(Item::File(file)) => writer.append(entry, task.watch(file.open(store)?))?,
                _ => writer.append(entry, std::io::empty())?,
            }
        }
        writer.finish()
    })?;
    assembly.push(layer, label)?;
    tell_of_links(&assembly.tree, copy, &copied.files);
    Ok(())
}

/// Of those that lead out of the copied folder: they are followed, or may lead nowhere in the image.
fn tell_of_links(tree: &Tree, copy: &Copy, files: &Files) {
    let is_dangling = |path: &str, target: &str| {
        let climbs = target.split('/').take_while(|part| *part == "..").count() > path.matches('/').count();
        climbs && !path.is_empty() && tree.find(&format!("{}/{path}", copy.to)).is_none()
    };
    let (mut followed, mut dangling) = (Vec::new(), Vec::new());
    for (path, item) in &files.0 {
        match item {
            Item::File(file) if file.is_behind_a_link() => followed.push(path),
            Item::Link(target) if is_dangling(path, target) => dangling.push(path),
            _ => {}
        }
    }
    if !followed.is_empty() {
        tracing::info!("{} gets the files that these link to: {}", copy.to, text::some_of(&followed, 5));
    }
    if !dangling.is_empty() {
        let links = text::some_of(&dangling, 5);
        tracing::warn!("in {}, these links lead out of the copied folder, and so far to nothing: {links}", copy.to);
    }
}

fn entries<'c>(assembly: &Assembly, copied: &'c CopiedFiles) -> Result<BTreeMap<PathBuf, (Entry, Option<&'c Item>)>> {
    let (copy, tree, to) = (copied.copy, &assembly.tree, copied.copy.to.as_str());
    let user = assembly.state.user.as_ref();
    let (uid, gid) = match (&copy.owner, user) {
        (None, _) => (0, 0),
        (_, Some(user)) if copy.belongs_to_user() => (user.uid, user.gid),
        (Some(owner), _) => {
            let identity = Accounts::read(assembly.machine.store, tree)?.identity(&owner.to_string())?;
            (identity.uid, identity.gid)
        }
    };
    let is_folder = |path: &str| tree.find(path).is_some_and(|node| node.shape == Shape::Folder);
    // A link replaces one that leads to a folder, as with `ln -sfn`.
    let goes_inside = to.ends_with('/') || (copy.link.is_none() && is_folder(to));
    let is_single = copied.files.0.contains_key("");
    let mut entries = BTreeMap::new();
    for (path, item) in copied
        .files
        .0
        .iter()
        .map(|(path, item)| (path.as_str(), item))
        .chain((!is_single).then_some(("", &Item::Folder)))
    {
        let inner = if is_single && goes_inside { &copied.name } else { path };
        let full = format!("{}/{inner}", to.trim_end_matches('/'));
        let full = full.trim_end_matches('/');
        ensure!(!full.contains("/.wh."), "{full} would mean a deletion in a layer; leave it out with `exclude`");
        let mut entry = match item {
            Item::Folder if is_folder(full) => continue,
            Item::Folder => Entry::new(tree.resolve(full)?, Kind::Folder, 0o755),
            Item::Link(target) => Entry::new(tree.place(full)?, Kind::Symlink(target.into()), 0o777),
            Item::File(file) => {
                let mode = copy.mode.map_or(if file.is_executable { 0o755 } else { 0o644 }, |mode| mode.0);
                Entry::new(tree.place(full)?, Kind::File { size: file.blob.size }, mode)
            }
        };
        let present = tree.get(&entry.path.to_string_lossy()).map(|node| node.shape == Shape::Folder);
        ensure!(
            present.is_none_or(|is_folder| !is_folder && entry.kind != Kind::Folder),
            "the image has a {} at {full}",
            if present == Some(true) { "folder" } else { "file" }
        );
        // Only a file that replaces another can outdate what was made from that. The others' layers fit any base.
        if let Some(clock) = assembly.clock.filter(|_| present.is_some()) {
            entry.mtime = clock.time();
        }
        entries.insert(entry.path.clone(), (entry.owned_by(uid, gid), Some(item)));
    }
    // Folders that exist keep their owner. New ones from `to` down get the copy's.
    let top = PathBuf::from(tree.resolve(to)?);
    tree.add_parents(&mut entries, |folder| {
        let is_in_home = user.is_some_and(|user| {
            copy.belongs_to_user() && Path::new("/").join(&folder.path).starts_with(user.home.as_str())
        });
        let is_new =
            tree.get(&folder.path.to_string_lossy()).is_none() && (folder.path.starts_with(&top) || is_in_home);
        (if is_new { folder.owned_by(uid, gid) } else { folder }, None)
    })?;
    Ok(entries)
}
