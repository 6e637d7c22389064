//! The steps that mount the same cache, as the graph has them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;

use super::note::Note;
use crate::execute::options::Network;
use crate::execute::step::setting::{Setting, Step};
use crate::graph::{Node, NodeId, Operation, Run, STEP_CACHE};
use crate::machine::sandbox::is_only_for_lookups;
use crate::platform::store::Digest;

/// One cache of one step.
pub struct Mounted {
    pub id: String,
    pub targets: Vec<String>,
    /// Whether the step waits for it, rather than take a second one.
    pub is_locked: bool,
    /// Stands for the files that it starts with.
    pub seed: Option<Digest>,
    /// A manifest's `cache = true`.
    pub is_of_manifest: bool,
    /// Whether some step that has it may not download, and so needs the downloads of another.
    pub serves_offline: bool,
    /// Tells the step from the others that have it, and stays the same through edits to its inputs.
    pub command: Digest,
    /// Stands for all that this run starts from.
    pub filling: Digest,
    /// The commands of all the steps that have it.
    pub of_this_build: BTreeSet<Digest>,
    /// Those that always run before this step, and whose files it may need.
    pub earlier: Vec<Sharer>,
}

#[derive(Clone)]
pub struct Sharer {
    pub node: NodeId,
    command: Digest,
    filling: Digest,
}

fn run_of(node: &Node) -> Option<&Run> {
    if let Operation::Run(run) = &node.operation { Some(run) } else { None }
}

fn runs_with<'g>(setting: &Setting<'g>, id: &str) -> Vec<(NodeId, &'g Run)> {
    let runs = setting.graph.ids().filter_map(|node| Some((node, run_of(&setting.graph[node])?)));
    runs.filter(|(_, run)| run.caches.iter().any(|cache| cache.id == id)).collect()
}

/// A wrong answer costs only time, or fails the step.
fn may_not_download(run: &Run) -> bool {
    let mut texts = run.variables.keys().map(ToString::to_string).chain([run.program.to_string()]);
    !run.is_recorded() || texts.any(|text| text.to_lowercase().contains("offline"))
}

fn command_of(setting: &Setting, node: NodeId) -> Result<Digest> {
    let program = |node: &NodeId| run_of(&setting.graph[*node]).map(|run| &run.program);
    let repeats = setting.graph.needed_by(node).iter().filter(|other| program(other) == program(&node)).count();
    Digest::of_value(&(program(&node), repeats))
}

fn filling_of(setting: &Setting, node: NodeId, key: Digest) -> Result<Digest> {
    let pins = setting.graph[node].site.pins.as_ref().filter(|_| !matches!(setting.options.network, Network::Open));
    let bodies = pins.iter().flat_map(|pins| &pins.own.responses).filter_map(|response| response.sha256);
    Digest::of_value(&(key, BTreeSet::from_iter(bodies)))
}

fn earlier_with(setting: &Setting, id: &str, target: &str) -> Result<Vec<Sharer>> {
    let mut runs = runs_with(setting, id);
    if is_only_for_lookups(Path::new(target)) && !runs.iter().any(|(_, run)| may_not_download(run)) {
        return Ok(Vec::new());
    }
    let needed = setting.graph.needed_by(setting.id);
    runs.retain(|(node, _)| needed.contains(node));
    let sharer = |(node, _): (NodeId, &Run)| {
        let key = setting.progress.report_of(node)?.key;
        Ok(Sharer { node, command: command_of(setting, node)?, filling: filling_of(setting, node, key)? })
    };
    runs.into_iter().map(sharer).collect()
}

/// `key`, with the earlier steps whose caches this one reads. Their layers do not show what they put there.
pub fn key_with_sharers(setting: &Setting, run: &Run, key: Digest) -> Result<Digest> {
    let mut fillings = Vec::new();
    for cache in &run.caches {
        fillings.extend(earlier_with(setting, &cache.id, &cache.to)?.iter().map(|sharer| sharer.filling));
    }
    if fillings.is_empty() { Ok(key) } else { Digest::of_value(&(key, fillings)) }
}

/// For a manifest it is always the same, as all that such a cache has counts as outdated.
pub fn base_of(step: &Step) -> Result<Digest> {
    let layers = step.assembly.unshipped.iter().flat_map(|unshipped| &unshipped.base.layers);
    Digest::of_value(&Vec::from_iter(layers.map(|layer| layer.blob.digest)))
}

impl Mounted {
    /// In the order of their IDs.
    pub fn all_of(step: &Step) -> Result<Vec<Self>> {
        let setting = &step.setting;
        if step.run.caches.is_empty() && !step.run.has_cache {
            return Ok(Vec::new());
        }
        let (command, filling) = (command_of(setting, setting.id)?, filling_of(setting, setting.id, step.key)?);
        let new = |id: &str| Self {
            id: id.to_owned(),
            targets: Vec::new(),
            is_locked: false,
            seed: None,
            is_of_manifest: false,
            serves_offline: runs_with(setting, id).iter().any(|(_, run)| may_not_download(run)),
            command,
            filling,
            of_this_build: BTreeSet::new(),
            earlier: Vec::new(),
        };
        let mut all = BTreeMap::new();
        for cache in &step.run.caches {
            let mounted = all.entry(cache.id.as_str()).or_insert_with(|| new(&cache.id));
            mounted.targets.push(cache.to.clone());
            mounted.is_locked |= cache.is_locked;
            if let Some(seed) = step.run.mounts.iter().find(|mount| cache.is_seeded && mount.to == cache.to) {
                let source = seed.source.as_ref().map(|name| step.given.named(name)?.content()).transpose()?;
                mounted.seed = Some(Digest::of_value(&(source, &seed.from, seed.pack))?);
            }
            for (node, _) in runs_with(setting, &cache.id) {
                mounted.of_this_build.insert(command_of(setting, node)?);
            }
            mounted.earlier.extend(earlier_with(setting, &cache.id, &cache.to)?);
        }
        let of_manifest = step.run.has_cache.then(|| Self {
            targets: vec![STEP_CACHE.into()],
            is_locked: true,
            is_of_manifest: true,
            ..new(&step.slug())
        });
        Ok(all.into_values().chain(of_manifest).collect())
    }

    /// The earlier steps whose last runs with this cache were not those of this build.
    pub fn missing_from(&self, note: &Note) -> impl Iterator<Item = &Sharer> {
        let filling_of = |sharer: &Sharer| note.runs.get(&sharer.command).and_then(|run| run.filling);
        self.earlier.iter().filter(move |sharer| filling_of(sharer) != Some(sharer.filling))
    }

    /// What the cache may have of downloads that an empty machine would not have made by this step.
    pub fn downloads_of_others(&self, note: &Note) -> BTreeSet<String> {
        let others = note.runs.iter().filter(|(command, _)| self.earlier.iter().all(|it| it.command != **command));
        others.flat_map(|(_, run)| run.downloads.iter().cloned()).collect()
    }
}
