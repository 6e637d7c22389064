//! Python packages against what the base has.

use crate::support::images::{DEBIAN, Files, Layout, NV_TORCH, ngc_like};
use crate::support::servers::Server;
use crate::support::wheels::{Wheel, noise, sdist};
use crate::support::{Project, contains};

fn version(project: &Project, module: &str) -> String {
    project.inside(&format!("python3 -c 'import {module}; print({module}.VERSION)'"))
}

#[test]
fn the_bases_own_torch_is_kept_or_the_lock_says_who_objects() {
    let project = Project::new();
    let base = ngc_like(&project).save();
    for wheel in
        [Wheel::new("torch", "2.4.0"), Wheel::new("torch", "2.6.0"), Wheel::new("loose", "1").requires("torch>=1.7")]
    {
        wheel.save(&project);
    }
    Wheel::new("app", "1").requires("strict").save(&project);
    Wheel::new("strict", "1").requires("torch>=2.6.0").save(&project);

    project.pip(&base, "packages = [\"loose\", \"nvfuser\"]");
    project.mlimg("build app.toml --verify").exits(0).says(&["nvfuser 0.2.23a0+6627725 (kept"]);
    assert_eq!(version(&project, "torch"), NV_TORCH);

    project.pip(&base, "packages = [\"app\"]");
    let lock = project.read("app.lock");
    project.mlimg("lock app.toml").exits(1).says(&[
        "app",
        "strict",
        "depend",
        "torch>=2.6.0",
        "sorts below 2.6.0",
        "replace = [\"torch\"]",
    ]);
    assert_eq!(project.read("app.lock"), lock);

    for (setting, expected) in [("override", NV_TORCH), ("replace", "2.6.0")] {
        project.pip(&base, &format!("packages = [\"app\"]\n{setting} = [\"torch\"]"));
        project.mlimg("build app.toml --verify").ok();
        assert_eq!(version(&project, "torch"), expected);
    }
}

#[test]
fn the_bases_packages_are_not_broken_without_leave() {
    let project = Project::new();
    let base = ngc_like(&project).save();
    for (name, version) in [("numpy", "1.26.5"), ("numpy", "2.0"), ("fsspec", "2024.3.1"), ("looseversion", "2")] {
        Wheel::new(name, version).save(&project);
    }
    project.pip(&base, "packages = [\"numpy>1.26.4\"]");
    project.mlimg("lock app.toml").exits(0).says(&["numpy 1.26.5 (the base has 1.26.4)"]);
    project.pip(&base, "packages = [\"numpy>1.26.4\"]\nprotect = [\"numpy\"]");
    project.mlimg("lock app.toml").exits(1).says(&["numpy 1.26.4 is the base's own build"]);
    project.pip(&base, "remove = [\"fsspec\"]");
    project.mlimg("lock app.toml").exits(1).says(&["dask needs fsspec>=2024.9"]);

    let downgrade = "packages = [\"fsspec<2024.4\", \"looseversion>=2\"]\nremove = [\"nvfuser\"]\n";
    project.pip(&base, downgrade);
    project.mlimg("lock app.toml").exits(1).says(&["dask needs fsspec>=2024.9", "allow-broken = [\"dask\"]"]);
    project.pip(&base, &format!("{downgrade}allow-broken = [\"dask\"]"));
    project.mlimg("build app.toml --verify").ok();
    contains(
        &project.read("app.lock"),
        &["replaces = \"2024.10.0\"", "replaces = \"1.3.0\"", "dask needs fsspec", "torch needs never-installed"],
    );
    let left = project.inside("find /usr/local | grep -E 'only_in_base|fsspec-tool|2024.10|opt-1|[.]egg' || true");
    assert_eq!((left.as_str(), version(&project, "looseversion").as_str()), ("", "2"));
}

