//! Publishing: pushes with their attestations, and squashfs files.

mod enroot;
pub mod flat;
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
    has_tags: bool,
    is_abandoned: AtomicBool,
}

/// The documents that are attached to each image.
#[derive(Clone, Copy)]
pub struct Attestations {
    pub sbom: bool,
    pub provenance: bool,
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
        repositories.into_values().map(open).collect::<Result<_>>().map(|repositories| Self {
            repositories,
            has_tags: true,
            is_abandoned: false.into(),
        })
    }

    /// The image can then be had only by its digest.
    pub fn without_tags(self) -> Self {
        Self { has_tags: false, ..self }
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
        let top = top_of(machine.store, images, &BTreeMap::new())?;
        self.finish_as(machine, &top, images, Attestations { sbom: attests, provenance: attests })
    }

    /// `top` is what [`top_of`] gave for the images.
    pub fn finish_as(
        &self,
        machine: &Machine,
        top: &[u8],
        images: &[(Digest, Image)],
        wanted: Attestations,
    ) -> Result<Digest> {
        let store = machine.store;
        let digest = Digest::of(top);
        let mut all = self.repositories.iter().flat_map(|(_, references)| references);
        if let Some(other) = all.find(|reference| reference.digest().is_some_and(|stated| stated != digest.to_string()))
        {
            bail!(Problem::usage(format!("the image is {digest}, so it cannot be pushed as {other}")));
        }
        for (subject, image) in images {
            let manifest = store.read(subject)?;
            let documents = parallel::beside(
                || self.send_image(store, &manifest),
                || attestations(machine, subject, image, wanted),
            )?;
            for (destination, _) in &self.repositories {
                attach_all(store, destination, &manifest, &documents)?;
            }
        }
        self.move_tags(top).map(|()| digest)
    }

    /// With its blobs, and under no tag.
    pub fn send_image(&self, store: &Store, manifest: &[u8]) -> Result<()> {
        self.repositories.iter().try_for_each(|(destination, _)| {
            destination.send_blobs(store, image::blobs_of(manifest)?)?;
            destination.send_manifest(&Digest::of(manifest).to_string(), manifest)
        })
    }

    /// For the end, when every repository has all that `top` lists.
    pub fn move_tags(&self, top: &[u8]) -> Result<()> {
        let digest = Digest::of(top).to_string();
        for (destination, references) in &self.repositories {
            for reference in references {
                let reference =
                    if self.has_tags { reference.clone() } else { reference.clone_with_digest(digest.clone()) };
                destination.send_manifest(reference.tag().unwrap_or(&digest), top)?;
                tracing::info!("Pushed {reference}");
            }
        }
        tracing::info!("Uploaded {}", indicatif::HumanBytes(self.uploaded()));
        Ok(())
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

/// The manifest of the one image, or an index of them all with these annotations.
pub fn top_of(store: &Store, images: &[(Digest, Image)], annotations: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    if let [(only, _)] = images
        && annotations.is_empty()
    {
        return store.read(only);
    }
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
    let mut index =
        json!({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": entries.into_values().collect::<Value>()});
    if !annotations.is_empty() {
        index["annotations"] = json!(annotations);
    }
    image::sorted_json(&index)
}

pub fn document(store: &Store, kind: &'static str, value: &impl serde::Serialize) -> Result<Artifact<'static>> {
    let blob = store.put(image::sorted_json(value)?.as_slice())?;
    Ok(Artifact { kind, parts: vec![(kind, blob)], annotations: BTreeMap::new() })
}

fn attestations(
    machine: &Machine,
    digest: &Digest,
    image: &Image,
    wanted: Attestations,
) -> Result<Vec<Artifact<'static>>> {
    if !wanted.sbom && !wanted.provenance {
        return Ok(Vec::new());
    }
    let contents = Contents::of(machine, image)?;
    let formats = [sbom::Format::Spdx, sbom::Format::Cyclonedx].into_iter().filter(|_| wanted.sbom);
    let sboms = formats.map(|format| (format.media_type(), format.write(digest, &contents)));
    let lock = contents.lock.as_ref().filter(|_| wanted.provenance && contents.lock_is_complete);
    let system = contents.system.as_ref().map_or("debian", |(id, _)| id);
    let provenance = lock.map(|lock| (provenance::MEDIA_TYPE, provenance::statement(digest, lock, system)));
    sboms.chain(provenance).map(|(kind, value)| document(machine.store, kind, &value)).collect()
}
