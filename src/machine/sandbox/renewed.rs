//! Gives edited files a real time while a job runs, so that make takes them for newer than what its cache has.
//! No layer may show those times.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::bytecode::{BY_TIME, source_of, stamp};
use super::root::{MERGED, UPPER};

/// For each time that was given, the one that the files had.
pub struct Renewed(BTreeMap<SystemTime, SystemTime>);

impl Renewed {
    /// `files` has the time for each path.
    pub fn give(files: &[(String, SystemTime)]) -> Result<Self> {
        let root = File::open(MERGED)?;
        let mut earlier = BTreeMap::new();
        for (path, time) in files {
            // The image is not this process's root, so a link could lead anywhere.
            let inside = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
            let file = rustix::fs::openat2(&root, path, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty(), inside);
            let file = File::from(file.with_context(|| format!("cannot open /{path}"))?);
            let own = file.metadata()?.modified()?;
            let mut time = *time;
            while *earlier.entry(time).or_insert(own) != own {
                time += Duration::from_nanos(1);
            }
            file.set_modified(time)?;
        }
        Ok(Self(earlier))
    }

    /// Also from the copies that have kept them, and from the bytecode that states them.
    pub fn take_back(&self) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut renewed = Vec::new();
        for entry in walkdir::WalkDir::new(UPPER) {
            let entry = entry?;
            if !entry.file_type().is_file() {
                continue;
            }
            let path = Path::new(MERGED).join(entry.path().strip_prefix(UPPER)?);
            if path.extension().is_some_and(|ending| ending == "pyc") {
                self.restate(&path)?;
            }
            renewed.extend(self.earlier_time(&path.symlink_metadata()?).map(|time| (path, time)));
        }
        renewed.into_iter().try_for_each(|(path, time)| Ok(fs_err::File::open(path)?.file().set_modified(time)?))
    }

    fn earlier_time(&self, status: &Metadata) -> Option<SystemTime> {
        self.0.get(&status.modified().ok()?).copied()
    }

    fn restate(&self, bytecode: &Path) -> Result<()> {
        let Some(source) = source_of(bytecode).and_then(|source| source.symlink_metadata().ok()) else { return Ok(()) };
        let Some(earlier) = self.earlier_time(&source) else { return Ok(()) };
        let file = File::options().read(true).write(true).open(bytecode)?;
        let mut stated = [0; 8];
        let is_valid = file.read_exact_at(&mut stated, 4).is_ok()
            && stated == *[BY_TIME, stamp(source.mtime().cast_unsigned())].as_flattened();
        if is_valid {
            file.write_all_at(&stamp(earlier.duration_since(SystemTime::UNIX_EPOCH)?.as_secs()), 8)?;
        }
        Ok(())
    }
}
