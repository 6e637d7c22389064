//! A step whose key its lock has no proof for, as after an edit to the code below it. It runs once.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::setting::{Setback, Step};
use super::{preflight, proof};
use crate::execute::assembly::{StepReport, StepResult};
use crate::execute::options::{EarlierResults, Network};
use crate::execute::script::LAST_LINES;
use crate::graph::{Pins, Recording};
use crate::inputs::record::{self, Asked, Mode, Response, Secrets};
use crate::machine::Machine;
use crate::platform::store::{Digest, key};
use crate::report::Problem;

key! {
    /// A run that needed no response but the `known` ones.
    struct FromPins<'a>: "step" => Replayed { format: String, step: Digest, known: &'a [Response], secrets: Digest }
}
key! {
    /// The latest such run, for `run` and `verify`, which take no secrets. It is never shared.
    struct WithAnySecrets<'a>: "step" => Replayed { step: Digest, known: &'a [Response] }
}
key! {
    struct WithoutLock: "step" => Ran { format: String, step: Digest, secrets: Digest, limits: Digest }
}
key! {
    struct FirstRun<'a>: "recording" => Ran { attempt: Digest, step: Digest, known: &'a [Response], secrets: Digest }
}
key! {
    struct ProvenRun: "recording" => Recording { attempt: Digest, step: Digest, secrets: Digest, files: Digest }
}

#[derive(Serialize, Deserialize)]
struct Replayed {
    result: StepResult,
    asked: BTreeSet<Asked>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Ran {
    result: StepResult,
    responses: Vec<Response>,
}

impl Ran {
    fn is_usable(&self, machine: &Machine) -> bool {
        let mut bodies = self.responses.iter().filter_map(Response::blob);
        self.result.is_usable(machine) && bodies.all(|blob| machine.store.has(&blob))
    }
}

impl Replayed {
    fn new(ran: Ran) -> Self {
        Self { result: ran.result, asked: ran.responses.into_iter().map(|response| response.request).collect() }
    }

    fn with_responses(self, known: &[Response]) -> Ran {
        let was_asked = |request: &Asked| self.asked.contains(request) || self.asked.contains(&request.as_head());
        let responses = known.iter().filter(|response| was_asked(&response.request)).cloned().collect();
        Ran { result: self.result, responses }
    }

    /// It is said to have had all of its own responses, as a client may ask for some only on some runs.
    fn report(self, step: &Step, pins: &Pins, known: &[Response]) -> StepReport {
        let own: BTreeSet<_> = pins.own.responses.iter().map(|response| &response.request).collect();
        let is_used = |request: &Asked| own.contains(request) || (self.asked.contains(request) && !request.is_head());
        let responses = known.iter().filter(|response| is_used(&response.request)).cloned().collect();
        step.report(self.result, Recording::of(responses).into())
    }
}

fn from_pins<'k>(step: &Step, known: &'k [Response], secrets: &Secrets) -> Result<FromPins<'k>> {
    Ok(FromPins { format: step.assembly.format.key(), step: step.key, known, secrets: secrets.digest()? })
}

/// With no network.
pub fn replayed(step: &Step, pins: &Pins) -> Result<StepReport> {
    let machine = step.assembly.machine;
    let known = if step.run.is_recorded() { pins.responses() } else { Vec::new() };
    let is_usable = |replayed: &Replayed| step.takes(&replayed.result);
    let latest = WithAnySecrets { step: step.key, known: &known };
    let secrets = match step.real_secrets() {
        Ok(secrets) => secrets,
        Err(missing) => {
            let replayed = machine.store.recall(&latest).filter(is_usable).ok_or(missing)?;
            return Ok(replayed.report(step, pins, &known));
        }
    };
    let key = from_pins(step, &known, &secrets)?;
    let replayed = match machine.store.look_up(&key, is_usable)? {
        Some(replayed) if step.site.pins.is_some() => replayed,
        Some(replayed) => {
            tracing::info!("The step {} has run before", step.site.step);
            replayed
        }
        None => machine.store.keep(&key, Replayed::new(replay(step, pins, &known, &secrets)?))?,
    };
    if !step.run.secrets.is_empty() {
        machine.store.remember(&latest, &replayed)?;
    }
    Ok(replayed.report(step, pins, &known))
}

fn replay(step: &Step, pins: &Pins, known: &[Response], secrets: &Secrets) -> Result<Ran> {
    step.make_ready()?;
    preflight::check(step)?;
    step.assembly.machine.store.gather(pins.own.responses.iter().filter_map(Response::blob))?;
    let tape = step.tape(Mode::Replaying, known, secrets);
    let result = step.run_from(&tape, secrets);
    if let Some(request) = tape.first_unknown() {
        let problem = Problem::stale(format!("the lock is stale: {} asks for {request}, which it lacks", step.title()));
        bail!(problem.hint(match step.assembly.unshipped {
            Some(_) => "run `mlimg lock Dockerfile`, with the flags of this build".to_owned(),
            None => format!("run `mlimg lock MANIFEST --upgrade {}`", step.site.step),
        }));
    }
    let responses = tape.responses();
    let explain = |error: anyhow::Error| {
        if responses.iter().all(|response| response.page().is_none()) {
            return error;
        }
        let hint = "its indexes offered only what the lock pins; if a requirement has changed, run `mlimg lock`";
        Problem::of(&error).hint(hint).into()
    };
    let ran = Ran { result: result.map_err(explain)?, responses };
    step.tell_of_replay(&ran.responses);
    let is_of_dockerfile = step.assembly.unshipped.is_some();
    if is_of_dockerfile && step.site.pins.is_some() && matches!(step.setting.options.network, Network::Closed) {
        tell_of_missing_proof(&step.title(), pins);
    }
    Ok(ran)
}

