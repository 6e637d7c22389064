//! The operations for the parts of a lock that are no steps.

use std::collections::BTreeMap;

use anyhow::Result;
use oci_spec::image::{ANNOTATION_BASE_IMAGE_DIGEST, ANNOTATION_BASE_IMAGE_NAME};

use crate::documents::lockfile::{Base, Lock, Step};
use crate::documents::manifest::Codec;
use crate::documents::order::budget;
use crate::graph::operation::{Conda, Finish, Model, PlaceOfWheels, StepWheels, Variables, Wheels};
use crate::oci::image::Location;
use crate::packages::python::{PackageName, Pin};
use crate::packages::{conda, model};
use crate::report::Problem;

fn variables_of(lock: &Lock) -> BTreeMap<String, String> {
    lock.image.env.iter().map(|(name, value)| (name.to_string(), value.clone())).collect()
}

pub fn variables(lock: &Lock) -> Variables {
    Variables { variables: variables_of(lock), workdir: lock.image.workdir.as_ref().map(ToString::to_string) }
}

pub fn conda(lock: &Lock, plan: &conda::Plan) -> Conda {
    let layers = budget::conda_layers(lock, plan).into_iter().map(|pins| pins.into_iter().cloned().collect());
    Conda { plan: plan.clone(), layers: layers.collect() }
}

pub fn wheels(lock: &Lock, pins: &[&Pin], is_above_steps: bool) -> Result<Wheels> {
    let own = |layers: Vec<Vec<&Pin>>| -> Vec<Vec<PackageName>> {
        let own = layers.into_iter().filter(|layer| pins.iter().any(|pin| pin.name == layer[0].name));
        own.map(|layer| layer.iter().map(|pin| pin.name.clone()).collect()).collect()
    };
    let place = if is_above_steps {
        PlaceOfWheels::AboveSteps
    } else if lock.steps.is_empty() {
        PlaceOfWheels::Alone
    } else {
        PlaceOfWheels::BelowSteps
    };
    Ok(Wheels {
        layers: own(budget::wheel_layers(lock, false)?),
        layers_after_removal: budget::wheel_layers(lock, true).map(own).map_err(|error| Problem::of(&error)),
        place,
    })
}

pub fn step_wheels(lock: &Lock, step: &Step) -> StepWheels {
    let from_here_on = lock.steps.iter().skip_while(|other| other.name != step.name);
    StepWheels {
        provided: step.provides.clone(),
        still_to_come: from_here_on.flat_map(|step| step.provides.clone()).collect(),
    }
}

/// Those of the lock itself, and not of its stages.
pub fn models(lock: &Lock) -> Vec<Model> {
    lock.models.values().map(|pin| model(lock, pin)).collect()
}

pub fn model(lock: &Lock, pin: &model::Pin) -> Model {
    // With a network, the Hub's client would follow the live branch, and try to write that into the cache.
    let variables = [("HF_HUB_CACHE", pin.to.as_str()), ("HF_HUB_OFFLINE", "1")];
    let unstated = variables.into_iter().filter(|(name, _)| lock.image.env.keys().all(|it| it.as_str() != *name));
    Model {
        pin: pin.clone(),
        shards: budget::shard_layers(lock, pin).into_iter().map(|files| files.into_iter().cloned().collect()).collect(),
        variables: unstated.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
    }
}

pub fn finish(lock: &Lock) -> Finish {
    let mut annotations = BTreeMap::new();
    if let Base { image: Some(Location::Name(_, name)), digest: Some(digest), built: false, .. } = &lock.base
        && lock.format().describes_parts
    {
        annotations.insert(ANNOTATION_BASE_IMAGE_NAME.to_owned(), name.whole());
        annotations.insert(ANNOTATION_BASE_IMAGE_DIGEST.to_owned(), digest.to_string());
    }
    let first_own_layer = if lock.base.bootstrap.is_some() { 0 } else { lock.base.layers };
    Finish {
        settings: lock.image.clone(),
        variables: lock.image.is_like_docker().then(|| variables_of(lock)),
        annotations,
        zstd_from: (lock.image.compression == Some(Codec::Zstd)).then_some(first_own_layer),
    }
}
