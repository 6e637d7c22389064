//! Blobs that are mostly runs of bytes in another, as a wheel is in its layer. Only the rest of such a blob need be kept.

use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::key;
use super::{Blob, Digest, Store};
use crate::platform::held;
use crate::report::Problem;

key! {
    struct OverlapOf: "overlap" => Overlap { blob: Digest }
}

/// Below this, a second copy is worth its space: it can make a damaged layer again with no network.
const LEAST_SAVING: u64 = 32 << 20;

/// `length` bytes that a blob has at `at`, and its host from `from` on.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub at: u64,
    pub from: u64,
    pub length: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Overlap {
    pub blob: Blob,
    host: Blob,
    /// In order.
    runs: Vec<Run>,
    /// The bytes between them.
    rest: Blob,
}

impl Store {
    /// The blob can then be put together again, so `tidy` removes it.
    pub fn note_overlap(&self, digest: &Digest, host: Blob, mut runs: Vec<Run>) -> Result<()> {
        let saving = runs.iter().map(|run| run.length).sum::<u64>();
        runs.sort_by_key(|run| run.at);
        let is_apart = runs.windows(2).all(|pair| pair[0].at + pair[0].length <= pair[1].at);
        let Some(blob) = self.find(digest).filter(|_| saving >= LEAST_SAVING && is_apart) else { return Ok(()) };
        let (mut file, mut rest, mut position) = (self.open_blob(digest)?, self.writer()?, 0);
        for run in &runs {
            io::copy(&mut file.by_ref().take(run.at - position), &mut rest)?;
            position = file.seek(SeekFrom::Start(run.at + run.length))?;
        }
        io::copy(&mut file, &mut rest)?;
        self.remember(&OverlapOf { blob: *digest }, &Overlap { blob, host, runs, rest: rest.commit()? })?;
        held(&self.seen).spare.insert(*digest);
        Ok(())
    }

    /// The blob, and those that it would be put together from.
    pub fn parts_of(&self, blob: Blob) -> Vec<Blob> {
        self.overlap(&blob.digest).map_or(vec![blob], |overlap| vec![blob, overlap.host, overlap.rest])
    }

    /// How to put the blob together, if the parts are here.
    pub(super) fn overlap(&self, digest: &Digest) -> Option<Overlap> {
        self.recall(&OverlapOf { blob: *digest })
            .filter(|it| [it.host, it.rest].iter().all(|part| self.find(&part.digest) == Some(*part)))
    }

    pub(super) fn put_together(&self, overlap: &Overlap) -> Result<()> {
        let Overlap { blob, host, runs, rest } = overlap;
        let (mut host, mut rest, mut whole) =
            (self.open_blob(&host.digest)?, self.open_blob(&rest.digest)?, self.writer()?);
        for run in runs {
            io::copy(&mut rest.by_ref().take(run.at - whole.size()), &mut whole)?;
            host.seek(SeekFrom::Start(run.from))?;
            io::copy(&mut host.by_ref().take(run.length), &mut whole)?;
        }
        io::copy(&mut rest, &mut whole)?;
        if whole.commit()? != *blob {
            self.forget(&OverlapOf { blob: blob.digest })?;
            bail!(Problem::failed(format!("{} was damaged in the store", blob.digest)).hint("run the command again"));
        }
        held(&self.seen).spare.insert(blob.digest);
        Ok(())
    }
}
