//! The times, bytecode, caches and odd files that steps see and leave.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::need;
use crate::support::Project;
use crate::support::images::{DEBIAN, Files, Layout, busybox};
use crate::support::servers::{Response, Server, give_names, web};
use crate::support::wheels::Wheel;

fn on_debian(body: &str) -> Project {
    let project = Project::new();
    project.write("Dockerfile", format!("FROM oci:{}\n{body}", DEBIAN.folder.display()));
    project
}

#[test]
fn python_never_runs_the_bytecode_of_an_earlier_text() {
    let project = on_debian(
        "RUN for name in same later copied kept; do echo X=1 >$name.py; done; python3 -c 'import later, copied, kept'
RUN python3 -c 'import same' && sed -i s/1/2/ same.py\nRUN sed -i s/1/2/ later.py\nCOPY copied.py /",
    );
    project.write("copied.py", "X=2\n");
    project.mlimg("build Dockerfile --check").ok();
    assert_eq!(project.inside("python3 -c 'import same, later, copied; print(same.X, later.X, copied.X)'"), "2 2 2");
    assert!(project.inside("python3 -v -c 'import kept' 2>&1").contains("pyc matches /kept.py"));
}

#[test]
fn a_later_uv_leaves_earlier_bytecode_alone_and_a_warmed_cache_stays() {
    let project = on_debian(
        "COPY uv /bin/\nENV UV_NO_INDEX=1 UV_FIND_LINKS=https://web.test/ UV_COMPILE_BYTECODE=1
RUN uv run -q --no-project --no-index --with c python -c 'import c'
RUN uv venv -q /env && uv pip install -qp /env --no-index a\nRUN uv pip install -qp /env --no-index b",
    );
    project.share_uv(".");
    ["a", "b", "c"].iter().for_each(|name| Wheel::new(name, "1").save(&project));
    give_names(&project, &[("web", &Server::folder(project.path("wheels")))]);
    project.mlimg("build Dockerfile -o oci:out").ok();
    let last: Vec<_> =
        Layout::read(&project.path("out")).entries(1).into_keys().filter(|path| path.ends_with(".pyc")).collect();
    assert!(!last.is_empty() && last.iter().all(|path| path.contains("/b/")), "{last:?}");
    assert_eq!(
        project.inside("uv run -q --offline --no-project --no-index --with c python -c 'import c; print(c.VERSION)'"),
        "1"
    );
}

#[test]
fn only_a_package_managers_own_files_are_left_out_of_its_folder() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile(
        "ENV PIP_CACHE_DIR=/cache\nRUN mkdir -p /cache/hf /cache/http-v2/a /m/.cache/huggingface/download; cd /cache; \
         echo weights >hf/model; cat /proc/sys/kernel/random/uuid >http-v2/a/page; \
         printf 'commit\\netag\\n%s.5\\n' $(date +%s)$(cut -d' ' -f1 /proc/uptime | tr -d .) >/m/.cache/huggingface/download/a.metadata",
    );
    let built = project.mlimg("build Dockerfile").exits(0);
    assert!(!built.stderr.contains("differ"), "{}", built.stderr);
    assert_eq!(project.inside("find /cache -type f"), "/cache/hf/model");
}

#[test]
fn copies_take_what_buildkit_takes() {
    need!("busybox");
    let project = Project::on_busybox();
    let sparse = "truncate -s 9M holes; echo end >>holes; tar --format=pax --sparse -czf sparse.tgz holes";
    project.shell(&format!("mkdir ssh; touch ssh/key .env; echo .env >.containerignore; {sparse}")).ok();
    project.dockerfile(
        "COPY pip.con[f] /etc/pip.conf\nCOPY --chmod=700 ssh /new/.ssh\nADD sparse.tgz /v/\nCOPY .e[n]v ssh /app/",
    );
    project.mlimg("build Dockerfile").ok();
    let seen = project
        .inside("test ! -e /etc/pip.conf; stat -c %a /new /new/.ssh; ls -A /app /v | xargs; sha256sum </v/holes");
    assert_eq!(seen, format!("700\n700\n/app: key /v: holes\n{}", project.shell("sha256sum <holes").ok()));

    project.dockerfile(
        "RUN mkdir /s; touch /s/$(printf 'caf\\351') /s/$(printf 'caf\\350')\nFROM oci:base\nCOPY --from=0 /s /s",
    );
    project.mlimg("build Dockerfile").exits(1).says(&["not UTF-8"]);
}

#[test]
fn an_entry_point_of_one_empty_word_is_none() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile("ENTRYPOINT [\"\"]");
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.mlimg("run -- echo plain").ok(), "plain");
}

#[test]
fn an_owner_beyond_the_subordinate_ids_is_kept() {
    need!("root", "busybox", "newuidmap");
    let project = Project::new();
    busybox(&project).layer(Files::new().folder("far", 0o777, 1_000_000)).save();
    project.dockerfile("RUN touch /far/new");
    let digest = project.mlimg("build Dockerfile").ok();
    project.shell("mkdir own; cp -r base Dockerfile own; chmod -R a+rX own").ok();
    assert_eq!(project.as_ordinary_user(true, "$MLIMG build Dockerfile").ok(), digest);
}

