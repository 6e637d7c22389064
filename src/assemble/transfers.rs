//! The layers of a step's `copy` and of its mounts, and the files of sources that are images.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::assembly::{Assembly, cached_layer};
use super::clock::Clock;
use crate::accounts::Accounts;
use crate::layer::{END_OF_ARCHIVE, Layer};
use crate::source::{self, Files, Name};
use crate::store::{Blob, Digest, Store};
use crate::transfer::{self, Destination, Transfer};
use crate::util::Problem;

/// Builds the stage if nothing has yet. `None` if the source is no image.
pub fn stage_layers<'a>(assembly: &'a Assembly, name: &Name) -> Result<Option<&'a [Layer]>> {
    let Some((lock, layers)) = assembly.stages.get(name) else { return Ok(None) };
    if layers.get().is_none() {
        let image = super::stage(assembly.machine, lock, assembly.folder, false);
        let image = image.with_context(|| format!("cannot build the stage {name}"))?;
        layers.get_or_init(|| image.layers);
    }
    Ok(layers.get().map(Vec::as_slice))
}

/// Stands for all of a source's files in a key.
pub fn source_key(assembly: &Assembly, name: &Name) -> Result<Option<Digest>> {
    match stage_layers(assembly, name)? {
        Some(layers) => Digest::of_value(&Vec::from_iter(layers.iter().map(|layer| layer.blob))).map(Some),
        None => Ok(assembly.sources.get(name)?.0.tree),
    }
}

/// A file or a folder of an image, for a `[[copy]]`.
pub fn files_of(store: &Store, layers: &[Layer], path: &str) -> Result<Files> {
    let wish = Transfer { from: vec![format!("./{path}")], ..Transfer::default() };
    let pack = packed(store, |pack| {
        transfer::pack_image(&wish, store, layers, pack).and_then(|()| Ok(pack.write_all(&END_OF_ARCHIVE)?))
    })?;
    let files = source::unpack(store, pack, path)?;
    transfer::first_match(path)
        .iter()
        .find_map(|inner| files.below(inner).ok())
        .with_context(|| format!("there is no `{path}`"))
}

fn packed(store: &Store, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<File> {
    let mut pack = BufWriter::with_capacity(1 << 17, store.temporary_file()?.into_file());
    fill(&mut pack)?;
    let mut pack = pack.into_inner()?;
    pack.rewind()?;
    Ok(pack)
}

fn pack_locked(transfer: &Transfer, folder: &Path, pack: &mut dyn Write) -> Result<()> {
    if Some(transfer::pack_context(transfer, folder, pack)?) != transfer.pack {
        bail!(Problem::usage("its files are not the ones that were locked").hint("run `mlimg lock` again"));
    }
    Ok(())
}

/// Lets a transfer of local files be built without them. `folder` is the lock's.
pub fn keep_pack(store: &Store, transfer: &Transfer, folder: &Path) -> Result<Option<Blob>> {
    let Some(digest) = transfer.pack else { return Ok(None) };
    if store.find(&digest).is_none() {
        let mut blob = store.writer()?;
        pack_locked(transfer, folder, &mut blob)?;
        blob.commit()?;
    }
    Ok(store.find(&digest))
}

fn pack(assembly: &Assembly, transfer: &Transfer) -> Result<File> {
    let store = assembly.machine.store;
    if let Some(blob) = transfer.pack.and_then(|digest| store.find(&digest)) {
        return store.open_blob(&blob.digest);
    }
    packed(store, |pack| match transfer {
        Transfer { pack: Some(_), .. } => pack_locked(transfer, assembly.folder, pack),
        Transfer { source: Some(name), .. } => match stage_layers(assembly, name)? {
            Some(layers) => transfer::pack_image(transfer, store, layers, pack),
            None => transfer::pack_files(transfer, store, &assembly.sources.get(name)?.1, pack),
        },
        Transfer { text: Some(text), .. } => transfer::pack_text(transfer, text, pack),
        _ => Ok(()),
    })
}

/// All that the transfer reads but the image.
pub fn key(assembly: &Assembly, transfer: &Transfer) -> Result<Digest> {
    let source = transfer.source.as_ref().map(|name| source_key(assembly, name)).transpose()?;
    Digest::of_value(&(Transfer { source: None, ..transfer.without_local_paths() }, source))
}

pub fn layer(assembly: &Assembly, transfer: &Transfer, is_mount: bool) -> Result<Layer> {
    let Assembly { machine, format, ref tree, .. } = *assembly;
    let make = || {
        let owner =
            transfer.owner.as_ref().map(|owner| Accounts::read(machine.store, tree)?.owner(owner)).transpose()?;
        let time = assembly.clock.map(Clock::time);
        let is_of_image = transfer.source.as_ref().is_some_and(|name| assembly.stages.contains_key(name));
        Destination { transfer, tree, format, owner, is_mount, time, is_of_image }
            .layer(machine.store, pack(assembly, transfer)?)
    };
    let key = (&assembly.state.content, key(assembly, transfer)?, is_mount);
    cached_layer(machine, format, "copy", &key, make)
        .with_context(|| format!("cannot {} {}", if is_mount { "mount" } else { "copy to" }, transfer.to))
}
