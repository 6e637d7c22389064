//! Turns what a job did into tar entries, or into a folder.

use std::collections::HashMap;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Result, bail};

use super::bytecode::Dates;
use super::even_out::even_out;
use super::forbidden::Forbidden;
use super::lay_out::Layout;
use super::root::MERGED;
use super::take_in::is_searched_at_intake;
use super::trust::{Certificate, LARGEST_BUNDLE};
use super::{Capture, changes};
use crate::oci::layer::{Entry, Kind, padding};
use crate::text;

/// The files that `write` leaves in its folder: a tar without an end, and lines for the user.
pub const ENTRIES: &str = "entries";
pub const NOTES: &str = "notes";

const MACHINE_IDS: [&str; 2] = ["etc/machine-id", "var/lib/dbus/machine-id"];
const PACKAGE_DATABASES: [&str; 2] = ["var/lib/dpkg/status", "rpmdb.sqlite"];

pub fn write(layer_count: usize, capture: &Capture, folder: &Path) -> Result<()> {
    let (changes, dropped) = changes::find(layer_count, capture)?;
    let times: HashMap<_, _> =
        changes.iter().map(|change| (Path::new(MERGED).join(&change.entry.path), change.entry.mtime)).collect();
    let time_of = |path: &Path| times.get(path).copied();
    let dates = capture.time.map(|step| Dates { step, of: &time_of, replaces_hashes: capture.dates_bytecode });
    let mut output = BufWriter::with_capacity(1 << 18, fs_err::File::create(folder.join(ENTRIES))?);
    let mut layout = capture.folder.as_deref().map(Layout::new).transpose()?;
    let mut first_names = HashMap::new();
    let has_installed =
        changes.iter().any(|it| PACKAGE_DATABASES.iter().any(|database| it.entry.path.ends_with(database)));
    let machine_id = capture.machine_id.as_ref().filter(|_| has_installed).map(|id| format!("{id}\n"));
    for changes::Change { mut entry, inode } in changes {
        let real = Path::new(MERGED).join(&entry.path);
        let first_name = inode.and_then(|inode| first_names.get(&inode).cloned());
        entry.kind = first_name.map_or(entry.kind, Kind::HardLink);
        let checked = match check(capture, &entry, &real)? {
            Content::Absent => continue,
            Content::Replaced(bytes) => Some(bytes),
            Content::AsItIs
                if let Some(id) = machine_id.as_ref().filter(|id| entry.size() == id.len() as u64)
                    && MACHINE_IDS.iter().any(|path| entry.path == Path::new(path)) =>
            {
                Some(id.clone().into())
            }
            Content::AsItIs if capture.evens_out && entry.size() > 0 => even_out(&real, dates.as_ref())?,
            Content::AsItIs => None,
        };
        if let Some(inode) = inode {
            first_names.entry(inode).or_insert_with(|| entry.path.clone());
        }
        if let Some(bytes) = &checked {
            entry.kind = Kind::File { size: bytes.len() as u64 };
        }
        if let Some(layout) = &mut layout {
            layout.add(entry, checked)?;
            continue;
        }
        output.write_all(&entry.header())?;
        match checked {
            Some(bytes) => output.write_all(&bytes)?,
            None if entry.size() > 0 => drop(io::copy(&mut fs_err::File::open(real)?, &mut output)?),
            None => {}
        }
        output.write_all(padding(entry.size()))?;
    }
    layout.map(Layout::finish).transpose()?;
    let places = text::join(dropped.iter().map(|pattern| format!("/{}", pattern.trim_end_matches("/*"))), ", ");
    let note = format!("Left out of the layer: logs, a package manager's cache or a machine's own files in {places}");
    fs_err::write(folder.join(NOTES), if dropped.is_empty() { "" } else { &note })?;
    Ok(output.flush()?)
}

enum Content {
    AsItIs,
    Replaced(Vec<u8>),
    /// The file is a copy of one that mlimg put there.
    Absent,
}

/// Fails if the entry holds what no image may.
fn check(capture: &Capture, entry: &Entry, real: &Path) -> Result<Content> {
    let is_in_clone = entry.path.iter().any(|part| part == ".git");
    // In format 2 a step has only stand-ins, which do no harm in the address that a clone came from.
    if capture.forbidden.is_empty() || (is_in_clone && !capture.format.records_unnoticed) {
        return Ok(Content::AsItIs);
    }
    let refuse_any_in = |content: &mut dyn Read| match Forbidden::first_in(&capture.forbidden, content)? {
        Some(found) => bail!(found.refusal(&format!("/{}", entry.path.display()))),
        None => Ok(()),
    };
    // It has the name, a link's target and the attributes.
    refuse_any_in(&mut entry.header().as_slice())?;
    if entry.size() == 0 || (capture.folder.is_some() && is_searched_at_intake(entry.size())) {
        return Ok(Content::AsItIs);
    }
    let verdict = refuse_any_in(&mut fs_err::File::open(real)?);
    let is_suspect = |authority: &&Certificate| {
        entry.size() <= LARGEST_BUNDLE && (verdict.is_err() || entry.size() == authority.keystore.len() as u64)
    };
    let Some(authority) = capture.authority.as_ref().filter(is_suspect) else {
        return verdict.map(|()| Content::AsItIs);
    };
    let bytes = fs_err::read(real)?;
    if authority.is_own_file(&bytes) {
        return Ok(Content::Absent);
    }
    // An archive or a program states where its parts are, so nothing can be cut out of one.
    if verdict.is_ok() || bytes.contains(&0) {
        return verdict.map(|()| Content::AsItIs);
    }
    let plain = authority.taken_out_of(bytes);
    refuse_any_in(&mut plain.as_slice())?;
    Ok(Content::Replaced(plain))
}
