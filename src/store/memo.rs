//! Remembered results. A memo is a line of JSON and then that line's SHA-256, by which damage shows.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Digest, Store};

/// The first release wrote no hash. Of its memos, these cannot give wrong bytes: they are checked by
/// whoever reads them, or only name a blob.
const USABLE_WITHOUT_HASH: [&str; 7] = ["name", "last", "seen", "report", "image", "files", "copied"];

pub enum Memo {
    Whole(Vec<u8>),
    WithoutHash(Vec<u8>),
    Damaged,
}

impl Memo {
    pub fn read(path: &Path) -> Option<Self> {
        let mut bytes = std::fs::read(path).ok()?;
        let hash = bytes.iter().rposition(|byte| *byte == b'\n').map(|end| bytes.split_off(end));
        Some(match hash {
            Some(hash) if hash[1..] == *Digest::of(&bytes).hex().as_bytes() => Self::Whole(bytes),
            None if serde_json::from_slice::<serde::de::IgnoredAny>(&bytes).is_ok() => Self::WithoutHash(bytes),
            _ => Self::Damaged,
        })
    }

    fn value<T: DeserializeOwned>(self, kind: &str) -> Option<T> {
        match self {
            Self::Whole(json) => serde_json::from_slice(&json).ok(),
            Self::WithoutHash(json) if USABLE_WITHOUT_HASH.contains(&kind) => serde_json::from_slice(&json).ok(),
            _ => None,
        }
    }
}

impl Store {
    fn memo_path(&self, kind: &str, key: &impl Serialize) -> Result<PathBuf> {
        Ok(self.entry("memo", &format!("{kind}-{}", Digest::of_value(key)?.hex())))
    }

    /// What was remembered under `key`. Anything damaged counts as forgotten.
    pub fn recall<T: DeserializeOwned>(&self, kind: &str, key: &impl Serialize) -> Option<T> {
        Memo::read(&self.memo_path(kind, key).ok()?)?.value(kind)
    }

    /// The values remembered under every key of this kind.
    pub fn recall_all<T: DeserializeOwned>(&self, kind: &str) -> Vec<T> {
        self.memos_of(kind).filter_map(|path| Memo::read(&path)?.value(kind)).collect()
    }

    pub fn remember(&self, kind: &str, key: &impl Serialize, value: &impl Serialize) -> Result<()> {
        let (mut file, json) = (self.temporary_file()?, serde_json::to_vec(value)?);
        file.write_all(&json)?;
        write!(file, "\n{}", Digest::of(&json).hex())?;
        file.persist(self.memo_path(kind, key)?)?;
        Ok(())
    }

    /// The same, so that it outlasts a power cut.
    pub fn remember_durably(&self, kind: &str, key: &impl Serialize, value: &impl Serialize) -> Result<()> {
        self.remember(kind, key, value)?;
        fs_err::File::open(self.memo_path(kind, key)?)?.sync_all()?;
        Ok(fs_err::File::open(self.folder("memo"))?.sync_all()?)
    }

    pub fn forget_all(&self, kind: &str) -> Result<()> {
        Ok(self.memos_of(kind).try_for_each(fs_err::remove_file)?)
    }

    fn memos_of(&self, kind: &str) -> impl Iterator<Item = PathBuf> {
        self.own("memo").into_iter().filter(move |(name, _)| name.split('-').next() == Some(kind)).map(|(_, path)| path)
    }

    /// The remembered or shared value, if `is_usable` takes it.
    pub fn look_up<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        key: &impl Serialize,
        is_usable: impl Fn(&T) -> bool,
    ) -> Result<Option<T>> {
        if let Some(value) = self.recall(kind, key).filter(&is_usable) {
            return self.offer(kind, key, &value).map(|()| Some(value));
        }
        let Some(results) = self.remote.results.get() else { return Ok(None) };
        let theirs =
            results.recall(self, kind, &Digest::of_value(key)?).and_then(|json| serde_json::from_slice(&json).ok());
        theirs.filter(is_usable).map(|value| self.remember(kind, key, &value).map(|()| value)).transpose()
    }

    /// Remembers and shares a new value.
    pub fn keep<T: Serialize>(&self, kind: &str, key: &impl Serialize, value: T) -> Result<T> {
        self.remember(kind, key, &value)?;
        self.offer(kind, key, &value).map(|()| value)
    }

    fn offer(&self, kind: &str, key: &impl Serialize, value: &impl Serialize) -> Result<()> {
        if let Some(results) = self.remote.results.get() {
            results.offer(self, kind, &Digest::of_value(key)?, &|| Ok(serde_json::to_value(value)?));
        }
        Ok(())
    }

    /// What `look_up` finds, else a new value from `make`.
    pub fn memoize<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        key: &impl Serialize,
        is_usable: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.look_up(kind, key, is_usable)?.map_or_else(|| self.keep(kind, key, make()?), Ok)
    }
}
