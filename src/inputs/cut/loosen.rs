//! Letting go of some of a step's pins, and of no others.

use std::collections::BTreeSet;

use pep440_rs::VersionSpecifiers;

use super::facts::names_of;
use super::recorded::{Index, Kind, Package, Recorded};
use crate::text;

impl Recorded {
    /// Without these indexes and their packages, so that a step asks their servers.
    pub fn without(&self, goes: impl Fn(&Index) -> bool) -> Self {
        let gone: BTreeSet<_> = self.all_indexes().into_iter().filter(goes).map(|index| index.url).collect();
        let mut rest = self.clone();
        rest.indexes.retain(|index| !gone.contains(&index.url));
        rest.packages.retain(|package| package.index.as_ref().is_none_or(|index| !gone.contains(index)));
        rest
    }

    /// Without what `is_freed` by its name, and without the indexes that may have another version of that.
    pub fn without_names(&self, is_freed: impl Fn(&str) -> bool) -> Self {
        let freed: Vec<_> = self.packages.iter().filter(|package| is_freed(&package.name)).collect();
        let may_list = |index: &Index, package: &Package| {
            let is_its_page = text::plain_name(&index.url).contains(&format!("/{}/", text::plain_name(&package.name)));
            index.kind == package.kind
                && (index.kind.has_lists() || is_its_page || package.index.as_ref() == Some(&index.url))
        };
        let mut rest = self.without(|index| freed.iter().any(|package| may_list(index, package)));
        rest.packages.retain(|package| !is_freed(&package.name));
        rest.responses.retain(|response| !names_of(response).into_iter().any(&is_freed));
        rest
    }

    /// `self` has what the servers offer now. Returns it with the `earlier` version of each package that is not freed,
    /// or `None` if no such package has moved.
    pub fn held_back(&self, earlier: &Self, is_freed: impl Fn(&str) -> bool) -> Option<Self> {
        let indexes = self.all_indexes();
        let can_be_shown = |package: &&Package| {
            let is_there = |url: &String| indexes.iter().any(|index| index.url == *url);
            package.index.as_ref().is_some_and(|url| is_there(url) || !package.kind.has_lists())
        };
        let held: Vec<_> = earlier.packages.iter().filter(can_be_shown).filter(|it| !is_freed(&it.name)).collect();
        let has_moved = |package: &Package| {
            let mut namesakes =
                held.iter().filter(|old| old.kind == package.kind && old.name == package.name).peekable();
            package.index.is_some() && namesakes.peek().is_some() && namesakes.all(|old| old.version != package.version)
        };
        if !self.packages.iter().any(has_moved) {
            return None;
        }
        let mut mixed = Self { indexes: indexes.clone(), ..self.clone() };
        mixed.packages.retain(|package| !has_moved(package));
        mixed.packages.extend(held.into_iter().cloned());
        mixed.put_in_order();
        Some(mixed)
    }

    /// The packages of which a failed client's `output` asks for a version that these pins may not have.
    pub fn complained_of(&self, output: &str) -> BTreeSet<String> {
        let is_of_a_name = |letter: char| letter.is_ascii_alphanumeric() || "._+-".contains(letter);
        let mut names = BTreeSet::new();
        let mut rest = output;
        while let Some(start) = rest.find(is_of_a_name) {
            let (word, after) =
                rest[start..].split_at(rest[start..].find(|it| !is_of_a_name(it)).unwrap_or(rest.len() - start));
            rest = after;
            let is_named = |package: &&Package| {
                text::plain_name(package.name.rsplit('/').next().unwrap_or_default()) == text::plain_name(word)
            };
            let pinned: Vec<_> = self.packages.iter().filter(is_named).collect();
            if let Some(wish) = wish_in(after).filter(|_| !pinned.is_empty())
                && !pinned.iter().any(|package| fulfils(package, &wish))
            {
                names.insert(pinned[0].name.clone());
            }
        }
        names
    }
}

/// What is said of a package's version directly after its name, as in `>=2`, ` (= 1.2)`, `@^3` or ` : Depends`.
fn wish_in(after: &str) -> Option<String> {
    let after = after.strip_prefix('[').and_then(|extras| Some(extras.split_once(']')?.1)).unwrap_or(after);
    if after.starts_with(" : ") {
        return Some(String::new());
    }
    let word = |text: &str| text.split([' ', ')', '\n', ';', '"', '\'', '`']).next().unwrap_or_default().to_owned();
    let wish = after.trim_start_matches([' ', '(']);
    match wish.chars().next()? {
        '<' | '>' | '=' | '!' | '~' | '@' => Some(word(wish).trim_end_matches(['.', ',']).to_owned()),
        '0'..='9' if after.starts_with(" (") => Some(format!("=={}", word(wish))),
        _ => None,
    }
}

/// Only Python's versions are compared. Its clients also print the requirements that they have no trouble with.
fn fulfils(package: &Package, wish: &str) -> bool {
    let parsed = wish.parse::<VersionSpecifiers>().ok().zip(package.version.parse().ok());
    package.kind == Kind::Pip && parsed.is_some_and(|(wanted, version)| wanted.contains(&version))
}
