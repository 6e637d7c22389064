//! Makes a loose layer of the files that a step has left, and stores only the contents that are new.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::setting::Step;
use crate::execute::options::Network;
use crate::execute::unshipped::Wheels;
use crate::graph::Operation;
use crate::inputs::record::Response;
use crate::machine::sandbox::{Forbidden, Stock};
use crate::oci::layer::{Layer, Loose};
use crate::packages::python::members_of;
use crate::platform::parallel;
use crate::platform::store::key;

/// A smaller file is not worth a reference to the pack of an earlier step, which another machine would have to fetch.
const SMALLEST_SHARED: u64 = 64 << 10;

key! {
    /// With no lock, a step keeps its download caches, and so asks only once for each wheel.
    struct WheelsOfCaches<'a>: "downloaded" => Vec<Response> { caches: Vec<&'a str> }
}

/// The wheels that the step's files may have come from, if it got these `responses`.
pub fn wheels_of(step: &Step, responses: &[Response]) -> Result<Wheels> {
    let store = step.assembly.machine.store;
    if step.run.caches.is_empty() || !matches!(step.setting.options.network, Network::Open) {
        return Ok(Wheels::among(responses));
    }
    let key = WheelsOfCaches { caches: step.run.caches.iter().map(|cache| cache.id.as_str()).collect() };
    let earlier = store.recall(&key).unwrap_or_default();
    let is_stored = |response: &&Response| response.blob().is_some_and(|blob| store.has(&blob));
    let wheels = Wheels::among(earlier.iter().chain(responses).filter(is_stored));
    store.remember(&key, &wheels.responses().cloned().collect()).map(|()| wheels)
}

/// It takes `folder` away.
pub fn layer_of(step: &Step, folder: PathBuf, forbidden: Vec<Forbidden>, responses: &[Response]) -> Result<Layer> {
    let sandbox = &step.assembly.machine.sandbox;
    let layer = sandbox.take_in(&folder, Vec::new(), forbidden, stock(step, responses)?);
    let layer = layer.inspect_err(|_| drop(sandbox.remove(folder.clone())));
    let (layer, files) = layer.with_context(|| format!("cannot collect the files of {}", step.title()))?;
    if step.precedes_packing() {
        step.setting.shared.copies.keep(step.assembly.machine.store, &files, &folder);
    }
    let mut above = step.setting.graph.built_on(step.setting.id).skip(1);
    if above.any(|node| matches!(node.operation, Operation::Run(_))) {
        sandbox.adopt(folder, &layer)?;
    } else {
        sandbox.remove_soon(&folder)?;
    }
    Ok(layer)
}

fn stock(step: &Step, responses: &[Response]) -> Result<Stock> {
    let machine = step.assembly.machine;
    let store = machine.store;
    let is_here = |response: &&Response| response.sha256.is_some_and(|digest| store.find(&digest).is_some());
    let downloads = responses.iter().filter(is_here).filter_map(Response::blob).collect();
    let mut stock = Stock { downloads, ..Stock::default() };
    // A step that changes the owner of a whole environment has all of that in its layer.
    for below in step.assembly.unshipped.iter().flat_map(|unshipped| &unshipped.steps) {
        let places = Loose::read(store, &below.layer)?.places.into_iter();
        stock.places.extend(places.filter(|(content, _)| content.size >= SMALLEST_SHARED));
    }
    let mut wheels = wheels_of(step, responses)?;
    // It may install those that a stage has downloaded for it.
    for mounted in step.run.mounts.iter().flat_map(|mount| &mount.source) {
        let stage = step.given.named(mounted)?.image().ok().and_then(|stage| stage.unshipped.as_ref());
        stage.iter().for_each(|stage| wheels.join(&stage.wheels));
    }
    let wheels = Vec::from_iter(wheels.responses().filter(is_here).filter_map(Response::blob));
    stock
        .places
        .extend(parallel::map(machine.workers, &wheels, |wheel| members_of(store, *wheel))?.into_iter().flatten());
    Ok(stock)
}
