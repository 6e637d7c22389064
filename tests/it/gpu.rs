//! GPUs in the sandbox, with a stand-in driver; and what is known of them without one.

use serde_json::Value;

use crate::need;
use crate::support::debs::{deb, flat, publish};
use crate::support::gpu::{cdi, driver};
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::Server;
use crate::support::wheels::Wheel;
use crate::support::{Project, contains};

fn machine(rest: &str) -> (Project, String) {
    let project = Project::new();
    driver(&project);
    project.manifest(&DEBIAN.folder, &format!("[user]\nname = \"dev\"\n{rest}"));
    let digest = project.mlimg("build app.toml -o oci:out").ok();
    (project, digest)
}

#[test]
fn a_cdi_spec_brings_the_devices_libraries_links_and_variables() {
    need!("gcc", "root");
    let (project, digest) = machine("[run]\nshm-size = \"2GiB\"\n[verify.gpu]\ncommands = [\"test -e /dev/nvidia1\"]");
    cdi(&project, "");
    let report: Value = serde_json::from_str(&project.mlimg("verify --gpu --json").ok()).unwrap();
    assert_eq!(
        (&report["digest"], &report["driver"], &report["gpus"][1]["name"]),
        (&digest.into(), &"570.124.06".into(), &"Stand-in H200".into())
    );
    let script = "sh -c 'ls /dev/nvidia*; readlink -f /opt/driver/libcuda.so; echo $NVIDIA_VISIBLE_DEVICES; ! touch /opt/driver/*.06'";
    assert_eq!(
        project.mlimg(&format!("run --gpus 1 -- {script}")).ok(),
        "/dev/nvidia1\n/dev/nvidiactl\n/opt/driver/libcuda.so.570.124.06\nvoid"
    );
    project.mlimg("verify --gpu --tensor-parallel 2").exits(1).says(&["FAILED   GPU: all-reduce", "no torch"]);
    project.mlimg("verify --gpus 0 --tensor-parallel 2").exits(1).says(&[
        "needs 2 GPUs, and there are 1 x",
        "not run  GPU: all-reduce",
        "passed   GPU: kernel",
    ]);
    project.mlimg("verify --gpus 7").exits(3).says(&["has no GPU 7, only 0, 1"]);
    project.shell("chmod -R a+rX .").ok();
    project
        .as_ordinary_user(false, "$MLIMG verify --gpu oci:../out")
        .exits(0)
        .says(&["the right numbers on 2 GPUs", "2.00 GiB"]);
    project.shell("rm host/usr/lib64/libcuda.so.570*").ok();
    project
        .mlimg("verify --gpu")
        .exits(3)
        .says(&["libcuda.so.570.124.06, which does not exist", "nvidia-ctk cdi generate"]);
}

#[test]
fn with_no_spec_the_hosts_driver_is_found_and_a_schedulers_choice_is_kept() {
    need!("gcc");
    let (mut project, _) = machine("");
    project.mlimg("verify --gpu").exits(0).says(&["2 x Stand-in H200 (9.0, 140 GiB)", "not run  GPU: engine build"]);
    project.mlimg("doctor").exits(0).says(&["passed   sandbox", "through the devices, and the driver in"]);
    project
        .mlimg("verify --gpu --quantization fp8")
        .exits(1)
        .says(&["FAILED   GPU: FP8 quantization", "has no nvidia-modelopt"]);
    project.variables.push(("CUDA_VISIBLE_DEVICES", "1".into()));
    project.mlimg("verify --gpu").exits(0).says(&["1 x Stand-in H200"]);
    assert_eq!(project.mlimg("run --gpus 0 -- printenv CUDA_VISIBLE_DEVICES").ok(), "1");
    project.variables = vec![("CUDA_VISIBLE_DEVICES", "5".into())];
    project.mlimg("verify --gpu").exits(3).says(&["sees no NVIDIA GPU"]);
    project.shell("rm host/dev/*").ok();
    let outcome = project.mlimg("verify --gpu").exits(3).says(&["no CDI spec", "dev/nvidiactl"]);
    assert!(outcome.stdout.is_empty());
}

