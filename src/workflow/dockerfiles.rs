//! A Dockerfile in the place of a manifest, with the flags of this command or of its lock.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::image::Platform;
use crate::import::dockerfile::{self, Manifests};
use crate::manifest::{DockerFlags, Manifest};
use crate::record::STAND_IN_START;
use crate::util::files;

/// What the command line says, as for `docker build`.
#[derive(Default, PartialEq)]
pub struct Given {
    pub context: Option<PathBuf>,
    pub target: Option<String>,
    pub base: Option<String>,
    pub arguments: BTreeMap<String, String>,
    pub images: BTreeMap<String, String>,
    pub folders: BTreeMap<String, PathBuf>,
    /// By ID.
    pub secrets: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Dockerfile {
    path: PathBuf,
    /// Its folders start at the working folder.
    pub flags: DockerFlags,
    /// The values behind the stand-ins, by name.
    pub secrets: BTreeMap<String, String>,
}

impl Dockerfile {
    /// With nothing `given`, it has the flags of the lock, which is in `folder`. Otherwise it takes from those only what
    /// a replay can do without: the context and the secrets.
    pub fn new(
        path: &Path,
        given: Option<&Given>,
        locked: Option<&DockerFlags>,
        folder: &Path,
        platform: Option<Platform>,
    ) -> Self {
        let (mut flags, mut secrets) = (locked.cloned().unwrap_or_default(), BTreeMap::new());
        flags.context = locked.map_or(".".into(), |locked| folder.join(&locked.context));
        flags.folders.values_mut().for_each(|path| *path = folder.join(&path));
        flags.platform = platform.or(flags.platform).or(Some(Platform::HOST));
        if let Some(given) = given {
            flags.context = given.context.clone().unwrap_or(flags.context);
            (flags.target, flags.base, secrets) = (given.target.clone(), given.base.clone(), given.secrets.clone());
            (flags.images, flags.folders) = (given.images.clone(), given.folders.clone());
            flags.secrets.extend(given.secrets.keys().cloned());
            flags.arguments.retain(|_, value| value.contains(STAND_IN_START));
            for (name, value) in &given.arguments {
                let masked = dockerfile::masked(name, value, true);
                if masked.is_some() {
                    tracing::info!(
                        "{name} looks like a secret, so steps see a stand-in that only their requests exchange"
                    );
                    secrets.insert(name.clone(), value.clone());
                }
                flags.arguments.insert(name.clone(), masked.unwrap_or(value.clone()));
            }
        }
        Self { path: path.to_owned(), flags, secrets }
    }

    /// For `init`, which writes the target's to `manifest`.
    pub fn import(&mut self, manifest: &Path) -> Result<Manifests> {
        let imported = dockerfile::read(&self.path, manifest, &self.flags)?;
        for name in imported.unused.iter().filter(|name| self.flags.arguments.remove(*name).is_some()) {
            tracing::warn!("the build argument {name} is not used by any ARG of the stages that are built");
        }
        self.secrets.extend(imported.secrets.clone());
        Ok(imported)
    }

    pub fn manifest(&mut self) -> Result<Manifest> {
        let path = self.path.clone();
        Manifest::imported(&path, &self.import(&path)?.all)
    }

    /// For the lock in `folder`.
    pub fn locked_flags(&self, folder: &Path) -> Result<DockerFlags> {
        let mut flags = self.flags.clone();
        for path in flags.folders.values_mut().chain([&mut flags.context]) {
            *path = files::relative_to(folder, path)?;
        }
        Ok(flags)
    }
}
