//! A step gets the real values of arguments and secrets, and they reach no lock or image that Docker's would not.

use crate::need;
use crate::support::Project;
use crate::support::images::{DEBIAN, Layout};
use crate::support::servers::{Response, web};
use crate::support::sha256;

/// The manifest, the config and the lock of the image in `out/`.
fn shipped(project: &Project) -> String {
    let image = Layout::read(&project.path("out"));
    let lock = String::from_utf8(image.entries(0).remove("usr/share/mlimg/lock.toml").unwrap().content).unwrap();
    format!("{} {} {lock}", image.manifest, image.config)
}

#[test]
fn an_argument_of_any_name_is_an_input_and_is_not_written_down() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let _web = web(&project, |request| Response::new(200, sha256(request.path.as_bytes())));
    project.dockerfile("ARG MODEL_KEY\nRUN printf $MODEL_KEY | sha256sum >/hash; wget -qO /got web.test/$MODEL_KEY");
    let mut digest = String::new();
    for value in ["madeUp-value-one", "madeUp-value-two"] {
        digest = project.mlimg(&format!("build Dockerfile --build-arg MODEL_KEY={value} -o oci:out")).ok();
        let hashes = [value, &format!("/{value}")].map(|text| sha256(text.as_bytes()));
        assert_eq!(project.inside("cat /hash /got"), hashes.join("  -\n"));
        assert!(!(project.read("Dockerfile.lock") + &shipped(&project)).contains("madeUp"));
    }
    project.empty_the_store();
    project.mlimg("build Dockerfile.lock").exits(2).says(&["--build-arg", "MODEL_KEY"]);
    assert_eq!(project.mlimg("build Dockerfile.lock --build-arg MODEL_KEY=madeUp-value-two").ok(), digest);
}

#[test]
fn an_image_has_nothing_of_a_stage_that_it_only_copies_from() {
    need!("busybox");
    let project = Project::on_busybox();
    let _web = web(&project, |_| Response::new(200, "a"));
    project.dockerfile(
        "ENV LICENCE=internal-1\nRUN wget -qO /tool web.test/internal-2\nFROM oci:base\nCOPY --from=0 /tool /",
    );
    project.mlimg("build Dockerfile -o oci:out").ok();
    let said = shipped(&project) + &project.mlimg("inspect --sbom spdx").ok();
    assert!(!said.contains("internal"), "{said}");
}

#[test]
fn what_is_computed_from_a_secret_needs_that_secret() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let file = "[default]\nkey = madeUp0123456789\n";
    project.write("keys/credentials", file);
    project.dockerfile("RUN --mount=type=secret,id=keys sha256sum </run/secrets/keys >/hash");
    let digest = project.mlimg("build Dockerfile --secret id=keys,src=keys/credentials").ok();
    assert_eq!(project.inside("cut -c-64 /hash"), sha256(file.as_bytes()));
    assert_eq!(project.shell("grep -rl madeUp Dockerfile.lock store || :").ok(), "");

    project.empty_the_store();
    project.mlimg("build Dockerfile.lock").exits(2).says(&["needs the secret keys"]);
    project.write("keys/other", "another");
    project.mlimg("build Dockerfile.lock --secret id=keys,src=keys/other").exits(1).says(&["its secrets"]);
    assert_eq!(project.mlimg("build Dockerfile.lock --secret id=keys,src=keys/credentials").ok(), digest);

    project.dockerfile("RUN --mount=type=secret,id=keys cp /run/secrets/keys /kept");
    project.mlimg("build Dockerfile --secret id=keys,src=keys/credentials").exits(1).says(&["/kept holds the secret"]);

    // A large file is searched later than a small one.
    project.dockerfile("RUN --mount=type=secret,id=keys head -c 20971510 /dev/zero | cat - /run/secrets/keys >/large");
    for flag in ["", "--no-lock"] {
        let build = format!("build Dockerfile {flag} --secret id=keys,src=keys/credentials");
        project.mlimg(&build).exits(1).says(&["/large holds the secret"]);
    }
    assert_eq!(project.shell("grep -rl madeUp store || :").ok(), "");
}

#[test]
fn a_step_is_lent_a_login_only_when_asked() {
    need!("busybox");
    let mut project = Project::on_busybox();
    let server = crate::support::servers::Server::start(|request| match request.header("authorization") {
        "" => Response::new(401, ""),
        _ => Response::new(200, "private"),
    });
    project.write("home/.netrc", "machine 127.0.0.1 login me password madeUp\n");
    project.variables.push(("HOME", project.path("home").display().to_string()));
    project.dockerfile(&format!("RUN wget -qO /got {}/file || echo refused >/got", server.url));
    for (flags, expected) in [("", "refused"), ("--login 127.0.0.1", "private")] {
        project
            .shell(&format!("$MLIMG lock Dockerfile --upgrade --network host {flags}; $MLIMG build Dockerfile"))
            .ok();
        assert_eq!(project.inside("cat /got"), expected);
    }
}

#[test]
fn a_lock_reads_nothing_outside_its_project_that_its_manifest_does_not_name() {
    let project = Project::new();
    project.write("outside/key", "madeUp");
    project.write("own/code", "a");
    let manifest = |from: &str| {
        let copy = format!("[[copy]]\nfrom = '{from}'\nto = '/code'\nlate = true\npin = false");
        project.write("own/app.toml", format!("base.image = 'oci:{}'\n{copy}", DEBIAN.folder.display()));
    };
    manifest("code");
    project.mlimg("lock own/app.toml").ok();
    project.write("own/app.lock", project.read("own/app.lock").replace("\"code\"", "\"../outside/key\""));
    project.mlimg("build own/app.lock --locked").exits(2).says(&["outside its project"]);
    manifest("../outside/key");
    project.mlimg("build own/app.toml").ok();
}

#[test]
fn a_label_that_names_an_unknown_variable_is_refused() {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, "[image]\nlabels.revision = '${COMMIT}'");
    project.mlimg("lock app.toml").exits(2).says(&["COMMIT"]);
}
