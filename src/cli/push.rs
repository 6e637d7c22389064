//! `mlimg push`

use anyhow::Result;
use oci_spec::distribution::Reference;
use serde_json::json;

use super::Options;
use crate::commands::{self, images::reference};
use crate::deliver::publish::Push;
use crate::machine::Machine;

#[derive(clap::Args)]
pub struct Arguments {
    /// Lockfiles, built images' names or digests, registry references, or file forms.
    /// Several, for different platforms, become one index
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
    /// Where to push, as HOST/REPOSITORY[:TAG]
    #[arg(value_name = "REF", value_parser = reference)]
    reference: Reference,
    /// Check each image first, and push only if all pass
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    publishing: Publishing,
}

/// The flags that `push` and `build` share.
#[derive(clap::Args)]
pub struct Publishing {
    /// Another tag in the same repository; or, with --load and no --push, a NAME[:TAG] in Docker; may be repeated
    #[arg(short, long = "tag", value_name = "TAG")]
    pub tags: Vec<String>,
    /// Push no SBOM or provenance
    #[arg(long)]
    pub no_attestations: bool,
    /// Share inventories, layers and the results of steps through this repository
    #[arg(long, value_name = "REF", value_parser = reference)]
    pub cache: Option<Reference>,
}

impl Publishing {
    pub fn start(&self, machine: &Machine, references: &[Reference]) -> Result<Option<Push>> {
        commands::push::start(
            machine,
            references,
            if references.is_empty() { &[] } else { &self.tags },
            self.cache.as_ref(),
        )
    }
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let machine = &machine.lazy();
    let Some(push) = arguments.publishing.start(machine, std::slice::from_ref(&arguments.reference))? else {
        return Ok(0);
    };
    let digest = commands::push::existing(
        machine,
        &push,
        &arguments.images,
        arguments.verify,
        !arguments.publishing.no_attestations,
    )?;
    options.show(json!({"digest": digest, "uploaded": push.uploaded()}), digest);
    Ok(0)
}
