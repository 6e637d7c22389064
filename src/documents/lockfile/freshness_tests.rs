//! Every key of the schema, and every empty list or table that means something, makes a lock stale.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Lock;
use crate::documents::manifest::{Manifest, SCHEMA};
use crate::format::Format;

/// A header, the lines that it needs, and changes that each replace the line of their key or add one.
const CHANGES: &[(&str, &str, &str)] = &[
    ("", "", "extends = 'shared.toml'"),
    ("[base]", "image = 'a'", "image = 'b'"),
    ("[base]", "bootstrap = true", "suite = 'a'; mirror = 'http://h.test'; keyring = 'a.txt'"),
    ("[image]", "", "name = 'b'; platform = 'linux/arm64'; max-layers = 9; compression = 'zstd'; workdir = '/a'"),
    ("[image]", "", "entrypoint = []; cmd = []; cmd = ['']; ports = [1]; env = { A = '' }; labels = { a = '' }"),
    ("[image]", "", "rules = 'docker'; user = 'a'; shell = ['a']; stop-signal = ''; volumes = []; on-build = ['a']"),
    ("[image]", "", "healthcheck = { command = [] }"),
    ("[image]", "rules = 'docker'", "triggered = ['a']"),
    ("[image.healthcheck]", "command = []", "command = 'a'; interval = 1; timeout = 1; retries = 1"),
    ("[image.healthcheck]", "command = []", "start-period = 1; start-interval = 1"),
    ("[base]", "manifest = 'one.toml'", "manifest = 'two.toml'"),
    ("[source.a]", "manifest = 'one.toml'", "manifest = 'two.toml'"),
    ("[source.a]", "image = 'a'", "image = 'b'"),
    ("[[step]]", "name = 'a'; run = 'a'", "user = 'a'; shell = ['a']; network = 'record'"),
    ("[[step]]", "name = 'a'; command = ['a']; network = 'record'", "command = ['b']; secrets = ['A']"),
    ("[apt]", "", "packages = ['aa']; remove = ['aa']; base-sources = false; reinstall = true; upgrade = true"),
    ("[conda]", "", "packages = ['a']; file = 'a.yml'; channels = ['a']; prefix = '/a'; cuda = '12'"),
    ("[conda]", "file = 'a.lock'", "environment = 'a'"),
    ("[pip]", "", "exclude = ['a']; project = 'project'; python = '3.12'"),
    ("[pip]", "project = 'project'", "extras = ['a']; groups = ['a']"),
    ("[model.a]", "repo = 'a/a'", "repo = 'a/b'; rev = 'a'; include = ['a']; exclude = ['a']; to = '/a'"),
    ("[pip.build.a]", "", "config-settings = { a = '' }"),
    ("[[apt.repository]]", "url = 'http://h.test'; suite = 'a'; key = 'a.txt'", "url = 'http://i.test'; suite = 'b'"),
    ("[[apt.repository]]", "url = 'http://h.test'; suite = 'a'; key = 'a.txt'", "key = 'b.txt'; components = []"),
    ("[pip]", "", "packages = ['a']; late = ['a']; requirements = ['a.txt']; constraints = ['a<1']; override = ['a']"),
    ("[pip]", "", "wheels = ['*.whl']; protect = ['a']; replace = ['a']; remove = ['a']; allow-broken = ['a']"),
    ("[pip]", "", "prefer = ['a']; exclude-newer = '2025-01-01'; bytecode = false; python = '/a'; no-index = true"),
    ("[pip]", "", "index = 'http://h.test'; find-links = ['folder']"),
    ("[[pip.extra-index]]", "url = 'http://h.test'; packages = ['a']", "url = 'http://i.test'; packages = []"),
    (
        "[pip.build.a]",
        "",
        "requires = ['a']; constraints = ['a<1']; from-image = ['a']; apt = ['aa']; env = { A = '' }",
    ),
    (
        "[source.a]",
        "git = 'http://h.test'",
        "git = 'http://i.test'; rev = 'a'; lfs = []; lfs = ['a']; submodules = false",
    ),
    ("[source.a]", "url = 'http://h.test'", "url = 'http://i.test'; sha256 = 'HASH'; unpack = false; strip = 1"),
    ("[source.a]", "path = 'folder'", "path = 'other'; exclude = ['a']; patches = ['a.txt']"),
    ("[[copy]]", "from = 'folder'; to = '/a'", "from = 'other'; to = '/b'; mode = '600'; owner = '1'; late = true"),
    ("[[copy]]", "from = 'folder'; to = '/a'; late = true", "pin = false; exclude = ['a']"),
    ("[[copy]]", "from = 'folder'; to = '/a'", "use-ignore-files = false"),
    ("[[copy]]", "link = 'a'; to = '/a'", "link = 'b'"),
    ("[[step]]", "name = 'a'; run = 'a'", "name = 'b'; run = 'b'; sources = ['s']; workdir = 'a'; timeout = '1h'"),
    ("[[step]]", "name = 'a'; run = 'a'", "disk = '1GiB'; cache = true; wheels = ['a']; outputs = ['a']; apt = ['aa']"),
    ("[[step]]", "name = 'a'; run = 'a'; wheels = ['a']", "provides = ['a==1']; env = { A = '' }; pip = ['a']"),
    ("[user]", "name = 'a'", "name = 'b'; uid = 7; gid = 7; home = '/a'; shell = '/a'; groups = ['a']; sudo = true"),
    ("[user]", "name = 'a'", "if-taken = 'fail'"),
    ("[run]", "", "shm-size = '2GiB'; tmpfs = ['/a']"),
    ("[run.ulimits]", "", "core = 0; memlock = 'unlimited'; nofile = 1; nproc = 1; stack = 'unlimited'"),
    ("[verify]", "", "imports = ['a']; commands = ['a']; quantization = 'int8'; timeout = '1h'; gpu = {}"),
    ("[verify.gpu]", "", "quantization = 'int8'; engine = true; tensor-parallel = 2; driver = '1.2'"),
    ("[verify.gpu]", "", "architectures = ['90']; imports = ['a']; commands = ['a']"),
];

