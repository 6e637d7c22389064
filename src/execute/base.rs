//! The start of an image: one from elsewhere, a finished stage, a bootstrap, or nothing.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::assembly::{Assembly, Listeners, State, cached_layer};
use super::clock::Clock;
use super::given::{Given, Outcome};
use super::unshipped::{Unshipped, Wheels};
use crate::graph::operation::{Base, Origin};
use crate::machine::Machine;
use crate::machine::sandbox::require_runnable;
use crate::oci::image::{Image, Platform};
use crate::oci::layer::{Layer, Tree};
use crate::packages::apt;
use crate::packages::python::Fetcher;
use crate::packages::source::Sources;
use crate::platform::store::key;
use crate::report::Problem;

key! {
    struct Bootstrapped<'a>: "bootstrap" => Layer { platform: Platform, packages: apt::PlanKey<'a> }
}

/// `folder` is where local paths start.
pub fn start<'a>(
    machine: &'a Machine<'a>,
    folder: &'a Path,
    listeners: Listeners,
    base: &Base,
    given: &Given,
) -> Result<Assembly<'a>> {
    let Base { format, platform, most_layers, .. } = *base;
    let image = match &base.origin {
        Origin::Nothing => Image::empty(platform),
        Origin::Below => given.below()?.image.clone(),
        Origin::Bootstrap(plan) => bootstrap(machine, base, plan, &given.node.site.label)?,
        Origin::Image { location, digest } => machine.fetch(&location.within(folder), digest)?,
    };
    if image.platform() != platform.to_string() {
        let problem = Problem::failed(format!("the base is for {}, not {platform}", image.platform()));
        bail!(problem.hint("pass --platform, set `platform` in a manifest's [image], or choose another base"));
    }
    let tree = Tree::of(machine.store, &image.layers, machine.workers)?;
    image.layers.iter().for_each(|layer| listeners.announce(layer));
    let mut sources = Sources::default();
    for outcome in given.inputs.values() {
        if let Outcome::Source(source) = &**outcome {
            sources.0.extend(source.0.clone());
        }
    }
    let sources = Arc::new(sources);
    let unshipped = base.is_loose.then(|| Unshipped {
        base: image.clone().into(),
        tree_of_base: tree.clone(),
        steps: Vec::new(),
        wheels: Wheels::default(),
    });
    Ok(Assembly {
        machine,
        format,
        platform,
        folder,
        fetcher: Arc::new(Fetcher::new(machine, sources.clone(), folder)),
        sources,
        listeners,
        apt_top: image.layers.len(),
        interpreter_top: image.layers.len(),
        most_layers,
        unshipped,
        clock: format.orders_times.then(|| Clock::above(&image, &tree)),
        state: State { files: image.layers.iter().map(|layer| layer.blob.digest).collect(), ..State::default() },
        image,
        tree,
    })
}

fn bootstrap(machine: &Machine, base: &Base, plan: &apt::Plan, label: &str) -> Result<Image> {
    let Base { format, platform, .. } = *base;
    require_runnable(platform)?;
    let key = Bootstrapped { platform, packages: plan.key() };
    let layer = cached_layer(machine, format, &key, || apt::bootstrap(machine, format, plan, platform))?;
    let mut image = Image::empty(platform);
    image.push(layer, label);
    image.set("Cmd", ["/bin/bash"].as_slice());
    image.set_variables([("LANG".into(), "C.UTF-8".into())]);
    Ok(image)
}
