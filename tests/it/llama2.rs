//! The shipped `images/llama2-70b.toml`, with each host that it names mapped to a loopback stand-in.

use crate::need;
use crate::support::debs::{deb, publish};
use crate::support::git::{commit, serve};
use crate::support::images::{COMPILER, DEBIAN, Files, Layout, ngc_traits};
use crate::support::servers::{Registry, Server};
use crate::support::wheels::{Wheel, noise, sdist};
use crate::support::{Project, contains, sha256};

const MANIFEST: &str = "images/llama2-70b.toml";
const CUDA: &str = "https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2204/x86_64";
const TRTLLM: &str = "NVIDIA/TensorRT-LLM.git";
/// Installed, says the base, which has deleted its static library.
const NVRTC: &str = "Package: cuda-nvrtc-dev-12-8\nStatus: install ok installed\nVersion: 12.8.61-1\nArchitecture: all\nMaintainer: Tests\nDescription: test\n";
const BINDINGS: &str = r#"#include <Python.h>
#include "../3rdparty/cutlass/answer.h"
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "bindings"};
PyMODINIT_FUNC PyInit_bindings(void) {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddIntConstant(made, "ANSWER", ANSWER);
    return made;
}"#;

fn setup(name: &str, version: &str, rest: &str) -> String {
    format!("from setuptools import *\nsetup(name='{name}', version='{version}', {rest})")
}

/// A library with what look like kernels for Hopper.
fn kernels(project: &Project) -> Vec<u8> {
    project.write("kernels.c", "__attribute__((section(\".nv_fatbin\"))) unsigned fatbin[] = {0xBA55ED50, 16 << 16, 32, 0, 2, 32, 0, 0, 0, 0, 0, 90};");
    project.shell("gcc -shared -o kernels.so kernels.c").ok();
    std::fs::read(project.path("kernels.so")).unwrap()
}

/// Returns the digest of its manifest.
fn base(project: &Project, registry: &Registry) -> String {
    project.shell(&format!("cp -r '{}' base", COMPILER.display())).ok();
    let status = project.shell("$MLIMG run oci:base -- cat /var/lib/dpkg/status").ok();
    let own = Files::new()
        .file("etc/apt/.wh.sources.list.d", "")
        .file("etc/apt/sources.list", format!("deb {CUDA} ./"))
        .installed(Wheel::new("opencv", "4.10").file("cv2/__init__.py", "# the base's"))
        .installed(Wheel::new("tensorrt", "10.7.0.23"))
        .file(&format!("{}/torch/lib/libtorch_cuda.so", DEBIAN.site), kernels(project))
        .file("var/lib/dpkg/status", status + "\n\n" + NVRTC);
    let own =
        ["git", "make", "ps"].iter().fold(own, |own, name| own.link(&format!("usr/local/bin/{name}"), "/bin/true"));
    Layout::read(&project.path("base")).layer(ngc_traits()).layer(own).save();
    registry.push(project, "nvidia/pytorch:25.01-py3", "--digestfile digest");
    project.read("digest")
}

fn apt_repository(project: &Project, manifest: &str) {
    let manifest: toml::Value = toml::from_str(manifest).unwrap();
    for (name, version) in
        manifest["apt"]["packages"].as_array().unwrap().iter().filter_map(|wanted| wanted.as_str()?.split_once('='))
    {
        let files =
            if name.contains("nvrtc") { "install -D /dev/null usr/local/cuda/lib64/libnvrtc_static.a" } else { ":" };
        deb(project, name, version, "", files, "");
    }
    deb(project, "libnccl2", "2.99-1", "", ":", "");
    for name in ["libgl1", "libglib2.0-0", "libfaketime", "ccache", "sudo"] {
        deb(project, name, "1", "", &format!("mkdir -p usr/bin; touch usr/bin/{name}; chmod +x usr/bin/{name}"), "");
    }
    publish(project);
    project.shell("cp key.asc repo/3bf863cc.pub").ok();
}

