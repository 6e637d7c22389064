//! A Dockerfile in the place of a manifest, with the flags of this command or of its lock.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::reach;
use crate::image::Platform;
use crate::import::dockerfile::{self, Manifests, looks_like_a_token};
use crate::lockfile::{Lock, ManifestStamp, Masks};
use crate::manifest::{DockerFlags, Manifest};
use crate::record::STAND_IN_START;
use crate::store::{Digest, Store};
use crate::util::{Problem, files, text};

/// What the command line says, as for `docker build`.
#[derive(Clone, Default, PartialEq)]
pub struct Given {
    pub context: Option<PathBuf>,
    pub target: Option<String>,
    pub base: Option<String>,
    pub arguments: BTreeMap<String, String>,
    pub images: BTreeMap<String, String>,
    pub folders: BTreeMap<String, PathBuf>,
    /// Their IDs.
    pub secrets: BTreeSet<String>,
}

#[derive(Clone, Copy)]
pub enum Flags<'a> {
    /// The lock gives only the default context, and the IDs of the secrets that a replay may do without.
    Given(&'a Given),
    /// Those that the lock was made with, and values for the build arguments that it names.
    Locked(&'a BTreeMap<String, String>),
}

static NO_VALUES: BTreeMap<String, String> = BTreeMap::new();

impl Flags<'_> {
    pub const LOCKED: Self = Self::Locked(&NO_VALUES);
}

#[derive(Clone)]
pub struct Dockerfile {
    path: PathBuf,
    /// Its folders start at the working folder, and it has the values of its arguments.
    pub flags: DockerFlags,
}

impl Dockerfile {
    /// One that has no lock.
    pub fn new(path: &Path, given: &Given, platform: Option<Platform>) -> Self {
        let Given { context, target, base, arguments, images, folders, secrets } = given.clone();
        let context = context.unwrap_or(".".into());
        let platform = platform.or(Some(Platform::HOST));
        let flags = DockerFlags {
            context,
            platform,
            target,
            base,
            secrets,
            arguments,
            images,
            folders,
            ..DockerFlags::default()
        };
        Self { path: path.to_owned(), flags }
    }

    /// `stamp` is that of the lock in `folder`.
    pub fn of_lock(
        store: &Store,
        path: &Path,
        flags: Flags,
        stamp: Option<&ManifestStamp>,
        folder: &Path,
        platform: Option<Platform>,
    ) -> Result<Self> {
        let nothing = Given::default();
        let given = if let Flags::Given(given) = flags { given } else { &nothing };
        let Some((stamp, locked)) = stamp.and_then(|stamp| Some((stamp, stamp.flags.clone()?))) else {
            return Ok(Self::new(path, given, platform));
        };
        let mut own = Self::new(path, given, platform.or(locked.platform)).flags;
        if given.context.is_none() {
            own.context = reach::context_of_lock(folder, &locked.context)?;
        }
        if let Flags::Locked(values) = flags {
            own.arguments = arguments_of(store, stamp, &locked, values)?;
            for (name, path) in &locked.folders {
                own.folders.insert(name.clone(), reach::context_of_lock(folder, path)?);
            }
            own.target = locked.target;
            own.base = locked.base;
            own.images = locked.images;
        }
        own.secrets.extend(locked.secrets);
        own.triggers = locked.triggers;
        own.shadowed = locked.shadowed;
        own.salt = locked.salt;
        Ok(Self { path: path.to_owned(), flags: own })
    }

    fn import(&mut self, manifest: &Path) -> Result<Manifests> {
        let imported = dockerfile::read(&self.path, manifest, &self.flags)?;
        for name in imported.unused.iter().filter(|name| self.flags.arguments.remove(*name).is_some()) {
            tracing::warn!("the build argument {name} is not used by any ARG of the stages that are built");
        }
        for name in &imported.unused_contexts {
            self.flags.images.remove(name);
            self.flags.folders.remove(name);
            tracing::warn!("the build context {name} is the name of no stage or image that the target needs");
        }
        Ok(imported)
    }

    /// For `init`, which writes the target's to `manifest`.
    pub fn into_files(mut self, manifest: &Path) -> Result<Manifests> {
        let imported = self.import(manifest)?;
        let is_written = |value: &str| imported.all.values().any(|stage| stage.text.contains(value));
        let mut tokens = self.flags.arguments.iter().filter(|(name, value)| looks_like_a_token(name, value));
        if let Some((name, _)) = tokens.find(|(_, value)| is_written(value)) {
            let problem =
                Problem::usage(format!("the build argument {name} looks like a token, and would be in the manifest"));
            bail!(problem.hint(format!(
                "leave it out, and give the steps that need it `secrets = [\"{name}\"]`; or, if it is no secret, put it in their `env`"
            )));
        }
        Ok(imported)
    }

    pub fn manifest(&mut self) -> Result<Manifest> {
        let path = self.path.clone();
        Manifest::imported(&path, &self.import(&path)?.all)
    }

    /// So that commands which take no `--build-arg` find them on this machine.
    pub fn remember_arguments(&self, store: &Store, fingerprint: &Digest) -> Result<()> {
        let mut plain = self.flags.arguments.clone();
        plain.retain(|name, value| !looks_like_a_token(name, value));
        if plain.is_empty() { Ok(()) } else { store.remember("arguments", fingerprint, &plain) }
    }

    /// Puts its flags into a lock that is in `folder`.
    pub fn stamp(&self, lock: &mut Lock, folder: &Path) -> Result<()> {
        let mut flags = self.flags.clone();
        for path in flags.folders.values_mut().chain([&mut flags.context]) {
            *path = files::relative_to(folder, path)?;
        }
        lock.arguments = std::mem::take(&mut flags.arguments);
        flags.argument_names = lock.arguments.keys().cloned().collect();
        if !lock.arguments.is_empty() && flags.salt.is_none() {
            flags.salt = Some(format!("{:016x}", getrandom::u64()?));
        }
        lock.manifest.iter_mut().for_each(|stamp| stamp.flags = Some(flags.clone()));
        Ok(())
    }

    /// For the URLs in `lock`.
    pub fn masks(&self, lock: &Lock) -> Masks {
        let salt = lock.manifest.as_ref().and_then(|stamp| stamp.flags.as_ref()?.salt.as_deref());
        Masks::new(&self.flags.arguments, salt)
    }
}

/// The values of the arguments that a lock was made with. One of version 2 has them itself.
fn arguments_of(
    store: &Store,
    stamp: &ManifestStamp,
    locked: &DockerFlags,
    given: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    let mut values = locked.arguments.clone();
    values.retain(|_, value| !value.contains(STAND_IN_START));
    values.extend(store.recall::<BTreeMap<_, _>>("arguments", &stamp.fingerprint).unwrap_or_default());
    values.retain(|name, _| locked.argument_names.contains(name) || locked.arguments.contains_key(name));
    values.extend(given.clone());
    let names = locked.argument_names.iter().chain(locked.arguments.keys());
    let missing: Vec<_> = names.filter(|name| !values.contains_key(*name)).collect();
    if !missing.is_empty() {
        let flags = text::join(missing.iter().map(|name| format!("--build-arg {name}=VALUE")), " ");
        let problem =
            Problem::usage(format!("the lock has no value for the build argument {}", text::join(missing, ", ")));
        bail!(problem.hint(format!("give it again, as in `mlimg build {} {flags}`", stamp.path.display())));
    }
    Ok(values)
}