#[test]
fn a_gpu_that_does_not_do_the_work_never_passes() {
    need!("gcc");
    let (project, _) =
        machine("[verify.gpu]\nquantization = \"fp8\"\nengine = true\ncommands = [\"printf '<\\\\033[1m&'\"]");
    for (fault, parts) in [
        ("mismatch", ["FAILED   GPU: driver", "`compat` folder", "not run  GPU: kernel"]),
        ("ptx", ["FAILED   GPU: kernel", "CUDA error 222", "PTX is newer than the driver"]),
        ("idle", ["FAILED   GPU: kernel", "GPU 0 computed wrong numbers", "FAILED   GPU: engine build"]),
        ("quit", ["FAILED   GPU: kernel", "ended without a result", "neither TensorRT-LLM nor TensorRT"]),
        ("a100", ["FAILED   GPU: precision", "8.0, has no FP8", "passed   GPU: kernel"]),
        ("hang", ["FAILED   GPU: kernel", "ran out of time", "--timeout"]),
    ] {
        cdi(&project, fault);
        let timeout = if fault == "hang" { 5 } else { 600 };
        project.mlimg(&format!("verify --gpu --timeout {timeout} --junit report.xml")).exits(1).says(&parts);
    }
    let read = "import xml.etree.ElementTree as x; s = x.parse('report.xml').find('testsuite'); \
        print([c.get('name') for c in s.findall('*[failure]')], [p.get('value') for p in s.iter('property')], [o.text for o in s.iter('system-out')])";
    contains(
        &project.shell(&format!("python3 -c \"{read}\"")).ok(),
        &["['GPU: kernel', ", "'sha256:", "'570.124.06', 'Stand-in H200'", "<&"],
    );
}

#[test]
fn the_checks_also_run_from_inside_a_container() {
    need!("gcc");
    let (project, digest) = machine("[run]\nulimits = { memlock = \"64KiB\" }\n[verify]\nimports = [\"json\"]");
    let inside = |outer: &str, inner: &str| {
        project.shell(&format!("$MLIMG run {outer} -v $MLIMG:/mlimg:ro -- /mlimg verify --runtime here {inner}"))
    };
    inside("--gpu", &format!("--gpu {digest}")).exits(0).says(&[
        &format!("app {digest}"),
        "passed   import json",
        "the right numbers on 2 GPUs",
        "64.00 KiB",
    ]);
    inside("", "--gpu").exits(3).says(&["sees no NVIDIA GPU", "libcuda.so.1"]);
    inside("", "other-image").exits(2).says(&["its digest or its lockfile"]);
}

#[test]
fn the_lock_refuses_a_driver_and_warns_of_a_second_ucx() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    deb(&project, "libnvidia-compute-535", "1", "", ":", "");
    deb(&project, "libcuinj64", "1", "Depends: libnvidia-compute-535\n", ":", "");
    deb(&project, "toolkit", "1", "Depends: libcuinj64\n", ":", "");
    deb(
        &project,
        "libucx0",
        "1",
        "",
        "mkdir -p usr/lib/x86_64-linux-gnu; cp /bin/true usr/lib/x86_64-linux-gnu/libucp.so.0.0.0",
        "",
    );
    publish(&project);
    let server = Server::folder(project.path("repo"));
    let base = Layout::debian(&project).layer(Files::new().file("opt/hpcx/ucx/lib/libucp.so.0", "")).save();
    let apt = |package: &str| project.manifest(&base, &flat(&server, &format!("packages = [\"{package}\"]")));
    apt("toolkit");
    project
        .mlimg("lock app.toml")
        .exits(1)
        .says(&["part of the GPU driver", "toolkit -> libcuinj64 -> libnvidia-compute-535"]);
    apt("libucx0");
    let warning = "can shadow the base's libucp.so.0 in /opt/hpcx/ucx/lib";
    project.mlimg("build app.toml").exits(0).says(&[warning]);
    project.mlimg("verify").exits(0).says(&[warning]);
}

/// In an image that mlimg did not build.
#[test]
fn a_compat_folder_is_a_warning_and_a_baked_in_driver_a_failure() {
    need!("gcc");
    let project = Project::new();
    driver(&project);
    let library = std::fs::read(project.path("host/usr/lib64/libcuda.so.1")).unwrap();
    for (folder, code, words) in
        [("/usr/local/cuda/compat", 0, "can hide a newer driver"), ("/opt/own", 1, "must come from the host")]
    {
        let files = Files::new()
            .file(&format!("{}/libcuda.so.1", &folder[1..]), &library)
            .file("etc/ld.so.conf.d/00-cuda.conf", folder);
        project.manifest(
            &Layout::debian(&project).layer(files).save(),
            "[[step]]\nname = \"cache\"\nrun = \"ldconfig; rm -r /usr/share/mlimg\"",
        );
        project.mlimg("build app.toml -o oci:out").ok();
        let mut foreign = Layout::read(&project.path("out"));
        foreign.manifest["layers"].as_array_mut().unwrap().pop();
        foreign.config["rootfs"]["diff_ids"].as_array_mut().unwrap().pop();
        foreign.save();
        project.mlimg("verify oci:out").exits(code).says(&[words, "not run  shared libraries"]);
        project.shell("rm -r base out app.lock").ok();
    }
}

