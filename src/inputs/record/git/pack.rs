//! Writes a pack's objects in an order and with deltas that follow from those objects alone.
//!
//! This machine's git only reads them, so its version does not show in the bytes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};
use tempfile::TempDir;

use super::delta;
use crate::packages::source::git_command::{git, run};
use crate::platform::store::Store;
use crate::text;

/// As git's own default.
const LONGEST_CHAIN: usize = 50;
const LARGEST_WITH_DELTA: usize = 32 << 20;
const DELTA_BY_OFFSET: u8 = 6;

/// With the numbers that a pack has for them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Commit = 1,
    Tree = 2,
    Blob = 3,
    Tag = 4,
}

struct Object {
    id: String,
    kind: Kind,
    size: usize,
}

pub struct Pack {
    repository: TempDir,
    /// By their IDs.
    objects: Vec<Object>,
}

/// The object before the one that is being written.
struct Previous {
    kind: Kind,
    content: Vec<u8>,
    offset: usize,
    /// How many deltas lead to it.
    depth: usize,
}

fn git_in(repository: &TempDir) -> Command {
    let mut command = git(repository.path());
    command.args(["--git-dir=.", "--no-replace-objects"]);
    command
}

impl Pack {
    pub fn index(store: &Store, file: File) -> Result<Self> {
        let repository = store.temporary_folder()?;
        run(git(repository.path()).args(["init", "--quiet", "--bare", "--template=", "--object-format=sha1"]))?;
        run(git_in(&repository).args(["index-pack", "--stdin"]).stdin(file))?;
        let listing = run(git_in(&repository).args(["cat-file", "--batch-all-objects", "--batch-check"]))?;
        let object = |line: &str| {
            let [id, kind, size] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
            let kind = match kind {
                "commit" => Kind::Commit,
                "tree" => Kind::Tree,
                "blob" => Kind::Blob,
                _ => Kind::Tag,
            };
            Some(Object { id: id.to_owned(), kind, size: size.parse().ok()? })
        };
        let objects = String::from_utf8(listing)?.lines().map(object).collect::<Option<_>>();
        Ok(Self { repository, objects: objects.context("cannot understand git's list of objects")? })
    }

    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.objects.iter().filter(|object| object.kind == Kind::Tag).map(|object| object.id.as_str())
    }

    pub fn retain_tags(&mut self, stays: impl Fn(&str) -> bool) {
        self.objects.retain(|object| object.kind != Kind::Tag || stays(&object.id));
    }

    pub fn write(&self, mut output: impl Write) -> Result<()> {
        // The versions of one file follow each other, so each is a small delta from the one before.
        let paths = self.paths()?;
        let mut ordered = Vec::from_iter(&self.objects);
        ordered.sort_by_key(|object| (object.kind, paths.get(&object.id), Reverse(object.size), &object.id));

        let header = [*b"PACK", 2u32.to_be_bytes(), u32::try_from(ordered.len())?.to_be_bytes()].concat();
        output.write_all(&header)?;
        let mut checksum = Sha1::new_with_prefix(&header);
        let mut offset = header.len();
        let mut previous = None;
        self.read(&ordered, |object, content| {
            let (entry, depth) = entry_of(object.kind, &content, offset, previous.as_ref())?;
            output.write_all(&entry)?;
            checksum.update(&entry);
            previous = Some(Previous { kind: object.kind, content, offset, depth });
            offset += entry.len();
            Ok(())
        })?;
        output.write_all(&checksum.finalize())?;
        Ok(output.flush()?)
    }

    /// For each object that a tree has, its name there and the names of the folders above, the innermost first.
    fn paths(&self) -> Result<HashMap<String, Vec<u8>>> {
        let trees = Vec::from_iter(self.objects.iter().filter(|object| object.kind == Kind::Tree));
        let mut places: HashMap<String, (Vec<u8>, String)> = HashMap::new();
        let mut seen = std::collections::HashSet::new();
        self.read(&trees, |tree, content| {
            for (name, id) in entries_of(&content).filter(|(_, id)| seen.insert(*id)) {
                places.insert(text::hex(&id), (name.to_vec(), tree.id.clone()));
            }
            Ok(())
        })?;
        let path_of = |id: &String| {
            let upwards = std::iter::successors(places.get(id), |(_, parent)| places.get(parent));
            upwards.map(|(name, _)| name.as_slice()).collect::<Vec<_>>().join(&b'/')
        };
        Ok(places.keys().map(|id| (id.clone(), path_of(id))).collect())
    }

    fn read(&self, objects: &[&Object], mut visit: impl FnMut(&Object, Vec<u8>) -> Result<()>) -> Result<()> {
        let list = self.repository.path().join("wanted");
        fs_err::write(&list, objects.iter().map(|object| format!("{}\n", object.id)).collect::<String>())?;
        let mut command = git_in(&self.repository);
        command.args(["cat-file", "--batch", "--buffer"]).stdin(File::open(list)?).stdout(Stdio::piped());
        let mut reader = command.spawn()?;
        let mut answers = BufReader::with_capacity(1 << 17, reader.stdout.take().context("git has no pipe")?);
        let result = objects.iter().try_for_each(|object| {
            // Each comes between a line that describes it and a line end.
            answers.skip_until(b'\n')?;
            let mut content = vec![0; object.size];
            answers.read_exact(&mut content)?;
            answers.read_exact(&mut [0])?;
            visit(object, content)
        });
        drop(answers);
        reader.wait()?;
        result
    }
}

/// A tree has a mode, a space, a name, a zero and an ID for each.
fn entries_of(mut tree: &[u8]) -> impl Iterator<Item = (&[u8], [u8; 20])> {
    std::iter::from_fn(move || {
        let start = memchr::memchr(b' ', tree)? + 1;
        let end = memchr::memchr(0, tree)?;
        let name = tree.get(start..end)?;
        let (id, rest) = tree[end + 1..].split_first_chunk()?;
        tree = rest;
        Some((name, *id))
    })
}

/// Returns the bytes that the pack has at `offset`, and how many deltas lead to the object.
fn entry_of(kind: Kind, content: &[u8], offset: usize, previous: Option<&Previous>) -> Result<(Vec<u8>, usize)> {
    let may_be_base = |base: &&Previous| {
        base.kind == kind && base.depth < LONGEST_CHAIN && base.content.len().max(content.len()) <= LARGEST_WITH_DELTA
    };
    if let Some(base) = previous.filter(may_be_base) {
        let delta = delta::between(&base.content, content);
        if delta.len() < content.len() / 2 {
            let head = [head_of(DELTA_BY_OFFSET, delta.len()), distance(offset - base.offset)].concat();
            return Ok((deflated(head, &delta)?, base.depth + 1));
        }
    }
    Ok((deflated(head_of(kind as u8, content.len()), content)?, 0))
}

fn deflated(head: Vec<u8>, content: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = ZlibEncoder::new(head, Compression::new(6));
    encoder.write_all(content)?;
    Ok(encoder.finish()?)
}

/// The first byte has the kind and four bits of the size.
fn head_of(kind: u8, size: usize) -> Vec<u8> {
    let first = kind << 4 | (size & 0xF) as u8;
    match size >> 4 {
        0 => vec![first],
        rest => [vec![first | 0x80], delta::size(rest)].concat(),
    }
}

/// Seven bits to a byte, the highest first, and each byte but the last counts for one more than it says.
fn distance(mut number: usize) -> Vec<u8> {
    let mut bytes = vec![(number & 0x7F) as u8];
    while number >= 0x80 {
        number = (number >> 7) - 1;
        bytes.insert(0, number as u8 | 0x80);
    }
    bytes
}
