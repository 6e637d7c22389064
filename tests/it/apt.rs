//! Debian packages, through the real apt and dpkg.

use crate::need;
use crate::support::debs::{deb, flat, publish};
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::Server;
use crate::support::{Project, contains};

#[test]
fn scripts_and_triggers_run_offline_and_leave_no_traces() {
    need!("dpkg-scanpackages", "gpg", "gcc");
    let (project, listener) = (Project::new(), Server::folder("/nonexistent".into()));
    let fill = "mkdir -p lib/blas; echo 'int f;' | gcc -shared -xc - -Wl,-soname,libblas.so.3 -o lib/blas/libblas.so.3
        echo 'activate-noawait ldconfig' >DEBIAN/triggers";
    let postinst = format!(
        "update-alternatives --install /usr/lib/libblas.so.3 libblas.so.3 /usr/lib/blas/libblas.so.3 10
        date >/var/log/blas.log; date >/tmp/left; : >>/etc/debian_version; touch /home/own/added
        mkdir -p /etc/ssh; date >/etc/ssh/ssh_host_rsa_key; date >/etc/machine-id; mv /opt/old /opt/new
        python3 -c 'import urllib.request as r; r.urlopen(\"{}\")' 2>/dev/null || true
        if /usr/sbin/policy-rc.d; then exit 1; fi",
        listener.url
    );
    deb(&project, "blas", "1", "Pre-Depends: early\n", fill, &format!("test -e /etc/early\n{postinst}"));
    deb(&project, "early", "1", "", "", "touch /etc/early");
    publish(&project);
    let server = Server::folder(project.path("repo"));
    let base =
        Layout::debian(&project).layer(Files::new().folder("home/own", 0o700, 1234).file("opt/old/file", "")).save();
    project.manifest(&base, &flat(&server, "packages = [\"blas\"]"));
    project.mlimg("build app.toml --verify --check -o oci:out").ok();
    contains(&project.read("app.lock"), &["required-by = [\"blas\"]"]);
    assert!(listener.requests().is_empty());
    contains(
        &project.inside("readlink -f /usr/lib/libblas.so.3; ldconfig -p; ls /opt/*"),
        &["/usr/lib/blas/libblas.so.3\n", "libblas.so.3 (libc6"],
    );

    let layer = Layout::read(&project.path("out")).entries(1);
    for path in ["usr/lib/blas/libblas.so.3", "etc/ld.so.cache", "opt/.wh.old", "opt/new/file"] {
        assert!(layer.contains_key(path), "{path}");
    }
    assert_eq!(
        (layer["home/own"].mode, layer["home/own"].uid, layer["etc/machine-id"].content.len()),
        (0o700, 1234, 0)
    );
    assert!(layer["etc/alternatives/libblas.so.3"].kind.is_symlink());
    let traces = [
        "lib",
        "dev",
        "proc",
        "sys",
        "tmp",
        "var/log",
        "var/cache",
        "etc/debian_version",
        "etc/hosts",
        "etc/resolv",
        "etc/ssh/",
        "usr/sbin",
    ];
    let found: Vec<_> = layer
        .keys()
        .filter(|path| traces.iter().any(|trace| path.starts_with(trace)) || path.ends_with("-old"))
        .collect();
    assert!(found.is_empty(), "{found:?}");
}

#[test]
fn the_day_is_taken_out_of_shadow_and_random_files_are_named() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    let postinst =
        "env -u SOURCE_DATE_EPOCH useradd --system service; head -c 16 /dev/urandom >/etc/seed; date +%N >/etc/stamp";
    deb(&project, "untidy", "1", "", "", postinst);
    publish(&project);
    let server = Server::folder(project.path("repo"));
    project.manifest(&DEBIAN.folder, &flat(&server, "packages = [\"untidy\"]"));
    project.mlimg("build app.toml").ok();
    contains(&project.inside("grep service /etc/shadow"), &[":10957:"]);
    let checked = project.mlimg("build app.lock --check").exits(1).says(&["/etc/seed", "/etc/stamp"]);
    assert!(!checked.stderr.split("These files differ").last().unwrap().contains("/etc/shadow"));
}

#[test]
fn versions_go_down_holds_stay_and_globs_remove() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    for (name, version) in
        [("nccl", "1.0+cuda12"), ("nccl", "2"), ("libnvinfer10", "1"), ("libnvinfer-dev", "1"), ("tool", "1")]
    {
        deb(&project, name, version, "", "", "");
    }
    deb(&project, "needy", "1", "Depends: nccl (<< 2)\n", "", "");
    publish(&project);
    let server = Server::folder(project.path("repo"));
    project.manifest(&DEBIAN.folder, &flat(&server, "packages = [\"nccl\", \"libnvinfer10\", \"libnvinfer-dev\"]"));
    project.mlimg("build app.toml -o oci:base").ok();
    deb(&project, "libnvinfer10", "2", "", "", "");
    deb(&project, "newer", "1", "Depends: libnvinfer10 (>= 2)\n", "", "");
    deb(&project, "rival", "1", "Conflicts: libnvinfer10\n", "", "");
    publish(&project);
    let status = project.inside("echo nccl hold | dpkg --set-selections; cat /var/lib/dpkg/status") + "\n";
    let base = Layout::read(&project.path("base")).layer(Files::new().file("var/lib/dpkg/status", status)).save();

    project.manifest(&base, &flat(&server, "packages = [\"needy\"]"));
    project.mlimg("lock app.toml").exits(1).says(&["needy", "nccl"]);
    for (wanted, complaint) in
        [("'libnvinfer10=1', 'newer'", "libnvinfer10"), ("'libnvinfer10', 'rival'", "would remove libnvinfer10")]
    {
        project.manifest(&base, &flat(&server, &format!("packages = [{wanted}]")));
        project.mlimg("lock app.toml").exits(1).says(&[complaint]);
    }
    project.manifest(&base, &flat(&server, "packages = [\"nccl=7\"]"));
    project.mlimg("lock app.toml").exits(1).says(&["Version '7' for 'nccl' was not found"]);
    project.manifest(&base, &flat(&server, "packages = [\"nccl=1.0+cuda12\", \"tool\"]\nremove = [\"libnvinfer*\"]"));
    project
        .mlimg("build app.toml --verify")
        .exits(0)
        .says(&["1.0+cuda12 (the base has 2)", "removed (the base has 1)"]);
    assert_eq!(
        project.inside("ls /usr/share/nccl; apt-mark showhold; ls /usr/share | grep -c nvinfer || true"),
        "1.0+cuda12\nnccl\n0"
    );

    deb(&project, "tool", "2", "", "", "");
    publish(&project);
    project.manifest(
        &base,
        &flat(&server, "packages = [\"nccl=1.0+cuda12\", \"tool\", \"needy\"]\nremove = [\"libnvinfer*\"]"),
    );
    assert_eq!(project.mlimg("lock app.toml").ok(), "+ apt needy 1");
    assert_eq!(project.mlimg("lock app.toml --upgrade tool").ok(), "~ apt tool 1 -> 2");
}

