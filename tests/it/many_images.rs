//! `extends`, `lock` of several manifests, `[apt] upgrade` and `outdated`.

use serde_json::{Value, json};

use crate::need;
use crate::support::Project;
use crate::support::debs::{deb, flat, publish};
use crate::support::images::DEBIAN;
use crate::support::servers::Server;
use crate::support::wheels::{Wheel, versions};

#[test]
fn tables_merge_lists_append_and_paths_stay_with_their_file() {
    let project = Project::new();
    ["a", "b"].iter().for_each(|name| Wheel::new(name, "1").save_in(&project, "shared/wheels"));
    Wheel::new("c", "1").save_in(&project, "shared/other");
    project.write("shared/note", "shared");
    let shared = format!(
        "base.image = 'oci:{}'\nimage = {{cmd = ['false'], env = {{A = '1', B = '1'}}}}
        copy = [{{from = 'note', to = '/note'}}]
        [pip]\nno-index = true\nfind-links = ['wheels']\npackages = ['a', 'other/c-1-py3-none-any.whl']",
        DEBIAN.folder.display()
    );
    project.write("shared/common.toml", &shared);
    let own = "extends = '../shared/common.toml'\nimage = {cmd = ['true'], env.B = '2'}\npip.packages = ['b']";
    project.write("team/app.toml", own);
    project.mlimg("build team/app.toml").ok();
    assert_eq!(versions(&project, "a b c"), "1 1 1");
    assert_eq!(project.inside("echo $A$B $(cat /note)"), "12 shared");
    assert!(!project.read("team/app.lock").contains("\"false\""));
    project.write("shared/common.toml", format!("\u{feff}{}", shared.replace('\n', "\r\n\r\n")));
    project.mlimg("lock team/app.toml --check").ok();
    project.write("shared/common.toml", shared.replace("'a'", "'a>0'"));
    project.mlimg("lock team/app.toml --check").exits(1);
    project.write("shared/common.toml", shared.replace("no-index", "no-indx"));
    project.mlimg("lock team/app.toml").exits(2).says(&["common.toml", "pip.no-indx"]);
    project.write("shared/common.toml", "extends = '../team/app.toml'");
    project.mlimg("lock team/app.toml").exits(2).says(&["extends itself"]);
}

#[test]
fn several_manifests_are_locked_and_outdated_writes_nothing() {
    let project = Project::new();
    ["a", "b"].iter().for_each(|name| Wheel::new(name, "1").save(&project));
    project.pip(&DEBIAN.folder, "packages = ['a']");
    project.write("other.toml", project.read("app.toml").replace("'a'", "'b'"));
    project.mlimg("lock app.toml absent.toml other.toml").exits(2).says(&["pip a 1", "absent.toml", "pip b 1"]);
    project.mlimg("outdated app.toml other.toml").exits(0).says(&["app.lock is up to date"]);
    Wheel::new("b", "2").save(&project);
    let before = project.read("other.lock");
    let found: Value =
        serde_json::from_str(&project.mlimg("outdated app.toml other.toml --json").exits(1).stdout).unwrap();
    assert_eq!(found[0]["outdated"], false);
    assert_eq!(found[1]["changes"], json!([{"kind": "pip", "name": "b", "from": "1", "to": "2"}]));
    assert_eq!(project.read("other.lock"), before);
    assert_eq!(project.mlimg("lock --upgrade other.toml app.toml").ok(), "~ pip b 1 -> 2");
}

#[test]
fn the_bases_packages_get_their_updates_pinned() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    deb(&project, "tool", "1", "", "", "");
    publish(&project);
    let server = Server::folder(project.path("repo"));
    project.manifest(&DEBIAN.folder, &flat(&server, "packages = ['tool']"));
    project.mlimg("build app.toml -o oci:first").ok();
    project.manifest(&project.path("first"), &flat(&server, "upgrade = true"));
    project.mlimg("build app.toml").ok();
    deb(&project, "tool", "2", "Depends: helper\n", "", "");
    deb(&project, "helper", "1", "", "", "");
    publish(&project);
    project.mlimg("outdated app.toml").exits(1).says(&["apt tool 2 (the base has 1)", "apt helper 1"]);
    project.shell("$MLIMG lock app.toml --upgrade; $MLIMG build app.lock --verify").ok();
    assert_eq!(project.inside("dpkg-query -W tool"), "tool\t2");
}
