//! uv's overrides and exclusions that hold for what one package requires.

use serde::Deserialize;

use crate::packages::python::{PackageName, Requirement, Version};

#[derive(Debug, Clone, Deserialize)]
pub struct Scoped<T> {
    package: Scope,
    dependencies: Vec<T>,
}

#[derive(Debug, Clone, Deserialize)]
struct Scope {
    name: PackageName,
    version: Option<Version>,
}

#[derive(Debug, Clone, Default)]
pub struct ScopedChanges {
    pub(super) overrides: Vec<Scoped<Requirement>>,
    pub(super) exclusions: Vec<Scoped<PackageName>>,
}

/// The entries for that very version, or else those for all.
fn of<'a, T>(all: &'a [Scoped<T>], name: &PackageName, version: &Version) -> Vec<&'a T> {
    let of_name = || all.iter().filter(|scoped| scoped.package.name == *name);
    let exact = Some(version).filter(|_| of_name().any(|scoped| scoped.package.version.as_ref() == Some(version)));
    of_name().filter(|scoped| scoped.package.version.as_ref() == exact).flat_map(|it| &it.dependencies).collect()
}

impl ScopedChanges {
    /// `needs` are the requirements of `name`. An override that it does not have is added.
    pub fn apply(&self, name: &PackageName, version: &Version, needs: &mut Vec<Requirement>) {
        let (overrides, excluded) = (of(&self.overrides, name, version), of(&self.exclusions, name, version));
        let replaced: Vec<_> = needs.extract_if(.., |need| overrides.iter().any(|it| it.name == need.name)).collect();
        for new in overrides {
            let old: Vec<_> = replaced.iter().filter(|old| old.name == new.name).collect();
            needs.extend(old.is_empty().then(|| new.clone()));
            needs.extend(old.into_iter().map(|old| new.clone().only_with(old)));
        }
        needs.retain(|need| !excluded.contains(&&need.name));
    }
}
