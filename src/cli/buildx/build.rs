//! `mlimg buildx build`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::common::{Common, refuse};
use crate::cli::screen::Style;
use crate::cli::{Options, print, with_machine};
use crate::commands::buildx::build_all;
use crate::frontend::buildx::{Context, DockerfileAt, Plan, Target};
use crate::platform::files;
use crate::report::Problem;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Arguments {
    /// A folder; the address of a git repository or an archive; or - for an archive or a Dockerfile on standard input
    #[arg(value_name = "CONTEXT")]
    context: String,
    /// The Dockerfile, or - for standard input [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<String>,
    /// A name for the image; may be repeated, as may most flags
    #[arg(short, long, value_name = "NAME[:TAG]")]
    tag: Vec<String>,
    /// Where the result goes: type=image, registry, docker, oci, local, tar or cacheonly [default: Docker]
    #[arg(short, long, value_name = "type=KIND[,KEY=VALUE]")]
    output: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// A value for an ARG, or with NAME alone the environment's
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// A folder, a repository, docker-image://IMAGE or oci-layout://DIR, in the place of the stage or image NAME
    #[arg(long, value_name = "NAME=PLACE")]
    build_context: Vec<String>,
    /// Several become one index [default: $DOCKER_DEFAULT_PLATFORM, else this machine's]
    #[arg(long, value_name = "PLATFORM[,PLATFORM]")]
    platform: Vec<String>,
    /// A label for the image, which wins over the Dockerfile's
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// An annotation of the manifest, or of the index
    #[arg(long, value_name = "[manifest,index:]KEY=VALUE")]
    annotation: Vec<String>,
    /// A file or a variable for `RUN --mount=type=secret`
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]")]
    secret: Vec<String>,
    /// Let git in a `RUN --mount=type=ssh` fetch with this machine's SSH keys
    #[arg(long, value_name = "ID[=KEY|SOCKET]")]
    ssh: Vec<String>,
    /// Take the results of steps from this repository
    #[arg(long, value_name = "type=registry,ref=REF")]
    cache_from: Vec<String>,
    /// Keep the results of steps in this repository
    #[arg(long, value_name = "type=registry,ref=REF,mode=max")]
    cache_to: Vec<String>,
    /// Run the steps of these stages again
    #[arg(long, value_name = "STAGE")]
    no_cache_filter: Vec<String>,
    /// default, none, or host for this machine's HTTP servers at 127.0.0.1
    #[arg(long, value_name = "MODE")]
    network: Option<String>,
    /// An address for a name that steps ask for; host-gateway is this machine
    #[arg(long, value_name = "NAME:ADDRESS", value_delimiter = ',')]
    add_host: Vec<String>,
    /// A limit for steps: core, memlock, nofile, nproc or stack
    #[arg(long, value_name = "NAME=SOFT[:HARD]")]
    ulimit: Vec<String>,
    /// The size of a step's /dev/shm [default: 1g]
    #[arg(long, value_name = "SIZE")]
    shm_size: Option<String>,
    /// The same as --sbom or --provenance
    #[arg(long, value_name = "type=sbom|provenance")]
    attest: Vec<String>,
    /// Write the image's ID to this file
    #[arg(long, value_name = "FILE")]
    iidfile: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,

    #[arg(long, hide = true)]
    cgroup_parent: Option<String>,
    #[arg(long, hide = true)]
    squash: bool,
    #[arg(short, long, hide = true, aliases = ["memory-swap", "cpu-shares", "cpu-period", "cpu-quota", "cpuset-cpus", "cpuset-mems"])]
    memory: Vec<String>,
    // buildx takes these from Docker's first builder, and does nothing with them.
    #[arg(long, hide = true, aliases = ["force-rm", "compress"], num_args = 0..=1, require_equals = true, default_missing_value = "")]
    rm: Option<String>,
}

/// `KEY` alone has the value that `otherwise` gives it.
fn pairs(flags: &[String], otherwise: impl Fn(&str) -> Option<String>) -> BTreeMap<&str, Option<String>> {
    let flags = flags.iter().filter(|flag| !flag.is_empty());
    flags
        .map(|flag| {
            flag.split_once('=').map_or_else(|| (&**flag, otherwise(flag)), |(key, value)| (key, Some(value.into())))
        })
        .collect()
}

impl Arguments {
    fn target(&self) -> Result<Target> {
        let common = &self.common;
        common.refuse_what_mlimg_lacks()?;
        refuse([("--cgroup-parent", self.cgroup_parent.is_some()), ("--squash", self.squash)])?;
        refuse([("--memory and the --cpu flags", !self.memory.is_empty())])?;
        let hosts =
            self.add_host.iter().map(|flag| flag.split_once('=').or(flag.split_once(':')).unwrap_or((flag, "")));
        let usual_platform = std::env::var("DOCKER_DEFAULT_PLATFORM").ok().filter(|_| self.platform.is_empty());
        let mut target = Target::of(&json!({
            "context": self.context,
            "dockerfile": self.file,
            "tags": self.tag,
            "output": self.output,
            "target": self.target,
            "args": pairs(&self.build_arg, |name| std::env::var(name).ok()),
            "contexts": pairs(&self.build_context, |_| None),
            "platforms": Vec::from_iter(self.platform.iter().chain(&usual_platform)),
            "labels": pairs(&self.label, |_| Some(String::new())),
            "annotations": self.annotation,
            "secret": self.secret,
            "ssh": self.ssh,
            "cache-from": self.cache_from,
            "cache-to": self.cache_to,
            "no-cache": common.no_cache,
            "no-cache-filter": self.no_cache_filter,
            "pull": common.pull,
            "network": self.network,
            "extra-hosts": BTreeMap::from_iter(hosts),
            "ulimits": self.ulimit,
            "shm-size": self.shm_size,
            "attest": Vec::from_iter(self.attest.iter().cloned().chain(common.attestations())),
            "call": common.call,
        }))
        .map_err(|error| Problem::usage(format!("{error:#}")))?;
        target.add_outputs(common.push == Some(true), common.load == Some(true));
        target.tidy();
        Ok(target)
    }
}

pub fn execute(arguments: &Arguments, options: &Options) -> Result<()> {
    let plans = [Plan::of_flags(&arguments.target()?)?];
    let jobs = arguments.common.cluster.jobs()?;
    // Once, as the build may start anew after damage to the store.
    let mut input = tempfile::NamedTempFile::new()?;
    if matches!(plans[0].context, Context::StandardInput) || matches!(plans[0].dockerfile, DockerfileAt::StandardInput)
    {
        std::io::copy(&mut std::io::stdin(), &mut input)?;
    }
    let outcome =
        with_machine(options, Default::default(), |machine| build_all(machine, &plans, jobs.as_ref(), input.path()))?
            .remove(0);
    arguments.common.write_metadata(&outcome.metadata)?;
    let Some(id) = outcome.id else { return Ok(()) };
    arguments.iidfile.iter().try_for_each(|path| files::write(path, &id))?;
    if options.quiet || arguments.common.progress.style() == Some(Style::Quiet) {
        print(id);
    } else if let Some(digest) =
        outcome.metadata.get("containerimage.digest").and_then(|it| it.as_str()).filter(|digest| *digest != id)
    {
        tracing::info!("Built {digest}, whose ID in Docker is {id}");
    } else {
        tracing::info!("Built {id}");
    }
    Ok(())
}
