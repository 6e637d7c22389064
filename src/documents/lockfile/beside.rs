//! The folder beside a Dockerfile's lock. It has the proofs, and the small files that the lock carries.
//!
//! A file's name follows from its content, so two branches never change the same one.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::file::damaged;
use crate::documents::manifest::Proof;
use crate::oci::layer::Layer;
use crate::platform::files;
use crate::platform::store::{Digest, Store};
use crate::report::Problem;
use crate::text::{self, is_default};

const PROOF_ENDING: &str = ".proof";
/// It also tells a `COPY` that the folder is mlimg's own.
const ATTRIBUTES: &str = "# Written by `mlimg lock`. Commit this folder with the lock.\n* -text linguist-generated\n";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Beside {
    /// By the build's ID, the step entry's, and the start of their inputs' hash, joined by dashes.
    pub proofs: BTreeMap<String, Proven>,
    pub carried: BTreeMap<Digest, Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Proven {
    inputs: Digest,
    files: Digest,
    #[serde(default, skip_serializing_if = "is_default")]
    needs_secrets: bool,
    pub kept: Option<Layer>,
    pub random: Option<Layer>,
}

impl Proven {
    pub fn new(Proof { inputs, files, needs_secrets }: Proof, kept: Option<Layer>, random: Option<Layer>) -> Self {
        Self { inputs, files, needs_secrets, kept, random }
    }

    pub fn proof(&self) -> Proof {
        Proof { inputs: self.inputs, files: self.files, needs_secrets: self.needs_secrets }
    }
}

pub fn folder_of(lock: &Path) -> PathBuf {
    lock.with_added_extension("files")
}

fn named_files(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> {
    files::list(folder).into_iter().filter_map(|path| Some((path.file_name()?.to_str()?.to_owned(), path)))
}

impl Beside {
    pub fn read(lock: &Path) -> Result<Self> {
        let mut all = Self::default();
        for (name, path) in named_files(&folder_of(lock)) {
            if let Some(stem) = name.strip_suffix(PROOF_ENDING) {
                let proven = text::parse_toml(&path.to_string_lossy(), &text::read(&path)?).map_err(damaged)?;
                all.proofs.insert(stem.to_owned(), proven);
            } else if let Ok(digest) = name.parse() {
                let content = fs_err::read(&path)?;
                if Digest::of(&content) != digest {
                    let problem = Problem::usage(format!("{} is not as mlimg wrote it", path.display()));
                    bail!(problem.hint("restore it from version control, and keep formatters out of its folder"));
                }
                all.carried.insert(digest, content);
            }
        }
        Ok(all)
    }

    pub fn put_into(&self, store: &Store) -> Result<()> {
        let mut missing = self.carried.iter().filter(|(digest, _)| store.find(digest).is_none());
        missing.try_for_each(|(_, content)| store.put(content.as_slice()).map(drop))
    }

    fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let mut all: BTreeMap<_, _> =
            self.carried.iter().map(|(digest, bytes)| (digest.hex(), bytes.clone())).collect();
        for (stem, proven) in &self.proofs {
            all.insert(format!("{stem}{PROOF_ENDING}"), toml::to_string(proven)?.into());
        }
        Ok(all)
    }

    /// Before the lock is written.
    pub fn add_files(&self, lock: &Path) -> Result<()> {
        let mut all = self.files()?;
        if !all.is_empty() {
            all.insert(".gitattributes".into(), ATTRIBUTES.into());
        }
        for (name, content) in all {
            let path = folder_of(lock).join(name);
            if std::fs::read(&path).ok().as_ref() != Some(&content) {
                files::write_atomically(&path, |file| Ok(file.write_all(&content).and_then(|()| file.sync_all())?))?;
            }
        }
        Ok(())
    }

    /// After it.
    pub fn remove_other_files(&self, lock: &Path) -> Result<()> {
        let all = self.files()?;
        for (name, path) in named_files(&folder_of(lock)) {
            if (name.ends_with(PROOF_ENDING) || name.parse::<Digest>().is_ok()) && !all.contains_key(&name) {
                fs_err::remove_file(path)?;
            }
        }
        Ok(())
    }
}
