//! A layer of apt packages: the image's own, or the tools of a build.

use anyhow::Result;

use super::assembly::{Assembly, cached_layer};
use crate::documents::installed;
use crate::machine::sandbox::require_runnable;
use crate::oci::layer::Layer;
use crate::packages::apt;
use crate::platform::store::key;

key! {
    struct LayerOfDebs<'a>: "apt" => Layer { below: &'a [Layer], packages: apt::PlanKey<'a> }
}

pub fn add(assembly: &mut Assembly, plan: &apt::Plan, label: &str) -> Result<()> {
    assembly.push(layer(assembly, plan)?, label)?;
    assembly.apt_top += 1;
    Ok(())
}

pub fn layer(assembly: &Assembly, plan: &apt::Plan) -> Result<Layer> {
    let Assembly { machine, format, platform, ref tree, .. } = *assembly;
    require_runnable(platform)?;
    let below = &assembly.image.layers[..assembly.apt_top];
    cached_layer(machine, format, &LayerOfDebs { below, packages: plan.key() }, || {
        apt::install(
            machine,
            format,
            plan,
            below,
            tree,
            &installed::debs(machine.store, tree, platform.architecture())?,
        )
    })
}
