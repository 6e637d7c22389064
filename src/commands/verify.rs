//! Finds the image for a runtime, checks it there, and keeps or publishes the report.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use oci_spec::distribution::Reference;
use serde_json::Value;

use super::images;
use crate::deliver::publish;
use crate::deliver::verify::{Fleet, Report, Request, Subject, render};
use crate::documents::lockfile::{AnyLock, EMBEDDED, Embedded, place};
use crate::machine::Machine;
use crate::machine::gpu::{Access, Selection};
use crate::machine::kubernetes::Cluster;
use crate::oci::image::names;
use crate::oci::image::{Location, Platform};
use crate::oci::registry::Destination;
use crate::platform::store::Digest;
use crate::platform::store::key;
use crate::report::Problem;
use crate::text;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Runtime {
    /// mlimg's own, which needs no Docker and no root
    Sandbox,
    /// A container of the Docker engine
    Docker,
    /// Jobs on the cluster that kubectl reaches
    Kubernetes,
    /// This environment, from inside a pod or a container
    Here,
}

impl Runtime {
    pub fn gpus(self, all: bool, named: &[String]) -> Result<Option<Selection>> {
        match self {
            // This machine's CUDA_VISIBLE_DEVICES says nothing of a cluster's GPUs.
            Self::Kubernetes if named.is_empty() => Ok(all.then_some(Selection::All)),
            Self::Kubernetes => bail!(Problem::usage("a pod cannot choose its GPUs").hint("use --gpu")),
            _ => Selection::asked(all, named),
        }
    }
}

pub struct Outcome {
    pub document: Value,
    pub table: String,
    digest: Option<Digest>,
    /// One for each node.
    pub reports: Vec<Report>,
}

impl Outcome {
    pub fn is_good(&self) -> bool {
        self.reports.iter().all(|report| report.ok)
    }

    pub fn attach(&self, machine: &Machine, destination: &Destination) -> Result<()> {
        let Some(digest) = &self.digest else { return Ok(()) };
        let mut artifact = publish::document(machine.store, "application/vnd.mlimg.report.v1+json", &self.document)?;
        let gpus: usize = self.reports.iter().map(|report| report.gpus.len()).sum();
        let (ok, gpus) = (self.is_good().to_string(), gpus.to_string());
        artifact.annotations =
            [("org.opencontainers.image.created", now()), ("mlimg.ok", ok), ("mlimg.gpus", gpus)].into();
        destination.attach(machine.store, digest, &artifact)?;
        tracing::info!("Attached the report to {digest}");
        Ok(())
    }
}

/// Fails before the checks if the report could not be attached.
pub fn open_attachment(machine: &Machine, image: &str) -> Result<Destination> {
    let reference =
        in_a_registry(image).ok_or_else(|| Problem::usage("--attach needs IMAGE to be a registry reference"))?;
    let destination = Destination::new(&machine.http, &machine.settings, &reference);
    destination.try_out().map(|()| destination)
}

pub fn run(
    machine: &Machine,
    request: &Request,
    runtime: Runtime,
    named: Option<&str>,
    cluster: &Cluster,
) -> Result<Outcome> {
    let (document, table, digest, reports) = if runtime == Runtime::Kubernetes {
        let fleet = on_cluster(machine, request, named, cluster)?;
        (serde_json::to_value(&fleet)?, render::fleet(&fleet), Some(fleet.digest), fleet.nodes)
    } else if cluster.is_configured() {
        bail!(Problem::usage(
            "--nodes, --namespace, --context, --pull-secret and --job-patch need `--runtime kubernetes`"
        ));
    } else {
        let report = on_this_machine(machine, request, runtime, named)?;
        (serde_json::to_value(&report)?, render::table(&report), report.digest, vec![report])
    };
    digest
        .iter()
        .try_for_each(|digest| remember_report(machine, digest, &table, reports.iter().all(|report| report.ok)))?;
    Ok(Outcome { document, table, digest, reports })
}

