//! Checks what `lock` could not: that the image has all that a wheel requires which was built after it.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::assembly::Assembly;
use crate::graph::operation::Prepare;
use crate::packages::python::{self, Inventory, Metadata, PackageName, Pin, Plan, Unmet, Version};
use crate::platform::store::{Digest, key};

use crate::report::Problem;
use crate::text;

pub type Installed<'a> = BTreeMap<PackageName, (Version, &'a Metadata)>;

key! {
    struct MetadataOf: "metadata" => Metadata { wheel: Digest }
}

pub fn describe(assembly: &Assembly, pin: &Pin) -> Result<(PackageName, Version, Metadata)> {
    let read = || Ok(Metadata::parse(&assembly.fetcher.outline(pin)?.parts.metadata));
    Ok((
        pin.name.clone(),
        pin.version.clone(),
        assembly.machine.store.memoize(&MetadataOf { wheel: pin.sha256 }, |_| true, read)?,
    ))
}

/// With the extras that the manifest asks for, and without what the lock tolerates.
pub fn unmet(plan: &Plan, installed: &Installed, inventory: &Inventory) -> Result<Vec<Unmet>> {
    let asked = Metadata { requires: plan.extras.iter().cloned().collect(), ..Metadata::default() };
    let mut installed: Installed = installed.clone();
    installed.insert("the-manifest".parse()?, (Version::new([0]), &asked));
    Ok(python::unmet(&installed, &inventory.markers).into_iter().filter(|unmet| !plan.tolerates(unmet)).collect())
}

/// `built` is the lock's `[pip]`, with a wheel for each pin.
pub fn check(assembly: &Assembly, prepare: &Prepare, built: &Plan) -> Result<()> {
    let is_new = |name: &PackageName| prepare.recipes.iter().any(|recipe| recipe.package == *name);
    if !assembly.format.checks_built_wheels || !built.packages.iter().any(|pin| is_new(&pin.name)) {
        return Ok(());
    }
    let (machine, unknown) = (assembly.machine, Metadata::default());
    let inventory = Inventory::of(machine, &assembly.image, &built.python.executable)?;
    let staying = inventory.visible().into_iter().filter(|(name, _)| !built.removed.contains_key(name));
    let mut installed: Installed = staying.map(|(name, found)| (name, (found.version(), &found.metadata))).collect();
    let provided = prepare.provided.iter();
    installed.extend(provided.map(|stated| (stated.name.clone(), (stated.version.clone(), &unknown))));
    let coming = built.packages.iter().map(|pin| describe(assembly, pin)).collect::<Result<Vec<_>>>()?;
    installed.extend(coming.iter().map(|(name, version, metadata)| (name.clone(), (version.clone(), metadata))));
    let unmet = unmet(built, &installed, &inventory)?;
    if !unmet.is_empty() {
        let wanted = text::join(unmet.iter().map(|unmet| format!("\"{}\"", unmet.requirement.bare())), ", ");
        let lines = text::tail(&text::join(&unmet, "\n"), 100);
        bail!(
            Problem::failed(format!("a wheel that was built from source requires what was not locked:\n{lines}"))
                .hint(format!("add {wanted} to `packages` in [pip]; or waive a requirement with `exclude`"))
        );
    }
    Ok(())
}
