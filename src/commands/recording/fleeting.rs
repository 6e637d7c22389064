//! The downloads that their servers may not keep. The small ones go beside the lock, and the user is told of the rest.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use indicatif::HumanBytes;

use crate::commands::locked::PinnedDockerfile;
use crate::documents::lockfile::pins::Pins;
use crate::graph::Operation;
use crate::inputs::cut::carry::{self, Answer};
use crate::inputs::cut::served;
use crate::inputs::record::Response;
use crate::machine::Machine;
use crate::platform::store::Digest;
use crate::platform::{WebUrl, http};
use crate::text;

const MOST_LISTED: usize = 40;

/// What the `ADD`s download.
fn added(pins: &Pins) -> Vec<Response> {
    pins.sources.iter().filter_map(Response::of_source).collect()
}

/// `pins` has one for each `RUN`, in order.
pub fn carried(machine: &Machine, pinned: &PinnedDockerfile, pins: &Pins) -> Result<BTreeMap<Digest, Vec<u8>>> {
    let steps = &pins.steps;
    let lowered = pinned.lowered(None)?;
    let mut answers = Vec::new();
    for (run, pin) in lowered.runs.iter().zip(steps) {
        let has_secrets = matches!(&lowered.graph[run.node].operation, Operation::Run(run) if !run.secrets.is_empty());
        let answer = |response| Answer { response, may_have_needed_a_secret: has_secrets };
        answers.extend(pin.recorded.responses.iter().map(answer));
    }
    let added = added(pins);
    for response in &added {
        // An `ADD` is given every login, and its query may be a signature.
        let url = WebUrl::foreign(&response.request.url)?;
        let has_a_login = [&url, &machine.http.mirrored(&url)?].iter().any(|url| http::login_for(url).is_some());
        answers.push(Answer { response, may_have_needed_a_secret: has_a_login || url.url().query().is_some() });
    }
    let private = Vec::from_iter(pinned.flags.arguments.values().cloned());
    let random = steps.iter().filter_map(|pin| Some(pin.random?.blob.digest));
    let all = carry::choose(machine, &answers, &private)?.into_iter().chain(random);
    all.map(|digest| Ok((digest, machine.store.read(&digest)?))).collect()
}

/// `pins` are as the lock has them, so with no argument's value.
pub fn tell_of_what_nobody_keeps(
    pinned: &PinnedDockerfile,
    pins: &Pins,
    carried: &BTreeMap<Digest, Vec<u8>>,
) -> Vec<String> {
    let mut all = BTreeSet::new();
    let responses = pins.steps.iter().flat_map(|pin| served(&pin.recorded)).chain(added(pins));
    for response in responses.filter(|response| response.is_success() && !response.lasts()) {
        let blob = response.blob().filter(|blob| !carried.contains_key(&blob.digest));
        all.extend(blob.map(|blob| (response.request.url, blob.size)));
    }
    for pin in &pins.steps {
        all.extend(
            pin.kept.map(|layer| (format!("the layer of the step {} of {}", pin.name, pin.stage), layer.blob.size)),
        );
    }
    if !all.is_empty() {
        let mut lines = Vec::from_iter(
            all.iter().take(MOST_LISTED).map(|(name, size)| format!("  {name} ({})", HumanBytes(*size))),
        );
        lines.extend((all.len() > MOST_LISTED).then(|| format!("  and {} more", all.len() - MOST_LISTED)));
        tracing::warn!(
            "nobody is known to keep these, so the lock alone may not be enough later:\n{}\n\
             Save them with `mlimg build {} --cache HOST/REPOSITORY`, and give later builds the same --cache",
            text::join(lines, "\n"),
            pinned.dockerfile.path.display()
        );
    }
    all.into_iter().map(|(name, _)| name).collect()
}
