//! `mlimg build Dockerfile`, and `init` from one. `like_buildah.rs` has the meaning of each instruction.

use serde_json::json;

use crate::need;
use crate::support::images::{DEBIAN, Layout, busybox};
use crate::support::servers::{Response, Server, give_names, web};
use crate::support::wheels::Wheel;
use crate::support::{Project, contains, git};

#[test]
fn one_command_locks_and_an_edit_records_only_what_it_affects() {
    need!("busybox");
    let project = Project::on_busybox();
    let web = web(&project, |request| Response::new(200, request.path.clone()));
    let body = "ARG V=1\nRUN wget -qO /a web.test/a\nCOPY code /code\nRUN wget -qO /b web.test/b$V\n";
    let asked = || Vec::from_iter(web.requests().into_iter().map(|request| request.path));
    project.write("code", "one");
    project.dockerfile(body);
    project.mlimg("build Dockerfile --locked").exits(2).says(&["Dockerfile.lock does not exist"]);
    let first = project.mlimg("build Dockerfile").ok();
    assert_eq!(asked(), ["/a", "/b1"]);

    project.write("Dockerfile", format!("\u{feff}# A comment.\n\nfrom oci:base\n{body}").replace('\n', "\r\n"));
    assert_eq!(
        [".", "Dockerfile .", "-f Dockerfile .", "Dockerfile.lock"]
            .map(|it| project.mlimg(&format!("build --locked {it}")).ok()),
        [&*first; 4]
    );
    project.write("code", "two");
    assert_ne!(project.mlimg("build Dockerfile.lock").ok(), first);
    assert!(asked().is_empty());

    project.mlimg("build Dockerfile --build-arg V=2 --build-arg OTHER=1").exits(0).says(&["OTHER is not used"]);
    assert_eq!(asked(), ["/b2"]);
    assert_eq!(project.mlimg("run Dockerfile -- cat /b /code").ok(), "/b2two");
    project.mlimg("build Dockerfile --locked").ok();
    project.mlimg("build Dockerfile.lock --build-arg V=3").exits(2).says(&["stale", "/b3"]);
    project.mlimg("build Dockerfile.lock --target other").exits(2).says(&["are for a Dockerfile"]);
    project.mlimg("lock Dockerfile --build-arg V=2 --upgrade 1-run").ok();
    assert_eq!(asked(), ["/a"]);
}

#[test]
fn a_failure_names_its_line_and_costs_no_earlier_recording() {
    need!("busybox");
    let project = Project::on_busybox();
    let web = web(&project, |_| Response::new(200, "a"));
    project.dockerfile("RUN wget -qO /a web.test/a\n\nRUN echo oops; exit 7");
    project.mlimg("build Dockerfile").exits(1).says(&["Dockerfile: line 4", "exit code 7", "oops"]);
    project.dockerfile("RUN wget -qO /a web.test/a\nCOPY --chown=nobody Dockerfile /");
    project.mlimg("build Dockerfile").exits(1).says(&["line 3", "no account or group `nobody`"]);
    assert_eq!(web.requests().len(), 1);
    assert!(!project.path("Dockerfile.lock").exists());
}

#[test]
fn the_bases_triggers_shell_user_and_folder_count() {
    need!("busybox");
    let project = Project::new();
    let mut base = busybox(&project);
    let config = &mut base.config["config"];
    (config["OnBuild"], config["Shell"]) = (json!(["COPY given /tmp/", "ENV T=1"]), json!(["env", "S=2", "sh", "-c"]));
    (config["User"], config["WorkingDir"]) = (json!("app"), json!("/tmp"));
    base.save();
    project.write("given", "0 ");
    project.dockerfile("WORKDIR sub\nRUN echo $(cat ../given) $T $S $(id -u) $PWD >seen\nCMD cat seen");
    project.mlimg("build Dockerfile -o oci:out").ok();
    assert_eq!(project.mlimg("run -- cat seen").ok(), "0 1 2 1000 /tmp/sub");
    let config = &Layout::read(&project.path("out")).config["config"];
    assert_eq!((&config["OnBuild"], &config["Cmd"]), (&json!([]), &json!(["env", "S=2", "sh", "-c", "cat seen"])));
    project.mlimg("build Dockerfile --locked").ok();
    project.mlimg("init --from Dockerfile").ok();
    project.mlimg("build app.toml").ok();
    assert_eq!(project.mlimg("run -- cat seen").ok(), "0 1 2 1000 /tmp/sub");
    project.write("app.toml", "base.image = 'oci:base'\nimage.rules = 'docker'");
    project.mlimg("lock app.toml").exits(2).says(&["ONBUILD", "COPY given /tmp/"]);
}

