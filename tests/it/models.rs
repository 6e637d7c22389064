//! `[model]`, against the real Hub and a stand-in for its faults.

use std::collections::BTreeSet;

use crate::need;
use crate::support::hub::{Hub, SHARD, safetensors};
use crate::support::images::{DEBIAN, Files, Layout, busybox};
use crate::support::servers::Registry;
use crate::support::{Project, contains};

const FIRST: &str = "model-00001-of-00002.safetensors";

fn tiny(rest: &str) -> (Project, Hub) {
    let mut project = Project::with_empty_store();
    let hub = Hub::start(&mut project);
    busybox(&project).save();
    manifest(&project, rest);
    (project, hub)
}

fn manifest(project: &Project, rest: &str) {
    project.write("app.toml", format!("base.image = 'oci:base'\n[model.tiny]\nrepo = 'org/tiny'\n{rest}"));
}

/// The digests of the image's uncompressed layers.
fn weights(project: &Project) -> BTreeSet<String> {
    project.shell("rm -rf out; $MLIMG build app.toml -o oci:out").ok();
    let layout = Layout::read(&project.path("out"));
    let plain = layout.layers().iter().filter(|layer| layer["mediaType"].as_str().unwrap().ends_with(".tar"));
    plain.map(|layer| layer["digest"].to_string()).collect()
}

