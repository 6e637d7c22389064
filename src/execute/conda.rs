//! The layers of `[conda]`: what the base loses, the packages, and what their scripts make.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::assembly::{Assembly, cached_layer};
use super::wheels::deletions;
use crate::graph::operation::Conda;
use crate::machine::sandbox::{Capture, Job, require_runnable};
use crate::oci::layer::Layer;
use crate::packages::conda::{self, Contents, Pin, Plan};
use crate::platform::parallel;
use crate::platform::store::key;
use crate::report::progress::Task;
use crate::text;

const LINK_SCRIPT: &str = include_str!("link.sh");

/// The headers of the folders that lead to the prefix, and the image's layers if it has that prefix already.
type Below<'a> = (BTreeMap<PathBuf, Vec<u8>>, Option<&'a [Layer]>);

key! {
    struct LayerOfPackages<'a>: "conda" => Layer {
        below: &'a Below<'a>,
        prefix: &'a str,
        site_packages: &'a Option<String>,
        linked_folders: &'a BTreeMap<String, String>,
        packages: Vec<Pin>,
    }
}
key! {
    struct LayerOfScripts<'a>: "conda" => Layer {
        below: &'a [Layer],
        post_link: &'a [String],
        bytecode: bool,
        script: &'a str,
    }
}

pub fn add(assembly: &mut Assembly, Conda { plan, layers }: &Conda) -> Result<()> {
    if !plan.removed.is_empty() {
        let layer = deletions(assembly.machine, &assembly.tree, &replaced_files(assembly, plan)?)?;
        assembly.push(layer, "remove replaced conda packages")?;
    }
    let Assembly { machine, format, ref image, ref tree, .. } = *assembly;
    let mut groups: Vec<_> = layers.iter().map(Vec::from_iter).enumerate().collect();
    groups.sort_by_key(|(_, pins)| Reverse(pins.iter().map(|pin| pin.size).sum::<u64>()));
    // A new prefix takes nothing from the layers below but the folders that lead to it.
    let mut parents = BTreeMap::from([(PathBuf::from(tree.resolve(plan.prefix.as_str())?), Vec::new())]);
    tree.add_parents(&mut parents, |folder| folder.header())?;
    let below = (parents, tree.find(plan.prefix.as_str()).map(|_| image.layers.as_slice()));
    let layers = parallel::map(machine.workers, &groups, |(position, pins)| {
        let own = pins.iter().map(|pin| Pin { required_by: Vec::new(), ..(*pin).clone() });
        let key = LayerOfPackages {
            below: &below,
            prefix: plan.prefix.as_str(),
            site_packages: &plan.site_packages,
            linked_folders: &plan.linked_folders,
            packages: own.collect(),
        };
        let layer = cached_layer(machine, format, &key, || conda::layer(machine, plan, pins, tree))?;
        assembly.listeners.announce(&layer);
        let names = text::join(pins.iter().map(|pin| format!("{}={}", pin.name, pin.version)), " ");
        Ok((*position, (layer, format!("conda {names}"))))
    })?;
    assembly.push_all(BTreeMap::from_iter(layers).into_values().collect())?;
    if plan.runs_commands() {
        let key = LayerOfScripts {
            below: &assembly.image.layers,
            post_link: &plan.post_link,
            bytecode: plan.bytecode,
            script: LINK_SCRIPT,
        };
        let layer = cached_layer(machine, format, &key, || link(assembly, plan))?;
        assembly.push(layer, "conda scripts and bytecode")?;
    }
    assembly.image.set_variables(plan.env.clone());
    Ok(())
}

/// The topmost paths that go with the base's packages.
fn replaced_files(assembly: &Assembly, plan: &Plan) -> Result<Vec<PathBuf>> {
    let (tree, prefix) = (&assembly.tree, plan.prefix.as_str());
    let installed = conda::installed_in(assembly.machine.store, &assembly.image.layers, tree, prefix)?;
    let (gone, staying): (Vec<_>, Vec<_>) = installed.iter().partition(|(name, _)| plan.removed.contains_key(*name));
    let kept: BTreeSet<_> = staying.iter().flat_map(|(_, package)| &package.files).collect();
    let records = plan.removed.iter().map(|(name, release)| format!("conda-meta/{name}-{release}.json"));
    let files = gone.iter().flat_map(|(_, package)| &package.files).filter(|file| !kept.contains(file)).cloned();
    let paths = files.chain(records).map(|file| tree.place(&format!("{prefix}/{file}")));
    Ok(tree.emptied_by(&paths.collect::<Result<_>>()?, &tree.resolve(prefix)?))
}

fn link(assembly: &Assembly, plan: &Plan) -> Result<Layer> {
    let Assembly { machine, format, ref image, .. } = *assembly;
    require_runnable(assembly.platform)?;
    conda::fetch_all(machine, &plan.packages)?;
    let _task = Task::start("Running conda's scripts, and compiling", None);
    let (prefix, mut sources) = (plan.prefix.as_str(), machine.store.temporary_file()?.into_file());
    let mut command = Vec::from(["sh", "-c", LINK_SCRIPT, "link"].map(str::to_owned));
    for name in &plan.post_link {
        let pin = plan.packages.iter().find(|pin| pin.name == *name).context("a script's package is not locked")?;
        command.extend([name.clone(), pin.version.clone(), Contents::of(machine.store, pin)?.build_number()]);
    }
    for pin in plan.packages.iter().filter(|pin| plan.bytecode && pin.subdir == "noarch") {
        let contents = Contents::of(machine.store, pin)?;
        let modules = contents.paths().filter(|path| path.ends_with(".py"));
        for path in modules.filter_map(|path| path.strip_prefix("site-packages/")) {
            writeln!(sources, "{prefix}/{}/{path}", plan.site_packages.as_deref().unwrap_or_default())?;
        }
    }
    sources.rewind()?;
    let variables = [
        ("PREFIX", prefix.to_owned()),
        ("CONDA_PREFIX", prefix.to_owned()),
        ("COMPILES", if plan.bytecode { "yes" } else { "" }.to_owned()),
        ("PATH", format!("{prefix}/bin:{}", crate::oci::image::DEFAULT_PATH)),
    ];
    let job = Job::new(command).with_variables(variables.map(|(name, value)| (name.to_owned(), value)));
    let capture = Capture { format, ..Capture::default() };
    let (output, layer) = machine.sandbox.collect(&image.layers, &job, sources.into(), Some(capture))?;
    output.require("finishing the conda packages").and_then(|_| layer.context("conda's scripts left no layer"))
}
