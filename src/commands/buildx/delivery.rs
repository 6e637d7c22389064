//! Takes a target's images to one of its outputs, and says what became of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::distribution::Reference;
use serde_json::{Value, json};

use crate::deliver::publish::{self, Attestations, Push, flat};
use crate::frontend::buildx::{Destination, Output, Plan};
use crate::machine::Machine;
use crate::machine::docker::Engine;
use crate::oci::image::{self, EarlyCopies, Image, Platform};
use crate::platform::store::Digest;
use crate::platform::{files, parallel};

/// The digest of each platform's manifest.
pub type Images = Vec<(Platform, Digest)>;

#[derive(Default)]
pub struct Outcome {
    /// What `docker run` takes, or else the digest.
    pub id: Option<String>,
    /// As buildx's `--metadata-file` has them.
    pub metadata: BTreeMap<&'static str, Value>,
    is_pushed: bool,
}

impl Outcome {
    /// Of several outputs, a script means the image that it can pull.
    pub(super) fn add(&mut self, later: Self) {
        if self.id.is_none() || (later.is_pushed && !self.is_pushed) {
            *self = later;
        }
    }
}

pub struct Delivery {
    pub push: Option<Push>,
    engine: Option<Engine>,
}

impl Delivery {
    /// Fails now if a registry would refuse, or no engine answers.
    pub fn open(machine: &Machine, output: &Output) -> Result<Self> {
        let mut delivery = Self { push: None, engine: None };
        match output.destination {
            Destination::Registry { is_by_digest } => {
                let references = output.names.iter().map(|name| name.parse()).collect::<Result<Vec<Reference>, _>>()?;
                let push = Push::to(machine, &references)?;
                delivery.push = Some(if is_by_digest { push.without_tags() } else { push });
            }
            Destination::Engine => delivery.engine = Some(Engine::connect()?),
            Destination::EngineIfAny => delivery.engine = Engine::connect().ok(),
            _ => {}
        }
        Ok(delivery)
    }

    pub fn deliver(&self, machine: &Machine, plan: &Plan, output: &Output, built: &Images) -> Result<Outcome> {
        let store = machine.store;
        let mut images = Vec::new();
        for (platform, digest) in built {
            let digest =
                Image::with_more(store, *digest, &BTreeMap::new(), &output.annotations.of_manifest(*platform))?;
            images.push((digest, Image::read(store, &digest)?));
        }
        // Docker's engine and its archives have no index that could be annotated.
        let takes_an_index = matches!(
            output.destination,
            Destination::Registry { .. } | Destination::OciArchive(_) | Destination::Layout(_)
        );
        let of_index = if takes_an_index { output.annotations.of_index.clone() } else { BTreeMap::new() };
        let top = publish::top_of(store, &images, &of_index)?;
        let digest = store.put(top.as_slice())?.digest;
        let mut id = match &images[..] {
            [(only, _)] if *only == digest => Some(image::config_digest(store, only)?.to_string()),
            _ => None,
        };
        let mut metadata = BTreeMap::from([
            ("containerimage.digest", json!(digest)),
            ("containerimage.descriptor", image::describe_manifest(&top)?),
        ]);
        metadata.extend(id.as_ref().map(|id| ("containerimage.config.digest", json!(id))));
        metadata.extend((!output.names.is_empty()).then(|| ("image.name", json!(full_names(output)))));

        match (&output.destination, &self.push, &self.engine) {
            (_, Some(push), _) => {
                let attestations = Attestations { sbom: plan.has_sbom, provenance: plan.has_provenance };
                push.finish_as(machine, &top, &images, attestations)?;
            }
            (_, _, Some(engine)) if images.len() == 1 => id = Some(engine.load_as(store, &digest, &output.names)?),
            (Destination::DockerArchive(path) | Destination::OciArchive(path), ..) => {
                files::write_atomically(path, |file| image::write_archive(store, &digest, &output.names, file))?;
            }
            (Destination::Layout(folder), ..) => {
                let tags = output.names.iter().filter_map(|name| name.rsplit(':').next());
                for tag in tags.chain(output.names.is_empty().then_some("latest")) {
                    let form = image::FileForm::Layout { folder: folder.clone(), tag: Some(tag.into()) };
                    image::export(store, &digest, "", &form, &EarlyCopies::default())?;
                }
            }
            (Destination::Tar { path, is_split }, ..) => {
                files::write_atomically(path, |file| write_files(machine, &images, *is_split, file))?;
                return Ok(Outcome::default());
            }
            (Destination::Folder { path, is_split }, ..) => {
                unpack_files(machine, &images, *is_split, path)
                    .with_context(|| format!("cannot write {}", path.display()))?;
                return Ok(Outcome::default());
            }
            (Destination::Nowhere, ..) => return Ok(Outcome::default()),
            _ => tracing::warn!(
                "the image is only in mlimg's store, as it is for several platforms or no Docker engine answers; \
                 add --push or --output"
            ),
        }
        Ok(Outcome { id: id.or(Some(digest.to_string())), metadata, is_pushed: self.push.is_some() })
    }
}

fn full_names(output: &Output) -> String {
    let is_by_digest = output.destination == Destination::Registry { is_by_digest: true };
    let full = |reference: Reference| match is_by_digest {
        true => format!("{}/{}", reference.registry(), reference.repository()),
        false => reference.whole(),
    };
    Vec::from_iter(output.names.iter().filter_map(|name| name.parse().ok()).map(full)).join(",")
}

fn write_files(
    machine: &Machine,
    images: &[(Digest, Image)],
    is_split: Option<bool>,
    output: impl Write,
) -> Result<()> {
    let mut tar = tar::Builder::new(std::io::BufWriter::with_capacity(1 << 17, output));
    for (_, image) in images {
        let folder =
            if is_split.unwrap_or(images.len() > 1) { image.platform().replace('/', "_") } else { String::new() };
        // The last layer has only the image's description of itself.
        let layers = &image.layers[..image.layers.len().saturating_sub(1)];
        flat::append_all(machine, layers, Path::new(&folder), &mut tar)?;
    }
    Ok(tar.into_inner()?.flush()?)
}

/// The files become this user's, and what the folder has under other names stays.
fn unpack_files(machine: &Machine, images: &[(Digest, Image)], is_split: Option<bool>, folder: &Path) -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    let unpack = move || {
        let mut archive = tar::Archive::new(std::io::BufReader::with_capacity(1 << 17, reader));
        archive.set_preserve_permissions(true);
        // A file that is root's in the image must not run as whoever builds it.
        archive.set_mask(0o6000);
        fs_err::create_dir_all(folder)?;
        archive.unpack(folder)?;
        // The writer would fail if its last blocks were not read.
        Ok(std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).map(drop)?)
    };
    parallel::beside(unpack, || write_files(machine, images, is_split, writer))
}
