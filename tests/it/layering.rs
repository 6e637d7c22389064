//! A Dockerfile's image has layers by package, and nothing that a later step deletes.

use crate::need;
use crate::support::Project;
use crate::support::images::{DEBIAN, Files, Layout, busybox};
use crate::support::upstream::{self, Upstream, build_in_a_clone};
use crate::support::wheels::{Wheel, noise};

fn labels(image: &Layout) -> Vec<&str> {
    let history = image.config["history"].as_array().unwrap();
    history.iter().filter_map(|entry| entry["created_by"].as_str()?.strip_prefix("mlimg: ")).collect()
}

#[test]
fn a_small_pin_leaves_the_large_packages_layers_and_their_wheels_are_spliced() {
    let mut project = Project::new();
    let _upstream = Upstream::start(&project);
    let text = crate::support::sha256(b"").repeat(50) + &"compressible ".repeat(5000);
    let large = Wheel::new("large", "1").file("large/data", noise(1, 9 << 20)).file("large/text", text).with_hashes();
    upstream::wheel(&project, &large);
    upstream::wheels(&project, "small", "1");
    upstream::wheels(&project, "small", "2");
    let base = format!("FROM oci:{}", DEBIAN.folder.display());
    let install = "pip install -q --no-cache-dir --break-system-packages -i https://web.test/simple -r /app/wanted";
    let in_one_stage = format!("{base}\nCOPY wanted /app/\nRUN {install}\nRUN chown -R 7 /usr/local/lib");
    let copied = format!("{base}\nCOPY wanted /app/\nRUN {install} --prefix /env\n{base}\nCOPY --from=0 /env /env");
    let mut digest = String::new();
    for dockerfile in [in_one_stage, copied] {
        project.write("Dockerfile", dockerfile);
        let [old, new] = ["1", "2"].map(|version| {
            project.write("wanted", format!("large\nsmall=={version}\n"));
            digest = project.mlimg(&format!("build Dockerfile -o oci:out{version}")).ok();
            Layout::read(&project.path(&format!("out{version}")))
        });
        let first = Layout::read(&DEBIAN.folder).layers().len();
        assert_eq!(labels(&new)[first..first + 2], ["pip large==1", "pip small==2"]);
        assert_eq!(old.layers()[..=first], new.layers()[..=first]);
        assert!(new.layers()[first + 1..].iter().all(|layer| layer["size"].as_u64() < Some(100_000)));

        let wheel = large.bytes();
        let name = memchr::memmem::find(&wheel, b"large/text").unwrap();
        let stream = &wheel[name + 30..name + 130];
        assert!(memchr::memmem::find(&new.blob(&new.layers()[first]), stream).is_some());
    }
    assert_eq!(build_in_a_clone(&mut project, "wanted").ok(), digest);
}

#[test]
fn a_layer_is_the_same_whether_its_wheel_is_inflated_during_the_step_during_the_proof_or_after_both() {
    let mut project = Project::new();
    let _upstream = Upstream::start(&project);
    let data = Vec::from_iter(noise(1, 9 << 20).into_iter().map(|byte| byte | 3));
    upstream::wheel(&project, &Wheel::new("large", "1").file("large/data", data).with_hashes());
    let install = "pip install -q --no-cache-dir --break-system-packages -i https://web.test/simple large";
    let base = format!("FROM oci:{}", DEBIAN.folder.display());
    project.write("app/Dockerfile", format!("{base}\nRUN {install} && sleep 3"));
    let layer_after = |project: &Project, build: &str| {
        // With so many jobs, other tests do not take all the spare time.
        project.mlimg(&format!("build app {build} --jobs 64 -o oci:out")).ok();
        let image = Layout::read(&project.path("out"));
        let position = Layout::read(&DEBIAN.folder).layers().len();
        assert_eq!(labels(&image)[position], "pip large==1");
        let has_ending = !project.shell("ls store/memo | grep ^ending || :").ok().is_empty();
        ((image.layers()[position].clone(), image.config["rootfs"]["diff_ids"][position].clone()), has_ending)
    };

    project.empty_the_store();
    project.mlimg("lock app").ok();
    let (after_both, has_ending) = layer_after(&project, "--locked");
    assert!(!has_ending);
    project.empty_the_store();
    assert_eq!(layer_after(&project, "--locked"), (after_both.clone(), true));
    project.empty_the_store();
    project.shell("rm -r app/Dockerfile.lock*").ok();
    assert_eq!(layer_after(&project, ""), (after_both, false));
}

