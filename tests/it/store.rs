//! The store under damage, kills, a full disk and company.

use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::{Registry, Server};
use crate::support::wheels::{Wheel, noise};
use crate::support::{MLIMG, Project, sha256};

/// A small image from a base and a download, and its digest. Nothing has to run in it.
fn small() -> (Project, Server, String) {
    let project = Project::with_empty_store();
    project.write("web/data.tar.gz", Files::new().file("data", noise(1, 4 << 20)).gzip());
    let server = Server::folder(project.path("web"));
    let base = Layout::empty(&project).layer(Files::new().file("base", noise(2, 4 << 20))).save();
    project.manifest(
        &base,
        &format!("[source.a]\nurl = \"{}/data.tar.gz\"\n[[copy]]\nfrom = \"source:a\"\nto = \"/a\"", server.url),
    );
    let digest = project.mlimg("build app.toml").ok();
    (project, server, digest)
}

#[test]
fn damaged_blobs_are_noticed_and_fetched_again() {
    let (project, _server, digest) = small();
    let damage = "for blob in $(find store/blobs -size +1M); do chmod u+w $blob; printf damage | dd of=$blob bs=1 seek=999 conv=notrunc; done";
    project.shell(&format!("{damage}; rm store/memo/image-* store/memo/copy-*")).ok();
    assert_eq!(project.mlimg("build app.lock").exits(0).says(&["damaged copies"]).stdout, digest);
    project.shell(damage).ok();
    let download = sha256(&std::fs::read(project.path("web/data.tar.gz")).unwrap());
    project.mlimg("cache check").exits(1).says(&[&download]);
    assert_eq!(project.mlimg("build app.lock").ok(), digest);
    project.mlimg("cache check").exits(0);
}

#[test]
fn pruning_keeps_named_images_and_disturbs_none_of_eight_builds() {
    let (project, _server, digest) = small();
    let blobs = || project.shell("ls store/blobs | wc -l").ok();
    let before = blobs();
    project.mlimg("cache prune").ok();
    assert_eq!(blobs(), before);
    project.mlimg("cache prune --keep-days 0").ok();
    assert_eq!(blobs(), "5", "a manifest, a config and three layers");
    project.mlimg("diff app app").ok();
    let crowd =
        "for n in 1 2 3 4 5 6 7 8; do $MLIMG build app.lock -o oci:out:$n & $MLIMG cache prune --all >&2 & done; wait";
    assert_eq!(project.shell(crowd).ok(), vec![digest; 8].join("\n"));
    project.mlimg("cache prune --all").ok();
    project.mlimg("cache info").exits(0).says(&["downloads and layers"]);
    assert_eq!(blobs(), "0");
}

/// Kills a lock, fetch, build and push at `KILLS` seeded points, each time after `reset`.
fn survives_kills(project: &mut Project, digest: &str, reset: impl Fn(&mut Project, usize)) {
    let setting = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let (registry, mut whole) = (Registry::start(project, None), Duration::ZERO);
    for (round, chance) in noise(setting("FUZZ_SEED", 1), setting("KILLS", 4) as usize + 1).into_iter().enumerate() {
        reset(project, round);
        project.shell("rm -f app.lock").ok();
        let command = format!("build app.toml --push {}/app{round}", registry.host);
        // The first round finds how long it takes.
        if round > 0 {
            let mut run = project
                .command(MLIMG)
                .args(command.split(' '))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(whole * u32::from(chance) / 256);
            run.kill().unwrap();
            run.wait().unwrap();
        }
        let started = Instant::now();
        assert_eq!(project.mlimg(&command).ok(), digest);
        whole = if round == 0 { started.elapsed() } else { whole };
        let processes = "ls -l /proc/[0-9]*/cwd /proc/[0-9]*/fd 2>/dev/null | grep \"$PWD/store\" || :";
        let left = format!(
            "$MLIMG cache check >&2; find store/tmp store/partial -mindepth 1; {processes}; ! grep $PWD /proc/mounts"
        );
        assert_eq!(project.shell(&left).ok(), "", "after kill {round}");
    }
}

#[test]
fn after_a_kill_at_any_point_the_next_run_gives_the_right_digest() {
    need!("docker-registry");
    let (mut project, _server, digest) = small();
    survives_kills(&mut project, &digest, |project, _| project.empty_the_store());
}

#[test]
fn a_kill_leaves_nothing_of_the_sandbox() {
    need!("docker-registry");
    let mut project = Project::with_empty_store();
    Wheel::new("a", "1").save(&project);
    project.pip(&DEBIAN.folder, "packages = [\"a\"]\n[[step]]\nname = \"a\"\nrun = \"sleep 0.3; touch /made\"");
    let digest = project.mlimg("build app.toml").ok();
    survives_kills(&mut project, &digest, |project, round| {
        let unpacked = if round % 4 == 0 { "store/unpacked" } else { "" };
        project.shell(&format!("find store/memo -type f ! -name 'listing-*' -delete; rm -rf {unpacked}")).ok();
    });
}

#[test]
fn a_file_system_that_states_no_size_is_not_taken_for_full() {
    need!("root", "busybox");
    let project = Project::on_busybox();
    project.dockerfile("RUN true");
    let script = "mkdir disk; mount -t tmpfs -o size=0 none disk; MLIMG_CACHE_DIR=$PWD/disk $MLIMG build . --no-lock";
    project.write("unlimited.sh", script);
    project.shell("unshare --mount sh -e unlimited.sh").ok();
}

#[test]
fn a_full_disk_is_an_error_that_loses_nothing() {
    need!("root");
    let (project, _server, digest) = small();
    let script = "mkdir disk; mount -t tmpfs -o size=6m none disk; export MLIMG_CACHE_DIR=$PWD/disk
        ! $MLIMG build app.lock -o oci:out; test ! -e out; mount -o remount,size=99m disk; $MLIMG build app.lock";
    project.write("full.sh", script);
    assert_eq!(project.shell("unshare --mount sh -e full.sh").exits(0).says(&["No space left"]).stdout, digest);
}
