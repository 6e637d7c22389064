//! Locks each `[model]`, and chooses its folder in the image.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use indicatif::HumanBytes;

use super::Locker;
use crate::documents::lockfile::Lock;
use crate::execute::{self, Assembly};
use crate::packages::model::{self, Pin};
use crate::packages::source::Name;
use crate::report::Problem;

impl Locker<'_> {
    pub(super) fn models(&self, assembly: &Assembly, lock: &Lock) -> Result<BTreeMap<Name, Pin>> {
        let mut variables = assembly.image.environment();
        variables.extend(lock.image.env.iter().map(|(name, value)| (name.to_string(), value.clone())));
        // A cache that the image names may have other models, which are to stay in view.
        let named =
            variables.get("HF_HUB_CACHE").cloned().or(variables.get("HF_HOME").map(|home| format!("{home}/hub")));
        let cache = named.unwrap_or(model::CACHE.into());
        let mut pins = BTreeMap::<Name, Pin>::new();
        for (name, wish) in &self.manifest.sections.models {
            let earlier =
                self.previous.and_then(|lock| lock.models.get(name)).filter(|_| !self.upgrade.frees(name.as_str()));
            let to = wish.to.clone().map_or_else(|| cache.parse(), Ok);
            let to = to.map_err(|error| {
                Problem::usage(format!("the Hub's cache in the image: {error}")).hint("set HF_HUB_CACHE in [image]")
            })?;
            let to = format!("/{}", assembly.tree.resolve(to.as_str())?).parse()?;
            let pin = model::lock(self.machine, wish, to, earlier).with_context(|| format!("[model.{name}]"))?;
            let paths: BTreeSet<_> = pin.files.iter().map(|file| pin.path_of(file)).collect();
            let overlaps = |other: &Pin| {
                (pin.cache && other.folder() == pin.folder())
                    || other.files.iter().any(|it| paths.contains(&other.path_of(it)))
            };
            if let Some((other, _)) = pins.iter().find(|(_, other)| overlaps(other)) {
                let problem = Problem::usage(format!("the models {other} and {name} both go into {}", pin.folder()));
                bail!(problem.hint("give one of them another `to`"));
            }
            pins.insert(name.clone(), pin);
        }
        for name in ["TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME"]
            .into_iter()
            .filter(|_| pins.values().any(|pin| pin.cache))
        {
            if let Some(other) = variables.get(name).filter(|other| Path::new(other) != Path::new(&cache)) {
                tracing::warn!("{name} makes that library look for models in {other}, and they are in {cache}");
            }
        }
        Ok(pins)
    }

    /// Only a warning, as the image may be built on another machine.
    pub(super) fn warn_of_little_disk(&self, lock: &Lock) -> Result<()> {
        let unpacked = lock.models.values().map(Pin::size).fold(0, u64::saturating_add);
        let missing = execute::missing_weights(self.machine, &crate::frontend::lower::models(lock))?;
        let Some(free) = self.machine.store.free_space()? else { return Ok(()) };
        if missing > 0 && missing.saturating_add(unpacked) > free {
            let [missing, unpacked, free] = [missing, unpacked, free].map(HumanBytes);
            tracing::warn!(
                "the weights need {missing} of disk to build, and {unpacked} more to run or verify, but the store has \
                 {free} free. MLIMG_CACHE_DIR moves it"
            );
        }
        Ok(())
    }
}
