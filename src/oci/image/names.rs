//! The names of built images. Every `init` calls its image `app`, so a name belongs to a project's folder.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::platform::store::key;
use crate::platform::store::{Digest, Store};
use crate::report::Problem;
use crate::text;

/// The kinds of memo that name an image. The first release wrote the last two, with no folder to a name.
pub const NAMING: [&str; 4] = ["named", "latest", "name", "last"];

#[derive(Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    /// Its second name, if the first is only `app` or `dockerfile`.
    #[serde(default)]
    pub project: Option<String>,
    /// The lock's.
    pub folder: String,
    built_from: String,
    pub digest: Digest,
    pub time: SystemTime,
}

key! {
    struct ImageNamed<'a>: "named" => Named { name: &'a str, folder: &'a str }
}
key! {
    struct LatestImage: "latest" => Digest { folder: String }
}
key! {
    struct ImageBefore: "before" => Digest { image: Digest }
}
key! {
    pub struct NamedByFirstRelease<'a>: "name" => Digest { name: &'a str }
}
key! {
    struct LatestOfFirstRelease: "last" => Digest { folder: String }
}

fn key(folder: &Path) -> Result<String> {
    Ok(fs_err::canonicalize(Path::new(".").join(folder))?.to_string_lossy().into_owned())
}

/// `folder` is the lock's.
pub fn give(store: &Store, name: &str, project: Option<String>, folder: &Path, digest: Digest) -> Result<()> {
    let (folder, built_from) = (key(folder)?, key(Path::new("."))?);
    let named = Named { name: name.into(), project, folder, built_from, digest, time: SystemTime::now() };
    store.remember(&ImageNamed { name, folder: &named.folder }, &named)
}

/// The newest first.
pub fn all(store: &Store) -> Vec<Named> {
    let mut all = store.recall_all::<ImageNamed>();
    all.sort_by_key(|named| std::cmp::Reverse(named.time));
    all
}

pub fn project_of(store: &Store, image: Digest) -> Option<String> {
    all(store).into_iter().find(|named| named.digest == image)?.project
}

/// The image of this name that was built in or from `folder`.
pub fn in_folder(store: &Store, name: &str, folder: &Path) -> Result<Option<Digest>> {
    let (all, folder) = (all(store), key(folder)?);
    let is_named = |named: &&Named| named.name == name;
    let own = all.iter().filter(is_named).find(|named| named.folder == folder);
    Ok(own.or_else(|| all.iter().filter(is_named).find(|named| named.built_from == folder)).map(|named| named.digest))
}

/// That of the nearest project around `folder`, or else the only one.
pub fn seen_from(store: &Store, name: &str, folder: &Path) -> Result<Option<Digest>> {
    let all: Vec<_> = all(store).into_iter().filter(|named| named.name == name).collect();
    if all.is_empty() {
        return Ok(store.recall(&NamedByFirstRelease { name }));
    }
    for around in Path::new(&key(folder)?).ancestors() {
        if let Some(digest) = in_folder(store, name, around)? {
            return Ok(Some(digest));
        }
    }
    only_one(name, &all)
}

/// The newest image that has `name` as its project's. No base is looked for so, as a folder may be called `python`.
pub fn of_project(store: &Store, name: &str, folder: &Path) -> Result<Option<Digest>> {
    let folder = key(folder)?;
    let all = Vec::from_iter(all(store).into_iter().filter(|named| named.project.as_deref() == Some(name)));
    let is_around =
        |named: &&Named| [&named.folder, &named.built_from].iter().any(|own| Path::new(&folder).starts_with(own));
    if let Some(own) = all.iter().find(is_around) {
        return Ok(Some(own.digest));
    }
    only_one(name, &all)
}

fn only_one(name: &str, all: &[Named]) -> Result<Option<Digest>> {
    let Some(newest) = all.first() else { return Ok(None) };
    if all.iter().any(|named| named.digest != newest.digest) {
        let folders: Vec<_> = all.iter().map(|named| &named.folder).collect();
        let problem = Problem::usage(format!("`{name}` names different images in {}", text::some_of(&folders, 4)));
        bail!(problem.hint("run this in the project's folder, or name its lock"));
    }
    Ok(Some(newest.digest))
}

/// Makes `digest` what a command with no image means in this folder.
pub fn set_latest(store: &Store, digest: &Digest) -> Result<()> {
    let latest = LatestImage { folder: key(Path::new("."))? };
    if let Some(earlier) = store.recall(&latest).filter(|earlier| earlier != digest) {
        store.remember(&ImageBefore { image: *digest }, &earlier)?;
    }
    store.remember(&latest, digest)
}

/// The one that was the latest of its folder until `image` was built.
pub fn before(store: &Store, image: Digest) -> Option<Digest> {
    store.recall(&ImageBefore { image })
}

pub fn latest(store: &Store) -> Result<Option<Digest>> {
    Ok(store.recall(&LatestImage { folder: key(Path::new("."))? }).or(last_of_first_release(store)?))
}

pub fn last_of_first_release(store: &Store) -> Result<Option<Digest>> {
    Ok(store.recall(&LatestOfFirstRelease { folder: key(Path::new("."))? }))
}
