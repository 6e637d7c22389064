//! Reads tar and zip archives into trees. Nothing is written under an entry's own name.

use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rawzip::{CompressionMethod, ZipArchive};
use tar::EntryType;

use super::files::{Files, Item, Packer, name_of};
use crate::oci::layer::sparse;
use crate::oci::layer::{check_zip, decompress, each_entry};
use crate::platform::store::key;
use crate::platform::store::{Digest, Store};
use crate::report::progress::Task;

/// Wheels and PyTorch checkpoints are zip files too, so a zip goes by its name.
pub fn is_archive(file: std::fs::File, name: &str) -> bool {
    let mut start = Vec::new();
    decompress(file).and_then(|content| content.take(262).read_to_end(&mut start)).ok();
    start.ends_with(b"ustar")
        || [".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.zst", ".tar.bz2"].iter().any(|end| name.ends_with(end))
}

key! {
    struct FilesOf: "archive" => Files { archive: Digest }
}

/// The files of an archive in the store. It is read only once.
pub fn unpack_stored(store: &Store, digest: &Digest, label: &str) -> Result<Files> {
    store.memoize(
        &FilesOf { archive: *digest },
        |files: &Files| files.is_stored(store),
        || unpack(store, store.open_blob(digest)?, label),
    )
}

pub fn unpack(store: &Store, mut file: std::fs::File, label: &str) -> Result<Files> {
    let task = Task::start(&format!("Unpacking {label}"), Some(file.metadata()?.len()));
    let (mut packer, mut magic) = (Packer::new(store)?, [0; 4]);
    let is_zip = file.read_exact(&mut magic).is_ok() && magic == *b"PK\x03\x04";
    file.rewind()?;
    let read = if is_zip { read_zip(&mut packer, file) } else { read_tar(&mut packer, task.watch(file)) };
    packer.files.0.remove("");
    read.and_then(|()| packer.finish()).with_context(|| format!("cannot unpack {label}"))
}

fn read_tar(packer: &mut Packer, input: impl Read) -> Result<()> {
    each_entry(input, |entry| {
        let (path, target) = (name_of(&entry.path()?)?, entry.link_name()?.unwrap_or_default().into_owned());
        let item = match entry.header().entry_type() {
            EntryType::Directory => Item::Folder,
            EntryType::Symlink => Item::Link(target.to_string_lossy().into_owned()),
            EntryType::Link => packer.files.0.get(&name_of(&target)?).cloned().with_context(|| {
                format!("the entry {path} is a hard link to {}, which is not in the archive", target.display())
            })?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let is_executable = entry.header().mode()? & 0o111 != 0;
                return match sparse::open(entry)? {
                    Some(whole) => packer.file(&name_of(&whole.path)?, is_executable, whole),
                    None => packer.file(&path, is_executable, entry),
                };
            }
            _ => return Ok(()),
        };
        packer.files.0.insert(path, item);
        Ok(())
    })
}

fn read_zip(packer: &mut Packer, file: std::fs::File) -> Result<()> {
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(file, &mut buffer)?;
    check_zip(&archive)?;
    let mut entries = archive.entries(&mut buffer);
    while let Some(header) = entries.next_entry()? {
        let path = name_of(Path::new(&String::from_utf8_lossy(header.file_path().as_ref()).replace('\\', "/")))?;
        let (entry, mode) = (archive.get_entry(header.wayfinder())?, header.external_attributes() >> 16);
        let inflated: Box<dyn Read> = match header.compression_method() {
            CompressionMethod::STORE => Box::new(entry.reader()),
            CompressionMethod::DEFLATE => Box::new(flate2::read::DeflateDecoder::new(entry.reader())),
            _ => bail!("{path} is compressed with another method than deflate"),
        };
        let content = entry.verifying_reader(inflated).take(header.uncompressed_size_hint().saturating_add(1));
        if header.is_dir() {
            packer.files.0.insert(path, Item::Folder);
        } else if mode & 0o170_000 == 0o120_000 {
            packer.files.0.insert(path, Item::Link(std::io::read_to_string(content.take(4096))?));
        } else {
            packer.file(&path, mode & 0o111 != 0, content)?;
        }
    }
    Ok(())
}