#[test]
fn egg_info_counts_and_a_hidden_dist_info_does_not() {
    let (project, site) = (Project::new(), &DEBIAN.site);
    let lower = Files::new()
        .file(&format!("{site}/torch-2.2.2-py3.10.egg-info/PKG-INFO"), "Name: torch\nVersion: 2.2.2\n")
        .file(&format!("{site}/gone-1.dist-info/METADATA"), "Name: gone\nVersion: 1\n")
        .file("d/old", "");
    let upper = Files::new()
        .file("d/new", "")
        .file("d/.wh..wh..opq", "")
        .file(&format!("{site}/gone-1.dist-info/.wh..wh..opq"), "");
    let base = Layout::debian(&project).layer(lower).zstd_layer(upper).save();
    Wheel::new("torch", "2.9").save(&project);
    Wheel::new("gone", "2").save(&project);
    project.pip(&base, "packages = [\"torch\", \"gone\"]");
    project.mlimg("build app.toml --verify").exits(0).says(&["torch 2.2.2 (kept from the base)", "+ pip gone 2\n"]);
    assert_eq!(project.inside("ls /d"), "new");
}

#[test]
fn a_wheel_may_not_overwrite_a_base_package_unasked() {
    let project = Project::new();
    let base = Layout::debian(&project)
        .layer(Files::new().installed(Wheel::new("opencv", "4").file("cv2/__init__.py", "VERSION = 'base'")))
        .save();
    Wheel::new("opencv-python-headless", "4").file("cv2/__init__.py", "VERSION = 'wheel'").save(&project);
    let wanted = "packages = [\"opencv-python-headless\"]\n";
    project.pip(&base, wanted);
    project.mlimg("lock app.toml").exits(1).says(&["opencv-python-headless and opencv", "cv2/__init__.py", "prefer"]);
    for (setting, expected) in [
        ("prefer = [\"opencv\"]", "base"),
        ("prefer = [\"opencv-python-headless\"]", "wheel"),
        ("remove = [\"opencv\"]", "wheel"),
    ] {
        project.pip(&base, &format!("{wanted}{setting}"));
        project.mlimg("build app.toml").ok();
        assert_eq!(version(&project, "cv2"), expected);
    }
}

#[test]
fn two_wheels_may_share_a_path_only_with_the_same_bytes_or_a_winner() {
    let project = Project::new();
    for (name, content) in [("one", "A"), ("same", "A"), ("other", "B")] {
        Wheel::new(name, "1").file("pkg/lib.so", content).save(&project);
    }
    project.pip(&DEBIAN.folder, "packages = [\"one\", \"same\"]");
    project.mlimg("build app.toml").ok();
    project.pip(&DEBIAN.folder, "packages = [\"one\", \"other\"]");
    project.mlimg("lock app.toml").exits(1).says(&["one and other", "pkg/lib.so"]);
    for (winner, content) in [("one", "A"), ("other", "B")] {
        project.pip(&DEBIAN.folder, &format!("packages = [\"one\", \"other\"]\nprefer = [\"{winner}\"]"));
        project.mlimg("build app.toml").ok();
        assert_eq!(project.inside(&format!("cat /{}/pkg/lib.so", DEBIAN.site)), content);
    }
}

#[test]
fn a_wheel_may_not_have_a_file_where_another_has_a_folder() {
    let project = Project::new();
    Wheel::new("one", "1").file("pkg", "").save(&project);
    // This name lies between the other two.
    Wheel::new("near", "1").file("pkg.py", "").save(&project);
    Wheel::new("other", "1").file("pkg/a", "").save(&project);
    project.pip(&DEBIAN.folder, "packages = [\"one\", \"near\"]");
    project.mlimg("lock app.toml").ok();
    project.pip(&DEBIAN.folder, "packages = [\"one\", \"near\", \"other\"]");
    project.mlimg("lock app.toml").exits(1).says(&["one has a file at", "/pkg, where other has a folder"]);
}

