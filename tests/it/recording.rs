//! Steps with `network = "record"`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::servers::{Registry, Response, Server, web};
use crate::support::wheels::{Wheel, noise};
use crate::support::{Project, debs, git, sha256};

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

/// Each asks for an HTTPS address, which the mirrors lead to a loopback server.
#[test]
fn real_clients_record_and_replay_to_the_same_bytes() {
    need!("git", "dpkg-scanpackages", "micromamba");
    let mut project = Project::new();
    project.manifest(&DEBIAN.folder, "[apt]\npackages = ['curl', 'wget', 'git', 'npm', 'python3-venv']");
    project.mlimg("build app.toml -o oci:base").ok();
    git::commit(&project, "tool", "echo one >version");
    ["a", "b"].iter().for_each(|name| Wheel::new(name, "1").save_in(&project, "web/wheels"));
    project.write("web/large", noise(1, 3 << 20));
    project.share_uv("web");
    debs::deb(&project, "small", "1", "", "echo deb >deb", "");
    debs::publish(&project);
    project.write("c/info/index.json", r#"{"name": "c", "version": "1", "build": "0", "build_number": 0}"#);
    project.write("c/info/files", "share/c");
    project.write("c/share/c", "conda");
    let channel = r#"mkdir -p web/noarch; tar -cjf web/noarch/c-1-0.tar.bz2 -C c info share
        echo "{\"packages\": {\"c-1-0.tar.bz2\": $(cat c/info/index.json)}}" >web/noarch/repodata.json"#;
    project.shell(channel).ok();
    project.write("package/package.json", r#"{"name": "n", "version": "1.0.0"}"#);
    project.shell(r#"tar -czf web/n.tgz package; cp "$(command -v micromamba)" web"#).ok();
    let servers = [
        ("web", Server::folder(project.path("web"))),
        ("git", git::serve(&project, None)),
        ("apt", Server::folder(project.path("repo"))),
    ];
    let mirrors = servers.iter().map(|(name, server)| format!("'https://{name}.test' = '{}'\n", server.url));
    project.write("settings.toml", format!("[mirrors]\n{}", mirrors.collect::<String>()));
    let dockerfile = r#"FROM oci:base
WORKDIR /w
RUN curl -fsSO https://web.test/large && curl -fsSr 1-4 https://web.test/large >part && wget -q https://web.test/uv https://web.test/micromamba
RUN git clone https://git.test/tool
RUN echo 'deb [trusted=yes] https://apt.test ./' >/etc/apt/sources.list; apt-get update && apt-get install -y small
RUN python3 -m venv env && env/bin/pip install --no-index -f https://web.test/wheels/ a && env/bin/python -c 'import a, json.tool'
RUN chmod +x uv micromamba && ./uv pip install -p env --no-index -f https://web.test/wheels/ b
RUN ./micromamba create -yp /w/conda --override-channels -c https://web.test c
RUN npm install https://web.test/n.tgz"#;
    project.write("Dockerfile", dockerfile);
    let built = project.mlimg("build Dockerfile").exits(0);
    assert!(!built.stderr.contains("differ"), "{}", built.stderr);
    let look = "env/bin/python -c 'import a, b'; git -C tool status -s; cat tool/version /deb conda/share/c; ls node_modules; wc -c <part";
    assert_eq!(project.inside(look), "one\ndeb\ncondan\n4");
    project.mlimg("bundle Dockerfile -o app.bundle").ok();
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle app.bundle").ok(), built.stdout);
}
