//! Servers that move on: each release replaces the indexes, and leaves the earlier files where they were.

use serde_json::{Value, json};

use super::servers::{Request, Response, Server, give_names};
use super::wheels::Wheel;
use super::{Project, debs, git, sha256};

/// `web.test` has `web/`, `apt.test` has `repo/`, `conda.test` has `channel/`, and `git.test` has `git/`.
pub struct Upstream {
    pub web: Server,
}

fn from_web(root: &std::path::Path, request: &Request) -> Response {
    let path = root.join(&request.path[1..]);
    match request.path.split('/').nth(1) {
        Some("simple") => Response::file(&path.join("index.html"), request).with("Content-Type", "text/html"),
        Some("npm") if !request.path.ends_with(".tgz") => {
            Response::file(&path.join("all.json"), request).with("Content-Type", "application/json")
        }
        _ => Response::file(&path, request),
    }
}

impl Upstream {
    pub fn start(project: &Project) -> Self {
        let root = project.path("web");
        let web = Server::start(move |request| from_web(&root, request));
        let apt = Server::folder(project.path("repo"));
        let (conda, git) = (Server::folder(project.path("channel")), git::serve(project, None));
        give_names(project, &[("web", &web), ("apt", &apt), ("conda", &conda), ("git", &git)]);
        Self { web }
    }
}

/// Adds it to the index at `https://web.test/simple`.
pub fn wheel(project: &Project, wheel: &Wheel) {
    let file = wheel.file_name();
    wheel.save_in(project, "web/files");
    let page = format!("web/simple/{}/index.html", file.split('-').next().unwrap());
    let earlier = std::fs::read_to_string(project.path(&page)).unwrap_or_default();
    project
        .write(&page, format!("{earlier}<a href='../../files/{file}#sha256={}'>{file}</a>\n", sha256(&wheel.bytes())));
}

pub fn wheels(project: &Project, names: &str, version: &str) {
    names.split(' ').for_each(|name| wheel(project, &Wheel::new(name, version)));
}

/// As Debian does, the newly signed list has only this version of each. A package writes that into `/NAME`.
pub fn debs(project: &Project, names: &str, version: &str) {
    project.shell("mkdir -p repo older; mv repo/*.deb older 2>/dev/null || :").ok();
    for name in names.split(' ') {
        debs::deb(project, name, version, "", &format!("echo {version} >{name}"), "");
    }
    debs::publish(project);
    project.shell("mv -n older/*.deb repo 2>/dev/null || :").ok();
}

/// For a `RUN` after `COPY key.asc /`.
pub const APT_SOURCE: &str =
    "rm -f /etc/apt/sources.list.d/*; echo 'deb [signed-by=/key.asc] http://apt.test test main' >/etc/apt/sources.list";

/// Adds it to the registry at `https://web.test/npm/`.
pub fn npm(project: &Project, name: &str, version: &str, dependencies: &Value) {
    let mut keys = json!({"name": name, "version": version, "license": "MIT", "dependencies": dependencies});
    project.write("package/package.json", keys.to_string());
    let file = format!("npm/{name}/-/{name}-{version}.tgz");
    let pack = format!("mkdir -p web/npm/{name}/-; tar -czf web/{file} package; sha1sum <web/{file} | cut -c-40");
    keys["dist"] = json!({"tarball": format!("https://web.test/{file}"), "shasum": project.shell(&pack).ok()});
    let path = format!("web/npm/{name}/all.json");
    let mut all: Value =
        serde_json::from_slice(&std::fs::read(project.path(&path)).unwrap_or_default()).unwrap_or_default();
    all["name"] = name.into();
    all["dist-tags"] = json!({"latest": version});
    all["versions"][version] = keys;
    project.write(&path, all.to_string());
}

/// What a colleague gets who has only the Dockerfile, its context and its lock, and an empty store.
#[track_caller]
pub fn build_in_a_clone(project: &mut Project, context: &str) -> super::Outcome {
    project.empty_the_store();
    project.shell(&format!("rm -rf clone; mkdir clone; cp -r Dockerfile Dockerfile.lock* {context} clone; cd clone; $MLIMG build Dockerfile --locked"))
}