fn index(project: &Project) {
    let plain = [
        "onnx 1.17.0",
        "onnx 1.20.0",
        "onnx-graphsurgeon 0.5.5",
        "polygraphy 0.49.9",
        "cuda-python 12.8",
        "cuda-python 13.0",
        "typeguard 4.4",
        "absl-py 2",
        "nltk 3",
        "evaluate 0.4",
        "pybind11-stubgen 2",
        "fsspec 2024.3.1",
        "torch 2.6.0",
        "looseversion 2",
    ];
    let wheels = plain.map(|line| line.split_once(' ').unwrap()).map(|(name, version)| Wheel::new(name, version));
    let others = [
        // It needs a newer one than the base has, which an early package uses too.
        Wheel::new("pycuda", "2024.1").requires("looseversion>=2"),
        Wheel::new("datasets", "2.19.2").requires("fsspec<=2024.3.1").requires("looseversion"),
        Wheel::new("nvidia-modelopt", "0.23.2")
            .header("Provides-Extra: torch")
            .file("modelopt/torch/quantization.py", ""),
        Wheel::new("rouge-score", "0.1.2").file("rouge_score/rouge_scorer.py", ""),
        Wheel::new("transformers", "4.47.1").file("transformers/models/llama/modeling_llama.py", ""),
        Wheel::new("opencv-python", "4.11").file("cv2/__init__.py", ""),
    ];
    for wheel in wheels.into_iter().chain(others) {
        wheel.save_in(project, &format!("index/{}", wheel.file_name().split('-').next().unwrap().replace('_', "-")));
    }
    sdist(
        project,
        "index/mpi4py",
        "mpi4py-3.1.5",
        &[("setup.py", &setup("mpi4py", "3.1.5", "packages=['mpi4py']")), ("mpi4py/MPI.py", "")],
    );
    project.write("index/setuptools/.keep", "");
}

fn archives(project: &Project) {
    let wheel = Wheel::new("tensorrt", "10.8.0.43").bytes();
    let tensorrt = Files::new()
        .file("TensorRT-10.8.0.43/lib/libnvinfer.so", "")
        .file("TensorRT-10.8.0.43/samples/big", "")
        .file("TensorRT-10.8.0.43/python/tensorrt-10.8.0.43-cp38-none-linux_x86_64.whl", "not this one")
        .file("TensorRT-10.8.0.43/python/tensorrt-10.8.0.43-cp312.py3-none-any.whl", wheel);
    let folder = "git/downloads/compute/machine-learning/tensorrt/10.8.0/tars";
    project.write(&format!("{folder}/TensorRT-10.8.0.43.Linux.x86_64-gnu.cuda-12.8.tar.gz"), tensorrt.gzip());
    project.write("cmake/bin/cmake", "#!/bin/sh\necho cmake version 3.30.2");
    let folder = "git/Kitware/CMake/releases/download/v3.30.2";
    project
        .shell(&format!(
            "chmod +x cmake/bin/cmake; mkdir -p {folder}; tar -czf {folder}/cmake-3.30.2-linux-x86_64.tar.gz cmake"
        ))
        .ok();
}

/// Returns the commits of TensorRT-LLM, mitten and inference.
fn repositories(project: &Project) -> [String; 3] {
    let cutlass = commit(project, "NVIDIA/cutlass.git", "echo '#define ANSWER 42' >answer.h");
    let write = |path: &str, content: &[u8]| project.write(&format!("git/{TRTLLM}/{path}"), content);
    let parts = "packages=['tensorrt_llm'], package_data={'': ['libs/*']}, install_requires=open('requirements.txt').read().splitlines(), \
        ext_modules=[Extension('tensorrt_llm.bindings', ['cpp/bindings.c'])]";
    write("setup.py", setup("tensorrt_llm", "0.18.0.dev2025021800", parts).as_bytes());
    write("requirements.txt", b"numpy<2\ntensorrt~=10.8.0\ntorch>=2.6.0a0,<=2.6.0\nnvidia-modelopt[torch]~=0.23.0\nonnx>=1.12.0\nonnx_graphsurgeon>=0.5.2\nmpi4py\ncuda-python\nevaluate\ntransformers");
    write("requirements-dev.txt", b"-r requirements.txt\npytest-xdist");
    write("scripts/build_wheel.py", include_bytes!("stand_ins/build_wheel.py"));
    write("cpp/bindings.c", BINDINGS.as_bytes());
    write("cpp/x86_64-linux-gnu/libexecutor.a", &noise(1, 4096));
    write("cpp/aarch64-linux-gnu/libexecutor.a", &noise(2, 4096));
    write("tensorrt_llm/libs/libtensorrt_llm.so", &kernels(project));
    write("tensorrt_llm/__init__.py", b"from .bindings import ANSWER");
    write("examples/quantization/quantize.py", b"");
    let trtllm = commit(
        project,
        TRTLLM,
        &format!("git lfs track '*.a'; submodule 3rdparty/cutlass https://github.com/NVIDIA/cutlass.git {cutlass}"),
    );
    let needs = "packages=['nvmitten.system'], install_requires=['numpy>=1.22.0,<1.24.0', 'opencv-python']";
    project.write("git/NVIDIA/mitten.git/setup.py", setup("nvmitten", "0.2.0", needs));
    project.write(
        "git/mlcommons/inference.git/loadgen/setup.py",
        setup("mlcommons_loadgen", "5.0", "py_modules=['mlperf_loadgen']"),
    );
    [
        trtllm,
        commit(project, "NVIDIA/mitten.git", "install -D /dev/null nvmitten/system/system.py"),
        commit(
            project,
            "mlcommons/inference.git",
            "for file in loadgen/mlperf_loadgen.py loadgen/mlperf.conf tools/submission/submission_checker.py \
             language/llama2-70b/evaluate-accuracy.py compliance/nvidia/README.md; do install -D /dev/null $file; done",
        ),
    ]
}

