//! Which files share a layer, and in which order the layers lie. A node reuses a layer only if all below it are the
//! same, so the large and stable ones come first. No two share more than folders, so any order gives the same tree.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::merge::Merged;
use crate::execute::unshipped::{LooseStep, MadeBy};
use crate::format::Format;
use crate::oci::layer::Kind;
use crate::packages::owners::{Ecosystem, Owner};
use crate::platform::store::Digest;
use crate::text;

/// Beside one for each step. This leaves room for an image that is built on this one.
const MOST_ADDED_LAYERS: usize = 40;
/// A file of no package must be so many times as large as a package to get a layer of its own.
const LONE_FILE_FACTOR: u64 = 4;

#[derive(Default)]
pub struct Group {
    pub label: String,
    /// Without the folders that lead to the others.
    pub paths: BTreeSet<PathBuf>,
    pub owners: BTreeSet<Owner>,
    /// Before compression.
    pub size: u64,
    pub is_one_package: bool,
}

/// A file with all its names, or anything else that is shipped for its own sake.
struct Piece<'a> {
    paths: Vec<&'a Path>,
    size: u64,
    step: usize,
    owner: Option<&'a Owner>,
}

/// What has a layer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Unit<'a> {
    Package(Ecosystem, &'a str),
    File(usize, &'a Path),
    /// Small packages, by a hash of the name, so that a new version changes no other layer.
    Bucket(Ecosystem, usize),
    Step(usize),
}

/// The order of the layers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// By the size's order of magnitude, which a new version seldom changes.
    LargePackage(Reverse<u32>),
    LargeOfStep(usize),
    SmallPackages,
    SmallOfStep,
    Local,
}

/// `room` is how many layers there may be beside one for each step.
pub fn groups(merged: &Merged, steps: &[LooseStep], format: Format, room: usize) -> Vec<Group> {
    let pieces = pieces(merged);
    let units = units(&pieces, format, room.min(MOST_ADDED_LAYERS));
    let mut groups = BTreeMap::<Unit, Group>::new();
    for (piece, unit) in pieces.iter().zip(units) {
        let group = groups.entry(unit).or_default();
        group.paths.extend(piece.paths.iter().map(|path| path.to_path_buf()));
        group.size += piece.size;
        group.owners.extend(piece.owner.filter(|owner| !group.owners.contains(owner)).cloned());
    }
    let rank = |unit: &Unit, size: u64| match *unit {
        Unit::Package(..) => Rank::LargePackage(Reverse(size.ilog(4))),
        Unit::File(step, _) => Rank::LargeOfStep(step),
        Unit::Bucket(..) => Rank::SmallPackages,
        Unit::Step(step) if steps[step].made_by == MadeBy::CopyFromContext => Rank::Local,
        Unit::Step(step) if size >= format.own_layer_from => Rank::LargeOfStep(step),
        Unit::Step(_) => Rank::SmallOfStep,
    };
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(unit, group)| rank(unit, group.size));
    let labelled = |(unit, group): (Unit, Group)| {
        let label = match unit {
            Unit::Package(ecosystem, _) | Unit::Bucket(ecosystem, _) => {
                format!("{ecosystem} {}", text::some_of(&Vec::from_iter(&group.owners), 3))
            }
            Unit::File(step, path) => format!("{}, /{}", steps[step].label, path.display()),
            Unit::Step(step) => steps[step].label.clone(),
        };
        Group { label, is_one_package: matches!(unit, Unit::Package(..)), ..group }
    };
    groups.into_iter().map(labelled).collect()
}

fn pieces(merged: &Merged) -> Vec<Piece<'_>> {
    let mut pieces = Vec::<Piece>::new();
    let mut by_inode = HashMap::new();
    let mut items = merged.files.items.iter().zip(merged.origins.values()).peekable();
    while let Some(((path, item), origin)) = items.next() {
        let leads_on = items.peek().is_some_and(|((next, _), _)| next.starts_with(path));
        if item.entry.kind == Kind::Folder && leads_on {
            continue;
        }
        let position = item.inode.map_or(pieces.len(), |inode| *by_inode.entry(inode).or_insert(pieces.len()));
        let owner = origin.owner.as_deref();
        if position == pieces.len() {
            pieces.push(Piece { paths: Vec::new(), size: item.entry.size(), step: origin.step, owner });
        }
        pieces[position].paths.push(path);
        pieces[position].owner = pieces[position].owner.or(owner);
    }
    pieces
}

fn sums<K: Ord>(sizes: impl Iterator<Item = (K, u64)>) -> BTreeMap<K, u64> {
    let mut sums = BTreeMap::new();
    sizes.for_each(|(key, size)| *sums.entry(key).or_default() += size);
    sums
}

/// One for each piece.
fn units<'a>(pieces: &[Piece<'a>], format: Format, room: usize) -> Vec<Unit<'a>> {
    let of_steps = sums(pieces.iter().map(|piece| (piece.step, piece.size)));
    let is_split = |piece: &Piece| of_steps[&piece.step] >= format.own_layer_from;
    let package_of = |piece: &Piece<'a>| piece.owner.filter(|_| is_split(piece)).map(|it| (it.ecosystem, &*it.name));
    let of_packages = sums(pieces.iter().filter_map(|piece| Some((package_of(piece)?, piece.size))));
    let ecosystems = BTreeSet::from_iter(of_packages.keys().map(|(ecosystem, _)| ecosystem)).len();
    let most_buckets = (room / 2).checked_div(ecosystems).unwrap_or(0).min(format.shared_layers);

    // It grows in large steps, and so stays the same through most changes.
    let mut least = format.own_layer_from;
    loop {
        let small = of_packages.iter().filter(|(_, size)| **size < least);
        let of_small = sums(small.map(|((ecosystem, _), size)| (*ecosystem, *size)));
        let unit_of_package = |(ecosystem, name): (Ecosystem, &'a str), size: u64| {
            if size >= least {
                return Some(Unit::Package(ecosystem, name));
            }
            let buckets = if of_small[&ecosystem] < format.own_layer_from { most_buckets.min(1) } else { most_buckets };
            Some(Unit::Bucket(ecosystem, usize::from(Digest::of(name).bytes()[0]).checked_rem(buckets)?))
        };
        let packages = BTreeMap::from_iter(of_packages.iter().map(|(it, size)| (*it, unit_of_package(*it, *size))));
        let unit = |piece: &Piece<'a>| match package_of(piece).and_then(|package| packages[&package]) {
            Some(unit) => unit,
            None if piece.size / LONE_FILE_FACTOR >= least => Unit::File(piece.step, piece.paths[0]),
            None => Unit::Step(piece.step),
        };
        let units = Vec::from_iter(pieces.iter().map(unit));
        if BTreeSet::from_iter(units.iter().filter(|unit| !matches!(unit, Unit::Step(_)))).len() <= room {
            return units;
        }
        least += least / 4;
    }
}
