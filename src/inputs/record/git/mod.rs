//! git's exchanges. A server packs the same objects otherwise each time, so a pack is pinned in a form of mlimg's own.

mod delta;
mod pack;
pub mod protocol;

use std::collections::BTreeSet;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

use anyhow::{Result, bail};

use crate::platform::store::{Blob, Store};
use crate::text;
use protocol::{Band, LONGEST_PIECE};

/// The header of a response that lists the tags which its server added to the pack unasked.
pub const ADDED_TAGS: &str = "x-mlimg-tags";

/// Which of the tags that were not asked for stay in a pack.
#[derive(Clone, Copy)]
pub enum Tags<'a> {
    All,
    /// As [`ADDED_TAGS`] has them. Any other was made after the lock.
    Only(&'a str),
}

pub struct Rewritten {
    pub blob: Blob,
    /// For [`ADDED_TAGS`].
    pub tags: String,
}

/// Stores the `reply` to `request` so that its bytes depend only on the objects in it. `None` if it has no pack.
pub fn rewrite(store: &Store, request: &[u8], reply: impl Read, tags: Tags) -> Result<Option<Rewritten>> {
    let mut theirs = store.temporary_file()?.into_file();
    let Some(mut preamble) = split(BufReader::new(reply), BufWriter::new(&theirs))? else { return Ok(None) };
    theirs.rewind()?;
    for run in preamble.chunk_by_mut(|one, next| protocol::is_boundary(one) && protocol::is_boundary(next)) {
        run.sort();
    }

    let wanted: BTreeSet<_> = protocol::wants(request).collect();
    let mut pack = pack::Pack::index(store, theirs)?;
    if let Tags::Only(listed) = tags {
        pack.retain_tags(|id| wanted.contains(id) || listed.contains(id));
    }
    let tags = text::join(pack.tags().filter(|id| !wanted.contains(id)), " ");

    let mut output = store.writer()?;
    output.write_all(&preamble.concat())?;
    let mut ours = store.temporary_file()?.into_file();
    pack.write(BufWriter::new(&ours))?;
    ours.rewind()?;
    let mut piece = Vec::new();
    while (&ours).take(LONGEST_PIECE).read_to_end(&mut piece)? > 0 {
        output.write_all(&protocol::data_line(&piece))?;
        piece.clear();
    }
    output.write_all(protocol::FLUSH)?;
    Ok(Some(Rewritten { blob: output.commit()?, tags }))
}

/// Writes the reply's pack to `pack`, and returns the lines before that.
fn split(mut reply: impl Read, mut pack: impl Write) -> Result<Option<Vec<Vec<u8>>>> {
    let mut preamble = Vec::new();
    let mut has_pack = false;
    while let Some(line) = protocol::read_line(&mut reply) {
        match Band::of(&line) {
            Band::Data(bytes) => {
                has_pack = true;
                pack.write_all(bytes)?;
            }
            Band::Failure(message) => bail!("its server says: {}", String::from_utf8_lossy(message).trim()),
            Band::Other if !has_pack => preamble.push(line),
            Band::Other | Band::Progress => {}
        }
    }
    pack.flush()?;
    Ok(has_pack.then_some(preamble))
}
