//! OCI images in the store, and the files they are read from and written to.

mod early_copies;
mod export;
mod local;
mod location;
pub mod names;
mod platform;
mod pull;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use oci_spec::image::{Descriptor, ImageManifest, ImageManifestBuilder, MediaType};
use serde::Serialize;
use serde_json::{Value, json};

use crate::oci::layer::{Compression, Layer};
use crate::platform::store::{Blob, Digest, Store};
pub use early_copies::EarlyCopies;
pub use export::{export, write_archive};
pub use local::open_local;
pub use location::{FileForm, Location};
pub use platform::Platform;
pub use pull::{Origin, pull, select_platform};

/// `format::EPOCH`, as a config writes it.
pub const CREATED: &str = "2000-01-01T00:00:00Z";
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Debug, Clone)]
pub struct Image {
    /// Plain JSON, so that a base's keys that no specification names are kept.
    config: Value,
    pub layers: Vec<Layer>,
    /// Of its manifest.
    pub annotations: BTreeMap<String, String>,
}

impl Image {
    pub fn empty(platform: Platform) -> Self {
        let config = json!({"os": "linux", "architecture": platform.architecture(), "config": {}, "history": []});
        Self { config, layers: Vec::new(), annotations: BTreeMap::new() }
    }

    /// Reads the manifest and the config. The layers need not be in the store.
    pub fn read(store: &Store, digest: &Digest) -> Result<Self> {
        let manifest = read_manifest(store, digest)?;
        let mut config: Value = serde_json::from_slice(&store.read(&blob_of(manifest.config())?.digest)?)?;
        let diff_ids: Vec<Digest> = serde_json::from_value(config["rootfs"]["diff_ids"].clone())
            .with_context(|| format!("{digest} is not a container image"))?;
        ensure!(diff_ids.len() == manifest.layers().len(), "the manifest and config of {digest} list different layers");
        let layers = manifest.layers().iter().zip(diff_ids).map(|(descriptor, diff_id)| {
            Ok(Layer { blob: blob_of(descriptor)?, diff_id, compression: compression_of(descriptor)?, is_own: false })
        });
        if !config["config"].is_object() {
            config["config"] = json!({});
        }
        let annotations = manifest.annotations().clone().into_iter().flatten().collect();
        let mut image = Self { layers: layers.collect::<Result<_>>()?, config, annotations };
        let own: Vec<_> = image.origins().iter().map(|origin| origin.starts_with("mlimg: ")).collect();
        image.layers.iter_mut().zip(own).for_each(|(layer, is_own)| layer.is_own = is_own);
        Ok(image)
    }

    /// The image, if the store has all of it.
    pub fn find(store: &Store, digest: &Digest) -> Option<Self> {
        Self::read(store, digest).ok().filter(|image| image.layers.iter().all(|layer| store.has(&layer.blob)))
    }

    /// Writes the config and an all-OCI manifest, and returns the manifest's digest.
    pub fn save(&self, store: &Store) -> Result<Digest> {
        let mut config = self.config.clone();
        let diff_ids: Vec<_> = self.layers.iter().map(|layer| layer.diff_id).collect();
        config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        config["created"] = CREATED.into();
        save_manifest(store, &store.put(sorted_json(&config)?.as_slice())?, &self.layers, &self.annotations)
    }

    /// The digest of the image that has these labels and annotations too. They win over its own.
    pub fn with_more(
        store: &Store,
        digest: Digest,
        labels: &BTreeMap<String, String>,
        annotations: &BTreeMap<String, String>,
    ) -> Result<Digest> {
        if labels.is_empty() && annotations.is_empty() {
            return Ok(digest);
        }
        let mut image = Self::read(store, &digest)?;
        if !labels.is_empty() {
            let mut all: BTreeMap<String, String> = image.setting("Labels");
            all.extend(labels.clone());
            image.set("Labels", json!(all));
        }
        image.annotations.extend(annotations.clone());
        image.save(store)
    }

    pub fn push(&mut self, layer: Layer, holds: &str) {
        // Tools pair history entries with layers, so a base without a history gets blanks.
        let mut history = self.config["history"].as_array().cloned().unwrap_or_default();
        let described = history.iter().filter(|entry| entry["empty_layer"] != true).count();
        history.extend((described..self.layers.len()).map(|_| json!({"created": CREATED})));
        history.push(json!({"created": CREATED, "created_by": format!("mlimg: {holds}")}));
        self.config["history"] = history.into();
        self.layers.push(layer);
    }

