//! Which of a project's own files reach its wheel and its image, and which tools build it.

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::wheels::{Wheel, sdist, source_tree};
use crate::support::{Project, git};

#[test]
fn the_wheel_has_the_version_and_the_files_that_uv_build_gives_it() {
    need!("git");
    let project = Project::new();
    let settings = "[build-system]\nrequires = ['setuptools>=64', 'setuptools-scm>=8']\n[project]\nname = 'own'
        dynamic = ['version']\n[tool.setuptools_scm]\nroot = '../..'\n[tool.setuptools]\npackages = ['own']";
    project.write("git/all/libs/own/pyproject.toml", settings);
    let files = "touch other; cd libs/own; mkdir own; touch own/__init__.py own/tracked.json; echo .git >.dockerignore; cd ../..";
    git::commit(&project, "all", &format!("{files}; printf 'build\\n*.egg-info\\n' >.gitignore"));
    git::commit(&project, "all", "git tag -am release v1.4.0; git remote add origin https://me:madeUp@h.test/a");
    project.write("git/all/libs/own/own/untracked.json", "");
    project.share_uv(".");
    let theirs = "./uv build -q --wheel --python /usr/bin/python3 -o dist git/all/libs/own; python3 -m zipfile -e dist/*.whl theirs
        cd theirs; ls -d own-* own/*";
    let theirs = project.shell(theirs).ok();
    assert!(theirs.contains("own-1.4.1.dev1+g") && theirs.contains("own/tracked.json"), "{theirs}");

    project.manifest(&DEBIAN.folder, "[pip]\nproject = 'git/all/libs/own'\nbytecode = false");
    let digest = project.mlimg("build app.toml --verify").ok();
    assert_eq!(project.inside(&format!("cd /{}; ls -d own-* own/*; ! command -v git", DEBIAN.site)), theirs);
    project.shell("$MLIMG bundle app.lock -o bundle.tar; ! grep -q madeUp bundle.tar").ok();
    project.shell("mv git/all git/first; git clone -q git/first git/all").ok();
    assert_eq!(project.mlimg("build app.lock").ok(), digest);

    project.shell("git -C git/all tag v2").ok();
    assert_eq!(project.mlimg("lock app.toml").ok(), "");
    project.mlimg("build app.lock --verify").ok();
    assert_eq!(project.inside("python3 -c \"import importlib.metadata as it; print(it.version('own'))\""), "2");
}

#[test]
fn ignore_files_count_as_they_are_at_each_build() {
    need!("git");
    let project = Project::new();
    project.write("git/all/app/pyproject.toml", "[project]\nname = 'own'\nversion = '1'");
    let files = "mkdir app/data; touch app/main.py app/data/tracked; git add .; printf 'data/\\n*.log\\n' >.gitignore";
    git::commit(&project, "all", files);
    project.mlimg(&format!("init --from git/all/app/pyproject.toml --base oci:{}", DEBIAN.folder.display())).ok();
    project.mlimg("lock app.toml").ok();
    let later = "cd git/all/app; mkdir ckpt; touch ckpt/weights data/other run.log secrets.yaml podman.key
        echo ckpt >.gitignore; echo secrets.yaml >.dockerignore; echo '*.key' >.containerignore";
    project.shell(later).ok();
    project.mlimg("build app.lock").ok();
    assert_eq!(project.inside("find * -type f | sort | xargs"), "data/tracked main.py pyproject.toml");
}

#[test]
fn a_backend_does_not_see_what_dockerignore_names() {
    let project = Project::new();
    source_tree(&project, "code", "app", "1", &[], "");
    let backend = project.read("code/backend.py")
        + "\nimport os\nassert os.path.exists('README.md') and not os.path.exists('secret.md')";
    for (file, content) in [("backend.py", &*backend), ("README.md", ""), ("secret.md", ""), (".dockerignore", "*.md")]
    {
        project.write(&format!("code/{file}"), content);
    }
    project.pip(&DEBIAN.folder, "project = 'code'");
    project.mlimg("build app.toml --verify").exits(0).says(&["pip app"]);
}

#[test]
fn a_source_build_gets_the_newest_tools_whatever_the_image_has() {
    let project = Project::new();
    ["1", "2", "3"].iter().for_each(|version| Wheel::new("tool", version).save(&project));
    source_tree(&project, "tree", "app", "1", &[], "");
    let read = |file: &str| project.read(&format!("tree/{file}"));
    let settings = read("pyproject.toml").replace("requires = []", "requires = ['tool<3']");
    let backend = read("backend.py") + "\nimport tool\nassert tool.VERSION == '2'";
    let (release, module) = (read("release"), read("module"));
    let files = [
        ("pyproject.toml", &*settings),
        ("backend.py", &backend),
        ("release", &release),
        ("module", &module),
        ("needs", ""),
    ];
    sdist(&project, "wheels", "app-1", &files);
    project.pip(&DEBIAN.folder, "packages = ['tool==1']");
    project.mlimg("build app.toml -o oci:old").ok();
    project.pip(&project.path("old"), "packages = ['app']");
    project.mlimg("build app.toml").ok();
    assert_eq!(crate::support::wheels::versions(&project, "app tool"), "1 1");
}
