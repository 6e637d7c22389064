//! `mlimg buildx`: what each flag of Docker's does to a build.

use serde_json::{Value, json};

use crate::need;
use crate::support::servers::{Registry, Response, Server, give_names, web};
use crate::support::{Project, contains, git, sha256};

const RANDOM: &str = "od -An -N9 -tx1 /dev/urandom";

fn raw(project: &Project, reference: &str) -> Value {
    let text = project.shell(&format!("skopeo inspect --raw --tls-verify=false docker://{reference}")).ok();
    serde_json::from_str(&text).unwrap()
}

fn config(project: &Project, reference: &str) -> Value {
    let text = project.shell(&format!("skopeo inspect --config --tls-verify=false docker://{reference}")).ok();
    serde_json::from_str::<Value>(&text).unwrap()["config"].take()
}

fn json_in(project: &Project, file: &str) -> Value {
    serde_json::from_str(&project.read(file)).unwrap()
}

/// What `script` prints in a build with these flags.
fn printed(project: &Project, script: &str, flags: &str) -> String {
    project.dockerfile(&format!("RUN ({script}) >/out\nFROM scratch\nCOPY --from=0 /out /"));
    project.mlimg(&format!("buildx build -o out {flags} .")).ok();
    project.read("out/out").trim().to_owned()
}

#[test]
fn a_push_has_its_tags_labels_and_annotations_and_the_result_files_name_it() {
    need!("docker-registry", "skopeo", "oras");
    let project = Project::on_busybox();
    let registry = Registry::start(&project, None);
    let app = format!("{}/app", registry.host);
    project.dockerfile("ARG V\nLABEL team=other kept=1\nRUN echo $V >/v");
    let flags = "--build-arg V=1 --label team=ml --annotation a=b --iidfile id --metadata-file meta --pull --push";
    project.mlimg(&format!("buildx build -t {app}:1 -t {app} {flags} .")).ok();

    let digest = project.shell(&format!("skopeo inspect --raw --tls-verify=false docker://{app} | sha256sum")).ok();
    let (manifest, metadata) = (raw(&project, &format!("{app}:1")), json_in(&project, "meta"));
    assert_eq!(metadata["containerimage.digest"], format!("sha256:{}", &digest[..64]));
    assert_eq!(metadata["image.name"], format!("{app}:1,{app}:latest"));
    assert_eq!(manifest["config"]["digest"], project.read("id"));
    assert_eq!(manifest["annotations"]["a"], "b");
    let labels = &config(&project, &app)["Labels"];
    assert_eq!((&labels["team"], &labels["kept"]), (&json!("ml"), &json!("1")));
    assert_eq!(project.inside("cat /v"), "1");
    assert!(!project.path("Dockerfile.lock").exists());

    let attached = || project.shell(&format!("oras discover --plain-http {app}:1")).ok();
    assert!(!attached().contains("spdx"));
    project.mlimg(&format!("buildx build -t {app}:1 --sbom=true {flags} .")).ok();
    contains(&attached(), &["spdx"]);
}

#[test]
fn each_kind_of_output_has_the_images_files() {
    need!("skopeo");
    let project = Project::on_busybox();
    project.dockerfile(
        "RUN mkdir /d && echo text >/d/f && ln /d/f /d/g && ln -s f /d/l\nFROM scratch\nCOPY --from=0 /d /d",
    );
    let outputs = "-o out -o type=tar,dest=files.tar -o type=oci,dest=oci.tar -o type=docker,dest=docker.tar \
                   -o type=oci,dest=layout,tar=false,compression=zstd -o type=cacheonly";
    project.mlimg(&format!("buildx build -t app:1 {outputs} .")).ok();
    assert_eq!(project.shell("cd out; find . -mindepth 1 | sort | xargs; cat d/l").ok(), "./d ./d/f ./d/g ./d/l\ntext");
    assert_eq!(project.shell("tar -xOf files.tar d/f; $MLIMG buildx build -o - . | tar -xO d/f").ok(), "text\ntext");
    contains(&project.shell("skopeo inspect --raw oci:layout:1").ok(), &["tar+zstd"]);
    let first_layer =
        |place| project.shell(&format!("skopeo inspect --config {place} | grep -A1 diff_ids | grep sha256")).ok();
    assert_eq!(first_layer("oci-archive:oci.tar"), first_layer("docker-archive:docker.tar:app:1"));
    assert_eq!(first_layer("oci-archive:oci.tar"), first_layer("oci:layout:1"));
}

