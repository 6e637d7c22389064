//! What differs between two locks.

use std::collections::BTreeMap;

use super::Lock;
use crate::platform::store::Digest;
use crate::report::Change;

pub fn changes(old: Option<&Lock>, new: &Lock) -> Vec<Change> {
    let mut all = Change::between(&old.map(facts).unwrap_or_default(), &facts(new), |key| (key.1, key.2.clone()));
    // A first lock names its bootstrap, without the ninety packages in it.
    all.retain(|change| old.is_some() || !["bootstrap", "format"].contains(&change.kind));
    all
}

/// Keyed by the place in the image, the kind and the name.
fn facts(lock: &Lock) -> BTreeMap<(u8, &'static str, String), String> {
    let mut facts = BTreeMap::from([((9, "format", "number".into()), lock.format().number.to_string())]);
    let instead = |version: String, base: Option<String>| {
        base.map_or(version.clone(), |base| format!("{version} (the base has {base})"))
    };
    match (&lock.base.image, &lock.base.digest) {
        (Some(image), Some(digest)) => facts.insert((0, "base", image.to_string()), digest.to_string()),
        _ if lock.base.bootstrap.is_none() => None,
        _ => facts.insert((0, "base", "bootstrap".into()), lock.base.suite.clone().unwrap_or_default()),
    };
    for (place, kind, plan) in [(1, "bootstrap", &lock.base.bootstrap), (2, "apt", &lock.apt)] {
        for deb in plan.iter().flat_map(|plan| &plan.packages) {
            facts.insert((place, kind, deb.name.clone()), instead(deb.version.clone(), deb.replaces.clone()));
        }
        for (name, version) in plan.iter().flat_map(|plan| &plan.removed) {
            facts.insert((place, kind, name.clone()), instead("removed".into(), Some(version.clone())));
        }
    }
    if let Some(plan) = &lock.conda {
        for pin in &plan.packages {
            let fact = instead(format!("{}-{}", pin.version, pin.build), plan.removed.get(&pin.name).cloned());
            facts.insert((2, "conda", pin.name.clone()), fact);
        }
    }
    if let Some(plan) = &lock.pip {
        let pins = plan
            .packages
            .iter()
            .map(|pin| (&pin.name, instead(pin.version.to_string(), pin.replaces.as_ref().map(ToString::to_string))));
        let kept = plan.kept.iter().map(|(name, version)| (name, format!("{version} (kept from the base)")));
        let removed =
            plan.removed.iter().map(|(name, version)| (name, instead("removed".into(), Some(version.to_string()))));
        facts.extend(pins.chain(kept).chain(removed).map(|(name, fact)| ((3, "pip", name.to_string()), fact)));
    }
    for (name, own) in lock.recipes.iter().filter_map(|recipe| Some((&recipe.package, recipe.own_code.as_ref()?))) {
        facts.insert((3, "pip", name.to_string()), format!("{} (your own code)", own.version));
    }
    facts.extend(
        lock.sources
            .iter()
            .filter(|(_, pin)| !pin.own_code)
            .map(|(name, pin)| ((4, "source", name.to_string()), pin.version())),
    );
    for copy in &lock.copies {
        let hash = Digest::of_value(copy).map(|digest| digest.short()).unwrap_or_default();
        facts.entry((5, "copy", copy.to.to_string())).or_default().push_str(&hash);
    }
    for step in &lock.steps {
        // The hash of its inputs moves with any file below it.
        let own = crate::documents::manifest::Step { proof: None, ..step.with_tools((), ()) };
        let hash = Digest::of_value(&own).map(|digest| digest.short()).unwrap_or_default();
        let count = step.responses.len();
        facts.insert(
            (6, "step", step.name.to_string()),
            if count == 0 { hash } else { format!("{hash} ({count} responses)") },
        );
    }
    for (name, pin) in &lock.models {
        let (commit, size) = (&pin.commit.as_str()[..12], indicatif::HumanBytes(pin.size()));
        facts.insert(
            (6, "model", name.to_string()),
            format!("{} {commit} ({} files, {size})", pin.repo, pin.files.len()),
        );
    }
    let stages = lock.stages.iter().map(|(name, stage)| (name.as_str(), stage));
    for (name, stage) in stages.chain(lock.base.stage.as_deref().map(|stage| ("base", stage))) {
        let inner = self::facts(stage).into_iter().filter(|((_, kind, _), _)| *kind != "format");
        facts.extend(inner.map(|((place, kind, inner), fact)| ((place, kind, format!("{name}/{inner}")), fact)));
    }
    for (user, debs, pins) in lock.tools() {
        let debs = debs.iter().flat_map(|plan| &plan.packages).map(|deb| (deb.name.clone(), deb.version.clone()));
        let tools = debs.chain(pins.iter().map(|pin| (pin.name.to_string(), pin.version.to_string())));
        facts.extend(tools.map(|(name, version)| ((7, "tool", format!("{user}/{name}")), version)));
    }
    facts.extend(lock.user.iter().map(|user| ((8, "user", "is".into()), user.describe())));
    facts
}
