//! Damaged bytes never leave the store with exit 0, and the store deletes only its own files.

use std::path::PathBuf;

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::{Registry, Server};
use crate::support::wheels::{Wheel, noise};
use crate::support::{Project, sha256};

const WHOLE_LAYOUT: &str = "cd out/blobs/sha256; for blob in *; do echo \"$blob  $blob\"; done | sha256sum -c --quiet";

fn files_in(project: &Project, part: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(project.path("store").join(part)).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path()).collect()
}

/// The step reads every file of the image, so that damage to any would reach its result.
#[test]
fn any_damaged_file_ends_in_the_right_bytes_or_an_error() {
    need!("root", "docker-registry");
    let project = Project::with_empty_store();
    let registry = Registry::start(&project, None);
    project.write("web/data.tar.gz", Files::new().file("data", noise(1, 99_000)).gzip());
    project.write("local/file", noise(2, 9000));
    let (server, wheel) = (Server::folder(project.path("web")), Wheel::new("a", "1").file("a/data", noise(3, 9000)));
    wheel.save_in(&project, "web");
    // A base with little but bash, so that a round takes a fraction of a second.
    let programs = "/bin/bash /bin/cat /bin/ls /usr/bin/sha256sum";
    let libraries = format!("$(ldd {programs} | grep -o '/lib[^ ]*' | sort -u)");
    let paths = project.shell(&format!("echo {programs} {libraries}")).ok();
    let mut tar = tar::Builder::new(Vec::new());
    paths.split(' ').for_each(|path| tar.append_path_with_name(path, &path[1..]).unwrap());
    let base = Layout::empty(&project).layer(Files::of(tar).file("etc/passwd", "root:x:0:0::/root:/bin/sh\n")).save();
    let rest = r#"
        [[copy]]
        from = "local"
        to = "/local"
        [[step]]
        name = "read"
        sources = ["a"]
        run = "sha256sum /bin/* /etc/* /local/* * >/sums; ls -lgo /bin /local . >>/sums"
        [pip]
        "#;
    project.manifest(&base, &format!("[source.a]\nurl = '{}/data.tar.gz'{rest}", server.url));
    project.mlimg("lock app.toml").ok();
    // Python is not in this base, and a build without bytecode does not run it.
    let python =
        include_str!("../fixtures/format-1.lock").split_once("[pip.python]").unwrap().1.split("\n[").next().unwrap();
    let (file, bytes) = (wheel.file_name(), wheel.bytes());
    let pin =
        format!("name = 'a'\nversion = '1'\nfile = '{file}'\nsha256 = '{}'\nsize = {}", sha256(&bytes), bytes.len());
    let pip = format!(
        "\n[pip]\nbytecode = false\n[pip.python]{python}\n[[pip.package]]\n{pin}\nrequired-by = []\nurl = '{}/{file}'",
        server.url
    );
    project.write("app.lock", project.read("app.lock") + &pip);
    let digest = project.mlimg("build app.lock").ok();
    project
        .shell("$MLIMG bundle app.lock -o right.bundle; $MLIMG build app.lock -o oci-archive:right.tar; mv store full")
        .ok();

    let setting = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let chances = noise(setting("FUZZ_SEED", 1), setting("DAMAGES", 16) as usize * 8);
    let (mut right, mut refused) = (0, 0);
    for (round, chance) in chances.chunks(8).enumerate() {
        let pick = |position: usize, count: usize| {
            usize::from(u16::from_le_bytes([chance[position], chance[position + 1]])) % count
        };
        project.shell("rm -rf store out out.*; cp -a full store").ok();
        // Forgetting results makes the build read more of the store.
        if chance[7] % 3 > 0 {
            project
                .shell(
                    "$MLIMG run -- ls; rm store/memo/image-* store/memo/step-* store/memo/wheels-* store/memo/copy-*",
                )
                .ok();
        }
        let files = files_in(&project, ["blobs", "memo", "unpacked", ""][pick(0, 4)]);
        let file = &files[pick(1, files.len())];
        let mut bytes = std::fs::read(file).unwrap();
        let place = (pick(3, 1 << 16) * bytes.len()) >> 16;
        match chance[5] % 4 {
            0 => bytes.truncate(place),
            1 => bytes.clear(),
            _ => bytes.iter_mut().skip(place).take(1).for_each(|byte| *byte ^= 1),
        }
        if chance[5] % 4 == 3 { std::fs::remove_file(file) } else { std::fs::write(file, bytes) }.unwrap();

        let push = format!("build app.lock --push {}/app{round}", registry.host);
        let (command, check) = [
            ("build app.lock -o oci:out", WHOLE_LAYOUT),
            ("build app.lock -o oci-archive:out.tar", "cmp out.tar right.tar"),
            ("bundle app.lock -o out.bundle", "cmp out.bundle right.bundle"),
            // The registry checks each digest.
            (&push, ":"),
        ][usize::from(chance[6] % 4)];
        let outcome = project.mlimg(command);
        let context = format!("round {round}, {}, {command}: {}", file.display(), outcome.stderr);
        if outcome.code == 0 {
            assert!(command.starts_with("bundle") || outcome.stdout == digest, "{context}");
            assert_eq!(project.shell(check).code, 0, "{context}");
            right += 1;
        } else {
            assert!(outcome.code == 1 && outcome.stderr.contains("error: "), "{context}");
            refused += 1;
        }
    }
    println!("{right} gave the right bytes, and {refused} an error");
    assert!(refused * 10 <= right, "nearly all can be fetched or made again");
}

