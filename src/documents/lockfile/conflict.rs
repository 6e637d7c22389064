//! A lock that git could not merge.

use std::collections::BTreeMap;

use super::Lock;
use crate::packages::{apt, python};
use crate::platform::store::Digest;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Both,
    Ours,
    /// What both started from, which some styles of git's show.
    Common,
    Theirs,
}

/// The two texts that the markers in `content` stand between, if it has any.
pub fn sides(content: &str) -> Option<[String; 2]> {
    let [mut ours, mut theirs] = [String::new(), String::new()];
    let mut part = Part::Both;
    let mut has_conflict = false;
    for line in content.split_inclusive('\n') {
        match (part, line.split([' ', '\n']).next().unwrap_or_default()) {
            (Part::Both, "<<<<<<<") => part = Part::Ours,
            (Part::Ours, "|||||||") => part = Part::Common,
            (Part::Ours | Part::Common, "=======") => part = Part::Theirs,
            (Part::Theirs, ">>>>>>>") => {
                part = Part::Both;
                has_conflict = true;
            }
            (Part::Common, _) => {}
            _ => {
                ours += if part == Part::Theirs { "" } else { line };
                theirs += if part == Part::Ours { "" } else { line };
            }
        }
    }
    has_conflict.then_some([ours, theirs])
}

impl Lock {
    /// Adds the pins of `theirs`. The result is only for locking again, which keeps as many of them as fit.
    pub(super) fn join(&mut self, theirs: Self) {
        if let Some(stamp) = &mut self.manifest {
            stamp.fingerprint = Digest::of("");
        }
        join(&mut self.apt, theirs.apt, join_debs);
        join(&mut self.pip, theirs.pip, |ours, theirs| join_wheels(&mut ours.packages, theirs.packages));
        join(&mut self.conda, theirs.conda, |ours, theirs| {
            add_missing(&mut ours.packages, theirs.packages, |pin| &pin.name)
        });
        join(&mut self.base.stage, theirs.base.stage, |ours, theirs| Lock::join(ours, *theirs));
        for (name, stage) in theirs.stages {
            self.stages.entry(name).or_insert_with(|| stage.clone()).join(stage);
        }
        add_missing_keys(&mut self.sources, theirs.sources);
        add_missing_keys(&mut self.models, theirs.models);
        add_missing(&mut self.steps, theirs.steps, |step| &step.name);
        add_missing(&mut self.recipes, theirs.recipes, |recipe| &recipe.package);
    }
}

fn join<T>(ours: &mut Option<T>, theirs: Option<T>, both: impl FnOnce(&mut T, T)) {
    match (ours.as_mut(), theirs) {
        (Some(ours), Some(theirs)) => both(ours, theirs),
        (None, theirs) => *ours = theirs,
        (Some(_), None) => {}
    }
}

fn join_debs(ours: &mut apt::Plan, theirs: apt::Plan) {
    // Neither side's plan answers the question any more.
    ours.inputs = None;
    add_missing(&mut ours.packages, theirs.packages, |deb| &deb.name);
    add_missing_keys(&mut ours.keys, theirs.keys);
}

/// Of two versions, one side has moved on to the higher.
fn join_wheels(ours: &mut Vec<python::Pin>, theirs: Vec<python::Pin>) {
    ours.retain(|own| !theirs.iter().any(|pin| pin.name == own.name && pin.version > own.version));
    add_missing(ours, theirs, |pin| &pin.name);
}

fn add_missing<T, K: PartialEq>(ours: &mut Vec<T>, theirs: Vec<T>, key: fn(&T) -> &K) {
    for item in theirs {
        if ours.iter().all(|own| key(own) != key(&item)) {
            ours.push(item);
        }
    }
}

fn add_missing_keys<K: Ord, V>(ours: &mut BTreeMap<K, V>, mut theirs: BTreeMap<K, V>) {
    theirs.append(ours);
    *ours = theirs;
}

#[test]
fn each_side_has_the_common_lines_and_its_own() {
    let merged = "a\n<<<<<<< HEAD\nours\n||||||| base\nold\n=======\ntheirs\n>>>>>>> other\n=======\n";
    assert_eq!(sides(merged).unwrap(), ["a\nours\n=======\n", "a\ntheirs\n=======\n"]);
    assert!(sides("a\n<<<<<<< in a script\n").is_none());
}
