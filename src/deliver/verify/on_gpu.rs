//! `verify --gpu`: the host against the image, then work for the GPUs, cheapest first.

use anyhow::{Result, bail};

use super::report::{self, Checks};
use super::runtime::With;
use super::smoke::Smoke;
use super::{Verifier, recipes};
use crate::machine::gpu::facts::Facts;
use crate::machine::gpu::{Precision, rules};
use crate::machine::sandbox::Resource;
use crate::report::{Finding, Problem};

/// Exits 3 if CUDA finds no GPU, as against one that it cannot use.
pub fn require_gpus(facts: &Facts) -> Result<()> {
    let hardware = &facts.hardware;
    let is_absent = |error: &String| hardware.library.is_none() || error.contains("error 100 ");
    if hardware.gpus.is_empty() && hardware.error.as_ref().is_none_or(is_absent) {
        let problem = Problem::machine(format!(
            "the image sees no NVIDIA GPU: {}",
            hardware.error.as_deref().unwrap_or("CUDA counts none")
        ));
        bail!(problem.hint(match &hardware.unseen {
            Some(folder) => format!("the driver is in {folder}: add `LD_LIBRARY_PATH = \"{folder}:$LD_LIBRARY_PATH\"` to `env` in [image]"),
            None => "run this on a GPU machine, in a job or container that was given GPUs; check --gpus and CUDA_VISIBLE_DEVICES. On a cluster, a runtimeClassName goes in --job-patch".into(),
        }));
    }
    Ok(())
}

impl Verifier<'_> {
    pub(super) fn on_gpu(&self, checks: &mut Checks, mut smoke: Smoke, facts: &Facts) -> Result<()> {
        let (wishes, gpus) = (self.wishes.gpu.clone().unwrap_or_default(), &facts.hardware.gpus);
        let (ranks, run) = (
            wishes.tensor_parallel.map_or(1, |ranks| usize::from(ranks.get())),
            self.lock.map(|lock| lock.run.clone()).unwrap_or_default(),
        );
        let all_run = |precision: Precision| gpus.iter().all(|gpu| precision.runs_on(gpu.capability));
        smoke.precision =
            wishes.quantization.unwrap_or(if all_run(Precision::Fp8) { Precision::Fp8 } else { Precision::Int8 });
        // With too few GPUs the rest is still worth knowing.
        (smoke.ranks, smoke.architectures) =
            (if gpus.len() < ranks { 1 } else { ranks }, gpus.iter().map(|gpu| gpu.capability).collect());

        checks.add("GPU: driver", || Ok(rules::driver(facts, wishes.driver.as_ref())))?;
        let mut obstacle = facts.hardware.error.as_ref().map(|_| "CUDA does not start".to_owned());
        let with_gpus = |finding: Finding| Ok(obstacle.as_ref().map_or(finding, Finding::not_run));
        checks.add("GPU: count", || with_gpus(rules::count(facts, ranks)))?;
        if wishes.quantization.is_some() || wishes.engine {
            checks.add("GPU: precision", || with_gpus(rules::precision(facts, smoke.precision)))?;
        }
        checks.add("GPU: architecture", || with_gpus(rules::code(facts, &smoke.architectures, false)))?;
        checks.add("GPU: memlock", || {
            Ok(rules::memlock(facts, run.ulimits.get(&Resource::Memlock).map(|amount| amount.0)))
        })?;
        checks.add("GPU: shared memory", || Ok(rules::shared_memory(facts, run.shm_size.map(|amount| amount.0))))?;

        let mut basics = vec![("GPU: kernel".to_owned(), "driver.kernel")];
        basics.extend(facts.has("torch").then(|| ("GPU: torch".to_owned(), "with_torch.product")));
        obstacle = recipes::follow(checks, &smoke, basics, obstacle)?;
        if smoke.ranks > 1 && !facts.has("torch") {
            checks.add("GPU: all-reduce", || Ok(Finding::failed("the image has no torch to run it with")))?;
        } else if ranks > 1 {
            let lack = (smoke.ranks < ranks).then(|| "there are too few GPUs".to_owned());
            let stage = ("GPU: all-reduce".into(), "with_torch.all_reduce");
            recipes::follow(checks, &smoke, vec![stage], obstacle.clone().or(lack))?;
        }
        for module in &wishes.imports {
            checks.add(&format!("GPU: import {module}"), || self.import(With::ScratchAndGpus, module.as_str()))?;
        }
        for command in &wishes.commands {
            checks.add(&format!("GPU: $ {command}"), || {
                report::finding(&self.run_with(With::ScratchAndGpus, ["/bin/sh", "-c", command])?)
            })?;
        }
        let obstacle = obstacle.or((!all_run(smoke.precision)).then(|| format!("the GPU has no {}", smoke.precision)));
        recipes::on_gpu(checks, &smoke, facts, &wishes, obstacle)
    }

    /// Lists what `--gpu` would check.
    pub(super) fn without_gpu(&self, checks: &mut Checks) -> Result<()> {
        let mut names = vec!["GPU".to_owned()];
        if let Some(gpu) = &self.wishes.gpu {
            names.extend(gpu.imports.iter().map(|module| format!("GPU: import {module}")));
            names.extend(gpu.commands.iter().map(|command| format!("GPU: $ {command}")));
            names.extend(gpu.quantization.iter().map(|precision| format!("GPU: {precision} quantization")));
            names.extend(gpu.engine.then(|| "GPU: engine build".into()));
        }
        names.iter().try_for_each(|name| checks.add(name, || Ok(Finding::not_run("it needs --gpu"))).map(drop))
    }
}
