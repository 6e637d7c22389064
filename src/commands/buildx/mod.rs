//! `mlimg buildx`: builds plans side by side. A lock beside a Dockerfile is in force, and none is ever written.

mod delivery;
pub mod imagetools;
pub mod install;
mod sources;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};

use super::made_from;
use super::on_cluster::{Jobs, MOST_JOBS, Shared};
use super::projects::{self, Locking, Wish};
use super::sending::while_sending;
use crate::documents::lockfile::place;
use crate::documents::manifest::Codec;
use crate::frontend::buildx::{NamedContext, Output, Plan};
use crate::frontend::dockerfile::Flags;
use crate::machine::Machine;
use crate::machine::sandbox::Sandbox;
use crate::oci::image::{Image, Location, Platform, names};
use crate::oci::layer::Compression;
use crate::oci::registry::Caches;
use crate::platform::parallel;
use crate::platform::store::Digest;
use crate::report::Problem;
pub use delivery::Outcome;
use delivery::{Delivery, Images};
use sources::Sources;

/// Each plan comes after those whose images it needs. `input` is a file with what came on standard input.
pub fn build_all(machine: &Machine, plans: &[Plan], jobs: Option<&Jobs>, input: &Path) -> Result<Vec<Outcome>> {
    plans.iter().filter(|_| jobs.is_some()).try_for_each(|plan| shared_by(plan).repository().map(drop))?;
    // First, so that no target is built for hours before another's registry refuses it.
    let open =
        |plan: &Plan| plan.outputs.iter().map(|output| Delivery::open(machine, output)).collect::<Result<Vec<_>>>();
    let deliveries = plans.iter().map(open).collect::<Result<Vec<_>>>()?;
    let mut built = Built::new();
    let mut outcomes = BTreeMap::new();
    let mut waiting = Vec::from_iter(plans.iter().zip(&deliveries));
    while let Some((first, _)) = waiting.first() {
        // The store has one shared cache at a time.
        let caches = (&first.cache_from, &first.cache_to);
        machine.store.share_results(Caches::open(&machine.http, &machine.settings, caches.0, caches.1));
        let first = &first.name;
        let is_ready = |plan: &Plan| plan.name == *first || plan.links().all(|link| built.contains_key(link));
        let fits = |plan: &Plan| jobs.is_some() || (&plan.cache_from, &plan.cache_to) == caches;
        let ready = Vec::from_iter(waiting.extract_if(.., |(plan, _)| is_ready(plan) && fits(plan)));
        let at_once = if jobs.is_some() { MOST_JOBS } else { machine.workers };
        let results = parallel::map(at_once, &ready, |(plan, deliveries)| {
            let mut machine = for_plan(machine, plan, plans.len() > 1);
            // A node cannot reach this machine's engine.
            machine.takes_from_engine &= jobs.is_none();
            let result = build(&machine, plan, jobs, deliveries, input, &built);
            if plan.name.is_empty() { result } else { result.with_context(|| format!("the target {}", plan.name)) }
        })?;
        for ((plan, _), (outcome, images)) in ready.iter().zip(results) {
            images.last().map(|(_, digest)| names::set_latest(machine.store, digest)).transpose()?;
            built.insert(&plan.name, images);
            outcomes.insert(plan.name.clone(), outcome);
        }
    }
    Ok(plans.iter().filter_map(|plan| outcomes.remove(&plan.name)).collect())
}

fn shared_by(plan: &Plan) -> Shared<'_> {
    Shared { read: &plan.cache_from, written: &plan.cache_to }
}

fn for_plan<'a>(machine: &Machine<'a>, plan: &Plan, has_others: bool) -> Machine<'a> {
    Machine {
        http: machine.http.with_hosts(plan.grants.addresses()),
        // One of its own, so that another target's failure is not taken for this one's.
        sandbox: Sandbox::new(machine.store, machine.workers).into(),
        grants: Arc::new(plan.grants.clone()),
        takes_from_engine: !plan.pulls,
        target: has_others.then(|| plan.name.clone()),
        ..machine.lazy()
    }
}

/// The images of the earlier targets, by their names.
type Built<'p> = BTreeMap<&'p str, Images>;

