//! Turns what a job did into tar entries.

use std::collections::HashMap;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Result, bail};

use super::bytecode::Dates;
use super::even_out::even_out;
use super::root::MERGED;
use super::{Capture, changes};
use crate::layer::{Kind, padding};
use crate::util::{Problem, text};

/// The files that `write` leaves in its folder: a tar without an end, and lines for the user.
pub const ENTRIES: &str = "entries";
pub const NOTES: &str = "notes";

pub fn write(layer_count: usize, capture: &Capture, folder: &Path) -> Result<()> {
    let (changes, dropped) = changes::find(layer_count, capture)?;
    let times: HashMap<_, _> =
        changes.iter().map(|change| (Path::new(MERGED).join(&change.entry.path), change.entry.mtime)).collect();
    let time_of = |path: &Path| times.get(path).copied();
    let dates = capture.time.map(|step| Dates { step, of: &time_of, replaces_hashes: capture.dates_bytecode });
    let mut output = BufWriter::with_capacity(1 << 18, fs_err::File::create(folder.join(ENTRIES))?);
    let mut first_names = HashMap::new();
    for changes::Change { mut entry, inode } in changes {
        if let Some(inode) = inode {
            let first = first_names.entry(inode).or_insert_with(|| entry.path.clone());
            if *first != entry.path {
                entry.kind = Kind::HardLink(first.clone());
            }
        }
        if entry.size() == 0 {
            output.write_all(&entry.header())?;
            continue;
        }
        let real = Path::new(MERGED).join(&entry.path);
        refuse_forbidden(capture, &entry.path)?;
        let evened = if capture.evens_out { even_out(&real, dates.as_ref())? } else { None };
        if let Some(bytes) = evened {
            entry.kind = Kind::File { size: bytes.len() as u64 };
            output.write_all(&entry.header())?;
            output.write_all(&bytes)?;
        } else {
            output.write_all(&entry.header())?;
            io::copy(&mut fs_err::File::open(real)?, &mut output)?;
        }
        output.write_all(padding(entry.size()))?;
    }
    let places = text::join(dropped.iter().map(|pattern| format!("/{}", pattern.trim_end_matches("/*"))), ", ");
    let note = format!("Left out of the layer: logs, a package manager's cache or a machine's own files in {places}");
    fs_err::write(folder.join(NOTES), if dropped.is_empty() { "" } else { &note })?;
    Ok(output.flush()?)
}

fn refuse_forbidden(capture: &Capture, path: &Path) -> Result<()> {
    // A clone keeps the address that it came from, where a stand-in does no harm.
    let longest = capture.forbidden.iter().map(|(text, _)| text.len()).max();
    let Some(longest) = longest.filter(|_| !path.iter().any(|part| part == ".git")) else { return Ok(()) };
    let (mut file, mut window) = (fs_err::File::open(Path::new(MERGED).join(path))?, Vec::new());
    while (&mut file).take(1 << 18).read_to_end(&mut window)? > 0 {
        let is_held = |(text, _): &&(String, String)| memchr::memmem::find(&window, text.as_bytes()).is_some();
        if let Some((_, what)) = capture.forbidden.iter().find(is_held) {
            let problem = Problem::failed(format!("/{} holds {what}, which no image may", path.display()));
            bail!(problem.hint("remove that file in the same step"));
        }
        window.drain(..window.len().saturating_sub(longest));
    }
    Ok(())
}