#[test]
fn platforms_become_one_index_in_one_command_or_by_imagetools() {
    need!("docker-registry", "skopeo");
    let project = Project::on_busybox();
    let registry = Registry::start(&project, None);
    let app = format!("{}/app", registry.host);
    let dockerfile = "FROM --platform=$BUILDPLATFORM oci:base AS cross\nARG TARGETARCH\nRUN echo $TARGETARCH >/for\n\
                      FROM scratch\nCOPY --from=cross /for /";
    project.write("Dockerfile", dockerfile);
    project.mlimg(&format!("buildx build --platform linux/amd64,linux/arm64 -t {app}:both -o out --push .")).ok();
    assert_eq!(project.shell("cat out/linux_amd64/for out/linux_arm64/for").ok(), "amd64\narm64");

    project.mlimg(&format!("build Dockerfile --platform linux/amd64,linux/arm64 --push {app}:own")).ok();
    assert_eq!(raw(&project, &format!("{app}:own"))["manifests"].as_array().unwrap().len(), 2);
    project.shell("rm -r Dockerfile.lock*").ok();

    let digests = ["amd64", "arm64"].map(|platform| {
        let output = format!("type=image,name={app}-parts,push-by-digest=true,name-canonical=true,push=true");
        project.mlimg(&format!("buildx build --platform {platform} -o {output} --metadata-file meta .")).ok();
        format!("{app}-parts@{}", json_in(&project, "meta")["containerimage.digest"].as_str().unwrap())
    });
    project.mlimg(&format!("buildx imagetools inspect {app}-parts:latest")).exits(1);
    project.shell("rm -rf store").ok();
    project.mlimg(&format!("buildx imagetools create -t {app}:merged {}", digests[0])).ok();
    project.mlimg(&format!("buildx imagetools create -t {app}:merged --append {}", digests[1])).ok();
    assert_eq!(raw(&project, &format!("{app}:merged")), raw(&project, &format!("{app}:both")));

    project.mlimg(&format!("buildx imagetools create -t {app}-copy:1 --annotation index:a=b {app}:merged")).ok();
    assert_eq!(raw(&project, &format!("{app}-copy:1"))["annotations"]["a"], "b");
    project
        .shell(&format!("skopeo --insecure-policy copy -q --all --src-tls-verify=false docker://{app}-copy:1 oci:all"))
        .ok();
    let top = project.mlimg(&format!("buildx imagetools inspect --raw {app}:both")).ok();
    project.mlimg(&format!("buildx imagetools inspect {app}:both")).says(&[&sha256(top.as_bytes()), "linux/arm64"]);
}

#[test]
fn a_lock_is_in_force_and_no_cache_runs_steps_again() {
    let project = Project::on_busybox();
    let first = printed(&project, RANDOM, "");
    assert_eq!(printed(&project, RANDOM, ""), first);
    let second = printed(&project, RANDOM, "--no-cache");
    assert_ne!(second, first);
    assert_eq!(printed(&project, RANDOM, "--no-cache=false"), second);

    project.write("web/f", "first");
    let folder = project.path("web");
    let _server = web(&project, move |request| Response::file(&folder.join(&request.path[1..]), request));
    let download = "wget -qO- http://web.test/f";
    printed(&project, download, "");
    project.mlimg("lock Dockerfile").ok();
    project.write("web/f", "second");
    assert_eq!(printed(&project, download, "--no-cache --pull"), "first");
    project.dockerfile("RUN wget http://web.test/other");
    project.mlimg("buildx build -o type=cacheonly .").exits(2).says(&["Dockerfile.lock"]);
}

#[test]
fn no_cache_filter_runs_only_its_stage_again() {
    let project = Project::on_busybox();
    let stage = |name| format!("FROM oci:base AS {name}\nRUN {RANDOM} >/{name}\n");
    project.write("Dockerfile", stage("a") + &stage("b") + "FROM scratch\nCOPY --from=a /a /\nCOPY --from=b /b /");
    project.shell("$MLIMG buildx build -o one .; $MLIMG buildx build -o two --no-cache-filter b .").ok();
    assert_eq!(project.read("one/a"), project.read("two/a"));
    assert_ne!(project.read("one/b"), project.read("two/b"));
}

#[test]
fn steps_get_the_hosts_limits_secrets_and_network_that_flags_give() {
    let project = Project::on_busybox();
    let server = Server::start(|_| Response::new(200, "here"));
    let port = server.host.rsplit(':').next().unwrap();
    let flags = "--ulimit nofile=100:200 --shm-size 96m --add-host db.test:10.1.2.3";
    let script = "ulimit -Sn; ulimit -Hn; df -m /dev/shm | grep -ow 96 | head -1; grep db.test /etc/hosts";
    assert_eq!(printed(&project, script, flags), "100\n200\n96\n10.1.2.3 db.test");
    assert_eq!(printed(&project, &format!("wget -qO- {}", server.url), "--network host"), "here");
    let by_name = format!("wget -qO- http://gate.test:{port}");
    assert_eq!(printed(&project, &by_name, "--add-host gate.test=host-gateway"), "here");
    assert_eq!(
        printed(&project, &format!("{by_name} || echo none"), "--add-host gate.test=host-gateway --network none"),
        "none"
    );

    project.write("token", "made-up-0123456789");
    project.dockerfile("RUN --mount=type=secret,id=a --mount=type=secret,id=B grep -q made-up /run/secrets/a && grep -q b-0 /run/secrets/B");
    project.shell("B=b-0123456789 $MLIMG buildx build -o type=cacheonly --secret id=a,src=token --secret id=B .").ok();
}

