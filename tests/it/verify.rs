//! `mlimg verify` without a GPU.

use crate::need;
use crate::support::Project;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::Server;
use crate::support::wheels::Wheel;

#[test]
fn checks_run_offline_and_those_that_did_not_run_are_no_passes() {
    let (project, server) = (Project::new(), Server::folder("/nonexistent".into()));
    let online = format!(
        "python3 -c 'import socket; socket.create_connection(([\\\"127.0.0.1\\\", {}]))'",
        server.host.split(':').nth(1).unwrap()
    );
    let checks =
        format!("[verify]\ncommands = [\"test $(id -u) = 1000\", \"{online}\"]\n[verify.gpu]\nquantization = \"fp8\"");
    project.manifest(&DEBIAN.folder, &format!("[user]\nname = \"dev\"\n{checks}"));
    let built = project.mlimg("build app.toml --verify -o oci:out").exits(1).says(&["Connection refused"]);
    assert!(built.stdout.is_empty() && !project.path("out").exists());
    let report: serde_json::Value = serde_json::from_str(&project.mlimg("verify --json").exits(1).stdout).unwrap();
    let statuses: Vec<_> =
        report["checks"].as_array().unwrap().iter().map(|check| check["status"].as_str().unwrap()).collect();
    assert_eq!(statuses, ["passed", "passed", "passed", "passed", "passed", "passed", "failed", "not-run", "not-run"]);
}

#[test]
fn an_image_that_differs_from_its_lock_fails() {
    let project = Project::new();
    Wheel::new("a", "1").requires("b<2").save(&project);
    Wheel::new("b", "1").save(&project);
    project.pip(&DEBIAN.folder, "packages = [\"a\"]\n[user]\nname = \"dev\"");
    project.mlimg("build app.toml -o oci:out").ok();
    project.mlimg("verify oci:out").ok();
    let changed = Files::new()
        .file(&format!("{}/b-1.dist-info/METADATA", DEBIAN.site), "Name: b\nVersion: 2\n")
        .folder("home/dev", 0o755, 0);
    Layout::read(&project.path("out")).layer(changed).save();
    project.mlimg("verify oci:out").exits(1).says(&[
        "FAILED   user",
        "b: the lock has 1, the image 2",
        "a needs b<2, but the image has 2",
    ]);
}

#[test]
fn missing_libraries_fail_unless_they_are_the_drivers_or_optional() {
    need!("gcc");
    let project = Project::new();
    let needing = |library: &str| {
        let link = format!(
            "echo 'int f;' | gcc -shared -xc - -Wl,-soname,{library} -o needed.so; echo 'int g;' | gcc -shared -xc - -xnone -Wl,--no-as-needed needed.so -o user.so"
        );
        project.shell(&link).ok();
        std::fs::read(project.path("user.so")).unwrap()
    };
    Wheel::new("fine", "1")
        .file("fine/core.abi3.so", needing("libcuda.so.1"))
        .file("fine/uses.abi3.so", needing("libshipped.so.1"))
        .file("fine/elsewhere/libshipped.so.1", needing("libc.so.6"))
        .file("fine/tbbpool.abi3.so", needing("libtbb.so.12"))
        .file("fine/plugins/libplugin.so", needing("libplugged.so.1"))
        .save(&project);
    Wheel::new("cv2", "1").file("cv2/cv2.abi3.so", needing("libGL.so.1")).save(&project);
    project.pip(&DEBIAN.folder, "packages = [\"fine\"]");
    let passed = project.mlimg("build app.toml --verify").exits(0).says(&[
        "warning: optional",
        "needs libtbb.so.12",
        "needs libplugged.so.1",
    ]);
    assert!(!passed.stderr.contains("libcuda") && !passed.stderr.contains("needs libshipped"));
    project.pip(&DEBIAN.folder, "packages = [\"cv2\"]");
    project
        .mlimg("build app.toml --verify")
        .exits(1)
        .says(&["FAILED   shared libraries", "cv2.abi3.so needs libGL.so.1"]);

    project.write("program", needing("libgone.so.1"));
    let copy = |to: &str| format!("[[copy]]\nfrom = 'program'\nto = '{to}'\nmode = '755'\n");
    project.manifest(&DEBIAN.folder, &(copy("/app/") + "[image]\nworkdir = '/app'\ncmd = ['./program']"));
    project.mlimg("build app.toml --verify").exits(1).says(&["FAILED   shared libraries", "needs libgone.so.1"]);
    project.manifest(&DEBIAN.folder, &copy("/usr/lib/x86_64-linux-gnu/libcuda.so.1"));
    project.mlimg("build app.toml --verify").exits(1).says(&["FAILED   driver libraries"]);
}