#[test]
fn an_extension_for_another_torch_fails_without_a_gpu() {
    need!("gcc");
    let project = Project::new();
    let compile = "echo 'void _ZN3c105ErrorEv() {}' | gcc -xc - -shared -o libc10.so
        for symbol in _ZN3c105ErrorEv _ZN3c103OldEv; do
            echo \"void $symbol(), PyErr_Clear(); void f() { $symbol(); PyErr_Clear(); }\" | gcc -xc - -shared -fPIC -Wl,--no-as-needed -L. -lc10 -o $symbol
        done";
    project.shell(compile).ok();
    let built = |name: &str| std::fs::read(project.path(name)).unwrap();
    Wheel::new("torch", "2").file("torch/lib/libc10.so", built("libc10.so")).save(&project);
    Wheel::new("good", "1").file("good/_C.abi3.so", built("_ZN3c105ErrorEv")).save(&project);
    let variants = Wheel::new("good_variants", "1").file("good/_C/libfor24.so", built("_ZN3c103OldEv"));
    variants.file("good/_C/libfor29.so", built("_ZN3c105ErrorEv")).save(&project);
    Wheel::new("flash", "1").file("flash/_C.abi3.so", built("_ZN3c103OldEv")).save(&project);
    project.pip(&DEBIAN.folder, "wheels = [\"wheels/*.whl\"]");
    let outcome = project
        .mlimg("build app.toml --verify")
        .exits(1)
        .says(&["flash/_C.abi3.so was built for another torch: it needs _ZN3c103OldEv", "from-image"]);
    assert!(!outcome.stderr.contains("good/_C"));
}

#[test]
fn code_for_one_architecture_or_family_counts_only_there() {
    need!("gcc", "nvcc");
    let project = Project::new();
    for (target, gpu, code) in [
        ("100a", "100", 0),
        ("100a", "103", 1),
        ("100f", "103", 0),
        ("100f", "120", 1),
        ("90a", "100", 1),
        ("90", "100", 0),
    ] {
        let compile = format!(
            r#"printf '.version 8.8\n.target sm_{target}\n.address_size 64\n.visible .entry k() {{ ret; }}\n' >k.ptx
            nvcc -fatbin -gencode 'arch=compute_{target},code=[sm_{target},compute_{target}]' k.ptx
            printf '.section .nv_fatbin,"a"\n.incbin "k.fatbin"\n' | gcc -xassembler - -shared -nostdlib -Wl,-z,noexecstack -o library"#
        );
        project.shell(&compile).ok();
        let library = std::fs::read(project.path("library")).unwrap();
        Wheel::new("torch", "2").file("torch/lib/libtorch_cuda.so", library).save(&project);
        project.pip(&DEBIAN.folder, &format!("wheels = ['wheels/*.whl']\n[verify.gpu]\narchitectures = ['{gpu}']"));
        let words = if code == 0 { "passed   architectures" } else { "torch has no code for" };
        project.mlimg("build app.toml --verify").exits(code).says(&[words]);
    }
}

#[test]
fn all_of_wsls_driver_folder_is_shown() {
    need!("gcc", "root");
    let (project, _) = machine("");
    project.shell("cd host; rm dev/*; touch dev/dxg; mkdir -p usr/lib/wsl/drivers/a; mv usr/lib64 usr/lib/wsl/lib; touch usr/lib/wsl/drivers/a/nvcubins.bin usr/lib/wsl/lib/libdxcore.so").ok();
    let look = "ls /dev/dxg /usr/lib/wsl/drivers/a/nvcubins.bin /usr/lib/wsl/lib/libdxcore.so; /sbin/ldconfig -p | grep libcuda; ! touch /usr/lib/wsl/lib/a";
    project.mlimg(&format!("run --gpu -- sh -ec '{look}'")).exits(0).says(&["=> /usr/lib/wsl/lib/libcuda.so.1"]);
}
