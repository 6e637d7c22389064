//! Cache mounts last and travel, and change neither an image nor its lock.

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::servers::Registry;
use crate::support::upstream::{self, Upstream, build_in_a_clone};
use crate::support::wheels::noise;
use crate::support::{Outcome, Project};

/// It goes by times, as make does, and keeps its source's time in a copy.
const MAKE: &str = "COPY src /src\nRUN --mount=type=cache,target=/target cd /src; for f in *; do \
    [ -f /target/$f -a ! $f -nt /target/$f ] || { echo made:$f; cat $f >/target/$f; }; cat /target/$f >>/out; done; \
    cp -p /src/b /copy";

/// The words that follow `made:` in a successful build's output.
#[track_caller]
fn made(build: &Outcome) -> String {
    assert_eq!(build.code, 0, "{}", build.stderr);
    let words = build.stderr.lines().filter_map(|line| line.trim().strip_prefix("| made:"));
    Vec::from_iter(words).join(" ")
}

fn with_sources() -> Project {
    let project = Project::on_busybox();
    ["a", "b", "c"].iter().for_each(|name| project.write(&format!("src/{name}"), name));
    project
}

#[test]
fn only_an_edited_file_is_made_again_and_the_digest_is_that_of_an_empty_cache() {
    need!("busybox");
    let mut project = with_sources();
    project.dockerfile(MAKE);
    assert_eq!(made(&project.mlimg("build Dockerfile")), "a b c");
    for (name, text) in [("b", "x"), ("c", "y"), ("d", "z"), ("b", "b")] {
        project.write(&format!("src/{name}"), text);
        assert_eq!(made(&project.mlimg("build Dockerfile")), name);
    }
    assert_eq!(project.inside("cat /out"), "abyz");
    let checked = project.mlimg("build Dockerfile --check");
    assert_eq!(made(&checked), "a b c d");
    assert_eq!(build_in_a_clone(&mut project, "base src").ok(), checked.stdout);
}

#[test]
fn an_edit_reaches_each_command_that_shares_the_cache() {
    need!("busybox");
    let project = with_sources();
    let stage = |name: &str| {
        let make = format!("[ -f /t/{name} -a ! /src/a -nt /t/{name} ] || cat /src/a >/t/{name}; cat /t/{name} >/out");
        format!("FROM oci:base AS {name}\nRUN --mount=type=cache,target=/t --mount=source=src,target=/src {make}\n")
    };
    project.write("Dockerfile", stage("one") + &stage("two"));
    for text in ["first", "second"] {
        project.write("src/a", text);
        for target in ["one", "two"] {
            project.mlimg(&format!("build Dockerfile --target {target}")).ok();
            assert_eq!(project.inside("cat /out"), text);
        }
    }
}

#[test]
fn a_cache_travels_in_proportion_to_its_change_and_never_with_a_secret() {
    need!("busybox", "docker-registry");
    let mut project = with_sources();
    project.write("src/a", noise(1, 3 << 20));
    project.dockerfile(&MAKE.replace("cat /target/$f >>", "md5sum /target/$f >>"));
    let registry = Registry::start(&project, None);
    let build = format!("build Dockerfile --cache {}/cache", registry.host);
    let stored = |project: &Project| {
        project.shell("du -sm registry* | cut -f1 | sort -n | tail -1").ok().parse::<u64>().unwrap()
    };
    project.shell("mv src/a a; sed -i 's|^COPY src /src|COPY a /src/\\nCOPY src /src|' Dockerfile").ok();
    assert_eq!(made(&project.mlimg(&build)), "a b c");
    let before = stored(&project);
    assert!(before >= 3);
    project.empty_the_store();
    project.write("src/b", "x");
    assert_eq!(made(&project.mlimg(&build)), "b");
    assert!(stored(&project) < before + 2);

    project.write("token", "the-value-of-a-secret");
    project.dockerfile("RUN --mount=type=cache,target=/c --mount=type=secret,id=token cp /run/secrets/token /c");
    project.mlimg(&format!("{build} --secret id=token,src=token")).exits(0).says(&["holds a secret"]);
    project.empty_the_store();
    project.dockerfile("RUN --mount=type=cache,target=/c ls /c >/seen");
    project.mlimg(&build).ok();
    assert_eq!(project.inside("cat /seen"), "");
}

#[test]
fn a_step_gets_what_an_earlier_one_put_into_the_cache_though_that_did_not_run() {
    need!("busybox");
    let project = with_sources();
    let with = |text: &str| {
        let mount = "RUN --mount=type=cache,id=deps,uid=1000,target";
        format!("USER app\n{mount}=/one echo {text} >/one/lib\nCOPY src /src\n{mount}=/two cp /two/lib /tmp")
    };
    for text in ["first", "second", "first"] {
        project.dockerfile(&with(text));
        project.write("src/a", project.read("src/a") + if text == "first" { "+" } else { "" });
        project.mlimg("build Dockerfile --no-lock").ok();
        assert_eq!(project.inside("cat /tmp/lib"), text);
    }
    project.shell("rm -r store/caches/*; echo >src/a").ok();
    project.mlimg("build Dockerfile --no-lock").exits(0).says(&["An earlier step runs again"]);
    assert_eq!(project.inside("cat /tmp/lib"), "first");
}

