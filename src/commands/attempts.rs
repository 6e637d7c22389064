//! What was recorded for a lock that could not be written yet is used again on the next try.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use crate::frontend::resolve::Upgrade;
use crate::platform::store::{Digest, Store, key};

key! {
    /// A `PathBuf` that is not UTF-8 cannot be serialized.
    struct AttemptAt: "attempt" => Digest { lock: OsString, content: Option<Digest> }
}

fn key_of(lock: &Path) -> Result<AttemptAt> {
    Ok(AttemptAt { lock: std::path::absolute(lock)?.into(), content: Digest::of_file(lock).ok() })
}

/// The same until [`end`], but an upgrade always starts anew.
pub fn current(store: &Store, lock: &Path, upgrade: &Upgrade) -> Result<Digest> {
    let new = || Ok(Digest::of(getrandom::u64()?.to_le_bytes()));
    if upgrade.is_nothing() { store.memoize(&key_of(lock)?, |_| true, new) } else { new() }
}

/// Before the lock is written.
pub fn end(store: &Store, lock: &Path) -> Result<()> {
    store.forget(&key_of(lock)?)
}
