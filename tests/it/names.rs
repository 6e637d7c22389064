//! Which image a name means.

use crate::support::Project;
use crate::support::images::{DEBIAN, Files, Layout};

fn digest_of(project: &Project, folder: &str, name: &str) -> String {
    let shown = project.shell(&format!("cd {folder}; $MLIMG inspect {name} --json")).ok();
    serde_json::from_str::<serde_json::Value>(&shown).unwrap()["digest"].as_str().unwrap().to_owned()
}

#[test]
fn a_name_belongs_to_its_folder() {
    let project = Project::with_empty_store();
    let base = Layout::empty(&project).layer(Files::new().file("a", "")).save();
    for name in ["one", "two", "unbuilt"] {
        project.write(
            &format!("{name}/app.toml"),
            format!("base.image = 'oci:{}'\nimage.env.A = '{name}'", base.display()),
        );
    }
    let one = project.shell("cd one; mkdir below; $MLIMG build app.toml").ok();
    assert_eq!(digest_of(&project, ".", "app"), one, "the only one");
    let two = project.shell("cd two; $MLIMG build app.toml").ok();
    assert_eq!(["one", "one/below", "two"].map(|folder| digest_of(&project, folder, "app")), [&*one, &one, &two]);
    project.mlimg("inspect app").exits(2).says(&["names different images", "/one", "/two"]);
    project.shell("cd unbuilt; $MLIMG inspect app").exits(2).says(&["mlimg build app.toml"]);
}

#[test]
fn failed_checks_move_no_name() {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, "");
    let good = project.mlimg("build app.toml").ok();
    project.manifest(&DEBIAN.folder, "[verify]\ncommands = ['false']");
    project.mlimg("build app.toml --verify").exits(1);
    assert_eq!(digest_of(&project, ".", "app"), good);
    assert_ne!(digest_of(&project, ".", ""), good, "the failed one can still be looked into");
}

#[test]
fn an_image_is_named_after_its_project_which_is_in_no_digest() {
    let project = Project::with_empty_store();
    let build = |folder: &str, file: &str, text: &str| {
        project.write(&format!("{folder}/{file}"), text);
        let built = project.shell(&format!("cd '{folder}'; $MLIMG build {file} --json")).ok();
        let built: serde_json::Value = serde_json::from_str(&built).unwrap();
        ["name", "digest"].map(|key| built[key].as_str().unwrap().to_owned())
    };
    let dockerfile = "FROM scratch\nENV A=1";
    let [name, digest] = build("My Server", "Dockerfile", dockerfile);
    assert_eq!(name, "my-server");
    assert_eq!(digest_of(&project, ".", "my-server"), digest);
    assert_eq!(build("clone", "Dockerfile", dockerfile), ["clone", &digest]);
    assert_eq!(build("clone", "docker/Dockerfile.gpu", dockerfile)[0], "clone-gpu");
    assert_eq!(build("clone", "serve.Dockerfile", dockerfile)[0], "serve");

    project.write("code/pyproject.toml", "[project]\nname = 'trainer'");
    let [name, digest] = build("code", "app.toml", "base.image = 'scratch'");
    assert_eq!(name, "trainer");
    assert_eq!(["trainer", "app"].map(|name| digest_of(&project, "code", name)), [&*digest; 2]);
}