#[test]
fn what_cannot_be_kept_is_refused_by_its_line() {
    let project = Project::new();
    for (body, complaint) in [
        ("RUN --mount=type=disk true", "type `disk`"),
        ("RUN --security=insecure true", "insecure"),
        ("RUN --device=gpu true", "--device"),
        ("RUN --mount=type=secret,id=a,required true", "--secret id=a"),
        ("COPY --from=1 /a /a", "does not come before"),
        ("COPY absent /a", "no `absent`"),
        ("ENV A=\"open", "quote"),
        ("RUN <<EOF\ntrue", "never ends"),
        ("EXPOSE http", "not a port"),
        ("RNU true", "no instruction"),
    ] {
        project.write("Dockerfile", format!("FROM scratch\n{body}"));
        project.mlimg("build Dockerfile").exits(2).says(&["Dockerfile: line 2", complaint]);
    }
    let doubled = format!("FROM scratch\nARG A=12345678\n{}{}", "ARG A=$A$A\n".repeat(16), "RUN true\n".repeat(99));
    project.write("Dockerfile", doubled);
    project.mlimg("build Dockerfile").exits(2).says(&["more than 8 MiB"]);
    project.write("Dockerfile", "ARG BASE\nFROM $BASE");
    project.mlimg("init --from Dockerfile").exits(2).says(&["line 2", "--build-arg"]);
}

#[test]
fn init_gives_manifests_that_do_the_same() {
    need!("git");
    let project = Project::new();
    let first = git::commit(&project, "tool", "mkdir docs; echo one >docs/version");
    git::commit(&project, "tool", "echo two >docs/version");
    [("a", "1"), ("a", "2")].iter().for_each(|(name, version)| Wheel::new(name, version).save(&project));
    let (web, repositories) = (Server::folder(project.path("wheels")), git::serve(&project, None));
    project.shell("mv git/tool git/tool.git").ok();
    project.write("app/main.py", "import a, os; print(a.VERSION, os.getuid(), open('version').read(), end='')");
    let dockerfile = format!(
        r#"FROM scratch AS docs
ADD {}/tool.git#{first}:docs /docs
FROM replaced
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_INDEX=1 PIP_FIND_LINKS=https://web.test/
RUN pip install a==1
RUN pip install -U a && useradd -m -u 1234 me
WORKDIR /app
COPY --from=docs /docs .
COPY --chown=me app .
USER me
CMD ["python3", "main.py"]"#,
        repositories.url
    );
    give_names(&project, &[("web", &web)]);
    project.write("Dockerfile", dockerfile);
    project.mlimg(&format!("init --from Dockerfile --base oci:{}", DEBIAN.folder.display())).ok();
    contains(&project.read("app.toml"), &["# From line 5.", "manifest = \"app.docs.toml\""]);
    project.mlimg("build app.toml --verify --check -o oci:by-manifest").ok();
    assert_eq!(project.mlimg("run -- python3 main.py").ok(), "2 1234 one");

    // The layers are split in other ways, and each image's own lock says how it was made.
    let describe = "cd /; find app etc home usr/local -type f | sort | xargs -d '\\n' stat -c '%n %a %u:%g %s'
        find app home usr/local -type f | sort | xargs -d '\\n' md5sum";
    let describe = |image: &str| project.mlimg(&format!("run {image} -- sh -c \"{describe}\"")).ok();
    project.mlimg(&format!("build Dockerfile --base oci:{} -o oci:direct", DEBIAN.folder.display())).ok();
    let [by_manifest, direct] = ["by-manifest", "direct"].map(|name| Layout::read(&project.path(name)));
    contains(&describe("oci:direct"), &["app/main.py 644 1234:1234", "a-2.dist-info"]);
    assert_eq!(describe("oci:by-manifest"), describe("oci:direct"));
    assert!(direct.entries(0).keys().all(|path| "usr/share/mlimg/lock.toml".starts_with(path)));
    assert_eq!(by_manifest.config["config"], direct.config["config"]);
}

