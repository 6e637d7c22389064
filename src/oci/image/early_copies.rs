//! Copies layers for a layout while the next ones are being made.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;

use anyhow::Result;
use memmap2::MmapOptions;
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};

use crate::platform::store::{Blob, Digest, Store};

const PIECE: u64 = 8 << 20;

/// Files with no name yet, so that nothing is left if the build or its checks fail.
#[derive(Default)]
pub struct EarlyCopies(HashMap<Digest, File>);

impl EarlyCopies {
    /// Until there are no more `layers`. What fails here is tried again when the layout is written.
    pub fn make(store: &Store, layout: &Path, layers: Receiver<Blob>, is_building: &AtomicBool) -> Self {
        let (blobs, mut copies) = (Path::new(".").join(layout).join("blobs/sha256"), HashMap::new());
        let copy = |blob: &Blob| {
            let nearest = blobs.ancestors().find(|folder| folder.is_dir())?;
            let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::open(nearest, flags, Mode::from_raw_mode(0o666)).ok()?);
            copy_blob(store, blob, &mut file, is_building).ok().map(|()| (blob.digest, file))
        };
        for blob in layers {
            if !copies.contains_key(&blob.digest) && !blobs.join(blob.digest.hex()).exists() {
                copies.extend(copy(&blob));
            }
        }
        Self(copies)
    }

    /// Whether there was a copy to give this name.
    pub(super) fn put_at(&self, digest: &Digest, path: &Path) -> bool {
        let link = |file: &File| {
            rustix::fs::linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, path, AtFlags::SYMLINK_FOLLOW)
        };
        self.0.get(digest).is_some_and(|file| link(file).is_ok())
    }
}

pub(super) fn copy_blob(store: &Store, blob: &Blob, to: &mut File, is_building: &AtomicBool) -> Result<()> {
    let mut from = store.open_blob(&blob.digest)?;
    if rustix::fs::ioctl_ficlone(&*to, &from).is_ok() {
        return Ok(());
    }
    // Taking the space at once spares the kernel much of its work.
    rustix::fs::fallocate(&*to, FallocateFlags::KEEP_SIZE, 0, blob.size).ok();
    // Writing past the page cache takes no CPU from the build, but waits for the disk. So it ends with the build.
    let mut done = 0;
    if rustix::fs::fcntl_setfl(&*to, OFlags::DIRECT).is_ok() {
        while is_building.load(Ordering::Relaxed) && blob.size - done >= PIECE && write_piece(&from, to, done).is_ok() {
            done += PIECE;
        }
        rustix::fs::fcntl_setfl(&*to, OFlags::empty())?;
    }
    from.seek(SeekFrom::Start(done))?;
    to.seek(SeekFrom::Start(done))?;
    io::copy(&mut from, to)?;
    Ok(())
}

fn write_piece(from: &File, to: &File, start: u64) -> io::Result<()> {
    // SAFETY: Only the kernel reads the mapping, and it answers with an error if the file has shrunk.
    let piece = unsafe { MmapOptions::new().offset(start).len(PIECE as usize).populate().map(from)? };
    to.write_all_at(&piece, start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_whole_whether_or_not_the_build_goes_on() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        for (size, is_building) in [(PIECE, true), (2 * PIECE + 7, true), (PIECE + 7, false)] {
            let (bytes, path) = (Vec::from_iter((0..size).map(|it| (it % 251) as u8)), folder.path().join("copy"));
            let blob = store.put(&bytes[..]).unwrap();
            copy_blob(&store, &blob, &mut File::create(&path).unwrap(), &is_building.into()).unwrap();
            assert!(std::fs::read(&path).unwrap() == bytes);
        }
    }
}