#[test]
fn a_wheel_is_read_again_only_if_its_layer_must_be_made_again() {
    let project = Project::with_empty_store();
    let _upstream = Upstream::start(&project);
    let large = Wheel::new("large", "1").file("large/data", noise(1, 9 << 20)).with_hashes();
    upstream::wheel(&project, &large);
    let base = format!("FROM oci:{}", DEBIAN.folder.display());
    let download = "test -e /wheels/large* || pip download -q -i https://web.test/simple -d /wheels large";
    let install = "pip install -q --no-cache-dir --break-system-packages /wheels/large*";
    let step = format!("RUN --mount=type=cache,target=/wheels {download}; {install}");
    project.write("app/Dockerfile", format!("{base}\nCOPY code /\n{step}"));
    let files_with = |code: &str| {
        project.write("app/code", code);
        project.mlimg("build app --no-lock -o oci:out").ok();
        let image = Layout::read(&project.path("out"));
        let position = Layout::read(&DEBIAN.folder).layers().len();
        assert_eq!(labels(&image)[position], "pip large==1");
        image.config["rootfs"]["diff_ids"][position].clone()
    };
    let first = files_with("1");

    // A build that reads the wheel notices this, and removes it.
    let stored = format!("store/blobs/{}", crate::support::sha256(&large.bytes()));
    project.shell(&format!("chmod u+w {stored}; printf damage | dd of={stored} bs=1 seek=99999 conv=notrunc")).ok();
    assert_eq!(files_with("2"), first);
    assert!(project.path(&stored).exists());
    project.shell("rm store/memo/shipped-*").ok();
    assert_eq!(files_with("3"), first);
    assert!(!project.path(&stored).exists());
}

#[test]
fn what_a_later_step_deletes_or_replaces_is_not_shipped() {
    need!("busybox");
    let project = Project::with_empty_store();
    busybox(&project).layer(Files::new().file("old/a", "a").file("old/sub/b", "b").file("gone/c", "c")).save();
    project.write("large", noise(1, 1 << 20));
    project.dockerfile(
        "COPY large /\nRUN cp /large /second; echo x >/linked; ln /linked /link; rm -r /old\n\
         RUN rm -r /large /linked /gone; echo y >/second; mkdir -p /old/sub; echo z >/old/sub/new",
    );
    project.mlimg("build Dockerfile -o oci:out").ok();
    assert!(Layout::read(&project.path("out")).layers()[2..].iter().all(|layer| layer["size"].as_u64() < Some(9000)));
    let seen = project.inside("test ! -e /gone -a ! -e /large; find /old -type f; cat /link /second");
    assert_eq!(seen, "/old/sub/new\nx\ny");
}

#[test]
fn a_step_sees_the_same_files_whether_the_one_below_has_just_run_or_is_unpacked() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile(
        "RUN mkdir -m 700 /d; cd /d; echo a >a; ln a b; chown 5:6 a; chmod 4711 a; ln -s a s; mkfifo p; rm /etc/hostname; \
         touch -d 1990-01-01 old; mkdir -p /var/log; ln a /var/log/dpkg.log\nARG N\n\
         RUN cd /d; (stat -c '%n %a %u:%g %h %s %Y' *; ls /etc /var/log) >/seen",
    );
    let [just_run, unpacked] = [1, 2].map(|number| {
        project.shell("rm -rf store/unpacked").ok();
        project.mlimg(&format!("build Dockerfile --no-lock --build-arg N={number}")).ok();
        project.inside("cat /seen")
    });
    assert!(just_run.starts_with("a 4711 5:6 2 2 "), "{just_run}");
    assert_eq!(just_run, unpacked);
}

#[test]
fn zstd_changes_no_lock_and_no_file() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile("RUN echo a >/a");
    project.mlimg("build Dockerfile -o oci:gzip").ok();
    project.mlimg("build Dockerfile --locked --compression zstd -o oci:zstd").ok();
    let [gzip, zstd] = ["gzip", "zstd"].map(|name| Layout::read(&project.path(name)));
    assert!(zstd.layers()[1]["mediaType"].as_str().unwrap().ends_with("zstd"));
    assert_eq!(gzip.config["rootfs"]["diff_ids"][1], zstd.config["rootfs"]["diff_ids"][1]);
    assert_eq!(project.inside("cat /a"), "a");
}
