//! Builds in a container that is not privileged: with no overlay, and no /proc of the sandbox's own.

use serde_json::Value;

use crate::need;
use crate::support::images::{self, DEBIAN, Files, OWN_IMAGE};
use crate::support::servers::{Registry, Response, Server, web};
use crate::support::{Outcome, Project, contains};

/// With the store on an overlay and a part of /proc hidden, as a container has them.
fn as_in_a_container(project: &Project, script: &str) -> Outcome {
    let setup = r#"mkdir -p low high work own; mount -t overlay -o lowerdir=low,upperdir=high,workdir=work none own
        mount --bind /dev/null /proc/keys; export MLIMG_CACHE_DIR=$PWD/own/store; exec sh -ec "$0""#;
    Outcome::of(project.command("unshare").args(["--mount", "sh", "-ec", setup, script]))
}

#[test]
fn a_copy_of_the_image_gives_the_digest_that_an_overlay_gives() {
    need!("busybox", "root");
    let project = Project::with_empty_store();
    let first = Files::new().file("gone/a", "a").file("opaque/a", "a").file("kept/a", "a");
    let second = Files::new().file(".wh.gone", "").file("opaque/.wh..wh..opq", "").file("opaque/b", "b");
    images::busybox(&project).layer(first).layer(second).save();
    let _server = web(&project, |_| Response::new(200, "fetched"));
    project.dockerfile(
        "RUN ls /gone /opaque /kept >/seen 2>&1; mkdir -p /d/e; echo one >/d/e/f; ln /d/e/f /d/g; ln -s e /d/l; mkfifo /d/p
        RUN chown -R app /d; rm /kept/a; rm -r /opaque; mkdir /opaque; echo new >/opaque/c; touch /etc/group
        RUN --mount=type=cache,target=/cache mv /d /moved; echo two >>/moved/g; wget -qO /cache/f web.test; cp /cache/f /kept
        RUN rm -r /moved/e; echo file >/moved/e; rm /seen; mkdir -m 700 /seen; ls /kept /opaque >/seen/all; : >>/etc/passwd
        FROM oci:base
        RUN test ! -e /moved; test -e /kept/a; test -e /proc/$$/fd/1; sleep 98765 &
        COPY --from=0 / /first
        USER app
        RUN id >/home/../tmp/id",
    );
    let digest = project.mlimg("build Dockerfile").ok();
    assert_eq!(as_in_a_container(&project, "$MLIMG build Dockerfile --locked --jobs 1").ok(), digest);
    assert_eq!(project.shell("cat /proc/*/cmdline 2>/dev/null | grep -ac 'sleep.9876[5]'").stdout, "0");
    as_in_a_container(&project, "$MLIMG doctor; $MLIMG cache check").exits(0).says(&["each image is copied"]);
}

#[test]
fn a_step_that_sees_the_containers_processes_reads_nothing_through_them_and_has_no_network() {
    need!("busybox", "root");
    let project = Project::on_busybox();
    let server = Server::start(|_| Response::new(200, ""));
    let outside = project.path("Dockerfile").display().to_string();
    let looks =
        format!("cat /proc/*/environ /proc/*/root{outside} /proc/*/cwd/Dockerfile | grep -ac 'mad[e]-up\\|^FROM'");
    let sees_mlimg = "grep -aq 'no-loc[k]' /proc/*/cmdline";
    project
        .dockerfile(&format!("RUN --network=none {sees_mlimg} && ! wget -q {} && echo found $({looks})", server.url));
    as_in_a_container(&project, "TOKEN=made-up $MLIMG build Dockerfile --no-lock").exits(0).says(&["| found 0"]);
    assert!(server.requests().is_empty());
}

const UNCONFINED: &str = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined";
const NARROW: &str = concat!(
    "--security-opt apparmor=unconfined --security-opt seccomp=",
    env!("CARGO_MANIFEST_DIR"),
    "/examples/kubernetes/seccomp.json"
);

/// Runs `script` in mlimg's own image, with a copy of `given/` as its folder, and with no volume.
fn in_docker(project: &Project, flags: &str, script: &str) -> Outcome {
    static IMAGE: std::sync::LazyLock<&str> = std::sync::LazyLock::new(|| {
        let project = Project::new();
        project.write("Dockerfile", format!("FROM oci:{}", OWN_IMAGE.display()));
        project.mlimg("buildx build --load -t mlimg-under-test .").ok();
        "mlimg-under-test"
    });
    project.write("given/script.sh", script);
    let start = "sh -ec 'mkdir /tmp/given; cd /tmp/given; tar -x; sh -e script.sh'";
    project.shell(&format!("tar -cC given . | docker run --rm -i {flags} {} {start}", *IMAGE))
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn docker_needs_no_privilege_and_no_volume_for_the_hosts_digests() {
    need!("docker");
    let project = Project::new();
    project.write("hello.toml", include_str!("../../images/hello.toml"));
    let archive = "$(apt-get indextargets --format '$(REPO_URI)' | head -1)";
    let sources = project.shell(&format!(". /etc/os-release; echo deb {archive} $VERSION_CODENAME main")).ok();
    let steps = format!(
        "RUN echo '{sources}' >/etc/apt/sources.list && apt-get update && apt-get install -y jq && useradd -m app\n\
         USER app\nRUN pip install --user --break-system-packages six"
    );
    project.write("Dockerfile", format!("FROM oci:{}\n{steps}", DEBIAN.folder.display()));
    let make = "mkdir given; for name in hello.toml Dockerfile; do $MLIMG build $name; done
        $MLIMG bundle hello.lock -o given/hello >&2; $MLIMG bundle Dockerfile.lock -o given/app >&2";
    let digests = project.shell(make).ok();
    let build = "mlimg build --bundle hello; mlimg build --bundle app";
    assert_eq!(in_docker(&project, &format!("--network none --user root {UNCONFINED}"), build).ok(), digests);
    assert_eq!(in_docker(&project, &format!("--network none {NARROW}"), build).ok(), digests);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn the_gitlab_job_builds_and_under_dockers_default_profile_only_a_code_edit_does() {
    need!("docker", "docker-registry", "htpasswd");
    let project = Project::on_busybox();
    let registry = Registry::start(&project, Some("s3cret"));
    project.write("given/Dockerfile", "FROM oci:base\nRUN echo built >/f\nCOPY code /");
    project.shell("cp -r base given; cd given; echo first >code; $MLIMG lock Dockerfile").ok();

    let job: Value = serde_saphyr::from_str(include_str!("../../examples/gitlab-ci/container.yml")).unwrap();
    let lines = Vec::from_iter(job["build"]["script"].as_array().unwrap().iter().map(|line| line.as_str().unwrap()));
    let host = &registry.host;
    let login = "CI_REGISTRY_USER=me CI_REGISTRY_PASSWORD=s3cret";
    let script =
        format!("{login} CI_REGISTRY={host} CI_REGISTRY_IMAGE={host}/app CI_COMMIT_SHA=abc\n{}", lines.join("\n"));
    let on_the_host = || project.shell("cd given; $MLIMG build Dockerfile --locked").ok();

    let refusal = in_docker(&project, "--network host", &script).exits(3);
    contains(&refusal.stderr, &["seccompProfile: {type: Unconfined}"]);
    in_docker(&project, "--network none", "mlimg doctor").says(&["seccompProfile: {type: Unconfined}"]);
    assert_eq!(in_docker(&project, &format!("--network host {UNCONFINED}"), &script).ok(), on_the_host());
    project.write("given/code", "second");
    assert_eq!(in_docker(&project, "--network host", &script).ok(), on_the_host());
}
