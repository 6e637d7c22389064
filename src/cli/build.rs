//! `mlimg build`

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use oci_spec::distribution::Reference;

use super::docker_flags::{DockerArguments, dockerfile_in};
use super::on_cluster::OnCluster;
use super::{Options, print, push};
use crate::commands::on_cluster::Shared;
use crate::commands::projects::Locking;
use crate::commands::verify::Runtime;
use crate::documents::manifest::Codec;
use crate::frontend::dockerfile::Flags;
use crate::machine::grants::{Grants, Reruns};
use crate::oci::image::Platform;
use crate::packages::accounts::Replacement;

use crate::commands::build::{Output, Request};
use crate::commands::images::reference;
use crate::machine::Machine;

#[derive(clap::Args)]
pub struct Arguments {
    /// A lockfile; a manifest or a Dockerfile, which is locked first if need be; or a folder with a Dockerfile
    #[arg(value_name = "FILE", required_unless_present = "bundle")]
    file: Option<PathBuf>,
    /// The same as --context
    #[arg(value_name = "CONTEXT", conflicts_with_all = ["context", "dockerfile"])]
    folder: Option<PathBuf>,
    /// As in `docker build -f DOCKERFILE CONTEXT`
    #[arg(short = 'f', long = "file", value_name = "DOCKERFILE", requires = "file")]
    dockerfile: Option<PathBuf>,
    /// Also write the image as oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE or squashfs:FILE
    #[arg(short, long, value_name = "DEST")]
    output: Option<Output>,
    /// Also push it to HOST/REPOSITORY[:TAG], each layer as it is finished; may be repeated
    #[arg(long, value_name = "REF", value_parser = reference)]
    push: Vec<Reference>,
    #[command(flatten)]
    publishing: push::Publishing,
    /// Also load the image into Docker, as NAME:latest or under each --tag
    #[arg(long)]
    load: bool,
    /// Check the image, and write, load or tag it only if it passes
    #[arg(long)]
    verify: bool,
    /// With --verify: also run the checks that need a GPU
    #[arg(long, requires = "verify")]
    gpu: bool,
    /// Build again with no earlier result, and name the files that come out differently
    #[arg(long, conflicts_with = "on")]
    check: bool,
    /// Fail if the lock is missing or stale, or lacks something that a step asks for
    #[arg(long)]
    locked: bool,
    /// Build a Dockerfile with no lock: each step runs once, and no digest is promised
    #[arg(long, conflicts_with_all = ["locked", "bundle"])]
    no_lock: bool,
    /// Build for this platform; a manifest then has the lock NAME.ARCH.lock. Several are pushed as one index
    #[arg(long, value_delimiter = ',')]
    platform: Vec<Platform>,
    /// How a Dockerfile's own layers are compressed; a manifest has `compression` in [image] [default: gzip]
    #[arg(long, value_parser = PossibleValuesParser::new(["gzip", "zstd"]).map(|name| codec_named(&name)))]
    compression: Option<Codec>,
    /// A label for the image, which wins over its own and is in no lock; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Run each step again; a lock still pins its downloads and its files
    #[arg(long)]
    no_cache: bool,
    /// Go on if a step gives other files than its lock pins, or its kept layer is not at hand
    #[arg(long)]
    allow_other_digest: bool,
    /// Use only what is in the store or in local files
    #[arg(long, conflicts_with = "on")]
    offline: bool,
    /// Take the inputs, and the lock if none is named, from this bundle
    #[arg(long, value_name = "FILE", conflicts_with = "on")]
    bundle: Option<PathBuf>,
    /// Open a shell where a step or a source build fails
    #[arg(long, conflicts_with = "on")]
    debug_shell: bool,
    /// Give the image this user in place of the locked one
    #[arg(long, value_name = "host|NAME:UID:GID")]
    user: Option<Replacement>,
    #[command(flatten)]
    docker: DockerArguments,
    #[command(flatten)]
    cluster: OnCluster,
}

fn codec_named(name: &str) -> Codec {
    if name == "zstd" { Codec::Zstd } else { Codec::Gzip }
}

impl Arguments {
    pub fn grants(&self) -> Result<Grants> {
        Ok(Grants {
            allows_other_digest: self.allow_other_digest,
            debug_shell: self.debug_shell,
            reruns: if self.no_cache { Reruns::All } else { Reruns::default() },
            ..self.docker.grants.grants()?
        })
    }

    pub fn is_offline(&self) -> bool {
        self.offline || (self.bundle.is_some() && self.push.is_empty())
    }
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let mut flags = arguments.docker.flags(None)?;
    flags.compression = arguments.compression;
    let mut file = arguments.file.clone();
    flags.context = arguments.folder.clone().or(flags.context);
    if let Some(folder) = file.take_if(|path| path.is_dir() || arguments.dockerfile.is_some()) {
        file = Some(arguments.dockerfile.clone().unwrap_or_else(|| dockerfile_in(&folder)));
        flags.context = Some(folder);
    }
    let platforms = arguments.platform.iter().copied().map(Some).chain(arguments.platform.is_empty().then_some(None));
    let jobs = arguments.cluster.jobs()?;
    let locking = match arguments {
        Arguments { no_lock: true, .. } => Locking::Without,
        Arguments { locked: true, .. } => Locking::Never,
        // Locking would run the steps on this machine.
        _ if jobs.is_some() => Locking::Never,
        _ => Locking::AsNeeded,
    };
    // A push needs no layer that its registry has already.
    let machine = &if arguments.push.is_empty() && jobs.is_none() { machine.clone() } else { machine.lazy() };
    let publishing = &arguments.publishing;
    let labels = arguments.label.iter().map(|flag| flag.split_once('=').unwrap_or((flag, "")));
    let cache = publishing.cache.as_slice();
    let runtime = if jobs.is_some() { Runtime::Kubernetes } else { Runtime::Sandbox };
    let checks = crate::deliver::verify::Request { gpus: runtime.gpus(arguments.gpu, &[])?, ..Default::default() };
    let request = Request {
        labels: &labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
        file: &file,
        flags: &Vec::from_iter(platforms.map(|platform| Flags { platform, ..flags.clone() })),
        jobs: jobs.as_ref().map(|jobs| (jobs, Shared { read: &[], written: cache })),
        bundle: &arguments.bundle,
        locking,
        user: &arguments.user,
        check: arguments.check,
        verify: arguments.verify.then_some(checks),
        output: &arguments.output,
        load: arguments.load,
        names: if arguments.push.is_empty() { &publishing.tags } else { &[] },
        push: publishing.start(machine, &arguments.push)?,
        attests: !publishing.no_attestations,
    };
    let built = request.run(machine)?;
    if options.json {
        print(serde_json::to_value(&built)?);
    } else if built.is_good() {
        print(built.digest);
    }
    Ok(u8::from(!built.is_good()))
}
