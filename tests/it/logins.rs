//! Logins as other tools keep them, and what servers say when they refuse.

use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::{Registry, Response, Server};
use crate::support::wheels::Wheel;
use crate::support::{Project, contains};

fn small_image() -> Project {
    let project = Project::with_empty_store();
    Layout::empty(&project).layer(Files::new().file("a", "")).layer(Files::new().file("b", "")).save();
    project
}

/// docker-registry reads its htpasswd again when that changes. The proxy in between only picks the moment.
#[test]
fn a_push_outlasts_a_change_of_the_helpers_password() {
    need!("docker-registry", "htpasswd");
    let mut project = small_image();
    let registry = Registry::start(&project, Some("first"));
    let (host, folder, puts) = (registry.host.clone(), project.path(""), AtomicUsize::new(0));
    let proxy = Server::start(move |request| {
        if request.method == "PUT" && puts.fetch_add(1, Ordering::Relaxed) == 1 {
            let change = "printf second >password; htpasswd -Bbc new me second; mv new htpasswd";
            assert!(
                std::process::Command::new("sh")
                    .args(["-ec", change])
                    .current_dir(&folder)
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
        }
        Registry::forward(&host, request)
    });
    project.write("password", "first");
    let helper = format!(
        "#!/bin/sh\ncat >/dev/null; echo '{{\"Username\": \"me\", \"Secret\": \"'$(cat {})'\"}}'",
        project.path("password").display()
    );
    project.write("bin/docker-credential-test", helper);
    project.write("docker/config.json", r#"{"credsStore": "test"}"#);
    project.shell("chmod +x bin/*").ok();
    project.variables.push(("PATH", format!("{}:{}", project.path("bin").display(), std::env::var("PATH").unwrap())));
    project.mlimg(&format!("push oci:base {}/a", proxy.host)).ok();
    assert_eq!(project.read("password"), "second");
}

#[test]
fn podmans_lasting_file_is_read_by_the_longest_path() {
    need!("docker-registry", "htpasswd", "skopeo");
    let mut project = small_image();
    let registry = Registry::start(&project, Some("s3cret"));
    let host = &registry.host;
    project.write("config/containers/auth.json", format!(r#"{{"auths": {{"{host}": {{"auth": "bWU6d3Jvbmc="}}}}}}"#));
    project
        .shell(&format!(
            "skopeo login --tls-verify=false --authfile config/containers/auth.json -u me -p s3cret {host}/team"
        ))
        .ok();
    project.variables.push(("XDG_CONFIG_HOME", project.path("config").display().to_string()));
    project.mlimg(&format!("push oci:base {host}/team/a")).ok();
    project
        .mlimg(&format!("push oci:base {host}/teammate/a"))
        .exits(1)
        .says(&["with your login", "authentication required"]);
}

#[test]
fn a_registry_that_refuses_artifact_types_still_gets_the_tag() {
    need!("docker-registry");
    let project = small_image();
    let registry = Registry::start(&project, None);
    let proxy = crate::support::servers::like_gitlab(&registry);
    let pushed = project.mlimg(&format!("push oci:base {}/a:1", proxy.host)).exits(0);
    contains(&pushed.stderr, &["application/spdx+json is left out", "unknown media type: application/spdx+json"]);
    project.mlimg(&format!("inspect {}/a:1", registry.host)).exits(0).says(&[&pushed.stdout]);

    let expired = Server::start(|_| {
        Response::new(403, r#"{"errors": [{"message": "Your token has\u001b expired", "detail": {"a": 1}}]}"#)
    });
    project.mlimg(&format!("push oci:base {}/a", expired.host)).exits(1).says(&[r#"Your token has  expired: {"a":1}"#]);
}

#[test]
fn a_403_means_no_such_package_only_from_an_index_that_serves_this_client() {
    let project = Project::new();
    Wheel::new("a", "1").save_in(&project, "public/a");
    let public = Server::folder(project.path("public"));
    let bucket = Server::start(|request| {
        let status = if request.path == "/open/" { 200 } else { 403 };
        Response::new(status, "<Error><Message>Access Denied</Message></Error>").with("x-amz-request-id", "1")
    });
    project.manifest(&DEBIAN.folder, "[pip]\nrequirements = ['requirements.txt']");
    let lock = |index: &str| {
        project.write("requirements.txt", format!("-i {}\n--extra-index-url {}/{index}\na", public.url, bucket.url));
        project.mlimg("lock app.toml")
    };
    lock("closed").exits(1).says(&["403 Forbidden: Access Denied", "https://USER:${TOKEN}@HOST", "bucket-indexes"]);
    lock("open").ok();
    project.write("settings.toml", format!("bucket-indexes = ['{}/closed/']", bucket.url));
    lock("closed").ok();
}

#[test]
fn a_machines_extra_index_is_named_and_uvs_login_for_it_is_used() {
    let mut project = Project::new();
    Wheel::new("private", "1").save_in(&project, "index/private");
    let (folder, empty) = (project.path("index"), Server::folder(project.path("nothing")));
    let server = Server::start(move |request| match request.header("authorization") {
        login if login == format!("Basic {}", BASE64_STANDARD.encode("me:pw")) => {
            Response::file(&folder.join(&request.path[1..]), request)
        }
        _ => Response::new(401, ""),
    });
    project.write("uv.toml", format!("[[index]]\nname = 'our-own'\nurl = '{}/'", server.url));
    project.write("pip.conf", "[global]\nextra-index-url =\n  http://a.test/simple\n  http://b.test/simple");
    // uv is installed by now, while pip still has its own settings.
    project.pip(&DEBIAN.folder, "packages = ['absent']");
    project.mlimg("lock app.toml").exits(1);
    let path = |name| project.path(name).display().to_string();
    project.variables = vec![
        ("UV_CONFIG_FILE", path("uv.toml")),
        ("PIP_CONFIG_FILE", path("pip.conf")),
        ("UV_DEFAULT_INDEX", empty.url.clone()),
    ];
    project.variables.extend([("UV_INDEX_OUR_OWN_USERNAME", "me".into()), ("UV_INDEX_OUR_OWN_PASSWORD", "pw".into())]);
    project.manifest(&DEBIAN.folder, "[pip]\npackages = ['private']\n");
    let remedy = format!("[[pip.extra-index]]\nurl = \"{}/\"\npackages = [\"NAME\"]", server.url);
    project.mlimg("lock app.toml").exits(1).says(&[
        &remedy,
        "also searches http://a.test/simple",
        "http://b.test/simple",
    ]);
    project.write("app.toml", project.read("app.toml") + &remedy.replace("NAME", "private"));
    project.mlimg("lock app.toml --verbose").exits(0).says(&["+ pip private 1", "using uv 0.13.15"]);
}
