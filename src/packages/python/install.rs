//! Writes wheels straight into layers. Nothing is unpacked to disk.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::bytecode::{Bytecode, Compiled, Compiler};
use super::layout::Content;
use super::{Fetcher, Layout, Outline, Pin, Scheme, Wheel};
use crate::format::Format;
use crate::oci::layer::{self, Entry, Kind, Layer, LayerWriter, Listed, Shape, Tree};
use crate::platform::parallel;
use crate::platform::store::{Blob, Digest, Hashed, Key, PARALLEL_TRANSFERS, Run, key};
use crate::report::progress::Task;

key! {
    struct LayerOfWheels<'a>: "wheels" => Layer {
        format: String,
        scheme: &'a Scheme,
        /// Only if a file is compiled.
        interpreter: Option<Digest>,
        /// Each with its outline's hash, and the files that it yields to other wheels.
        wheels: Vec<(&'a super::PackageName, Blob, Digest, &'a Vec<String>)>,
        /// The real paths of those of their folders that lie behind links.
        moved: BTreeMap<String, String>,
        /// Those that are not as a new one would be: whether each is a folder, its mode and its owners.
        unusual: BTreeMap<String, (bool, u32, u32, u32)>,
    }
}

/// Small wheels have most of the code to compile, which keeps the cores busy while the large ones arrive.
const FETCHED_FIRST_BELOW: u64 = 64 << 20;

pub struct Installer<'a> {
    pub fetcher: &'a Fetcher<'a>,
    pub format: Format,
    /// That of the image below the wheels, without the packages that were taken out.
    pub tree: &'a Tree,
    pub scheme: &'a Scheme,
    pub compiler: Option<Compiler<'a>>,
}

/// The wheels of one layer.
pub struct Group<'a> {
    pub label: String,
    pub wheels: Vec<(&'a Pin, &'a Layout)>,
}

enum Source<'a> {
    Nothing,
    /// With its name and CRC-32.
    Member(&'a Layout, &'a str, u32),
    Bytes(Vec<u8>),
    Compiled(&'a Bytecode, &'a Compiled),
}

