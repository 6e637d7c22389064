//! The real Docker engine as a runtime, a destination and an origin.

use std::process::Stdio;
use std::time::Duration;

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::{MLIMG, Project, contains};

const RUN: &str =
    "[user]\nname = \"dev\"\n[run]\nshm-size = \"96MiB\"\nulimits = { stack = \"4MiB\" }\ntmpfs = [\"/scratch\"]";
const LOOK: &str = "test $(ulimit -s) = 4096 && df -m /dev/shm | grep -w 96 && cp /bin/true /scratch && /scratch/true";

#[test]
fn checks_run_in_docker_and_leave_no_container_however_they_end() {
    need!("docker");
    let project = Project::new();
    let checks = format!(
        "[verify]\nimports = [\"json\"]\ncommands = [\"{LOOK}\", \"sleep 600\", \"! grep -q sl[e]ep /proc/*/cmdline\"]"
    );
    project.manifest(&DEBIAN.folder, &format!("[image]\nlabels = {{ test = \"mlimg-ending\" }}\n{RUN}\n{checks}"));
    project.mlimg("build app.toml").ok();
    let left = |kind: &str| project.shell(&format!("docker {kind} -aq --filter label=test=mlimg-ending")).ok();
    let outcome = project.mlimg("verify --runtime docker --timeout 8").exits(1);
    outcome.says(&[
        "dev (1000) can write",
        "passed   import json",
        "passed   $ test",
        "FAILED   $ sleep 600",
        "ran out of time",
        "passed   $ ! grep",
    ]);
    assert_eq!(left("ps") + &left("images"), "");

    let until = |is_there: bool| {
        assert!((0..1200).any(|_| {
            std::thread::sleep(Duration::from_millis(100));
            left("ps --filter status=running").is_empty() != is_there
        }))
    };
    // Tests that run in the background would pass on an ignored SIGINT.
    let arguments = ["--default-signal=INT", MLIMG, "verify", "--runtime", "docker"];
    let mut verifying = project.command("env").args(arguments).stderr(Stdio::null()).spawn().unwrap();
    until(true);
    project.shell(&format!("kill -INT {}", verifying.id())).ok();
    assert!(!verifying.wait().unwrap().success());
    until(false);
    if !std::path::Path::new("/dev/nvidiactl").exists() {
        project.mlimg("verify --runtime docker --gpu").exits(3).says(&["Docker cannot give a container GPUs"]);
    }
    assert!((0..600).any(|_| left("ps").is_empty()));
    project.shell(&format!("docker rmi {}", left("images"))).ok();
    project
        .shell("DOCKER_HOST=unix://$PWD/absent $MLIMG verify --runtime docker")
        .exits(3)
        .says(&["no Docker engine answers"]);
}

#[test]
fn a_loaded_image_runs_with_the_printed_settings_and_comes_back_with_its_lock() {
    need!("docker");
    let project = Project::new();
    project.manifest(&DEBIAN.folder, &format!("[image]\nname = \"mlimg-test-loaded\"\n{RUN}"));
    project.mlimg("build app.toml --load").ok();
    let printed = project.mlimg(&format!("run --print docker -e 'A=$(a) \"b\"' -- sh -c '{LOOK} && echo \"$A\"'")).ok();
    contains(&project.shell(&printed.replace(" -it", "")).ok(), &["$(a) \"b\""]);
    let returned = project.mlimg("verify docker-daemon:mlimg-test-loaded");
    project.shell("docker rmi mlimg-test-loaded").ok();
    returned.exits(0).says(&["dev (1000) can write"]);
    project.mlimg("verify docker-daemon:mlimg-test-loaded").exits(1).says(&["Docker has no image"]);

    contains(
        &project.mlimg("run --print podman --gpus 0,1").ok(),
        &["--device=nvidia.com/gpu=1", "--ulimit=stack=4194304:4194304"],
    );
    let pod =
        project.mlimg("run --print kubernetes --gpus 0,1 -e 'A=a: #b'").exits(0).says(&["a pod cannot set stack"]);
    let pod: serde_json::Value = serde_saphyr::from_str(&pod.stdout).unwrap();
    let container = &pod["spec"]["containers"][0];
    assert_eq!(
        (&container["env"][0]["value"], &container["resources"]["limits"]["nvidia.com/gpu"]),
        (&"a: #b".into(), &2.into())
    );
}
