//! Before a locked build runs its first step, it gets the downloads of all that are still to come.

use anyhow::{Context, Result};

use super::setting::{Step, title_of};
use crate::execute::options::Network;
use crate::graph::Node;
use crate::inputs::record::Response;
use crate::report::Problem;

/// apt leaves this beside its lists.
const APT_LISTS: &str = "var/lib/apt/lists/lock";

pub fn check(step: &Step) -> Result<()> {
    if !matches!(step.setting.options.network, Network::Closed) {
        return Ok(());
    }
    let once = || fetch_all(step).map_err(|error| Problem::of(&error));
    Ok(step.setting.shared.preflight.get_or_init(once).clone()?)
}

fn fetch_all(step: &Step) -> Result<()> {
    let fetch = |node: &Node, is_wanted: fn(&Response) -> bool| {
        // A step whose layer is kept does not run.
        let pins = node.site.pins.iter().filter(|pins| pins.own.kept.is_none());
        let responses = pins.flat_map(|pins| &pins.own.responses).filter(|response| is_wanted(response));
        step.fetcher().ahead(&Vec::from_iter(responses.cloned())).with_context(|| title_of(&node.site))
    };
    let graph = step.setting.graph;
    for node in graph.nodes().iter().filter(|node| !step.setting.progress.is_done(node)) {
        fetch(node, |_| true)?;
    }
    // A lock has a deb with the step that fetched its list.
    if step.assembly.tree.find(APT_LISTS).is_some() {
        for id in graph.stack(step.setting.id) {
            fetch(&graph[id], |response| response.request.url.ends_with(".deb"))?;
        }
    }
    Ok(())
}
