//! Installs locked packages with the real dpkg, offline, and makes a layer of the result.

use std::collections::BTreeMap;
use std::process::Stdio;

use anyhow::{Context, Result};

use super::deb;
use super::fetch::fetch;
use super::plan::{Action, Deb, Plan};
use super::status::Installed;
use crate::format::Format;
use crate::machine::Machine;
use crate::machine::sandbox::{Capture, INPUTS, Job};
use crate::oci::layer::{Layer, Tree};
use crate::platform::parallel;
use crate::report::progress::Task;

pub(super) const DPKG: &str = "dpkg --force-unsafe-io --force-confdef --force-confold --force-hold";

/// `installed` is what the base has, whose `layers` and `tree` these are.
pub fn install(
    machine: &Machine,
    format: Format,
    plan: &Plan,
    layers: &[Layer],
    tree: &Tree,
    installed: &BTreeMap<String, Installed>,
) -> Result<Layer> {
    machine.sandbox.require_many_ids("installing apt packages")?;
    fetch(machine, plan, layers, tree)?;
    let mut steps = Vec::new();
    for run in plan.order.chunk_by(|a, b| a.action == b.action) {
        let names = run.iter().map(|step| step.package.as_str());
        let file = |name| {
            let deb = plan.packages.iter().find(|deb| deb.name == name);
            deb.map(file_name).with_context(|| format!("the lock unpacks {name} but does not pin it"))
        };
        // apt has checked the order, in which dependencies may be unmet for a while.
        let (option, operands) = match run[0].action {
            Action::Remove => ("--purge", names.map(str::to_owned).collect()),
            Action::Configure => ("--configure", names.map(str::to_owned).collect()),
            Action::Unpack => ("--auto-deconfigure --unpack", names.map(file).collect::<Result<Vec<_>>>()?),
        };
        steps.push(format!("{DPKG} --force-depends --no-triggers {option} {}", quote(&operands)?));
    }
    steps.push(format!("{DPKG} --configure --pending"));
    // Unpacking a package lifts its hold.
    let held = plan.packages.iter().filter(|deb| installed.get(&deb.name).is_some_and(|old| old.is_held));
    for deb in held {
        steps.push(format!("echo {} hold | dpkg --set-selections", shlex::try_quote(&deb.name)?));
    }
    let _task = Task::start(&format!("Installing {} apt packages", plan.packages.len()), None);
    run_dpkg(machine, format, plan, layers, &steps, false)
}

/// The name under which `run_dpkg` shows the package to dpkg.
pub(super) fn file_name(deb: &Deb) -> String {
    format!("{}.deb", deb.sha256.hex())
}

pub(super) fn quote(words: &[String]) -> Result<String> {
    Ok(shlex::try_join(words.iter().map(String::as_str))?)
}

pub(super) fn run_dpkg(
    machine: &Machine,
    format: Format,
    plan: &Plan,
    layers: &[Layer],
    steps: &[String],
    everything: bool,
) -> Result<Layer> {
    parallel::map(machine.workers, &plan.packages, |package| {
        deb::check_expansion(machine.store, &package.sha256).with_context(|| format!("cannot install {}", package.name))
    })?;
    let inputs = machine.store.temporary_folder()?;
    for deb in &plan.packages {
        fs_err::hard_link(machine.store.checked_path(&deb.sha256)?, inputs.path().join(file_name(deb)))?;
    }
    fs_err::write(inputs.path().join("steps"), steps.join("\n"))?;
    fs_err::write(inputs.path().join("compile.py"), format.bytecode_script)?;
    let job = Job::new(["sh", "-c", format.apt_script, INPUTS]).with_inputs(inputs.path(), false);
    let capture = Capture { everything, format, ..Capture::default() };
    let (output, layer) = machine.sandbox.collect(layers, &job, Stdio::null(), Some(capture))?;
    output.require("dpkg").and_then(|_| layer.context("dpkg left no layer"))
}
