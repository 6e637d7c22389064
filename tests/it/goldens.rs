//! What released formats must give for ever. Format 1's digests and fixtures come from release 0d2bb47, and
//! format 2's from 7e49fbb. If one of these fails, old locks would get new digests.

use crate::need;
use crate::support::images::{Files, Layout, busybox};
use crate::support::servers::{Response, Server};
use crate::support::wheels::{Wheel, noise, sdist};
use crate::support::{Project, sha256};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// A base in which nothing can run, and which is therefore the same everywhere.
fn fixed_base(project: &Project) -> Layout {
    let files = Files::new()
        .folder("usr/lib", 0o750, 7)
        .link("lib", "usr/lib")
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\n");
    Layout::read(&Layout::empty(project).layer(files).save())
}

/// Locks `app.toml`, and makes the result a lock of format 1.
fn lock_in_format_1(project: &Project) {
    project.mlimg("lock app.toml").ok();
    project.downgrade_to_version_1();
    project.shell("rm app.toml").ok();
}

fn lock_with_wheels(project: &Project) -> String {
    let text =
        |seed| noise(seed, 1_500_000).iter().map(|byte| b"etaoin shrdlu\n"[usize::from(byte % 14)]).collect::<Vec<_>>();
    let mut wheel = Wheel::new("golden", "1")
        .file("golden/spliced.txt", text(1))
        .file("golden/spliced.bin", noise(2, 300_000))
        .file("golden/just-spliced", &text(4)[..4096])
        .file("golden/just-not", &text(5)[..4095])
        .file(&format!("golden/{}.py", "long".repeat(30)), "")
        .file("golden-1.data/scripts/script", "#!python\nprint()\n")
        .file("golden-1.dist-info/entry_points.txt", "[console_scripts]\ngolden = golden:main\n");
    for (number, piece) in text(3).chunks(1000).enumerate() {
        wheel = wheel.file(&format!("golden/small/{number}"), piece);
    }
    let mut wheels = vec![
        ("golden".to_owned(), wheel),
        ("large".into(), Wheel::new("large", "1").file("large/data", noise(6, 8 << 20))),
    ];
    wheels.extend((0..12).map(|number| format!("w{number}")).map(|name| (name.clone(), Wheel::new(&name, "1"))));
    let pin = |(name, wheel): &(String, Wheel)| {
        let (file, bytes, late) = (wheel.file_name(), wheel.bytes(), name == "w0");
        let (hash, size) = (sha256(&bytes), bytes.len());
        format!("[[pip.package]]\nname = '{name}'\nversion = '1'\nfile = '{file}'\nsha256 = '{hash}'\nsize = {size}\n")
            + &format!("path = 'wheels/{file}'\nlate = {late}\nrequired-by = ['manifest', 'other']\n")
    };
    wheels.iter().for_each(|(_, wheel)| wheel.save(project));
    let base = sha256(fixed_base(project).manifest.to_string().as_bytes());
    include_str!("../fixtures/format-1.lock").replace("BASE", &base) + &wheels.iter().map(pin).collect::<String>()
}

#[test]
fn wheels_a_user_and_the_config() {
    let mut project = Project::new();
    let lock = lock_with_wheels(&project);
    let cases = [
        ("", "--jobs 1"),
        ("", "--jobs 8"),
        ("", "--user me:1234:99"),
        ("compression = 'zstd'", ""),
        ("max-layers = 3", ""),
        ("max-layers = 7", ""),
    ];
    let digests = cases.map(|(key, flags)| {
        project.empty_the_store();
        // `--user` wants a shell that the base has.
        let lock = if flags.contains("--user") { lock.replace("/bin/sh", "/lib") } else { lock.clone() };
        project.write("golden.lock", lock.replace("[image]\n", &format!("[image]\n{key}\n")));
        project.mlimg(&format!("build golden.lock --offline {flags}")).ok()
    });
    assert_eq!(
        digests,
        [
            "sha256:37529c61c80c177bed6282b1332c308a3f9f621f56a9aaa0a9eba3d8b8bf0de4",
            "sha256:37529c61c80c177bed6282b1332c308a3f9f621f56a9aaa0a9eba3d8b8bf0de4",
            "sha256:4b3833cf5618583739a993ef8745234d1689f4378fa7fbfa14e202037b2e510e",
            "sha256:50af449c16d30ea3774cbf2321e0cfeabf523dbf93c22a62e7377771edb4dcff",
            "sha256:1dd686dc1d4c061d6a11d97889e2b65e6d9051bea8c9976a40f1a6fd7f342375",
            "sha256:6597aaea78abd17c071da9ff810cdf740f9fd060a6984bced0e0188026bad3da",
        ]
    );
}