#[test]
fn an_apt_owned_package_is_shadowed_and_nothing_is_deleted() {
    let project = Project::new();
    Wheel::new("blinker", "99").save(&project);
    project.pip(&DEBIAN.folder, "packages = [\"blinker>=99\"]");
    project.mlimg("build app.toml --verify").exits(0).says(&["blinker 99 (the base has 1."]);
    assert_eq!(version(&project, "blinker"), "99");
    assert_eq!(project.inside("dpkg --verify python3-blinker"), "");
    project.pip(&DEBIAN.folder, "remove = [\"blinker\"]");
    project.mlimg("lock app.toml").exits(1).says(&["belongs to apt"]);
}

#[test]
fn the_bases_pip_settings_are_named_and_not_obeyed() {
    let (project, dead) = (Project::new(), Server::folder("/nonexistent".into()));
    let files = Files::new()
        .file("etc/pip/constraint.txt", "six==1.0 # NGC\n")
        .file("etc/pip.conf", format!("[global]\nextra-index-url = {}", dead.url));
    let mut base = ngc_like(&project).layer(files);
    base.config["config"]["Env"] =
        serde_json::json!(["PIP_CONSTRAINT=/etc/pip/constraint.txt", format!("PIP_EXTRA_INDEX_URL={}", dead.url)]);
    project.manifest(&base.save(), "[pip]\npackages = [\"six==1.17.0\", \"torch\"]");
    project
        .mlimg("build app.toml --verify")
        .exits(0)
        .says(&["`six==1.0` in the base's /etc/pip/constraint.txt", "that the lock tolerates"]);
    assert!(dead.requests().is_empty());
}

