//! Where Python packages come from, and how pins hold.

use serde_json::json;

use crate::support::images::{DEBIAN, Layout};
use crate::support::servers::{Response, Server};
use crate::support::wheels::{Wheel, noise, sdist};
use crate::support::{Project, contains, sha256};

/// Serves `index/NAME/` as the machine's default index.
fn default_index(project: &Project) -> Server {
    let server = Server::folder(project.path("index"));
    project.write("settings.toml", format!("index = \"{}\"", server.url));
    server
}

#[test]
fn pins_hold_until_they_are_upgraded() {
    let mut project = Project::new();
    let server = default_index(&project);
    for name in ["cuda-python", "other", "added"] {
        Wheel::new(name, "12").save_in(&project, &format!("index/{name}"));
    }
    project.manifest(&DEBIAN.folder, "[pip]\npackages = [\"cuda-python\", \"other\"]\n");
    let (digest, lock) = (project.mlimg("build app.toml").ok(), project.read("app.lock"));
    assert!(!lock.contains(&server.host));
    Wheel::new("cuda-python", "13").save_in(&project, "index/cuda-python");
    Wheel::new("other", "13").save_in(&project, "index/other");

    server.requests();
    let respelled = format!(
        "\u{feff}# why\r\n[pip]\r\npackages = [ 'Other', 'CUDA_Python' ]\r\n[base]\r\nimage = 'oci:{}'\r\n",
        DEBIAN.folder.display()
    );
    project.write("app.toml", respelled);
    project.mlimg("lock app.toml --check").ok();
    assert_eq!(project.mlimg("lock app.toml").ok(), "");
    assert_eq!((project.mlimg("build app.lock").ok(), project.read("app.lock")), (digest.clone(), lock));
    assert!(server.requests().is_empty());

    project.manifest(&DEBIAN.folder, "[pip]\npackages = [\"cuda-python\", \"other\", \"added\"]\n");
    project.mlimg("lock app.toml --check").exits(1);
    project.mlimg("build app.lock").exits(2).says(&["stale", "mlimg lock app.toml"]);
    project.mlimg("build app.toml --locked").exits(2);
    project.shell("cp app.lock old.lock").ok();
    assert_eq!(project.mlimg("lock app.toml").ok(), "+ pip added 12");
    assert_eq!(project.mlimg("lock app.toml --upgrade other").ok(), "~ pip other 12 -> 13");
    assert_eq!(project.mlimg("lock --upgrade app.toml").ok(), "~ pip cuda-python 12 -> 13");

    // With no manifest, on another machine whose index is elsewhere.
    project.shell("rm app.toml").ok();
    project.empty_the_store();
    let _elsewhere = default_index(&project);
    project.mlimg("build old.lock --offline").exits(1).says(&["--offline"]);
    assert_eq!(project.mlimg("build old.lock").ok(), digest);
}

#[test]
fn a_stub_names_the_real_index_and_a_bound_index_serves_only_its_packages() {
    let project = Project::new();
    let (_default, real) = (default_index(&project), Server::folder(project.path("real")));
    let stub = "[build-system]\nrequires = ['wheel-stub']\nbuild-backend = 'wheel_stub.buildapi'\n[tool.wheel_stub]\nindex_url = 'https://wheels.example/'";
    sdist(
        &project,
        "index/trt-libs",
        "trt_libs-10",
        &[("PKG-INFO", "Metadata-Version: 2.3\nName: trt-libs\n"), ("pyproject.toml", stub)],
    );
    Wheel::new("trt-libs", "10").requires("helper").save_in(&project, "real/trt-libs");
    Wheel::new("helper", "1").save_in(&project, "index/helper");
    Wheel::new("helper", "666").save_in(&project, "real/helper");
    project.manifest(&DEBIAN.folder, "[pip]\npackages = [\"trt-libs\"]\n");
    let remedy = "[[pip.extra-index]]\nurl = \"https://wheels.example/\"\npackages = [\"trt-libs\"]";
    project.mlimg("lock app.toml").exits(1).says(&["placeholder", &remedy.replace('\n', "\n    ")]);

    project.write("app.toml", project.read("app.toml") + remedy);
    project.write(
        "settings.toml",
        format!("{}\n[mirrors]\n\"https://wheels.example\" = \"{}\"", project.read("settings.toml"), real.url),
    );
    project.mlimg("build app.toml --verify").exits(0).says(&["+ pip helper 1\n"]);
    contains(&project.read("app.lock"), &["index = \"https://wheels.example/\""]);
    assert!(real.requests().iter().all(|request| request.path.starts_with("/trt-libs/")));
}

