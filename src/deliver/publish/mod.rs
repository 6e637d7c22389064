//! Publishing: pushes with their attestations, and squashfs files.

mod enroot;
mod provenance;
pub mod sbom;
pub mod squashfs;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;

use anyhow::{Result, bail};
use oci_spec::distribution::Reference;
use serde_json::{Value, json};

use crate::documents::installed::Contents;
use crate::machine::Machine;
use crate::oci::image::{self, INDEX_TYPE, Image};
use crate::oci::registry::{Artifact, Destination, Rejected};
use crate::platform::store::{Blob, Digest, PARALLEL_TRANSFERS, Store};
use crate::platform::{held, parallel};
use crate::report::Problem;

/// A push to some tags, in one repository or several.
pub struct Push {
    repositories: Vec<(Destination, Vec<Reference>)>,
    is_abandoned: AtomicBool,
}

impl Push {
    /// Fails now, and not after a long build, if a repository would refuse.
    pub fn to(machine: &Machine, references: &[Reference]) -> Result<Self> {
        let mut repositories = BTreeMap::<_, Vec<_>>::new();
        for reference in references {
            repositories.entry((reference.registry(), reference.repository())).or_default().push(reference.clone());
        }
        let open = |references: Vec<Reference>| {
            let destination = Destination::new(&machine.http, &machine.settings, &references[0]);
            destination.try_out().map(|()| (destination, references))
        };
        repositories
            .into_values()
            .map(open)
            .collect::<Result<_>>()
            .map(|repositories| Self { repositories, is_abandoned: false.into() })
    }

    /// Sends layers as they arrive, until there are no more. What fails here is tried again by `finish`.
    pub fn send_early(&self, store: &Store, layers: Receiver<Blob>) {
        let layers = Mutex::new(layers);
        let next = || held(&layers).recv().ok().filter(|_| !self.is_abandoned.load(Ordering::Relaxed));
        let send = |blob| self.repositories.iter().try_for_each(|(destination, _)| destination.send_blob(store, &blob));
        let sender = |(): &()| std::iter::from_fn(next).try_for_each(send);
        parallel::map(PARALLEL_TRANSFERS, &[(); PARALLEL_TRANSFERS], sender).ok();
    }

    /// Keeps `send_early` from starting on more layers.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }

    /// Returns what the tags now name: the one image's digest, or that of an index of them all.
    pub fn finish(&self, machine: &Machine, images: &[(Digest, Image)], attests: bool) -> Result<Digest> {
        let store = machine.store;
        let top = if let [(only, _)] = images { store.read(only)? } else { index(store, images)? };
        let digest = Digest::of(&top);
        let mut all = self.repositories.iter().flat_map(|(_, references)| references);
        if let Some(other) = all.find(|reference| reference.digest().is_some_and(|stated| stated != digest.to_string()))
        {
            bail!(Problem::usage(format!("the image is {digest}, so it cannot be pushed as {other}")));
        }
        for (subject, image) in images {
            let manifest = store.read(subject)?;
            let send_image = |(destination, _): &(Destination, _)| {
                destination.send_blobs(store, image::blobs_of(&manifest)?)?;
                destination.send_manifest(&subject.to_string(), &manifest)
            };
            let documents = parallel::beside(
                || self.repositories.iter().try_for_each(send_image),
                || if attests { attestations(machine, subject, image) } else { Ok(Vec::new()) },
            )?;
            for (destination, _) in &self.repositories {
                attach_all(store, destination, &manifest, &documents)?;
            }
        }
        // Only now that every repository has everything.
        for (destination, references) in &self.repositories {
            for reference in references {
                destination.send_manifest(reference.tag().unwrap_or(&digest.to_string()), &top)?;
                tracing::info!("Pushed {reference}");
            }
        }
        tracing::info!("Uploaded {}", indicatif::HumanBytes(self.uploaded()));
        Ok(digest)
    }

    pub fn uploaded(&self) -> u64 {
        self.repositories.iter().map(|(destination, _)| destination.uploaded()).sum()
    }
}

fn attach_all(store: &Store, destination: &Destination, subject: &[u8], documents: &[Artifact]) -> Result<()> {
    // GitLab takes only the types that it knows. The image is worth more than its documents.
    let unless_rejected = |what: &str, error: anyhow::Error| {
        if !error.is::<Rejected>() {
            return Err(error);
        }
        tracing::warn!("{what} is left out: {error}");
        Ok(())
    };
    let entries = parallel::map(PARALLEL_TRANSFERS, documents, |artifact| {
        let sent = destination.send_referrer(store, subject, artifact);
        sent.or_else(|error| unless_rejected(artifact.kind, error).map(|()| None))
    })?;
    let listed = destination.list_referrers(&Digest::of(subject), &Vec::from_iter(entries.into_iter().flatten()));
    listed.or_else(|error| unless_rejected("the list of its SBOMs and provenance", error))
}

fn index(store: &Store, images: &[(Digest, Image)]) -> Result<Vec<u8>> {
    let mut entries = BTreeMap::new();
    for (digest, image) in images {
        let (platform, mut entry) = (image.platform(), image::describe_manifest(&store.read(digest)?)?);
        let (os, architecture) = platform.split_once('/').unwrap_or_default();
        entry["platform"] = json!({"os": os, "architecture": architecture});
        if entries.insert(platform.clone(), entry).is_some() {
            bail!(
                Problem::usage(format!("two of the images are for {platform}"))
                    .hint("an index has one for each platform; further tags go in --tag")
            );
        }
    }
    image::sorted_json(
        &json!({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": entries.into_values().collect::<Value>()}),
    )
}

pub fn document(store: &Store, kind: &'static str, value: &impl serde::Serialize) -> Result<Artifact<'static>> {
    let blob = store.put(image::sorted_json(value)?.as_slice())?;
    Ok(Artifact { kind, parts: vec![(kind, blob)], annotations: BTreeMap::new() })
}

fn attestations(machine: &Machine, digest: &Digest, image: &Image) -> Result<Vec<Artifact<'static>>> {
    let contents = Contents::of(machine, image)?;
    let sboms = [sbom::Format::Spdx, sbom::Format::Cyclonedx]
        .map(|format| (format.media_type(), format.write(digest, &contents)));
    let lock = contents.lock.as_ref().filter(|_| contents.lock_is_complete);
    let system = contents.system.as_ref().map_or("debian", |(id, _)| id);
    let provenance = lock.map(|lock| (provenance::MEDIA_TYPE, provenance::statement(digest, lock, system)));
    sboms.into_iter().chain(provenance).map(|(kind, value)| document(machine.store, kind, &value)).collect()
}
