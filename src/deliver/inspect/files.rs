//! How the files that two stacks of layers write differ.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use crate::machine::Machine;
use crate::oci::layer::{Layer, TarEntry, Whiteout, clean_path, whiteout};
use crate::platform::parallel;
use crate::platform::store::{Digest, Hasher, Store};
use crate::report::progress::Task;

const LARGEST_TEXT: u64 = 256 << 10;
const MOST_TEXTS: usize = 20;
const MOST_LINES: usize = 12;

#[derive(Serialize)]
pub struct FileChange {
    pub path: String,
    /// `first-only`, `second-only`, or some of `content`, `mode`, `owner`, `time` and `order`.
    pub kinds: Vec<&'static str>,
    /// The first lines that differ, if it is text.
    pub text: Vec<String>,
}

struct Written {
    /// With its type, link target and extended attributes. `None` for a deletion.
    content: Option<Digest>,
    is_folder: bool,
    mode: u32,
    owner: (u64, u64),
    time: u64,
    /// Which layer has it, and where in that.
    place: (usize, usize),
    is_small: bool,
}

fn each_entry(store: &Store, layer: &Layer, mut visit: impl FnMut(String, &mut TarEntry) -> Result<()>) -> Result<()> {
    let task = Task::start(&format!("Comparing layer {}", layer.blob.digest.short()), Some(layer.blob.size));
    layer.each_entry(task.watch(store.open_blob(&layer.blob.digest)?), |entry| {
        visit(format!("/{}", clean_path(&entry.path()?)?.display()), entry)
    })
}

/// The text files of `layer` that are wanted.
pub fn texts(store: &Store, layer: &Layer, is_wanted: impl Fn(&str) -> bool) -> Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    each_entry(store, layer, |path, entry| {
        if is_wanted(&path)
            && let Ok(text) = io::read_to_string(entry.take(16 << 20))
            && !text.contains('\0')
        {
            found.insert(path, text);
        }
        Ok(())
    })?;
    Ok(found)
}

fn written(machine: &Machine, layers: &[Layer]) -> Result<BTreeMap<String, Written>> {
    let read = |(position, layer): &(usize, &Layer)| {
        let mut all = Vec::new();
        each_entry(machine.store, layer, |path, entry| {
            let (header, mut hasher) = (entry.header().clone(), Hasher::default());
            let records = entry.pax_extensions()?.into_iter().flatten().flatten();
            let attributes = records.filter(|record| record.key_bytes().starts_with(b"SCHILY.xattr."));
            let attributes: BTreeMap<_, _> =
                attributes.map(|record| (record.key_bytes().to_vec(), record.value_bytes().to_vec())).collect();
            hasher.update(format!("{:?} {:?} {attributes:?}", header.entry_type(), entry.link_name_bytes()).as_bytes());
            let size = io::copy(entry, &mut hasher)?;
            let (path, content) = match whiteout(path.as_ref()) {
                Some(Whiteout::Path(gone)) => (gone.to_string_lossy().into_owned(), None),
                _ => (path, Some(hasher.finish())),
            };
            let (owner, is_folder) =
                ((header.uid().unwrap_or(0), header.gid().unwrap_or(0)), header.entry_type().is_dir());
            let (mode, time) = (header.mode()? & 0o7777, header.mtime().unwrap_or(0));
            let (place, is_small) = ((*position, all.len()), size <= LARGEST_TEXT);
            all.push((path, Written { content, is_folder, mode, owner, time, place, is_small }));
            Ok(())
        })?;
        Ok(all)
    };
    let mut files = BTreeMap::<String, Written>::new();
    for (path, file) in
        parallel::map(machine.workers, &layers.iter().enumerate().collect::<Vec<_>>(), read)?.into_iter().flatten()
    {
        if file.content.is_none() {
            files.extract_if(below(&path), |_, _| true).for_each(drop);
        }
        files.insert(path, file);
    }
    Ok(files)
}

/// The range of the paths in a folder.
fn below(folder: &str) -> Range<String> {
    format!("{folder}/")..format!("{folder}0")
}

pub fn compare(machine: &Machine, first: &[Layer], second: &[Layer]) -> Result<Vec<FileChange>> {
    let (ones, others) = (written(machine, first)?, written(machine, second)?);
    let mut changes = Vec::new();
    for path in ones.keys().chain(others.keys()).collect::<BTreeSet<_>>() {
        let only = |is_first: bool| vec![if is_first { "first-only" } else { "second-only" }];
        let holds_files = [&ones, &others].iter().any(|all| all.range(below(path)).next().is_some());
        let kinds = match (ones.get(path), others.get(path)) {
            (Some(one), Some(other)) if one.content.is_some() != other.content.is_some() => only(one.content.is_some()),
            (Some(one), Some(other)) => {
                let differs = [
                    ("content", one.content != other.content),
                    ("mode", one.mode != other.mode),
                    ("owner", one.owner != other.owner),
                    ("time", one.time != other.time),
                ];
                differs.into_iter().filter(|(_, differs)| *differs).map(|(kind, _)| kind).collect()
            }
            // A layer repeats the folders that lead to its files.
            (Some(folder), None) | (None, Some(folder)) if folder.is_folder && holds_files => Vec::new(),
            (one, other) => only(one.is_some() == one.or(other).is_some_and(|file| file.content.is_some())),
        };
        changes.extend((!kinds.is_empty()).then(|| FileChange { path: path.clone(), kinds, text: Vec::new() }));
    }
    if changes.is_empty() {
        let in_order = |files: &BTreeMap<String, Written>| {
            files.iter().map(|(path, file)| (file.place, path.clone())).collect::<BTreeMap<_, _>>().into_values()
        };
        let moved = in_order(&ones).zip(in_order(&others)).find(|(one, other)| one != other);
        changes.extend(moved.map(|(path, _)| FileChange { path, kinds: vec!["order"], text: Vec::new() }));
    }

    let is_shown = |change: &&mut FileChange| {
        change.kinds.contains(&"content")
            && ones[&change.path].is_small
            && others[&change.path].is_small
            && !change.path.ends_with(".pyc")
    };
    let mut shown: Vec<_> = changes.iter_mut().filter(is_shown).take(MOST_TEXTS).collect();
    let read = |layers: &[Layer], files: &BTreeMap<String, Written>| {
        let mut found = BTreeMap::new();
        for position in shown.iter().map(|change| files[&change.path].place.0).collect::<BTreeSet<_>>() {
            found.append(&mut texts(machine.store, &layers[position], |path| {
                shown.iter().any(|change| change.path == path)
            })?);
        }
        anyhow::Ok(found)
    };
    let (before, after) = (read(first, &ones)?, read(second, &others)?);
    for change in &mut shown {
        let Some((before, after)) = before.get(&change.path).zip(after.get(&change.path)) else { continue };
        let lines = similar::TextDiff::from_lines(before, after);
        let changed = lines.iter_all_changes().filter(|line| line.tag() != similar::ChangeTag::Equal).take(MOST_LINES);
        let printable = |line: &str| line.chars().filter(|c| !c.is_control()).take(160).collect::<String>();
        change.text = changed.map(|line| format!("{} {}", line.tag(), printable(line.value()))).collect();
    }
    Ok(changes)
}