#[test]
fn a_login_reaches_its_index_and_nothing_else() {
    let mut project = Project::with_empty_store();
    Wheel::new("private", "1").save_in(&project, "index/private");
    let folder = project.path("index");
    let server = Server::start(move |request| match request.header("authorization") {
        // me:s3cret
        "Basic bWU6czNjcmV0" => Response::file(&folder.join(&request.path[1..]), request),
        _ => Response::new(401, ""),
    });
    project.write("requirements.txt", format!("--index-url http://me:${{TOKEN}}@{}\nprivate", server.host));
    project.manifest(&DEBIAN.folder, "[pip]\nrequirements = [\"requirements.txt\"]");
    project.mlimg("lock app.toml").exits(1).says(&["401", ".netrc"]);
    project.variables.push(("TOKEN", "s3cret".into()));
    let built = project.mlimg("build app.toml --verbose -o oci:out").exits(0);
    let embedded = Layout::read(&project.path("out")).entries(0).remove("usr/share/mlimg/lock.toml").unwrap().content;
    for text in [built.stderr, project.read("app.lock"), String::from_utf8(embedded).unwrap()] {
        assert!(text.contains("private") && !text.contains("s3cret"));
    }

    project.shell("rm app.toml").ok();
    project.empty_the_store();
    project.write("netrc", "machine 127.0.0.1 login me password s3cret");
    project.variables = vec![("NETRC", project.path("netrc").display().to_string())];
    assert_eq!(project.mlimg("build app.lock").ok(), built.stdout);
}

