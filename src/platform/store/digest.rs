//! SHA-256 digests.

use std::io::{self, BufRead, Write};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::Serialize;
use sha2::{Digest as _, Sha256};

use crate::text::serde_as_text;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug, derive_more::Display)]
#[debug("{self}")]
#[display("sha256:{}", self.hex())]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// A key for everything that `value` holds.
    pub fn of_value(value: &impl Serialize) -> Result<Self> {
        Ok(Self::of(serde_json::to_vec(value)?))
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let mut hasher = Hasher::default();
        io::copy(&mut io::BufReader::with_capacity(1 << 17, fs_err::File::open(path)?), &mut hasher)?;
        Ok(hasher.finish())
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn hex(&self) -> String {
        crate::text::hex(&self.0)
    }

    pub fn short(&self) -> String {
        self.hex()[..12].to_owned()
    }
}

/// Takes the hex digits with or without `sha256:`.
impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let hex = text.strip_prefix("sha256:").unwrap_or(text);
        let is_digest = hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_digest, "`{text}` is not a SHA-256 digest");
        let mut bytes = [0; 32];
        for (position, byte) in bytes.iter_mut().enumerate() {
            *byte = u8::from_str_radix(&hex[2 * position..][..2], 16)?;
        }
        Ok(Self(bytes))
    }
}

serde_as_text!(Digest);

/// Writes a digest without its prefix, for keys that are themselves named `sha256`.
pub fn bare_digest<S: serde::Serializer>(digest: &Digest, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&digest.hex())
}

pub fn bare_digest_if_any<S: serde::Serializer>(digest: &Option<Digest>, serializer: S) -> Result<S::Ok, S::Error> {
    digest.map(|digest| digest.hex()).serialize(serializer)
}

#[derive(Clone, Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For a blob on its way into the store. Its CRC-32 later shows damage in a third of the time that hashing takes.
#[derive(Clone, Default)]
pub struct BlobHasher(Hasher, crc32fast::Hasher);

impl BlobHasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
        self.1.update(bytes);
    }

    pub fn finish(self) -> (Digest, u32) {
        (self.0.finish(), self.1.finalize())
    }
}

impl Write for BlobHasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn crc_of(path: &Path) -> io::Result<u32> {
    let (mut file, mut crc) =
        (io::BufReader::with_capacity(1 << 17, std::fs::File::open(path)?), crc32fast::Hasher::new());
    while let bytes @ [_, ..] = file.fill_buf()? {
        crc.update(bytes);
        let count = bytes.len();
        file.consume(count);
    }
    Ok(crc.finalize())
}
