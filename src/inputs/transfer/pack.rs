//! Writing a pack, and reading its files in any order.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use crate::oci::layer::{Entry, Inode, Kind, clean_path, decompress, each_entry, entry_of, padding, sparse};
use crate::platform::store::Store;

pub fn append(pack: &mut dyn Write, entry: &Entry, mut content: impl Read) -> Result<()> {
    pack.write_all(&entry.header())?;
    let size = io::copy(&mut content, pack)?;
    ensure!(size == entry.size(), "{} changed while it was read", entry.path.display());
    Ok(pack.write_all(padding(size))?)
}

#[derive(Clone)]
pub struct Packed {
    pub entry: Entry,
    file: Rc<File>,
    offset: u64,
}

impl Packed {
    pub fn open(&self) -> Result<impl Read> {
        (&*self.file).seek(SeekFrom::Start(self.offset))?;
        Ok((&*self.file).take(self.entry.size()))
    }

    /// The same for the hard links to one file.
    pub fn inode(&self) -> Inode {
        (Rc::as_ptr(&self.file).addr() as u64, self.offset)
    }

    /// Its entries, if it is a tar. As in Docker, the content tells and not the name.
    pub fn unpacked(&self, store: &Store) -> Result<Option<BTreeMap<PathBuf, Self>>> {
        let mut start = Vec::new();
        decompress(self.open()?).and_then(|content| content.take(262).read_to_end(&mut start)).ok();
        if !start.ends_with(b"ustar") {
            return Ok(None);
        }
        let mut pack = BufWriter::new(store.temporary_file()?.into_file());
        each_entry(self.open()?, |inner| match entry_of(inner)? {
            Some(entry) if entry.path.file_name().is_some() => match sparse::open(inner)? {
                Some(whole) => {
                    let entry =
                        Entry { path: clean_path(&whole.path)?, kind: Kind::File { size: whole.size }, ..entry };
                    append(&mut pack, &entry, whole)
                }
                None => append(&mut pack, &entry, inner),
            },
            _ => Ok(()),
        })?;
        read(pack.into_inner()?).map(Some)
    }
}

pub fn read(mut pack: File) -> Result<BTreeMap<PathBuf, Packed>> {
    pack.rewind()?;
    let (file, mut all) = (Rc::new(pack), BTreeMap::<_, Packed>::new());
    for inner in tar::Archive::new(&*file).entries_with_seek()? {
        let mut inner = inner?;
        let Some(entry) = entry_of(&mut inner)? else { continue };
        let path = entry.path.clone();
        let packed = match &entry.kind {
            Kind::HardLink(first) => {
                all.get(first).cloned().with_context(|| format!("{} is a hard link to nothing", path.display()))?
            }
            _ => Packed { entry, file: file.clone(), offset: inner.raw_file_position() },
        };
        all.insert(path, packed);
    }
    Ok(all)
}