/// The same for a step's `copy` and for its `mount`.
const TRANSFERS: &[(&str, &str)] = &[
    ("to = '/a'", "to = '/b'; text = ''; source = 's'; context = 'folder'; owner = 'a'; mode = '1'"),
    ("to = '/a'; context = 'folder'", "from = ['a']; ignore = 'a.txt'; exclude = ['b']; unpack = true; parents = true"),
];

fn lock_of(manifest: &Manifest) -> Lock {
    let mut lock = Lock {
        sources: manifest.sources.clone(),
        stages: manifest.stages.iter().map(|(name, stage)| (name.clone(), lock_of(stage))).collect(),
        verify: manifest.sections.verify.clone(),
        ..Lock::default()
    };
    lock.stamp(manifest, "a.toml".into());
    lock
}

fn key_of(line: &str) -> &str {
    line.split(' ').next().unwrap()
}

/// The paths of the keys below `schema`, with `a` for a name of the user's.
fn keys(root: &Value, schema: &Value, path: &str, found: &mut BTreeSet<String>) {
    let target = schema["$ref"].as_str().and_then(|target| root.pointer(&target[1..]));
    let choices = ["allOf", "anyOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    choices.chain(target).chain(schema.get("items")).for_each(|inner| keys(root, inner, path, found));
    let named = schema.get("additionalProperties").filter(|inner| inner.is_object());
    named.into_iter().for_each(|inner| keys(root, inner, &format!("{path}.a"), found));
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        found.insert(format!("{path}.{name}"));
        keys(root, inner, &format!("{path}.{name}"), found);
    }
}

#[test]
fn a_change_to_any_key_makes_the_lock_stale() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["a.txt", "b.txt", "a-1-py3-none-any.whl", "folder/a", "other/b"] {
        crate::platform::files::write(&folder.path().join(name), &name[..1]).unwrap();
    }
    for (name, content) in [
        ("a.yml", "dependencies: [a]"),
        ("a.lock", "a"),
        ("project/pyproject.toml", "project.optional-dependencies.a = []\ndependency-groups.a = []"),
        ("shared.toml", "image.name = 'b'"),
        ("one.toml", "base.image = 'a'"),
        ("two.toml", "base.image = 'b'"),
    ] {
        crate::platform::files::write(&folder.path().join(name), content).unwrap();
    }
    let read = |header: &str, lines: Vec<&str>| {
        let base = if header == "[base]" { "" } else { "base.image = 'a'" };
        let (top, lines) = if header.is_empty() { (lines.concat(), Vec::new()) } else { (String::new(), lines) };
        let step = match header {
            "[step.copy]" => "[[step]]\nname = 'a'",
            "[[step.mount]]" => "[[step]]\nname = 'a'\nrun = 'a'",
            _ => "",
        };
        let text = format!("{top}\n{base}\n[source.s]\npath = 'folder'\n{step}\n{header}\n{}", lines.join("\n"));
        std::fs::write(folder.path().join("a.toml"), text.replace("HASH", &"0".repeat(64))).unwrap();
        Manifest::read(&folder.path().join("a.toml"), Format::NEWEST).unwrap()
    };
    let mut tried = BTreeSet::new();
    let mut compare = |header: &str, before: Vec<&str>, after: Vec<&str>, key: &str| {
        let (before, after) = (read(header, before), read(header, after));
        assert!(lock_of(&before).is_fresh_for(&before), "{header} {key}");
        assert!(!lock_of(&before).is_fresh_for(&after) && !lock_of(&after).is_fresh_for(&before), "{header} {key}");
        tried.insert(format!(".{}.{key}", header.trim_matches(['[', ']'])).replace("..", "."));
    };
    let transfers = TRANSFERS
        .iter()
        .flat_map(|(needed, changes)| ["[step.copy]", "[[step.mount]]"].map(|header| (header, *needed, *changes)));
    for (header, needed, changes) in CHANGES.iter().copied().chain(transfers) {
        for change in changes.split("; ") {
            let others = needed.split("; ").filter(|line| key_of(line) != key_of(change));
            compare(header, needed.split("; ").collect(), others.chain([change]).collect(), key_of(change));
        }
    }
    // Each of these takes the place of another key.
    compare("[base]", vec!["image = 'a'"], vec!["bootstrap = true"], "bootstrap");
    let repository = |last| vec!["url = 'http://h.test'", "suite = 'a'", last];
    compare("[[apt.repository]]", repository("key = 'a.txt'"), repository("trusted = true"), "trusted");

    let (schema, mut all) = (serde_json::from_str(SCHEMA).unwrap(), BTreeSet::new());
    keys(&schema, &schema, "", &mut all);
    all.retain(|key| !tried.iter().any(|tried| tried == key || tried.starts_with(&format!("{key}."))));
    assert!(all.is_empty() && tried.len() > 90, "add a change for {all:?}");
}