#[test]
fn cache_check_reads_memos_and_unpacked_layers_too() {
    let project = Project::with_empty_store();
    project.manifest(&DEBIAN.folder, "");
    project.shell("$MLIMG build app.toml; $MLIMG run -- true; $MLIMG cache check").ok();
    project
        .shell(
            "sed -i s/root/toor/ store/memo/listing-*; for file in store/unpacked/*/etc/passwd; do echo >>$file; done",
        )
        .ok();
    project.mlimg("cache check").exits(1).says(&["memo/listing-", "unpacked/"]);
    project.mlimg("cache check").ok();
}

#[test]
fn the_store_deletes_only_its_own_files() {
    let hash = sha256(b"");
    let theirs =
        ["tmp/run/a", "tmp/.tmpAb12Cd/a", "logs/a-0123456789ab.log", "caches/a/b", "tools/a", "memo/a", "blobs/a"];
    // A folder that was in use first, and one that came into use later.
    for is_store_first in [false, true] {
        let project = Project::with_empty_store();
        project.manifest(&Layout::empty(&project).layer(Files::new().file("a", "")).save(), "");
        if is_store_first {
            project.mlimg("build app.toml").ok();
        } else {
            project.write(&format!("store/blobs/{hash}"), "");
        }
        theirs.iter().for_each(|path| project.write(&format!("store/{path}"), "mine"));
        project.shell("$MLIMG build app.toml; $MLIMG cache check; $MLIMG cache prune --all").ok();
        theirs.iter().for_each(|path| assert_eq!(project.read(&format!("store/{path}")), "mine"));
        assert_eq!(project.path(&format!("store/blobs/{hash}")).exists(), !is_store_first);
        assert_eq!(project.path("store/CACHEDIR.TAG").exists(), is_store_first, "backups would skip their files");
    }
}

#[test]
fn a_layout_shares_no_file_with_the_store_and_is_mended() {
    let project = Project::with_empty_store();
    project.manifest(&Layout::empty(&project).layer(Files::new().file("a", "")).save(), "");
    project.mlimg("build app.toml -o oci:out").ok();
    project.shell("for blob in out/blobs/sha256/*; do chmod u+w $blob; echo >$blob; done; $MLIMG cache check").ok();
    project.shell(&format!("$MLIMG build app.toml -o oci:out; {WHOLE_LAYOUT}")).ok();
}
