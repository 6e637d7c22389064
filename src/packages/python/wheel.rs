//! Reading zip files, wheels above all, without unpacking them.

use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use rawzip::{CompressionMethod, FileReader, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder};

use super::{FileName, Metadata};
use crate::oci::layer::check_zip;
use crate::platform::store::{Digest, Store};

/// For METADATA, RECORD and scripts, which are read into memory.
const LARGEST_TEXT: u64 = 64 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Member {
    place: ZipArchiveEntryWayfinder,
    pub size: u64,
    pub crc: u32,
    pub is_deflated: bool,
    pub is_executable: bool,
}

pub struct Wheel<R = FileReader> {
    archive: ZipArchive<R>,
    /// The files, without folders. A name may come twice only with the same content.
    pub members: BTreeMap<String, Member>,
}

impl Wheel {
    /// Its members are checked by their CRCs. Whoever makes a layer of it has the whole blob checked too.
    pub fn open(store: &Store, digest: &Digest) -> Result<Self> {
        let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
        Self::checked(
            ZipArchive::from_file(store.open_unchecked(digest)?, &mut buffer).context("it is not a zip file")?,
        )
    }
}

impl<R: ReaderAt> Wheel<R> {
    /// For a file that anyone may have made.
    pub fn checked(archive: ZipArchive<R>) -> Result<Self> {
        check_zip(&archive).and_then(|()| Self::new(archive))
    }

    pub fn new(archive: ZipArchive<R>) -> Result<Self> {
        let (mut members, mut buffer) = (BTreeMap::new(), vec![0; rawzip::RECOMMENDED_BUFFER_SIZE]);
        let mut entries = archive.entries(&mut buffer);
        while let Some(entry) = entries.next_entry()? {
            let name = String::from_utf8(entry.file_path().as_ref().to_vec()).context("a file's name is not UTF-8")?;
            let is_deflated = entry.compression_method() == CompressionMethod::DEFLATE;
            if !is_deflated && entry.compression_method() != CompressionMethod::STORE {
                bail!("{name} is compressed with another method than deflate");
            }
            let mode = entry.external_attributes() >> 16;
            let is_executable = mode & 0o170_000 == 0o100_000 && mode & 0o111 != 0;
            if !entry.is_dir() {
                let (place, size, crc) = (entry.wayfinder(), entry.uncompressed_size_hint(), entry.crc32());
                let is_same = |twin: &Member| (twin.size, twin.crc) == (size, crc);
                ensure!(members.get(&name).is_none_or(is_same), "it has two different files named {name}");
                members.insert(name, Member { place, size, crc, is_deflated, is_executable });
            }
        }
        Ok(Self { archive, members })
    }

    /// The member's bytes as the zip has them.
    pub fn raw(&self, member: &Member) -> Result<impl Read + '_> {
        Ok(self.archive.get_entry(member.place)?.reader())
    }

    /// Where those are.
    pub fn range_of(&self, member: &Member) -> Result<std::ops::Range<u64>> {
        let (start, end) = self.archive.get_entry(member.place)?.compressed_data_range();
        Ok(start..end)
    }

    pub fn member(&self, name: &str) -> Result<&Member> {
        self.members.get(name).with_context(|| format!("it has no {name}"))
    }

    /// The member's content. Reading to the end checks its size and checksum.
    pub fn content(&self, member: &Member) -> Result<impl Read + '_> {
        let entry = self.archive.get_entry(member.place)?;
        let inflated: Box<dyn Read> = if member.is_deflated {
            Box::new(flate2::read::DeflateDecoder::new(entry.reader()))
        } else {
            Box::new(entry.reader())
        };
        Ok(entry.verifying_reader(inflated))
    }

    pub fn bytes(&self, member: &Member) -> Result<Vec<u8>> {
        ensure!(member.size <= LARGEST_TEXT, "it has a script or metadata file of over {} MiB", LARGEST_TEXT >> 20);
        let mut bytes = Vec::new();
        io::copy(&mut self.content(member)?.take(member.size + 1), &mut bytes)?;
        Ok(bytes)
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let bytes = self.members.get(name).map(|member| self.bytes(member)).transpose();
        Ok(bytes
            .with_context(|| format!("cannot read {name}"))?
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// The name of the `.dist-info` folder.
    pub fn info_folder(&self) -> Result<&str> {
        let folders = self.members.keys().filter_map(|name| name.strip_suffix("/METADATA"));
        match folders.filter(|folder| folder.ends_with(".dist-info") && !folder.contains('/')).collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            ref others => bail!("it has {} .dist-info folders with METADATA, not one", others.len()),
        }
    }

    pub fn info(&self, name: &str) -> Result<String> {
        Ok(self.text(&format!("{}/{name}", self.info_folder()?))?.unwrap_or_default())
    }

    pub fn metadata(&self, file: &FileName) -> Result<Metadata> {
        Metadata::of_wheel(&self.info("METADATA")?, file)
    }
}