#[test]
fn requirements_files_are_read_as_people_write_them() {
    let project = Project::new();
    for (name, version) in [("a", "1"), ("a", "2"), ("b", "1"), ("c", "1"), ("d", "1"), ("e", "1")] {
        Wheel::new(name, version)
            .header("Provides-Extra: more")
            .requires("e; extra == 'more'")
            .save_in(&project, "deps/my wheels");
    }
    let hash = sha256(&std::fs::read(project.path("deps/my wheels/b-1-py3-none-any.whl")).unwrap());
    let main = "# top\r\n--no-index\r\n-f \"my wheels\"\r\n-r sub\\more.txt\r\n-cpins.txt\r\n\r\nA  # why\r\n\
        absent ; sys_platform == 'win32'\r\n./my wheels/d-1-py3-none-any.whl\r\n";
    let utf16: Vec<_> = [0xFEFF].into_iter().chain(main.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    project.write("deps/main.txt", utf16);
    project.write("deps/pins.txt", "a<2\nunused==9");
    let more = |hash: &str| {
        format!(
            "b==1 \\\n    --hash=sha256:{} \\\n    --hash=sha256:{hash}\n    # via x\nc[more]; python_version >= '3'",
            sha256(b"")
        )
    };
    project.write("deps/sub/more.txt", more(&hash));
    project.manifest(&DEBIAN.folder, "[pip]\nrequirements = [\"deps/main.txt\"]");
    let locked = project.mlimg("lock app.toml").ok();
    assert_eq!(
        locked.lines().skip(1).collect::<Vec<_>>(),
        ["+ pip a 1", "+ pip b 1", "+ pip c 1", "+ pip d 1", "+ pip e 1"]
    );

    project.write("deps/sub/more.txt", more(&sha256(b"other")));
    project.mlimg("lock app.toml").exits(1).says(&["files of b have none of the hashes"]);
    for (content, complaint) in
        [("b\nb >>= 1", "more.txt:2"), ("-r ../main.txt", "includes itself"), ("--no-such", "--no-such")]
    {
        project.write("deps/sub/more.txt", content);
        project.mlimg("lock app.toml").exits(2).says(&[complaint]);
    }
}

#[test]
fn dates_yanks_and_pythons_rule_files_out() {
    let project = Project::new();
    let row = |version: &str, more: serde_json::Value| {
        let wheel = Wheel::new("dated", version);
        wheel.save_in(&project, "index/files");
        let mut row =
            json!({"url": format!("../files/{}", wheel.file_name()), "upload-time": "2025-02-19T23:00:00.5Z"});
        row.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        row
    };
    let rows = [
        row("1", json!({})),
        row("2", json!({"yanked": "bad"})),
        row("3", json!({"requires-python": ">=4"})),
        row("4", json!({"upload-time": "2025-02-20T00:00:01Z"})),
    ];
    let (page, folder) = (json!({"files": rows}).to_string(), project.path("index"));
    let server = Server::start(move |request| match request.path.as_str() {
        "/dated/" => Response::new(200, page.clone()),
        path => Response::file(&folder.join(&path[1..]), request),
    });
    Wheel::new("undated", "1").save_in(&project, "index/undated");
    project.manifest(
        &DEBIAN.folder,
        &format!("[pip]\nindex = \"{}\"\npackages = [\"dated\", \"undated\"]\nexclude-newer = 2025-02-19", server.url),
    );
    project.mlimg("lock app.toml").exits(0).says(&["+ pip dated 1", "no date: undated"]);
    contains(&project.read("app.lock"), &["undated = [\"undated\"]"]);
}

#[test]
fn versions_that_lose_are_not_downloaded_and_a_wrong_sidecar_is_corrected() {
    let project = Project::new();
    Wheel::new("big", "2").requires("absent").file("big/data", noise(3, 3 << 20)).save_in(&project, "index/big");
    Wheel::new("big", "1").requires("liar").save_in(&project, "index/big");
    Wheel::new("liar", "1").requires("unsaid").save_in(&project, "index/files");
    Wheel::new("unsaid", "1").save_in(&project, "index/unsaid");
    project.write("index/files/liar-1-py3-none-any.whl.metadata", "Name: liar\nVersion: 1\n");
    project.write("index/liar", "<a href='/files/liar-1-py3-none-any.whl' data-core-metadata='true'>x</a>");
    // `liar/` is asked for, and is a file here.
    let folder = project.path("index");
    let server = Server::start(move |request| Response::file(&folder.join(request.path.trim_matches('/')), request));
    project.manifest(&DEBIAN.folder, &format!("[pip]\nindex = \"{}\"\npackages = [\"big\"]", server.url));
    project.mlimg("lock app.toml").exits(0).says(&["+ pip big 1", "+ pip unsaid 1"]);
    let requests = server.requests();
    assert!(requests.iter().any(|request| request.path.ends_with(".metadata")));
    let of_big: Vec<_> = requests.iter().filter(|request| request.path.contains("big-2")).collect();
    assert!(!of_big.is_empty() && of_big.iter().all(|request| !request.header("range").is_empty()), "{of_big:?}");
}

#[test]
fn a_lock_never_builds_with_other_bytes() {
    let mut project = Project::new();
    let _server = default_index(&project);
    Wheel::new("remote", "1").save_in(&project, "index/remote");
    project.manifest(&DEBIAN.folder, "[pip]\npackages = [\"remote\"]");
    project.mlimg("lock app.toml").ok();
    Wheel::new("remote", "1").file("remote/added.py", "").save_in(&project, "index/remote");
    project.empty_the_store();
    project.mlimg("build app.lock").exits(1).says(&["remote 1", "the server sent sha256:"]);
}