#[test]
fn a_repository_must_be_signed_by_its_pinned_key() {
    need!("dpkg-scanpackages", "gpg");
    let (project, stranger) = (Project::new(), Project::new());
    for project in [&project, &stranger] {
        deb(project, "tool", "1", "", "", "");
        deb(project, "second", "1", "", "", "");
        publish(project);
    }
    let server = Server::folder(project.path(""));
    let manifest = |packages: &str| {
        let repository = format!("url = \"{0}/repo\"\nsuite = \"test\"\nkey = \"{0}/served.asc\"", server.url);
        project.manifest(
            &DEBIAN.folder,
            &format!("[apt]\nbase-sources = false\npackages = [{packages}]\n[[apt.repository]]\n{repository}"),
        );
    };
    manifest("\"tool\"");
    project.write("served.asc", stranger.read("key.asc"));
    project.mlimg("lock app.toml").exits(1).says(&["NO_PUBKEY", &format!("{}/repo", server.url)]);
    project.write("served.asc", project.read("key.asc"));
    project.mlimg("lock app.toml").exits(0).says(&["+ apt tool 1"]);
    project.write("served.asc", stranger.read("key.asc"));
    manifest("\"tool\", \"second\"");
    project.mlimg("lock app.toml").exits(1).says(&["not the one that was locked"]);

    project.write(
        "app.toml",
        format!(
            "[base]\nbootstrap = true\nsuite = \"test\"\nmirror = \"{}/repo\"\nkeyring = \"served.asc\"",
            server.url
        ),
    );
    project.mlimg("lock app.toml").exits(1).says(&["signature is not good"]);
}

#[test]
fn a_dropped_version_comes_from_the_snapshot_service() {
    need!("dpkg-scanpackages", "gpg");
    let mut project = Project::new();
    deb(&project, "tool", "1", "", "", "");
    publish(&project);
    let server = Server::folder(project.path(""));
    let key = "usr/share/keyrings/debian-archive-test.asc";
    let source = format!("deb [signed-by=/{key}] http://archive.example/debian test main");
    let files = Files::new().file(key, project.read("key.asc")).file("etc/apt/sources.list", source);
    project.manifest(&Layout::debian(&project).layer(files).save(), "[apt]\npackages = [\"tool\"]");
    project.write(
        "settings.toml",
        format!("[archives]\ndebian = \"{0}/repo\"\n[snapshots]\ndebian = \"{0}/past\"", server.url),
    );
    let (digest, lock) = (project.mlimg("build app.toml").ok(), project.read("app.lock"));
    assert!(lock.contains("from = \"debian\"") && !lock.contains("http"));

    let time = lock.parse::<toml::Table>().unwrap()["apt"]["snapshot"].as_str().unwrap().to_owned();
    project.shell("mv repo dropped").ok();
    project.empty_the_store();
    project.mlimg("build app.lock").exits(1).says(&["tool 1", "404", "mlimg lock MANIFEST --upgrade tool"]);
    project.shell(&format!("mkdir past; mv dropped past/{time}")).ok();
    assert_eq!(project.mlimg("build app.lock").ok(), digest);
}

#[test]
fn a_failing_script_is_shown_and_no_lock_is_written() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    deb(&project, "broken", "1", "", "", "echo the reason; exit 1");
    publish(&project);
    let server = Server::folder(project.path("repo"));
    project.manifest(&DEBIAN.folder, &flat(&server, "packages = [\"broken\"]"));
    project.mlimg("lock app.toml").exits(1).says(&["dpkg failed", "the reason"]);
    assert!(!project.path("app.lock").exists());
}

#[test]
fn real_packages_that_are_known_to_vary_come_out_the_same() {
    let project = Project::new();
    let packages = "[\"git-lfs\", \"openssh-server\", \"fontconfig\", \"python3-yaml\"]";
    project.manifest(&DEBIAN.folder, &format!("[apt]\npackages = {packages}\n[user]\nname = \"dev\"\nsudo = true"));
    project.mlimg("build app.toml --verify --check").ok();
    assert_eq!(
        project.inside("sudo id -u; git config filter.lfs.required; ls /etc/ssh | grep -c host_ || true"),
        "0\ntrue\n0"
    );
}
