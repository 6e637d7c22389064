//! Writes conda packages straight into a layer. Nothing is unpacked to disk.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tar::EntryType;

use super::archive::{self, File};
use super::layout::{launcher, place};
use super::prefix::{self, InBinary};
use super::{Contents, Pin, Plan};
use crate::format::EPOCH;
use crate::machine::Machine;
use crate::oci::image::sorted_json;
use crate::oci::layer::{Entry, Kind, Layer, LayerWriter, TarEntry, Tree, clean_path};
use crate::packages::python;
use crate::report::progress::Task;
use crate::text;

/// A text with a placeholder is read whole, since its new length comes first in the layer.
const LARGEST_TEXT: u64 = 256 << 20;

/// `tree` has the files below the layer.
pub fn layer(machine: &Machine, plan: &Plan, pins: &[&Pin], tree: &Tree) -> Result<Layer> {
    let names: Vec<_> = pins.iter().map(|pin| &pin.name).collect();
    let task =
        Task::start(&format!("Writing {}", text::some_of(&names, 2)), Some(pins.iter().map(|pin| pin.size).sum()));
    let mut output = Output { plan, tree, writer: LayerWriter::new(machine.store)?, folders: BTreeSet::new() };
    // conda takes a folder for an environment if it has this file.
    if tree.find(&format!("{}/conda-meta/history", plan.prefix)).is_none() {
        output.bytes("conda-meta/history", 0o644, b"")?;
    }
    for pin in pins {
        pin.fetch(machine)?;
        output.package(machine, pin).with_context(|| format!("cannot install {}", pin.file))?;
        task.advance(pin.size);
    }
    output.writer.finish()
}

struct Output<'a> {
    plan: &'a Plan,
    tree: &'a Tree,
    writer: LayerWriter<'a>,
    /// Those that are written.
    folders: BTreeSet<PathBuf>,
}

