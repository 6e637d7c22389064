//! What a lock pins is kept, and is used only for the inputs that it was made from.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::need;
use crate::support::Project;
use crate::support::servers::{Registry, Response, Server, web};

/// It never gives the same answer twice, and each is too long for a lock to carry.
fn moving(project: &Project) -> Server {
    let count = AtomicUsize::new(0);
    web(project, move |_| Response::new(200, count.fetch_add(1, Ordering::Relaxed).to_string() + &"\n".repeat(1 << 18)))
}

#[test]
fn responses_outlast_a_prune_and_a_limit_while_their_lock_is_away() {
    need!("busybox");
    let project = Project::on_busybox();
    let _web = moving(&project);
    // A download that the step left as it is would be kept with the step's result.
    project.dockerfile("RUN wget -qO- web.test/page | md5sum >/sum");
    let digest = project.mlimg("build Dockerfile").ok();
    let away = "mv Dockerfile.lock elsewhere; $MLIMG cache prune --keep-days 0";
    project.shell(away).ok();
    project.write("limited.toml", "store-limit = '1KiB'");
    project.write("other.toml", "base.image = 'oci:base'");
    project.shell("MLIMG_CONFIG=limited.toml $MLIMG build other.toml; mv elsewhere Dockerfile.lock").ok();
    assert_eq!(project.mlimg("build Dockerfile.lock --check").ok(), digest);

    project.shell(&format!("{away} --recordings; mv elsewhere Dockerfile.lock")).ok();
    project.mlimg("build Dockerfile.lock --check").exits(1).says(&["cannot be had"]);
}

#[test]
fn responses_outlast_a_power_cut_just_after_their_lock_is_written() {
    need!("busybox", "root", "mkfs.ext4");
    let project = Project::on_busybox();
    let _web = moving(&project);
    project.dockerfile("RUN wget -qO /page web.test/page");
    // ext4's own way to test that: it stops, and writes neither data nor its journal.
    let cut = "import fcntl, os, struct; fcntl.ioctl(os.open('store', os.O_RDONLY), 0x8004587D, struct.pack('I', 2))";
    project.write(
        "script",
        format!(
            "truncate -s 300M disk; mkfs.ext4 -q disk; mkdir store; mount -o loop disk store; rmdir store/lost+found
            $MLIMG lock Dockerfile >&2; python3 -c \"{cut}\"; umount store; mount -o loop disk store
            $MLIMG run Dockerfile.lock -- cat /page"
        ),
    );
    assert_eq!(project.shell("unshare --mount sh -e script").ok(), "0");
}

#[test]
fn a_kept_layer_is_for_its_own_inputs_alone() {
    need!("busybox");
    let project = Project::on_busybox();
    project.write(
        "lower.toml",
        "base.image = 'oci:base'\n[[copy]]\nfrom = 'code'\nto = '/code'\nlate = true\npin = false",
    );
    let step = "name = 'a'\nnetwork = 'record'\ncommand = ['cp', '/code', '/proc/sys/kernel/random/uuid', '/home']";
    project.write("app.toml", format!("base.manifest = 'lower.toml'\n[[step]]\n{step}"));
    for code in ["one", "two"] {
        project.write("code", code);
        project.mlimg("build app.toml").ok();
        assert_eq!(project.inside("cat /home/code"), code);
    }
}

#[test]
fn a_step_that_gives_other_files_than_were_locked_fails_the_build() {
    need!("busybox");
    let mut project = Project::on_busybox();
    // Both of the lock's runs see the same, as they would see the same day or CPU.
    let step = "name = 'a'\nnetwork = 'record'\ncommand = ['sh', '-c', 'echo $MLIMG_JOBS >/machine']";
    project.write("app.toml", format!("base.image = 'oci:base'\n[[step]]\n{step}"));
    let digest = project.mlimg("build app.toml --jobs 1").ok();
    project.empty_the_store();
    project.mlimg("build app.lock --jobs 2").exits(1).says(&["gave other files than when it was locked"]);
    assert_ne!(project.mlimg("build app.lock --jobs 2 --allow-other-digest").ok(), digest);
    assert_eq!(project.mlimg("build app.lock --jobs 1").ok(), digest);
}

#[test]
fn after_an_edit_an_empty_runner_takes_responses_from_the_shared_cache() {
    need!("busybox", "docker-registry");
    let mut project = Project::on_busybox();
    let (_web, registry) = (moving(&project), Registry::start(&project, None));
    project.dockerfile("COPY code /\nRUN wget -qO /page web.test/page");
    for code in ["one", "two"] {
        project.empty_the_store();
        project.write("code", code);
        project.mlimg(&format!("build Dockerfile --cache {}/cache", registry.host)).ok();
        assert_eq!(project.inside("cat /code /page"), format!("{code}0"));
    }
}

#[test]
fn a_file_that_is_being_written_has_no_name_yet() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile("RUN true");
    project.mlimg("build Dockerfile").ok();
    // The kernel kills it at the limit, in the middle of the bundle.
    project.shell("mkdir out; $MLIMG bundle Dockerfile.lock -o whole; ! (ulimit -f 500; $MLIMG bundle Dockerfile.lock -o out/cut)").ok();
    assert_eq!(project.shell("ls -A out").ok(), "");
}

#[test]
fn a_full_disk_is_not_blamed_on_the_base() {
    need!("busybox", "root");
    let project = Project::on_busybox();
    project.dockerfile("RUN true");
    let script =
        "mkdir store; unshare --mount sh -ec 'mount -t tmpfs -o size=500k tmpfs store; $MLIMG build Dockerfile'";
    let failed = project.shell(script).says(&["cannot write to the store: No space left"]);
    assert!(failed.code != 0 && !failed.stderr.contains("damaged"), "{}", failed.stderr);
}
