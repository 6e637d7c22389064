//! Layers that are shipped must unpack to the tree that the steps left, in whichever order.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::merge::Merged;
use super::plan::{Group, groups};
use crate::dice::Dice;
use crate::execute::unshipped::{LooseStep, MadeBy};
use crate::format::Format;
use crate::oci::layer::{Entry, Fingerprint, Item, Kind, Layer, Loose, Node, Shape, Tree};
use crate::packages::owners::{Ecosystem, Owner};
use crate::platform::store::{Digest, Store};

const MIB: u64 = 1 << 20;

fn flat(node: &Node, path: &str, all: &mut BTreeMap<String, (Shape, u32)>) {
    for (name, child) in &node.children {
        let path = format!("{path}/{name}");
        all.insert(path.clone(), (child.shape.clone(), child.mode));
        flat(child, &path, all);
    }
}

fn files_of(store: &Store, layers: &[Layer]) -> BTreeMap<String, (Shape, u32)> {
    let mut all = BTreeMap::new();
    flat(Tree::of(store, layers, 1).unwrap().get("").unwrap(), "", &mut all);
    all
}

/// Makes, replaces or deletes one path of a few, with the folders that lead to it.
fn random_layer(dice: &mut Dice, store: &Store) -> Layer {
    let mut loose = Loose::default();
    let path = Vec::from_iter((0..=dice.below(3)).map(|_| dice.one_of(&["a", "b"]))).join("/");
    let path = Path::new(&path);
    let mode = dice.one_of(&[0o700, 0o755]);
    for folder in path.ancestors().skip(1).filter(|folder| *folder != Path::new("")) {
        loose.add(Item::without_content(Entry::new(folder, Kind::Folder, mode)));
    }
    loose.add(Item::without_content(match dice.below(5) {
        0 | 1 => Entry::whiteout(path),
        2 => Entry::new(path, Kind::Folder, mode),
        3 => Entry::new(path, Kind::Symlink(dice.word().into()), 0o777),
        _ => Entry::new(path, Kind::File { size: 0 }, mode),
    }));
    loose.save(store).unwrap()
}

#[test]
fn random_steps_ship_the_tree_that_they_left() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    for seed in 0..80 {
        let dice = &mut Dice::new(seed);
        let layers = Vec::from_iter((0..12).map(|_| random_layer(dice, &store)));
        let (base, above) = layers.split_at(6);
        let tree = Tree::of(&store, base, 1).unwrap();
        let mut merged = Merged::default();
        for (step, layer) in above.iter().enumerate() {
            merged.add(step, Loose::read(&store, layer).unwrap(), std::iter::repeat(None), &tree);
        }
        merged.add_deletions(&tree).unwrap();
        let step =
            |layer: &Layer| LooseStep { layer: *layer, label: String::new(), made_by: made_by(dice.below(2) == 0) };
        let groups = groups(&merged, &Vec::from_iter(above.iter().map(step)), Format::NEWEST, 9);
        let shipped = groups.iter().map(|group| merged.with_parents(&group.paths).unwrap().save(&store).unwrap());
        let shipped = Vec::from_iter(base.iter().copied().chain(shipped));
        assert_eq!(files_of(&store, &shipped), files_of(&store, &layers), "seed {seed}");
    }
}

/// Each file is a name, a size and a package. The first step is a copy of the project.
fn planned(steps: &[Vec<(String, u64, Option<&str>)>], room: usize) -> Vec<Group> {
    let folder = tempfile::tempdir().unwrap();
    let layer = Loose::default().save(&Store::open(folder.path()).unwrap()).unwrap();
    let mut merged = Merged::default();
    for (step, files) in steps.iter().enumerate() {
        let mut loose = Loose::default();
        let mut owners = BTreeMap::new();
        for (name, size, package) in files {
            let content = Some(Fingerprint { sha256: Digest::of(name), size: *size, crc: 0 });
            loose.add(Item { entry: Entry::new(name, Kind::File { size: *size }, 0o644), content, inode: None });
            let owner = |name: &str| Owner { ecosystem: Ecosystem::Pip, name: name.into(), version: "1".into() };
            owners.insert(name, package.map(owner));
        }
        merged.add(step, loose, owners.values().map(Option::as_ref), &Tree::default());
    }
    let step = |number| LooseStep { layer, label: format!("step {number}"), made_by: made_by(number == 0) };
    groups(&merged, &Vec::from_iter((0..steps.len()).map(step)), Format::NEWEST, room)
}

#[test]
fn large_packages_come_first_and_the_project_last() {
    let file = |name: &str, size, package| (name.to_owned(), size, package);
    let project = vec![file("app.py", 9 * MIB, None), file("weights", 40 * MIB, None)];
    let install = vec![
        file("a", 9 * MIB, Some("middling")),
        file("b", 900 * MIB, Some("torch")),
        file("c", 10, Some("six")),
        file("d", 10, None),
    ];
    let groups = planned(&[project, install, vec![file("e", 10, Some("late"))]], 40);
    let expected = "pip torch==1; pip middling==1; step 0, /weights; pip six==1; step 1; step 2; step 0";
    assert_eq!(crate::text::join(groups.iter().map(|group| &group.label), "; "), expected);
}

#[test]
fn the_layers_fit_any_room_and_lose_no_file() {
    let names = Vec::from_iter((0..300).map(|number| format!("p{number}")));
    let files = names.iter().zip(1..).map(|(name, size)| (name.clone(), size * size * 9000, Some(name.as_str())));
    let steps = [Vec::new(), files.collect()];
    for room in [0, 1, 2, 7, 40, 100] {
        let groups = planned(&steps, room);
        assert!((room.min(40) / 5..=room.min(40) + 1).contains(&groups.len()), "{room}: {}", groups.len());
        assert_eq!(BTreeSet::from_iter(groups.iter().flat_map(|group| &group.paths)).len(), names.len());
    }
}

fn made_by(is_local: bool) -> MadeBy {
    if is_local { MadeBy::CopyFromContext } else { MadeBy::Other }
}
