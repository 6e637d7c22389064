//! The layers of a step that copies, and of a step's mounts.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::assembly::{Assembly, cached_layer};
use super::clock::Clock;
use super::given::{Given, Outcome};
use super::unshipped::MadeBy;
use crate::format::Format;
use crate::graph::operation::Copy;
use crate::inputs::transfer::{self, Chosen, Destination, Manner, Placed, Times, Transfer};
use crate::oci::layer::{END_OF_ARCHIVE, Entry, Kind, Layer, Loose};
use crate::packages::accounts::Accounts;
use crate::packages::source::{self, Files};
use crate::platform::store::{Blob, Digest, Store, key};
use crate::report::Problem;

key! {
    struct Copied: "copy" => Layer { operation: Digest }
}
key! {
    struct Mounted<'a>: "copy" => Layer { below: Digest, mount: &'a Transfer, source: Option<Digest> }
}

pub fn add(assembly: &mut Assembly, given: &Given, copy: &Copy) -> Result<()> {
    let site = &given.node.site;
    let make = || layer(assembly, given, &copy.transfer, Manner::Over);
    let layer = cached_layer(assembly.machine, assembly.format, &Copied { operation: given.key()? }, make);
    let layer = layer.with_context(|| format!("the step {}: cannot copy to {}", site.step, copy.transfer.to))?;
    let made_by = if copy.transfer.pack.is_some() { MadeBy::CopyFromContext } else { MadeBy::Other };
    assembly.push_of_step(layer, site, copy.empty_layer, made_by)
}

pub fn mounted(assembly: &Assembly, given: &Given, mount: &Transfer) -> Result<Layer> {
    let source = mount.source.as_ref().map(|name| given.named(name)?.content()).transpose()?;
    let key = Mounted { below: assembly.content()?, mount, source };
    cached_layer(assembly.machine, assembly.format, &key, || layer(assembly, given, mount, Manner::Hiding))
        .with_context(|| format!("cannot mount {}", mount.to))
}

fn layer(assembly: &Assembly, given: &Given, transfer: &Transfer, manner: Manner) -> Result<Layer> {
    let Assembly { machine, format, ref tree, .. } = *assembly;
    let is_of_image = transfer.source.as_ref().is_some_and(|name| given.is_image(name));
    let takes_pipes = !is_of_image || format.copies_like_buildkit;
    let is_wanted = |entry: &Entry| takes_pipes || entry.kind != Kind::Fifo;
    let mut held = Loose::default();
    let pack = pack(assembly, given, transfer, &mut held)?;
    let chosen = Chosen::of_pack(machine.store, pack, held, transfer, is_wanted)?;
    let is_mount = matches!(manner, Manner::Hiding);
    // A text that is mounted is small, and is in no image.
    let is_loose = assembly.unshipped.is_some() && !(is_mount && transfer.text.is_some());
    let write = |placed: Placed| match is_loose {
        true => placed.write_loose(machine.store, &transfer.to),
        false => placed.write(machine.store, &transfer.to),
    };
    if chosen.is_empty() && transfer.has_wildcard() && !is_mount && format.copies_like_buildkit {
        return write(Placed::default());
    }
    let owner = transfer.owner.as_ref().map(|owner| Accounts::read(machine.store, tree)?.owner(owner)).transpose()?;
    let mode_of_new_folders = match manner {
        Manner::Hiding => transfer.mode.as_ref(),
        _ => transfer.mode_on_the_way().filter(|_| format.copies_like_buildkit),
    };
    let times = match assembly.clock.map(Clock::time) {
        None => Times::Fixed,
        Some(now) if is_of_image => Times::KeptUnlessChanged(now),
        Some(now) => Times::All(now),
    };
    let destination = Destination { tree, to: &transfer.to, owner, mode_of_new_folders, times, manner };
    write(destination.place(chosen)?)
}

/// The files of a loose layer go into `held`, and not into the pack.
fn pack(assembly: &Assembly, given: &Given, transfer: &Transfer, held: &mut Loose) -> Result<File> {
    let store = assembly.machine.store;
    if let Some(blob) = transfer.pack.and_then(|digest| store.find(&digest)) {
        return store.open_blob(&blob.digest);
    }
    packed(store, |pack| match transfer {
        Transfer { pack: Some(_), .. } => {
            let with_paths = given.node.site.local_files.iter().find(|local| local.pack == transfer.pack);
            pack_locked(with_paths.unwrap_or(transfer), assembly.folder, assembly.format, pack)
        }
        Transfer { source: Some(name), .. } => match given.named(name)? {
            Outcome::Source(sources) => transfer::pack_files(transfer, store, &sources.get(name)?.1, pack),
            other => pack_image(other.image()?, transfer, pack).map(|files| *held = files),
        },
        Transfer { text: Some(text), .. } => transfer::pack_text(transfer, text, pack),
        _ => Ok(()),
    })
}

fn pack_image(stage: &Assembly, transfer: &Transfer, pack: &mut dyn Write) -> Result<Loose> {
    transfer::pack_image(transfer, stage.machine.store, &stage.image.layers, &stage.whole_tree()?, pack)
}

/// A file or a folder of an image, for a `[[copy]]`.
pub fn files_of(stage: &Assembly, path: &str) -> Result<Files> {
    let store = stage.machine.store;
    let wish = Transfer { from: vec![format!("./{path}")], ..Transfer::default() };
    let pack = packed(store, |pack| {
        pack_image(stage, &wish, pack)?;
        Ok(pack.write_all(&END_OF_ARCHIVE)?)
    })?;
    let files = source::unpack(store, pack, path)?;
    let found = transfer::first_match(path).iter().find_map(|inner| files.below(inner).ok());
    found.with_context(|| format!("there is no `{path}`"))
}

fn packed(store: &Store, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<File> {
    let mut pack = BufWriter::with_capacity(1 << 17, store.temporary_file()?.into_file());
    fill(&mut pack)?;
    let mut pack = pack.into_inner()?;
    pack.rewind()?;
    Ok(pack)
}

fn pack_locked(transfer: &Transfer, folder: &Path, format: Format, pack: &mut dyn Write) -> Result<()> {
    if Some(transfer::pack_context(transfer, folder, format, pack)?) != transfer.pack {
        let problem = Problem::usage("its files have changed since they were hashed");
        bail!(problem.hint("run `mlimg lock` again, and leave them alone while mlimg builds"));
    }
    Ok(())
}

/// Lets a transfer of local files be built without them. `folder` is where its paths start.
pub fn keep_pack(store: &Store, transfer: &Transfer, folder: &Path, format: Format) -> Result<Option<Blob>> {
    let Some(digest) = transfer.pack else { return Ok(None) };
    if store.find(&digest).is_none() {
        let mut blob = store.writer()?;
        pack_locked(transfer, folder, format, &mut blob)?;
        blob.commit()?;
    }
    Ok(store.find(&digest))
}
