//! All that is needed of a wheel until its layer is written: its list of files, and the few that describe it.
//!
//! It is a small part of the file, so it can be read by ranges, and shared by machines that never fetch the wheel.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail};
use rawzip::ReaderAt;
use serde::{Deserialize, Serialize};

use super::index::PackageFile;
use super::{Link, Metadata, Wheel, remote_zip};
use crate::machine::Machine;
use crate::platform::WebUrl;
use crate::platform::store::key;
use crate::platform::store::{Blob, Digest, Store};
use crate::report::Problem;

key! {
    struct OutlineOf: "outline" => Outline { wheel: Digest }
}

#[derive(Serialize, Deserialize)]
pub struct Outline {
    /// The wheel's. Its digest is not here, as the shared cache would take that for a blob to carry.
    pub size: u64,
    /// Stands for `parts`. What came by ranges cannot be checked by the wheel's hash, so it is checked by this later.
    pub sum: Digest,
    pub parts: Parts,
}

#[derive(Serialize, Deserialize)]
pub struct Parts {
    /// Each file's name, size and CRC-32, and whether it is executable.
    pub members: Vec<(String, u64, u32, bool)>,
    /// The name of the `.dist-info` folder, and four of its files.
    pub info: String,
    pub metadata: String,
    pub description: String,
    pub record: String,
    pub entry_points: String,
    /// Those that start with `#!python`.
    pub scripts: BTreeMap<String, Vec<u8>>,
}

impl Parts {
    fn read(wheel: &Wheel<impl ReaderAt>) -> Result<Self> {
        let mut scripts = BTreeMap::new();
        for (name, member) in &wheel.members {
            if name.split_once('/').is_some_and(|(top, rest)| top.ends_with(".data") && rest.starts_with("scripts/")) {
                let mut start = Vec::new();
                wheel.content(member)?.take(8).read_to_end(&mut start)?;
                if start == b"#!python" {
                    scripts.insert(name.clone(), wheel.bytes(member)?);
                }
            }
        }
        Ok(Self {
            members: wheel.members.iter().map(|(name, it)| (name.clone(), it.size, it.crc, it.is_executable)).collect(),
            info: wheel.info_folder()?.to_owned(),
            metadata: wheel.info("METADATA")?,
            description: wheel.info("WHEEL")?,
            record: wheel.info("RECORD")?,
            entry_points: wheel.info("entry_points.txt")?,
            scripts,
        })
    }
}

impl Outline {
    fn read(size: u64, wheel: &Wheel<impl ReaderAt>) -> Result<Self> {
        let parts = Parts::read(wheel)?;
        Ok(Self { size, sum: Digest::of_value(&parts)?, parts })
    }

    fn read_stored(store: &Store, digest: &Digest) -> Result<Self> {
        let wheel = Wheel::open(store, digest)?;
        Self::read(store.find(digest).context("it has gone from the store")?.size, &wheel)
    }

    /// Damage to a zip's list of files need not show, and would be remembered.
    fn read_checked(store: &Store, digest: &Digest) -> Result<Self> {
        store.checked_path(digest).and_then(|_| Self::read_stored(store, digest))
    }

    /// Of a wheel that the store has.
    pub fn stored(store: &Store, digest: &Digest) -> Result<Self> {
        store.memoize(&OutlineOf { wheel: *digest }, |_| true, || Self::read_checked(store, digest))
    }

    /// If the store or the shared cache has it, or the store has the wheel.
    pub fn known(store: &Store, digest: &Digest) -> Result<Option<Self>> {
        match store.look_up(&OutlineOf { wheel: *digest }, |_| true)? {
            None if store.find(digest).is_some() => {
                store.keep(&OutlineOf { wheel: *digest }, Self::read_checked(store, digest)?).map(Some)
            }
            known => Ok(known),
        }
    }

    /// `None` means: download the wheel. That also gives the better message if something is wrong with it.
    pub fn by_ranges(machine: &Machine, url: &WebUrl, digest: Digest, size: Option<u64>) -> Result<Option<Self>> {
        let read = remote_zip::open(&machine.http, url, size)
            .and_then(|(wheel, size)| Self::read(size, &wheel))
            .inspect_err(|error| tracing::debug!("{} is not read by ranges: {error:#}", url.file_name()));
        read.ok().map(|outline| machine.store.keep(&OutlineOf { wheel: digest }, outline)).transpose()
    }

    /// With the wheel's hash and size.
    pub fn of_offer(machine: &Machine, offer: &PackageFile) -> Result<(Blob, Self)> {
        let invalid = || format!("{} is not a valid wheel", offer.file_name);
        if let (Link::Url(url), Some(digest)) = (&offer.link, offer.sha256) {
            let known = Self::known(machine.store, &digest).with_context(invalid)?;
            let found = known.map_or_else(|| Self::by_ranges(machine, url, digest, offer.size), |it| Ok(Some(it)))?;
            if let Some(outline) = found.filter(|it| offer.size.is_none_or(|size| size == it.size)) {
                return Ok((Blob { digest, size: outline.size }, outline));
            }
        }
        let blob = offer.fetch(machine)?;
        Ok((blob, Self::stored(machine.store, &blob.digest).with_context(invalid)?))
    }

    /// Fails unless the wheel in the store has the outline with this `sum`.
    pub fn confirm(store: &Store, digest: &Digest, sum: &Digest) -> Result<()> {
        let real = Self::read_stored(store, digest)?;
        if real.sum != *sum {
            store.checked_path(digest)?;
            store.remember(&OutlineOf { wheel: *digest }, &real)?;
            let problem = Problem::failed("its server sent other bytes for parts of it than for the whole file");
            bail!(
                problem.hint("the lock may rest on those; run `mlimg lock MANIFEST --upgrade NAME` for this package")
            );
        }
        Ok(())
    }
}

/// From what costs least. A resolver may ask this of many versions that it then does not take.
pub fn metadata_of(machine: &Machine, offer: &PackageFile) -> Result<Metadata> {
    if let Some(outline) = offer.sha256.and_then(|digest| Outline::known(machine.store, &digest).ok()?) {
        return Metadata::of_wheel(&outline.parts.metadata, &offer.parsed);
    }
    if let Link::Url(url) = &offer.link {
        let mut sidecar = url.url().clone();
        sidecar.set_path(&format!("{}.metadata", sidecar.path()));
        if let Some(bytes) =
            offer.has_sidecar.then(|| machine.http.bytes(&sidecar.as_str().parse().ok()?).ok()).flatten()
        {
            return Ok(Metadata::parse(&String::from_utf8_lossy(&bytes)));
        }
        let by_ranges = || remote_zip::open(&machine.http, url, offer.size)?.0.metadata(&offer.parsed);
        if let Some(Ok(metadata)) = offer.sha256.is_none().then(by_ranges) {
            return Ok(metadata);
        }
    }
    Metadata::of_wheel(&Outline::of_offer(machine, offer)?.1.parts.metadata, &offer.parsed)
}
