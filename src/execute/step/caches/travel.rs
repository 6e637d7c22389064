//! Takes a cache to other machines through the shared cache. It goes as a loose layer, so only new contents are sent.

use std::collections::BTreeMap;

use anyhow::Result;

use super::folder::{CacheFolder, Downloads};
use super::note::Note;
use super::sharers::Mounted;
use crate::execute::step::setting::Step;
use crate::machine::sandbox::{Holdings, Stock};
use crate::oci::layer::{Loose, Places};
use crate::platform::store::{Digest, key};

/// Beyond this, the contents of the smallest are packed again with the new ones.
const MOST_PACKS: usize = 24;

key! {
    struct LatestOf: "mount" => Note { cache: Digest }
}

fn travels(step: &Step) -> bool {
    step.assembly.machine.store.shares_results() && super::folder::lasts(step)
}

/// For a folder that has nothing yet, or lacks what an earlier step has put into it elsewhere.
pub fn fetch(step: &Step, mounted: &Mounted, folder: &mut CacheFolder) -> Result<()> {
    let machine = step.assembly.machine;
    let is_new = folder.note.runs.is_empty() && folder.note.shared.is_none();
    let lacks_files = |note: &Note| mounted.missing_from(note).next().is_some();
    if !travels(step) || !(is_new || lacks_files(&folder.note)) {
        return Ok(());
    }
    let theirs = machine.store.latest_shared(&LatestOf { cache: folder.name })?;
    let Some(note) = theirs.filter(|note| is_new || !lacks_files(note)) else { return Ok(()) };
    let Some(layer) = note.shared.filter(|layer| layer.is_loose() && layer.is_at_hand(machine.store)) else {
        return Ok(());
    };
    // A kill from here on leaves files that no note describes.
    folder.note = Note { is_in_use: true, ..Note::default() };
    folder.save()?;
    match machine.sandbox.restore(&layer, &folder.files) {
        Ok(()) => folder.note = note,
        Err(error) => {
            tracing::warn!("going on without the shared copy of the cache at {}: {error:#}", mounted.targets[0]);
        }
    }
    folder.save()
}

/// `holdings` are what the folder has now.
pub fn send(step: &Step, mounted: &Mounted, folder: &mut CacheFolder, holdings: Holdings) -> Result<()> {
    let machine = step.assembly.machine;
    let store = machine.store;
    if !travels(step) {
        return Ok(());
    }
    if folder.note.has_a_secret {
        tracing::warn!("the cache at {} holds a secret, so it stays on this machine", mounted.targets[0]);
        return Ok(());
    }
    let earlier = folder.note.shared.and_then(|layer| Loose::read(store, &layer).ok()).unwrap_or_default();
    let skip = if folder.downloads == Downloads::Needed { Vec::new() } else { holdings.downloads };
    let stock = Stock { places: worth_keeping(earlier.places), ..Stock::default() };
    folder.note.shared = Some(machine.sandbox.take_in(&folder.files, skip, Vec::new(), stock)?.0);
    store.share_as_latest(&LatestOf { cache: folder.name }, &folder.note)
}

/// Those in the largest of the packs that are still mostly in use, as an empty machine fetches each pack whole.
fn worth_keeping(mut places: Places) -> Places {
    let mut used = BTreeMap::new();
    for place in places.values() {
        *used.entry((place.holder.size, place.holder.digest)).or_insert(0) += place.length;
    }
    used.retain(|(size, _), used| *used * 2 >= *size);
    let kept = if used.len() > MOST_PACKS { MOST_PACKS / 2 } else { MOST_PACKS };
    let kept = Vec::from_iter(used.into_keys().rev().take(kept).map(|(_, digest)| digest));
    places.retain(|_, place| kept.contains(&place.holder.digest));
    places
}
