//! What a bundle says of a build, and the way back from that to a build.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use oci_spec::distribution::Reference;
use serde::{Deserialize, Serialize};

use crate::commands::locked::{Locked, PinnedDockerfile, WholeLock};
use crate::documents::lockfile::dockerfile::DockerfileLock;
use crate::documents::lockfile::{AnyLock, Lock, Masks, Proven};
use crate::execute::keep_copied;
use crate::format::Format;
use crate::frontend::dockerfile::{Asking, Dockerfile, Flags, Pinner};
use crate::machine::Machine;
use crate::packages::source::Files;
use crate::platform::store::{Blob, Digest, Store};
use crate::report::Problem;

pub const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Table {
    pub(super) version: u32,
    /// With no path of the machine that it was made on.
    pub(super) lock: String,
    pub(super) sources: Vec<Files>,
    /// Of local files, each with the name of a single file.
    pub(super) copies: Vec<(Files, String)>,
    pub blobs: Vec<Blob>,
    /// The layers of models' shards, by their keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) shards: BTreeMap<Digest, Blob>,
    /// Those that are left to their registries.
    #[serde(skip)]
    pub images_elsewhere: Vec<Reference>,
    /// If the lock is a Dockerfile's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) dockerfile: Option<BundledDockerfile>,
}

#[derive(Serialize, Deserialize)]
pub struct BundledDockerfile {
    pub(super) name: PathBuf,
    pub(super) text: String,
    pub(super) flags: Flags,
    /// The hashes of what it takes from its context, in order.
    pub(super) packs: Vec<Digest>,
    /// Whether the build has no lock, so that the table's has only images and sources.
    #[serde(default, skip_serializing_if = "crate::text::is_default")]
    pub(super) is_unlocked: bool,
    /// By their names beside the lock.
    pub(super) proofs: BTreeMap<String, Proven>,
}

/// What a bundle says to build.
pub enum Bundled {
    Whole(Box<Lock>),
    Dockerfile(Box<(BundledDockerfile, DockerfileLock)>),
}

impl Table {
    /// Once the store has its blobs. `origin` is for messages.
    pub fn open(self, store: &Store, origin: &str) -> Result<Bundled> {
        self.sources.into_iter().try_for_each(|files| files.validated(store)?.keep(store).map(drop))?;
        self.copies.into_iter().try_for_each(|(files, name)| keep_copied(store, files.validated(store)?, &name))?;
        Ok(match AnyLock::parse(origin, &self.lock)? {
            AnyLock::Whole(lock) => Bundled::Whole(lock),
            AnyLock::Pins(lock) => {
                Bundled::Dockerfile((self.dockerfile.context("it lacks its Dockerfile")?, *lock).into())
            }
        })
    }
}

impl Bundled {
    /// `given` are the flags of the command, which cannot change what a bundle builds.
    pub fn into_locked(self, machine: &Machine, given: &Flags) -> Result<Locked> {
        if *given != (Flags { secrets: given.secrets.clone(), ..Flags::default() }) {
            bail!(
                Problem::usage("a bundle has the flags that it was made with")
                    .hint("name its Dockerfile too, or leave those out")
            );
        }
        let folder = PathBuf::from(".");
        let (BundledDockerfile { name, text, flags, packs, is_unlocked, proofs }, mut lock) = match self {
            Self::Whole(lock) => {
                return Ok(WholeLock { lock: *lock, folder, secret_variables: Default::default() }.into());
            }
            Self::Dockerfile(both) => *both,
        };
        lock.beside.proofs = proofs;
        let dockerfile = Dockerfile { path: name, text, ignore: None };
        let known = lock.pins_for(&flags.as_build(&dockerfile.text, &folder, &lock.salt)?);
        let known = Masks::new(&flags.arguments, Some(&lock.salt)).reveal(known)?;
        let pinner = Pinner {
            machine,
            dockerfile: &dockerfile,
            folder: &folder,
            known: &known,
            asking: Asking::Never,
            format: Format::NEWEST,
        };
        let mut evaluated = pinner.pin(&flags)?.evaluated;
        let mut packs = packs.into_iter();
        for (_, transfer) in evaluated.local_transfers() {
            // With no path, it can read no file of this machine.
            *transfer = transfer.without_local_paths();
            transfer.pack = Some(packs.next().context("the bundle lacks files of the context")?);
        }
        Ok(PinnedDockerfile {
            dockerfile,
            flags,
            evaluated,
            folder,
            lock: (!is_unlocked).then_some(lock),
            steps: known.steps,
        }
        .into())
    }
}
