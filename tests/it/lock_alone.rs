//! What a Dockerfile's lock carries, what it lists as kept by nobody, and how it merges.

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::servers::{Registry, Response, Server};
use crate::support::upstream::{self, Upstream, build_in_a_clone};
use crate::support::wheels::{Wheel, first, noise, versions};
use crate::support::{Project, contains};

const RANDOM: &str = "$(cat /proc/sys/kernel/random/uuid)";
const GIT: &str = "git -c user.name=t -c user.email=t@example.com";

#[test]
fn a_moving_script_and_random_files_are_carried_and_no_copy_sees_them() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let _upstream = Upstream::start(&project);
    project.write("web/install.sh", "echo one >/version");
    project.write("context/app", "");
    let steps = format!(
        "RUN wget -qO- web.test/install.sh | sh; echo {RANDOM} >/seed; ln /seed /link; mkdir -p /a/{RANDOM}/b\nRUN cp /seed /copy"
    );
    project.dockerfile(&format!("{steps}\nCOPY Dockerfile* /context/"));
    let built = project.mlimg("build Dockerfile").exits(0).says(&["the lock carries", "/link"]);
    assert!(!built.stderr.contains("nobody"), "{}", built.stderr);
    assert_eq!(project.inside("cmp /seed /copy; cmp /seed /link; ls /a | wc -l; ls /context"), "1\nDockerfile");

    project.write("web/install.sh", "echo two >/version");
    assert_eq!(build_in_a_clone(&mut project, "base").ok(), built.stdout);
    project.mlimg("bundle Dockerfile -o app.bundle").ok();
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle app.bundle").ok(), built.stdout);
    project.mlimg("outdated Dockerfile").exits(1).says(&["~ download http://web.test/install.sh"]);
    project.shell("echo >>$(grep -l 'echo one' Dockerfile.lock.files/*)").ok();
    project.mlimg("build Dockerfile --locked").exits(2).says(&["is not as mlimg wrote it"]);
    project.shell("rm -r Dockerfile.lock.files").ok();
    project.mlimg("build Dockerfile --locked").exits(2).says(&["Dockerfile.lock.files is missing", "commit"]);
}

#[test]
fn a_key_an_argument_and_what_needed_a_secret_are_not_carried() {
    need!("busybox");
    let project = Project::on_busybox();
    let _upstream = Upstream::start(&project);
    project.write("web/private", "madeUp1");
    project.write("web/page", "<a href='https://web.test/file?sig=madeUp2madeUp2madeUp2'>");
    project.write("token", "the-value-of-a-secret");
    project.dockerfile(&format!(
        "ARG WORD\nRUN echo \"BEGIN PRIVATE KEY {RANDOM}\" >/key\nRUN echo $WORD {RANDOM} >/word\nRUN wget -q web.test/page\n\
         RUN --mount=type=secret,id=token wget -q web.test/private"
    ));
    let locked = project.mlimg("lock Dockerfile --build-arg WORD=madeUp3-word --secret id=token,src=token").exits(0);
    let listed = locked.stderr.split_once("nobody is known to keep").unwrap().1;
    contains(listed, &["web.test/private", "web.test/page", "the step 1-run", "the step 2-run"]);
    assert_eq!(project.shell("ls Dockerfile.lock.files | grep -v proof || :").ok(), "");
}

#[test]
fn what_nobody_keeps_is_missed_before_the_first_step_and_read_from_a_cache_without_write_access() {
    need!("busybox", "docker-registry");
    let mut project = Project::on_busybox();
    let _upstream = Upstream::start(&project);
    project.write("web/latest", noise(1, 1 << 20));
    project.dockerfile("COPY code /\nRUN echo first-$((6*7))\nRUN wget -q web.test/latest");
    project.write("code", "one");
    project
        .mlimg("lock Dockerfile")
        .exits(0)
        .says(&["http://web.test/latest (1.00 MiB)", "mlimg build Dockerfile --cache"]);
    let registry = Registry::start(&project, None);
    project.mlimg(&format!("build Dockerfile --cache {}/cache", registry.host)).ok();

    project.write("web/latest", noise(2, 1 << 20));
    project.write("code", "two");
    let refused = build_in_a_clone(&mut project, "base code").exits(1).says(&["web.test/latest cannot be had"]);
    assert!(!refused.stderr.contains("first-42"), "{}", refused.stderr);
    let host = registry.host.clone();
    let read_only = Server::start(move |request| match request.method.as_str() {
        "GET" | "HEAD" => Registry::forward(&host, request),
        _ => Response::new(403, ""),
    });
    project.mlimg(&format!("build Dockerfile --locked --cache {}/cache", read_only.host)).ok();
}

#[test]
fn what_an_add_downloads_is_carried_or_listed_and_saved() {
    need!("busybox", "docker-registry");
    let mut project = Project::on_busybox();
    let _upstream = Upstream::start(&project);
    let publish = |project: &Project, seed| {
        project.write("web/large", noise(seed, 1 << 20));
        ["small", "signed"].iter().for_each(|name| project.write(&format!("web/{name}"), format!("{name} {seed}")));
    };
    publish(&project, 1);
    project.dockerfile("ADD http://web.test/small /");
    let digest = project.mlimg("build Dockerfile").ok();
    publish(&project, 2);
    assert_eq!(build_in_a_clone(&mut project, "base").ok(), digest);

    project.dockerfile("ADD http://web.test/large http://me:madeUp@web.test/signed /");
    project.mlimg("lock Dockerfile").exits(0).says(&["web.test/large (1.00 MiB)", "web.test/signed (8 B)"]);
    let registry = Registry::start(&project, None);
    let build = format!("build Dockerfile --locked --cache {}/cache", registry.host);
    let digest = project.mlimg(&build).ok();
    publish(&project, 3);
    project.empty_the_store();
    assert_eq!(project.mlimg(&build).ok(), digest);
}

