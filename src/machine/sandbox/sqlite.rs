//! The files that SQLite leaves beside the databases of rpm and dnf. Both have random numbers.

use std::collections::BTreeMap;
use std::path::Path;

const LOG_HEADER: usize = 32;
const FRAME_HEADER: usize = 24;

pub fn is_of_rpm(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|database| ["rpmdb.sqlite", "history.sqlite"].contains(&database))
}

/// Empties the log at `path` if its database has all of it already, as after a clean close.
pub fn empty_if_spent(path: &Path, log: &mut Vec<u8>) -> Option<()> {
    let database = std::fs::read(path.with_extension("sqlite")).ok()?;
    let number = |bytes: &[u8]| Some(u32::from_be_bytes(*bytes.first_chunk()?) as usize);
    let (header, frames) = log.split_at_checked(LOG_HEADER)?;
    let size = number(&header[8..])?;
    // A frame with other salts than the header's is left over from before the log last started again.
    let frames = frames.chunks_exact(FRAME_HEADER + size).take_while(|frame| frame[8..16] == header[16..24]);
    let pages: BTreeMap<_, _> =
        frames.map(|frame| Some((number(frame)?, &frame[FRAME_HEADER..]))).collect::<Option<_>>()?;
    let has = |(number, page): (&usize, &&[u8])| {
        number.checked_sub(1).and_then(|before| database.get(before * size..number * size)) == Some(page)
    };
    pages.iter().all(has).then(|| log.clear())
}

#[test]
fn a_log_stays_until_its_database_has_it() {
    let folder = tempfile::tempdir().unwrap();
    let database = rusqlite::Connection::open(folder.path().join("history.sqlite")).unwrap();
    database.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE a (b); INSERT INTO a VALUES (1)").unwrap();
    let path = folder.path().join("history.sqlite-wal");
    let mut log = std::fs::read(&path).unwrap();
    assert!(empty_if_spent(&path, &mut log).is_none());
    database.execute_batch("PRAGMA wal_checkpoint").unwrap();
    assert!(empty_if_spent(&path, &mut log).is_some() && log.is_empty());
}
