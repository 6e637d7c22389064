//! Shares among the packages the layers that the other parts leave.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::{Part, parts};
use crate::documents::lockfile::Lock;
use crate::format::Format;
use crate::packages::python::Pin;
use crate::packages::{conda, model};
use crate::platform::store::Digest;
use crate::report::Problem;

/// The pins of each wheel layer, bottom first. `deletes` says whether the first wheels need a layer that deletes
/// files of the base, which only the base's files can tell.
pub fn wheel_layers(lock: &Lock, deletes: bool) -> Result<Vec<Vec<&Pin>>> {
    let parts = parts(lock);
    let of_shards: usize = lock.models.values().map(|pin| shard_layers(lock, pin).len()).sum();
    let used = fixed_layers(lock, &parts) + of_shards + usize::from(deletes);
    let least = used + parts.iter().filter(|part| !part.pins().is_empty()).count();
    let most = lock.max_layers();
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
        pins.partition(|pin| pin.late && (room > 1 || parts.iter().any(Part::runs_commands)));
    let describe = |pin: &Pin| (pin.name.to_string(), pin.size);
    let top = group(lock.format(), late, describe, if early.is_empty() { room } else { (room / 4).max(1) });
    Ok([group(lock.format(), early, describe, room - top.len()), top].concat())
}

fn fixed_layers(lock: &Lock, parts: &[Part]) -> usize {
    let of_conda = lock.conda.as_ref().map_or(0, |plan| conda_layers(lock, plan).len());
    parts.iter().map(Part::reserved_layers).sum::<usize>() + of_conda
}

/// Shards come before wheels, which cost less to make again. They share a layer, so many in each, only if they must.
pub fn shard_layers<'a>(lock: &Lock, pin: &'a model::Pin) -> Vec<Vec<&'a model::File>> {
    let format = lock.format();
    let for_wheels = if lock.pip.is_some() { format.shared_layers } else { 0 };
    let room = lock.max_layers().saturating_sub(fixed_layers(lock, &parts(lock)) + for_wheels);
    let counts: Vec<_> = lock.models.values().map(|pin| pin.shards(format).len()).collect();
    let fits = |each: &usize| counts.iter().map(|count| count.div_ceil(*each)).sum::<usize>() <= room;
    let most = counts.iter().copied().max().unwrap_or(0).max(1);
    pin.shards(format).chunks((1..most).find(fits).unwrap_or(most)).map(<[_]>::to_vec).collect()
}

/// They get a third of what the base leaves, whatever else the image has, since they are made before the rest is locked.
pub fn conda_layers<'a>(lock: &Lock, plan: &'a conda::Plan) -> Vec<Vec<&'a conda::Pin>> {
    let room = (lock.max_layers().saturating_sub(lock.base.layers) / 3).max(1);
    group(lock.format(), plan.packages.iter().collect(), |pin| (pin.name.clone(), pin.size), room)
}

/// `describe` gives a package's name and size.
fn group<T>(format: Format, mut pins: Vec<&T>, describe: fn(&T) -> (String, u64), room: usize) -> Vec<Vec<&T>> {
    pins.sort_by_cached_key(|pin| (Reverse(describe(pin).1), describe(pin).0));
    let buckets = (room / 2).clamp(1, format.shared_layers);
    let large = pins.iter().take(room.saturating_sub(buckets));
    let alone = large.take_while(|pin| describe(pin).1 >= format.own_layer_from).count();
    // By name alone, so that a new version stays in its bucket and changes no other.
    let place = |rank: usize, name: String| match rank < alone {
        true => (0, Some(name)),
        false => (1 + usize::from(Digest::of(name).bytes()[0]) % buckets, None),
    };
    let mut layers = BTreeMap::<_, Vec<_>>::new();
    for (rank, pin) in pins.into_iter().enumerate() {
        layers.entry(place(rank, describe(pin).0)).or_default().push(pin);
    }
    layers.values_mut().for_each(|layer| layer.sort_by_cached_key(|pin| describe(pin).0));
    layers.into_values().collect()
}
