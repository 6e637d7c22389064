//! `[pip] project`

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::wheels::{Wheel, first, index, source_tree, uv_lock, versions};
use crate::support::{Project, git, sha256};

fn saved_on_windows(project: &Project, file: &str) {
    project.write(file, format!("\u{feff}{}", project.read(file).replace('\n', "\r\n\r\n")));
}

#[test]
fn a_uv_lock_decides_the_versions_and_the_code_is_not_pinned() {
    let mut project = Project::new();
    let mut wheels = first("b serving testing");
    wheels.extend([Wheel::new("a", "1").requires("b<2"), Wheel::new("b", "2")]);
    let _index = index(&mut project, "public", &wheels);
    let rest = "optional-dependencies.serve = ['serving']\n[dependency-groups]\ndev = ['testing']
        [tool.uv]\noverride-dependencies = ['b==2']";
    source_tree(&project, "code", "app", "1", &["a", "serving; extra == 'serve'"], rest);
    uv_lock(&project, "");
    Wheel::new("a", "2").save_in(&project, "public/a");
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'\nextras = ['serve']");
    let first = project.mlimg("build app.toml --verify").ok();
    assert_eq!(versions(&project, "app a b serving testing"), "1 1 2 1 -");
    let lock = project.read("app.lock");

    project.write("code/notes.txt", "not in the wheel");
    ["code/uv.lock", "code/pyproject.toml"].iter().for_each(|file| saved_on_windows(&project, file));
    assert_eq!(project.mlimg("build app.toml --locked").ok(), first);
    project.shell("rm app.lock; $MLIMG lock app.toml").ok();
    assert_eq!(project.read("app.lock"), lock);

    project.write("code/module", "VERSION = 'edited'");
    let edited = project.mlimg("build app.lock --verify --check").ok();
    assert_eq!(versions(&project, "app"), "edited");
    project.mlimg("bundle app.lock -o bundle.tar").ok();
    uv_lock(&project, "--upgrade");
    project.mlimg("lock app.toml --check").exits(1);
    assert_eq!(project.mlimg("lock app.toml").ok(), "~ pip a 1 -> 2\n- pip b 2");
    project.shell("rm -r code").ok();
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle bundle.tar").ok(), edited);
}

#[test]
fn a_workspace_member_is_never_taken_from_an_index_with_or_without_a_lock() {
    let mut project = Project::new();
    let mut wheels = first("b c");
    wheels.extend([Wheel::new("core", "9"), Wheel::new("notes", "9")]);
    let _index = index(&mut project, "public", &wheels);
    source_tree(&project, "code/members/core", "core", "1", &["b"], "");
    source_tree(&project, "code/members/api", "api", "1", &["core", "notes"], "");
    let notes = "[project]\nname = 'notes'\nversion = '1'\ndependencies = ['c']\n[tool.uv]\npackage = false";
    project.write("code/members/notes/pyproject.toml", notes);
    let root = "[project]\nname = 'root'\nversion = '1'\ndependencies = ['core']
        [tool.uv]\nworkspace.members = ['members/*']\nsources = {core.workspace = true, notes.workspace = true}";
    project.write("code/pyproject.toml", root);
    for has_lock in [false, true] {
        has_lock.then(|| uv_lock(&project, ""));
        for (folder, expected) in [("code", "- 1 - 1 -"), ("code/members/api", "1 1 - 1 1")] {
            project.manifest(&DEBIAN.folder, &format!("[pip]\nproject = '{folder}'"));
            project.mlimg("build app.toml --verify").ok();
            assert_eq!(versions(&project, "api core notes b c"), expected, "{folder} {has_lock}");
        }
    }
}

#[test]
fn sources_follow_extras_indexes_and_the_locked_commit() {
    need!("git");
    let mut project = Project::new();
    let _public = index(&mut project, "public", &[Wheel::new("engine", "9")]);
    let [cpu, gpu] =
        ["cpu", "gpu"].map(|kind| index(&mut project, kind, &[Wheel::new("engine", &format!("1+{kind}"))]));
    source_tree(&project, "tree", "tool", "1", &[], "");
    git::commit(&project, "tool", &format!("cp {}/* .", project.path("tree").display()));
    let repositories = git::serve(&project, None);
    let text = format!(
        "[project]\nname = 'app'\nversion = '1'\ndependencies = ['tool']
        optional-dependencies = {{cpu = ['engine'], gpu = ['engine']}}
        [tool.uv]\nconflicts = [[{{extra = 'cpu'}}, {{extra = 'gpu'}}]]
        index = [{{name = 'cpu', url = '{}', explicit = true}}, {{name = 'gpu', url = '{}', explicit = true}}]
        sources.engine = [{{index = 'cpu', extra = 'cpu'}}, {{index = 'gpu', extra = 'gpu'}}]
        sources.tool.git = '{}/tool'",
        cpu.url, gpu.url, repositories.url
    );
    project.write("code/pyproject.toml", text);
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'\nextras = ['cpu']");
    project.mlimg("build app.toml").ok();
    assert_eq!(versions(&project, "engine tool"), "1+cpu 1");
    uv_lock(&project, "");
    git::commit(&project, "tool", "echo \"VERSION = 'later'\" >module");
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'\nextras = ['gpu']");
    project.shell("rm app.lock; $MLIMG build app.toml").ok();
    assert_eq!(versions(&project, "engine tool"), "1+gpu 1");
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'\nextras = ['tpu']");
    project.mlimg("lock app.toml").exits(2).says(&["no extra `tpu`"]);
}

