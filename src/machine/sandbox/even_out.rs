//! Takes out of a few kinds of file the times and inode numbers by which two runs of a step would differ.

use std::io;
use std::path::Path;

use sha1::{Digest, Sha1};

use super::bytecode::{self, Dates};
use super::sqlite;
use crate::format::EPOCH;

type Change<'a> = &'a dyn Fn(&mut Vec<u8>) -> Option<()>;

/// The new content of the file at `path`, if it is of such a kind. Format 2 has no `dates`.
pub fn even_out(path: &Path, dates: Option<&Dates>) -> io::Result<Option<Vec<u8>>> {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let change: Change = match (name, dates) {
        (_, Some(dates)) if name.ends_with(".pyc") => &|bytes| bytecode::date(path, bytes, dates),
        (_, None) if name.ends_with(".pyc") => &|bytes| bytecode::date_at_epoch(path, bytes),
        ("index", _) if path.iter().any(|part| part == ".git") => &|bytes| git_index(bytes),
        ("history", None) if path.ends_with("conda-meta/history") => &|bytes| conda_history(bytes),
        ("history", Some(_)) if path.ends_with("conda-meta/history") => {
            &|bytes| conda_history(bytes).map(|()| sort_linked_packages(bytes))
        }
        (_, Some(_)) if name.ends_with(".json") && path.with_file_name("").ends_with("conda-meta") => &sort_needs,
        ("RECORD", _) => &without_uv_cache,
        ("urls.txt", Some(_)) if path.iter().any(|part| part == "pkgs") => &|bytes| sorted_lines(bytes),
        (_, Some(_)) if sqlite::is_of_rpm(name, "-wal") => &|bytes| sqlite::empty_if_spent(path, bytes),
        // SQLite makes this index of the log again.
        (_, Some(_)) if sqlite::is_of_rpm(name, "-shm") => &|bytes| {
            bytes.fill(0);
            Some(())
        },
        ("created_at", Some(_)) if path.ends_with("conda-meta/created_at") => &|bytes| {
            *bytes = b"2000-01-01T00:00:00+00:00".into();
            Some(())
        },
        ("cacerts", Some(_)) => &|bytes| java_trust_store(bytes),
        (_, Some(dates)) if is_note_of_a_download(path) => &|bytes| note_of_a_download(bytes, dates.step),
        _ => return Ok(None),
    };
    let bytes = (path.metadata()?.len() < 1 << 28).then(|| std::fs::read(path)).transpose()?;
    Ok(bytes.and_then(|mut bytes| change(&mut bytes).map(|()| bytes)))
}

fn conda_history(bytes: &mut [u8]) -> Option<()> {
    for line in bytes.split_mut(|byte| *byte == b'\n').filter(|line| line.starts_with(b"==> ") && line.len() == 27) {
        line[4..23].copy_from_slice(b"2000-01-01 00:00:00");
    }
    Some(())
}

/// micromamba lists a transaction's packages in an order that follows from the rest of their channel.
fn sort_linked_packages(history: &mut Vec<u8>) {
    let mut lines: Vec<_> = history.split_inclusive(|byte| *byte == b'\n').collect();
    for run in lines.chunk_by_mut(|one, next| one[0] == next[0] && b"+-".contains(&one[0])) {
        run.sort();
    }
    *history = lines.concat();
}

/// conda's solver lists what a package needs in an order that follows from the rest of its channel.
fn sort_needs(record: &mut Vec<u8>) -> Option<()> {
    let mut text = String::from_utf8(record.clone()).ok()?;
    for key in ["depends", "constrains"] {
        let opening = format!("\n  \"{key}\": [\n");
        let Some(start) = text.find(&opening).map(|position| position + opening.len()) else { continue };
        let end = start + text[start..].find("\n  ]")?;
        let mut lines = Vec::from_iter(text[start..end].split(",\n"));
        if lines.iter().all(|line| serde_json::from_str::<String>(line).is_ok()) {
            lines.sort_unstable();
            text.replace_range(start..end, &lines.join(",\n"));
        }
    }
    *record = text.into();
    Some(())
}

/// micromamba adds each package as its download ends.
fn sorted_lines(bytes: &mut Vec<u8>) -> Option<()> {
    let mut lines: Vec<_> = str::from_utf8(bytes).ok()?.lines().map(|line| format!("{line}\n")).collect();
    lines.sort();
    *bytes = lines.concat().into();
    Some(())
}

