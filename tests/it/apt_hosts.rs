//! apt's sources, mirrors and preferences as other machines and bases have them.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::need;
use crate::support::debs::{deb, flat, publish};
use crate::support::images::{Files, Layout};
use crate::support::servers::{Response, Server};
use crate::support::{Project, contains};

/// A base with these files, whose sources can name the repositories' key as `/key.asc`.
fn wanting_tool(project: &Project, files: &[(&str, &str)]) {
    let files = files.iter().fold(Files::new(), |all, (path, content)| all.file(path, content));
    let base = Layout::debian(project).layer(files.file("key.asc", project.read("key.asc"))).save();
    project.manifest(&base, "[apt]\npackages = ['tool']");
}

#[test]
fn a_mirror_list_is_tried_by_priority_and_a_plus_is_escaped() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    deb(&project, "tool", "1+cuda12~a", "", "echo $PWD >usr/share/tool/own", "");
    publish(&project);
    let folder = project.path("repo");
    // As S3 reads a plus.
    let bucket = Server::start(move |request| match request.target.contains('+') {
        true => Response::new(404, ""),
        false => Response::file(&folder.join(&request.path[1..]), request),
    });
    let (down, last) = (Server::start(|_| Response::new(404, "")), Server::folder(project.path("repo")));
    let list = format!("{}\n# a\n{}/\tpriority:2\n{}\tpriority:1\n", last.url, bucket.url, down.url);
    let source = "Types: deb\nURIs: mirror+file:///etc/apt/mirrors/a.list\nSuites: test\nComponents: main\nSigned-By: /key.asc\n";
    wanting_tool(&project, &[("etc/apt/mirrors/a.list", &list), ("etc/apt/sources.list.d/a.sources", source)]);
    project.mlimg("lock app.toml").exits(0).says(&["+ apt tool 1+cuda12~a"]);
    contains(&project.read("app.lock"), &["tool_1+cuda12~a_all.deb"]);
    assert!(!down.requests().is_empty() && last.requests().iter().all(|request| !request.path.ends_with(".deb")));
}

#[test]
fn a_pin_by_origin_holds() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    for (version, folder) in [("1", "pinned"), ("2", "newer")] {
        deb(&project, "tool", version, "", "", "");
        publish(&project);
        project.shell(&format!("mv repo {folder}")).ok();
    }
    let server = Server::folder(project.path(""));
    project.write(
        "settings.toml",
        format!("[mirrors]\n'http://a.test' = '{0}/pinned'\n'http://b.test' = '{0}/newer'", server.url),
    );
    let files = [
        (
            "etc/apt/sources.list",
            "deb [signed-by=/key.asc] http://a.test test main\ndeb [signed-by=/key.asc] http://b.test test main",
        ),
        ("etc/apt/preferences.d/a", "Package: *\nPin: origin a.test\nPin-Priority: 600\n"),
        ("etc/apt/apt.conf.d/proxy", "Acquire::http::Proxy::a.test \"http://127.0.0.1:1\";"),
    ];
    wanting_tool(&project, &files);
    project.mlimg("lock app.toml").exits(0).says(&["+ apt tool 1"]);
}

#[test]
fn an_archive_is_known_by_its_origin_and_ubuntus_two_stand_in_for_each_other() {
    need!("dpkg-scanpackages", "gpg");
    let mut project = Project::new();
    deb(&project, "tool", "1", "", "echo $PWD >usr/share/tool/own", "");
    let server = Server::folder(project.path(""));
    for (origin, folder, from) in [("Someone", "ubuntu", "http"), ("Ubuntu", "cloud", "ubuntu\"")] {
        project.variables = vec![("ORIGIN", origin.into())];
        publish(&project);
        project.shell(&format!("cp -r repo {folder}; rm -f app.lock")).ok();
        let source = format!("deb {}/{folder} test main", server.url);
        wanting_tool(
            &project,
            &[("etc/apt/sources.list", &source), ("etc/apt/trusted.gpg.d/a.asc", &project.read("key.asc"))],
        );
        project.mlimg("lock app.toml").ok();
        contains(&project.read("app.lock"), &[&format!("from = \"{from}")]);
    }
    project.write("settings.toml", format!("archives.ubuntu-ports = '{}/ubuntu'", server.url));
    project.shell("rm -r cloud").ok();
    project.empty_the_store();
    project.mlimg("build app.lock").ok();
}

#[test]
fn a_ppas_snapshot_service_is_found_and_outwaited() {
    need!("dpkg-scanpackages", "gpg");
    let mut project = Project::new();
    deb(&project, "tool", "1", "", "", "");
    publish(&project);
    let (archive, folder, count) = (Server::folder(project.path("")), project.path("past"), AtomicUsize::new(0));
    let service = Server::start(move |request| match count.fetch_add(1, Ordering::Relaxed) {
        0..9 => Response::new(429, "").with("Retry-After", "0"),
        _ => Response::file(&folder.join(request.path.rsplit('/').next().unwrap()), request),
    });
    let apt = flat(&archive, "packages = ['tool']").replace(&archive.url, &format!("{}/repo", archive.url));
    project.manifest(&crate::support::images::DEBIAN.folder, &apt);
    let digest = project.mlimg("build app.toml").ok();
    project.shell("mv repo past").ok();
    project.write(
        "apt.conf",
        format!("Acquire::Snapshots::URI::Host::127.0.0.1 \"{}/@PATH@/@SNAPSHOTID@/\";", service.url),
    );
    project.variables.push(("APT_CONFIG", project.path("apt.conf").display().to_string()));
    project.empty_the_store();
    assert_eq!(project.mlimg("build app.lock").exits(0).says(&["is busy"]).stdout, digest);
    assert!(service.requests().iter().all(|request| request.path.starts_with("/repo/20")));
}
