//! A Dockerfile's stages as one graph, and a lock that has only what came from outside.

use std::sync::{Arc, Barrier};

use crate::need;
use crate::support::servers::{Response, Server, give_names, web};
use crate::support::{Project, contains};

/// Each reply is its request's path.
fn echo(project: &Project) -> Server {
    web(project, |request| Response::new(200, request.path.clone()))
}

fn paths_asked(server: &Server) -> Vec<String> {
    server.requests().into_iter().map(|request| request.path).collect()
}

#[test]
fn a_code_edit_and_a_new_commit_leave_the_lock_alone() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let web = echo(&project);
    project.dockerfile("COPY code /code\nARG COMMIT\nRUN wget -qO /f web.test/f; echo $COMMIT >>/f; echo ran-$((6*7))");
    project.write("code", "one");
    project.mlimg("lock Dockerfile --build-arg COMMIT=aaaaaaa").ok();
    let lock = project.read("Dockerfile.lock");
    assert!(!lock.contains("aaaaaaa"), "{lock}");

    project.write("code", "two");
    let built = project.mlimg("build Dockerfile --build-arg COMMIT=bbbbbbb --verbose").exits(0);
    let built = built.says(&["Replayed 1 of the lock's downloads", "--upgrade"]);
    assert_eq!(built.stderr.matches("ran-42").count(), 1, "{}", built.stderr);
    assert_eq!(project.inside("cat /code /f"), "two/fbbbbbbb");
    assert_eq!(paths_asked(&web), ["/f"]);
    project.empty_the_store();
    assert_eq!(project.mlimg("build Dockerfile --locked --build-arg COMMIT=bbbbbbb").ok(), built.stdout);
    assert_eq!(project.read("Dockerfile.lock"), lock);
}

#[test]
fn a_locked_build_names_the_request_that_its_lock_lacks() {
    need!("busybox");
    let project = Project::on_busybox();
    let web = echo(&project);
    project.dockerfile("ARG NAME=one\nRUN wget -qO /f web.test/$NAME || true");
    project.mlimg("lock Dockerfile").ok();
    for (command, code) in [("build Dockerfile --locked", 2), ("lock Dockerfile --check", 1)] {
        project.mlimg(&format!("{command} --build-arg NAME=two")).exits(code).says(&[
            "line 3",
            "stale",
            "web.test/two",
        ]);
    }
    assert_eq!(paths_asked(&web), ["/one"]);
}

#[test]
fn a_new_command_is_proven_before_a_locked_build_runs_it() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile("RUN echo one >/a");
    project.mlimg("lock Dockerfile").ok();
    project.dockerfile("RUN echo two >/a");
    project.mlimg("build Dockerfile --locked").exits(2).says(&["stale", "the command on line 2 of Dockerfile"]);
    let digest = project.mlimg("build Dockerfile").ok();
    assert_eq!(project.mlimg("build Dockerfile --locked").ok(), digest);
    assert!(!project.read("Dockerfile.lock").contains("echo one"));
}

#[test]
fn one_lock_has_each_target_and_their_shared_stage_once() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let _web = echo(&project);
    let stage = |name: &str, base: &str| format!("FROM {base} AS {name}\nRUN wget -qO- web.test/{name} >>/f\n");
    project.write("Dockerfile", stage("shared", "oci:base") + &stage("cpu", "shared") + &stage("gpu", "shared"));
    let digests = ["cpu", "gpu"].map(|target| project.mlimg(&format!("build Dockerfile --target {target}")).ok());
    assert_eq!(project.read("Dockerfile.lock").matches("http://web.test/shared").count(), 1);
    project.empty_the_store();
    for (target, digest) in ["cpu", "gpu"].into_iter().zip(digests) {
        assert_eq!(project.mlimg(&format!("build Dockerfile --locked --target {target}")).ok(), digest);
        assert_eq!(project.inside("cat /f"), format!("/shared/{target}"));
    }
}