#[test]
fn a_virtual_environment_on_the_path_is_the_target() {
    let project = Project::new();
    let site = DEBIAN.site.replace("usr/local", "opt/venv").replace("dist-", "site-");
    let venv = Files::new()
        .file("opt/venv/pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
        .link("opt/venv/bin/python3", "/usr/bin/python3")
        .file(&format!("{site}/there-1.dist-info/METADATA"), "Name: there\nVersion: 1\n");
    Wheel::new("tool", "1")
        .requires("there")
        .file("tool/cli.py", "def main(): print('ran')")
        .file("tool-1.dist-info/entry_points.txt", "[console_scripts]\ntool = tool.cli:main\n")
        .save(&project);
    project.pip(
        &Layout::debian(&project).layer(venv).save(),
        "packages = [\"tool\"]\n[image]\nenv = { PATH = \"/opt/venv/bin:${PATH}\" }",
    );
    project.mlimg("build app.toml --verify").exits(0).says(&["there 1 (kept"]);
    assert_eq!(
        project.inside(&format!("tool; head -1 /opt/venv/bin/tool; ls -d /{site}/tool")),
        format!("ran\n#!/opt/venv/bin/python3\n/{site}/tool")
    );
}

#[test]
fn a_newer_source_archive_beats_an_older_wheel_and_runs_only_in_the_sandbox() {
    let project = Project::new();
    let (escape, server) = (project.path("escaped"), Server::folder("/nonexistent".into()));
    let setup = format!(
        "import os, urllib.request, setuptools\n\
         try: urllib.request.urlopen('{}')\nexcept OSError: pass\n\
         os.makedirs('{}', exist_ok=True)\nsetuptools.setup(name='scorer', version='2', install_requires=['computed' + '-need'])",
        server.url,
        escape.display()
    );
    sdist(
        &project,
        "wheels",
        "scorer-2",
        &[("PKG-INFO", "Metadata-Version: 1.1\nName: scorer\nVersion: 2\n"), ("setup.py", &setup)],
    );
    Wheel::new("scorer", "1").save(&project);
    Wheel::new("computed-need", "1").save(&project);
    project.pip(&DEBIAN.folder, "packages = [\"scorer\"]");
    project.mlimg("lock app.toml").exits(0).says(&["+ pip scorer 2", "+ pip computed-need 1"]);
    assert!(!escape.exists() && server.requests().is_empty());
}

#[test]
fn layers_go_through_the_bases_links_and_repeat_its_folders() {
    let project = Project::new();
    let files = Files::new()
        .folder("scratch", 0o1777, 0)
        .folder("scratch/own", 0o700, 1234)
        .link("usr/local/linked", "/scratch/own");
    Wheel::new("data", "1").file("data-1.data/data/linked/x", "").save(&project);
    project.pip(&Layout::debian(&project).layer(files).save(), "packages = [\"data\"]");
    project.mlimg("build app.toml -o oci:out").ok();
    let layer = Layout::read(&project.path("out")).entries(1);
    assert!(layer.contains_key("scratch/own/x") && !layer.contains_key("usr/local/linked"));
    assert_eq!((layer["scratch"].mode, layer["scratch/own"].mode, layer["scratch/own"].uid), (0o1777, 0o700, 1234));
}

#[test]
fn forty_wheels_fit_on_a_base_of_118_layers() {
    let project = Project::new();
    let mut base = Layout::debian(&project);
    while base.layers().len() < 118 {
        // Some layers occur twice, as in real images.
        let name = format!("filler/{}", base.layers().len() % 100);
        base = base.layer(Files::new().file(&name, ""));
    }
    (0..40).for_each(|number| Wheel::new(&format!("w{number}"), "1").save(&project));
    let (base, rest) =
        (base.save(), "wheels = [\"wheels/*.whl\"]\n[verify]\nimports = [\"w0\", \"w39\"]\n[image]\nmax-layers");
    project.pip(&base, &format!("{rest} = 119"));
    project.mlimg("lock app.toml").exits(1).says(&["needs 120 layers, 118 of them the base's"]);
    project.pip(&base, &format!("{rest} = 120"));
    project.mlimg("build app.toml --verify").exits(0).says(&["120 layers"]);
}

#[test]
fn one_changed_pin_changes_one_wheel_layer() {
    let project = Project::new();
    (0..12).for_each(|number| Wheel::new(&format!("w{number}"), "1").save(&project));
    Wheel::new("w3", "2").save(&project);
    Wheel::new("large", "1").file("large/weights", noise(1, 9 << 20)).save(&project);
    let build = |changed: &str| {
        let names: String = (0..11).map(|number| format!("\"w{number}\", ")).collect();
        project.pip(&DEBIAN.folder, &format!("packages = [{names}\"large\", \"w3=={changed}\"]\nlate = [\"w11\"]"));
        project.mlimg("build app.toml -o oci:out").ok();
        Layout::read(&project.path("out"))
    };
    let (before, after) = (build("1"), build("2"));
    assert_eq!(
        before.layers().iter().zip(after.layers()).filter(|(old, new)| old != new).count(),
        2,
        "the bucket and the last layer"
    );
    let history: Vec<_> =
        after.config["history"].as_array().unwrap().iter().map(|entry| entry["created_by"].as_str().unwrap()).collect();
    assert!(
        history.contains(&"mlimg: pip large==1") && history[history.len() - 2] == "mlimg: pip w11==1",
        "{history:?}"
    );
}

#[test]
fn bad_wheels_are_refused_by_name() {
    let project = Project::new();
    Wheel::new("climber", "1").file("../../etc/passwd", "").save(&project);
    project.write("wheels/junk-1-py3-none-any.whl", "not a zip");
    let damaged = Wheel::new("damaged", "1").file("damaged/data", noise(2, 200_000));
    let mut bytes = damaged.bytes();
    bytes[100_000] ^= 1;
    project.write(&format!("wheels/{}", damaged.file_name()), bytes);
    for (name, reason) in [("climber", "cannot be installed"), ("junk", "not a zip"), ("damaged", "checksum")] {
        project.pip(&DEBIAN.folder, &format!("packages = [\"{name}\"]"));
        project.mlimg("build app.toml").exits(1).says(&[name, reason]);
    }
}
