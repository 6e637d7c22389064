//! The chosen packages, and who required each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use pep508_rs::MarkerEnvironment;

use super::catalog::Candidate;
use crate::packages::python::index::PackageFile;
use crate::packages::python::requirements_file::Line;
use crate::packages::python::{Metadata, PackageName, Requirement, Version};

pub struct Chosen {
    pub version: Version,
    pub candidate: Candidate,
    pub metadata: Metadata,
}

pub type Versions = BTreeMap<PackageName, Version>;
pub type Solution = BTreeMap<PackageName, Chosen>;

/// The packages that do not come from the base.
pub fn files(solution: &Solution) -> impl Iterator<Item = (&Chosen, &PackageFile)> {
    solution.values().filter_map(|chosen| {
        if let Candidate::File(offer) = &chosen.candidate { Some((chosen, &**offer)) } else { None }
    })
}

/// Of those that do not come from the base.
pub fn versions(solution: &Solution) -> Versions {
    files(solution).map(|(chosen, offer)| (offer.parsed.name.clone(), chosen.version.clone())).collect()
}

pub struct Reason {
    /// The shortest way from the user's own line, such as `manifest -> a 1.0 -> b>=2`.
    pub chain: String,
    pub required_by: BTreeSet<String>,
    /// The extras and versions that are asked of it, as in `[cli]>=2`.
    pub wishes: BTreeSet<String>,
    /// A file that a package's metadata names in place of a version.
    pub wants_link: Option<String>,
    /// A requirement that names a pre-release of it, and whose that is.
    pub names_prerelease: Option<String>,
}

/// Why each package that `roots` lead to is in the solution.
pub fn reasons(solution: &Solution, roots: &[&Line], markers: &MarkerEnvironment) -> BTreeMap<PackageName, Reason> {
    let mut todo: VecDeque<(String, String, Requirement)> =
        roots.iter().map(|line| (line.origin.clone(), line.origin.clone(), line.requirement.clone())).collect();
    let (mut reasons, mut seen) = (BTreeMap::<_, Reason>::new(), BTreeSet::new());
    while let Some((by, way, requirement)) = todo.pop_front() {
        let Some(chosen) = solution.get(&requirement.name) else { continue };
        let name = &requirement.name;
        let new = || Reason {
            chain: format!("{way} -> {}", requirement.bare()),
            required_by: BTreeSet::new(),
            wishes: BTreeSet::new(),
            wants_link: None,
            names_prerelease: None,
        };
        let reason = reasons.entry(name.clone()).or_insert_with(new);
        reason.wants_link = requirement.declared_link.clone().or(reason.wants_link.take());
        let wish = requirement.bare().split_off(name.as_ref().len());
        reason.wishes.extend(Some(wish).filter(|wish| !wish.is_empty()));
        if requirement.names_prerelease() {
            reason.names_prerelease.get_or_insert_with(|| format!("{by} asks for {}", requirement.bare()));
        }
        if by != name.as_ref() {
            reason.required_by.insert(by);
        }
        for extra in [None].into_iter().chain(requirement.extras.iter().cloned().map(Some)) {
            if seen.insert((name.clone(), extra.clone())) {
                let needs = chosen.metadata.requirements().filter(|need| need.applies(markers, extra.as_slice()));
                todo.extend(needs.map(|need| (name.to_string(), format!("{way} -> {name} {}", chosen.version), need)));
            }
        }
    }
    reasons
}

pub fn warn_of_unknown_extras(solution: &Solution, roots: &[&Line]) {
    for Requirement { name, extras, .. } in roots.iter().map(|line| &line.requirement) {
        let Some(chosen) = solution.get(name) else { continue };
        for extra in extras.iter().filter(|extra| !chosen.metadata.extra_names().any(|known| known == **extra)) {
            tracing::warn!("{name} {} has no extra `{extra}`", chosen.version);
        }
    }
}
