//! Writes wheels straight into a layer. Nothing is unpacked to disk.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::bytecode::{Bytecode, Compiled};
use super::layout::Content;
use super::wheel::Member;
use super::{Layout, Scheme, Wheel, python_job};
use crate::format::Format;
use crate::image::Image;
use crate::layer::{Entry, Kind, Layer, LayerWriter, Tree};
use crate::machine::Machine;
use crate::sandbox::Job;
use crate::store::Digest;
use crate::util::{parallel, progress::Task};

pub struct Installer<'a> {
    pub machine: &'a Machine<'a>,
    pub format: Format,
    /// The image below the wheels, and its tree without the packages that were taken out.
    pub image: &'a Image,
    pub tree: &'a Tree,
    pub scheme: &'a Scheme,
    pub bytecode: bool,
}

enum Source<'a> {
    Nothing,
    Member(&'a Layout, &'a Member),
    Bytes(Vec<u8>),
    Compiled(&'a Bytecode, &'a Compiled),
}

impl Installer<'_> {
    /// `deleted` is what was taken out of the tree, on which the folders' modes may depend.
    pub fn layer(&self, layouts: &[&Layout], deleted: &[PathBuf], label: &str) -> Result<Layer> {
        let wheels: Vec<_> = layouts.iter().map(|layout| (layout.wheel, &layout.yielded)).collect();
        let key = (self.format.key(), &self.image.layers, deleted, self.scheme, self.compiler(), wheels);
        let is_usable = |layer: &Layer| self.machine.reuses_results && self.machine.store.has(&layer.blob);
        let store = self.machine.store;
        // The wheels are checked meanwhile, since one large wheel is what a build waits for.
        let check = || layouts.iter().try_for_each(|layout| store.checked_path(&layout.wheel).map(drop));
        store.memoize("wheels", &key, is_usable, || parallel::beside(check, || self.write(layouts, label)))
    }

    fn compiler(&self) -> Option<Job> {
        let command = [&self.scheme.executable, "-S", "-W", "ignore", "-c", self.format.bytecode_script, "pack"];
        self.bytecode.then(|| python_job(self.image).running(command))
    }

    fn write(&self, layouts: &[&Layout], label: &str) -> Result<Layer> {
        let total = layouts.iter().flat_map(|layout| layout.files.values()).map(|file| file.size_and_crc().0).sum();
        let task = Task::start(&format!("Writing {label}"), Some(total));
        let (store, mut compiled) = (self.machine.store, Vec::new());
        for layout in layouts {
            let bytecode = self.compiler().map(|job| {
                let wheel = Wheel::open(store, &layout.wheel)?;
                Bytecode::of(self.machine, &self.image.layers, &job, self.scheme, layout, &wheel)
            });
            compiled.push((*layout, bytecode.transpose().with_context(|| format!("cannot compile {}", layout.name))?));
        }

        let mut entries = BTreeMap::new();
        let mut add = |path: &str, size, is_executable, source| {
            let entry = Entry::new(path, Kind::File { size }, if is_executable { 0o755 } else { 0o644 });
            entries.insert(PathBuf::from(path), (entry, source));
        };
        for (layout, bytecode) in &compiled {
            for (path, file) in &layout.files {
                let source = match &file.content {
                    Content::Member(member) => Source::Member(layout, member),
                    Content::Bytes(bytes) => Source::Bytes(bytes.clone()),
                };
                add(path, file.size_and_crc().0, file.is_executable, source);
            }
            let compiled =
                || bytecode.iter().flat_map(|bytecode| bytecode.files.iter().map(move |file| (bytecode, file)));
            for (bytecode, file) in compiled() {
                add(&self.tree.place(&file.logical)?, file.size, false, Source::Compiled(bytecode, file));
            }
            let record = layout.record(compiled().map(|(_, file)| file.logical.as_str()))?;
            add(&self.tree.place(&layout.record_path)?, record.len() as u64, false, Source::Bytes(record));
        }
        self.tree.add_parents(&mut entries, |folder| (folder, Source::Nothing))?;

        let (mut writer, mut wheel, mut pack) = (LayerWriter::new(store)?, None, None);
        for (entry, source) in entries.values() {
            match source {
                Source::Nothing => writer.append(entry, io::empty())?,
                Source::Bytes(bytes) => writer.append(entry, bytes.as_slice())?,
                Source::Compiled(bytecode, file) => {
                    let pack = reopened(&mut pack, bytecode.pack, |digest| store.open_blob(digest))?;
                    writer.append(entry, file.content(pack)?)?;
                }
                Source::Member(layout, member) => {
                    let wheel = reopened(&mut wheel, layout.wheel, |digest| Wheel::open(store, digest))?;
                    append_member(&mut writer, entry, wheel, member, self.format)
                        .with_context(|| format!("cannot install /{} from {}", entry.path.display(), layout.name))?;
                    task.advance(member.size);
                }
            }
        }
        writer.finish()
    }
}

/// Keeps one blob open at a time. A layer may have more wheels than a process may have open files.
fn reopened<T>(slot: &mut Option<(Digest, T)>, digest: Digest, open: impl Fn(&Digest) -> Result<T>) -> Result<&T> {
    let kept = slot.take().filter(|(known, _)| *known == digest);
    Ok(&slot.insert(kept.map_or_else(|| open(&digest).map(|opened| (digest, opened)), Ok)?).1)
}

fn append_member(
    writer: &mut LayerWriter,
    entry: &Entry,
    wheel: &Wheel,
    member: &Member,
    format: Format,
) -> Result<()> {
    if member.is_deflated && member.size >= format.spliced_from {
        writer.append_deflated(entry, wheel.raw(member)?, member.crc)
    } else {
        writer.append(entry, io::Read::take(wheel.content(member)?, member.size.saturating_add(1)))
    }
}
