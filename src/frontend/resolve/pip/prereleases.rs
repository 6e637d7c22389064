//! When a pre-release may be locked. uv takes one wherever it fits best, so its answers are checked here.

use anyhow::Result;

use super::catalog::Catalog;
use super::solution::{Solution, files, reasons};
use crate::packages::python::PackageName;
use crate::packages::python::requirements_file::Line;

pub struct Prerelease<'a> {
    pub name: &'a PackageName,
    /// Why it may be taken, in a sentence for the user; `None` if it may not.
    pub permission: Option<String>,
}

/// Those among the files of `solution`.
pub fn chosen<'a>(catalog: &Catalog, solution: &'a Solution, roots: &[&Line]) -> Result<Vec<Prerelease<'a>>> {
    let reasons = reasons(solution, roots, &catalog.inventory.markers);
    let mut found = Vec::new();
    for (chosen, offer) in files(solution).filter(|(chosen, _)| chosen.version.any_prerelease()) {
        let name = &offer.parsed.name;
        let mut lines = catalog.lines.iter().chain(&catalog.overrides).filter(|line| line.requirement.name == *name);
        let reason = if let Some(asked) = reasons.get(name).and_then(|reason| reason.names_prerelease.clone()) {
            Some(asked)
        } else if let Some(line) = lines.find(|line| line.requirement.names_prerelease()) {
            Some(format!("{} asks for {}", line.origin, line.requirement.bare()))
        } else if catalog.inputs.requirements.prereleases {
            Some("a requirements file has --pre".into())
        } else if catalog.was_locked(offer) {
            Some("the earlier lock has it".into())
        } else {
            // This is also so where the manifest names the file.
            catalog
                .project(name)?
                .versions
                .keys()
                .all(|version| version.any_prerelease())
                .then(|| "it has no final release".into())
        };
        let permission =
            reason.map(|reason| format!("{name} {} is a pre-release, taken because {reason}", chosen.version));
        found.push(Prerelease { name, permission });
    }
    Ok(found)
}
