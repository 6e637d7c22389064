//! Runs the stages of the Python package `smoke` inside the image.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde_json::{Value, json};

use super::runtime::With;
use super::{Verifier, packages, report};
use crate::machine::gpu::diagnosis::remedy;
use crate::machine::gpu::facts::Facts;
use crate::machine::gpu::{Architecture, Precision};
use crate::machine::sandbox::Output;
use crate::report::Finding;
use crate::text;

macro_rules! package {
    ($($module:literal),+) => { &[$(($module, include_str!(concat!("smoke/", $module, ".py")))),+] };
}

const PACKAGE: &[(&str, &str)] = package!(
    "__init__",
    "__main__",
    "checkpoint",
    "driver",
    "probe",
    "stage",
    "tiny",
    "with_modelopt",
    "with_tensorrt",
    "with_tensorrt_llm",
    "with_torch"
);
const INSTALL: &str =
    r#"mkdir -p "$0/smoke"; while [ $# -gt 0 ]; do printf %s "$2" >"$0/smoke/$1.py" || exit; shift 2; done"#;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed(Value),
    Failed(String),
}

/// A folder in which stages follow each other.
pub struct Smoke<'a> {
    verifier: &'a Verifier<'a>,
    folder: String,
    on_gpu: bool,
    pub precision: Precision,
    pub ranks: usize,
    /// For extensions that are compiled at first use, which would otherwise be for every architecture.
    pub architectures: BTreeSet<Architecture>,
}

impl<'a> Smoke<'a> {
    pub fn install(verifier: &'a Verifier<'a>, on_gpu: bool) -> Result<Self> {
        let folder = format!("{}/{}", verifier.runtime.scratch(), if on_gpu { "gpu" } else { "cpu" });
        let files = PACKAGE.iter().flat_map(|(module, source)| [*module, *source]);
        verifier
            .run_with(With::Scratch, ["/bin/sh", "-c", INSTALL, &folder].into_iter().chain(files))?
            .require("writing the checks")?;
        Ok(Self { verifier, folder, on_gpu, precision: Precision::Int8, ranks: 1, architectures: BTreeSet::new() })
    }

    fn run(&self, stage: &str) -> Result<(Output, Option<Outcome>)> {
        let options = json!({"device": if self.on_gpu { "cuda" } else { "cpu" }, "precision": self.precision, "ranks": self.ranks});
        let mut command =
            ["/bin/sh", "-c", r#"cd "$0" && exec env "$@""#, &self.folder, "HF_HUB_OFFLINE=1", "HF_DATASETS_OFFLINE=1"]
                .map(str::to_owned)
                .to_vec();
        command.push(format!("HF_HOME={}/hub", self.folder));
        command.extend(
            (!self.architectures.is_empty())
                .then(|| format!("TORCH_CUDA_ARCH_LIST={}", text::join(&self.architectures, ";"))),
        );
        command.extend([self.verifier.python(), "-m", "smoke", stage, &options.to_string()].map(str::to_owned));
        let output = self.verifier.run_with(if self.on_gpu { With::ScratchAndGpus } else { With::Scratch }, command)?;
        let stdout = output.text()?;
        let outcome =
            stdout.lines().rev().find_map(|line| serde_json::from_str(line.strip_prefix("mlimg-outcome ")?).ok());
        Ok((output, outcome))
    }

    pub fn facts(&self) -> Result<Facts> {
        match self.run("probe.facts")? {
            (_, Some(Outcome::Passed(facts))) => Ok(serde_json::from_value(facts)?),
            (output, _) => Err(anyhow!(
                "the image's `{}`, which must be 3.8 or later, cannot look around: {}",
                self.verifier.python(),
                report::finding(&output)?.detail
            )),
        }
    }

    /// It passes only by saying what it saw, and then ending well.
    pub fn stage(&self, stage: &str) -> Result<Finding> {
        let (output, outcome) = self.run(stage)?;
        let plain = report::finding(&output)?;
        let finding = match outcome {
            Some(Outcome::Passed(Value::String(detail))) if output.succeeded() => Finding::passed(detail),
            Some(Outcome::Failed(reason)) => {
                Finding::failed(format!("{reason}\n{}", text::tail(&output.stderr, 8)).trim_end())
            }
            _ if output.succeeded() => Finding::failed("it ended without a result"),
            _ => plain.clone(),
        };
        let known =
            plain.hint.or_else(|| packages::missing_module_hint(self.verifier.lock, &text::tail(&output.stderr, 1)));
        let hint = known.or_else(|| Some(remedy(&finding.detail).or_else(|| remedy(&plain.log))?.to_owned()));
        Ok(Finding { log: plain.log, hint: hint.filter(|_| !finding.has_passed()), ..finding })
    }
}