/// It has the time at which each certificate was added. One with a key, or with another password, stays as it is.
fn java_trust_store(bytes: &mut Vec<u8>) -> Option<()> {
    const START: [u8; 8] = [0xFE, 0xED, 0xFE, 0xED, 0, 0, 0, 2];
    const TRUSTED_ENTRY: [u8; 4] = [0, 0, 0, 2];
    fn sized<const N: usize>(rest: &mut &[u8]) -> Option<Vec<u8>> {
        let length = rest.first_chunk::<N>()?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        rest.split_off(..N + length).map(<[u8]>::to_vec)
    }
    let (content, sum) = bytes.split_last_chunk::<20>()?;
    let (count, mut rest) = content.strip_prefix(&START)?.split_first_chunk::<4>()?;
    if *sum != checksum_of_keystore(content) {
        return None;
    }
    let mut entries = Vec::new();
    while !rest.is_empty() {
        rest = rest.strip_prefix(&TRUSTED_ENTRY)?;
        let alias = sized::<2>(&mut rest)?;
        rest.split_off(..size_of::<u64>())?;
        let kind = sized::<2>(&mut rest)?;
        let certificate = sized::<4>(&mut rest)?;
        entries.push([&TRUSTED_ENTRY[..], &alias, &(EPOCH * 1000).to_be_bytes(), &kind, &certificate].concat());
    }
    entries.sort();
    let content = [&START[..], count, &entries.concat()].concat();
    *bytes = [&content[..], &checksum_of_keystore(&content)].concat();
    Some(())
}

/// What a JKS file with Java's usual password ends in.
pub fn checksum_of_keystore(content: &[u8]) -> [u8; 20] {
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    Sha1::digest([&password, &b"Mighty Aphrodite"[..], content].concat()).into()
}

/// That file has the time at which a local project last changed, and is left out with the caches.
fn without_uv_cache(bytes: &mut Vec<u8>) -> Option<()> {
    let lines = str::from_utf8(bytes).ok()?.split_inclusive('\n');
    *bytes = lines.filter(|line| !line.contains(".dist-info/uv_cache.json,")).collect::<String>().into();
    Some(())
}

/// The Hub's client writes one for each file of a `local_dir`.
fn is_note_of_a_download(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "metadata")
        && path.ancestors().any(|folder| folder.ends_with(".cache/huggingface/download"))
}

/// It has a commit, a tag and a time, and counts for as long as its file is no newer than that.
fn note_of_a_download(bytes: &mut Vec<u8>, time: u64) -> Option<()> {
    let (commit_and_tag, written) = str::from_utf8(bytes).ok()?.trim_end().rsplit_once('\n')?;
    written.parse::<f64>().ok()?;
    *bytes = format!("{commit_and_tag}\n{time}.0\n").into();
    Some(())
}

/// git looks at a file again if its entry's times and inode do not match.
fn git_index(bytes: &mut [u8]) -> Option<()> {
    let (content, hash) = bytes.split_at_mut_checked(bytes.len().checked_sub(20)?)?;
    let [b'D', b'I', b'R', b'C', 0, 0, 0, 2 | 3, a, b, c, d, ..] = *content else { return None };
    if *hash != *Sha1::digest(&*content) {
        return None;
    }
    let (mut starts, mut at) = (Vec::new(), 12);
    for _ in 0..u32::from_be_bytes([a, b, c, d]) {
        let name = if content.get(at + 60)? & 0x40 == 0 { 62 } else { 64 };
        starts.push(at);
        at += (name + memchr::memchr(0, content.get(at + name..)?)? + 8) & !7;
    }
    for start in starts {
        content[start..start + 24].fill(0);
        // git zeroes the size of a file that is as new as the index, which is a matter of chance.
        content[start + 36..start + 40].fill(0);
    }
    hash.copy_from_slice(&Sha1::digest(content));
    Some(())
}

#[test]
fn the_needs_in_a_conda_record_are_sorted_and_nothing_else_is() {
    let record = |needs: [&str; 2]| {
        let record = serde_json::json!({"constrains": [], "depends": needs, "files": ["z", "a"]});
        serde_json::to_vec_pretty(&record).unwrap()
    };
    let mut unsorted = record(["python >=3.11,<3.12", "archspec"]);
    sort_needs(&mut unsorted).unwrap();
    assert_eq!(unsorted, record(["archspec", "python >=3.11,<3.12"]));
}
