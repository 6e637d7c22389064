//! Steps with `network = "record"`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::servers::{Registry, Response, Server, web};
use crate::support::{Project, sha256};

fn recorded(project: &Project, run: &str, rest: &str) {
    let step = format!("[[step]]\nname = 'get'\nnetwork = 'record'\nshell = ['sh', '-ec']\nrun = '''{run}'''\n{rest}");
    project.write("app.toml", format!("base.image = 'oci:base'\n{step}"));
}

/// Its answer is the number in the counter.
fn changing(project: &Project) -> (Server, Arc<AtomicUsize>) {
    let counter = Arc::new(AtomicUsize::new(1));
    let shared = counter.clone();
    (web(project, move |_| Response::new(200, shared.load(Ordering::Relaxed).to_string())), counter)
}

#[test]
fn responses_come_from_their_server_a_bundle_or_the_cache_and_never_changed() {
    need!("busybox", "docker-registry");
    let mut project = Project::on_busybox();
    let (_web, counter) = changing(&project);
    recorded(&project, "wget -qO /data web.test/data", "");
    let registry = Registry::start(&project, None);
    let cache = format!("--cache {}/cache", registry.host);
    let digest = project.mlimg(&format!("build app.toml {cache}")).ok();
    assert!(project.read("app.lock").contains(&sha256(b"1")));
    project.empty_the_store();
    assert_eq!(project.mlimg("build app.lock").ok(), digest);
    project.mlimg("bundle app.lock -o app.bundle").ok();

    counter.store(2, Ordering::Relaxed);
    project.mlimg("cache prune --keep-days 0").ok();
    assert_eq!(project.mlimg("build app.lock --offline --check").ok(), digest);
    project.empty_the_store();
    project.mlimg("build app.lock").exits(1).says(&["/data cannot be had", "lock --upgrade"]);
    assert_eq!(project.mlimg(&format!("build app.lock --check {cache}")).ok(), digest);
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle app.bundle").ok(), digest);
    project.mlimg("outdated app.toml").exits(1).says(&["step get"]);
    project.mlimg("lock app.toml --upgrade").ok();
    assert_eq!(project.mlimg("run app.lock -- cat /data").ok(), "2");
}

#[test]
fn the_layer_of_a_step_that_does_not_repeat_travels_with_its_responses() {
    need!("busybox", "docker-registry");
    let mut project = Project::on_busybox();
    let _web = changing(&project);
    let next = "[[step]]\nname = 'next'\ncommand = ['cp', '/random', '/copied']";
    recorded(&project, "wget -qO /a web.test/a; cat /proc/sys/kernel/random/uuid >/random", next);
    let registry = Registry::start(&project, None);
    let cache = format!("--cache {}/cache", registry.host);
    let digest = project.mlimg(&format!("build app.toml {cache}")).ok();
    project.mlimg("bundle app.lock -o app.bundle").ok();
    project.mlimg("build app.lock --check").exits(1).says(&["/random"]);
    for source in ["--bundle app.bundle --offline", &format!("app.lock {cache}")] {
        project.empty_the_store();
        assert_eq!(project.mlimg(&format!("build {source}")).ok(), digest);
    }
    project.empty_the_store();
    project.mlimg("build app.lock").exits(1).says(&["get does not repeat", "--allow-other-digest"]);
    assert_ne!(project.mlimg("build app.lock --allow-other-digest").ok(), digest);
    project.mlimg("bundle app.lock -o app.bundle").exits(1).says(&["get does not repeat", "lock --upgrade"]);
    assert_eq!(project.mlimg("build --bundle app.bundle").ok(), digest);
    assert_eq!(project.mlimg("build app.lock").ok(), digest);
}

