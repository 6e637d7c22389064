//! A project's lock and `.python-version` are honoured, or refused with the cause.

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::wheels::{Wheel, first, index, source_tree, uv_lock, versions};
use crate::support::{Project, git};

const START: &str = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'";

#[test]
fn what_a_lock_holds_back_is_said_and_what_it_lacks_is_refused() {
    let mut project = Project::new();
    let _index = index(&mut project, "public", &first("a b"));
    source_tree(&project, "code", "app", "1", &["a"], "");
    uv_lock(&project, "");
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'");
    project.mlimg("lock app.toml").ok();
    Wheel::new("a", "2").save_in(&project, "public/a");
    for command in ["outdated app.toml", "lock app.toml --upgrade a"] {
        project.mlimg(command).exits(0).says(&["uv.lock has a 1, which holds it back from 2", "--upgrade-package a"]);
    }
    source_tree(&project, "code", "app", "1", &["a", "b"], "");
    project.mlimg("lock app.toml").exits(1).says(&["requires b, which", "uv lock"]);
}

#[test]
fn a_lock_of_another_branch_than_the_project_names_is_refused() {
    need!("git");
    let mut project = Project::new();
    let _index = index(&mut project, "public", &[]);
    source_tree(&project, "tree", "tool", "1", &[], "");
    git::commit(&project, "tool", &format!("cp {}/* .", project.path("tree").display()));
    git::commit(&project, "tool", "git branch old");
    let url = git::serve(&project, None).url;
    let text =
        format!("{START}\ndependencies = ['tool']\n[tool.uv.sources]\ntool = {{git = '{url}/tool', branch = 'old'}}");
    project.write("code/pyproject.toml", &text);
    uv_lock(&project, "");
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'");
    project.mlimg("lock app.toml").ok();
    project.write("code/pyproject.toml", text.replace("'old'", "'main'"));
    project.mlimg("lock app.toml").exits(2).says(&["takes tool from another place", "uv lock"]);
}

#[test]
fn python_version_is_honoured_unless_the_manifest_chooses() {
    let project = Project::new();
    project.write("code/pyproject.toml", START);
    let _channel = crate::support::conda::serve(&project);
    crate::support::conda::Package::new("other", "1", &[]).save(&project);
    project.pip(&DEBIAN.folder, "project = 'code'");
    for (request, code, said) in [
        ("3.99", 1, "which .python-version asks for"),
        ("3.8", 2, "the project requires >=3.9"),
        ("pypy3.10", 2, "no plain version"),
        ("an-environment", 0, ""),
    ] {
        project.write("code/.python-version", format!("# Why.\r\n{request}\r\n"));
        project.mlimg("lock app.toml").exits(code).says(&[said]);
    }
    project.write("code/.python-version", "3.99");
    project.pip(&DEBIAN.folder, "project = 'code'\npython = '/usr/bin/python3'");
    project.mlimg("lock app.toml").ok();
    project.pip(&DEBIAN.folder, "project = 'code'\npython = '3.8'");
    project.mlimg("lock app.toml").exits(2).says(&["is 3.8, but the project requires >=3.9"]);
}

#[test]
fn a_pylock_for_other_machines_or_without_a_sha256_is_refused() {
    let project = Project::new();
    let wheel = Wheel::new("a", "1");
    wheel.save(&project);
    project.pip(&DEBIAN.folder, "project = 'pylock.toml'\npython = '/usr/bin/python3'");
    let sha256 = format!("sha256 = '{}'", crate::support::sha256(&wheel.bytes()));
    for (line, hash, code, said) in [
        (r#"environments = ["sys_platform == 'win32'"]"#, &*sha256, 1, "which the image is not"),
        ("requires-python = '<3'", &sha256, 1, "Python <3"),
        ("", "md5 = '00'", 2, "has no sha256"),
        (r#"environments = ["sys_platform == 'win32'", "os_name == 'posix'"]"#, &sha256, 0, "pip a 1"),
    ] {
        let package = format!(
            "{{name = 'a', version = '1', wheels = [{{path = 'wheels/{}', hashes.{hash}}}]}}",
            wheel.file_name()
        );
        project.write("pylock.toml", format!("lock-version = '1.0'\n{line}\npackages = [{package}]"));
        project.mlimg("lock app.toml").exits(code).says(&[said]);
    }
}

#[test]
fn a_group_of_poetrys_brings_those_that_it_includes() {
    let project = Project::new();
    first("a b").iter().for_each(|wheel| wheel.save(&project));
    let groups =
        "group.dev.include-groups = ['test']\ngroup.test.dependencies.a = '*'\ngroup.docs.dependencies.b = '*'";
    project.write("code/pyproject.toml", format!("[tool.poetry]\npackage-mode = false\n{groups}"));
    project.write("code/poetry.lock", "[[package]]\nname = 'a'\nversion = '1'\ngroups = ['test']\n[metadata]");
    project.pip(&DEBIAN.folder, "project = 'code'\ngroups = ['dev']");
    assert_eq!(
        project.mlimg("lock app.toml").ok().lines().filter(|line| line.contains("pip")).collect::<Vec<_>>(),
        ["+ pip a 1"]
    );
}

#[test]
fn changes_for_one_package_and_other_workspaces_give_what_uv_locks() {
    let mut project = Project::new();
    let mut wheels = first("b c d added");
    wheels.extend([Wheel::new("a", "1").requires("b<2").requires("c").requires("d"), Wheel::new("b", "2")]);
    let _index = index(&mut project, "public", &wheels);
    project.write("other/pyproject.toml", "[tool.uv.workspace]\nmembers = ['member']");
    source_tree(&project, "other/member", "member", "1", &["d"], "");
    let changes = "override-dependencies = [{package = {name = 'a'}, dependencies = ['b==2', 'added']}]
        exclude-dependencies = [{package = {name = 'a', version = '1'}, dependencies = ['c', 'd']}]
        sources.member.workspace = '../other'";
    project.write("code/pyproject.toml", format!("{START}\ndependencies = ['a', 'member']\n[tool.uv]\n{changes}"));
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'");
    for has_lock in [false, true] {
        has_lock.then(|| uv_lock(&project, ""));
        project.mlimg("build app.toml --verify").ok();
        assert_eq!(versions(&project, "a b c d added member"), "1 2 - 1 1 1");
    }
    let locked = project.read("code/uv.lock");
    assert!(locked.contains("\nname = \"added\"") && !locked.contains("\nname = \"c\""), "{locked}");
}

#[test]
fn a_requirements_file_is_read_once_however_often_it_is_named() {
    let project = Project::new();
    (0..40).for_each(|number| project.write(&format!("{number}.txt"), format!("-r {}.txt\n", number + 1).repeat(2)));
    project.write("40.txt", "a");
    Wheel::new("a", "1").save(&project);
    project.pip(&DEBIAN.folder, "requirements = ['0.txt']");
    project.mlimg("lock app.toml").exits(0).says(&["pip a 1"]);
}
