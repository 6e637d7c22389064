//! Shares among the wheels the layers that the other operations leave.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::{Operation, operations};
use crate::format::Format;
use crate::lockfile::Lock;
use crate::python::Pin;
use crate::store::Digest;
use crate::util::Problem;

/// The pins of each wheel layer, bottom first. `deletes` says whether the first wheels need a layer that deletes
/// files of the base, which only the base's files can tell.
pub fn wheel_layers(lock: &Lock, deletes: bool) -> Result<Vec<Vec<&Pin>>> {
    let operations = operations(lock);
    let used = operations.iter().map(Operation::reserved_layers).sum::<usize>() + usize::from(deletes);
    let parts = operations.iter().filter(|operation| !operation.pins().is_empty()).count();
    let (least, most) = (used + parts, lock.max_layers());
    if least > most {
        let problem = Problem::failed(format!(
            "the image needs {least} layers, {} of them the base's, and may have {most}",
            lock.base.layers
        ));
        bail!(
            problem.hint("raise `max-layers` in [image], but Docker stops near 125; or use a base with fewer layers")
        );
    }
    let (room, pins) = (most - used, lock.pip.iter().flat_map(|plan| &plan.packages));
    let (late, early): (Vec<_>, Vec<_>) =
        pins.partition(|pin| pin.late && (room > 1 || operations.iter().any(Operation::runs_commands)));
    let top = group(lock.format(), late, if early.is_empty() { room } else { (room / 4).max(1) });
    Ok([group(lock.format(), early, room - top.len()), top].concat())
}

fn group(format: Format, mut pins: Vec<&Pin>, room: usize) -> Vec<Vec<&Pin>> {
    pins.sort_by_key(|pin| (Reverse(pin.size), &pin.name));
    let buckets = (room / 2).clamp(1, format.shared_layers);
    let alone =
        pins.iter().take(room.saturating_sub(buckets)).take_while(|pin| pin.size >= format.own_layer_from).count();
    // By name alone, so that a new version stays in its bucket and changes no other.
    let place = |(rank, pin): (usize, &Pin)| match rank < alone {
        true => (0, Some(pin.name.clone())),
        false => (1 + usize::from(Digest::of(pin.name.as_ref()).bytes()[0]) % buckets, None),
    };
    let mut layers = BTreeMap::<_, Vec<_>>::new();
    for (rank, pin) in pins.into_iter().enumerate() {
        layers.entry(place((rank, pin))).or_default().push(pin);
    }
    layers.values_mut().for_each(|layer| layer.sort_by_key(|pin| &pin.name));
    layers.into_values().collect()
}