#[test]
fn copies_and_sources() {
    let project = Project::with_empty_store();
    fixed_base(&project);
    project.shell("mkdir -p code/build code/bin code/deep; echo old >code/file; cd code; touch build/junk bin/build deep/a.pyc '!a' '#a' '{a,b}' a; chmod +x a; ln -s a link").ok();
    project.write("fix.patch", "--- a/file\n+++ b/file\n@@ -1 +1 @@\n-old\n+new\n");
    let rest = r##"source.code = { path = "code", exclude = ["*.pyc", "#a"], patches = ["fix.patch"] }
        copy = [
            { from = "source:code", to = "/lib/code", exclude = ["build/", "!a", "{a,b}"] },
            { from = "code/file", to = "/etc/", mode = "600", owner = "7:8" },
            { link = "/lib/code/a", to = "/bin/a" },
            { from = "code", to = "/home/me/code", exclude = ["build/"], owner = "user", late = true, pin = false },
        ]
        user.name = "me"
        image = { env = { PATH = "/opt:${PATH}" }, entrypoint = ["a"] }"##;
    project.write("app.toml", format!("base.image = 'oci:base'\n{rest}"));
    project.write("app.lock", include_str!("../fixtures/release-1/copies.lock"));
    assert_eq!(
        project.mlimg("build app.toml").ok(),
        "sha256:27dd3ce1fe9b0ce0e3b5fb225ebd83c03c90c22cc44efe132e332888aef3146e"
    );
}

/// The base follows this machine's release, so only the layers between it and the last one are compared.
#[test]
fn steps_built_wheels_and_replaced_packages() {
    let project = Project::new();
    let old = [Wheel::new("old", "1"), Wheel::new("older", "1"), Wheel::new("made", "0"), Wheel::new("gone", "1")];
    let installed = old
        .iter()
        .flat_map(Wheel::contents)
        .fold(Files::new(), |files, (path, content)| files.file(&format!("opt/site/{path}"), content));
    let base = Layout::debian(&project).layer(installed).save();
    [("old", "2"), ("older", "2"), ("tool", "1")]
        .iter()
        .for_each(|(name, version)| Wheel::new(name, version).save(&project));
    Wheel::new("made", "1").file("made/data", noise(1, 9000)).save_in(&project, "code");
    Wheel::new("built", "1").save_in(&project, "ready");
    let backend = "import shutil\ndef build_wheel(to, *_):\n    return shutil.copy('/ready/built-1-py3-none-any.whl', to).split('/')[-1]";
    let settings = "[build-system]\nrequires = ['tool']\nbuild-backend = 'backend'\nbackend-path = ['.']";
    sdist(&project, "wheels", "built-1", &[("backend.py", backend), ("pyproject.toml", settings)]);
    let rest = r#"packages = ["old>1", "built"]
        late = ["older>1"]
        remove = ["gone"]
        bytecode = false
        [image]
        env = { PYTHONPATH = "/opt/site" }
        [source.code]
        path = "code"
        [[copy]]
        from = "ready"
        to = "/ready"
        [[copy]]
        from = "step:wheel/note"
        to = "/opt/"
        [[step]]
        name = "wheel"
        sources = ["code"]
        pip = ["tool"]
        run = "env | grep -vE '^(_|MLIMG_JOBS|OLDPWD|SHLVL)=' | sort >note; stat -c '%Y %a' *.whl >>note; umask >>note"
        wheels = ["*.whl"]
        provides = ["made==1"]
        outputs = ["note"]
        [[step]]
        name = "layer"
        run = """
        mkdir -p /root/.cache/torch /opt/made; echo x | tee /root/.cache/torch/x /tmp/x /var/log/x /opt/made/x
        ln /opt/made/x /opt/made/y; chown 7:8 /opt/made/x; mkfifo /opt/made/pipe; rm /etc/issue; hostname >/opt/made/host
        """"#;
    project.pip(&base, rest);
    lock_in_format_1(&project);
    project.shell("sed -i -E 's|^(purelib\\|platlib) = .*|\\1 = \"/opt/site\"|' app.lock").ok();
    project.mlimg("build app.lock -o oci:out").ok();
    let (built, below) = (Layout::read(&project.path("out")), Layout::read(&base).layers().len());
    let history = built.config["history"].as_array().unwrap().iter().skip(below);
    let layers = built.layers()[below..built.layers().len() - 1].iter().zip(history);
    let listing: String = layers
        .map(|(layer, entry)| format!("{} {}\n", layer["digest"], entry["created_by"]).replace('"', ""))
        .collect();
    assert_eq!(listing, include_str!("../fixtures/format-1.layers"), "\n{listing}");
}

