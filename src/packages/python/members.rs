//! The files of a wheel by their contents, so that an installed file can be told for one of them.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::Wheel;
use crate::oci::layer::{Coding, Fingerprint, Place, Places};
use crate::platform::store::{Blob, Digest, Store, key};

key! {
    /// So that a build reads only the wheels whose layers it makes.
    struct MembersOf: "members" => Vec<Member> { wheel: Digest }
}

/// Its content, and the offset, length and coding of that in the wheel.
type Member = (Fingerprint, u64, u64, Coding);

/// Each row of a RECORD: a path, and its SHA-256 if that is stated.
pub fn rows_of_record(record: &[u8]) -> impl Iterator<Item = (String, Option<Digest>)> {
    let reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(record);
    reader.into_records().flatten().filter_map(|row| {
        let hash = row.get(1).and_then(|hash| BASE64_URL_SAFE_NO_PAD.decode(hash.strip_prefix("sha256=")?).ok());
        Some((row.get(0)?.to_owned(), hash.and_then(|hash| hash.try_into().ok()).map(Digest::from_bytes)))
    })
}

/// The hashes are those that its RECORD states, and the sizes and checksums are the zip's. A step may download
/// anything under a wheel's name, and that has no members.
pub fn members_of(store: &Store, holder: Blob) -> Result<Places> {
    let key = MembersOf { wheel: holder.digest };
    // `memoize` would send it to the shared cache, though a machine that needs it has the wheel to read it from.
    let members = match store.recall(&key) {
        Some(members) => members,
        None => {
            let members = read_checked(store, &holder.digest)?;
            store.remember(&key, &members)?;
            members
        }
    };
    let mut places = Places::new();
    for (content, offset, length, coding) in members {
        places.entry(content).or_insert(Place { holder, offset, length, coding });
    }
    Ok(places)
}

fn read_checked(store: &Store, wheel: &Digest) -> Result<Vec<Member>> {
    // A failure to read it must not pass for an answer, as a layer's bytes depend on this.
    store.checked_path(wheel)?;
    match read(store, wheel) {
        Err(error) if is_of_the_machine(&error) => Err(error),
        other => Ok(other.unwrap_or_default()),
    }
}

fn is_of_the_machine(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>()).any(|it| it.raw_os_error().is_some())
}

fn read(store: &Store, digest: &Digest) -> Result<Vec<Member>> {
    let wheel = Wheel::open(store, digest)?;
    let mut members = Vec::new();
    for (name, sha256) in rows_of_record(wheel.info("RECORD")?.as_bytes()) {
        let Some((member, sha256)) = wheel.members.get(&name).zip(sha256) else { continue };
        let range = wheel.range_of(member)?;
        let coding = if member.is_deflated { Coding::Deflate } else { Coding::Plain };
        let content = Fingerprint { sha256, size: member.size, crc: member.crc };
        members.push((content, range.start, range.end - range.start, coding));
    }
    Ok(members)
}
