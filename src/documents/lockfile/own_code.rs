//! The user's own projects. A lockfile has no hash of their code, so that an edit leaves it fresh. Each build
//! hashes the code as it is then, and from there on treats it as any other package that comes as source.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Lock;
use crate::packages::python::{FileName, Pin, Version};
use crate::packages::source::{Name, Place, Sources, read_project};
use crate::platform::store::Blob;
use crate::text::is_default;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct OwnCode {
    pub source: Name,
    /// What it was when the rest was resolved.
    pub version: Version,
    replaces: Option<Version>,
    #[serde(default, skip_serializing_if = "is_default")]
    required_by: Vec<String>,
}

impl Lock {
    fn own_source(&self, pin: &Pin) -> Option<Name> {
        let Some(Place::Source(name, _)) = &pin.source else { return None };
        self.sources.get(name)?.own_code.then(|| name.clone())
    }

    /// For the lockfile.
    pub fn unpin_own_code(&mut self) {
        let pins = self.pip.as_mut().map(|plan| std::mem::take(&mut plan.packages)).unwrap_or_default();
        for pin in pins {
            let Some(source) = self.own_source(&pin) else {
                self.pip.iter_mut().for_each(|plan| plan.packages.push(pin.clone()));
                continue;
            };
            let Pin { name, version, replaces, required_by, .. } = pin;
            if let Some(recipe) = self.recipes.iter_mut().find(|recipe| recipe.package == name) {
                (recipe.sha256, recipe.own_code) = (None, Some(OwnCode { source, version, replaces, required_by }));
            }
        }
        self.sources.values_mut().filter(|pin| pin.own_code).for_each(|pin| pin.tree = None);
    }

    /// Such a version moves with each commit, that of the lock included. A build takes the wheel's own anyway.
    pub fn keep_versions_from_git(&mut self, previous: &Self, sources: &Sources) {
        for own in self.recipes.iter_mut().filter_map(|recipe| recipe.own_code.as_mut()) {
            let mut earlier = previous.recipes.iter().filter_map(|recipe| recipe.own_code.as_ref());
            if let Some(earlier) = earlier.find(|earlier| earlier.source == own.source)
                && sources.get(&own.source).is_ok_and(|(_, files)| files.has_history())
            {
                own.version = earlier.version.clone();
            }
        }
    }

    /// Hashes what the lockfile does not, in its stages too: own code, and copies with `pin = false`. `folder` is the lock's.
    pub fn pin_local_files(&mut self, folder: &Path) -> Result<()> {
        self.pin_own_code(folder)?;
        for copy in self.copies.iter_mut().filter(|copy| copy.pin == Some(false)) {
            copy.tree = copy.local_files(folder, self.format)?.map(|(_, digest)| digest).or(copy.tree);
        }
        self.stages_mut().try_for_each(|stage| stage.pin_local_files(folder))
    }

    fn pin_own_code(&mut self, folder: &Path) -> Result<()> {
        for recipe in &mut self.recipes {
            let Some(OwnCode { source, version, replaces, required_by }) = recipe.own_code.take() else { continue };
            let missing = || format!("the lock does not say where the code of {} is", recipe.package);
            let (pin, plan) = self.sources.get_mut(&source).zip(self.pip.as_mut()).with_context(missing)?;
            let digest = read_project(&folder.join(pin.path.as_ref().with_context(missing)?), self.format)?.digest();
            (pin.tree, recipe.sha256) = (Some(digest), Some(digest));
            // The size picks its layer, which is not to depend on files that its wheel may lack.
            let new = Pin::new(&FileName::of_source(recipe.package.clone(), version), "", Blob { digest, size: 0 });
            plan.packages.push(Pin {
                source: Some(Place::Source(source, String::new())),
                late: true,
                replaces,
                required_by,
                ..new
            });
        }
        Ok(())
    }

    /// For the image, whose digest then changes only with the files that the `built` wheels hold.
    pub fn name_own_wheels(&mut self, built: &[Pin]) {
        for wheel in built.iter().filter(|wheel| self.own_source(wheel).is_some()).collect::<Vec<_>>() {
            let pins = self.pip.iter_mut().flat_map(|plan| &mut plan.packages);
            pins.filter(|pin| pin.name == wheel.name).for_each(|pin| pin.clone_from(wheel));
            self.recipes
                .iter_mut()
                .filter(|recipe| recipe.package == wheel.name)
                .for_each(|recipe| recipe.sha256 = None);
        }
        self.sources.values_mut().filter(|pin| pin.own_code).for_each(|pin| pin.tree = None);
    }
}
