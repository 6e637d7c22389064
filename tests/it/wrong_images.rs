//! What would give another image than was meant, or pass a broken one.

use crate::need;
use crate::support::Project;
use crate::support::images::DEBIAN;
use crate::support::wheels::{Wheel, sdist};

#[test]
fn variables_patterns_and_a_steps_files_are_as_written() {
    let project = Project::new();
    project.shell("mkdir -p code/bin code/build; touch code/bin/build code/build/junk").ok();
    let rest = r#"[image]
        env = { CUDA = "/opt/cuda", PATH = "$CUDA/bin:$PATH", V = "${UNSET:-a}" }
        [[copy]]
        from = "code"
        to = "/code"
        exclude = ["build/"]
        [[step]]
        name = "a"
        run = "cd; mkdir -p .cache/torch .cache/pip/http/a; touch .cache/torch/model .cache/pip/http/a/page; echo PROJECT" "#;
    // A step that has run before says nothing.
    project.manifest(&DEBIAN.folder, &rest.replace("PROJECT", &project.path("").display().to_string()));
    project.mlimg("build app.toml").exits(0).says(&["Left out of the layer", "/root/.cache/pip"]);
    let seen = project.inside("echo $V ${PATH%%:/usr/local/bin*}; find /code /root/.cache -type f");
    assert_eq!(seen, "a /opt/cuda/bin:/usr/local/sbin\n/code/bin/build\n/root/.cache/torch/model");
}

#[test]
fn a_steps_file_with_the_name_of_a_deletion_is_refused() {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, "[[step]]\nname = 'a'\nrun = 'touch /etc/.wh.passwd'");
    project.mlimg("build app.toml").exits(1).says(&["/etc/.wh.passwd would mean a deletion"]);
}

#[test]
fn broken_project_files_are_not_taken_as_empty() {
    let project = Project::new();
    sdist(&project, "wheels", "a-1", &[("pyproject.toml", "[build-system\n"), ("setup.py", "")]);
    project.pip(&DEBIAN.folder, "packages = ['a']");
    project.mlimg("lock app.toml").exits(1).says(&["pyproject.toml:1"]);
    let commit = "git -c user.name=a -c user.email=a@h.test commit -qm a";
    project.shell(&format!("git init -q r; cd r; echo '[submodule' >.gitmodules; git add .; {commit}")).ok();
    project.manifest(&DEBIAN.folder, "[source.r]\ngit = './r'");
    project.mlimg("lock app.toml").exits(1).says(&["its .gitmodules is broken"]);
}

#[test]
fn a_default_acl_on_the_store_changes_no_digest() {
    need!("root", "setfacl");
    let mut project = Project::with_empty_store();
    project.write("code/a/file", "");
    let step = "name = 'a'\nsources = ['code']\nrun = 'mkdir /a; touch /a/b /etc/c a/d; cp -a . /a; ls -lRgo --time-style=+ >/a/list'";
    project.manifest(&DEBIAN.folder, &format!("[source.code]\npath = 'code'\n[[step]]\n{step}"));
    let digest = project.mlimg("build app.toml").ok();
    project.empty_the_store();
    project.shell("mkdir -m 2777 store; chgrp 7 store; setfacl -dm u::rwx,u:7:rwx,g::rwx,o::rwx store").ok();
    assert_eq!(project.mlimg("build app.lock").ok(), digest);
}

#[test]
fn javas_trust_store_repeats_and_still_opens() {
    need!("root");
    let project = Project::new();
    project.manifest(&DEBIAN.folder, "[apt]\npackages = ['default-jre-headless']");
    project.mlimg("build app.toml").ok();
    let listing = project.inside("keytool -list -cacerts -storepass changeit");
    let dates: Vec<_> = listing.lines().filter(|line| line.contains("trustedCertEntry")).collect();
    assert!(dates.len() > 50 && dates.iter().all(|line| line.contains("Jan 1, 2000")), "{listing}");
}

#[test]
fn verify_fails_a_command_that_cannot_start() {
    let project = Project::new();
    project.write("windows", "#!/bin/sh\r\n");
    project.write("start", "#!/bin/sh\n[ \"$1\" != serve ] || exit 0\nexec \"$@\"\n");
    let copies =
        ["windows", "start"].map(|name| format!("[[copy]]\nfrom = '{name}'\nto = '/opt/'\nmode = '755'\n")).concat();
    for (keys, code, words) in [
        ("cmd = ['uvicorn', 'a']", 1, "`uvicorn` is not on PATH"),
        ("cmd = ['/bin/sh', '-c', 'exec uvicorn a --port $PORT']", 1, "`uvicorn` is not on PATH"),
        ("cmd = ['python3', '-u', 'app.py']", 1, "`app.py` does not exist"),
        ("entrypoint = ['/opt/windows']", 1, r"needs /bin/sh\r"),
        ("entrypoint = ['/etc/passwd']", 1, "is not executable"),
        ("entrypoint = ['/opt/start']\ncmd = ['uvicorn']", 1, "`uvicorn` is not on PATH"),
        ("entrypoint = ['/opt/start']\ncmd = ['serve']", 0, "can be started"),
        ("cmd = ['/bin/sh', '-c', 'cd /opt && A=1 ./start']", 0, "can be started"),
    ] {
        project.manifest(&DEBIAN.folder, &format!("{copies}[image]\n{keys}"));
        project.mlimg("build app.toml --verify").exits(code).says(&[words]);
    }
}

#[test]
fn verify_fails_scripts_without_interpreters_and_a_python_without_the_packages() {
    let project = Project::new();
    Wheel::new("a", "1").save(&project);
    let rest = r#"packages = ["a"]
        [image]
        env.PATH = "/opt/v/bin:$PATH"
        [[step]]
        name = "a"
        run = """python3 -m venv --without-pip /opt/v; cd /opt/v/bin
            echo '#!/usr/bin/python2.7' >one; echo '#! /usr/bin/env -S node a' >two; echo '#!/usr/bin/env sh' >fine; chmod +x *""""#;
    project.pip(&DEBIAN.folder, rest);
    let words = ["one needs /usr/bin/python2.7", "two needs node", "the first python3 on PATH is /opt/v/bin/python3"];
    assert!(!project.mlimg("build app.toml --verify").exits(1).says(&words).stderr.contains("bin/fine"));
}
