//! A change costs in proportion to its size, and gives what a build from nothing would.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout, busybox};
use crate::support::servers::{Registry, Request, Response, Server};
use crate::support::wheels::{Wheel, noise, versions};
use crate::support::{Project, sha256};

/// The default index, with these wheels and their hashes. The count is of the bytes that it has sent.
fn index(project: &Project, wheels: &[Wheel], serve: fn(&[u8], &Request) -> Response) -> Arc<AtomicUsize> {
    let files: Vec<_> = wheels.iter().map(|wheel| (wheel.file_name(), wheel.bytes())).collect();
    let page: String =
        files.iter().map(|(name, bytes)| format!("<a href='/{name}#sha256={}'>x</a>", sha256(bytes))).collect();
    let sent = Arc::new(AtomicUsize::new(0));
    let count = sent.clone();
    let server = Server::start(move |request| match files.iter().find(|(name, _)| *name == request.path[1..]) {
        Some((_, bytes)) => {
            let reply = serve(bytes, request);
            count.fetch_add(reply.body.len(), Ordering::Relaxed);
            reply
        }
        None => Response::new(200, page.as_str()).with("Content-Type", "text/html"),
    });
    project.write("settings.toml", format!("index = '{}'", server.url));
    sent
}

fn large(name: &str, size: usize) -> Wheel {
    Wheel::new(name, "1").file(&format!("{name}/large.so"), noise(1, size))
}

/// With its own store, and the shared one's uv.
fn project() -> Project {
    let mut project = Project::with_empty_store();
    project.write("bin/.keep", "");
    project.share_uv("bin");
    project.variables.push(("PATH", format!("{}:{}", project.path("bin").display(), std::env::var("PATH").unwrap())));
    project
}

#[test]
fn lock_reads_wheels_by_ranges_and_still_finds_a_clash() {
    let project = project();
    let script = large("a", 4 << 20).file("a-1.data/scripts/tool", "#!python\nprint('tool')");
    // Its list of files is longer than the first range.
    let many = (0..4000).fold(script, |wheel, number| wheel.file(&format!("a/a-rather-long-name-{number}"), ""));
    let sent = index(&project, &[many, large("b", 4 << 20).file("a/__init__.py", "other")], Response::ranged);
    project.manifest(&DEBIAN.folder, "[pip]\npackages = ['a', 'b']");
    project.mlimg("lock app.toml").exits(1).says(&["a/__init__.py"]);
    project.manifest(&DEBIAN.folder, "[pip]\npackages = ['a']");
    project.mlimg("lock app.toml").ok();
    assert!(sent.load(Ordering::Relaxed) < 2 << 20, "{sent:?}");
    project.mlimg("build app.lock --offline").exits(1).says(&["cannot get a 1", "without --offline"]);
    project.mlimg("build app.lock").ok();
    assert_eq!(project.inside("tool"), "tool");
}

#[test]
fn a_server_with_no_ranges_gives_the_whole_wheel_and_false_ranges_are_found() {
    let project = project();
    index(&project, &[large("a", 1 << 20)], |bytes, _| Response::new(200, bytes));
    project.manifest(&DEBIAN.folder, "[pip]\npackages = ['a']");
    project.shell("$MLIMG lock app.toml; $MLIMG build app.lock --offline").ok();

    index(&project, &[large("b", 1 << 20)], |bytes, request| {
        let mut bytes = bytes.to_vec();
        // The last one is in the list of files.
        let name = bytes.windows(5).rposition(|window| window == b"large").unwrap();
        bytes[name] = if request.header("range").is_empty() { b'l' } else { b'L' };
        Response::ranged(&bytes, request)
    });
    project.manifest(&DEBIAN.folder, "[pip]\npackages = ['b']");
    project.mlimg("build app.toml").exits(1).says(&["b-1-py3-none-any.whl", "other bytes", "--upgrade"]);
    project.shell("$MLIMG lock app.toml --upgrade b; $MLIMG build app.lock").ok();
    assert_eq!(project.inside(&format!("ls /{}/b/*.so | grep -c large", DEBIAN.site)), "1");
}

#[test]
fn wheels_outlast_another_base_and_an_empty_runner_fetches_none() {
    need!("docker-registry");
    let mut project = project();
    let (sent, registry) = (index(&project, &[large("a", 1 << 20)], Response::ranged), Registry::start(&project, None));
    let rest = "[pip]\npackages = ['a']\n[[copy]]\nfrom = 'code'\nto = '/code'\nlate = true\npin = false";
    let build = format!("build app.toml --push {0}/app --cache {0}/cache", registry.host);
    project.write("code", "1");
    project.manifest(&DEBIAN.folder, rest);
    project.mlimg(&build).exits(0).says(&["Writing a==1"]);

    sent.store(0, Ordering::Relaxed);
    project.empty_the_store();
    project.write("code", "2");
    let mut said = project.mlimg(&build).exits(0).stderr;
    assert_eq!(project.shell("find store -size +1000k -size -1100k").ok(), "");
    let patched = Layout::debian(&project).layer(Files::new().file("etc/patched", "")).save();
    project.manifest(&patched, &format!("[image]\nenv.PATH = '$PATH:/opt/bin'\n{rest}"));
    said += &project.mlimg(&build).exits(0).stderr;
    assert!(!said.contains("Writing a==1") && sent.load(Ordering::Relaxed) == 0, "{said}");

    let codec = format!("usr/lib/{}/encodings/new.py", DEBIAN.site.split('/').nth(3).unwrap());
    project.manifest(&Layout::debian(&project).layer(Files::new().file(&codec, "")).save(), rest);
    project.mlimg(&build).exits(0).says(&["Writing a==1"]);
}

