//! The finer rules of choosing Python packages.

use crate::support::Project;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::Server;
use crate::support::wheels::Wheel;

#[test]
fn a_wheels_own_metadata_counts() {
    let project = Project::new();
    Wheel::new("picky", "1").save(&project);
    Wheel::new("picky", "2").header("Requires-Python: >=3.99").save(&project);
    Wheel::new("inner", "9").save(&project);
    Wheel::new("from-git", "1").requires("inner @ git+https://code.example/inner.git@v1").save(&project);
    Wheel::new("invalid", "1").requires("inner>=1 <2").save(&project);
    project.write("wheels/misnamed-2-py3-none-any.whl", Wheel::new("misnamed", "1").bytes());
    for (settings, code, said) in [
        ("packages = ['picky[typo]']", 0, "picky 1 has no extra `typo`"),
        ("packages = ['picky==2']", 1, "the-image-python>=3.99"),
        ("packages = ['from-git']\nconstraints = ['inner>=1']", 1, "requires inner from git+https://code.example"),
        ("packages = ['from-git', 'inner']", 0, "+ pip inner 9"),
        ("packages = ['invalid']", 1, "invalid requirement `inner>=1 <2`"),
        ("packages = ['misnamed']", 1, "is that of misnamed 1"),
        ("wheels = ['wheels/picky-*.whl']", 2, "several files are named"),
    ] {
        project.pip(&DEBIAN.folder, settings);
        project.mlimg("lock app.toml").exits(code).says(&[said]);
    }
}

#[test]
fn an_override_keeps_extras_and_the_manifests_own_pins() {
    let project = Project::new();
    for version in ["1", "2", "3"] {
        Wheel::new("lib", version).header("Provides-Extra: gpu").requires("cuda; extra == 'gpu'").save(&project);
    }
    Wheel::new("cuda", "1").save(&project);
    Wheel::new("app", "1").requires("lib[gpu]<2").save(&project);
    project.write("theirs.txt", "app\nlib==1");
    project.pip(&DEBIAN.folder, "requirements = ['theirs.txt']\npackages = ['lib==2']\noverride = ['lib']");
    project.mlimg("build app.toml --verify").exits(0).says(&["+ pip lib 2", "+ pip cuda 1"]);
    project.mlimg("lock app.toml --upgrade lbi").exits(0).says(&["no pin named `lbi`"]);
}

#[test]
fn the_base_is_guarded_under_every_spelling_and_through_extras() {
    let project = Project::new();
    let base = Files::new()
        .installed(Wheel::new("acme.core", "1"))
        .installed(Wheel::new("own", "1+nv1"))
        .installed(Wheel::new("app", "1").requires("lib[fast]"))
        .installed(Wheel::new("lib", "1").header("Provides-Extra: fast").requires("dep<2; extra == 'fast'"))
        .installed(Wheel::new("dep", "1"));
    let base = Layout::debian(&project).layer(base).save();
    for (name, version) in [("acme.core", "2"), ("own", "2"), ("dep", "2"), ("dep", "1+cpu")] {
        Wheel::new(name, version).save(&project);
    }
    Wheel::new("user", "1").requires("own").save(&project);
    for (settings, code, said) in [
        ("packages = ['acme-core>1']\nprotect = ['Acme.Core']", 1, "is protected"),
        ("packages = ['dep>=2']", 1, "lib needs dep<2"),
        ("packages = ['user']\nremove = ['o*']", 1, "own is in `remove`, but would be installed again"),
        ("packages = ['dep']", 0, "dep 1 (kept from the base)"),
        ("packages = ['dep==1+cpu']", 0, "1+cpu (the base has 1)"),
    ] {
        project.pip(&base, settings);
        project.mlimg("lock app.toml").exits(code).says(&[said]);
    }
}

#[test]
fn an_index_page_cannot_read_the_environment() {
    let mut project = Project::new();
    let (server, wheel) = (Server::folder(project.path("")), Wheel::new("a", "1"));
    wheel.save(&project);
    project
        .write("page", format!("<a href='http://me:${{SECRET}}@{}/wheels/{}'>x</a>", server.host, wheel.file_name()));
    project.variables.push(("SECRET", "s3cret".into()));
    project.manifest(
        &DEBIAN.folder,
        &format!("[pip]\nno-index = true\nfind-links = ['{}/page']\npackages = ['a']", server.url),
    );
    project.mlimg("lock app.toml").ok();
    // me:${SECRET}
    assert_eq!(server.requests().last().unwrap().header("authorization"), "Basic bWU6JHtTRUNSRVR9");
}

#[test]
fn a_pre_release_is_locked_only_where_something_names_one() {
    let project = Project::new();
    for version in ["1.3.0", "1.4.1"] {
        Wheel::new("mpmath", version).save(&project);
    }
    Wheel::new("sympy", "1.14.0").requires("mpmath<1.4").save(&project);
    Wheel::new("sympy", "1.15.0rc3").requires("mpmath").save(&project);
    Wheel::new("eager", "1").requires("sympy>=1.15.0rc1").save(&project);
    Wheel::new("beta", "0.5b0").save(&project);
    for (packages, code, said) in [
        ("'mpmath>=1.3.0', 'sympy>=1.13.3'", 0, &["+ pip sympy 1.14.0", "+ pip mpmath 1.3.0"][..]),
        ("'mpmath>=1.4', 'sympy'", 1, &["sympy 1.15.0rc3 is a pre-release, and no", "\"sympy>=1.15.0rc3\""]),
        ("'sympy>=1.15.0rc3'", 0, &["taken because manifest asks for sympy>=1.15.0rc3"]),
        ("'eager'", 0, &["sympy 1.15.0rc3 is a pre-release, taken because eager asks"]),
        ("'beta'", 0, &["beta 0.5b0 is a pre-release, taken because it has no final release"]),
    ] {
        project.pip(&DEBIAN.folder, &format!("packages = [{packages}]"));
        project.shell("rm -f app.lock; $MLIMG lock app.toml").exits(code).says(said);
    }
}

#[test]
fn stray_files_are_settled_in_the_lock() {
    let project = Project::new();
    for name in ["a", "b"] {
        Wheel::new(name, "1")
            .file("build_backend.py", format!("# {name}"))
            .file("tests/__init__.py", name)
            .save(&project);
    }
    project.pip(&DEBIAN.folder, "packages = ['b', 'a']");
    project.mlimg("lock app.toml").exits(0).says(&["warning: a and b each ship a stray", "build_backend.py"]);
    let line = format!("\"/{}/build_backend.py\" = ", DEBIAN.site);
    project.write("app.lock", project.read("app.lock").replace(&format!("{line}\"a\""), &format!("{line}\"b\"")));
    assert!(!project.mlimg("build app.lock --verify").exits(0).stderr.contains("stray"));
    assert_eq!(project.inside(&format!("cd /{}; cat build_backend.py tests/__init__.py", DEBIAN.site)), "# ba");
}
