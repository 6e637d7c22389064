//! `mlimg init`

use crate::need;
use crate::support::images::DEBIAN;

use crate::support::Project;
use crate::support::wheels::Wheel;

#[test]
fn a_user_with_no_subordinate_ids_goes_from_requirements_to_a_verified_image() {
    need!("root");
    let project = Project::new();
    Wheel::new("a", "1").save_in(&project, "own/wheels");
    project.write("own/requirements.txt", "--no-index\r\n-f wheels\r\nA\r\n");
    project.shell(&format!("cp -r '{}' own/base; chmod -R a+rX own", DEBIAN.folder.display())).ok();
    project.share_uv("own");
    let script = "$MLIMG init --from requirements.txt --base oci:base; $MLIMG build app.toml --verify; $MLIMG run -- python3 -c 'import a'";
    project.as_ordinary_user(false, script).exits(0).says(&["0 failed"]);
    let written = project.read("own/app.toml");
    project.mlimg("init own/app.toml").exits(2).says(&["exists already"]);
    assert_eq!(project.read("own/app.toml"), written);
}

#[test]
fn an_empty_manifest_locks_at_once() {
    let project = Project::new();
    project.mlimg(&format!("init --base oci:{}", DEBIAN.folder.display())).ok();
    project.mlimg("lock app.toml").exits(0).says(&["ml"]);
    project.write("Pipfile.lock", "{}");
    project.mlimg("init other.toml --from Pipfile.lock").exits(2).says(&["cannot be imported"]);
    project.mlimg("init requirements.txt").exits(2).says(&["--from"]);
}

#[test]
fn a_uv_project_keeps_its_locked_versions() {
    let project = Project::new();
    Wheel::new("a", "1").requires("b").requires("c; sys_platform == 'win32'").save(&project);
    ["b", "c", "tool"].iter().for_each(|name| Wheel::new(name, "1").save(&project));
    project.write(
        "pyproject.toml",
        "[project]\nname = 'p'\nversion = '1'\ndependencies = ['a']\n[dependency-groups]\ndev = ['tool']",
    );
    project.share_uv(".");
    project.shell("./uv lock --no-cache --no-index --find-links wheels").ok();
    Wheel::new("b", "2").save(&project);
    project.mlimg(&format!("init --from pyproject.toml --base oci:{}", DEBIAN.folder.display())).ok();
    project.write("app.toml", project.read("app.toml").replace("\n[pip]\n", "\n[pip]\nno-index = true\n"));
    project.mlimg("build app.toml").ok();
    project.inside("test -f /app/uv.lock");
    assert_eq!(project.inside("python3 -c 'import a, b; print(b.VERSION)'; ! python3 -c 'import c'"), "1");
}

#[test]
fn init_proposes_a_command_and_says_what_it_leaves_out() {
    let project = Project::new();
    let init = |scripts: &str| {
        let optional = "optional-dependencies.gpu = []\n[dependency-groups]\ndev = []";
        let text = format!(
            "[project]\nname = 'My_App'\nversion = '1'\nscripts = {{ {scripts} }}\n{optional}\n[build-system]\nrequires = []"
        );
        project.write("pyproject.toml", text);
        project.shell("rm -f app.toml; $MLIMG init --from pyproject.toml; cat app.toml").exits(0)
    };
    init("serve = 'a:b'").says(&[
        r#"cmd = ["serve"]"#,
        "`extras` in [pip] names them: gpu",
        "`groups` in [pip] names them: dev",
    ]);
    init("admin = 'a:b', my-app = 'a:c'").says(&[r#"cmd = ["my-app"]"#]);
    init("admin = 'a:b', serve = 'a:c'").says(&["one of: admin, serve"]);
}
