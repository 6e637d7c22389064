//! The base: an image from elsewhere, a stage, or a bootstrap.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::assembly::{Assembly, State, cached_layer};
use super::clock::Clock;
use crate::apt;
use crate::image::{Image, Location};
use crate::layer::Tree;
use crate::lockfile::Lock;
use crate::machine::Machine;
use crate::python::Fetcher;
use crate::sandbox::require_runnable;
use crate::source::Sources;
use crate::util::Problem;

/// An assembly that holds only the lock's base. `folder` is the lock's.
pub fn start<'a>(machine: &'a Machine, lock: &Lock, folder: &'a Path, sources: &'a Sources) -> Result<Assembly<'a>> {
    let (format, platform) = (lock.format(), lock.platform());
    let image = match (&lock.base.bootstrap, &lock.base.digest, &lock.base.image) {
        (Some(plan), ..) => {
            require_runnable(platform)?;
            let make = || apt::bootstrap(machine, format, plan, platform);
            let layer = cached_layer(machine, format, "bootstrap", &(platform, plan.key()), make)?;
            let mut image = Image::empty(platform);
            image.push(layer, &format!("bootstrap {}", lock.base.suite.as_deref().unwrap_or_default()));
            image.set("Cmd", ["/bin/bash"].as_slice());
            image.set_variables([("LANG".into(), "C.UTF-8".into())]);
            image
        }
        _ if lock.base.scratch => Image::empty(platform),
        _ if let Some(stage) = &lock.base.stage => {
            super::stage(machine, stage, folder, true).context("cannot build the base")?
        }
        (_, Some(digest), Some(Location::File(form))) => {
            machine.fetch(&Location::File(form.at(folder.join(form.path()))), digest)?
        }
        (_, Some(digest), named) => machine.fetch(named.as_ref().unwrap_or(&Location::Digest(*digest)), digest)?,
        _ => bail!(Problem::usage("the lock has no base")),
    };
    if image.platform() != platform.to_string() {
        let problem = Problem::failed(format!("the base is for {}, not {platform}", image.platform()));
        bail!(problem.hint("set `platform` in [image], or choose another base"));
    }
    let tree = Tree::of(machine.store, &image.layers, machine.workers)?;
    image.layers.iter().for_each(|layer| machine.announce(layer));
    let state = State { content: image.layers.iter().map(|layer| layer.blob.digest).collect(), ..State::default() };
    let stages = lock.stages.iter().map(|(name, stage)| (name.clone(), (stage.clone(), Default::default()))).collect();
    let (fetcher, top) = (Fetcher::new(machine, sources, folder), image.layers.len());
    Ok(Assembly {
        machine,
        format,
        platform,
        folder,
        sources,
        fetcher,
        stages,
        apt_top: top,
        interpreter_top: top,
        clock: format.orders_times.then(|| Clock::above(&image, &tree)),
        image,
        tree,
        state,
    })
}