impl Output<'_> {
    fn real(&self, path: &str) -> Result<PathBuf> {
        Ok(self.tree.place(&format!("{}/{path}", self.plan.prefix))?.into())
    }

    /// `path` starts at the prefix.
    fn append(&mut self, path: &str, kind: Kind, mode: u32, content: impl Read) -> Result<()> {
        let entry = Entry::new(self.real(path)?, kind, mode);
        if entry.path.parent().is_some_and(|parent| !self.folders.contains(parent)) {
            let mut parents = BTreeMap::from([(entry.path.clone(), None)]);
            self.tree.add_parents(&mut parents, Some)?;
            for folder in parents.into_values().flatten().filter(|folder| self.folders.insert(folder.path.clone())) {
                self.writer.append(&folder, io::empty())?;
            }
        }
        self.writer.append(&entry, content)
    }

    fn bytes(&mut self, path: &str, mode: u32, bytes: &[u8]) -> Result<()> {
        self.append(path, Kind::File { size: bytes.len() as u64 }, mode, bytes)
    }

    fn package(&mut self, machine: &Machine, pin: &Pin) -> Result<()> {
        let (plan, contents) = (self.plan, Contents::of(machine.store, pin)?);
        let listed: BTreeMap<_, _> = contents.files.iter().map(|file| (file.path.as_str(), file)).collect();
        let (mut written, mut seen) = (BTreeMap::new(), BTreeSet::new());
        archive::visit(machine.store, pin, "pkg", |own, entry| {
            let Some(file) = listed.get(own) else { return Ok(()) };
            let path = place(plan, &contents, own)?;
            // Bytecode would hold the placeholder of its source.
            let is_stale =
                source_of(own).and_then(|source| listed.get(&*source)?.prefix_placeholder.as_ref()).is_some();
            if seen.insert(own.to_owned()) && !is_stale && !pin.yields.contains(&path) {
                self.file(&path, file, entry, &contents, &written).with_context(|| own.to_owned())?;
                written.insert(path, *file);
            }
            Ok(())
        })?;
        for file in contents.files.iter().filter(|file| !seen.contains(&file.path)) {
            ensure!(file.path_type == "directory", "it lists {}, but does not hold it", file.path);
            self.append(&place(plan, &contents, &file.path)?, Kind::Folder, 0o755, io::empty())?;
        }
        let mut paths = Vec::new();
        for (path, file) in &written {
            paths.push(serde_json::to_value(file)?);
            paths.last_mut().into_iter().for_each(|described| described["_path"] = path.as_str().into());
        }
        let interpreter = format!("{}/bin/python", plan.prefix);
        for line in contents.entry_points.iter().filter(|line| !pin.yields.contains(&launcher(line))) {
            self.bytes(&launcher(line), 0o755, python::launcher(line, &interpreter)?.1.as_bytes())?;
            paths.push(json!({"_path": launcher(line), "path_type": "unix_python_entry_point"}));
        }
        let mut record = contents.index.clone();
        ensure!(record["name"] == pin.name.as_str(), "it is the package {}", record["name"]);
        record["files"] = paths.iter().map(|described| described["_path"].clone()).collect();
        record["paths_data"] = json!({"paths_version": 1, "paths": paths});
        (record["channel"], record["fn"], record["subdir"]) = (json!(pin.channel), json!(pin.file), json!(pin.subdir));
        (record["sha256"], record["size"]) = (json!(pin.sha256.hex()), json!(pin.size));
        self.bytes(&format!("conda-meta/{}.json", pin.stem()), 0o644, &sorted_json(&record)?)
    }

    fn file(
        &mut self,
        path: &str,
        file: &File,
        entry: &mut TarEntry,
        contents: &Contents,
        written: &BTreeMap<String, &File>,
    ) -> Result<()> {
        let (size, target) = (entry.size(), entry.link_name()?.unwrap_or_default().into_owned());
        let (prefix, mode) =
            (self.plan.prefix.as_str(), if entry.header().mode()? & 0o111 != 0 { 0o755 } else { 0o644 });
        match (entry.header().entry_type(), &file.prefix_placeholder) {
            (EntryType::Directory, _) => self.append(path, Kind::Folder, 0o755, io::empty()),
            (EntryType::Symlink, _) => self.append(path, Kind::Symlink(target), 0o777, io::empty()),
            (EntryType::Link, _) => {
                let first = place(self.plan, contents, &clean_path(&target)?.to_string_lossy())?;
                ensure!(written.contains_key(&first), "it is a hard link to {first}, which is not installed");
                self.append(path, Kind::HardLink(self.real(&first)?), mode, io::empty())
            }
            (kind, _) if !kind.is_file() && !kind.is_gnu_sparse() => bail!("it is no file, folder or link"),
            (_, Some(placeholder)) if placeholder.is_empty() => bail!("its placeholder is empty"),
            (_, Some(placeholder)) if file.file_mode.as_deref() == Some("binary") => {
                self.append(path, Kind::File { size }, mode, InBinary::new(entry, placeholder, prefix)?)
            }
            (_, Some(placeholder)) => {
                ensure!(size <= LARGEST_TEXT, "it is a text of over {} MiB", LARGEST_TEXT >> 20);
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                self.bytes(path, mode, &prefix::in_text(&bytes, placeholder, prefix))
            }
            _ if size >= 16 && source_of(path).is_some() => {
                // Python holds such bytecode against its source's time, which is the same for all files here.
                let mut header = [0; 12];
                entry.read_exact(&mut header)?;
                if header[4..8] == [0; 4] {
                    header[8..].copy_from_slice(&EPOCH.to_le_bytes()[..4]);
                }
                self.append(path, Kind::File { size }, mode, header.chain(entry))
            }
            _ => self.append(path, Kind::File { size }, mode, entry),
        }
    }
}

fn source_of(bytecode: &str) -> Option<String> {
    let (folder, name) = bytecode.strip_suffix(".pyc")?.rsplit_once("/__pycache__/")?;
    Some(format!("{folder}/{}.py", name.split_once(".cpython-")?.0))
}
