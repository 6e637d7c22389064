//! The real Docker client and the real Compose, after `mlimg buildx install`.

use crate::need;
use crate::support::{Project, contains, has};

const COMPOSE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/docker-tools/bin/docker-compose");

/// The tests share one engine, so each has names of its own there.
fn unique_name(project: &Project) -> String {
    project.path("").file_name().unwrap().to_str().unwrap().to_lowercase()
}

#[test]
fn docker_build_goes_through_mlimg_until_that_is_uninstalled() {
    need!("docker");
    let project = Project::on_busybox();
    let name = unique_name(&project);
    project.write("docker/config.json", r#"{"aliases": {"builder": "other"}, "detachKeys": "ctrl-q"}"#);
    project.write("docker/cli-plugins/docker-buildx", "what was there");
    project.shell("$MLIMG buildx install; $MLIMG buildx install").ok();

    project.dockerfile("RUN echo first >/f");
    project.write("Second", format!("FROM {name}\nRUN echo second >>/f"));
    let script = format!(
        "trap 'docker rmi -f {name} {name}:2 >&2' EXIT
        docker build -t {name} .
        id=$(docker buildx build -q -f Second -t {name}:2 .)
        docker run --rm --network none $id cat /f /usr/share/mlimg/lock.toml"
    );
    contains(&project.shell(&script).ok(), &["first\nsecond\n", "format = "]);

    project.mlimg("buildx uninstall").ok();
    assert_eq!(project.read("docker/cli-plugins/docker-buildx"), "what was there");
    contains(&project.read("docker/config.json"), &[r#""builder": "other""#, "ctrl-q"]);
    project.mlimg("buildx uninstall").exits(2).says(&["has not been installed"]);
}

#[test]
fn compose_builds_and_starts_two_services() {
    if !has(&["docker", COMPOSE]) {
        return;
    }
    let project = Project::on_busybox();
    let name = unique_name(&project);
    project.dockerfile("ARG WORD\nRUN echo $WORD >/word\nCMD cat /word; ls /usr/share/mlimg");
    project.write("worker/Dockerfile", "FROM below\nRUN sed -i s/^/after-/ /word");
    let compose = format!(
        "name: {name}
services:
  web:
    build: {{context: ., args: {{WORD: served}}}}
    network_mode: none
  worker:
    build: {{context: worker, additional_contexts: {{below: 'service:web'}}}}
    network_mode: none
"
    );
    project.write("compose.yaml", compose);
    // Listing the engine's images fails now and then, while another test removes one.
    let tidy_up = "trap 'docker compose down --rmi all >&2 || :' EXIT";
    let script = format!(
        "$MLIMG buildx install; ln -s {COMPOSE} docker/cli-plugins/
        {tidy_up}
        docker compose build; docker compose up --build --no-log-prefix"
    );
    let output = project.shell(&script).ok();
    contains(&output, &["\nserved\n", "after-served\n", "lock.toml"]);

    project.write("worker/Dockerfile", "FROM below\nRUN echo the-cause-$((1 + 1)); false");
    project.shell(&format!("{tidy_up}; docker compose build")).exits(1).says(&["the-cause-2"]);
}
