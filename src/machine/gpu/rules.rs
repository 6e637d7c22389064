//! Whether a machine suits an image, by the facts alone.

use std::collections::BTreeSet;

use indicatif::HumanBytes;

use super::diagnosis::remedy;
use super::facts::{Architecture, Facts, Precision, Release};
use crate::machine::sandbox::Limit;
use crate::report::Finding;
use crate::text;

/// The driver branch that each CUDA came with, from NVIDIA's release notes.
const BRANCHES: &[([u32; 2], u32)] = &[
    ([11, 0], 450),
    ([11, 4], 470),
    ([11, 7], 515),
    ([11, 8], 520),
    ([12, 0], 525),
    ([12, 1], 530),
    ([12, 2], 535),
    ([12, 3], 545),
    ([12, 4], 550),
    ([12, 5], 555),
    ([12, 6], 560),
    ([12, 8], 570),
    ([12, 9], 575),
    ([13, 0], 580),
    ([13, 1], 590),
    ([13, 2], 595),
    ([13, 3], 610),
];

pub fn count(facts: &Facts, ranks: usize) -> Finding {
    let found = facts.hardware.describe();
    if facts.hardware.gpus.len() >= ranks {
        return Finding::passed(found);
    }
    Finding::failed(format!("tensor parallelism of {ranks} needs {ranks} GPUs, and there are {found}"))
        .hint("ask for more GPUs, check --gpus and CUDA_VISIBLE_DEVICES, or pass a lower --tensor-parallel")
}

pub fn precision(facts: &Facts, precision: Precision) -> Finding {
    match facts.hardware.gpus.iter().find(|gpu| !precision.runs_on(gpu.capability)) {
        None => Finding::passed(format!("the GPUs have {precision}")),
        Some(gpu) => {
            Finding::failed(format!("{}, of compute capability {}, has no {precision}", gpu.name, gpu.capability)).hint(
                "FP8 needs 8.9 or later (L4, L40S, H100, H200, B200); from 7.5 on there is `quantization = \"int8\"`",
            )
        }
    }
}

/// Whether the image's libraries have kernels for each of `targets`. If the manifest names those,
/// a package in which none can be found fails.
pub fn code(facts: &Facts, targets: &BTreeSet<Architecture>, are_stated: bool) -> Finding {
    let (mut faults, mut warnings) = (Vec::new(), Vec::new());
    let unread = facts
        .code
        .iter()
        .filter(|(_, code)| code.is_none())
        .map(|(package, _)| format!("no CUDA kernels were found in {package}"));
    let known: Vec<_> = facts.code.iter().filter_map(|(package, code)| Some((package, code.as_ref()?))).collect();
    if known.is_empty() {
        let reason = "the image has no torch or TensorRT-LLM with CUDA kernels";
        return if are_stated { Finding::failed(reason) } else { Finding::not_run(reason) };
    }
    if are_stated { &mut faults } else { &mut warnings }.extend(unread);
    for ((package, code), target) in known.iter().flat_map(|code| targets.iter().map(move |target| (code, target))) {
        if code.machine.iter().any(|built| built.runs_on(*target, false)) {
            continue;
        }
        if code.ptx.iter().any(|built| built.runs_on(*target, true)) {
            warnings.push(format!("{package} has only PTX for {target}, which the driver compiles at each first use"));
        } else {
            faults.push(format!("{package} has no code for {target}, only for {}", text::join(&code.machine, ", ")));
        }
    }
    let detail =
        format!("{} for {}", text::join(known.iter().map(|(package, _)| package), " and "), text::join(targets, ", "));
    Finding::unless(faults, detail)
        .warning(warnings)
        .hint("use a build for that GPU: a newer torch, or another --cuda_architectures for TensorRT-LLM")
}

/// `least` is the manifest's own floor.
pub fn driver(facts: &Facts, least: Option<&Release>) -> Finding {
    let hardware = &facts.hardware;
    let release = hardware.driver.as_ref().map_or("of unknown version".to_owned(), ToString::to_string);
    if let Some(error) = &hardware.error {
        let library = hardware.library.as_ref().map(|path| format!(", with {path}")).unwrap_or_default();
        return Finding::failed(format!("{error}\nunder the driver {release}{library}"))
            .hint(remedy(error).unwrap_or("see whether `nvidia-smi` works on the host"));
    }
    if let Some(least) =
        least.filter(|least| hardware.driver.as_ref().is_none_or(|found| found.numbers < least.numbers))
    {
        return Finding::failed(format!("the driver is {release}, and the manifest asks for {least}"))
            .hint("upgrade the host's driver");
    }
    let Some((offered, needed)) = hardware.cuda.as_ref().zip(facts.cuda.as_ref()) else {
        return Finding::passed(format!("{release}; the image does not say which CUDA it has"));
    };
    let branch = BRANCHES.iter().find(|(cuda, _)| cuda.as_slice() >= needed.numbers.as_slice());
    let upgrade = branch.map_or("a newer driver".to_owned(), |(_, branch)| format!("driver {branch} or later"));
    let is_forward = hardware.library.as_ref().is_some_and(|path| path.contains("/compat/"));
    let detail = format!(
        "{release} runs CUDA {offered}{}, and the image has {needed}",
        if is_forward { " by forward compatibility" } else { "" }
    );
    if offered.numbers >= needed.numbers {
        Finding::passed(detail)
    } else if offered.numbers[0] == needed.numbers[0] {
        Finding::passed(detail).warning([format!(
            "this rests on minor-version compatibility, under which new PTX fails; {upgrade} has no such limit"
        )])
    } else {
        Finding::failed(detail).hint(format!(
            "install {upgrade}; or, for a data-centre GPU, add cuda-compat-{} to [apt]",
            text::join(&needed.numbers, "-")
        ))
    }
}