#[test]
fn a_bundle_and_a_store_of_the_first_release_still_open() {
    const DIGEST: &str = "sha256:faad2a781d23d451fc897ff53fab624b82e91c6f0e9d218db27e24a437b931be";
    let mut project = Project::with_empty_store();
    assert_eq!(project.mlimg(&format!("build --bundle '{FIXTURES}/release-1/app.bundle'")).ok(), DIGEST);

    project.empty_the_store();
    project.shell(&format!("tar -xzf '{FIXTURES}/release-1/store.tar.gz'; cp '{FIXTURES}/release-1/app.lock' .")).ok();
    project.mlimg("inspect app").exits(0).says(&[DIGEST, "copy /opt/code"]);
    project.mlimg("cache check").ok();
    project.shell("rm store/memo/image-*").ok();
    assert_eq!(project.mlimg("build app.lock --offline").ok(), DIGEST);
    project.mlimg("cache prune --all").ok();
    assert_eq!(project.shell("find store/blobs store/memo -type f").ok(), "");
}

#[test]
fn a_dockerfile_conda_and_a_model_of_format_2() {
    for (name, digest) in [
        ("dockerfile", "sha256:554c77f6d004ee4412cdd35fa688b67fb57fe0d5b6352c9067625bdfc9baea4d"),
        ("conda", "sha256:52a2b9e890d69d5c4df7bce7fba958b8a29a68255ae0a50707a14b0dd849789f"),
        ("model", "sha256:9946da64a87778097ae28c6d67b8d921ba74f5d8c221cfbf7f05882e7a375d81"),
    ] {
        let build = format!("build --bundle '{FIXTURES}/release-2/{name}.bundle.gz'");
        assert_eq!(Project::with_empty_store().mlimg(&build).ok(), digest, "{name}");
    }
}

/// The base has this machine's busybox, so only the layers of the steps are compared.
#[test]
fn the_steps_of_a_dockerfile_of_format_2() {
    need!("busybox");
    let project = Project::with_empty_store();
    let mut base = busybox(&project);
    base.config["config"] = serde_json::json!({"Env": ["PATH=/bin"]});
    let base = sha256(Layout::read(&base.save()).manifest.to_string().as_bytes());
    let web = Server::start(|_| Response::new(200, "fetched\n"));
    project.write("settings.toml", format!("mirrors.'http://web.test' = '{}'", web.url));
    project.write("Dockerfile", include_str!("../fixtures/release-2/steps.Dockerfile"));
    project.write("Dockerfile.lock", include_str!("../fixtures/release-2/steps.lock").replace("BASE", &base));
    project.mlimg("build Dockerfile.lock -o oci:out").ok();
    let built = Layout::read(&project.path("out"));
    let layers = built.layers()[1..built.layers().len() - 1].iter().map(|layer| layer["digest"].as_str().unwrap());
    assert_eq!(Vec::from_iter(layers), Vec::from_iter(include_str!("../fixtures/release-2/steps.layers").lines()));
}
