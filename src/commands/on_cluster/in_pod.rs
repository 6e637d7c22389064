//! The Job's own side.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::order::{self, Order, Outcome};
use crate::commands::bundle::Table;
use crate::commands::sending::while_sending;
use crate::deliver::publish::Push;
use crate::frontend::dockerfile::Flags;
use crate::machine::Machine;
use crate::machine::kubernetes::{GIVEN, RESULT};
use crate::oci::image::{self, Image, Origin};
use crate::oci::registry::{Caches, Repository};
use crate::platform::store::Digest;
use crate::report::Problem;

/// Two texts of so many characters fit into a pod's result.
const LONGEST_TEXT: usize = 600;

pub fn build(machine: &Machine) -> Result<Digest> {
    let order: Order = serde_json::from_slice(&fs_err::read(Path::new(GIVEN).join(order::FILE))?)?;
    if order.version != order::VERSION {
        let problem =
            Problem::usage(format!("the Job's image has mlimg {}, and not {}", order::VERSION, order.version));
        bail!(problem.hint("build images/mlimg.toml again, and name that with --job-image"));
    }
    let store = machine.store;
    let machine = &Machine {
        http: machine.http.with_hosts(order.grants.addresses()),
        grants: Arc::new(order.grants),
        ..machine.lazy()
    };
    store.share_results(Caches::open(&machine.http, &machine.settings, &order.cache_from, &order.cache_to));
    let reference = order.cache_to.first().context("the order has no repository")?;
    let push = Push::to(machine, std::slice::from_ref(reference))?.without_tags();

    let repository = Repository::new(store, &machine.http, &BTreeMap::new(), reference, true);
    repository.fetch_manifest(&order.inputs)?;
    let blobs = image::blobs_of(&store.read(&order.inputs)?)?;
    blobs.iter().try_for_each(|blob| repository.fetch_blob(blob))?;
    store.gather(blobs.iter().copied())?;
    let [_config, table, ..] = &blobs[..] else { bail!("the inputs have no table") };
    let table: Table = serde_json::from_slice(&store.read(&table.digest)?)?;
    let locked = table.open(store, "the lock")?.into_locked(machine, &Flags::default())?;

    let (digest, _) =
        while_sending(machine, &[&push], None, |listeners| locked.build(machine, order.user.as_ref(), listeners))?;
    // What its SBOMs need is then in the shared cache, so the caller need not read its layers.
    push.finish(machine, &[(digest, Image::read(store, &digest)?)], true)
}

pub fn leave_for_the_caller(result: &Result<Digest>) -> Result<()> {
    let short = |text: &str| String::from_iter(text.chars().take(LONGEST_TEXT));
    let outcome: Outcome = result.as_ref().copied().map_err(|error| {
        let problem = Problem::of(error);
        Problem {
            message: short(&crate::text::redact(&problem.message)),
            hint: problem.hint.as_deref().map(short),
            ..problem
        }
    });
    Ok(fs_err::write(RESULT, serde_json::to_vec(&outcome)?)?)
}