#[test]
fn an_ordinary_user_gets_the_same_digest() {
    need!("root", "busybox", "newuidmap");
    let project = Project::new();
    busybox(&project).save();
    let _web = web(&project, |_| Response::new(200, "a"));
    project.dockerfile("USER app\nWORKDIR /w\nRUN wget -qO a web.test/a; echo hello >/dev/stderr");
    let digest = project.mlimg("build Dockerfile").ok();
    project.shell("mkdir own; cp -r base Dockerfile own; chmod -R a+rX own").ok();
    assert_eq!(project.as_ordinary_user(true, "umask 077; $MLIMG build Dockerfile").ok(), digest);
}

#[test]
fn a_build_context_replaces_a_stage_or_an_image() {
    need!("busybox");
    let project = Project::new();
    busybox(&project).save();
    project.write("more/file", "one");
    let copies = "COPY --from=Tools /etc/group /g\nCOPY --from=more file /f";
    project.write("Dockerfile", format!("FROM localhost:1/a AS tools\nRUN false\nFROM localhost:1/b\n{copies}"));
    let images = ["tools", "localhost:1/b"].map(|name| format!("--build-context {name}=docker-image://oci:base"));
    let digest = project.mlimg(&format!("build Dockerfile {} --build-context more=more", images.join(" "))).ok();
    assert_eq!(project.mlimg("run -- sh -c 'cmp /g /etc/group && cat /f'").ok(), "one");
    assert_eq!(project.mlimg("build Dockerfile.lock").ok(), digest);
    project.mlimg("build Dockerfile --build-context more=absent").exits(2).says(&["a folder that exists"]);
}

#[test]
fn a_context_has_the_locks_of_manifests_and_not_that_of_a_dockerfile() {
    need!("busybox");
    let project = Project::new();
    busybox(&project).save();
    project.write("context/app.toml", "base.image = 'oci:../base'");
    project.mlimg("lock context/app.toml").ok();
    project.write("context/Dockerfile", "FROM oci:../base\nCOPY . /all");
    let digest = project.mlimg("build context").ok();
    assert_eq!(project.mlimg("run -- ls /all").ok(), "Dockerfile\napp.lock\napp.toml");
    assert_eq!(project.mlimg("build context --locked").ok(), digest);
}

/// buildah departs from Docker's manual in these, so `like_buildah.rs` cannot have them.
#[test]
fn the_escape_directive_exclusions_archives_and_scripts_are_as_in_docker() {
    need!("busybox");
    let project = Project::new();
    busybox(&project).save();
    ["dir/inner/a.log", "dir/inner/b"].iter().for_each(|path| project.write(path, ""));
    let text = r#"# escape=`
FROM oci:base
ENV A=c:\dir
COPY --exclude=inner/*.log dir /less
ADD --chown=app dir.tar /unpacked
RUN <<EOF
#!/bin/awk -f
BEGIN { print ENVIRON["A"] >"/script" }
EOF"#;
    project.write("Dockerfile", text);
    project.shell("tar -cf dir.tar dir").ok();
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /script; ls /less/inner; stat -c %u /unpacked/dir/inner/b"), "c:\\dir\nb\n1000");
}

#[test]
fn variables_stages_platforms_and_documents_are_as_in_buildkit() {
    need!("busybox");
    let project = Project::on_busybox();
    let machine = std::env::consts::ARCH;
    let text = format!(
        r#"FROM --platform=linux/{machine} oci:base AS stage-1
ARG OF_BASE=argument
RUN echo $OF_BASE >/own
FROM stage-1
RUN echo $OF_BASE >/inherited
FROM oci:base AS last
ARG TARGETSTAGE
ENV V=1
ARG V=2
COPY --from=stage-1 /own /
COPY --from=1 /inherited /
COPY <<EOF /text
a\nb
EOF
RUN cat << _EOF_ >/seen
$V $TARGETSTAGE
_EOF_"#
    );
    project.write("Dockerfile", text);
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /own /inherited /text /seen"), "argument\n/of/base\nanb\n2 last");

    project.write("Dockerfile", "FROM localhost:1/b:latest\nCOPY <<'END' /f\na\rb\nEND\n");
    project.mlimg("build Dockerfile --build-context localhost:1/b=docker-image://oci:base").ok();
    assert_eq!(project.inside("cat /f"), "a\rb");
}

#[test]
fn a_git_address_may_name_its_tag_and_folder_in_a_query() {
    need!("busybox", "git");
    let project = Project::on_busybox();
    git::commit(&project, "tool.git", "mkdir docs; echo one >docs/version");
    git::commit(&project, "tool.git", "git tag v1; echo two >docs/version");
    project.dockerfile(&format!("ADD {}/tool.git?tag=v1&subdir=docs /tool", git::serve(&project, None).url));
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /tool/version"), "one");
}
