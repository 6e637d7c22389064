//! Quantizing and building engines: the real torch and ModelOpt, and stand-ins for what needs a GPU.

use std::sync::LazyLock;

use crate::need;
use crate::support::Project;
use crate::support::gpu::{STAND_INS, cdi, driver};
use crate::support::images::DEBIAN;

/// The digest of the committed lock's image.
static MODELOPT: LazyLock<String> = LazyLock::new(|| {
    let project = Project::new();
    let lock = include_str!("../../lockfiles/modelopt.lock");
    project.write("lockfiles/modelopt.lock", lock);
    project.write("images/modelopt.toml", include_str!("../../images/modelopt.toml"));
    // The archive drops old versions, and its snapshots may be out of reach. The Python pins stay.
    let first = project.mlimg("build modelopt.lock");
    if first.code != 0 {
        first.exits(1).says(&["archive does not have it"]);
        let lock: toml::Value = toml::from_str(lock).unwrap();
        let debs = lock["apt"]["package"]
            .as_array()
            .unwrap()
            .iter()
            .map(|deb| format!(" --upgrade {}", deb["name"].as_str().unwrap()));
        project.mlimg(&format!("lock images/modelopt.toml --upgrade base{}", debs.collect::<String>())).ok();
    }
    project.mlimg("build modelopt.lock").ok()
});

/// Builds that image with the stand-ins from these folders, and `rest`.
fn with_stand_ins(project: &Project, folders: &[&str], rest: &str) {
    let copy = |folder: &&str| {
        let to = if *folder == "bin" { "bin" } else { "lib/python3.11/dist-packages" };
        format!("[[copy]]\nfrom = \"{STAND_INS}/llm/{folder}\"\nto = \"/usr/local/{to}\"\n")
    };
    project.write(
        "app.toml",
        format!("[base]\nimage = \"{}\"\n{}{rest}", *MODELOPT, folders.iter().map(copy).collect::<String>()),
    );
    project.mlimg("build app.toml").ok();
}

#[test]
fn the_real_modelopt_quantizes_on_the_cpu_and_bad_results_fail() {
    let project = Project::new();
    project.mlimg(&format!("verify {}", *MODELOPT)).exits(0).says(&[
        "passed   CPU: INT8 quantization",
        "14 int8 layers",
        "torch for 8.0, 9.0",
        "not run  GPU",
    ]);
    for (fault, parts) in [
        ("nan", ["FAILED   CPU: INT8 quantization", "NaN", "torch has no code for 12.0, only for 5.0"]),
        ("corrupt", ["FAILED   CPU: checkpoint", "off the original's", "passed   CPU: INT8 quantization"]),
    ] {
        with_stand_ins(
            &project,
            &["site"],
            &format!("[image.env]\nFAULT = \"{fault}\"\n[verify.gpu]\narchitectures = [120]"),
        );
        project.mlimg("verify --quantization int8").exits(1).says(&parts);
    }
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn tensorrt_llm_goes_from_a_model_to_tokens_and_each_stage_has_its_diagnosis() {
    need!("gcc");
    let project = Project::new();
    driver(&project);
    with_stand_ins(
        &project,
        &["site", "bin"],
        "[verify.gpu]\nquantization = \"fp8\"\nengine = true\ntensor-parallel = 2",
    );
    cdi(&project, "");
    project.mlimg("verify --gpu").exits(0).says(&[
        "the right sum on 2 GPUs",
        "on each of 2 ranks",
        "passed   GPU: engine build",
        "16 tokens",
        "0 not run",
    ]);
    for (fault, parts) in [
        ("compiler", ["FAILED   GPU: FP8 quantization", "needs nvcc", "not run  GPU: generation"]),
        ("export", ["FAILED   GPU: checkpoint", "has no rank0.safetensors", "not run  GPU: engine build"]),
        ("kernels", ["FAILED   GPU: engine build", "no code for this GPU", "not run  GPU: generation"]),
        ("garbage", ["FAILED   GPU: generation", "only number 512", "passed   GPU: engine build"]),
    ] {
        cdi(&project, fault);
        project.mlimg("verify --gpu --tensor-parallel 1").exits(1).says(&parts);
    }
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn a_tensorrt_llm_without_engines_generates_and_claims_none() {
    need!("gcc");
    let project = Project::new();
    driver(&project);
    with_stand_ins(&project, &["site"], "[verify.gpu]\nengine = true");
    project.mlimg("verify --gpu").exits(1).says(&[
        "14 fp8 layers",
        "FP8, and with no engine",
        "FAILED   GPU: engine build",
        "has no trtllm-build",
        "1 failed",
    ]);
}

#[test]
fn plain_tensorrt_builds_and_runs_an_onnx_model() {
    need!("gcc");
    let project = Project::new();
    driver(&project);
    let copy = format!("[[copy]]\nfrom = \"{STAND_INS}/tensorrt\"\nto = \"/{}\"", DEBIAN.site);
    project.manifest(
        &DEBIAN.folder,
        &format!("{copy}\n[pip]\npackages = [\"onnx==1.19.0\"]\nbytecode = false\n[verify.gpu]\nengine = true"),
    );
    project.mlimg("build app.toml").ok();
    for (fault, code, parts) in [
        ("", 0, ["fp8, from ONNX", "passed   GPU: TensorRT engine run"]),
        ("a100", 0, ["int8, from ONNX", "passed   GPU: TensorRT engine run"]),
        ("parse", 1, ["cannot parse the model: UNSUPPORTED_NODE", "not run  GPU: TensorRT engine run"]),
        ("build", 1, ["FAILED   GPU: TensorRT engine build", "built no engine"]),
        ("run", 1, ["FAILED   GPU: TensorRT engine run", "wrong numbers"]),
    ] {
        cdi(&project, fault);
        project.mlimg("verify --gpu").exits(code).says(&parts);
    }
}
