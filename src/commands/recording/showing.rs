//! Which of its earlier pins one step is shown.

use std::collections::BTreeSet;

use crate::frontend::resolve::Upgrade;
use crate::inputs::cut::{Index, Kind, Recorded};

#[derive(Clone, Default)]
pub struct Showing {
    pub shown: Recorded,
    /// What it is to keep, as far as that works.
    earlier: Recorded,
    /// The packages that a failure has named.
    freed: BTreeSet<String>,
    /// What its servers offer now, once it has been held back from that.
    newest: Option<Recorded>,
    /// Whether it is shown nothing at all, not even the responses of other steps.
    pub is_afresh: bool,
}

/// Each lets go of more.
#[derive(Clone, Copy)]
pub enum Loosening<'a> {
    /// The packages that this output asks other versions of.
    Named(&'a str),
    /// All of its indexes, or those of one kind.
    Indexes(Option<Kind>),
    Everything,
}

impl Showing {
    pub fn of(earlier: Recorded, upgrade: &Upgrade) -> Self {
        Self { shown: earlier.without_names(|name| upgrade.frees(name)), earlier, ..Self::default() }
    }

    pub fn afresh() -> Self {
        Self { is_afresh: true, ..Self::default() }
    }

    pub fn has_lists_of(&self, kind: Kind) -> bool {
        self.shown.all_indexes().iter().any(|index| index.kind == kind)
    }

    /// Whether it asks its servers for the lists of this kind that it had pinned.
    pub fn asks_anew_for(&self, kind: Kind) -> bool {
        self.earlier.all_indexes().iter().any(|index| index.kind == kind) && !self.has_lists_of(kind)
    }

    pub fn ask_anew_for(&mut self, goes: impl Fn(&Index) -> bool) {
        if self.newest.is_none() {
            self.shown = self.shown.without(goes);
        }
    }

    /// Returns whether that changes what it is shown.
    pub fn loosen(&mut self, loosening: Loosening, upgrade: &Upgrade) -> bool {
        let before = (self.shown.clone(), self.is_afresh);
        match (loosening, self.newest.clone()) {
            (Loosening::Named(output), newest) => {
                self.freed.extend(self.shown.complained_of(output));
                let is_freed = |name: &str| self.freed.contains(name) || upgrade.frees(name);
                self.shown = match newest {
                    Some(newest) => newest.held_back(&self.earlier, is_freed).unwrap_or(newest),
                    None => self.shown.without_names(|name| self.freed.contains(name)),
                };
            }
            (Loosening::Indexes(_), Some(newest)) => {
                self.shown = newest;
                self.earlier = Recorded::default();
            }
            (Loosening::Indexes(kind), None) => self.ask_anew_for(|index| kind.is_none_or(|kind| kind == index.kind)),
            (Loosening::Everything, _) => *self = Self::afresh(),
        }
        (&self.shown, self.is_afresh) != (&before.0, before.1)
    }

    /// `found` is what it has just used. Returns whether that has moved a package which was to stay, so that it must
    /// run again with the earlier version.
    pub fn hold_back(&mut self, found: &Recorded, upgrade: &Upgrade) -> bool {
        let is_freed = |name: &str| self.freed.contains(name) || upgrade.frees(name);
        let Some(held) = found.held_back(&self.earlier, is_freed).filter(|_| self.newest.is_none()) else {
            return false;
        };
        self.shown = held;
        self.newest = Some(found.clone());
        true
    }

    /// From now on it is shown what it has just used, so that its servers are not asked again.
    pub fn settle_on(&mut self, found: &Recorded) {
        if self.newest.is_none() && self.asks_anew_for(Kind::Apt) {
            self.shown = found.clone();
            self.newest = Some(found.clone());
        }
    }
}
