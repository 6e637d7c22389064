//! Downloads a model's large files straight into layers, which are the store's only copy of them.
//!
//! Such a layer is not compressed and has no folders, so its digest depends on the files' paths and bytes alone.

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::hub::Hub;
use super::pin::{Commit, File, Pin};
use crate::format::Format;
use crate::machine::Machine;
use crate::oci::layer::{self, Compression, END_OF_ARCHIVE, Entry, Kind, Layer, Listed, padding};
use crate::platform::http::{Download, Joined};
use crate::platform::parallel;
use crate::platform::store::key;
use crate::platform::store::{Blob, BlobHasher, Digest, PARALLEL_TRANSFERS, Store, Supplier};

/// The files of one layer.
#[derive(Clone)]
pub struct Shards {
    hub: Hub,
    commit: Commit,
    files: Vec<(Entry, File)>,
}

/// Their layer, with the CRC-32 of each, so that it need not be read to be listed.
#[derive(Serialize, Deserialize)]
struct Packed {
    blob: Blob,
    crcs: Vec<u32>,
}

key! {
    struct LayerOfShards: "shards" => Packed { headers_and_hashes: Digest }
}

impl Shards {
    pub fn new(machine: &Machine, pin: &Pin, files: &[&File]) -> Result<Self> {
        let entry = |file: &File| Entry::new(&pin.place_of(file)[1..], Kind::File { size: file.size }, 0o644);
        let files = files.iter().map(|file| (entry(file), (*file).clone())).collect();
        Ok(Self { hub: Hub::new(&machine.http, &pin.repo)?, commit: pin.commit.clone(), files })
    }

    pub fn key(&self) -> Digest {
        Digest::of(Vec::from_iter(
            self.files.iter().flat_map(|(entry, file)| [entry.header(), file.sha256.bytes().into()]).flatten(),
        ))
    }

    fn memo(&self) -> LayerOfShards {
        LayerOfShards { headers_and_hashes: self.key() }
    }

    /// Whether the store or the shared cache has the layer. A push may need only its digest.
    fn is_at_hand(&self, machine: &Machine, packed: &Packed) -> bool {
        if machine.is_lazy && !machine.store.has(&packed.blob) {
            machine.store.defer(packed.blob, Arc::new(self.clone()));
        }
        machine.store.has(&packed.blob)
    }

    /// How much is still to be downloaded. It is 0 only if the layer is at hand.
    pub fn missing(&self, machine: &Machine) -> u64 {
        let (store, key) = (machine.store, self.key());
        let known = store.look_up(&self.memo(), |it| self.is_at_hand(machine, it)).unwrap_or(None);
        let size = self.files.iter().fold(0u64, |sum, (_, file)| sum.saturating_add(file.size));
        known.map_or_else(|| size.saturating_sub(Joined::left_over(store, &key)).max(1), |_| 0)
    }

    pub fn layer(&self, machine: &Machine) -> Result<Layer> {
        let store = machine.store;
        let packed = store.memoize(&self.memo(), |it| self.is_at_hand(machine, it), || self.download(store))?;
        let Packed { blob, crcs } = packed;
        let layer = Layer { blob, diff_id: blob.digest, compression: Compression::None, is_own: true };
        let listing = self.files.iter().zip(crcs).map(|((entry, _), crc)| Listed::of_file(entry, crc));
        layer::note_listing(store, &layer, listing.collect()).map(|()| layer)
    }

    fn download(&self, store: &Store) -> Result<Packed> {
        let (mut joined, mut crcs) = (Joined::open(store, &self.key())?, Vec::new());
        // Another process may have been at it.
        if let Some(packed) = store.recall(&self.memo()).filter(|it| store.find(&it.blob.digest) == Some(it.blob)) {
            return joined.discard().map(|()| packed);
        }
        for (entry, file) in &self.files {
            joined.write(&entry.header())?;
            let download = Download { label: file.path.as_str(), digest: Some(file.sha256), size: Some(file.size) };
            crcs.push(joined.download(&download, |headers| self.hub.file(&self.commit, &file.path, headers))?);
            joined.write(padding(file.size))?;
        }
        joined.write(&END_OF_ARCHIVE)?;
        joined.commit(|blob| {
            let packed = Packed { blob, crcs };
            store.remember(&self.memo(), &packed).map(|()| packed)
        })
    }

    /// Takes `blob` for their layer, if it is. A bundle may be anyone's.
    pub fn adopt(&self, store: &Store, blob: Blob) -> Result<()> {
        let (mut content, mut crcs) = (BufReader::with_capacity(1 << 18, store.open_blob(&blob.digest)?), Vec::new());
        let mut next = |size: u64| {
            let mut hasher = BlobHasher::default();
            io::copy(&mut content.by_ref().take(size), &mut hasher).map(|_| hasher.finish())
        };
        let mut is_right = true;
        for (entry, file) in &self.files {
            let (header, padding) = (entry.header(), padding(file.size));
            let [before, (sha256, crc), after] =
                [next(header.len() as u64)?, next(file.size)?, next(padding.len() as u64)?];
            is_right &= [before.0, sha256, after.0] == [Digest::of(header), file.sha256, Digest::of(padding)];
            crcs.push(crc);
        }
        ensure!(
            is_right && next(u64::MAX)?.0 == Digest::of(END_OF_ARCHIVE),
            "{} does not hold the locked weights",
            blob.digest
        );
        store.remember(&self.memo(), &Packed { blob, crcs })
    }
}

impl Supplier for Shards {
    fn supply(&self, store: &Store, blob: &Blob) -> Result<()> {
        ensure!(self.download(store)?.blob == *blob, "the locked weights do not make the layer {}", blob.digest);
        Ok(())
    }
}

/// Brings the files that are no shards into the store.
pub fn fetch_small_files(machine: &Machine, pin: &Pin, format: Format) -> Result<Vec<Blob>> {
    let hub = Hub::new(&machine.http, &pin.repo)?;
    let files: Vec<_> = pin.files.iter().filter(|file| !file.is_shard(format)).collect();
    let fetch = |file: &&File| {
        let download = Download { label: file.path.as_str(), digest: Some(file.sha256), size: Some(file.size) };
        download.run(machine.store, |headers| hub.file(&pin.commit, &file.path, headers))
    };
    parallel::map(PARALLEL_TRANSFERS, &files, fetch).with_context(|| format!("cannot get the model {}", pin.repo))
}
