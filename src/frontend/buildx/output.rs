//! `--output`: where an image goes, and in which form.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use oci_spec::distribution::Reference;

use super::entry::Entry;
use crate::documents::manifest::Codec;
use crate::oci::image::Platform;

/// Whatever their values, mlimg's image has the same files, and is in the same places.
const WITHOUT_EFFECT: &str = "buildinfo buildinfo-attrs dangling-name-prefix name-canonical oci-artifact \
                              registry.insecure rewrite-timestamp store unpack";
const OF_IMAGES: &str = "compression compression-level force-compression name oci-mediatypes";

pub struct Output {
    pub destination: Destination,
    /// Each is an image's name, with its tag.
    pub names: Vec<String>,
    pub compression: Codec,
    /// Whether the base's layers are to have that compression too.
    pub is_forced: bool,
    pub annotations: Annotations,
}

#[derive(PartialEq)]
pub enum Destination {
    /// Docker's engine, if one answers.
    EngineIfAny,
    Engine,
    Registry {
        is_by_digest: bool,
    },
    DockerArchive(PathBuf),
    OciArchive(PathBuf),
    Layout(PathBuf),
    /// The image's files. With `is_split`, each platform's are in a folder of their own.
    Folder {
        path: PathBuf,
        is_split: Option<bool>,
    },
    Tar {
        path: PathBuf,
        is_split: Option<bool>,
    },
    Nowhere,
}

#[derive(Clone, Default)]
pub struct Annotations {
    pub of_index: BTreeMap<String, String>,
    /// Each with the one platform that it is for, if there is one.
    of_manifests: Vec<(Option<Platform>, String, String)>,
}

impl Annotations {
    /// Each is `[LEVEL,…:]KEY=VALUE`. `usual` is the level of one that names none.
    pub fn parse(texts: &[String], usual: &str) -> Result<Self> {
        let mut all = Self::default();
        for text in texts.iter().filter(|text| !text.is_empty()) {
            let (place, value) =
                text.split_once('=').with_context(|| format!("the annotation `{text}` has no value"))?;
            let (levels, key) = place.split_once(':').unwrap_or((usual, place));
            levels.split(',').try_for_each(|level| all.add(level, key, value))?;
        }
        Ok(all)
    }

    fn add(&mut self, level: &str, key: &str, value: &str) -> Result<()> {
        let (level, platform) =
            level.split_once('[').map_or((level, None), |(level, rest)| (level, rest.strip_suffix(']')));
        match level {
            "index" => drop(self.of_index.insert(key.into(), value.into())),
            "" | "manifest" => {
                self.of_manifests.push((platform.map(Platform::spelled).transpose()?, key.into(), value.into()))
            }
            other => bail!("mlimg annotates a `manifest` and an `index`, and no `{other}`"),
        }
        Ok(())
    }

    pub fn has_any_of_manifests(&self) -> bool {
        !self.of_manifests.is_empty()
    }

    pub fn of_manifest(&self, platform: Platform) -> BTreeMap<String, String> {
        let own = self.of_manifests.iter().filter(|(only, ..)| only.is_none_or(|only| only == platform));
        own.map(|(_, key, value)| (key.clone(), value.clone())).collect()
    }
}

fn with_tag(name: &str) -> Result<String> {
    let reference = name.parse::<Reference>().ok().filter(|reference| reference.digest().is_none());
    reference
        .with_context(|| format!("`{name}` is not an image's name, which is NAME[:TAG] with NAME in lower case"))?;
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    Ok(if has_tag { name.to_owned() } else { format!("{name}:latest") })
}

impl Output {
    /// `tags` and `annotations` are the target's.
    pub fn parse(entry: &Entry, tags: &[String], annotations: &Annotations) -> Result<Self> {
        let (destination, own_keys) = destination_of(entry)?;
        let mut annotations = annotations.clone();
        for (key, value) in &entry.0 {
            if let Some((level, name)) = key.strip_prefix("annotation").and_then(|rest| rest.split_once('.')) {
                annotations.add(level.trim_start_matches('-'), name, value)?;
                continue;
            }
            let mut known = ["type", own_keys, OF_IMAGES, WITHOUT_EFFECT].into_iter().flat_map(str::split_whitespace);
            ensure!(known.any(|known| known == key), "mlimg cannot honour its `{key}`");
        }
        ensure!(entry.switch("oci-mediatypes")? != Some(false), "mlimg writes only OCI's media types");
        let compression = match entry.get("compression").unwrap_or("gzip") {
            "gzip" => Codec::Gzip,
            "zstd" => Codec::Zstd,
            other => bail!("mlimg compresses with gzip or zstd, and cannot honour `compression={other}`"),
        };
        let own_level = if compression == Codec::Zstd { "3" } else { "6" };
        if entry.get("compression-level").is_some_and(|level| level != own_level) {
            tracing::warn!("the layers have the compression level {own_level}, so that they are the same everywhere");
        }
        // As in buildx, --tag wins.
        let stated = entry.get("name").into_iter().flat_map(|names| names.split(',')).filter(|_| tags.is_empty());
        let names = tags.iter().map(String::as_str).chain(stated).map(with_tag).collect::<Result<Vec<_>>>()?;
        let needs_a_name = matches!(destination, Destination::Registry { .. });
        ensure!(!needs_a_name || !names.is_empty(), "a push needs a --tag, or a `name`");
        let is_forced = entry.switch("force-compression")? == Some(true);
        Ok(Self { destination, names, compression, is_forced, annotations })
    }
}

/// With the keys that it has taken.
fn destination_of(entry: &Entry) -> Result<(Destination, &'static str)> {
    let file = || PathBuf::from(entry.get("dest").filter(|path| *path != "-").unwrap_or("/dev/stdout"));
    let folder =
        || entry.get("dest").filter(|path| *path != "-").map(PathBuf::from).context("it needs a folder as `dest`");
    let is_split = entry.switch("platform-split")?;
    let is_a_folder = entry.switch("tar")? == Some(false);
    Ok(match entry.kind() {
        kind @ ("image" | "moby" | "registry") => {
            let is_by_digest = entry.switch("push-by-digest")? == Some(true);
            let pushes = kind == "registry" || entry.switch("push")? == Some(true);
            (
                if pushes { Destination::Registry { is_by_digest } } else { Destination::EngineIfAny },
                "push push-by-digest",
            )
        }
        "docker" if entry.get("dest").is_none() => (Destination::Engine, ""),
        "docker" if !is_a_folder => (Destination::DockerArchive(file()), "dest tar"),
        "oci" if !is_a_folder => (Destination::OciArchive(file()), "dest tar"),
        "oci" => (Destination::Layout(folder()?), "dest tar"),
        "local" => (Destination::Folder { path: folder()?, is_split }, "dest platform-split"),
        "tar" => (Destination::Tar { path: file(), is_split }, "dest platform-split"),
        "cacheonly" => (Destination::Nowhere, ""),
        _ => bail!("mlimg has no such output"),
    })
}
