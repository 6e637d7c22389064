//! The base's Python packages, and what the manifest allows to happen to them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::documents::manifest::{Pip, PythonGlob};
use crate::execute::Assembly;
use crate::packages::python::requirements_file::logical_lines;
use crate::packages::python::{Distribution, Inventory, Metadata, PackageName, Pin, Requirement, Unmet, Version};
use crate::platform::store::Store;

#[derive(Clone)]
pub struct BasePackages<'a> {
    wishes: &'a Pip,
    inventory: &'a Inventory,
    pub staying: BTreeMap<PackageName, &'a Distribution>,
    pub removed: BTreeMap<PackageName, &'a Distribution>,
    /// What was unmet before mlimg did anything.
    already_unmet: BTreeSet<String>,
    obeys_protect: bool,
}

fn is_in(globs: &BTreeSet<PythonGlob>, name: &PackageName) -> bool {
    globs.iter().any(|glob| glob.matches(name.as_ref()))
}

impl<'a> BasePackages<'a> {
    pub fn new(wishes: &'a Pip, inventory: &'a Inventory) -> Self {
        let (removed, staying) = inventory.visible().into_iter().partition(|(name, _)| is_in(&wishes.remove, name));
        let already_unmet = inventory.unmet().iter().map(Unmet::key).collect();
        Self { wishes, inventory, staying, removed, already_unmet, obeys_protect: true }
    }

    /// Tools only hide the base's packages for one build, so `protect` does not bind them. The base's own builds
    /// still do, as an extension that is compiled against another torch would not load.
    pub fn for_tools(&self) -> Self {
        Self { obeys_protect: false, ..self.clone() }
    }

    pub fn version(&self, name: &PackageName) -> Option<Version> {
        self.staying.get(name).map(|distribution| distribution.version())
    }

    pub fn versions(&self) -> impl Iterator<Item = (PackageName, Version)> {
        self.staying.iter().map(|(name, installed)| (name.clone(), installed.version()))
    }

    /// A local version, such as `+nv25.1`, marks a build that no index has.
    pub fn is_protected(&self, name: &PackageName) -> bool {
        let is_special =
            |version: Version| version.is_local() || (self.obeys_protect && is_in(&self.wishes.protect, name));
        self.version(name).is_some_and(is_special) && !is_in(&self.wishes.replace, name)
    }

    pub fn must_stay_out(&self, name: &PackageName) -> bool {
        self.removed.contains_key(name) && !is_in(&self.wishes.replace, name)
    }

    pub fn tolerates(&self, unmet: &Unmet) -> bool {
        self.already_unmet.contains(&unmet.key()) || is_in(&self.wishes.allow_broken, &unmet.package)
    }

    /// The package's metadata without the requirements that may stay unmet.
    pub fn description(&self, name: &PackageName) -> Metadata {
        let Some(distribution) = self.staying.get(name) else { return Metadata::default() };
        let describe = |requirement: Requirement| {
            // An extra that the base does without may still be asked for.
            let is_in_use =
                requirement.applies(&self.inventory.markers, &[]) || self.staying.contains_key(&requirement.name);
            let unmet = Unmet { package: name.clone(), requirement, found: None };
            let is_dropped = self.already_unmet.contains(&unmet.key()) || (is_in_use && self.tolerates(&unmet));
            (!is_dropped).then(|| unmet.requirement.to_string())
        };
        Metadata {
            requires: distribution.metadata.requirements().filter_map(describe).collect(),
            ..distribution.metadata.clone()
        }
    }
}

/// NGC images pin their packages in a constraints file. mlimg does not obey it, but says where the
/// lock differs, as pip inside the image will.
pub fn warn_of_pip_constraints(store: &Store, assembly: &Assembly, pins: &[Pin]) -> Result<()> {
    let stated = assembly.image.environment().remove("PIP_CONSTRAINT").filter(|path| !path.is_empty());
    let path = stated.unwrap_or_else(|| "/etc/pip/constraint.txt".into());
    for (_, line) in logical_lines(&assembly.tree.read_text(store, &path)?.unwrap_or_default()) {
        let Ok(constraint) = line.parse::<Requirement>() else { continue };
        if let Some(pin) = pins.iter().find(|pin| pin.name == constraint.name && !constraint.allows(&pin.version)) {
            tracing::warn!(
                "{} {} goes against `{line}` in the base's {path}, which mlimg does not apply",
                pin.name,
                pin.version
            );
        }
    }
    Ok(())
}