    /// The platform, the time and the run-time settings, with a line for each variable and label.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let mut all = BTreeMap::from([
            ("platform".to_owned(), self.platform()),
            ("created".to_owned(), plain(&self.config["created"])),
        ]);
        all.extend(self.environment().into_iter().map(|(name, value)| (format!("Env {name}"), value)));
        all.extend(self.annotations.iter().map(|(name, value)| (format!("annotation {name}"), value.clone())));
        let settings = self.config["config"].as_object().into_iter().flatten();
        for (key, value) in settings.filter(|(key, value)| *key != "Env" && !value.is_null()) {
            match value.as_object() {
                Some(table) => all.extend(table.iter().map(|(name, value)| (format!("{key} {name}"), plain(value)))),
                None => all.extend([(key.clone(), plain(value))]),
            }
        }
        all
    }

    /// What made each layer, as far as the history says.
    pub fn origins(&self) -> Vec<&str> {
        let history =
            self.config["history"].as_array().into_iter().flatten().filter(|entry| entry["empty_layer"] != true);
        history
            .map(|entry| entry["created_by"].as_str().unwrap_or_default())
            .chain(std::iter::repeat(""))
            .take(self.layers.len())
            .collect()
    }

    /// One of the run-time settings, such as `User` or `Cmd`.
    pub fn setting<T: serde::de::DeserializeOwned + Default>(&self, key: &str) -> T {
        serde_json::from_value(self.config["config"][key].clone()).unwrap_or_default()
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.config["config"][key] = value.into();
    }

    /// As in Docker, one empty word clears it.
    pub fn entry_point(&self) -> Vec<String> {
        Some(self.setting::<Vec<String>>("Entrypoint")).filter(|words| words != &[""]).unwrap_or_default()
    }

    /// What runs a line of commands.
    pub fn shell(&self) -> Vec<String> {
        self.setting::<Option<_>>("Shell").unwrap_or_else(|| ["/bin/sh", "-c"].map(str::to_owned).into())
    }

    /// In seconds since 1970.
    pub fn created(&self) -> Option<u64> {
        self.config["created"].as_str()?.parse::<jiff::Timestamp>().ok()?.as_second().try_into().ok()
    }

    /// The image's variables, with the `PATH` that runtimes supply where it has none.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let pairs: Vec<String> = self.setting("Env");
        let pairs = pairs.iter().filter_map(|pair| pair.split_once('='));
        [("PATH", DEFAULT_PATH)].into_iter().chain(pairs).map(|(name, value)| (name.into(), value.into())).collect()
    }

    pub fn set_variables(&mut self, variables: impl IntoIterator<Item = (String, String)>) {
        let mut all = self.environment();
        all.extend(variables);
        self.set("Env", all.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>());
    }

    pub fn platform(&self) -> String {
        let field = |key| self.config[key].as_str().unwrap_or("unknown");
        format!("{}/{}", field("os"), field("architecture"))
    }
}

fn read_manifest(store: &Store, digest: &Digest) -> Result<ImageManifest> {
    serde_json::from_slice(&store.read(digest)?).with_context(|| format!("{digest} is not an OCI or Docker 2 manifest"))
}

fn save_manifest(
    store: &Store,
    config: &Blob,
    layers: &[Layer],
    annotations: &BTreeMap<String, String>,
) -> Result<Digest> {
    let layers = layers.iter().map(|layer| {
        let media_type = match layer.compression {
            Compression::None => MediaType::ImageLayer,
            Compression::Gzip => MediaType::ImageLayerGzip,
            Compression::Zstd => MediaType::ImageLayerZstd,
            Compression::Loose => bail!("an image cannot have a loose layer"),
        };
        descriptor(media_type, &layer.blob)
    });
    let mut manifest = ImageManifestBuilder::default()
        .schema_version(2u32)
        .media_type(MediaType::ImageManifest)
        .config(descriptor(MediaType::ImageConfig, config)?)
        .layers(layers.collect::<Result<Vec<_>>>()?)
        .build()?;
    manifest.set_annotations((!annotations.is_empty()).then(|| annotations.clone().into_iter().collect()));
    Ok(store.put(sorted_json(&manifest)?.as_slice())?.digest)
}

fn compression_of(descriptor: &Descriptor) -> Result<Compression> {
    let media_type = descriptor.media_type().to_string();
    Ok(match media_type.rsplit(['.', '+']).next() {
        Some("gzip") => Compression::Gzip,
        Some("zstd") => Compression::Zstd,
        Some("tar") => Compression::None,
        _ => bail!("layers of type {media_type} are not supported"),
    })
}

fn descriptor(media_type: MediaType, blob: &Blob) -> Result<Descriptor> {
    Ok(Descriptor::new(media_type, blob.size, blob.digest.to_string().parse::<oci_spec::image::Digest>()?))
}

fn blob_of(descriptor: &Descriptor) -> Result<Blob> {
    Ok(Blob { digest: descriptor.digest().as_ref().parse()?, size: descriptor.size() })
}

/// oci-spec keeps its maps in hash order, which differs from run to run.
pub fn sorted_json(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut value = serde_json::to_value(value)?;
    value.sort_all_objects();
    Ok(serde_json::to_vec(&value)?)
}

pub fn config_digest(store: &Store, manifest: &Digest) -> Result<Digest> {
    Ok(blob_of(read_manifest(store, manifest)?.config())?.digest)
}

/// The config of a manifest, then its layers.
pub fn blobs_of(manifest: &[u8]) -> Result<Vec<Blob>> {
    let manifest: ImageManifest = serde_json::from_slice(manifest)?;
    [manifest.config()].into_iter().chain(manifest.layers()).map(blob_of).collect()
}

/// Of a manifest or an index. Only OCI's may leave it out.
pub fn media_type_of(content: &[u8]) -> Result<String> {
    let document: Value = serde_json::from_slice(content)?;
    Ok(document["mediaType"]
        .as_str()
        .unwrap_or(if document["manifests"].is_array() { INDEX_TYPE } else { MANIFEST_TYPE })
        .to_owned())
}

pub fn describe_manifest(content: &[u8]) -> Result<Value> {
    Ok(json!({"mediaType": media_type_of(content)?, "digest": Digest::of(content), "size": content.len()}))
}
