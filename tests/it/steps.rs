//! `[[step]]`.

use crate::need;
use crate::support::debs::{deb, flat, publish};
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::Server;
use crate::support::wheels::Wheel;
use crate::support::{Project, contains};

/// The comment keeps tests that share a store from sharing results.
fn step(project: &Project, name: &str, run: &str, rest: &str) -> String {
    format!("[[step]]\nname = \"{name}\"\nrun = '''\n# {}\n{run}\n'''\n{rest}\n", project.path("").display())
}

#[test]
fn a_step_becomes_a_layer_without_its_tools_or_its_source() {
    need!("dpkg-scanpackages", "gpg");
    let mut project = Project::new();
    deb(
        &project,
        "maker",
        "1",
        "",
        "mkdir -p usr/bin; echo 'echo from-apt' >usr/bin/maker; chmod +x usr/bin/maker",
        "",
    );
    publish(&project);
    let server = Server::folder(project.path("repo"));
    let tool = Wheel::new("helper", "1").file("helper/__init__.py", "def main(): print('from-pip')");
    tool.file("helper-1.dist-info/entry_points.txt", "[console_scripts]\nhelper = helper:main").save(&project);
    project.write("code/input", "from-source\n");
    project.variables.push(("FROM_HOST", "leaked".into()));
    let run = "echo scratch >>input; rm /etc/issue; useradd -u 1000 taken\n(maker; helper; head -1 input; echo $PWD $GREETING $FROM_HOST) | tee /opt/made";
    let rest = "sources = [\"code\"]\napt = [\"maker\"]\npip = [\"helper\"]\nenv = { GREETING = \"${LANG}\" }";
    let apt = flat(&server, "");
    let second = step(&project, "look", "cp input /opt/input; ! command -v maker helper", "sources = [\"code\"]");
    project.pip(
        &DEBIAN.folder,
        &format!(
            "[source.code]\npath = \"code\"\n[user]\nname = \"me\"\n{apt}\n{}{second}",
            step(&project, "make", run, rest)
        ),
    );
    project.mlimg("build app.toml --check --verify").exits(0).says(&[
        "+ tool make/maker 1",
        "+ tool make/helper 1",
        "  | from-pip",
    ]);
    assert_eq!(
        project.inside("cat /opt/made /opt/input; id -un; grep -c :1000: /etc/passwd; ls -d /etc/issue /src /mlimg-build /usr/bin/maker || true"),
        "from-apt\nfrom-pip\nfrom-source\n/src/code C.UTF-8\nfrom-source\nme\n1"
    );
}

#[test]
fn outputs_reach_the_image_only_through_copies() {
    let project = Project::new();
    let run = "mkdir -p 'out dir' /opt/tool; echo a >'out dir/a.txt'; echo b >/opt/tool/b; echo c >/opt/junk";
    let copies = "[[copy]]\nfrom = \"step:make/out dir/a.txt\"\nto = \"/srv/\"\n[[copy]]\nfrom = \"step:make/opt/tool\"\nto = \"/srv/tool\"";
    let make = step(&project, "make", run, "workdir = \"/tmp\"\noutputs = [\"out dir/*.txt\", \"/opt/tool\"]");
    project.manifest(&DEBIAN.folder, &(make + copies));
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside("cat /srv/a.txt /srv/tool/b; ls /opt"), "a\nb");
    project.manifest(&DEBIAN.folder, &step(&project, "make", ":", "outputs = [\"$(touch x) *.o\"]"));
    project.mlimg("build app.toml").exits(1).says(&["nothing in / matches `$(touch x) *.o` in `outputs`"]);
}

#[test]
fn a_failure_says_what_and_where_and_the_next_build_starts_there() {
    let project = Project::new();
    let manifest = |run: &str, rest: &str| {
        project.manifest(
            &DEBIAN.folder,
            &(step(&project, "first", "touch /first", "") + &step(&project, "second", run, rest)),
        );
    };
    manifest(
        "seq 100\npython3 -c 'import urllib.request as r; r.urlopen(\"http://weights.invalid\")' | cat\ntouch /after",
        "",
    );
    let failed = project.mlimg("build app.toml --quiet").exits(1);
    let failed = failed.says(&[
        "the step second failed with exit code 1",
        "seq 100",
        "URLError",
        "tried to reach the network",
        "--debug-shell",
    ]);
    let log = failed.stderr.lines().find_map(|line| line.trim().strip_prefix("Its log is ")).unwrap();
    assert!(std::fs::read_to_string(log).unwrap().starts_with("1\n2\n"));

    manifest("sleep 600", "timeout = 1");
    project.mlimg("build app.toml").exits(1).says(&["The step first has run before", "ran out of time after 1 s"]);
    manifest("echo evidence >left; false", "");
    let debugged = project.shell("echo 'cat left /first; exit 0' | $MLIMG build app.toml --debug-shell");
    debugged.exits(1).says(&["failed: false", "This shell is where it stopped", "evidence\n"]);
    manifest(":", "disk = \"1000000TiB\"");
    project.write("app.toml", project.read("app.toml").replace("touch /first", "touch /other"));
    let refused = project.mlimg("build app.toml").exits(3).says(&["the step second needs", "MLIMG_CACHE_DIR"]);
    assert!(!refused.stderr.contains("Running the step"));
}

