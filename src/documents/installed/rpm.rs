//! The packages in an RPM database, of any of its three kinds.

use std::path::Path;

use anyhow::{Context, Result};

use super::SystemPackage;
use crate::oci::layer::{self, Layer, Tree};
use crate::platform::store::Store;

type Reader = fn(&Path) -> Result<Vec<Vec<u8>>>;

pub fn packages(store: &Store, layers: &[Layer], tree: &Tree) -> Result<Vec<SystemPackage>> {
    let kinds: [(_, Reader); 3] = [("rpmdb.sqlite", of_sqlite), ("Packages.db", of_ndb), ("Packages", of_berkeley)];
    for (name, read) in kinds {
        let places = ["usr/lib/sysimage/rpm", "var/lib/rpm"].map(|folder| format!("{folder}/{name}"));
        let Some(place) = places.iter().find(|place| tree.find(place).is_some()) else { continue };
        let (real, folder) = (tree.resolve(place)?, store.temporary_folder()?);
        // SQLite's newest changes may be in its log.
        let log = Some(format!("{real}-wal")).filter(|log| tree.get(log).is_some());
        layer::read_files(store, layers, log.into_iter().chain([real.clone()]).collect(), |path, content| {
            let copy = folder.path().join(format!("database{}", &path[real.len()..]));
            Ok(std::io::copy(content, &mut fs_err::File::create(copy)?).map(drop)?)
        })?;
        let all = || read(&folder.path().join("database"))?.iter().map(|it| package(it).context(DAMAGED)).collect();
        let all: Result<Vec<_>> = all();
        let mut all = all.with_context(|| format!("cannot read the image's /{place}"))?;
        // rpm keeps the keys that it trusts among its packages.
        all.retain(|package| package.name != "gpg-pubkey");
        return Ok(all);
    }
    Ok(Vec::new())
}

const DAMAGED: &str = "it is damaged";

fn little(bytes: &[u8], at: usize, length: usize) -> Option<usize> {
    Some(bytes.get(at..at + length)?.iter().rev().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}

fn big(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

fn of_sqlite(path: &Path) -> Result<Vec<Vec<u8>>> {
    let database = rusqlite::Connection::open(path)?;
    let mut query = database.prepare("SELECT blob FROM Packages")?;
    Ok(query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

/// SUSE's: pages of slots, each of which names the block at which a header starts.
fn of_ndb(path: &Path) -> Result<Vec<Vec<u8>>> {
    const BLOCK: usize = 16;
    let bytes = fs_err::read(path)?;
    let read = || {
        let slots = bytes.get(2 * BLOCK..little(&bytes, 12, 4)? * 4096).filter(|_| bytes.starts_with(b"RpmP"))?;
        let header = |slot: &[u8]| {
            let block = bytes.get(little(slot, 8, 4)? * BLOCK..)?;
            Some(block.get(BLOCK..BLOCK + little(block, 12, 4)?)?.to_vec())
        };
        slots.chunks(BLOCK).filter(|slot| little(slot, 4, 4) != Some(0)).map(header).collect::<Option<_>>()
    };
    read().context(DAMAGED)
}

/// That of RHEL 8 and before: a hash table, whose long values lie in chains of pages.
fn of_berkeley(path: &Path) -> Result<Vec<Vec<u8>>> {
    const PAGE_HEADER: usize = 26;
    const HASH_PAGES: [u8; 2] = [2, 13];
    const IN_A_CHAIN: u8 = 3;
    let bytes = fs_err::read(path)?;
    let read = || {
        let pages: Vec<_> = bytes.chunks_exact(little(&bytes, 20, 4).filter(|size| *size >= 512)?).collect();
        let chain = |item: &[u8]| {
            let (mut next, length) = (little(item, 4, 4)?, little(item, 8, 4).filter(|it| *it <= bytes.len())?);
            let mut value = Vec::new();
            while value.len() < length {
                let page = pages.get(next)?;
                value.extend(page.get(PAGE_HEADER..PAGE_HEADER + little(page, 22, 2).filter(|used| *used > 0)?)?);
                next = little(page, 16, 4)?;
            }
            Some(value)
        };
        let mut headers = Vec::new();
        for page in pages.iter().filter(|page| HASH_PAGES.contains(&page[25])) {
            for pair in 0..little(page, 20, 2)? / 2 {
                let start = |position: usize| little(page, PAGE_HEADER + 4 * pair + 2 * position, 2);
                let item = page.get(start(1)?..start(0)?)?;
                let value = if *item.first()? == IN_A_CHAIN { chain(item)? } else { item[1..].to_vec() };
                // One value is only the count of the others.
                headers.extend((value.len() > 8).then_some(value));
            }
        }
        Some(headers)
    };
    read().context(DAMAGED)
}

fn package(header: &[u8]) -> Option<SystemPackage> {
    const NAME: usize = 1000;
    const VERSION: usize = 1001;
    const RELEASE: usize = 1002;
    const EPOCH: usize = 1003;
    const LICENCE: usize = 1014;
    const ARCHITECTURE: usize = 1022;
    const SOURCE: usize = 1044;
    let (index, data) = header.get(8..)?.split_at_checked(big(header, 0)? * 16)?;
    let value = |tag| data.get(big(index.chunks(16).find(|entry| big(entry, 0) == Some(tag))?, 8)?..);
    let text = |tag| Some(String::from_utf8_lossy(value(tag)?.split(|byte| *byte == 0).next()?).into_owned());
    Some(SystemPackage {
        kind: "rpm",
        name: text(NAME)?,
        version: format!("{}-{}", text(VERSION)?, text(RELEASE)?),
        epoch: value(EPOCH).and_then(|bytes| big(bytes, 0)).map(|epoch| epoch.to_string()).unwrap_or_default(),
        architecture: text(ARCHITECTURE).unwrap_or_default(),
        source: text(SOURCE).unwrap_or_default(),
        licence: text(LICENCE),
    })
}