fn in_a_registry(image: &str) -> Option<Reference> {
    images::reference(image).ok().filter(|_| !images::is_lock_or_manifest(image))
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

key! {
    struct VerdictOn: "verdict" => bool { image: Digest }
}
key! {
    struct ReportOn: "report" => String { image: Digest }
}

fn remember_report(machine: &Machine, digest: &Digest, table: &str, has_passed: bool) -> Result<()> {
    machine.store.remember(&VerdictOn { image: *digest }, &has_passed)?;
    machine.store.remember(&ReportOn { image: *digest }, &format!("{}\n{table}", now()))
}

pub fn has_passed(machine: &Machine, digest: &Digest) -> Option<bool> {
    machine.store.recall(&VerdictOn { image: *digest })
}

pub fn latest_report(machine: &Machine, digest: &Digest) -> Option<String> {
    machine.store.recall(&ReportOn { image: *digest })
}

fn on_cluster(machine: &Machine, request: &Request, named: Option<&str>, cluster: &Cluster) -> Result<Fleet> {
    let Some(reference) = named.and_then(in_a_registry) else {
        bail!(
            Problem::usage("the nodes pull the image, so IMAGE must be a registry reference")
                .hint("`mlimg push` it first")
        );
    };
    let nodes = cluster.nodes()?;
    let platform = nodes
        .iter()
        .flatten()
        .next()
        .map_or(Platform::HOST, |node| if node.is_arm { Platform::Arm64 } else { Platform::Amd64 });
    let repository = format!("{}/{}", reference.registry(), reference.repository());
    // Only the layer with the lock comes to this machine.
    let machine = &machine.lazy();
    let (digest, image) =
        machine.locate(&Location::Name(reference.whole(), reference), platform, std::path::Path::new("."))?;
    request.on_cluster(machine, Subject { name: &repository, project: None, digest, image: &image }, cluster, &nodes)
}

fn on_this_machine(machine: &Machine, request: &Request, runtime: Runtime, named: Option<&str>) -> Result<Report> {
    if runtime == Runtime::Here {
        return here(machine, request, named);
    }
    // Before an image of many gigabytes is pulled.
    if let Some(selection) = request.gpus.as_ref().filter(|_| runtime == Runtime::Sandbox) {
        Access::find(&machine.settings, selection)?;
    }
    let (digest, image) = images::find(machine, named)?;
    let project = names::project_of(machine.store, digest);
    let subject = Subject { name: named.unwrap_or("image"), project: project.as_deref(), digest, image: &image };
    if runtime == Runtime::Docker { request.in_docker(machine, subject) } else { request.in_sandbox(machine, subject) }
}

/// Nothing inside an image knows its digest, so the report has the one that is `named`, if any.
fn here(machine: &Machine, request: &Request, named: Option<&str>) -> Result<Report> {
    let lockfile = named.map(Path::new).filter(|path| place::is_lock(path)).map(place::find);
    let digest = named.filter(|_| lockfile.is_none()).map(|text| {
        let digest = text.rsplit('@').next().and_then(|digest| digest.parse().ok());
        digest.ok_or_else(|| {
            Problem::usage("`--runtime here` checks this environment, so IMAGE can only be its digest or its lockfile")
        })
    });
    let own =
        || Some(PathBuf::from(EMBEDDED)).filter(|path| path.exists()).map(|path| Embedded::parse(&text::read(&path)?));
    let embedded = match lockfile.map(|path| AnyLock::read(&path)).transpose()? {
        Some(AnyLock::Whole(lock)) => Some(Embedded { lock: *lock, unknown: Default::default() }),
        // A Dockerfile's lock says nothing of what the image should hold.
        Some(AnyLock::Pins(_)) | None => own().transpose()?,
    };
    request.here(machine, embedded.as_ref(), digest.transpose()?)
}

/// For `--verify` of other commands. Their standard output has their own result, so the report is logged.
pub fn before_publishing(machine: &Machine, request: &Request, subject: Subject) -> Result<Report> {
    let report = request.in_sandbox(machine, subject)?;
    log_and_remember(machine, subject.digest, report)
}

/// The same on one node of a cluster. The subject's name is its repository.
pub fn on_a_node(machine: &Machine, request: &Request, subject: Subject, cluster: &Cluster) -> Result<Report> {
    log_and_remember(machine, subject.digest, request.on_cluster(machine, subject, cluster, &[None])?.nodes.remove(0))
}

fn log_and_remember(machine: &Machine, digest: Digest, report: Report) -> Result<Report> {
    let table = render::table(&report);
    if report.ok {
        tracing::info!("{table}")
    } else {
        tracing::error!("{table}")
    }
    remember_report(machine, &digest, &table, report.ok).map(|()| report)
}