#[test]
fn checks_go_through_an_entry_point_that_starts_its_arguments() {
    need!("docker");
    let project = Project::new();
    Wheel::new("a", "1").save(&project);
    let with = |entry_point: &str, script: &str, command: &str| {
        project.write("start", format!("#!/bin/bash\n{script}"));
        let rest = format!(
            "packages = ['a']\n[image]\nentrypoint = {entry_point}\n[[copy]]\nfrom = 'start'\nto = '/opt/'\nmode = '755'\n\
             [user]\nname = 'dev'\n[verify]\ncommands = ['{command}']"
        );
        project.pip(&DEBIAN.folder, &rest);
        project.mlimg("build app.toml --verify").exits(0)
    };
    let banner = "echo '== PyTorch =='; echo 'no driver' >&2; export READY=yes; exec \"$@\"";
    with("['/opt/start']", banner, "echo ready: $READY").says(&["start through `/opt/start`", "ready: yes"]);
    project.mlimg("verify --runtime docker").exits(0).says(&["ready: yes"]);
    with("['env', 'READY=too']", "", "echo ready: $READY").says(&["ready: too"]);
    with("['/opt/start']", "sleep 1000", "true").says(&["not run  entry point", "is a program of its own"]);
    with("['/opt/start']", ": ${TOKEN:?}; exec \"$@\"", "true").says(&["not run  entry point", "TOKEN: parameter"]);
}

#[test]
fn open_mpi_spawns_workers_with_no_network() {
    let project = Project::new();
    project.write("spawn.py", "from mpi4py.futures import MPIPoolExecutor\nif __name__ == '__main__':\n    with MPIPoolExecutor(1) as pool:\n        print('sum', pool.submit(sum, [1, 2]).result())");
    let rest = "[image.env]\nOMPI_MCA_rmaps_base_oversubscribe = '1'\nOMPI_MCA_btl_tcp_if_exclude = 'lo'\n[apt]\npackages = ['python3-mpi4py']\n\
        [[copy]]\nfrom = 'spawn.py'\nto = '/opt/'\n[user]\nname = 'dev'\n[verify]\ncommands = ['python3 /opt/spawn.py']\ntimeout = 120";
    for rest in [rest, &rest.replace("OMPI_MCA_btl_tcp_if_exclude", "UNUSED")] {
        project.manifest(&DEBIAN.folder, rest);
        project.mlimg("build app.toml --verify").exits(0).says(&["sum 3"]);
    }
}

#[test]
fn an_image_of_a_newer_mlimg_runs_and_its_unknown_checks_are_not_run() {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, "[verify]\ncommands = ['echo known']");
    project.mlimg("build app.toml -o oci:out").ok();
    let lock =
        project.inside("cat /usr/share/mlimg/lock.toml").replace("format = 3", "format = 9") + "\nmodels = ['a']";
    Layout::read(&project.path("out")).layer(Files::new().file("usr/share/mlimg/lock.toml", lock)).save();
    project.mlimg("verify oci:out").exits(0).says(&["passed   $ echo known", "not run  lock: verify.models"]);
    assert_eq!(project.mlimg("run oci:out -- echo ran").ok(), "ran");
    project.mlimg("inspect oci:out --sbom spdx").ok();
}
