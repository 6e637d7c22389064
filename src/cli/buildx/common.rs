//! The flags that `buildx build` and `bake` share.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::cli::on_cluster::OnCluster;
use crate::cli::screen::Style;
use crate::frontend::buildx::{attestation_of_flag, boolean};
use crate::platform::files;
use crate::report::Problem;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Progress {
    Auto,
    None,
    Plain,
    Quiet,
    Rawjson,
    Tty,
}

#[derive(clap::Args)]
pub struct ProgressFlag {
    /// How progress is shown [default: $BUILDKIT_PROGRESS, else auto]
    #[arg(long, value_name = "KIND")]
    progress: Option<Progress>,
}

impl ProgressFlag {
    pub fn style(&self) -> Option<Style> {
        let of_environment = || Progress::from_str(&std::env::var("BUILDKIT_PROGRESS").ok()?, false).ok();
        Some(match self.progress.or_else(of_environment)? {
            Progress::Auto | Progress::Tty => Style::Usual,
            Progress::None | Progress::Quiet => Style::Quiet,
            Progress::Plain => Style::Lines,
            Progress::Rawjson => Style::BuildKitJson,
        })
    }
}

fn switch_if_it_is_one(argument: clap::Arg) -> clap::Arg {
    let is_one = ["push", "load", "pull", "no_cache"].contains(&argument.get_id().as_str());
    if is_one { switch(argument) } else { argument }
}

/// As Go's flags do, it may have a value after `=`.
pub fn switch(argument: clap::Arg) -> clap::Arg {
    let argument = argument.action(clap::ArgAction::Set).num_args(0..=1).require_equals(true);
    argument.default_missing_value("true").value_parser(boolean).value_name("BOOL")
}

#[derive(clap::Args)]
#[command(mut_args = switch_if_it_is_one)]
pub struct Common {
    /// Push the image under its tags
    #[arg(long)]
    pub push: Option<bool>,
    /// Load the image into Docker
    #[arg(long)]
    pub load: Option<bool>,
    /// Take each base from its registry, even if Docker has it; a lock still wins
    #[arg(long)]
    pub pull: Option<bool>,
    /// Run each step again
    #[arg(long)]
    pub no_cache: Option<bool>,
    /// Whether a push has provenance [default: true]
    #[arg(long, value_name = "BOOL|OPTIONS")]
    provenance: Option<String>,
    /// Whether a push has SBOMs [default: false]
    #[arg(long, value_name = "BOOL|OPTIONS")]
    sbom: Option<String>,
    /// Write the image's digests and names to this file
    #[arg(long, value_name = "FILE")]
    metadata_file: Option<PathBuf>,
    /// Has no effect: --network host needs none, and mlimg grants no other
    #[arg(long, value_name = "ENTITLEMENT")]
    allow: Vec<String>,
    #[command(flatten)]
    pub progress: ProgressFlag,
    #[arg(long, hide = true)]
    pub call: Option<String>,
    #[arg(long, hide = true)]
    check: bool,
    #[arg(long, hide = true)]
    policy: Vec<String>,
    #[command(flatten)]
    pub cluster: OnCluster,
}

impl Common {
    pub fn refuse_what_mlimg_lacks(&self) -> Result<()> {
        refuse([("--check", self.check), ("--policy", !self.policy.is_empty())])
    }

    pub fn attestations(&self) -> impl Iterator<Item = String> {
        let flags = [("sbom", &self.sbom), ("provenance", &self.provenance)].into_iter();
        flags.filter_map(|(kind, value)| Some(attestation_of_flag(kind, value.as_ref().filter(|it| !it.is_empty())?)))
    }

    pub fn write_metadata(&self, metadata: &impl serde::Serialize) -> Result<()> {
        self.metadata_file.iter().try_for_each(|path| files::write(path, serde_json::to_vec_pretty(metadata)?))
    }
}

/// Each flag comes with whether it was given.
pub fn refuse<const N: usize>(flags: [(&str, bool); N]) -> Result<()> {
    if let Some((flag, _)) = flags.iter().find(|(_, is_given)| *is_given) {
        bail!(
            Problem::usage(format!("mlimg cannot honour {flag}"))
                .hint("leave it out, or use Docker's own buildx for this")
        );
    }
    Ok(())
}
