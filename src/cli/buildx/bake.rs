//! `mlimg buildx bake`

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};

use super::common::{Common, refuse};
use crate::cli::{Options, print, with_machine};
use crate::commands::buildx::build_all;
use crate::frontend::buildx::{BakeFile, Definition, Override, Plan, USUAL_FILES};
use crate::report::Problem;
use crate::text;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Arguments {
    /// Targets and groups, or patterns for them [default: default]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// A file in HCL or JSON, a Compose file, or - for standard input; may be repeated [default: the usual names]
    #[arg(short, long, value_name = "FILE")]
    file: Vec<String>,
    /// Change a key of the targets that match; may be repeated
    #[arg(long, value_name = "PATTERN.KEY[+]=VALUE")]
    set: Vec<Override>,
    /// A value for a variable, which wins over the environment's; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    var: Vec<String>,
    /// Print the targets as JSON, and build nothing
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    pub common: Common,
    #[arg(long, hide = true)]
    list: Option<String>,
}

impl Arguments {
    fn files(&self) -> Result<Vec<BakeFile>> {
        let usual = USUAL_FILES.into_iter().filter(|name| self.file.is_empty() && Path::new(name).exists());
        let read = |name: &str| {
            if name != "-" {
                return Ok(BakeFile { name: name.into(), text: text::read(name.as_ref())? });
            }
            let mut bytes = Vec::new();
            std::io::stdin().read_to_end(&mut bytes)?;
            Ok(BakeFile { name: "standard input".into(), text: text::decode("standard input", &bytes)? })
        };
        let files = self.file.iter().map(String::as_str).chain(usual).map(read).collect::<Result<Vec<_>>>()?;
        if files.is_empty() {
            bail!(
                Problem::usage("this folder has no docker-bake.hcl, docker-bake.json or compose.yaml")
                    .hint("name one with --file")
            );
        }
        Ok(files)
    }

    fn variables(&self) -> Result<BTreeMap<String, String>> {
        let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        let mut variables = BTreeMap::from_iter(std::env::vars_os().filter_map(as_text));
        for flag in &self.var {
            let (name, value) = flag.split_once('=').ok_or_else(|| Problem::usage("write --var NAME=VALUE"))?;
            variables.insert(name.into(), value.into());
        }
        Ok(variables)
    }

    fn overrides(&self) -> Result<Vec<Override>> {
        let common = &self.common;
        let only_if_on = |switch: Option<bool>| switch.filter(|is_on| *is_on);
        let switches = [
            ("push", only_if_on(common.push)),
            ("load", only_if_on(common.load)),
            ("pull", common.pull),
            ("no-cache", common.no_cache),
        ];
        let switches = switches.into_iter().filter_map(|(key, value)| Some(format!("*.{key}={}", value?)));
        let attestations = common.attestations().map(|attestation| format!("*.attest={attestation}"));
        let of_flags = switches.chain(attestations).chain(common.call.iter().map(|call| format!("*.call={call}")));
        self.set.iter().cloned().map(Ok).chain(of_flags.map(|text| text.parse())).collect()
    }
}

pub fn execute(arguments: &Arguments, options: &Options) -> Result<()> {
    arguments.common.refuse_what_mlimg_lacks()?;
    let is_remote = arguments.targets.iter().any(|name| name.contains("://") || name.starts_with("git@"));
    refuse([("--list", arguments.list.is_some()), ("the address of a remote bake file", is_remote)])?;
    let definition = Definition::read(&arguments.files()?, &arguments.variables()?)?;
    let selection = definition.select(&arguments.targets, &arguments.overrides()?)?;
    if arguments.print {
        print(serde_json::to_string_pretty(&selection.printed()?)?);
        return Ok(());
    }
    let jobs = arguments.common.cluster.jobs()?;
    let plans =
        selection.targets.iter().map(|(name, target)| Plan::of_bake(name, target)).collect::<Result<Vec<_>>>()?;
    let outcomes = with_machine(options, Default::default(), |machine| {
        build_all(machine, &plans, jobs.as_ref(), Path::new("/dev/null"))
    })?;
    let metadata = plans.iter().zip(outcomes).map(|(plan, outcome)| (&plan.name, outcome.metadata));
    arguments.common.write_metadata(&BTreeMap::from_iter(metadata))
}