#[test]
fn after_any_edits_the_digest_is_that_of_a_build_from_an_empty_store() {
    let project = project();
    for (name, version) in [("a", "1"), ("a", "2"), ("b", "1"), ("c", "1")] {
        let wheel = Wheel::new(name, version).file(&format!("space/{name}.py"), "x = 2.0 ** 0.5");
        wheel
            .file(&format!("{name}-{version}.data/scripts/{name}"), "#!python\n")
            .file("tests/__init__.py", name)
            .save(&project);
    }
    let site = &DEBIAN.site;
    let layers: [&dyn Fn() -> Files; 4] = [
        &|| Files::new().file("etc/patched", ""),
        &|| Files::new().folder(site, 0o2775, 50),
        &|| Files::new().folder("opt/space", 0o755, 0).link(&format!("{site}/space"), "/opt/space"),
        &|| Files::new().folder(&format!("{site}/space/__pycache__"), 0o700, 0).installed(Wheel::new("a", "0")),
    ];
    let keys = [
        "bytecode = false",
        "late = ['c']",
        "[image]\nmax-layers = 9",
        "[user]\nname = 'app'",
        "[[step]]\nname = 's'\nrun = 'chmod 750 /usr/local/bin'",
        "[[copy]]\nfrom = 'wheels'\nto = '/usr/local/bin'",
    ];
    let (mut layer, mut packages, mut chosen) = (0, "['a==1']", BTreeSet::new());
    let (seed, count) = std::env::var("MLIMG_EDITS").map_or((1, 6), |count| (2, count.parse().unwrap()));
    for [kind, which, key] in
        noise(seed, 3 * count + 3)[3..].as_chunks().0.iter().map(|it: &[u8; 3]| it.map(usize::from))
    {
        match kind % 3 {
            0 => packages = ["['a==1']", "['a==2']", "['a==1', 'b']"][which % 3],
            _ => layer = (layer + 1 + which % 3) % layers.len(),
        }
        if kind % 2 == 0 && !chosen.insert(key % keys.len()) {
            chosen.remove(&(key % keys.len()));
        }
        let rest: Vec<_> = chosen.iter().map(|key| keys[*key]).collect();
        project.pip(
            &Layout::debian(&project).layer(layers[layer]()).save(),
            &format!("packages = {packages}\n{}", rest.join("\n")),
        );
        let digest = project.shell("$MLIMG lock app.toml >&2; $MLIMG build app.lock").ok();
        let anew = project.shell("rm -rf empty; MLIMG_CACHE_DIR=empty $MLIMG build app.lock").ok();
        assert_eq!(digest, anew, "layer {layer}, {}", project.read("app.toml"));
    }
}

#[test]
fn the_store_keeps_a_large_wheel_only_in_its_layer() {
    let project = project();
    let wheel = large("a", 33 << 20).file("a/second.so", noise(2, 300_000));
    let (sent, blob) = (index(&project, std::slice::from_ref(&wheel), Response::ranged), sha256(&wheel.bytes()));
    project.manifest(&DEBIAN.folder, "[pip]\npackages = ['a']");
    let digest = project.mlimg("build app.toml").ok();
    assert!(!project.path("store/blobs").join(&blob).exists());
    // The listing that was noted while the layer was written.
    let noted = project.mlimg("inspect --json").ok();
    assert_eq!(project.shell("rm store/memo/listing-*; $MLIMG inspect --json").ok(), noted);

    sent.store(0, Ordering::Relaxed);
    assert_eq!(project.mlimg("build app.lock --check").ok(), digest);
    assert_eq!(
        project.shell(&format!("$MLIMG bundle app.lock -o bundle >&2; tar -tf bundle | grep -c {blob}")).ok(),
        "1"
    );
    assert!(sent.load(Ordering::Relaxed) == 0 && !project.path("store/blobs").join(&blob).exists());
    assert_eq!(versions(&project, "a"), "1");
}

#[test]
fn the_limit_drops_what_was_used_longest_ago_and_nothing_that_is_in_use() {
    need!("busybox");
    let project = Project::with_empty_store();
    busybox(&project).save();
    for (name, seed) in ["a", "b", "c", "d"].into_iter().zip(1..) {
        project.write(name, noise(seed, 4 << 20));
        project
            .write(&format!("{name}.toml"), format!("base.image = 'oci:base'\n[[copy]]\nfrom = '{name}'\nto = '/f'"));
    }
    let limit = |size: &str| project.write("settings.toml", format!("store-limit = '{size}'"));
    let whole = || {
        project.shell("for it in a b c d; do MLIMG_CONFIG=/dev/null $MLIMG inspect $it >/dev/null 2>&1 && printf $it; done; :").ok()
    };
    limit("12MiB");
    project.shell("for it in a b a c; do $MLIMG build $it.toml; done").ok();
    assert_eq!(whole(), "ac");

    limit("1");
    let script = "mkfifo go said; $MLIMG run a -- sh -c 'echo; read x; wc -c </f' <go >said & exec 3>go 4<said
        read x <&4; $MLIMG build d.toml; echo >&3; cat <&4; cp /dev/null settings.toml";
    project.shell(script).exits(0).says(&["4194304", "above its `store-limit`"]);
    assert!(whole().starts_with('a') && !whole().contains('c'));
    limit("lots");
    project.mlimg("images").exits(2).says(&["`lots` is not a size"]);
}