#[test]
fn a_download_in_a_cache_still_reaches_the_lock_and_a_compilers_cache_stays() {
    need!("busybox");
    let mut project = with_sources();
    let _upstream = Upstream::start(&project);
    ["one", "two"].iter().for_each(|name| project.write(&format!("web/{name}"), name));
    project.dockerfile(
        "COPY wanted /\nRUN --mount=type=cache,target=/c cd /c; for f in $(cat /wanted); do \
         [ -f $f ] || wget -q web.test/$f; cat $f >>/out; done; [ -f ccache/a ] || { echo made:a; mkdir ccache; echo >ccache/a; }",
    );
    project.write("wanted", "one");
    assert_eq!(made(&project.mlimg("build Dockerfile")), "a");
    for (wanted, text) in [("one two", "onetwo"), ("two one", "twoone")] {
        project.shell("rm -r Dockerfile.lock*").ok();
        project.write("wanted", wanted);
        assert_eq!(made(&project.mlimg("build Dockerfile")), "");
        assert_eq!(project.inside("cat /out"), text);
    }
    project.write("web/one", "new");
    project.mlimg("lock Dockerfile --upgrade").ok();
    let digest = project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /out"), "twonew");
    assert_eq!(build_in_a_clone(&mut project, "base wanted").ok(), digest);
}

#[test]
fn uvs_cache_hides_nothing_from_a_lock_and_serves_a_step_that_is_offline() {
    let mut project = Project::new();
    let _upstream = Upstream::start(&project);
    project.share_uv(".");
    upstream::wheels(&project, "a b", "1");
    let uv = "RUN --mount=type=cache,target=/any --mount=source=uv,target=/uv /uv --cache-dir /any pip install -q \
              --python /usr/bin/python3 -i https://web.test/simple";
    let write = |steps: String| project.write("Dockerfile", format!("FROM oci:{}\n{steps}", DEBIAN.folder.display()));
    write(format!("{uv} --target /x a\n{uv} --offline --target /y a"));
    project.mlimg("build Dockerfile").ok();
    write(format!("{uv} --target /x a"));
    project.mlimg("build Dockerfile").ok();
    project.shell("rm -r Dockerfile.lock*").ok();
    write(format!("{uv} --target /x a b"));
    let built = project.mlimg("build Dockerfile").exits(0);
    assert!(!built.stderr.contains("may have hidden"), "{}", built.stderr);
    assert_eq!(build_in_a_clone(&mut project, "uv").ok(), built.stdout);
}

#[test]
fn a_mount_inside_a_cache_shows_and_a_cache_that_spoils_a_proven_step_is_emptied() {
    need!("busybox");
    let project = with_sources();
    let mounts = "RUN --mount=type=cache,target=/c --mount=source=src/a,target=/c/in/a";
    project.dockerfile(&format!("{mounts} cat /c/in/a $(ls /c/other) >/out"));
    let digest = project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /out; test ! -e /c"), "a");
    project.write("other.Dockerfile", format!("FROM oci:base\n{mounts} echo more >/c/other"));
    project.mlimg("build other.Dockerfile").ok();
    project.shell("rm store/memo/step-* store/memo/image-*").ok();
    assert_eq!(project.mlimg("build Dockerfile --locked").exits(0).says(&["so it runs without"]).stdout, digest);
}

#[test]
fn a_folder_that_has_lost_a_file_is_newer_than_what_the_cache_has() {
    need!("busybox");
    let project = with_sources();
    let make = "[ -f /t/list -a ! /src -nt /t/list ] || echo /src/* >/t/list; cat /t/list >/out";
    project.dockerfile(&format!("COPY src /src\nRUN --mount=type=cache,target=/t {make}"));
    project.mlimg("build Dockerfile").ok();
    project.shell("rm src/b").ok();
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /out"), "/src/a /src/c");
}

#[test]
fn a_secret_reaches_no_layer_by_way_of_a_cache() {
    need!("busybox");
    let project = Project::on_busybox();
    project.write("token", "the-value-of-a-secret");
    project.dockerfile(
        "RUN --mount=type=cache,target=/c --mount=type=secret,id=token cp /run/secrets/token /c
RUN --mount=type=cache,target=/c cp /c/token /leak",
    );
    project.mlimg("build Dockerfile --secret id=token,src=token").exits(1).says(&["/leak", "the secret token"]);
}
