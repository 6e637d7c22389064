//! Between folders and loose layers. A folder's files may belong to subordinate IDs, so a helper reads and writes them.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::Result;

use super::helper::Work;
use super::take_in::{INDEX, Intake, PACKS};
use super::{Forbidden, Sandbox};
use crate::oci::layer::{Compression, FinishedPack, Layer, Loose, Place, Places};
use crate::platform::held;
use crate::platform::store::{Blob, Digest, folders};

/// The contents that the store has already.
#[derive(Default)]
pub struct Stock {
    pub places: Places,
    pub downloads: Vec<Blob>,
}

impl Sandbox<'_> {
    /// The files of `folder` as a loose layer, without those at and below `skip`. `forbidden` is that of their capture.
    ///
    /// It also returns the layer's files, with the places of those at least that were in `stock`.
    pub fn take_in(
        &self,
        folder: &Path,
        skip: Vec<PathBuf>,
        forbidden: Vec<Forbidden>,
        stock: Stock,
    ) -> Result<(Layer, Loose)> {
        let store = self.store;
        let results = store.temporary_folder()?;
        let intake = Intake {
            folder: folder.to_owned(),
            skip,
            known: stock.places.keys().copied().collect(),
            downloads: stock.downloads.iter().map(|blob| blob.digest).collect(),
            forbidden,
            results: results.path().to_owned(),
            workers: self.workers,
        };
        self.order(Work::TakeIn(intake), Self::silent())?;
        let mut loose = Loose::of_index(fs_err::File::open(results.path().join(INDEX))?, Digest::of(INDEX))?;
        let layer = loose.as_layer(store)?;
        loose.places = stock.places;
        if layer.is_at_hand(store) {
            return Ok((layer, loose));
        }
        let downloads = HashMap::<_, _>::from_iter(stock.downloads.iter().map(|blob| (blob.digest, *blob)));
        for content in loose.items.values().filter_map(|item| item.content) {
            loose.places.extend(downloads.get(&content.sha256).map(|blob| (content, Place::whole(*blob))));
        }
        for pack in serde_json::from_slice::<Vec<FinishedPack>>(&fs_err::read(results.path().join(PACKS))?)? {
            loose.places.extend(pack.adopt(store)?);
        }
        loose.save_places(store, &layer).map(|()| (layer, loose))
    }

    /// Takes `folder`, which `layer` was made of, for that layer unpacked.
    pub fn adopt(&self, folder: PathBuf, layer: &Layer) -> Result<()> {
        let unpacked = self.folder_of(layer);
        let _turn = folders::lock(&unpacked)?;
        if unpacked.exists() {
            return self.remove_soon(&folder);
        }
        self.order(Work::Move { from: folder, to: unpacked, is_kept: true }, Self::silent())?;
        held(&self.whole).insert(layer.blob.digest);
        Ok(())
    }

    /// Puts the files of the loose `layer` in the place of those of `folder`, which a job may then change.
    pub fn restore(&self, layer: &Layer, folder: &Path) -> Result<()> {
        let scratch = self.store.temporary_folder()?;
        let new = scratch.path().join("files");
        self.unpack_loose(layer, new.clone(), false)?;
        self.order(Work::Move { from: new, to: folder.to_owned(), is_kept: false }, Self::silent()).map(drop)
    }

    pub(super) fn unpack_loose(&self, layer: &Layer, folder: PathBuf, is_kept: bool) -> Result<()> {
        let loose = Loose::read(self.store, layer)?;
        self.store.require_room(loose.items.values().map(|item| item.entry.size()).sum(), "unpacking the image")?;
        self.store.gather(loose.holders().into_iter())?;
        let (reader, writer) = io::pipe()?;

        let write = move || {
            let mut writer = BufWriter::with_capacity(1 << 18, writer);
            loose.write_tar(self.store, &mut writer)?;
            anyhow::Ok(writer.flush()?)
        };
        let (unpacked, written) = std::thread::scope(|scope| {
            let writing = scope.spawn(write);
            let layer = Layer { compression: Compression::None, ..*layer };
            let work = Work::Unpack { layer, blob: None, folder, is_kept };
            let unpacked = self.order(work, Some([reader.into(), Stdio::null(), Stdio::inherit()]));
            (unpacked, writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        // Each side fails if the other does, and the first has the cause.
        let is_of_helper = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe)
        };
        match written {
            Err(error) if !is_of_helper(&error) => Err(error),
            _ => unpacked.map(drop),
        }
    }
}
