//! Listing, loading and mistyping images, and what `doctor` says.

use serde_json::Value;

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::{Response, Server};
use crate::support::{PODMAN, Project, contains};

fn tiny() -> Project {
    let project = Project::with_empty_store();
    project.manifest(&Layout::empty(&project).layer(Files::new().file("a", "")).save(), "");
    project
}

#[test]
fn images_lists_what_is_built_and_whether_it_passed() {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, &format!("[image]\nname = 'listed'\nlabels.a = '{}'", project.path("").display()));
    let own = || {
        let all: Value = serde_json::from_str(&project.mlimg("images --json").ok()).unwrap();
        let is_own =
            |image: &&Value| project.path("") == *std::path::Path::new(image["folder"].as_str().unwrap_or_default());
        all["images"].as_array().unwrap().iter().find(is_own).unwrap().clone()
    };
    let digest = project.mlimg("build app.toml").ok();
    assert_eq!(
        (&own()["name"], &own()["digest"], &own()["verified"]),
        (&"listed".into(), &digest.into(), &Value::Null)
    );
    project.mlimg("verify").ok();
    assert_eq!(own()["verified"], true);
    project.mlimg("images").exits(0).says(&["NAME", "listed", "passed"]);
}

#[test]
fn what_looks_like_a_file_or_an_unbuilt_manifest_goes_to_no_registry() {
    let mut project = tiny();
    let proxy = Server::start(|_| Response::new(404, ""));
    project.variables.extend(["HTTPS_PROXY", "https_proxy"].map(|name| (name, proxy.url.clone())));
    project.mlimg("inspect app").exits(2).says(&["mlimg build app.toml"]);
    project.mlimg("build app").exits(2).says(&["did you mean `app.toml`"]);
    project.mlimg("build app.toml").ok();
    for (typed, meant) in
        [("app.lok", "app.lock"), ("out.tar", "oci-archive:out.tar"), ("base", "oci:base"), ("./app", "./app.lock")]
    {
        project.mlimg(&format!("verify {typed}")).exits(2).says(&[&format!("write `{meant}`")]);
    }
    assert!(proxy.requests().is_empty());
    project.mlimg("inspect appp").exits(1).says(&["did you mean the built image `app`"]);
}

#[test]
fn doctor_fails_nothing_that_a_build_machine_can_do_without() {
    let mut project = Project::new();
    project.write("settings.toml", format!("cdi = []\ndriver-root = '{}'", project.path("").display()));
    project.variables.push(("DOCKER_HOST", format!("unix://{}", project.path("none").display())));
    let said = project.mlimg("doctor").ok();
    contains(&said, &["needed only for --gpu", "needed only for --load", "0 failed"]);
}

#[test]
fn loading_takes_names_and_dockers_current_context() {
    need!("docker");
    let mut project = tiny();
    project.mlimg("build app.toml --tag a").exits(2).says(&["--push or --load"]);
    project.mlimg("build app.toml --load --tag mlimg-test-a --tag localhost:1/mlimg-test/b:2").ok();
    project.shell("docker rmi mlimg-test-a:latest localhost:1/mlimg-test/b:2").ok();

    project.variables.push(("DOCKER_HOST", String::new()));
    project.shell("docker context create other --docker host=unix://$PWD/other.sock; docker context use other").ok();
    project.mlimg("build app.toml --load").exits(3).says(&["other.sock"]);
    project.variables.push(("DOCKER_CONTEXT", "missing".into()));
    project.mlimg("build app.toml --load").exits(3).says(&["the Docker context `missing`"]);
}

#[test]
fn containerd_and_podman_5_find_an_archive_by_its_name() {
    need!("root", "containerd", "ctr");
    let podman = concat!(env!("CARGO_MANIFEST_DIR"), "/target/podman5/bin/podman");
    if !crate::support::has(&[podman]) {
        return;
    }
    let project = tiny();
    project.mlimg("build app.toml -o docker-archive:app.tar").ok();
    let script = r#"printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]' >containerd.toml
        containerd --config containerd.toml --root $PWD/root --state $PWD/state --address $PWD/socket >log 2>&1 &
        trap 'kill $!; wait' EXIT
        for _ in $(seq 300); do [ -S socket ] || sleep 0.1; done
        ctr --address socket images import --no-unpack app.tar >&2; ctr --address socket images ls --quiet"#;
    contains(&project.shell(script).ok(), &["docker.io/library/app:latest"]);
    let podman = PODMAN.replacen("podman", podman, 1);
    project
        .shell(&format!("{podman} --version | grep ' 5[.]'; {podman} load --input app.tar; {podman} image exists app"))
        .ok();
}