#[test]
fn a_lock_that_a_tool_writes_from_its_index_is_carried_in_place_of_that_index() {
    let mut project = Project::new();
    let _upstream = Upstream::start(&project);
    project.share_uv(".");
    upstream::wheels(&project, "a", "1");
    // uv writes down each file of the version that it chose, and takes only one.
    let page = project.read("web/simple/a/index.html");
    project.write("web/simple/a/index.html", page.clone() + &page.replace("-py3-none-any.whl", ".tar.gz"));
    project.write(
        "pyproject.toml",
        "[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['a']",
    );
    let sync = "RUN --mount=source=uv,target=/uv /uv sync -q --default-index https://web.test/simple";
    project.write("Dockerfile", format!("FROM oci:{}\nCOPY pyproject.toml /\n{sync}", DEBIAN.folder.display()));
    let built = project.mlimg("build Dockerfile").exits(0).says(&["the lock carries", "/uv.lock"]);
    contains(&project.inside("cat /uv.lock"), &["a-1.tar.gz", "py3-none-any"]);
    project.shell("rm -r web/simple").ok();
    assert_eq!(build_in_a_clone(&mut project, "uv pyproject.toml").ok(), built.stdout);
}

#[test]
fn branches_that_move_different_packages_merge_and_a_conflict_is_mended() {
    need!("git");
    let project = Project::new();
    let _upstream = Upstream::start(&project);
    upstream::wheels(&project, "a b c d", "1");
    let install = "pip install -q --no-cache-dir --break-system-packages -i https://web.test/simple -r /wanted";
    project.write("Dockerfile", format!("FROM oci:{}\nCOPY wanted /\nRUN {install}", DEBIAN.folder.display()));
    let on_branch = |name: &str, from: &str, change: &str| {
        let commit = format!("git add -A wanted Dockerfile*; {GIT} commit -qm a");
        project.shell(&format!("git checkout -qb {name} {from}; {change}; {commit}")).ok()
    };
    project.shell("git init -q").ok();
    on_branch("start", "", "printf 'a\\nb\\n' >wanted; $MLIMG lock Dockerfile");
    on_branch("with-c", "start", "echo c >>wanted; $MLIMG lock Dockerfile");
    on_branch("with-d", "start", "sed -i 1id wanted; $MLIMG lock Dockerfile");
    upstream::wheels(&project, "a b c d", "2");
    assert_eq!(on_branch("new-a", "start", "$MLIMG lock Dockerfile --upgrade a"), "~ pip a 1 -> 2");
    assert_eq!(on_branch("new-b", "start", "sed -i 's/b/b>=2/' wanted; $MLIMG lock Dockerfile"), "~ pip b 1 -> 2");

    project.shell(&format!("{GIT} merge new-a")).ok();
    project.mlimg("build Dockerfile --locked").ok();
    assert_eq!(versions(&project, "a b"), "2 2");

    project.shell(&format!("git checkout -q with-c; {GIT} merge with-d")).exits(1);
    project.mlimg("build Dockerfile --locked").exits(2).says(&["merge conflict", "mlimg lock"]);
    project.mlimg("build Dockerfile").ok();
    assert_eq!(versions(&project, "a b c d"), "1 1 1 1");
}

#[test]
fn a_manifests_lock_merges_unless_the_branches_bear_on_each_other() {
    need!("git");
    let project = Project::new();
    for wheel in first("a b c d e") {
        wheel.save(&project);
    }
    project.pip(&DEBIAN.folder, "requirements = ['wanted']");
    let on_branch = |name: &str, from: &str, change: &str, flags: &str| {
        let commit = format!("git add wanted app.*; {GIT} commit -qm a");
        project.shell(&format!("git checkout -qb {name} {from}; {change}; $MLIMG lock app.toml {flags}; {commit}")).ok()
    };
    project.shell("git init -q").ok();
    on_branch("start", "", "printf 'b\\nc\\nd\\n' >wanted", "");
    on_branch("with-a", "start", "sed -i 1ia wanted", "");
    on_branch("with-e", "start", "echo e >>wanted", "");
    on_branch("narrow", "start", "sed -i 's/c/c<2/' wanted", "");
    ["a", "c", "e"].iter().for_each(|name| Wheel::new(name, "2").save(&project));
    on_branch("new-c", "start", ":", "--upgrade c");

    project.shell(&format!("{GIT} merge with-a; {GIT} merge with-e")).ok();
    project.mlimg("build app.toml --locked").ok();
    assert_eq!(versions(&project, "a c e"), "1 2 1");

    project.shell(&format!("{GIT} merge narrow")).exits(1).says(&["Merge conflict in app.lock"]);
    project.mlimg("build app.lock").exits(2).says(&["merge conflict"]);
    project.mlimg("build app.toml").ok();
    assert_eq!(versions(&project, "a c e"), "1 1 1");
}

#[test]
fn a_quick_step_that_writes_the_time_does_not_pass_for_one_that_repeats() {
    let project = Project::on_busybox();
    project.dockerfile("RUN date +%s >/stamp");
    project.mlimg("lock Dockerfile").exits(0).says(&["carries what one of them wrote: /stamp"]);
}
