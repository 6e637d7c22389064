//! Bringing an image into the store, wherever it comes from.

use anyhow::{Result, bail};
use oci_spec::image::ImageIndex;

use super::{Image, Platform, blob_of, read_manifest};
use crate::platform::parallel;
use crate::platform::store::{Blob, Digest, PARALLEL_TRANSFERS, Store};
use crate::report::Problem;
use crate::text;

/// A registry, a layout or an archive. Each method puts what it names into the store, checked.
pub trait Origin: Sync {
    /// The manifest or index that the name leads to now.
    fn current(&self) -> Result<Digest>;
    fn fetch_manifest(&self, digest: &Digest) -> Result<()>;
    fn fetch_blob(&self, blob: &Blob) -> Result<()>;
}

/// Follows indexes from `digest` down to the manifest for `platform`.
pub fn select_platform(store: &Store, origin: &dyn Origin, digest: &Digest, platform: Platform) -> Result<Digest> {
    if store.find(digest).is_none() {
        origin.fetch_manifest(digest)?;
    }
    let Ok(index) = serde_json::from_slice::<ImageIndex>(&store.read(digest)?) else { return Ok(*digest) };
    let offered = |entry: &oci_spec::image::Descriptor| {
        entry.platform().as_ref().map(|offered| format!("{}/{}", offered.os(), offered.architecture()))
    };
    let entries = index.manifests();
    let exact = entries.iter().find(|entry| offered(entry) == Some(platform.to_string()));
    let Some(chosen) = exact.or_else(|| entries.iter().find(|entry| offered(entry).is_none())) else {
        let offered = text::join(entries.iter().filter_map(offered), ", ");
        bail!(Problem::failed(format!("it has no {platform} image, only {offered}")).hint("set `platform` in [image]"));
    };
    select_platform(store, origin, &blob_of(chosen)?.digest, platform)
}

/// Fetches what the store lacks of the image with this manifest.
pub fn pull(store: &Store, origin: &dyn Origin, digest: &Digest) -> Result<Image> {
    if store.find(digest).is_none() {
        origin.fetch_manifest(digest)?;
    }
    let fetch = |blob: &Blob| if store.has(blob) { Ok(()) } else { origin.fetch_blob(blob) };
    fetch(&blob_of(read_manifest(store, digest)?.config())?)?;
    let image = Image::read(store, digest)?;
    parallel::map(PARALLEL_TRANSFERS, &image.layers, |layer| fetch(&layer.blob))?;
    Ok(image)
}