#[test]
fn a_steps_cache_lasts_between_builds_but_not_into_a_check() {
    let project = Project::new();
    let name = format!("[image]\nname = \"cache-{}\"\n", std::process::id());
    for round in ["1", "2"] {
        let run = format!(
            "echo {round} >>$MLIMG_STEP_CACHE/rounds; cp $MLIMG_STEP_CACHE/rounds /rounds; test -n $CCACHE_DIR"
        );
        project.manifest(&DEBIAN.folder, &(name.clone() + &step(&project, "count", &run, "cache = true")));
        project.mlimg("build app.toml").ok();
    }
    assert_eq!(project.inside("cat /rounds"), "1\n2");
    project.mlimg("build app.lock --check").exits(1).says(&["step count:", "/rounds (content)", "- 1"]);
}

#[test]
fn a_built_wheel_must_fit_the_image_and_mending_that_reruns_nothing() {
    let project = Project::new();
    Wheel::new("engine", "2").requires("typeguard>=4").requires("blinker>=99").save_in(&project, "code");
    Wheel::new("engine", "1").save(&project);
    Wheel::new("typeguard", "4").save(&project);
    Wheel::new("harness", "1").requires("engine").save(&project);
    let manifest = |pip: &str, provides: &str| {
        let make = step(&project, "make", ":", &format!("sources = [\"code\"]\nwheels = [\"*.whl\"]\n{provides}"));
        project.pip(&DEBIAN.folder, &format!("{pip}\n[source.code]\npath = \"code\"\n{make}"));
    };
    manifest("", "");
    project.mlimg("build app.toml").exits(1).says(&[
        "engine needs typeguard>=4, but the image has none",
        "blinker>=99",
        "`late = [",
    ]);
    let pip = "late = [\"typeguard\", \"harness\"]\noverride = [\"blinker\"]";
    manifest(pip, "");
    project.mlimg("build app.toml").exits(1).says(&["has run before", "add `provides = [\"engine==2\"]`"]);
    manifest(pip, "provides = [\"engine==3\"]");
    project.mlimg("build app.toml").exits(1).says(&["has run before", "is to provide engine==3"]);
    manifest(pip, "provides = [\"engine==2\"]");
    project.mlimg("build app.toml --verify").exits(0).says(&["has run before"]);
    assert_eq!(project.inside("python3 -c 'import engine, harness, typeguard; print(engine.VERSION)'"), "2");
}

#[test]
fn steps_and_copies_count_against_the_layer_budget_at_lock_time() {
    let project = Project::new();
    let steps = ["a", "b"].map(|name| step(&project, name, ":", "")).concat();
    project.manifest(&DEBIAN.folder, &format!("[image]\nmax-layers = 5\n{steps}"));
    contains(&project.mlimg("lock app.toml").exits(1).stderr, &["needs 6 layers"]);
}

#[test]
fn an_ordinary_user_gets_roots_digest() {
    need!("root", "newuidmap");
    let project = Project::new();
    project.write("code/file", "text");
    project.shell(&format!("cp -r '{}' base; chmod -R a+rX base code", DEBIAN.folder.display())).ok();
    let make = step(&project, "make", "cp -a . /opt/code; chown 7:7 /opt/code/file", "sources = [\"code\"]");
    project.manifest(&project.path("base"), &format!("[source.code]\npath = \"code\"\n{make}"));
    let digest = project.mlimg("build app.toml").ok();
    project.as_ordinary_user(false, "$MLIMG build ../app.lock").exits(3).says(&["the step make"]);
    assert_eq!(project.as_ordinary_user(true, "umask 077; $MLIMG build ../app.lock").ok(), digest);
}

#[test]
fn a_base_that_claims_anothers_diff_ids_gets_none_of_its_results() {
    let project = Project::new();
    let mut claimed = None;
    for content in ["honest", "forged"] {
        let mut base = Layout::debian(&project).layer(Files::new().file("input", content));
        base.config["rootfs"] = claimed.get_or_insert(base.config["rootfs"].clone()).clone();
        project.manifest(&base.save(), &step(&project, "copy", "cp /input /output", ""));
        project.shell("rm -f app.lock; $MLIMG build app.toml").ok();
        assert_eq!(project.inside("cat /output"), content);
    }
}