#[test]
fn a_lock_gives_no_network_and_what_was_not_recorded_is_named() {
    need!("busybox");
    let project = Project::on_busybox();
    let (web, _) = changing(&project);
    recorded(&project, "wget -qO /a web.test/first || true", "");
    project.mlimg("lock app.toml").ok();
    project.write(
        "other.lock",
        project.read("app.lock").replace("first || true", "second || true").replace("app.toml", "absent.toml"),
    );
    web.requests();
    project.mlimg("build other.lock --locked").exits(2).says(&["stale", "/second, which it lacks"]);
    assert!(web.requests().is_empty());

    recorded(&project, "wget -qO /a web.test/$(cat /proc/sys/kernel/random/uuid)", "");
    project.mlimg("lock app.toml").exits(1).says(&["does not replay", "was not recorded"]);
    recorded(&project, "wget -qO /a web.test/a; cat /proc/sys/kernel/random/uuid >/random", "");
    project.mlimg("lock app.toml").exits(0).says(&["differ", "delete: /random"]);
    recorded(&project, "cp $SSL_CERT_FILE /kept.pem", "");
    project.mlimg("lock app.toml").exits(1).says(&["/kept.pem holds the proxy's certificate"]);
}

#[test]
fn secrets_cookies_and_signatures_are_stored_nowhere() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let _web = web(&project, |request| match (request.path.as_str(), request.header("authorization")) {
        ("/file", "Bearer madeUpToken1") => Response::new(302, "").with("Location", "/signed?sig=madeUp2"),
        ("/signed?sig=madeUp2", _) => Response::new(200, "weights").with("Set-Cookie", "madeUp3"),
        ("/ask?token=madeUpToken1", _) => Response::new(200, "yes"),
        _ => Response::new(401, ""),
    });
    let get = r#"echo $TOKEN; wget -qO /a --header "Authorization: Bearer $TOKEN" web.test/file; wget -qO- web.test/ask?token=$TOKEN"#;
    recorded(&project, get, "secrets = ['TOKEN']");
    project.mlimg("lock app.toml").exits(2).says(&["needs the secret TOKEN"]);
    project.variables.push(("TOKEN", "madeUpToken1".into()));
    project.shell("$MLIMG build app.toml --verbose 2>said").ok();

    let mounted = format!("RUN --mount=type=secret,id=it TOKEN=$(cat /run/secrets/it); {get}");
    project.dockerfile(&mounted);
    let digest = project.shell("$MLIMG build Dockerfile --secret id=it,env=TOKEN 2>>said").ok();
    assert_eq!(project.shell("grep -rl madeUp . || :").ok(), "");
    project.variables.clear();
    assert_eq!(project.mlimg("build Dockerfile --locked --check").ok(), digest);
    assert_eq!(project.inside("cat /a; ls /run"), "weights");

    project.variables.push(("TOKEN", "madeUpToken1".into()));
    recorded(&project, "echo $TOKEN >/leak", "secrets = ['TOKEN']");
    project.mlimg("lock app.toml").exits(1).says(&["/leak holds the secret TOKEN"]);
}

#[test]
fn a_recorded_get_also_answers_a_head() {
    let project = Project::new();
    let _web = changing(&project);
    let ask = "r.urlopen(r.Request('http://web.test/a', method='GET')).headers['Content-Length']";
    let run = format!(r#"python3 -c "import urllib.request as r; print({ask})" >/length"#);
    project.manifest(&DEBIAN.folder, &format!("[[step]]\nname = 'get'\nnetwork = 'record'\nrun = '''{run}'''"));
    project.mlimg("lock app.toml").ok();
    project
        .write("other.lock", project.read("app.lock").replace("='GET'", "='HEAD'").replace("app.toml", "absent.toml"));
    assert!(project.read("other.lock").contains("='HEAD'"));
    assert_eq!(project.mlimg("run other.lock -- cat /length").ok(), "1");
}

#[test]
fn pruning_recordings_leaves_those_of_a_present_lock_protected() {
    need!("busybox");
    let project = Project::on_busybox();
    let (body, hash) = (vec![b'x'; 300_000], crate::support::sha256(&[b'x'; 300_000]));
    let _web = web(&project, move |_| Response::new(200, body.clone()));
    project.dockerfile("RUN wget -qO- web.test/large | wc -c >/size");
    project.mlimg("lock Dockerfile").ok();
    project.mlimg("cache prune --recordings --keep-days 0").ok();
    project.shell("rm Dockerfile.lock").ok();
    project.mlimg("cache prune --keep-days 0").ok();
    project.shell(&format!("ls store/blobs | grep {}", hash.trim_start_matches("sha256:"))).ok();
}
