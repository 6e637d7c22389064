//! The stages that quantize, build and generate, chosen by what the image holds.

use anyhow::Result;

use super::report::Checks;
use super::smoke::Smoke;
use crate::documents::manifest::GpuChecks;
use crate::machine::gpu::Precision;
use crate::machine::gpu::facts::Facts;
use crate::report::Finding;
use crate::text;

/// A check's name and its stage.
type Stage = (String, &'static str);

/// Runs `stages` until one fails. With an `obstacle`, none runs.
pub fn follow(
    checks: &mut Checks,
    smoke: &Smoke,
    stages: Vec<Stage>,
    mut obstacle: Option<String>,
) -> Result<Option<String>> {
    for (name, stage) in stages {
        let has_passed = checks.add(&name, || {
            obstacle.as_ref().map_or_else(|| smoke.stage(stage), |reason| Ok(Finding::not_run(reason)))
        })?;
        obstacle = obstacle.or((!has_passed).then(|| format!("`{name}` failed")));
    }
    Ok(obstacle)
}

/// The packages that quantizing needs and the image lacks.
fn lacking(facts: &Facts) -> Option<String> {
    let needs = [("modelopt", "nvidia-modelopt"), ("torch", "torch"), ("transformers", "transformers")];
    let missing: Vec<_> = needs.iter().filter(|(module, _)| !facts.has(module)).map(|(_, package)| package).collect();
    (!missing.is_empty()).then(|| format!("the image has no {}", text::join(missing, " or ")))
}

fn cannot(is_asked: bool, reason: String, hint: &str) -> Result<Finding> {
    Ok(if is_asked { Finding::failed(reason).hint(hint) } else { Finding::not_run(reason) })
}

pub fn on_cpu(checks: &mut Checks, smoke: &Smoke, facts: &Facts) -> Result<()> {
    let name = format!("CPU: {} quantization", smoke.precision);
    if let Some(reason) = lacking(facts) {
        return checks.add(&name, || cannot(true, reason, "add that to [pip]")).map(drop);
    }
    let stages = vec![
        ("CPU: tiny Llama".into(), "tiny.make"),
        (name, "with_modelopt.quantize"),
        ("CPU: checkpoint".into(), "checkpoint.hugging_face"),
    ];
    follow(checks, smoke, stages, None).map(drop)
}

/// `obstacle` is why nothing can run on the GPUs, if that is so.
pub fn on_gpu(
    checks: &mut Checks,
    smoke: &Smoke,
    facts: &Facts,
    wishes: &GpuChecks,
    obstacle: Option<String>,
) -> Result<()> {
    let (precision, named) = (smoke.precision, |name: &str, stage| (format!("GPU: {name}"), stage));
    let (has_llm, can_quantize) = (facts.has("tensorrt_llm"), lacking(facts).is_none());
    let has_llm_engines = has_llm && facts.builds_engines && can_quantize;
    let (quantization, has_plain_engines) =
        (format!("{precision} quantization"), facts.has("tensorrt") && !has_llm_engines);

    let mut llama = Vec::new();
    if has_llm_engines {
        llama.extend([
            named(&quantization, "with_tensorrt_llm.quantize"),
            named("checkpoint", "checkpoint.tensorrt_llm"),
            named("engine build", "with_tensorrt_llm.build"),
            named("generation", "with_tensorrt_llm.generate"),
        ]);
    } else {
        if can_quantize {
            llama.extend([
                named(&quantization, "with_modelopt.quantize"),
                named("checkpoint", "checkpoint.hugging_face"),
            ]);
        }
        llama.extend(has_llm.then(|| named("generation", "with_tensorrt_llm.generate_without_engine")));
    }
    if !llama.is_empty() {
        llama.insert(0, named("tiny Llama", "tiny.make"));
    }
    if !can_quantize && facts.has("torch") && precision == Precision::Fp8 {
        follow(checks, smoke, vec![named("FP8 matrix product", "with_torch.fp8_product")], obstacle.clone())?;
    }
    if let Some(reason) = lacking(facts) {
        checks.add(&format!("GPU: {quantization}"), || {
            cannot(wishes.quantization.is_some(), reason, "add that to [pip]")
        })?;
    }
    follow(checks, smoke, llama, obstacle.clone())?;

    // An engine of plain TensorRT is no proof that TensorRT-LLM can build one.
    if !has_llm_engines && (has_llm || !has_plain_engines) {
        let reason = match lacking(facts) {
            _ if !has_llm => "the image has neither TensorRT-LLM nor TensorRT".into(),
            Some(reason) if facts.builds_engines => reason,
            _ => format!("TensorRT-LLM {} has no trtllm-build", facts.packages["tensorrt_llm"]),
        };
        checks.add("GPU: engine build", || {
            cannot(wishes.engine, reason, "TensorRT-LLM has engines before 1.3; or take `engine` out of [verify.gpu]")
        })?;
    }
    if has_plain_engines {
        let stages = [("TensorRT engine build", "with_tensorrt.build"), ("TensorRT engine run", "with_tensorrt.run")];
        follow(checks, smoke, stages.map(|(name, stage)| named(name, stage)).into(), obstacle)?;
    }
    Ok(())
}
