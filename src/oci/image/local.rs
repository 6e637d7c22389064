//! Reading images from OCI layouts, OCI archives and docker archives.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, ImageIndex};
use serde::Deserialize;

use super::{FileForm, Origin, blob_of, save_manifest};
use crate::oci::layer::{Compression, Layer, each_entry};
use crate::platform::files::plain;
use crate::platform::store::{Blob, Digest, Store};
use crate::report::{Problem, progress::Task};
use crate::text;

struct Local<'a> {
    store: &'a Store,
    top: Digest,
    /// An archive has none: opening it puts all its files into the store.
    blobs: Option<PathBuf>,
}

pub fn open_local<'a>(store: &'a Store, form: &FileForm) -> Result<impl Origin + use<'a>> {
    let (top, blobs) = match form {
        FileForm::Layout { folder, tag } => {
            let index = fs_err::read(folder.join("index.json"))?;
            (choose(store, &index, tag.as_deref())?, Some(folder.join("blobs/sha256")))
        }
        FileForm::OciArchive(path) => (choose(store, &Archive::import(store, path)?.read("index.json")?, None)?, None),
        FileForm::DockerArchive(path) => (Archive::import(store, path)?.docker_manifest()?, None),
    };
    Ok(Local { store, top, blobs })
}

impl Origin for Local<'_> {
    fn current(&self) -> Result<Digest> {
        Ok(self.top)
    }

    fn fetch_manifest(&self, digest: &Digest) -> Result<()> {
        let path = self.blobs.as_ref().map(|blobs| blobs.join(digest.hex())).filter(|path| path.exists());
        let Some(path) = path else {
            let problem = Problem::failed(format!("it does not hold {digest}"));
            bail!(problem.hint("if the image was changed on purpose, run `mlimg lock` again"));
        };
        let stored = self.store.put(fs_err::File::open(&path)?).context("cannot write to the store")?;
        if stored.digest != *digest {
            bail!("{} is damaged: its digest is {}", path.display(), stored.digest);
        }
        Ok(())
    }

    fn fetch_blob(&self, blob: &Blob) -> Result<()> {
        self.fetch_manifest(&blob.digest)
    }
}

pub(super) fn tag_of(entry: &Descriptor) -> Option<&str> {
    entry.annotations().as_ref()?.get(ANNOTATION_REF_NAME).map(String::as_str)
}

/// The entry of a layout's `index.json` with this tag, or its only image.
fn choose(store: &Store, index_json: &[u8], tag: Option<&str>) -> Result<Digest> {
    let index: ImageIndex = serde_json::from_slice(index_json).context("its index.json is not an OCI index")?;
    let entries = index.manifests();
    let tags: Vec<_> = entries.iter().filter_map(tag_of).collect();
    let entry = match (tag, entries.as_slice()) {
        (None, [only]) => Some(only),
        // Untagged entries are one image's platforms.
        (None, _) if tags.is_empty() => return Ok(store.put(index_json)?.digest),
        (Some(tag), _) if let Ok(digest) = tag.parse::<Digest>() => {
            let entry = entries.iter().find(|entry| blob_of(entry).is_ok_and(|blob| blob.digest == digest));
            Some(entry.ok_or_else(|| Problem::failed(format!("its index.json does not list {digest}")))?)
        }
        _ => entries.iter().find(|entry| tag_of(entry) == Some(tag.unwrap_or("latest"))),
    };
    let entry = entry.ok_or_else(|| {
        Problem::failed(format!("it has no image tagged `{}`", tag.unwrap_or("latest")))
            .hint(format!("add one of these as oci:DIR:TAG: {}", text::join(tags, ", ")))
    })?;
    Ok(blob_of(entry)?.digest)
}

struct Archive<'a> {
    store: &'a Store,
    files: BTreeMap<PathBuf, Blob>,
}

impl<'a> Archive<'a> {
    fn import(store: &'a Store, path: &Path) -> Result<Self> {
        let file = fs_err::File::open(path)?;
        let task = Task::start(&format!("Reading {}", path.display()), Some(file.metadata()?.len()));
        let mut files = BTreeMap::new();
        each_entry(task.watch(file), |entry| {
            let name = plain(&entry.path()?);
            // Docker links a layer that an image has twice to its first copy.
            let blob = match entry.link_name()? {
                Some(target) if entry.header().entry_type().is_hard_link() => files.get(&plain(&target)).copied(),
                Some(target) => files.get(&plain(&name.join("..").join(target))).copied(),
                None if entry.header().entry_type().is_file() => Some(store.put(entry)?),
                None => None,
            };
            files.extend(blob.map(|blob| (name, blob)));
            Ok(())
        })?;
        Ok(Self { store, files })
    }

    fn blob(&self, name: &str) -> Result<Blob> {
        self.files.get(&plain(Path::new(name))).copied().ok_or_else(|| anyhow!("it has no {name}"))
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.store.read(&self.blob(name)?.digest)
    }

    /// A docker archive has no manifest with digests, so one is made from its files as they are.
    fn docker_manifest(&self) -> Result<Digest> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            layers: Vec<String>,
        }
        let images: Vec<Saved> = serde_json::from_slice(&self.read("manifest.json")?)?;
        let [saved] = images.as_slice() else {
            bail!(Problem::failed(format!("it holds {} images", images.len())).hint("save one image to an archive"));
        };
        let config: serde_json::Value = serde_json::from_slice(&self.read(&saved.config)?)?;
        let diff_ids: Vec<Digest> = serde_json::from_value(config["rootfs"]["diff_ids"].clone())?;
        let layers = saved.layers.iter().zip(diff_ids).map(|(name, diff_id)| {
            // A link may come before its target in the tar.
            let blob = self.blob(name).or_else(|error| self.store.find(&diff_id).ok_or(error))?;
            let mut start = Vec::new();
            self.store.open_blob(&blob.digest)?.take(4).read_to_end(&mut start)?;
            Ok(Layer { blob, diff_id, compression: Compression::sniff(&start), is_own: false })
        });
        save_manifest(self.store, &self.blob(&saved.config)?, &layers.collect::<Result<Vec<_>>>()?, &Default::default())
    }
}
