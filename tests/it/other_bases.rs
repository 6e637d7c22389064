//! numpy and a user on bases that are made like the ones that people use.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::need;
use crate::support::images::{DEBIAN, Layout};
use crate::support::{Outcome, Project, contains};

const APP: &str =
    "[pip]\npackages = ['numpy']\nbytecode = false\n[user]\nname = 'me'\nuid = 1234\n[verify]\nimports = ['numpy']\n";

/// A CPython of conda-forge's, which runs from any folder. It is kept between runs.
static PYTHON: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("conda-python");
    if !folder.join("ready").exists() {
        let create =
            "micromamba create --quiet --yes --always-copy --channel conda-forge --prefix \"$0\" python=3.12 libstdcxx";
        let script = format!("rm -rf \"$0\"; {create}; cd \"$0\"; rm -r include share; touch ready");
        Outcome::of(std::process::Command::new("sh").args(["-ec", &script]).arg(&folder)).ok();
    }
    folder
});

/// Builds `manifest` as a base, and then numpy and a user on it. Returns the lock and the report.
fn on(project: &Project, manifest: &str) -> String {
    project.write("base.toml", manifest);
    project.mlimg("build base.toml -o oci:base").ok();
    project.manifest(&project.path("base"), APP);
    let report =
        project.mlimg("build app.toml --verify").exits(0).says(&["passed   import numpy", "me (1234) can write"]);
    project.read("app.lock") + &report.stderr
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn debian_11_and_13() {
    need!("root");
    for (suite, version) in [("bullseye", "3.9"), ("trixie", "3.13")] {
        let lock = on(
            &Project::new(),
            &format!("base = {{ bootstrap = true, suite = '{suite}' }}\napt.packages = ['python3']"),
        );
        contains(&lock, &[&format!("purelib = \"/usr/local/lib/python{version}/dist-packages\"")]);
    }
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn a_python_in_usr_local_and_a_conda_prefix() {
    need!("root", "micromamba");
    for prefix in ["/usr/local", "/opt/conda"] {
        let copy =
            format!("copy = [{{ from = '{}', to = '{prefix}', exclude = ['/man', '/sbin'] }}]", PYTHON.display());
        let lock =
            on(&Project::new(), &format!("base.bootstrap = true\n{copy}\nimage.env.PATH = '{prefix}/bin:$PATH'"));
        contains(&lock, &[&format!("purelib = \"{prefix}/lib/python3.12/site-packages\"")]);
    }
}

#[test]
fn a_virtual_environment_on_path_and_a_user_other_than_root() {
    need!("root");
    let step = "step = [{ name = 'a', run = 'python3 -m venv --without-pip /opt/venv' }]";
    let base = format!(
        "base.image = 'oci:{}'\n{step}\nimage.env.PATH = '/opt/venv/bin:$PATH'\nuser.name = 'app'",
        DEBIAN.folder.display()
    );
    let project = Project::new();
    contains(&on(&project, &base), &["purelib = \"/opt/venv/lib/"]);
    project.manifest(&project.path("base"), "[[step]]\nname = 'a'\nrun = 'id -un >/a'");
    project.mlimg("build app.toml --verify").ok();
    assert_eq!(project.inside("id -un; cat /a"), "app\nroot");
}

#[test]
fn a_base_with_no_shell_and_no_dpkg() {
    need!("root");
    let project = Project::new();
    let gone = "/bin/sh /bin/dash /bin/bash /usr/bin/env /usr/bin/dpkg* /usr/bin/apt* /var/lib/dpkg /usr/share/mlimg";
    let step = format!("step = [{{ name = 'a', run = 'rm -rf {gone}' }}]\nimage.cmd = ['python3']");
    let report = on(&project, &format!("base.image = 'oci:{}'\n{step}", DEBIAN.folder.display()));
    contains(&report, &["the image has no /bin/sh"]);
    for (rest, words) in [
        ("[[step]]\nname = 'a'\nrun = 'true'", "no /bin/bash"),
        ("[verify]\ncommands = ['true']", "no /bin/sh"),
        ("[apt]\npackages = ['jq']", "no apt"),
    ] {
        project.manifest(&project.path("base"), rest);
        project.mlimg("lock app.toml").exits(1).says(&[words]);
    }
}

#[test]
fn a_python_that_would_not_import_its_packages_is_refused() {
    let project = Project::new();
    let hook = "import sys\nsys.path[:] = [folder for folder in sys.path if 'local' not in folder]";
    let files = crate::support::images::Files::new().file("opt/hook/sitecustomize.py", hook);
    project
        .pip(&Layout::debian(&project).layer(files).save(), "packages = ['a']\n[image]\nenv.PYTHONPATH = '/opt/hook'");
    project.mlimg("lock app.toml").exits(1).says(&["does not import from /usr/local/lib"]);
}
