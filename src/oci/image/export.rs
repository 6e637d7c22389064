//! Writing an image as an OCI layout or an archive. The tag is written last.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use oci_spec::distribution::Reference;
use oci_spec::image::{ANNOTATION_REF_NAME, ImageIndex, MediaType};
use serde_json::json;

use super::early_copies::{EarlyCopies, copy_blob};
use super::local::tag_of;
use super::{FileForm, blob_of, descriptor, read_manifest, sorted_json};
use crate::oci::layer::{END_OF_ARCHIVE, Entry, Kind, padding};
use crate::platform::store::{Blob, Digest, PARALLEL_TRANSFERS, Store};
use crate::platform::{files, parallel};
use crate::report::{Problem, progress::Task};

const LAYOUT_MARKER: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;

pub fn export(store: &Store, digest: &Digest, name: &str, destination: &FileForm, early: &EarlyCopies) -> Result<()> {
    let image = Exported::new(store, digest)?;
    match destination {
        FileForm::Layout { folder, tag } => image.write_layout(folder, tag.as_deref().unwrap_or("latest"), early),
        // One archive serves both: Docker reads `manifest.json`, and the others `index.json`.
        FileForm::OciArchive(path) | FileForm::DockerArchive(path) => {
            files::write_atomically(path, |file| image.write_archive(file, Some(&format!("{name}:latest"))))
        }
    }
}

pub fn write_archive(store: &Store, digest: &Digest, tag: Option<&str>, file: &mut File) -> Result<()> {
    Exported::new(store, digest)?.write_archive(file, tag)
}

struct Exported<'a> {
    store: &'a Store,
    manifest: Blob,
    config: Blob,
    layers: Vec<Blob>,
}

fn blob_path(blob: &Blob) -> String {
    format!("blobs/sha256/{}", blob.digest.hex())
}

impl<'a> Exported<'a> {
    fn new(store: &'a Store, digest: &Digest) -> Result<Self> {
        let document = read_manifest(store, digest)?;
        store.gather(document.layers().iter().flat_map(blob_of))?;
        // First, since what has gone into a pipe cannot be taken back.
        parallel::map(PARALLEL_TRANSFERS, document.layers(), |layer| store.checked_path(&blob_of(layer)?.digest))?;
        Ok(Self {
            store,
            manifest: store.find(digest).context("the image has left the store")?,
            config: blob_of(document.config())?,
            layers: document.layers().iter().map(blob_of).collect::<Result<_>>()?,
        })
    }

    fn blobs(&self) -> BTreeMap<String, &Blob> {
        self.layers.iter().chain([&self.config, &self.manifest]).map(|blob| (blob_path(blob), blob)).collect()
    }

    fn index_json(&self, mut index: ImageIndex, tag: Option<&str>, name: Option<String>) -> Result<Vec<u8>> {
        let mut entry = descriptor(MediaType::ImageManifest, &self.manifest)?;
        let name = name.map(|name| ("io.containerd.image.name".to_owned(), name));
        entry.set_annotations(
            tag.map(|tag| [(ANNOTATION_REF_NAME.to_owned(), tag.to_owned())].into_iter().chain(name).collect()),
        );
        let others = index.manifests().iter().filter(|other| tag_of(other) != tag).cloned();
        index.set_manifests(others.chain([entry]).collect());
        index.set_media_type(Some(MediaType::ImageIndex));
        sorted_json(&index)
    }

    fn write_layout(&self, folder: &Path, tag: &str, early: &EarlyCopies) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        // Another build may be adding its own tag.
        let guard = File::open(folder)?;
        guard.lock()?;
        let (marker, index_path) = (folder.join("oci-layout"), folder.join("index.json"));
        if !marker.exists() && !files::list(folder).is_empty() {
            let problem = Problem::usage(format!("{} has other files, and is not an OCI layout", folder.display()));
            bail!(problem.hint("name a new or empty folder"));
        }
        files::write(&marker, LAYOUT_MARKER)?;
        fs_err::create_dir_all(folder.join("blobs/sha256"))?;
        let blobs = Vec::from_iter(self.blobs());
        parallel::map(PARALLEL_TRANSFERS, &blobs, |(path, blob)| self.copy(blob, &folder.join(path), early))?;
        let index = if index_path.exists() {
            ImageIndex::from_file(&index_path).with_context(|| format!("{} is damaged", index_path.display()))?
        } else {
            ImageIndex::default()
        };
        files::write(&index_path, self.index_json(index, Some(tag), None)?)
    }

    /// Never a hard link, through which a change to the layout would reach the store. The first release made those.
    fn copy(&self, blob: &Blob, path: &Path, early: &EarlyCopies) -> Result<()> {
        let is_alone = path.symlink_metadata().is_ok_and(|status| status.nlink() == 1);
        if early.put_at(&blob.digest, path)
            || (is_alone && Digest::of_file(path).is_ok_and(|found| found == blob.digest))
        {
            return Ok(());
        }
        files::write_atomically(path, |file| copy_blob(self.store, blob, file, &false.into()))
    }

    fn write_archive(&self, file: &mut File, tag: Option<&str>) -> Result<()> {
        let layers: Vec<_> = self.layers.iter().map(blob_path).collect();
        let docker = json!([{"Config": blob_path(&self.config), "RepoTags": tag.as_slice(), "Layers": layers}]);
        // containerd stores a name as it is written, and Docker looks there for the full one.
        let full_name = tag.map(str::parse::<Reference>).transpose()?.map(|reference| reference.whole());
        let documents = [
            ("oci-layout", LAYOUT_MARKER.to_vec()),
            ("index.json", self.index_json(ImageIndex::default(), tag, full_name)?),
            ("manifest.json", sorted_json(&docker)?),
        ];
        for (name, content) in documents {
            let size = content.len() as u64;
            file.write_all(
                &[&Entry::new(name, Kind::File { size }, 0o644).header(), &content, padding(size)].concat(),
            )?;
        }
        for folder in ["blobs", "blobs/sha256"] {
            file.write_all(&Entry::new(folder, Kind::Folder, 0o755).header())?;
        }
        let task = Task::start("Writing the archive", Some(self.blobs().values().map(|blob| blob.size).sum()));
        for (path, blob) in self.blobs() {
            file.write_all(&Entry::new(path, Kind::File { size: blob.size }, 0o644).header())?;
            task.advance(io::copy(&mut self.store.open_blob(&blob.digest)?, file)?);
            file.write_all(padding(blob.size))?;
        }
        Ok(file.write_all(&END_OF_ARCHIVE)?)
    }
}
