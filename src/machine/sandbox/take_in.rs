//! Hashes the files of a folder on all cores, and packs those whose contents the store lacks.

use std::collections::{HashMap, HashSet};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::changes::{describe, real_owner_at};
use super::deletions::is_deleted;
use super::forbidden::{Forbidden, Search};
use super::trust::LARGEST_BUNDLE;
use crate::oci::layer::{Entry, Fingerprint, FinishedPack, Inode, Item, Kind, Loose, Pack, whiteout};
use crate::platform::store::Digest;
use crate::platform::{held, parallel};

/// The files that [`Intake::run`] leaves in its `results`: an index, and a list of [`FinishedPack`].
pub const INDEX: &str = "index";
pub const PACKS: &str = "packs.json";

#[derive(Serialize, Deserialize)]
pub struct Intake {
    pub folder: PathBuf,
    /// What is left out of it, with all that is below.
    pub skip: Vec<PathBuf>,
    /// The contents that need no packing.
    pub known: Vec<Fingerprint>,
    /// The same for whole downloads, whose checksums are not at hand.
    pub downloads: Vec<Digest>,
    /// What its large files may not hold.
    pub forbidden: Vec<Forbidden>,
    pub results: PathBuf,
    pub workers: usize,
}

/// Whether what is forbidden is looked for in such a file while it is hashed, which spares reading it twice. A smaller
/// one is searched as it is captured, since the proxy's certificate may have to be taken out of it.
pub fn is_searched_at_intake(size: u64) -> bool {
    size > LARGEST_BUNDLE
}

impl Intake {
    pub fn run(&self) -> Result<()> {
        let mut loose = self.walk()?;
        let with_content = loose.items.values().filter(|item| item.entry.size() > 0);
        let files = HashMap::<_, _>::from_iter(with_content.filter_map(|item| Some((item.inode?, &item.entry))));
        let mut files = Vec::from_iter(files);
        // The largest first, so that no worker is left with one at the end.
        files.sort_by_key(|(_, entry)| (std::cmp::Reverse(entry.size()), &entry.path));

        let packs = (0..self.workers.max(1)).map(|number| Pack::create(&self.results.join(format!("pack-{number}"))));
        let idle_packs = Mutex::new(packs.collect::<Result<Vec<_>>>()?);
        let known = Mutex::new(HashSet::<_>::from_iter(self.known.iter().copied()));
        let downloads = HashSet::<_>::from_iter(&self.downloads);
        let take = |(inode, entry): &(Inode, &Entry)| {
            let open = || fs_err::File::open(self.folder.join(&entry.path));
            let mut search = Search::new(if is_searched_at_intake(entry.size()) { &self.forbidden } else { &[] });
            let content = Fingerprint::of(Fingerprint::buffered(open()?, entry.size()), |it| search.write_all(it))?;
            if let Some(found) = search.found {
                bail!(found.refusal(&format!("/{}", entry.path.display())));
            }
            if !downloads.contains(&content.sha256) && held(&known).insert(content) {
                let mut pack = held(&idle_packs).pop().expect("each worker has a pack");
                let added = open().map_err(Into::into).and_then(|file| pack.add(file, content.size));
                held(&idle_packs).push(pack);
                added?;
            }
            Ok((*inode, content))
        };
        let contents: HashMap<_, _> = parallel::map(self.workers, &files, take)?.into_iter().collect();
        for item in loose.items.values_mut() {
            item.content = item.inode.and_then(|inode| contents.get(&inode).copied());
        }

        let packs: Vec<FinishedPack> = held(&idle_packs).drain(..).map(Pack::finish).collect::<Result<_>>()?;
        fs_err::write(self.results.join(PACKS), serde_json::to_vec(&packs)?)?;
        let mut index = BufWriter::with_capacity(1 << 18, fs_err::File::create(self.results.join(INDEX))?);
        loose.write_index(&mut index)?;
        Ok(index.flush()?)
    }

    fn walk(&self) -> Result<Loose> {
        let mut loose = Loose::default();
        let is_taken = |path: &Path| whiteout(path).is_none() && !self.skip.iter().any(|skipped| skipped == path);
        for found in walkdir::WalkDir::new(&self.folder).min_depth(1).into_iter().filter_entry(|it| is_taken(it.path()))
        {
            let found = found?;
            let path = found.path().strip_prefix(&self.folder)?;
            let status = found.path().symlink_metadata()?;
            if is_deleted(found.path(), &status) {
                loose.add(Item::without_content(Entry::whiteout(path)));
            } else if let Some(entry) = describe(&self.folder, path)? {
                let (uid, gid) = real_owner_at(found.path()).unwrap_or((entry.uid, entry.gid));
                let inode = matches!(entry.kind, Kind::File { .. }).then(|| (status.dev(), status.ino()));
                let entry = Entry { mtime: status.mtime().try_into().unwrap_or(0), ..entry.owned_by(uid, gid) };
                loose.add(Item { entry, content: None, inode });
            }
        }
        Ok(loose)
    }
}
