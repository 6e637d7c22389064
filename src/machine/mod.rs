//! What every job works with: the store, the network, the sandbox and this machine's settings.

pub mod docker;
pub mod gpu;
pub mod grants;
pub mod kubernetes;
pub mod sandbox;

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use oci_spec::distribution::Reference;

use crate::machine::docker::Engine;
use crate::machine::grants::Grants;
use crate::oci::image::{self, FileForm, Image, Location, Origin, Platform};
use crate::platform::http::Http;

use crate::machine::sandbox::Sandbox;
use crate::oci::registry::{Copies, Repository};
use crate::platform::settings::Settings;
use crate::platform::store::{Digest, Store};
use crate::report::Problem;

/// It never changes. Work that needs other choices makes a copy that has them.
#[derive(Clone)]
pub struct Machine<'a> {
    pub store: &'a Store,
    pub http: Arc<Http>,
    pub sandbox: Arc<Sandbox<'a>>,
    pub settings: Settings,
    pub grants: Arc<Grants>,
    pub workers: usize,
    /// Whether layers and bytecode from earlier builds may be used.
    pub reuses_results: bool,
    /// Whether layers are downloaded only when they are read.
    pub is_lazy: bool,
    /// Whether a name means the image that Docker's engine has under it, as for `docker build`.
    pub takes_from_engine: bool,
    /// The name of what it builds, if other things are built beside that.
    pub target: Option<String>,
    /// The keys of the steps that this process has run again for `--no-cache`, which it does once.
    pub rerun_steps: Arc<Mutex<HashSet<Digest>>>,
}

impl<'a> Machine<'a> {
    pub fn new(store: &'a Store, settings: Settings, http: Http, workers: usize, grants: Arc<Grants>) -> Self {
        let sandbox = Arc::new(Sandbox::new(store, workers));
        Self {
            store,
            http: Arc::new(http),
            sandbox,
            settings,
            grants,
            workers,
            reuses_results: true,
            is_lazy: false,
            takes_from_engine: false,
            target: None,
            rerun_steps: Arc::default(),
        }
    }

    /// For work that may need few of an image's layers.
    pub fn lazy(&self) -> Self {
        Self { is_lazy: true, ..self.clone() }
    }

    /// One with no network and the default settings.
    #[cfg(test)]
    pub fn offline(store: &'a Store, workers: usize) -> Self {
        let settings = Settings::default();
        let http = Http::new(&settings, true);
        Self::new(store, settings, http, workers, Arc::default())
    }

    /// The manifest that `location` leads to now, for `platform`. A built image's name is looked up from `folder`.
    pub fn locate(&self, location: &Location, platform: Platform, folder: &Path) -> Result<(Digest, Image)> {
        let locate = || {
            if let Some(found) = self.in_engine(location, platform)? {
                return Ok(found);
            }
            let built = match location {
                Location::Digest(digest) => Some(*digest),
                Location::Name(name, _) => image::names::seen_from(self.store, name, folder)?,
                Location::File(_) | Location::Daemon(_) => None,
            };
            if let Some(digest) = built {
                // A registry's image of the same name is another one.
                let lost = Problem::usage("the store does not have it, or not all of it")
                    .hint("run `mlimg build` for its lock; `mlimg images` lists what is built");
                return Ok((digest, self.built(&digest).ok_or(lost)?));
            }
            self.pull_current(location, platform)
        };
        locate().with_context(|| format!("cannot get the image {location}"))
    }

    /// The image with this manifest, from the store or else from `location`.
    pub fn fetch(&self, location: &Location, digest: &Digest) -> Result<Image> {
        Image::find(self.store, digest)
            .map_or_else(|| image::pull(self.store, &*self.origin(location)?, digest), Ok)
            .with_context(|| format!("cannot get the image {location}"))
    }

    /// What Docker's engine has under the name, from the cheapest place that has the same image.
    fn in_engine(&self, location: &Location, platform: Platform) -> Result<Option<(Digest, Image)>> {
        let Location::Name(name, reference) = location else { return Ok(None) };
        let engine =
            (self.takes_from_engine && reference.digest().is_none()).then(Engine::connect).and_then(Result::ok);
        let Some(known) = engine.and_then(|engine| engine.look_up(self.store, name, platform)) else { return Ok(None) };
        if let Some(found) = known.loaded_from.and_then(|digest| Some((digest, self.built(&digest)?))) {
            return Ok(Some(found));
        }
        let is_of_repository = |other: &&Reference| {
            (other.registry(), other.repository()) == (reference.registry(), reference.repository())
        };
        let pulled = known
            .in_registries
            .iter()
            .find(is_of_repository)
            .map(|pulled| Location::Name(name.clone(), pulled.clone()));
        // The registry may have dropped it since.
        let from_registry = pulled.and_then(|pulled| self.pull_current(&pulled, platform).ok());
        from_registry.map_or_else(|| self.pull_current(&Location::Daemon(name.clone()), platform), Ok).map(Some)
    }

    fn pull_current(&self, location: &Location, platform: Platform) -> Result<(Digest, Image)> {
        let origin = self.origin(location)?;
        let digest = image::select_platform(self.store, &*origin, &origin.current()?, platform)?;
        Ok((digest, image::pull(self.store, &*origin, &digest)?))
    }

    /// An image in the store. A build for a push may have left some of its layers in registries.
    fn built(&self, digest: &Digest) -> Option<Image> {
        let image = Image::read(self.store, digest).ok()?;
        for layer in image.layers.iter().filter(|layer| !self.store.has(&layer.blob)) {
            self.store.defer(layer.blob, Arc::new(Copies::of_blob(self.store, &self.http, &layer.blob)?));
        }
        Some(image)
    }

    fn origin(&self, location: &Location) -> Result<Box<dyn Origin + '_>> {
        Ok(match location {
            Location::File(form) => Box::new(image::open_local(self.store, form)?),
            Location::Daemon(name) => {
                let mut archive = self.store.temporary_file()?;
                Engine::connect()?.save(name, archive.as_file_mut())?;
                Box::new(image::open_local(self.store, &FileForm::DockerArchive(archive.path().into()))?)
            }
            Location::Name(_, reference) => {
                Box::new(Repository::new(self.store, &self.http, &self.settings.registries, reference, self.is_lazy))
            }
            Location::Digest(_) => anyhow::bail!(
                Problem::usage("the store does not have it")
                    .hint("run `mlimg build` for its lock; `mlimg images` lists what is built")
            ),
        })
    }
}
