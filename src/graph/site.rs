//! What a node has beside its operation. None of it is in the operation's key, so a change here reruns nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::documents::manifest::Proof;
use crate::inputs::record::Response;
use crate::inputs::transfer::Transfer;
use crate::oci::layer::Layer;
use crate::platform::store::Digest;

#[derive(Clone, Default)]
pub struct Site {
    /// What the image's history says of its layer.
    pub label: String,
    /// Starts the message of a failure, as in `Dockerfile: line 4`.
    pub place: Option<String>,
    /// A step's name, and that of its image.
    pub step: String,
    pub image: String,
    /// Marks a step's output if other stages may be writing too.
    pub stage: Option<String>,
    pub timeout: Option<Duration>,
    /// The free space that a step insists on.
    pub disk: u64,
    /// Its transfers with their paths on this machine. The operation has only the hashes of their files.
    pub local_files: Vec<Transfer>,
    /// `None` for a step that a lock neither records nor proves.
    pub pins: Option<Pins>,
}

/// What a lock has for a step.
#[derive(Clone, Default)]
pub struct Pins {
    pub own: Arc<Recording>,
    /// Other runs of its command. One of them may be proven for its key.
    pub alike: Vec<Arc<Recording>>,
    /// Those of other steps, for the requests that its own lack.
    pub others: Arc<[Response]>,
    /// Whether the step must do with these, even in a build that records others.
    pub is_final: bool,
    /// In the build that proves them.
    pub first_run: Option<FirstRun>,
}

/// One run of a step, as a lock has it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    pub responses: Vec<Response>,
    /// Its layer, if a second run gave another.
    pub kept: Option<Layer>,
    /// In place of that, only the files that differed.
    pub random: Option<Layer>,
    pub proof: Option<Proof>,
}

/// What a step gave before its indexes were cut.
#[derive(Clone, Serialize)]
pub struct FirstRun {
    pub key: Digest,
    pub layer: Option<Layer>,
    /// Whether its pins answer otherwise than it was answered then.
    pub is_cut: bool,
    /// Whether more of the indexes can be kept, should it give other files.
    pub can_keep_more: bool,
}

impl Site {
    /// Two nodes with one `key` are still two if they give their layers other labels, or are pinned otherwise.
    pub(super) fn identity(&self, key: Digest) -> Result<Digest> {
        #[derive(Serialize)]
        struct Identity<'a> {
            key: Digest,
            label: &'a str,
            pins: Option<&'a Recording>,
        }
        Digest::of_value(&Identity { key, label: &self.label, pins: self.pins.as_ref().map(|pins| &*pins.own) })
    }
}

impl Recording {
    pub fn of(responses: Vec<Response>) -> Self {
        Self { responses, ..Self::default() }
    }
}

impl Pins {
    pub fn proven_for(&self, key: &Digest) -> Option<(&Arc<Recording>, Proof)> {
        [&self.own].into_iter().chain(&self.alike).find_map(|recording| {
            let proof = recording.proof?;
            (proof.inputs == Proof::inputs_of(key, &recording.responses).ok()?).then_some((recording, proof))
        })
    }

    /// One response for each request that it has, sorted by request.
    pub fn responses(&self) -> Vec<Response> {
        self.responses_beside(&self.own.responses)
    }

    /// The same, with these as its own.
    pub fn responses_beside(&self, own: &[Response]) -> Vec<Response> {
        let last_to_first = self.others.iter().rev().chain(own);
        let by_request: BTreeMap<_, _> = last_to_first.map(|response| (&response.request, response)).collect();
        by_request.into_values().cloned().collect()
    }
}
