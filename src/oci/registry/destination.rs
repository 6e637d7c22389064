//! A repository to push to.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use oci_spec::distribution::Reference;
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::endpoint::{ATTEMPTS, Endpoint};
use super::upload::{Upload, WHOLE};
use super::{known_repositories, note_repository};
use crate::oci::image::{INDEX_TYPE, MANIFEST_TYPE, describe_manifest, sorted_json};
use crate::platform::http::{self, Http};
use crate::platform::settings::Settings;
use crate::platform::store::{Blob, Digest, PARALLEL_TRANSFERS, Store};
use crate::platform::{held, parallel};

pub struct Destination {
    pub(super) endpoint: Arc<Endpoint>,
    chunk: AtomicU64,
    /// For each blob, whether it is known to be there. Its lock is held while it is sent.
    present: Mutex<HashMap<Digest, Arc<Mutex<bool>>>>,
    uploaded: AtomicU64,
}

/// A manifest that holds documents, not an image.
pub struct Artifact<'a> {
    pub kind: &'a str,
    /// Each with its media type.
    pub parts: Vec<(&'a str, Blob)>,
    pub annotations: BTreeMap<&'a str, String>,
}

impl Destination {
    pub fn new(http: &Arc<Http>, settings: &Settings, reference: &Reference) -> Self {
        let endpoint =
            Endpoint::new(http, &format!("{}/{}", reference.resolve_registry(), reference.repository()), "pull,push");
        let chunk = settings.upload_chunks.get(reference.registry()).map_or(WHOLE, |size| u64::from(size.get()) << 20);
        Self { endpoint: Arc::new(endpoint), chunk: chunk.into(), present: Mutex::default(), uploaded: 0.into() }
    }

    /// Fails now if a push would be refused.
    pub fn try_out(&self) -> Result<()> {
        let opened = self.endpoint.send(&Method::POST, "blobs/uploads/", &HeaderMap::new(), &[])?;
        self.endpoint.accepted(opened, "a new upload").map(drop)
    }

    /// How many bytes of blobs have been sent.
    pub fn uploaded(&self) -> u64 {
        self.uploaded.load(Ordering::Relaxed)
    }

    pub fn send_blob(&self, store: &Store, blob: &Blob) -> Result<()> {
        let turn = held(&self.present).entry(blob.digest).or_default().clone();
        let mut is_present = held(&turn);
        if !*is_present {
            if !self.endpoint.has(&format!("blobs/{}", blob.digest))? && !self.mount(store, blob) {
                Upload { store, endpoint: &self.endpoint, blob, chunk: &self.chunk }.run()?;
                self.uploaded.fetch_add(blob.size, Ordering::Relaxed);
            }
            *is_present = true;
            note_repository(store, blob, &self.endpoint)?;
        }
        Ok(())
    }

    pub fn send_blobs(&self, store: &Store, mut blobs: Vec<Blob>) -> Result<()> {
        blobs.sort_by_key(|blob| std::cmp::Reverse(blob.size));
        parallel::map(PARALLEL_TRANSFERS, &blobs, |blob| self.send_blob(store, blob)).map(drop)
    }

    /// Whether the registry took the blob from another of its repositories.
    fn mount(&self, store: &Store, blob: &Blob) -> bool {
        let (places, host) = (known_repositories(store, blob), format!("{}/", self.endpoint.host));
        let others = places
            .iter()
            .filter_map(|place| place.strip_prefix(&host))
            .filter(|other| *other != self.endpoint.repository);
        others.take(3).any(|other| {
            let path = format!("blobs/uploads/?mount={}&from={other}", blob.digest);
            let reply = self.endpoint.also_reading(other).send(&Method::POST, &path, &HeaderMap::new(), &[]);
            reply.is_ok_and(|reply| reply.status() == StatusCode::CREATED)
        })
    }

    /// `name` is a tag, or the manifest's digest. What it lists must have been sent.
    pub fn send_manifest(&self, name: &str, content: &[u8]) -> Result<()> {
        self.endpoint.put_manifest(name, content).map(drop)
    }

    /// Sends its blobs, and returns its manifest.
    pub(super) fn prepare(&self, store: &Store, artifact: &Artifact, subject: Option<Value>) -> Result<Vec<u8>> {
        let describe =
            |(kind, blob): &(&str, Blob)| json!({"mediaType": kind, "digest": blob.digest, "size": blob.size});
        let empty = store.put(b"{}".as_slice())?;
        self.send_blobs(store, artifact.parts.iter().map(|(_, blob)| *blob).chain([empty]).collect())?;
        let mut manifest = json!({
            "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "artifactType": artifact.kind, "annotations": artifact.annotations,
            "config": describe(&("application/vnd.oci.empty.v1+json", empty)), "layers": artifact.parts.iter().map(describe).collect::<Value>(),
        });
        subject.into_iter().for_each(|subject| manifest["subject"] = subject);
        sorted_json(&manifest)
    }

    /// Under no tag. Returns the digest of its manifest.
    pub fn send_artifact(&self, store: &Store, artifact: &Artifact) -> Result<Digest> {
        let manifest = self.prepare(store, artifact, None)?;
        let digest = Digest::of(&manifest);
        self.send_manifest(&digest.to_string(), &manifest).map(|()| digest)
    }

    /// Makes `artifact` a referrer of the manifest `subject`.
    pub fn attach(&self, store: &Store, subject: &Digest, artifact: &Artifact) -> Result<()> {
        let image = self.endpoint.manifest(&subject.to_string())?;
        let image =
            image.ok_or_else(|| self.endpoint.missing(&format!("image {subject}")).hint("push it there first"))?;
        self.list_referrers(subject, self.send_referrer(store, &image, artifact)?.as_slice())
    }

    /// `subject` is a manifest that the repository has. Returns an entry for [`Self::list_referrers`], unless the
    /// registry keeps that list itself.
    pub fn send_referrer(&self, store: &Store, subject: &[u8], artifact: &Artifact) -> Result<Option<Value>> {
        let manifest = self.prepare(store, artifact, Some(describe_manifest(subject)?))?;
        let reply = self.endpoint.put_manifest(&Digest::of(&manifest).to_string(), &manifest)?;
        if reply.headers().contains_key("oci-subject") {
            return Ok(None);
        }
        let mut entry = describe_manifest(&manifest)?;
        entry["artifactType"] = artifact.kind.into();
        entry["annotations"] = json!(artifact.annotations);
        Ok(Some(entry))
    }

    /// With no referrers API, they are listed under a tag. It is read again after each write, since another client
    /// may be adding to it too.
    pub fn list_referrers(&self, subject: &Digest, entries: &[Value]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let tag = format!("sha256-{}", subject.hex());
        for attempt in 0..ATTEMPTS {
            let mut index = match self.endpoint.manifest(&tag)? {
                Some(content) => serde_json::from_slice(&content)?,
                None => json!({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": []}),
            };
            let listed = index
                .get_mut("manifests")
                .and_then(Value::as_array_mut)
                .with_context(|| format!("the tag {tag} is not a list of referrers"))?;
            let is_missing = |entry: &&Value| listed.iter().all(|other| other["digest"] != entry["digest"]);
            let missing = Vec::from_iter(entries.iter().filter(is_missing).cloned());
            if missing.is_empty() {
                return Ok(());
            }
            listed.extend(missing);
            self.send_manifest(&tag, &sorted_json(&index)?)?;
            if attempt > 0 {
                http::pause(attempt, None);
            }
        }
        bail!("other clients keep overwriting the list of referrers, {tag}")
    }
}