fn limit(found: Limit, wanted: Option<Limit>) -> Finding {
    let shown = |limit: Limit| limit.map_or("unlimited".to_owned(), |bytes| HumanBytes(bytes).to_string());
    match wanted.filter(|wanted| found.unwrap_or(u64::MAX) < wanted.unwrap_or(u64::MAX)) {
        Some(wanted) => Finding::failed(format!("it is {}, and [run] asks for {}", shown(found), shown(wanted))),
        None if wanted.is_none() && found.is_some_and(|bytes| bytes <= 64 << 20) => {
            Finding::passed(shown(found)).warning(["this is too little for NCCL with real models".into()])
        }
        None => Finding::passed(shown(found)),
    }
}

pub fn memlock(facts: &Facts, wanted: Option<Limit>) -> Finding {
    limit(facts.memlock, wanted).hint(
        "raise the host's hard limit: `* - memlock unlimited` in /etc/security/limits.conf, or `LimitMEMLOCK=infinity`\n\
         for the service that starts this (slurmd, containerd, docker)",
    )
}

pub fn shared_memory(facts: &Facts, wanted: Option<Limit>) -> Finding {
    // Other runtimes have no way to say that there is no limit.
    limit(facts.shared_memory, wanted.filter(Option::is_some))
        .hint("start the container with the settings from `mlimg run --print`")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::report::Status;

    /// What llama2-70b's image would report, with these changes to eight H200s.
    fn facts(changes: serde_json::Value) -> Facts {
        let get = |key: &str, default: serde_json::Value| changes.get(key).cloned().unwrap_or(default);
        let gpu = json!({"name": get("name", json!("H200 NVL")), "capability": get("capability", json!(90)), "memory": 150_121_021_440_u64});
        let hardware = json!({
            "gpus": vec![gpu; changes["count"].as_u64().unwrap_or(8) as usize], "driver": get("driver", json!("570.124.06")),
            "cuda": get("cuda", json!("12.8")), "library": changes["library"], "error": changes["error"],
        });
        let code = json!({"torch": {"machine": [75, 80, 86, 90, 100], "ptx": [100]}, "tensorrt_llm": {"machine": get("built", json!([90])), "ptx": []}});
        let facts = json!({"cuda": "12.8", "memlock": changes["memlock"], "shared-memory": get("shm", json!(32_u64 << 30)), "code": code, "hardware": hardware});
        serde_json::from_value(facts).unwrap()
    }

    #[test]
    fn each_host_gets_its_own_diagnosis() {
        for (changes, failures, words) in [
            (json!({}), 0, "8 x H200 NVL (9.0, 140 GiB)"),
            (json!({"count": 1}), 1, "needs 2 GPUs"),
            (
                json!({"name": "A100", "capability": 80, "built": [80]}),
                1,
                "A100, of compute capability 8.0, has no FP8",
            ),
            (json!({"name": "L40S", "capability": 89}), 1, "tensorrt_llm has no code for 8.9, only for 9.0"),
            (json!({"capability": 120, "built": [120]}), 0, "torch has only PTX for 12.0"),
            (json!({"driver": "470.57.02", "cuda": "11.4"}), 1, "install driver 570 or later"),
            (json!({"driver": "535.54.03", "cuda": "12.2"}), 0, "minor-version compatibility"),
            (
                json!({"driver": "470.57.02", "library": "/usr/local/cuda/compat/libcuda.so.1"}),
                0,
                "by forward compatibility",
            ),
            (json!({"error": "cuInit gave CUDA error 802 (x)"}), 1, "fabric manager"),
            (json!({"memlock": 65536}), 1, "it is 64.00 KiB, and [run] asks for unlimited"),
            (json!({"shm": 64 << 20}), 1, "it is 64.00 MiB, and [run] asks for 32.00 GiB"),
        ] {
            let facts = facts(changes);
            let targets = facts.hardware.gpus.iter().map(|gpu| gpu.capability).collect();
            let findings = [
                count(&facts, 2),
                precision(&facts, Precision::Fp8),
                code(&facts, &targets, false),
                driver(&facts, None),
                memlock(&facts, Some(None)),
                shared_memory(&facts, Some(Some(32 << 30))),
            ];
            let all = format!("{findings:?}");
            assert_eq!(findings.iter().filter(|finding| finding.status == Status::Failed).count(), failures, "{all}");
            assert!(all.contains(words), "{all}");
        }
    }

    #[test]
    fn drivers_are_compared_by_their_numbers() {
        let passes = |least: &str| driver(&facts(json!({})), Some(&least.parse().unwrap())).has_passed();
        assert!(passes("570.26") && !passes("570.133"));
    }
}
