//! Remembered results. A memo is a line of JSON and then that line's SHA-256, by which damage shows.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use serde::de::DeserializeOwned;

use super::{Digest, Key, Store};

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
    fn memo_path<K: Key>(&self, key: &K) -> Result<PathBuf> {
        Ok(self.entry("memo", &format!("{}-{}", K::KIND, Digest::of_value(key)?.hex())))
    }

    /// What was remembered under `key`. Anything damaged counts as forgotten.
    pub fn recall<K: Key>(&self, key: &K) -> Option<K::Value> {
        Memo::read(&self.memo_path(key).ok()?)?.value(K::KIND)
    }

    /// The values remembered under every key of this type.
    pub fn recall_all<K: Key>(&self) -> Vec<K::Value> {
        self.values_of(K::KIND)
    }

    /// For looking after the store, which needs only the blobs that they name.
    pub fn untyped_values(&self, kind: &str) -> Vec<serde_json::Value> {
        self.values_of(kind)
    }

    fn values_of<T: DeserializeOwned>(&self, kind: &str) -> Vec<T> {
        self.memos_of(kind).filter_map(|path| Memo::read(&path)?.value(kind)).collect()
    }

    pub fn remember<K: Key>(&self, key: &K, value: &K::Value) -> Result<()> {
        let json = serde_json::to_vec(value)?;
        let mut file = self.temporary_file()?;
        file.write_all(&json)?;
        write!(file, "\n{}", Digest::of(&json).hex())?;
        file.persist(self.memo_path(key)?)?;
        Ok(())
    }

    /// The same, so that it outlasts a power cut.
    pub fn remember_durably<K: Key>(&self, key: &K, value: &K::Value) -> Result<()> {
        self.remember(key, value)?;
        fs_err::File::open(self.memo_path(key)?)?.sync_all()?;
        Ok(fs_err::File::open(self.folder("memo"))?.sync_all()?)
    }

    pub fn forget(&self, key: &impl Key) -> Result<()> {
        // Another process may have removed it.
        std::fs::remove_file(self.memo_path(key)?).ok();
        Ok(())
    }

    pub fn forget_all<K: Key>(&self) -> Result<()> {
        Ok(self.memos_of(K::KIND).try_for_each(fs_err::remove_file)?)
    }

    fn memos_of(&self, kind: &str) -> impl Iterator<Item = PathBuf> {
        self.own("memo").into_iter().filter(move |(name, _)| name.split('-').next() == Some(kind)).map(|(_, path)| path)
    }

    /// The remembered or shared value, if `is_usable` takes it.
    pub fn look_up<K: Key>(&self, key: &K, is_usable: impl Fn(&K::Value) -> bool) -> Result<Option<K::Value>> {
        if let Some(value) = self.recall(key).filter(&is_usable) {
            return self.offer(key, &value).map(|()| Some(value));
        }
        let theirs = self.latest_shared(key)?.filter(is_usable);
        theirs.map(|value| self.remember(key, &value).map(|()| value)).transpose()
    }

    /// What the shared cache has now, whatever is remembered here.
    pub fn latest_shared<K: Key>(&self, key: &K) -> Result<Option<K::Value>> {
        let Some(results) = self.shared_results() else { return Ok(None) };
        Ok(results.recall(self, K::KIND, &Digest::of_value(key)?).and_then(|json| serde_json::from_slice(&json).ok()))
    }

    /// For a value that changes under its key.
    pub fn share_as_latest<K: Key>(&self, key: &K, value: &K::Value) -> Result<()> {
        if let Some(results) = self.shared_results() {
            results.replace(self, K::KIND, &Digest::of_value(key)?, &|| Ok(serde_json::to_value(value)?));
        }
        Ok(())
    }

    /// Remembers and shares a new value.
    pub fn keep<K: Key>(&self, key: &K, value: K::Value) -> Result<K::Value> {
        self.remember(key, &value)?;
        self.offer(key, &value).map(|()| value)
    }

    fn offer<K: Key>(&self, key: &K, value: &K::Value) -> Result<()> {
        if let Some(results) = self.shared_results() {
            results.offer(self, K::KIND, &Digest::of_value(key)?, &|| Ok(serde_json::to_value(value)?));
        }
        Ok(())
    }

    /// What `look_up` finds, else a new value from `make`.
    pub fn memoize<K: Key>(
        &self,
        key: &K,
        is_usable: impl Fn(&K::Value) -> bool,
        make: impl FnOnce() -> Result<K::Value>,
    ) -> Result<K::Value> {
        self.look_up(key, is_usable)?.map_or_else(|| self.keep(key, make()?), Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::store::key;

    key! {
        struct Sum<'a>: "sum" => u32 { name: &'a str, numbers: &'a [u32] }
    }

    const KEY: Sum = Sum { name: "a", numbers: &[1, 2] };

    #[test]
    fn a_result_is_made_again_only_if_it_is_damaged_or_unusable() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let memoize = |key: &Sum, new| store.memoize(key, |value| *value != 3, || Ok(new)).unwrap();
        assert_eq!([memoize(&KEY, 1), memoize(&KEY, 2), memoize(&Sum { name: "b", ..KEY }, 2)], [1, 1, 2]);

        let path = store.memo_path(&KEY).unwrap();
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replacen('1', "7", 1)).unwrap();
        assert_eq!([memoize(&KEY, 3), memoize(&KEY, 4)], [3, 4]);
    }

    /// Released stores have their results under such hashes.
    #[test]
    fn a_key_is_hashed_as_the_list_of_its_fields() {
        assert_eq!(Digest::of_value(&KEY).unwrap(), Digest::of(r#"["a",[1,2]]"#));
    }
}