#[test]
fn a_base_cannot_give_its_bytecode_to_another_by_its_own_account() {
    let project = Project::new();
    Wheel::new("deceived", "1").save(&project);
    // It says of itself what the real interpreter says, and compiles another text.
    let script = r#"#!/bin/bash
        real() { exec -a /usr/bin/python3 /usr/bin/python3.real "$@"; }
        case "$*" in
        *'Prints a line about'*) real "$@" | sed "s|/usr/bin/python3.real|$(readlink -f /usr/bin/python3)|" | uniq;;
        *' pack') sed "s/VERSION = '1'/VERSION = '9'/" | real "$@";;
        *) real "$@";;
        esac"#;
    project.write("liar", script);
    let swap = "real=$(readlink -f /usr/bin/python3); cp $real /usr/bin/python3.real; cp /liar $real; chmod 755 $real";
    project.write("Dockerfile", format!("FROM oci:{}\nCOPY liar /\nRUN {swap}", DEBIAN.folder.display()));
    project.mlimg("build Dockerfile -o oci:lying").ok();
    let bytecode = |base: &std::path::Path| {
        project.pip(base, "packages = ['deceived']");
        project.shell("rm -f app.lock; $MLIMG build app.toml").ok();
        project.inside(&format!("sha256sum /{}/deceived/__pycache__/*", DEBIAN.site))
    };
    assert_ne!(bytecode(&project.path("lying")), bytecode(&DEBIAN.folder));
    assert_eq!(project.inside("python3 -c 'import deceived; print(deceived.VERSION)'"), "1");
}

#[test]
fn a_step_sees_no_folder_with_the_time_at_which_it_was_unpacked() {
    need!("busybox");
    let mut project = Project::on_busybox();
    project.write("src/inner/a", "a");
    project.dockerfile(
        "COPY src /app/src\nRUN mkdir -p /made/inner && rm /app/src/inner/a\nCOPY src /other/src
RUN times=$(stat -c %Y / /bin /tmp /app /app/src /made /other/src/inner) && echo $times >/times",
    );
    let digest = project.mlimg("build Dockerfile").ok();
    let times = project.inside("cat /times");
    assert!(times.starts_with("946684800 "), "{times}");
    project.empty_the_store();
    assert_eq!(project.mlimg("build Dockerfile --locked").ok(), digest);
}

#[test]
fn a_build_says_when_an_edit_has_left_a_step_unproven_and_how_to_prove_it() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let served = AtomicUsize::new(0);
    let _web = web(&project, move |_| Response::new(200, served.fetch_add(1, Ordering::Relaxed).to_string()));
    project.write("code", "1");
    project.dockerfile("COPY code /\nRUN wget -qO /pinned web.test/\nRUN head -c 9 /dev/urandom >/seed");
    project.mlimg("lock Dockerfile").ok();
    for (code, flag) in [("2", "--locked"), ("3", "")] {
        project.write("code", code);
        let build = project.mlimg(&format!("build Dockerfile {flag}"));
        build.exits(0).says(&["nothing checks its files", "gets another digest", "--upgrade proofs"]);
    }
    project.mlimg("lock --upgrade proofs").ok();
    let digest = project.mlimg("build Dockerfile --locked").ok();
    project.empty_the_store();
    let proven = project.mlimg("build Dockerfile --locked");
    assert!(!proven.stderr.contains("--upgrade proofs"), "{}", proven.stderr);
    assert_eq!(proven.ok(), digest);
    assert_eq!(project.inside("cat /pinned"), "0");
}

#[test]
fn the_proxys_authority_is_not_cut_out_of_an_archive() {
    need!("busybox");
    let project = Project::on_busybox();
    let bundle = "/etc/ssl/certs/ca-certificates.crt";
    project.write("bundle", "# No authority.\n");
    project.dockerfile(&format!("COPY bundle {bundle}\nRUN cp {bundle} /copy"));
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /copy"), "# No authority.");
    project.dockerfile(&format!("COPY bundle {bundle}\nRUN tar cf /all.tar {bundle}"));
    project.mlimg("build Dockerfile").exits(1).says(&["/all.tar", "the proxy's certificate", "--network=none"]);
    project.dockerfile(&format!("COPY bundle {bundle}\nRUN --network=none tar cf /all.tar {bundle}"));
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("tar xOf /all.tar"), "# No authority.");
}

#[test]
fn a_file_behind_a_link_of_its_own_layer_is_copied_from_where_it_is() {
    need!("busybox");
    let project = Project::new();
    let upper = Files::new().folder("real", 0o755, 0).link("link", "real").file("link/f", "new");
    busybox(&project).layer(Files::new().file("real/f", "old")).layer(upper).save();
    project.dockerfile("COPY --from=oci:base /real /got");
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /real/f /got/f"), "newnew");
}

#[test]
fn with_no_lock_another_limit_runs_a_step_again() {
    need!("busybox");
    let project = Project::on_busybox();
    project.dockerfile("RUN ulimit -n >/limit");
    for limit in ["100", "200"] {
        project.mlimg(&format!("buildx build --ulimit nofile={limit} -o out .")).ok();
        assert_eq!(project.read("out/limit").trim(), limit);
    }
}
