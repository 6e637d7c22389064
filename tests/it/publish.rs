//! Pushes, attestations and the shared cache, against the real registry and the tools that read it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout, ngc_like};
use crate::support::servers::{Registry, Server};
use crate::support::wheels::{Wheel, noise};
use crate::support::{PODMAN, PODMAN_RUN, Project, contains};

fn json_of(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn other_tools_pull_run_read_and_sign_what_is_pushed_with_tls_and_tokens() {
    need!("docker-registry", "openssl", "socat", "docker", "podman", "crane", "oras", "syft", "cosign", "apptainer");
    let mut project = Project::new();
    let registry = Registry::secure(&project);
    let (host, image) = (&registry.host, format!("{}/team/app", registry.host));
    Wheel::new("added", "1.0+local").save(&project);
    project.pip(
        &ngc_like(&project).save(),
        "packages = [\"added\"]\n[user]\nname = \"dev\"\n[verify]\nimports = [\"added\"]",
    );
    let build = format!("build app.toml --verify --push {image}:1 --tag latest --verbose");
    project.mlimg(&build).exits(1).says(&["certificate"]);
    project.write("settings.toml", "certificates = [\"ca.pem\"]");
    project.mlimg(&build).exits(1).says(&["refused a push to team/app without a login", "docker login"]);
    assert!(!project.path("app.lock").exists());
    project.write("docker/config.json", json!({"auths": {host: {"auth": STANDARD.encode("me:s3cret")}}}).to_string());
    let pushed = project.mlimg(&build).exits(0);
    assert!(!pushed.stderr.contains("s3cret") && !pushed.stderr.contains("eyJ"));
    let digest = pushed.stdout;
    project.mlimg(&format!("verify {image}:1 --attach")).exits(0).says(&[&digest, "passed   import added"]);

    let path = |name: &str| project.path(name).display().to_string();
    project.variables = vec![
        ("SSL_CERT_FILE", path("ca.pem")),
        ("HOME", path("")),
        // Whatever these tools would ask of the internet goes nowhere.
        ("HTTPS_PROXY", "http://127.0.0.1:1".into()),
        ("NO_PROXY", "127.0.0.1,localhost".into()),
        ("COSIGN_PASSWORD", String::new()),
        ("SYFT_CHECK_FOR_APP_UPDATE", "false".into()),
    ];
    assert_eq!(project.shell(&format!("crane validate --remote {image}:1 >&2; crane digest {image}")).ok(), digest);
    let with_login = format!("--authfile docker/config.json {PODMAN_RUN}");
    for (engine, options) in [("docker", ""), (PODMAN, with_login.as_str())] {
        let run = format!(
            "{engine} run --rm --network none {options} {image}:1 python3 -c 'import added; print(added.VERSION)'"
        );
        assert_eq!(project.shell(&format!("trap '{engine} rmi {image}:1 >&2' EXIT; {run}")).ok(), "1.0+local");
    }
    project.shell(&format!("apptainer build --authfile docker/config.json --sandbox converted docker://{image}:1; test -d converted/{}/added", DEBIAN.site)).ok();

    let found = json_of(&project.shell(&format!("oras discover --plain-http=false --format json {image}:1")).ok());
    let fetch = |kind: &str| {
        // oras 1.3 renamed the list.
        let entry = found
            .get("referrers")
            .unwrap_or(&found["manifests"])
            .as_array()
            .into_iter()
            .flatten()
            .find(|entry| entry["artifactType"] == kind);
        let entry = entry.unwrap_or_else(|| panic!("no {kind} in {found}"));
        let manifest =
            json_of(&project.shell(&format!("crane manifest {image}@{}", entry["digest"].as_str().unwrap())).ok());
        project
            .shell(&format!(
                "crane blob {image}@{} | tee document.json",
                manifest["layers"][0]["digest"].as_str().unwrap()
            ))
            .ok()
    };
    for kind in ["application/spdx+json", "application/vnd.cyclonedx+json"] {
        fetch(kind);
        let packages = [
            "pkg:pypi/added@1.0%2Blocal",
            "pkg:pypi/torch@2.6.0a0%2Becf3bae40a.nv25.1",
            "pkg:pypi/nvfuser@",
            "/libc6@",
        ];
        project.shell("syft convert document.json -o purls").exits(0).says(&packages);
    }
    let provenance = json_of(&fetch("application/vnd.in-toto+json"));
    assert_eq!(provenance["subject"][0]["digest"]["sha256"], digest[7..]);
    let wheel = crate::support::sha256(&Wheel::new("added", "1.0+local").bytes());
    contains(&provenance["predicate"]["buildDefinition"]["resolvedDependencies"].to_string(), &[&wheel, "\"base\""]);
    assert_eq!(json_of(&fetch("application/vnd.mlimg.report.v1+json"))["ok"], true);
    let sign = format!(
        "cosign generate-key-pair; cosign signing-config create --out offline.json; cosign trusted-root create --out root.json
        cosign sign --yes --key cosign.key --signing-config offline.json --trusted-root root.json {image}@{digest}
        cosign verify --key cosign.pub --trusted-root root.json --insecure-ignore-tlog {image}:1"
    );
    project.shell(&sign).exits(0).says(&[&digest]);
}

#[test]
fn an_empty_runner_with_a_cache_downloads_no_layer_runs_no_step_and_sends_only_what_changed() {
    need!("docker-registry", "skopeo");
    let mut project = Project::with_empty_store();
    let real = Registry::start(&project, None);
    Layout::debian(&project).save();
    real.push(&project, "base:1", "");
    let behind = real.host.clone();
    let registry = Server::start(move |request| Registry::forward(&behind, request));
    let host = &registry.host;
    Wheel::new("big", "1").file("big/weights", noise(1, 9 << 20)).save(&project);
    ["1", "2"].iter().for_each(|version| Wheel::new("small", version).save(&project));
    let manifest = |project: &Project, small: &str, check: &str| {
        let pip = format!(
            "[pip]\nno-index = true\nfind-links = [\"wheels\"]\npackages = [\"big\"]\nlate = [\"small=={small}\"]"
        );
        let step = "[[step]]\nname = \"slow\"\nrun = \"head -c9 /dev/urandom >/made\"";
        project.write(
            "app.toml",
            format!("[base]\nimage = \"{host}/base:1\"\n{pip}\n{step}\n[verify]\ncommands = [\"{check}\"]"),
        );
    };
    let build = |project: &Project, more: &str| {
        project.mlimg(&format!("build app.toml --push {host}/app:1 --cache {host}/cache --json {more}"))
    };
    manifest(&project, "1", "true");
    let first = json_of(&build(&project, "").exits(0).says(&["Running the step"]).stdout);
    // The base is mounted, and so are the layers that went to the cache first.
    assert!(first["uploaded"].as_u64().unwrap() < 10 << 20, "{first}");
    registry.requests();

    project.empty_the_store();
    let again = build(&project, "").exits(0);
    assert!(!again.stderr.contains("Running the step") && !again.stderr.contains("Unpacking"), "{}", again.stderr);
    assert_eq!((&json_of(&again.stdout)["digest"], &json_of(&again.stdout)["uploaded"]), (&first["digest"], &0.into()));
    assert!(!registry.requests().iter().any(|request| request.method == "PUT" && request.path.contains("/blobs/")));
    assert_eq!(project.shell("find store/blobs -size +1M | wc -l").ok(), "0");
    assert_eq!(project.inside("python3 -c 'import big, small; print(small.VERSION)'"), "1");

    manifest(&project, "2", "false");
    build(&project, "--verify").exits(1);
    project.mlimg(&format!("push app.lock {host}/app:1 --verify")).exits(1).says(&["nothing was pushed"]);
    let tagged = || {
        project
            .shell(&format!(
                "skopeo inspect --tls-verify=false --format '{{{{.Digest}}}}' docker://{}/app:1",
                real.host
            ))
            .ok()
    };
    assert_eq!(tagged(), first["digest"]);
    let changed = json_of(&build(&project, "").exits(0).says(&["has run before"]).stdout);
    assert!(
        changed["uploaded"].as_u64().unwrap() * 50 < changed["size"].as_u64().unwrap() && tagged() == changed["digest"]
    );
    project.shell("rm -r store registry/docker/registry/v2/repositories/cache/_layers").ok();
    build(&project, "").exits(0).says(&["is damaged, and will be made again"]);
    let broken = Server::start(|_| crate::support::servers::Response::new(403, ""));
    project.mlimg(&format!("build app.lock --cache {}/cache", broken.host)).exits(0).says(&["going on without"]);
}

#[test]
fn images_for_two_platforms_become_one_index_and_zstd_is_repeatable() {
    need!("docker-registry", "crane");
    let mut project = Project::with_empty_store();
    let registry = Registry::start(&project, None);
    let image = format!("{}/both", registry.host);
    project.write("data", "text\n".repeat(1000));
    for architecture in ["amd64", "arm64"] {
        let mut base = Layout::empty(&project).layer(Files::new().file("base", architecture));
        base.config["architecture"] = architecture.into();
        base.save();
        project.shell(&format!("mv base {architecture}")).ok();
        let settings = format!("[image]\nplatform = \"linux/{architecture}\"\ncompression = \"zstd\"");
        project.write(
            &format!("{architecture}.toml"),
            format!("{settings}\n[base]\nimage = \"oci:{architecture}\"\n[[copy]]\nfrom = \"data\"\nto = \"/data\""),
        );
        project.mlimg(&format!("lock {architecture}.toml")).ok();
    }
    project
        .mlimg(&format!("push amd64.lock amd64.lock {image}"))
        .exits(2)
        .says(&["two of the images are for linux/amd64"]);
    let digest = project.mlimg(&format!("push amd64.lock arm64.lock {image}")).ok();
    project.empty_the_store();
    assert_eq!(project.mlimg(&format!("push arm64.lock amd64.lock {image}:again --jobs 1")).ok(), digest);
    let script = format!(
        "crane export --platform linux/arm64 {image} - | tar -xO base; echo; crane manifest --platform linux/arm64 {image}"
    );
    project.shell(&script).exits(0).says(&["arm64\n", "tar+zstd", "tar+gzip"]);
}