#[test]
fn a_lock_that_disagrees_with_a_protected_package_gives_both_ways_out() {
    let mut project = Project::new();
    let _index = index(&mut project, "public", &[Wheel::new("torch", "2.5")]);
    let base = Layout::debian(&project).layer(Files::new().installed(Wheel::new("torch", "2.6+nv"))).save();
    project.write("code/pyproject.toml", "[project]\nname = 'app'\nversion = '1'\ndependencies = ['torch']");
    uv_lock(&project, "");
    project.manifest(&base, "[pip]\nproject = 'code'");
    let said = ["uv.lock has torch 2.5", "override = [\"torch\"]", "replace = [\"torch\"]"];
    project.mlimg("lock app.toml").exits(1).says(&said);
    for (way, expected) in [("override", "2.6+nv"), ("replace", "2.5")] {
        project.manifest(&base, &format!("[pip]\nproject = 'code'\n{way} = ['torch']"));
        project.mlimg("build app.toml").ok();
        assert_eq!(versions(&project, "torch"), expected);
    }
}

#[test]
fn a_poetry_lock_and_a_pylock_are_followed_by_hash() {
    let mut project = Project::new();
    let mut wheels = Vec::from(["1.1", "1.2", "2"].map(|version| Wheel::new("a", version)));
    wheels.extend(first("b c"));
    let public = index(&mut project, "public", &wheels).url;
    let text = "[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = '^3.9'\na = '^1'
        c = {version = '*', platform = 'win32'}\n[tool.poetry.group.test.dependencies]\nb = '*'";
    project.write("code/pyproject.toml", text);
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'code'\ngroups = ['test']");
    project.mlimg("build app.toml").ok();
    assert_eq!(versions(&project, "a b c"), "1.2 1 -");
    let (file, hash) = (wheels[0].file_name(), sha256(&wheels[0].bytes()));
    let files = format!("files = [{{file = '{file}', hash = 'sha256:{hash}'}}]");
    let lock = format!("[[package]]\nname = 'A'\nversion = '1.1'\n{files}\n[metadata]\nlock-version = '2.0'");
    project.write("code/poetry.lock", &lock);
    saved_on_windows(&project, "code/poetry.lock");
    project.mlimg("build app.toml").exits(1).says(&["requires b, which", "poetry lock"]);
    project.write("code/poetry.lock", format!("[[package]]\nname = 'b'\nversion = '1'\n{lock}"));
    project.mlimg("build app.toml").ok();
    assert_eq!(versions(&project, "a b c"), "1.1 1 -");
    project.write("code/poetry.lock", lock.replace(&hash, &sha256(b"no file has this")));
    project.mlimg("lock app.toml").exits(1).says(&[&file, &hash]);

    let wheel = format!("{{url = '{public}/gone/{file}', hashes.sha256 = '{hash}'}}");
    let pin = format!("{{name = 'a', version = '1.1', index = '{public}/gone', wheels = [{wheel}]}}");
    let others = r#"{name = 'b', version = '1', marker = "'docs' in extras"}, {name = 'c', marker = "'x' in extras"}"#;
    project.write("pylock.toml", format!("lock-version = '1.0'\npackages = [{pin}, {others}]\n"));
    saved_on_windows(&project, "pylock.toml");
    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'pylock.toml'\nextras = ['docs']");
    project.mlimg("build app.toml").ok();
    assert_eq!(versions(&project, "a b c"), "1.1 1 -");
}

#[test]
fn dynamic_dependencies_count_and_ignored_files_stay_out_of_the_build() {
    let project = Project::new();
    first("a b").iter().for_each(|wheel| wheel.save(&project));
    let text = "[project]\nname = 'app'\nversion = '1'\ndynamic = ['dependencies']
        [tool.setuptools]\ndynamic.dependencies.file = ['needs.txt']\npackage-data.app = ['*.bin']";
    let files = [("pyproject.toml", text), ("needs.txt", "a"), (".gitignore", "runs/\n*.bin"), ("runs/x.py", "")];
    for (file, content) in files.into_iter().chain([("app/__init__.py", ""), ("app/table.bin", "kept")]) {
        project.write(&format!("code/{file}"), content);
    }
    project.pip(&DEBIAN.folder, "project = 'code'");
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside(&format!("python3 -c 'import a'; cat /{}/app/table.bin", DEBIAN.site)), "kept");
    project.write("code/needs.txt", "b");
    project.mlimg("lock app.toml --check").exits(1);
}
