//! The `.git` that `ADD --keep-git-dir` leaves: one commit, with HEAD detached at it, as BuildKit has it.
//!
//! git's own would differ by its version, and by how the server packed the objects. So each file is written here.

use std::io::{BufRead, Read, Seek, Write};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

use super::Remote;
use super::files::{Item, Packer};

/// The branch or the tag that led to a commit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitRef {
    pub name: String,
    /// The commit, or an annotated tag of it.
    pub object: String,
}

impl GitRef {
    /// What `rev` means in the output of `git ls-remote --symref`, by git's order of precedence.
    pub(super) fn listed(listing: &str, rev: &str) -> Option<Self> {
        let lines = || listing.lines().filter_map(|line| line.split_once('\t'));
        let of_head = lines().find_map(|(left, _)| left.strip_prefix("ref: ")).filter(|_| rev == "HEAD");
        ["", "refs/", "refs/tags/", "refs/heads/"].into_iter().find_map(|start| {
            let (object, name) =
                lines().find(|(left, name)| !left.starts_with("ref: ") && *name == format!("{start}{rev}"))?;
            Some(Self { name: of_head.unwrap_or(name).to_owned(), object: object.to_owned() })
        })
    }
}

/// A line of `git ls-tree -r`.
pub(super) struct Tracked<'a> {
    pub mode: &'a str,
    pub object: &'a str,
    pub path: &'a str,
}

pub(super) struct GitFolder<'a> {
    /// Its own path, which for a submodule is inside its parent's.
    pub place: &'a str,
    /// That of the files, which is empty or ends with a slash.
    pub work_tree: &'a str,
    pub remote: &'a Remote,
    pub commit: &'a str,
    pub git_ref: Option<&'a GitRef>,
    /// The name and the address of each that is checked out.
    pub submodules: &'a [(String, Remote)],
}

impl GitFolder<'_> {
    /// `objects` is the output of `git cat-file --batch`.
    pub fn write(&self, tracked: &[Tracked], objects: impl BufRead, packer: &mut Packer) -> Result<()> {
        let Self { place, work_tree, commit, .. } = self;
        let mut add = |name: &str, content: &[u8]| packer.file(&format!("{place}/{name}"), false, content);
        add("HEAD", format!("{commit}\n").as_bytes())?;
        add("shallow", format!("{commit}\n").as_bytes())?;
        add("config", self.config().as_bytes())?;
        add("index", &index(tracked)?)?;
        if let Some(GitRef { name, object }) = self.git_ref.filter(|git_ref| git_ref.name != "HEAD") {
            add("packed-refs", format!("{object} {name}\n").as_bytes())?;
        }
        if !work_tree.is_empty() {
            let pointer = format!("gitdir: {}{place}\n", up_from(work_tree));
            packer.file(&format!("{work_tree}.git"), false, pointer.as_bytes())?;
        }
        for folder in ["hooks", "refs/heads", "refs/tags"] {
            packer.files.0.insert(format!("{place}/{folder}"), Item::Folder);
        }
        self.write_objects(objects, packer)
    }

    fn config(&self) -> String {
        let mut config = String::from("[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tbare = false\n");
        if !self.work_tree.is_empty() {
            config += &format!("\tworktree = {}\n", quoted(&(up_from(self.place) + self.work_tree)));
        }
        let origin = quoted(&self.remote.to_string());
        config += &format!("[remote \"origin\"]\n\turl = {origin}\n\tfetch = +refs/heads/*:refs/remotes/origin/*\n");
        for (name, remote) in self.submodules {
            config +=
                &format!("[submodule {}]\n\tactive = true\n\turl = {}\n", quoted(name), quoted(&remote.to_string()));
        }
        config
    }

    fn write_objects(&self, mut objects: impl BufRead, packer: &mut Packer) -> Result<()> {
        let mut loose = tempfile::tempfile()?;
        loop {
            let mut header = String::new();
            if objects.read_line(&mut header)? == 0 {
                return Ok(());
            }
            let broken = || format!("git lacks an object: {header}");
            let (id, kind_and_size) = header.trim_end().split_once(' ').with_context(broken)?;
            let size = kind_and_size.rsplit(' ').next().and_then(|size| size.parse().ok()).with_context(broken)?;

            loose.set_len(0)?;
            loose.rewind()?;
            let mut encoder = flate2::write::ZlibEncoder::new(&loose, flate2::Compression::fast());
            encoder.write_all(format!("{kind_and_size}\0").as_bytes())?;
            std::io::copy(&mut (&mut objects).take(size), &mut encoder)?;
            encoder.finish()?;
            objects.read_exact(&mut [0])?;

            loose.rewind()?;
            packer.file(&format!("{}/objects/{}/{}", self.place, &id[..2], &id[2..]), false, &loose)?;
        }
    }
}

fn up_from(folder: &str) -> String {
    "../".repeat(folder.split_terminator('/').count())
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

/// In version 2, with no times or sizes, so that git looks at the contents once.
fn index(tracked: &[Tracked]) -> Result<Vec<u8>> {
    let mut bytes = [b"DIRC".as_slice(), &2_u32.to_be_bytes(), &u32::try_from(tracked.len())?.to_be_bytes()].concat();
    for Tracked { mode, object, path } in tracked {
        let mut entry = vec![0; 24];
        entry.extend(u32::from_str_radix(mode, 8)?.to_be_bytes());
        entry.extend([0; 12]);
        for digits in object.as_bytes().chunks(2) {
            entry.push(u8::from_str_radix(str::from_utf8(digits)?, 16)?);
        }
        entry.extend(u16::try_from(path.len().min(0xfff))?.to_be_bytes());
        entry.extend(path.as_bytes());
        entry.resize((entry.len() + 1).next_multiple_of(8), 0);
        bytes.extend(entry);
    }
    let sum = Sha1::digest(&bytes);
    bytes.extend(sum);
    Ok(bytes)
}
