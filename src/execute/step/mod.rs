//! Carries out a step's commands, or finds their result in the store.
//!
//! What happens depends on what the lock has for the step's key:
//! - a proof: the step gives the proven result, or fails (`proven.rs`);
//! - none: it runs once, from the lock's responses or with a network (`unproven.rs`), and may then be proven, from the
//!   same responses (`proof.rs`) or from cut ones (`proof_of_cut.rs`).

mod caches;
mod differences;
mod intake;
mod job;
mod mounts;
mod pause;
mod preflight;
mod proof;
mod proof_of_cut;
mod proven;
mod random;
mod released;
mod running;
mod setting;
mod unproven;

use anyhow::Result;
use std::sync::LazyLock;

use super::assembly::{Assembly, StepReport};
use super::given::Given;
use super::options::{EarlierResults, Network};
use super::unshipped::MadeBy;
use crate::graph::InFlight;
use crate::graph::Run;
use crate::inputs::record::{self, Mode, Response};
use crate::platform::held;
pub use proven::has_kept;
use setting::Step;
pub use setting::{Progress, Setback, Setting, Shared};
pub use unproven::tell_of_missing_proof;

/// For the whole process, as the targets of a bake file are built side by side.
static IN_FLIGHT: LazyLock<InFlight> = LazyLock::new(InFlight::default);

pub fn add<'a>(assembly: &mut Assembly<'a>, given: &Given<'_, 'a>, run: &Run, setting: Setting) -> Result<()> {
    let store = assembly.machine.store;
    let key = caches::key_with_sharers(&setting, run, given.key()?)?;
    let site = &given.node.site;
    let machine = assembly.machine;
    let mut step = Step { assembly, given, run, site, setting, key, only_fills_caches: false, is_rerun: false };
    let report = IN_FLIGHT.alone(key, || {
        step.is_rerun = machine.grants.reruns.has(site.stage.as_deref()) && held(&machine.rerun_steps).insert(key);
        carry_out(&step)
    })?;
    // That offers them to the shared cache. They are not fetched for a result that is there without them.
    let responses = &report.recording.responses;
    let is_final = !matches!(setting.options.network, Network::Discovering { .. });
    if is_final && store.shares_results() && responses.iter().filter_map(Response::blob).all(|blob| store.has(&blob)) {
        record::share(store, responses)?;
    }
    let wheels = intake::wheels_of(&step, responses)?;
    assembly.unshipped.iter_mut().for_each(|unshipped| unshipped.wheels.join(&wheels));
    if let Some(layer) = report.result.layer {
        assembly.push_of_step(layer, &given.node.site, run.empty_layer, MadeBy::Other)?;
    }
    assembly.state.steps.push(report.into());
    Ok(())
}

/// Runs a step that is done once more, from the responses that it had.
pub fn fill_caches(given: &Given, run: &Run, setting: Setting) -> Result<()> {
    let report = setting.progress.report_of(setting.id)?;
    let site = &given.node.site;
    let step = Step {
        assembly: given.below()?,
        given,
        run,
        site,
        setting,
        key: report.key,
        only_fills_caches: true,
        is_rerun: false,
    };
    let needs_secrets = report.recording.proof.is_none_or(|proof| proof.needs_secrets);
    let secrets = if needs_secrets { step.real_secrets()? } else { step.stand_ins() };
    if let Network::Open = setting.options.network {
        return step.run_from(&step.tape(Mode::Relaying, &[], &secrets), &secrets).map(drop);
    }
    step.replay(&report.recording.responses, &secrets).map(drop)
}

fn carry_out(step: &Step) -> Result<StepReport> {
    let pins = step.pins();
    if !step.assembly.format.records_unnoticed {
        return Ok(step.report(released::result(step, &pins.own)?, pins.own));
    }
    let may_record = step.site.pins.as_ref().is_some_and(|pins| !pins.is_final);
    let network = if may_record { step.setting.options.network } else { Network::Closed };
    if let Some((recording, proof)) = pins.proven_for(&step.key) {
        let is_lost = || recording.kept.is_some_and(|layer| !has_kept(step.assembly.machine.store, &layer));
        // A lock that is being written anyway can pin another layer in the place of a lost one.
        let may_replace = matches!(
            network,
            Network::Recorded { .. }
                | Network::Proving { .. }
                | Network::Discovering { earlier_results: EarlierResults::Ignored, .. }
        );
        if !(may_replace && is_lost()) {
            return Ok(step.report(proven::result(step, recording, proof)?, recording.clone()));
        }
    }
    match network {
        Network::Closed => unproven::replayed(step, &pins),
        Network::Open => unproven::without_lock(step),
        Network::Recorded { attempt } => unproven::recorded(step, &pins, attempt),
        Network::Discovering { attempt, earlier_results } => {
            unproven::discovered(step, &pins, attempt, earlier_results)
        }
        Network::Proving { attempt } => proof_of_cut::prove(step, &pins, attempt),
    }
}