impl Installer<'_> {
    /// Fetches only the wheels of the layers that are missing, and writes one while others arrive. `done` gets each at once.
    pub fn layers(&self, groups: &[Group], done: impl Fn(&Layer) + Sync) -> Result<Vec<Layer>> {
        let machine = self.fetcher.indexes.machine;
        let store = machine.store;
        let mut known = parallel::map(PARALLEL_TRANSFERS, groups, |group| {
            let key = self.key(group)?;
            let is_usable = |layer: &Layer| machine.reuses_results && store.has(&layer.blob);
            let found = store.look_up(&key, is_usable)?.inspect(&done);
            Ok((key, found))
        })?;
        let mut missing = Vec::from_iter((0..groups.len()).filter(|position| known[*position].1.is_none()));
        let size = |position: &usize| groups[*position].wheels.iter().map(|(_, it)| it.wheel.size).sum::<u64>();
        // The largest first, so that no worker is left with one at the end.
        missing.sort_by_key(|position| Reverse(size(position)));
        let fetch = |position: &usize| {
            let absent = groups[*position].wheels.iter().filter(|(_, layout)| !store.has(&layout.wheel));
            self.fetcher.all(absent.map(|(pin, _)| *pin))
        };
        // Few downloads at once, so that on a slow link the first ones end early.
        let made = parallel::in_stages(
            &missing,
            missing.partition_point(|position| size(position) >= FETCHED_FIRST_BELOW),
            (machine.workers.clamp(3, PARALLEL_TRANSFERS), fetch),
            (machine.workers, |position: &usize| {
                let group = &groups[*position];
                // The wheels are checked meanwhile, since one large wheel is what a build waits for.
                let check =
                    || group.wheels.iter().try_for_each(|(_, it)| store.checked_path(&it.wheel.digest).map(drop));
                store.gather(group.wheels.iter().map(|(_, layout)| layout.wheel))?;
                store.keep(&known[*position].0, parallel::beside(check, || self.write(group))?).inspect(&done)
            }),
        )?;
        missing.into_iter().zip(made).for_each(|(position, layer)| known[position].1 = Some(layer));
        Ok(known.into_iter().filter_map(|(_, layer)| layer).collect())
    }

    /// Of the image below, a layer depends only on the interpreter, and on those of its folders that are not as new ones would be.
    fn key<'k>(&'k self, group: &'k Group) -> Result<Hashed<LayerOfWheels<'k>>> {
        let (mut folders, mut compiler) = (BTreeSet::new(), None);
        for (_, layout) in &group.wheels {
            for path in layout.files.values().map(|file| &file.logical).chain([&layout.record_path]) {
                let is_compiled = path.ends_with(".py") && self.compiler.is_some();
                compiler = compiler.or(self.compiler.as_ref().filter(|_| is_compiled).map(|it| it.identity));
                folders.insert((path.rsplit_once('/').unwrap_or_default().0, is_compiled));
            }
        }
        let (mut moved, mut unusual) = (BTreeMap::new(), BTreeMap::new());
        for (folder, has_bytecode) in folders {
            for logical in
                std::iter::once(folder.to_owned()).chain(has_bytecode.then(|| format!("{folder}/__pycache__")))
            {
                let real = self.tree.resolve(&logical)?;
                for path in Path::new(&real).ancestors().filter_map(Path::to_str).filter(|path| !path.is_empty()) {
                    let status =
                        self.tree.get(path).map(|node| (node.shape == Shape::Folder, node.mode, node.uid, node.gid));
                    unusual.extend(
                        status.filter(|status| *status != (true, 0o755, 0, 0)).map(|status| (path.to_owned(), status)),
                    );
                }
                if logical.trim_start_matches('/') != real {
                    moved.insert(logical, real);
                }
            }
        }
        let wheels = Vec::from_iter(group.wheels.iter().map(|(_, it)| (&it.name, it.wheel, it.outline, &it.yielded)));
        LayerOfWheels { format: self.format.key(), scheme: self.scheme, interpreter: compiler, wheels, moved, unusual }
            .hashed()
    }

    fn write(&self, group: &Group) -> Result<Layer> {
        let files = group.wheels.iter().flat_map(|(_, layout)| layout.files.values());
        let task =
            Task::start(&format!("Writing {}", group.label), Some(files.map(|file| file.size_and_crc().0).sum()));
        let (store, mut compiled) = (self.fetcher.indexes.machine.store, Vec::new());
        for (pin, layout) in &group.wheels {
            Outline::confirm(store, &layout.wheel.digest, &layout.outline)
                .with_context(|| format!("cannot install {}", pin.file))?;
            let bytecode = self.compiler.as_ref().map(|compiler| compiler.compile(layout));
            compiled.push((*layout, bytecode.transpose().with_context(|| format!("cannot compile {}", layout.name))?));
        }

        let (mut writer, mut wheel, mut pack) = (LayerWriter::new(store)?, None, None);
        let (mut listing, mut runs) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (entry, source) in self.entries(&compiled)?.into_values() {
            listing.push(match source {
                Source::Nothing => writer.append(&entry, io::empty()).map(|()| Listed::of(&entry, Shape::Folder))?,
                Source::Bytes(bytes) => {
                    writer.append(&entry, bytes.as_slice())?;
                    Listed::of_content(store, &entry, bytes.as_slice())?
                }
                Source::Compiled(bytecode, file) => {
                    let pack = reopened(&mut pack, bytecode.pack, |digest| store.open_blob(digest))?;
                    writer.append(&entry, file.content(pack)?)?;
                    Listed::of_content(store, &entry, file.content(pack)?)?
                }
                Source::Member(layout, name, crc) => {
                    let wheel = reopened(&mut wheel, layout.wheel.digest, |digest| Wheel::open(store, digest))?;
                    let run = self.append_member(&mut writer, &entry, wheel, name);
                    let run =
                        run.with_context(|| format!("cannot install /{} from {}", entry.path.display(), layout.name))?;
                    runs.entry(layout.wheel.digest).or_default().extend(run);
                    task.advance(entry.size());
                    if Listed::needs_content(&entry) {
                        Listed::of_content(store, &entry, wheel.content(wheel.member(name)?)?)?
                    } else {
                        Listed::of_file(&entry, crc)
                    }
                }
            });
        }
        let layer = writer.finish()?;
        runs.into_iter().try_for_each(|(wheel, runs)| store.note_overlap(&wheel, layer.blob, runs))?;
        layer::note_listing(store, &layer, listing).map(|()| layer)
    }

    fn entries<'e>(
        &self,
        compiled: &'e [(&Layout, Option<Bytecode>)],
    ) -> Result<BTreeMap<PathBuf, (Entry, Source<'e>)>> {
        let mut entries = BTreeMap::new();
        let mut add = |path: &str, size, is_executable, source| {
            let entry = Entry::new(path, Kind::File { size }, if is_executable { 0o755 } else { 0o644 });
            entries.insert(PathBuf::from(path), (entry, source));
        };
        for (layout, bytecode) in compiled {
            for (path, file) in &layout.files {
                let source = match &file.content {
                    Content::Member { name, crc, .. } => Source::Member(layout, name, *crc),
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
        self.tree.add_parents(&mut entries, |folder| (folder, Source::Nothing)).map(|()| entries)
    }

    /// Returns the bytes that the wheel and the layer then have in common.
    fn append_member(&self, writer: &mut LayerWriter, entry: &Entry, wheel: &Wheel, name: &str) -> Result<Option<Run>> {
        let member = wheel.member(name)?;
        if !member.is_deflated || member.size < self.format.spliced_from {
            return writer.append(entry, wheel.content(member)?.take(member.size.saturating_add(1))).map(|()| None);
        }
        let same = writer.append_deflated(entry, wheel.raw(member)?, member.crc)?;
        (!same.is_empty())
            .then(|| Ok(Run { at: wheel.range_of(member)?.start, from: same.start, length: same.end - same.start }))
            .transpose()
    }
}

/// Keeps one blob open at a time. A layer may have more wheels than a process may have open files.
fn reopened<T>(slot: &mut Option<(Digest, T)>, digest: Digest, open: impl Fn(&Digest) -> Result<T>) -> Result<&T> {
    let kept = slot.take().filter(|(known, _)| *known == digest);
    Ok(&slot.insert(kept.map_or_else(|| open(&digest).map(|opened| (digest, opened)), Ok)?).1)
}