#[test]
fn the_hubs_client_finds_a_real_model_by_name_and_works_in_a_recorded_step() {
    let project = Project::new();
    let (repo, client) = ("sentence-transformers/all-MiniLM-L6-v2", "import huggingface_hub as h, os");
    let get = format!(
        r#"python3 -c "{client}; h.hf_hub_download('{repo}', 'vocab.txt', local_dir='/tmp/a')"; cp /tmp/a/*.txt /"#
    );
    let step = format!("[[step]]\nname = 'get'\nnetwork = 'record'\nrun = '''{get}'''");
    project.manifest(
        &DEBIAN.folder,
        &format!("[pip]\npackages = ['huggingface-hub']\n[model.it]\nrepo = '{repo}'\n[user]\nname = 'app'\n{step}"),
    );
    project.mlimg("build app.toml --verify").exits(0).says(&["model it", "by the Hub's client"]);
    let files = project.inside(&format!(
        r#"cd "$(python3 -c "{client}; print(h.snapshot_download('{repo}'))")"; cmp vocab.txt /vocab.txt; ls"#
    ));
    contains(&files, &["config.json", "model.safetensors"]);
    assert!(!files.contains(".bin") && !files.contains("onnx"), "{files}");
    let by_commit = format!("h.snapshot_download('{repo}', revision=os.path.basename(h.snapshot_download('{repo}')))");
    assert_eq!(project.inside(&format!(r#"ls "$(python3 -c "{client}; print({by_commit})")""#)), files);
}

#[test]
fn the_hubs_client_tells_a_missing_file_in_a_recorded_step_and_one_that_is_too_large_has_a_hint() {
    use crate::support::servers::{Response, web};
    let project = Project::new();
    let _hub = web(&project, |request| {
        match request.path.ends_with("/huge") {
            true => Response::new(200, "").with("ETag", "\"a\"").with("X-Linked-Size", "60000000000"),
            false => Response::new(404, "").with("X-Error-Code", "EntryNotFound"),
        }
        .with("X-Repo-Commit", "0".repeat(40))
    });
    let lock = |call: &str| {
        let run = format!("python3 -c \"import huggingface_hub as h; {call}\"");
        let step = format!("name = 'a'\nnetwork = 'record'\nenv.HF_ENDPOINT = 'https://web.test'\nrun = '''{run}'''");
        project.manifest(&DEBIAN.folder, &format!("[pip]\npackages = ['huggingface-hub']\n[[step]]\n{step}"));
        project.mlimg("lock app.toml")
    };
    lock("assert h.file_exists('a/b', 'none') is False").ok();
    lock("h.hf_hub_download('a/b', 'huge')").exits(1).says(&["use [model] for it"]);
}

#[test]
fn lock_reads_only_headers_and_the_layers_outlast_other_changes() {
    need!("busybox");
    let (project, hub) =
        tiny("rev = 'refs/pr/1'\n[user]\nname = 'app'\n[[step]]\nname = 'a'\ncommand = ['touch', '/a']");
    project.mlimg("lock app.toml").exits(0).says(&["model tiny", "5 files"]);
    assert!(hub.ranges().iter().all(|range| range.starts_with("bytes=0-") && range.len() < 12));
    let first = weights(&project);
    assert_eq!((first.len(), hub.ranges().len()), (2, 2));
    assert_eq!(project.shell("find store -size +7M | wc -l").ok(), "2");
    project.mlimg("verify").exits(0).says(&["5 files are in the cache as org/tiny"]);
    let seen = project
        .inside("echo $HF_HUB_OFFLINE; cd $HF_HUB_CACHE/models--org--tiny; cat refs/refs/pr/1 snapshots/*/sub*/*");
    assert_eq!(seen, format!("1\n{}{{}}", hub.repository().commit()));

    hub.repository().put("README.md", "a new card");
    project.mlimg("outdated app.toml").exits(1).says(&["model tiny", "6 files"]);
    project.mlimg("lock app.toml --upgrade tiny").ok();
    project.mlimg("build app.lock").exits(0).says(&["The step a has run before"]);
    busybox(&project).layer(Files::new().folder("opt", 0o750, 1000)).save();
    manifest(&project, "[image]\ncompression = 'zstd'\nenv.HF_HUB_OFFLINE = '0'");
    project.mlimg("lock app.toml").ok();
    hub.ranges();
    assert_eq!(weights(&project), first);
    assert!(hub.ranges().is_empty());
    assert_eq!(project.inside("stat -c '%a %u' /opt; echo $HF_HUB_OFFLINE"), "750 1000\n0");
    project.mlimg("inspect --why org/tiny").exits(0).says(&["[model.tiny]"]);
    project.mlimg("inspect --sbom cyclonedx").exits(0).says(&[
        "machine-learning-model",
        "pkg:huggingface/org/tiny@",
        "Apache-2.0",
    ]);

    manifest(&project, "to = '/bin/m'\n[image]\nmax-layers = 5\n[user]\nname = 'app'");
    assert_eq!(weights(&project).len(), 1);
    project.mlimg("verify").exits(0).says(&["6 files are in /usr/bin/m"]);
}

#[test]
fn a_gated_model_needs_a_token_which_goes_to_the_hub_alone() {
    need!("busybox");
    let (project, hub) = tiny("");
    hub.repository().token = Some("hf_madeUpToken");
    project.mlimg("lock app.toml").exits(1).says(&["org/tiny is gated", "HF_TOKEN"]);
    project.write("token", "\u{feff}hf_madeUpToken\r\n");
    project.shell("$MLIMG build app.toml --verbose 2>said").ok();
    contains(&project.read("said"), &["not accepted its terms"]);
    let elsewhere = hub.storage.requests();
    assert!(!elsewhere.is_empty() && elsewhere.iter().all(|request| request.header("authorization").is_empty()));
    assert_eq!(project.shell("grep -rl madeUp . || :").ok(), "./token");
}

#[test]
fn lock_finds_what_would_fail_after_the_download() {
    need!("busybox");
    let (project, hub) = tiny("");
    for (rest, code, complaint) in [
        ("rev = 'v9'", 1, "no revision `v9`"),
        ("rev = '../a'", 2, "not a branch"),
        ("exclude = ['*00002-of*']", 2, "needs model-00002-of-00002.safetensors"),
        ("include = ['*.safetensors']", 2, "needs model.safetensors.index.json"),
        ("include = ['*.json']", 2, "needs model-00001"),
        ("include = ['model*']", 2, "without its config, config.json"),
        ("include = ['*.gguf']", 2, "none of its files"),
        ("exclude = ['*.safetensors*']", 0, "pickles, which can run code when loaded: pytorch_model.bin. The"),
        ("[model.twin]\nrepo = 'org/tiny'", 2, "both go into"),
        ("[model.other]\nrepo = 'org/absent'", 1, "private or gated"),
    ] {
        manifest(&project, rest);
        project.mlimg("lock app.toml").exits(code).says(&[complaint]);
    }
    manifest(&project, "");
    for path in ["../../etc/passwd", "/etc/passwd", "a/.wh.b"] {
        hub.repository().put(path, "x");
        project.mlimg("lock app.toml --upgrade").exits(1).says(&[path, "stays inside"]);
        hub.repository().remove(path);
    }
    project.mlimg("lock app.toml --upgrade").ok();
    project.write("other.lock", project.read("app.lock").replace("\"config.json", "\"../config.json"));
    project.mlimg("build other.lock").exits(2).says(&["stays inside"]);
    hub.repository().put(FIRST, [safetensors(1, SHARD), vec![0]].concat());
    project.mlimg("lock app.toml --upgrade").exits(1).says(&[FIRST, "its tensors take"]);
}

#[test]
fn little_disk_is_found_before_the_first_byte() {
    need!("root", "busybox");
    let (project, hub) = tiny("");
    let script = "mkdir store; mount -t tmpfs -o size=12M tmpfs store; $MLIMG lock app.toml; $MLIMG build app.lock";
    let said = ["more to run or verify", "downloading the weights needs 16.00 MiB"];
    project.shell(&format!("unshare --mount sh -ec '{script}'")).exits(3).says(&said);
    assert!(!hub.ranges().contains(&String::new()));
}

#[test]
fn a_download_resumes_and_a_wrong_one_is_not_kept() {
    need!("busybox");
    let (mut project, hub) = tiny("[image]\nmax-layers = 4");
    let digest = project.mlimg("build app.toml").ok();
    project.empty_the_store();
    hub.repository().cut_after = Some(5_000_000);
    let said = project.mlimg("build app.lock").exits(1).says(&[FIRST, "403"]).stderr;
    assert!(!said.contains("madeUp"));
    hub.repository().cut_after = None;
    hub.ranges();
    assert_eq!(project.mlimg("build app.lock").ok(), digest);
    assert!(hub.ranges()[0].starts_with("bytes=5000000-"));

    project.empty_the_store();
    hub.repository().corrupt(FIRST);
    project.mlimg("build app.lock").exits(1).says(&[FIRST, "the server sent sha256:"]);
    assert_eq!(project.shell("find store -size +4M").ok(), "");
}

#[test]
fn weights_travel_in_bundles_and_the_cache_and_a_push_need_not_have_them() {
    need!("busybox", "docker-registry");
    let (mut project, hub) = tiny("[user]\nname = 'app'");
    let registry = Registry::start(&project, None);
    let (cache, push) = (format!("--cache {}/cache", registry.host), format!("--push {}/app", registry.host));
    let digest = project.mlimg(&format!("build app.toml {cache} {push}")).ok();
    project.mlimg("bundle app.lock -o app.bundle").ok();
    hub.ranges();
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle app.bundle --check").ok(), digest);
    project.shell("find store -size +7M -delete").ok();
    assert_eq!(project.mlimg(&format!("build app.lock {push}")).ok(), digest);
    project.empty_the_store();
    assert_eq!(project.mlimg(&format!("build app.lock {cache} {push}")).ok(), digest);
    assert_eq!((project.shell("find store -size +7M").ok().as_str(), hub.ranges().len()), ("", 0));
    assert_eq!(project.mlimg(&format!("build app.lock {push}2 --verify")).ok(), digest);

    // The bundle's table then names each layer for the other's file.
    let swap = r#"import json, tarfile
tar = tarfile.open('app.bundle'); member = tar.next(); text = tar.extractfile(member).read().decode()
one, two = json.loads(text)['shards']; file = open('app.bundle', 'r+b'); file.seek(member.offset_data)
file.write(text.replace(one, '@@').replace(two, one).replace('@@', two).encode())"#;
    project.write("swap.py", swap);
    project.empty_the_store();
    project
        .shell("python3 swap.py; $MLIMG build --bundle app.bundle")
        .exits(1)
        .says(&["does not hold the locked weights"]);
}

#[test]
fn models_with_no_base_are_plain_files_that_docker_loads() {
    need!("busybox", "docker");
    let (project, _hub) = tiny("");
    project.write("app.toml", "image.name = 'mlimg-test-weights'\n[model.tiny]\nrepo = 'org/tiny'");
    project.mlimg("build app.toml --load --verify").ok();
    let export = "id=$(docker create mlimg-test-weights x); docker export $id | tar -tv models; docker rm $id; docker rmi mlimg-test-weights";
    let files = project.shell(export).exits(0).says(&["drwxr-xr-x", "models/config.json"]).stdout;
    assert!(files.lines().any(|line| line.starts_with("-rw-r--r--") && line.ends_with(FIRST)), "{files}");
    project.write("app.toml", "image.name = 'a'");
    project.mlimg("lock app.toml").exits(2).says(&["missing key `base`"]);
}

#[test]
fn a_copy_from_the_hubs_cache_gives_the_files_or_a_message() {
    need!("busybox");
    let project = Project::with_empty_store();
    busybox(&project).save();
    let links =
        "mkdir -p snapshots/1/sub; ln -s ../../blobs/a snapshots/1/top; ln -s ../../../blobs/a snapshots/1/sub/deep";
    project.write("hf/hub/models--a/blobs/a", "weights");
    project
        .shell(&format!("touch hf/hub/CACHEDIR.TAG; cd hf/hub/models--a; {links}; ln -s ../../../x snapshots/1/other"))
        .ok();
    let copy = |from: &str| {
        project.write("app.toml", format!("base.image = 'oci:base'\n[[copy]]\nfrom = '{from}'\nto = '/m'"));
        project.mlimg("build app.toml")
    };
    copy("hf/hub/models--a/snapshots/1").exits(0).says(&["link to: sub/deep, top", "to nothing: other"]);
    assert_eq!(project.inside("cat /m/top /m/sub/deep"), "weightsweights");
    copy("hf/hub").ok();
    assert_eq!(project.inside("cd /m/*/snapshots/1; test -L top; cat top"), "weights");
    copy("hf").exits(2).says(&["hf/hub has models, but is marked as a cache"]);
    project.shell("rm hf/hub/models--a/blobs/a").ok();
    copy("hf/hub/models--a/snapshots/1/sub").exits(2).says(&["deep leads to no file"]);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn the_example_serves_text_from_the_real_weights() {
    need!("root", "ip");
    let project = Project::new();
    project.shell(&format!("cp -r '{}'/images/serve* .", env!("CARGO_MANIFEST_DIR"))).ok();
    project.mlimg("build serve.toml").ok();
    let client = "import socket, time, urllib.request as r
while socket.socket().connect_ex(('127.0.0.1', 8000)): time.sleep(0.2)
r.urlopen('http://localhost:8000/health')
print(r.urlopen('http://localhost:8000/generate', b'{\"prompt\": \"What is the capital of France?\"}').read())";
    let script = format!("id -u; python3 /app/serve.py & timeout 300 python3 -c {}", shlex::try_quote(client).unwrap());
    project.write("script", script);
    project
        .shell(r#"unshare --net sh -ec 'ip link set lo up; $MLIMG run serve.lock -- sh -c "$(cat script)"'"#)
        .exits(0)
        .says(&["1000", "Paris"]);
}