#[test]
fn a_clone_with_another_umask_gives_the_same_digest() {
    need!("busybox", "git");
    let project = Project::on_busybox();
    project.write(
        "one/Dockerfile",
        format!("FROM oci:{}\nCOPY . /app\nRUN ls -l /app >/l", project.path("base").display()),
    );
    project.write("one/.dockerignore", ".git");
    project.write("one/src/tool", "");
    let digest = project.shell("cd one; chmod +x src/tool; git init -q; git add .; $MLIMG build Dockerfile").ok();
    let commit = "git add .; git -c user.name=a -c user.email=a@h.test commit -qm a";
    project.shell(&format!("cd one; {commit}; umask 002; git clone -q . ../two")).ok();
    assert_eq!(project.shell("cd two; $MLIMG build Dockerfile --locked").ok(), digest);
}

#[test]
fn without_a_lock_a_step_runs_once_and_an_equal_input_stops_the_rebuild() {
    need!("busybox");
    let project = Project::on_busybox();
    let _web = echo(&project);
    let last = "RUN wget -qO /f web.test/f; echo ran-$((6*7))";
    project.dockerfile(&format!("COPY in /in\nRUN head -1 /in >/out\nFROM oci:base\nCOPY --from=0 /out /out\n{last}"));
    let runs = ["same\none", "same\ntwo", "other"].map(|input| {
        project.write("in", input);
        project.mlimg("build Dockerfile --no-lock --verbose").exits(0).stderr.matches("ran-42").count()
    });
    assert_eq!(runs, [1, 0, 1]);
    assert!(!project.path("Dockerfile.lock").exists());
}

#[test]
fn stages_run_side_by_side_and_a_failure_stops_the_others() {
    need!("busybox");
    let project = Project::on_busybox();
    // The stage that fails gets its answer only once the other has started.
    let both_have_asked = Arc::new(Barrier::new(2));
    let [a, b] = [both_have_asked.clone(), both_have_asked].map(|barrier| {
        Server::start(move |_| {
            barrier.wait();
            Response::new(200, "")
        })
    });
    give_names(&project, &[("a", &a), ("b", &b)]);
    let text = "FROM oci:base AS endless\nRUN echo started; wget -qO- a.test; sleep 9999\n\
                FROM oci:base AS failing\nRUN wget -qO- b.test; echo oops; exit 7\n\
                FROM scratch\nCOPY --from=endless /etc /a\nCOPY --from=failing /etc /b";
    project.write("Dockerfile", text);
    let failed = project.mlimg("build Dockerfile --jobs 2 --verbose").exits(1);
    contains(&failed.stderr, &["endless | started", "failing | oops", "Dockerfile: line 4", "exit code 7"]);
}

#[test]
fn a_bundle_has_the_dockerfile_its_context_and_its_downloads() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let web = echo(&project);
    project.write("code", "one");
    project.dockerfile(
        "COPY code /\nRUN wget -qO /f web.test/f; head -c9 /dev/urandom >/key\nRUN cp /key /copy; date +%N >/t",
    );
    let digest = project.mlimg("build Dockerfile").ok();
    project.mlimg("bundle Dockerfile.lock -o app.bundle").ok();
    project.shell("rm -r code base Dockerfile Dockerfile.lock").ok();
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle app.bundle").ok(), digest);
    assert_eq!(project.inside("cmp /key /copy; cat /code /f"), "one/f");
    assert_eq!(paths_asked(&web), ["/f"]);
}

#[test]
fn only_steps_that_add_a_layer_count_against_dockers_limit() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile(&"WORKDIR /etc\n".repeat(150));
    project.mlimg("build Dockerfile").ok();
    project.dockerfile(&String::from_iter((0..150).map(|number| format!("WORKDIR /{number}\n"))));
    project.mlimg("build Dockerfile").exits(1).says(&["Dockerfile: line", "more than 120 layers", "join some steps"]);
}

#[test]
fn a_manifests_stale_lock_names_the_key_or_the_file() {
    let project = Project::new();
    let manifest =
        |value| format!("base.image = 'scratch'\nimage.env.A = '{value}'\ncopy = [{{ from = 'code', to = '/c' }}]");
    project.write("app.toml", manifest(1));
    project.write("code", "one");
    project.mlimg("lock app.toml").ok();
    project.write("app.toml", manifest(2));
    project.mlimg("build app.toml --locked").exits(2).says(&["stale", "image.env"]);
    project.write("app.toml", manifest(1));
    project.write("code", "two");
    project.mlimg("build app.toml --locked").exits(2).says(&["stale", "takes from code"]);
}
