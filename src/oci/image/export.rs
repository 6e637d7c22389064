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
use super::{FileForm, blob_of, blobs_of, descriptor, sorted_json};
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
            files::write_atomically(path, |file| image.write_archive(file, &[format!("{name}:latest")]))
        }
    }
}

/// `digest` is that of a manifest, or of an index. Each of the `names` has its tag.
pub fn write_archive(store: &Store, digest: &Digest, names: &[String], file: &mut File) -> Result<()> {
    Exported::new(store, digest)?.write_archive(file, names)
}

struct Exported<'a> {
    store: &'a Store,
    /// The manifest, or the index.
    top: Blob,
    is_index: bool,
    /// For each image: its manifest, its config, and then its layers.
    images: Vec<Vec<Blob>>,
}

fn blob_path(blob: &Blob) -> String {
    format!("blobs/sha256/{}", blob.digest.hex())
}

impl<'a> Exported<'a> {
    fn new(store: &'a Store, digest: &Digest) -> Result<Self> {
        let top = store.find(digest).context("the image has left the store")?;
        let index = serde_json::from_slice::<ImageIndex>(&store.read(digest)?).ok();
        let manifests =
            index.as_ref().map_or(Ok(vec![top]), |index| index.manifests().iter().map(blob_of).collect())?;
        let with_parts = |manifest: Blob| Ok([vec![manifest], blobs_of(&store.read(&manifest.digest)?)?].concat());
        let images = manifests.into_iter().map(with_parts).collect::<Result<Vec<_>>>()?;
        let all = images.concat();
        store.gather(all.iter().copied())?;
        // First, since what has gone into a pipe cannot be taken back.
        parallel::map(PARALLEL_TRANSFERS, &all, |blob| store.checked_path(&blob.digest))?;
        Ok(Self { store, top, is_index: index.is_some(), images })
    }

    fn blobs(&self) -> BTreeMap<String, &Blob> {
        self.images.iter().flatten().chain([&self.top]).map(|blob| (blob_path(blob), blob)).collect()
    }

    /// Puts it into `index`, in the place of what has that tag.
    fn list_in(&self, index: &mut ImageIndex, tag: Option<&str>, name: Option<String>) -> Result<()> {
        let kind = if self.is_index { MediaType::ImageIndex } else { MediaType::ImageManifest };
        let mut entry = descriptor(kind, &self.top)?;
        let name = name.map(|name| ("io.containerd.image.name".to_owned(), name));
        entry.set_annotations(
            tag.map(|tag| [(ANNOTATION_REF_NAME.to_owned(), tag.to_owned())].into_iter().chain(name).collect()),
        );
        let others = index.manifests().iter().filter(|other| tag_of(other) != tag).cloned();
        index.set_manifests(others.chain([entry]).collect());
        index.set_media_type(Some(MediaType::ImageIndex));
        Ok(())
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
        let mut index = if index_path.exists() {
            ImageIndex::from_file(&index_path).with_context(|| format!("{} is damaged", index_path.display()))?
        } else {
            ImageIndex::default()
        };
        self.list_in(&mut index, Some(tag), None)?;
        files::write(&index_path, sorted_json(&index)?)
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

    fn write_archive(&self, file: &mut File, names: &[String]) -> Result<()> {
        let mut index = ImageIndex::default();
        for name in names {
            // containerd stores a name as it is written, and Docker looks there for the full one.
            self.list_in(&mut index, Some(name), Some(name.parse::<Reference>()?.whole()))?;
        }
        if names.is_empty() {
            self.list_in(&mut index, None, None)?;
        }
        let mut documents = vec![("oci-layout", LAYOUT_MARKER.to_vec()), ("index.json", sorted_json(&index)?)];
        if let [only] = &self.images[..]
            && let [_manifest, config, layers @ ..] = &only[..]
        {
            let layers = Vec::from_iter(layers.iter().map(blob_path));
            let docker = json!([{"Config": blob_path(config), "RepoTags": names, "Layers": layers}]);
            documents.push(("manifest.json", sorted_json(&docker)?));
        }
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
