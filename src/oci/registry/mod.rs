//! Container registries: pulling from them, pushing to them, and keeping results in them.

mod auth;
mod cache;
mod caches;
mod destination;
mod endpoint;
mod logins;
mod upload;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use oci_spec::distribution::Reference;

use crate::oci::image::Origin;
use crate::platform::http::Http;
use crate::platform::store::key;
use crate::platform::store::{Blob, Digest, Store, Supplier};
pub use caches::Caches;
pub use destination::{Artifact, Destination};
use endpoint::Endpoint;
pub use endpoint::Rejected;
pub use logins::login_as_docker_stores_it;

key! {
    struct RepositoriesWith: "seen" => Vec<String> { blob: Digest }
}

/// The repositories in which this machine has seen a blob, the latest first.
fn known_repositories(store: &Store, blob: &Blob) -> Vec<String> {
    store.recall(&RepositoriesWith { blob: blob.digest }).unwrap_or_default()
}

fn note_repository(store: &Store, blob: &Blob, endpoint: &Endpoint) -> Result<()> {
    let (mut places, place) = (known_repositories(store, blob), endpoint.place());
    places.retain(|other| *other != place);
    places.insert(0, place);
    places.truncate(8);
    store.remember(&RepositoriesWith { blob: blob.digest }, &places)
}

/// The same content in several repositories, in the order to try them.
pub struct Copies(Vec<Endpoint>);

impl Copies {
    /// Wherever this machine has seen `blob`.
    pub fn of_blob(store: &Store, http: &Arc<Http>, blob: &Blob) -> Option<Self> {
        let endpoints: Vec<_> =
            known_repositories(store, blob).iter().map(|place| Endpoint::new(http, place, "pull")).collect();
        (!endpoints.is_empty()).then_some(Self(endpoints))
    }

    fn first_to_succeed<T>(&self, attempt: impl Fn(&Endpoint) -> Result<T>) -> Result<T> {
        let mut failure = None;
        for endpoint in &self.0 {
            if let Some(error) = &failure {
                tracing::warn!("the mirror failed, so trying {}: {error:#}", endpoint.host);
            }
            match attempt(endpoint) {
                Ok(value) => return Ok(value),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| anyhow!("there is no registry to ask")))
    }
}

impl Supplier for Copies {
    fn supply(&self, store: &Store, blob: &Blob) -> Result<()> {
        self.first_to_succeed(|endpoint| endpoint.supply(store, blob))
    }
}

/// One repository to pull from, at this machine's mirror of its registry and at the registry.
pub struct Repository<'a> {
    store: &'a Store,
    reference: Reference,
    copies: Arc<Copies>,
    /// Layers are fetched when first read, since a push may never read them.
    is_lazy: bool,
}

impl<'a> Repository<'a> {
    pub fn new(
        store: &'a Store,
        http: &Arc<Http>,
        mirrors: &BTreeMap<String, String>,
        reference: &Reference,
        is_lazy: bool,
    ) -> Self {
        let hosts =
            mirrors.get(reference.registry()).map(String::as_str).into_iter().chain([reference.resolve_registry()]);
        let endpoints = hosts.map(|host| {
            Endpoint::new(http, &format!("{}/{}", host.trim_end_matches('/'), reference.repository()), "pull")
        });
        Self { store, reference: reference.clone(), copies: Arc::new(Copies(endpoints.collect())), is_lazy }
    }

    fn manifest(&self, name: &str, expected: Option<&Digest>) -> Result<Digest> {
        self.copies.first_to_succeed(|endpoint| {
            let body = endpoint.manifest(name)?.ok_or_else(|| endpoint.missing(&format!("manifests/{name}")))?;
            if expected.is_some_and(|expected| *expected != Digest::of(&body)) {
                bail!("{} sent other bytes for the manifest {name}", endpoint.host);
            }
            Ok(self.store.put(body.as_slice())?.digest)
        })
    }
}

impl Origin for Repository<'_> {
    fn current(&self) -> Result<Digest> {
        match self.reference.digest() {
            Some(digest) => digest.parse(),
            None => self.manifest(self.reference.tag().unwrap_or("latest"), None),
        }
    }

    fn fetch_manifest(&self, digest: &Digest) -> Result<()> {
        self.manifest(&digest.to_string(), Some(digest)).map(drop)
    }

    fn fetch_blob(&self, blob: &Blob) -> Result<()> {
        self.copies.0.iter().rev().try_for_each(|endpoint| note_repository(self.store, blob, endpoint))?;
        if self.is_lazy {
            self.store.defer(*blob, self.copies.clone());
            return Ok(());
        }
        self.copies.supply(self.store, blob)
    }
}
