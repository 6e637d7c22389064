//! One lock, one digest.

use crate::need;
use crate::support::Project;
use crate::support::images::{DEBIAN, Layout};
use crate::support::wheels::Wheel;

#[test]
fn the_example_gives_one_digest_for_root_and_an_ordinary_user() {
    need!("root", "newuidmap", "unshare", "setpriv");
    let project = Project::new();
    project.write("hello.toml", include_str!("../../images/hello.toml"));
    let digest = project.mlimg("build hello.toml --verify").ok();
    // An empty store, another folder, no manifest; and then the same again with only the inputs.
    let script = r#"umask 077; export TZ=Asia/Tokyo LANG=C; mkdir 'é x'; cp ../hello.lock 'é x'; cd 'é x'
        "$MLIMG" build hello.lock --jobs 1 --verify
        rm "$MLIMG_CACHE_DIR"/memo/*
        "$MLIMG" build hello.lock --jobs 7 --offline"#;
    // The ordinary user cannot run the uv or pip that root has.
    let index = project.shell("python3 -c 'from pip._internal.models.index import PyPI; print(PyPI.simple_url)'").ok();
    let index = std::env::var("PIP_INDEX_URL").unwrap_or(index);
    project.write("settings.toml", format!("index = \"{index}\""));
    assert_eq!(project.as_ordinary_user(true, script).ok(), format!("{digest}\n{digest}"));
}

#[test]
fn bytecode_does_not_depend_on_what_was_compiled_before() {
    let imports = "import some_name\ndef f():\n    import some_name\n    return '-', 'a b'\n";
    let has_set = "X = 'x' in {'some_name', 'other', None, '-'}\ndef f(x):\n    return x in {'some_name', 'other', None, '-', 'a b'}\n";
    let bytecode = |before: &str, after: &str, jobs: u8| {
        let project = Project::new();
        Wheel::new("m", "1").file("m/a.py", before).file("m/b.py", has_set).file("m/c.py", after).save(&project);
        project.pip(&DEBIAN.folder, "packages = [\"m\"]");
        project.mlimg(&format!("build app.toml --check --jobs {jobs} -o oci:out")).ok();
        Layout::read(&project.path("out"))
            .entries(1)
            .into_iter()
            .find(|(path, _)| path.contains("__pycache__/b."))
            .unwrap()
            .1
            .content
    };
    let first = bytecode(imports, "", 1);
    assert_eq!(first[4], 3, "it is checked by hash");
    assert!(first == bytecode("", imports, 4));
}

#[test]
fn the_committed_lock_matches_its_manifest_and_names_no_host() {
    let project = Project::new();
    project.write("images/modelopt.toml", include_str!("../../images/modelopt.toml"));
    project.write("lockfiles/modelopt.lock", include_str!("../../lockfiles/modelopt.lock"));
    project.mlimg("lock images/modelopt.toml --check").ok();
    assert!(!project.read("lockfiles/modelopt.lock").contains("://"));
}

#[test]
fn an_old_lock_keeps_its_format_until_it_changes() {
    let project = Project::new();
    Wheel::new("a", "1").save(&project);
    project.pip(&DEBIAN.folder, "[[copy]]\nfrom = 'wheels'\nto = '/wheels'");
    let (newest, format) =
        (project.mlimg("build app.toml --verify").ok(), || project.inside("grep ^format /usr/share/mlimg/lock.toml"));
    assert_eq!(format(), "format = 3");
    project.downgrade_to_version_1();
    project.shell("$MLIMG lock app.toml; $MLIMG build app.toml --verify").ok();
    assert_eq!(format(), "format = 1");
    project.mlimg("lock app.toml --upgrade format").exits(0).says(&["~ format number 1 -> 3"]);
    assert_eq!(project.mlimg("build app.lock").ok(), newest);

    project.downgrade_to_version_1();
    project.pip(&DEBIAN.folder, "packages = ['a']");
    project.mlimg("lock app.toml").exits(0).says(&["~ format number 1 -> 3"]);
}
