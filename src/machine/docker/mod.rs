//! A Docker engine, or podman's service: moving images in and out, and running them.

mod container;
mod context;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bollard::query_parameters::{ImportImageOptions, RemoveImageOptions, TagImageOptions};
use futures_util::{StreamExt, stream};
use oci_spec::distribution::Reference;

use crate::oci::image::{Platform, write_archive};
use crate::platform::store::{Digest, Store, key};
use crate::report::{Problem, progress::Task};
pub use container::Container;
pub use context::settings_folder;

key! {
    struct ManifestOf<'a>: "loaded" => Digest { id: &'a str }
}

/// Where else an image of the engine's is.
pub struct Known {
    /// Its manifest, if mlimg loaded it.
    pub loaded_from: Option<Digest>,
    /// Each with its digest.
    pub in_registries: Vec<Reference>,
}

pub struct Engine {
    client: bollard::Docker,
    runtime: tokio::runtime::Runtime,
}

impl Engine {
    /// The one at `DOCKER_HOST`, or of the current context, or at the usual socket. Exits 3 if none answers.
    pub fn connect() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let address = context::address()?;
        let client = runtime.block_on(async {
            let client = match address {
                Some(address) => bollard::Docker::connect_with_host(&address),
                None => bollard::Docker::connect_with_defaults(),
            };
            let client = client?.with_timeout(Duration::from_secs(20));
            // The engine answers a load only when it has unpacked all of it.
            Ok::<_, bollard::errors::Error>(
                client.negotiate_version().await?.with_timeout(Duration::from_secs(6 * 3600)),
            )
        });
        let problem = |error: bollard::errors::Error| {
            Problem::machine(format!("no Docker engine answers: {:#}", anyhow!(error)))
                .hint("start one, join the `docker` group, or set DOCKER_HOST")
        };
        Ok(Self { client: client.map_err(problem)?, runtime })
    }

    pub fn version(&self) -> Result<String> {
        Ok(self.runtime.block_on(self.client.version())?.version.unwrap_or_default())
    }

    /// The engine's ID for the image with this manifest, which depends on the kind of its store.
    pub fn find(&self, store: &Store, digest: &Digest) -> Result<Option<String>> {
        let ids = [crate::oci::image::config_digest(store, digest)?, *digest].map(|id| id.to_string());
        Ok(ids.into_iter().find(|id| self.runtime.block_on(self.client.inspect_image(id)).is_ok()))
    }

    /// `None` if it has no image of that name for `platform`.
    pub fn look_up(&self, store: &Store, name: &str, platform: Platform) -> Option<Known> {
        let image = self.runtime.block_on(self.client.inspect_image(name)).ok()?;
        // The engine also takes the start of an ID for a name.
        let wanted: Reference = name.parse().ok()?;
        let has_the_name = image.repo_tags?.iter().any(|tag| tag.parse::<Reference>().is_ok_and(|tag| tag == wanted));
        let known = Known {
            loaded_from: store.recall(&ManifestOf { id: &image.id? }),
            in_registries: image.repo_digests.into_iter().flatten().filter_map(|it| it.parse().ok()).collect(),
        };
        (has_the_name && image.architecture? == platform.architecture()).then_some(known)
    }

    /// Returns the engine's ID for it. Each of the `names` has its tag.
    pub fn load_as(&self, store: &Store, digest: &Digest, names: &[String]) -> Result<String> {
        let id = self.find(store, digest)?.map_or_else(|| self.load(store, digest, names), Ok)?;
        names.iter().try_for_each(|name| self.tag(&id, name))?;
        store.remember(&ManifestOf { id: &id }, digest)?;
        if !names.is_empty() {
            tracing::info!("Loaded {} into Docker", names.join(", "));
        }
        Ok(id)
    }

    /// Returns the engine's ID for it.
    pub fn load(&self, store: &Store, digest: &Digest, names: &[String]) -> Result<String> {
        let (mut reader, writer) = std::io::pipe()?;
        let chunks = std::iter::from_fn(move || {
            let mut chunk = Vec::new();
            let count = reader.by_ref().take(1 << 20).read_to_end(&mut chunk);
            count.map(|count| (count > 0).then(|| bytes::Bytes::from(chunk))).transpose()
        });
        std::thread::scope(|scope| {
            let writing = scope.spawn(|| write_archive(store, digest, names, &mut File::from(OwnedFd::from(writer))));
            let options = ImportImageOptions { quiet: true, ..ImportImageOptions::default() };
            // On a runtime of its own, whose end closes the pipe if the engine stops reading.
            let engine = Self::connect()?;
            let replies: Vec<_> = engine
                .runtime
                .block_on(engine.client.import_image_stream(options, stream::iter(chunks), None).collect());
            drop(engine);
            replies.into_iter().try_for_each(|reply| reply.map(drop)).context("Docker refused the image")?;
            writing.join().map_err(|_| anyhow!("the archive was not written"))?
        })?;
        self.find(store, digest)?.context("Docker does not have the image that it loaded")
    }

    /// `name` has a tag.
    fn tag(&self, id: &str, name: &str) -> Result<()> {
        let (repo, tag) = name.rsplit_once(':').map(|(name, tag)| (name.to_owned(), tag.to_owned())).unzip();
        Ok(self.runtime.block_on(self.client.tag_image(id, Some(TagImageOptions { repo, tag })))?)
    }

    pub fn remove(&self, id: &str) {
        self.runtime.block_on(self.client.remove_image(id, None::<RemoveImageOptions>, None)).ok();
    }

    /// Writes the image as a docker archive.
    pub fn save(&self, name: &str, file: &mut File) -> Result<()> {
        let _task = Task::start(&format!("Reading {name} from Docker"), None);
        self.runtime.block_on(async {
            // By its ID, since a name with no tag would mean all of its tags.
            let Some(id) = self.client.inspect_image(name).await.ok().and_then(|image| image.id) else {
                bail!(
                    Problem::failed(format!("Docker has no image {name}"))
                        .hint("`docker images` lists those that it has")
                );
            };
            let mut chunks = std::pin::pin!(self.client.export_image(&id));
            while let Some(chunk) = chunks.next().await {
                file.write_all(&chunk?)?;
            }
            Ok(())
        })
    }
}
