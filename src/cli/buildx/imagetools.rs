//! `mlimg buildx imagetools`

use std::path::PathBuf;

use anyhow::{Result, bail};
use oci_spec::distribution::Reference;
use serde_json::{Value, json};

use super::common::{ProgressFlag, refuse, switch};
use crate::cli::{Options, print, with_machine};
use crate::commands::buildx::imagetools::{Request, Source};
use crate::frontend::buildx::Annotations;
use crate::machine::Machine;
use crate::oci::image::describe_manifest;
use crate::platform::files;
use crate::report::Problem;
use crate::text;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make one index of images that are in registries
    Create(Box<Create>),
    /// Show the digest and the platforms of an image in a registry
    Inspect {
        image: Reference,
        /// Print its manifest or index as it is
        #[arg(long)]
        raw: bool,
        #[arg(long, hide = true)]
        format: Option<String>,
    },
}

#[derive(clap::Args)]
#[command(mut_arg("prefer_index", switch))]
pub struct Create {
    /// Images and indexes, or digests in the repository of the first tag
    #[arg(value_name = "SOURCE", required_unless_present = "file")]
    sources: Vec<String>,
    /// A name for the result; may be repeated
    #[arg(short, long, value_name = "REF")]
    tag: Vec<Reference>,
    /// Keep the images that the first tag has now
    #[arg(long)]
    append: bool,
    /// An annotation of the index; may be repeated
    #[arg(long, value_name = "[index:]KEY=VALUE")]
    annotation: Vec<String>,
    /// Print the index, and push nothing
    #[arg(long)]
    dry_run: bool,
    /// With false, a single image is copied as it is [default: true]
    #[arg(long)]
    prefer_index: Option<bool>,
    /// Write the result's digest and names to this file
    #[arg(long, value_name = "FILE")]
    metadata_file: Option<PathBuf>,
    #[command(flatten)]
    progress: ProgressFlag,
    #[arg(short, long, hide = true)]
    file: Vec<String>,
    #[arg(short, long, hide = true)]
    platform: Vec<String>,
}

pub fn execute(action: &Action, options: &Options) -> Result<()> {
    with_machine(options, Default::default(), |machine| match action {
        Action::Create(arguments) => create(machine, arguments),
        Action::Inspect { image, raw, format } => {
            refuse([("--format", format.is_some())])?;
            let source = Source::open(machine, image)?;
            if *raw {
                // With no line end, as scripts take its hash for the digest.
                return files::write("/dev/stdout".as_ref(), &source.content);
            }
            print(summary(image, &source)?);
            Ok(())
        }
    })
}

fn create(machine: &Machine, arguments: &Create) -> Result<()> {
    refuse([("--file", !arguments.file.is_empty()), ("--platform", !arguments.platform.is_empty())])?;
    let annotations =
        Annotations::parse(&arguments.annotation, "index").map_err(|error| Problem::usage(error.to_string()))?;
    if annotations.has_any_of_manifests() {
        bail!(Problem::usage("--annotation is only for the index here, as the images stay as they are"));
    }
    let request = Request {
        sources: &arguments.sources,
        tags: &arguments.tag,
        appends: arguments.append,
        prefers_index: arguments.prefer_index != Some(false),
        annotations: &annotations.of_index,
        is_dry_run: arguments.dry_run,
    };
    let top = request.run(machine)?;
    if arguments.dry_run {
        print(serde_json::to_string_pretty(&serde_json::from_slice::<Value>(&top)?)?);
    }
    let metadata =
        json!({"containerimage.descriptor": describe_manifest(&top)?, "image.name": text::join(&arguments.tag, ",")});
    arguments.metadata_file.iter().try_for_each(|path| files::write(path, serde_json::to_vec_pretty(&metadata)?))
}

fn summary(image: &Reference, source: &Source) -> Result<String> {
    let text = |value: &Value| value.as_str().unwrap_or("unknown").to_owned();
    let top = describe_manifest(&source.content)?;
    let mut summary =
        format!("Name:      {image}\nMediaType: {}\nDigest:    {}", text(&top["mediaType"]), text(&top["digest"]));
    let entries = Vec::from_iter(source.entries()?.into_iter().filter(|entry| entry["digest"] != top["digest"]));
    if !entries.is_empty() {
        summary += "\n\nManifests:";
    }
    for entry in entries {
        let platform = format!("{}/{}", text(&entry["platform"]["os"]), text(&entry["platform"]["architecture"]));
        summary += &format!("\n  Name:      {image}@{}\n  Platform:  {platform}\n", text(&entry["digest"]));
    }
    Ok(summary)
}
