//! Copies layers for a layout while the next ones are being made.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};

use crate::store::{Blob, Digest, Store};

/// Files with no name yet, so that nothing is left if the build or its checks fail.
#[derive(Default)]
pub struct EarlyCopies(HashMap<Digest, File>);

impl EarlyCopies {
    /// Until there are no more `layers`. What fails here is tried again when the layout is written.
    pub fn make(store: &Store, layout: &Path, layers: Receiver<Blob>) -> Self {
        let (blobs, mut copies) = (Path::new(".").join(layout).join("blobs/sha256"), HashMap::new());
        let copy = |blob: &Blob| {
            let nearest = blobs.ancestors().find(|folder| folder.is_dir())?;
            let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::open(nearest, flags, Mode::from_raw_mode(0o666)).ok()?);
            copy_blob(store, blob, &mut file).ok().map(|()| (blob.digest, file))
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

pub(super) fn copy_blob(store: &Store, blob: &Blob, to: &mut File) -> Result<()> {
    let mut from = store.open_blob(&blob.digest)?;
    if rustix::fs::ioctl_ficlone(&*to, &from).is_err() {
        // Taking the space at once spares the kernel much of its work.
        rustix::fs::fallocate(&*to, FallocateFlags::KEEP_SIZE, 0, blob.size).ok();
        std::io::copy(&mut from, to)?;
    }
    Ok(())
}
