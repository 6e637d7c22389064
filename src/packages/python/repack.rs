//! Rewrites a built wheel so that only its files' names, bytes and executable bits count.

use std::io;

use anyhow::{Context, Result};
use rawzip::{ZipArchive, ZipArchiveWriter};

use super::{FileName, Pin, Wheel};
use crate::platform::store::Store;

/// Members are stored as they are, so no builder's zlib has a say in a layer's bytes.
pub fn repack(store: &Store, file_name: &str, file: std::fs::File) -> Result<Pin> {
    let repack = || {
        let wheel = Wheel::new(ZipArchive::from_file(file, &mut vec![0; rawzip::RECOMMENDED_BUFFER_SIZE])?)?;
        wheel.metadata(&FileName::parse(file_name).context("its name is not a wheel's")?)?;
        let mut archive = ZipArchiveWriter::new(store.writer()?);
        for (name, member) in &wheel.members {
            let mode = if member.is_executable { 0o100_755 } else { 0o100_644 };
            let (mut entry, settings) = archive.new_file(name.as_str()).unix_permissions(mode).start()?;
            let mut content = settings.wrap(&mut entry);
            io::copy(&mut wheel.content(member)?, &mut content)?;
            let (_, summary) = content.finish()?;
            entry.finish(summary)?;
        }
        Pin::built(file_name, archive.finish()?.commit()?)
    };
    repack().with_context(|| format!("{file_name} is not a valid wheel"))
}