#[test]
fn a_context_may_be_a_repository_an_archive_or_only_a_dockerfile() {
    need!("git", "git-lfs");
    let project = Project::on_busybox();
    git::commit(&project, "app.git", "mkdir sub; echo kept >sub/f; printf 'FROM scratch\\nCOPY f /' >sub/Dockerfile");
    let server = git::serve(&project, None);
    let file_of = |command: &str| project.shell(&format!("rm -rf out; {command} -o out; cat out/f")).ok();
    assert_eq!(file_of(&format!("$MLIMG buildx build '{}/app.git#main:sub'", server.url)), "kept");
    assert_eq!(file_of("tar -czC git/app.git/sub . | $MLIMG buildx build -"), "kept");
    assert_eq!(file_of("printf 'FROM scratch\\nCOPY sub /' | $MLIMG buildx build -f - git/app.git"), "kept");
    let named = "--build-context a=git/app.git/sub --build-context b=oci-layout://base";
    assert_eq!(file_of(&format!("printf 'FROM b\\nCOPY --from=a f /' | $MLIMG buildx build {named} -")), "kept");
}

#[test]
fn a_registry_cache_carries_steps_to_an_empty_runner_and_other_kinds_are_skipped() {
    need!("docker-registry");
    let project = Project::on_busybox();
    let registry = Registry::start(&project, None);
    let cache = format!("type=registry,ref={}/app:cache", registry.host);
    let first = printed(&project, RANDOM, &format!("--cache-to {cache},mode=max"));
    project.shell("rm -rf store").ok();
    assert_eq!(printed(&project, RANDOM, &format!("--cache-from {}/none --cache-from {cache}", registry.host)), first);
    project.mlimg("buildx build -o out --cache-from type=gha .").exits(0).says(&["type=gha is skipped"]);
}

#[test]
fn bake_runs_a_shared_step_once_and_gives_one_target_anothers_image() {
    let project = Project::on_busybox();
    project.dockerfile(&format!("RUN {RANDOM} >/shared\nARG V\nRUN echo $V >/v"));
    let file = r#"
        group "default" { targets = ["a", "top"] }
        target "a" {
          args = { V = "a" }
          output = ["a"]
        }
        target "b" { args = { V = "b" } }
        target "top" {
          contexts = { below = "target:b" }
          dockerfile-inline = "FROM below\nRUN echo top >>/v"
          output = ["top", "type=oci,dest=top.tar"]
        }"#;
    project.write("docker-bake.hcl", file);
    project.mlimg("buildx bake --no-cache --metadata-file meta").ok();
    assert_eq!(project.shell("cat a/v top/v").ok(), "a\nb\ntop");
    assert_eq!(project.read("a/shared"), project.read("top/shared"));
    assert!(json_in(&project, "meta")["top"]["containerimage.digest"].is_string());
}

#[test]
fn bake_builds_targets_side_by_side() {
    let project = Project::on_busybox();
    // Neither step is answered before both have asked.
    let both = std::sync::Arc::new(std::sync::Barrier::new(2));
    let [a, b] = [both.clone(), both].map(|both| {
        Server::start(move |_| {
            both.wait();
            Response::new(200, "met")
        })
    });
    give_names(&project, &[("a", &a), ("b", &b)]);
    project.dockerfile("ARG V\nRUN timeout 120 wget -qO- http://$V.test");
    let target = |name| json!({"args": {"V": name}, "output": ["type=cacheonly"]});
    project.write("docker-bake.json", json!({"target": {"a": target("a"), "b": target("b")}}).to_string());
    project.mlimg("buildx bake a b --jobs 2").exits(0).says(&["a | met", "b | met"]);
}

#[test]
fn mlimgs_own_build_takes_labels_and_says_where_dockers_flags_go() {
    let project = Project::on_busybox();
    project.dockerfile("LABEL a=1");
    project.mlimg("build Dockerfile").ok();
    let lock = project.read("Dockerfile.lock");
    project.mlimg("build Dockerfile --locked --label a=2 --no-cache -o oci:out").ok();
    assert_eq!(crate::support::images::Layout::read(&project.path("out")).config["config"]["Labels"]["a"], "2");
    assert_eq!(project.read("Dockerfile.lock"), lock);

    project.mlimg("build --iidfile id .").exits(2).says(&["mlimg buildx build"]);
    project.write("compose.yaml", "services: {}");
    project.mlimg("build compose.yaml").exits(2).says(&["mlimg buildx bake -f compose.yaml"]);
    project.mlimg("buildx build --cgroup-parent a .").exits(2).says(&["cannot honour --cgroup-parent"]);
    project.mlimg("buildx build -m 4g .").exits(2).says(&["cannot honour --memory"]);
}

#[test]
fn a_script_may_look_at_the_cache_and_prune_it() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile("RUN touch /made");
    project.mlimg("buildx build -o type=cacheonly .").ok();
    assert!(project.mlimg("buildx du").ok().contains("unpacked layers"));
    assert_eq!(project.mlimg("buildx prune -f --filter until=24h").ok(), "Removed 0 B");
    project.mlimg("buildx prune --filter type=regular").exits(2).says(&["until=48h"]);
    assert_ne!(project.mlimg("buildx prune -af").ok(), "Removed 0 B");
    assert_eq!(project.shell("ls store/logs").ok(), "");
}