pub fn tell_of_missing_proof(title: &str, pins: &Pins) {
    let remedy = "`mlimg lock --upgrade proofs`";
    if pins.own.random.is_some() || pins.own.kept.is_some() {
        tracing::warn!(
            "{title} writes other files on each run, and its inputs have changed since it was locked, \
             so another machine gets another digest until you run {remedy}"
        );
    } else {
        tracing::info!("The inputs of {title} have changed, so nothing checks its files until you run {remedy}");
    }
}

pub fn without_lock(step: &Step) -> Result<StepReport> {
    let machine = step.assembly.machine;
    let secrets = step.real_secrets()?;
    let limits = machine.grants.digest_of_limits();
    let key = WithoutLock { format: step.assembly.format.key(), step: step.key, secrets: secrets.digest()?, limits };
    let run = || with_network(step, Mode::Relaying, &[], &secrets).map_err(|failure| failure.error);
    let ran = machine.store.memoize(&key, |ran| step.takes(&ran.result), run)?;
    if step.is_rerun {
        // Its servers may have sent something newer, which is why one runs it again.
        machine.store.share_as_latest(&key, &ran)?;
    }
    let Ran { result, responses } = ran;
    Ok(step.report(result, Recording::of(responses).into()))
}

/// For a lock that pins its responses whole.
pub fn recorded(step: &Step, pins: &Pins, attempt: Digest) -> Result<StepReport> {
    let machine = step.assembly.machine;
    let known = if step.run.is_recorded() { pins.responses() } else { Vec::new() };
    let secrets = step.real_secrets()?;
    let run = || {
        record::share(machine.store, &pins.own.responses).with_context(|| step.title())?;
        match with_network(step, Mode::Recording, &known, &secrets) {
            // An index from before may not list what the step now wants.
            Err(failure) if failure.has_used_pins && !step.is_stopping() => {
                tracing::warn!("{} fails with its earlier responses, so it is recorded anew", step.title());
                with_network(step, Mode::Recording, &[], &secrets)
            }
            other => other,
        }
        .map_err(|failure| failure.error)
    };
    let first = FirstRun { attempt, step: step.key, known: &known, secrets: secrets.digest()? };
    let ran = machine.store.memoize(&first, |ran| ran.is_usable(machine), run)?;
    let second = ProvenRun { attempt, step: step.key, secrets: secrets.digest()?, files: ran.result.digest()? };
    let prove = || proof::prove(step, &ran.result, &ran.responses, &secrets);
    let recording = machine.store.memoize(&second, |recording| recording.responses == ran.responses, prove)?;
    Ok(step.report(ran.result, recording.into()))
}

/// For a lock that will have its indexes cut, and that may or may not have to be written.
pub fn discovered(step: &Step, pins: &Pins, attempt: Digest, earlier_results: EarlierResults) -> Result<StepReport> {
    let machine = step.assembly.machine;
    let store = machine.store;
    let known = if step.run.is_recorded() { pins.responses() } else { Vec::new() };
    let secrets = step.real_secrets()?;
    let plain = from_pins(step, &known, &secrets)?;
    let is_new = |response: &Response| !is_among(&known, response);
    let run = || {
        if earlier_results == EarlierResults::Taken
            && let Some(replayed) = store.look_up(&plain, |replayed| step.takes(&replayed.result))?
        {
            return Ok(replayed.with_responses(&known));
        }
        record::share(store, &pins.own.responses).with_context(|| step.title())?;
        let ran =
            with_network(step, Mode::Discovering, &known, &secrets).map_err(|Failure { error, has_used_pins }| {
                let message = format!("{error:#}");
                let output = message.split_once(LAST_LINES).map_or("", |(_, lines)| lines).to_owned();
                step.note(Setback::Run { node: step.setting.id, has_used_pins, output });
                error
            })?;
        if !ran.responses.iter().any(is_new) {
            store.keep(&plain, Replayed::new(ran.clone()))?;
        }
        Ok(ran)
    };
    let first = FirstRun { attempt, step: step.key, known: &known, secrets: secrets.digest()? };
    let Ran { result, responses } = store.memoize(&first, |ran| ran.is_usable(machine), run)?;
    let has_new_responses = responses.iter().any(is_new);
    Ok(StepReport { has_new_responses, ..step.report(result, Recording::of(responses).into()) })
}

/// `known` is sorted by request. A known GET also answers a HEAD.
fn is_among(known: &[Response], response: &Response) -> bool {
    let find = |request: &Asked| known.binary_search_by(|other| other.request.cmp(request)).ok();
    match find(&response.request) {
        Some(position) => known[position] == *response,
        None => response.request.is_head() && find(&response.request.as_get()).is_some(),
    }
}

struct Failure {
    error: anyhow::Error,
    /// Whether the step may do better with fewer of the known responses.
    has_used_pins: bool,
}

/// The known responses are used where the step asks the same.
fn with_network(step: &Step, mode: Mode, known: &[Response], secrets: &Secrets) -> Result<Ran, Failure> {
    step.make_ready().map_err(|error| Failure { error, has_used_pins: false })?;
    let tape = step.tape(mode, known, secrets);
    let result =
        step.run_from(&tape, secrets).map_err(|error| Failure { error, has_used_pins: tape.may_be_outdated() })?;
    let responses = tape.responses();
    step.tell_of_replay(responses.iter().filter(|response| is_among(known, response)));
    Ok(Ran { result, responses })
}