#[test]
fn the_shipped_manifest_locks_builds_and_verifies_and_reruns_only_what_changed() {
    need!("docker-registry", "skopeo", "git", "git-lfs", "gcc", "gpg", "dpkg-scanpackages");
    let mut project = Project::with_empty_store();
    let (shipped, registry) = (include_str!("../../images/llama2-70b.toml"), Registry::start(&project, None));
    let (digest, commits) = (base(&project, &registry), repositories(&project));
    apt_repository(&project, shipped);
    index(&project);
    archives(&project);
    let (web, apt, index) =
        (serve(&project, None), Server::folder(project.path("repo")), Server::folder(project.path("index")));
    let settings = format!(
        "index = \"{}\"\n[registries]\n\"nvcr.io\" = \"{}\"\n[mirrors]\n\"https://github.com\" = \"{2}\"\n\"https://developer.nvidia.com\" = \"{2}\"\n\
         \"{CUDA}\" = \"{3}\"",
        index.url, registry.host, web.url, apt.url
    );
    project.write("settings.toml", settings);
    project.write("lockfiles/README", "");
    project.write(MANIFEST, shipped);
    project.write("images/mlperf/prepare.py", include_str!("../../images/mlperf/prepare.py"));
    let change = |project: &Project, from: &str, to: &str| {
        contains(&project.read(MANIFEST), &[from]);
        project.write(MANIFEST, project.read(MANIFEST).replace(from, to));
    };
    change(&project, "sha256:96990c82825613c3bdeebb66675c7c91b0123f64a5895623316dc5b824e0d7a9", &digest);
    let real = [
        "2ea17cdad28bed0f30e80eea5b1380726a7c6493",
        "98bb85df8e936219ec7acd10ce1d702147fb1e21",
        "47b91b979caeea4fbd7e91a4d919a6367fd45eed",
    ];
    real.iter().zip(&commits).for_each(|(real, made)| change(&project, real, made));

    let built = project.mlimg("build llama2-70b.lock --verify").exits(0);
    let built = built.says(&[
        "There is no llama2-70b.lock, so images/llama2-70b.toml is locked first",
        "passed   import typeguard",
        "tensorrt_llm and torch for 9.0",
    ]);
    let lock = project.read("lockfiles/llama2-70b.lock");
    assert!(
        !lock.contains("127.0.0.1")
            && lock.contains(&sha256(&noise(1, 4096)))
            && !lock.contains(&sha256(&noise(2, 4096)))
    );
    let script = "id -un; python3 -c 'import tensorrt_llm as t, tensorrt, torch; print(t.ANSWER, tensorrt.VERSION, torch.VERSION)'
        stat -fc %T /tmp; ls /usr/local/tensorrt; command -v ccache || ! python3 -c 'import pybind11_stubgen'";
    assert_eq!(project.inside(script), "nvidia\n42 10.8.0.43 2.6.0a0+ecf3bae40a.nv25.1\ntmpfs\nlib\npython");
    project.empty_the_store();
    assert_eq!(project.mlimg("build llama2-70b.lock --jobs 1 -o oci:first").ok(), built.stdout);

    change(&project, "uid = 1000", "uid = 2001");
    change(&project, "labels = {", "labels = { team = \"a\",");
    change(&project, "\"cmake --version\"", "\"true\"");
    change(&project, "\"nltk\",", "\"nltk\", \"pycuda\",");
    let again = project.mlimg(&format!("build {MANIFEST} -o oci:second")).exits(0).says(&[
        "+ pip pycuda",
        "~ pip looseversion 1.3.0 (kept from the base) -> 2",
        "trtllm-wheel has run before",
    ]);
    assert!(!again.stderr.contains("Running the step"), "{}", again.stderr);

    let next = commit(&project, TRTLLM, "echo '# changed' >>tensorrt_llm/__init__.py");
    change(&project, &commits[0], &next);
    project.mlimg(&format!("build {MANIFEST} -o oci:third")).exits(0).says(&["Running the step trtllm-wheel"]);
    let [second, third] = ["second", "third"].map(|name| Layout::read(&project.path(name)));
    let shared = second.layers().iter().zip(third.layers()).take_while(|(a, b)| a == b).count();
    assert!(
        third.entries(third.layers().len() - 1 - shared).keys().any(|path| path.ends_with("tensorrt_llm/__init__.py"))
    );
    assert_eq!(third.config["config"]["Labels"]["com.nvidia.tensorrt-llm.commit"], next);
}