fn build(
    machine: &Machine,
    plan: &Plan,
    jobs: Option<&Jobs>,
    deliveries: &[Delivery],
    input: &Path,
    built: &Built,
) -> Result<(Outcome, Images)> {
    machine.target.iter().for_each(|name| tracing::info!("Building the target {name}"));
    let sources = Sources::gather(machine, plan, input)?;
    let target = Target { machine, plan, jobs, sources: &sources, built };

    // The outputs of a target differ only in their compression, and seldom even in that.
    let mut forms = Vec::<((Codec, bool), Images)>::new();
    let form_of = |output: &Output| (output.compression, output.is_forced);
    for form in plan.outputs.iter().map(form_of) {
        if forms.iter().all(|(other, _)| *other != form) {
            let takers = deliveries.iter().zip(&plan.outputs).filter(|(_, output)| form_of(output) == form);
            forms.push((form, target.images(form, &Vec::from_iter(takers.map(|(delivery, _)| delivery)))?));
        }
    }
    let mut outcome = Outcome::default();
    for (delivery, output) in deliveries.iter().zip(&plan.outputs) {
        let images = forms.iter().find(|(form, _)| *form == form_of(output)).context("an output has no image")?;
        outcome.add(delivery.deliver(machine, plan, output, &images.1)?);
    }
    Ok((outcome, forms.swap_remove(0).1))
}

struct Target<'j> {
    jobs: Option<&'j Jobs>,
    machine: &'j Machine<'j>,
    plan: &'j Plan,
    sources: &'j Sources,
    built: &'j Built<'j>,
}

impl Target<'_> {
    fn images(&self, (compression, is_forced): (Codec, bool), takers: &[&Delivery]) -> Result<Images> {
        let Self { machine, plan, sources, .. } = *self;
        let pushes = Vec::from_iter(takers.iter().filter_map(|delivery| delivery.push.as_ref()));
        let platforms =
            Vec::from_iter(plan.platforms.iter().copied().map(Some).chain(plan.platforms.is_empty().then_some(None)));
        parallel::map(if self.jobs.is_some() { MOST_JOBS } else { 1 }, &platforms, |&stated| {
            let flags = Flags {
                compression: Some(compression).filter(|codec| *codec != Codec::Gzip),
                recompresses_base: is_forced && compression == Codec::Zstd,
                ..self.flags(stated)?
            };
            let lock = place::of_manifest(&sources.dockerfile, stated);
            let locking = if lock.exists() { Locking::Never } else { Locking::Without };
            if lock.exists() {
                tracing::info!("{} pins this build", lock.file_name().unwrap_or_default().display());
            }
            let locked = projects::find(machine, &sources.dockerfile, locking, Wish::Given(&flags))?;
            let digest = match self.jobs {
                Some(jobs) => jobs.build(machine, &locked, None, shared_by(plan))?,
                None => while_sending(machine, &pushes, None, |listeners| locked.build(machine, None, listeners))?.0,
            };
            let digest = Image::with_more(machine.store, digest, &plan.labels, &BTreeMap::new())?;
            made_from::note(machine, digest, &locked, &sources.dockerfile, &flags)?;
            let image = Image::read(machine.store, &digest)?;
            if is_forced
                && compression == Codec::Gzip
                && image.layers.iter().any(|it| it.compression != Compression::Gzip)
            {
                bail!(Problem::usage("mlimg cannot honour `force-compression` for gzip, which the base does not have"));
            }
            Ok((flags.platform(), digest))
        })
    }

    fn flags(&self, platform: Option<Platform>) -> Result<Flags> {
        let Self { plan, sources, .. } = *self;
        let mut images = BTreeMap::new();
        for (name, context) in &plan.contexts {
            let location = match context {
                NamedContext::Image(location) => location.clone(),
                NamedContext::Target(other) => Location::Digest(self.image_of(other, platform)?),
                NamedContext::Folder(_) | NamedContext::Remote(_) => continue,
            };
            images.insert(name.clone(), location.to_string());
        }
        Ok(Flags {
            context: Some(sources.context.clone()),
            platform,
            target: plan.stage.clone(),
            arguments: plan.arguments.clone(),
            images,
            folders: sources.folders.clone(),
            secrets: plan.grants.secrets.keys().cloned().collect(),
            ignores_nothing: sources.is_from_elsewhere,
            has_no_network: plan.has_no_network,
            ..Flags::default()
        })
    }

    fn image_of(&self, target: &str, platform: Option<Platform>) -> Result<Digest> {
        let missing = || Problem::usage(format!("`target:{target}` is a build context only in a bake file"));
        let platform = platform.unwrap_or(Platform::HOST);
        let found = self.built.get(target).ok_or_else(missing)?.iter().find(|(own, _)| *own == platform);
        let lacking = || {
            Problem::usage(format!("the target {target} is not built for {platform}"))
                .hint("add that to its `platforms`")
        };
        Ok(found.ok_or_else(lacking)?.1)
    }
}
