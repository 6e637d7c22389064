//! What the Dockerfiles of vLLM, SGLang and NeMo-RL do with git, caches and limits.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::servers::give_names;
use crate::support::upstream::build_in_a_clone;
use crate::support::{Project, contains, git};

#[test]
fn a_kept_git_folder_is_a_sound_repository_and_outlasts_its_branch() {
    need!("git", "git-lfs");
    let mut project = Project::with_empty_store();
    let server = git::serve(&project, None);
    give_names(&project, &[("git", &server)]);
    let inner = git::commit(&project, "inner.git", "echo inner >f");
    git::commit(&project, "app.git", "echo old >old");
    let script = format!(
        "mkdir d; echo a >d/a; echo b >d.b; chmod +x d.b; ln -s d/a l; submodule third/inner ../inner.git {inner}"
    );
    let commit = git::commit(&project, "app.git", &script);
    git::commit(&project, "app.git", "git tag -am one v1; echo newer >f");
    let adds = "ADD --keep-git-dir https://git.test/app.git#v1 /tagged\nADD --keep-git-dir=true https://git.test/app.git /head";
    project.write("Dockerfile", format!("FROM scratch\n{adds}"));
    let digest = project.mlimg("build Dockerfile").ok();

    project.mlimg("buildx build -o out .").ok();
    let ask = |folder: &str, question: &str| project.shell(&format!("cd out/{folder}; git {question}")).ok();
    for folder in ["tagged", "head", "tagged/third/inner"] {
        assert_eq!(ask(folder, "fsck --strict") + &ask(folder, "status --porcelain"), "");
        assert_eq!(ask(folder, "rev-list --count HEAD"), "1");
    }
    assert_eq!(ask("tagged", "describe --dirty"), "v1");
    assert_eq!(ask("tagged", "rev-parse HEAD"), commit);
    assert_eq!(ask("tagged", "remote get-url origin"), "https://git.test/app.git");
    assert_eq!(ask("head", "for-each-ref '--format=%(refname)'"), "refs/heads/main");
    contains(&ask("head", "submodule status"), &[&format!(" {inner} third/inner")]);

    git::commit(&project, "app.git", "echo newest >f; git gc -q --aggressive");
    assert_eq!(build_in_a_clone(&mut project, "").ok(), digest);
    project.mlimg("init --from Dockerfile").exits(2).says(&["--keep-git-dir"]);
}

/// OpenSSH's server, which lets in the key `key` as root.
struct SshServer {
    process: Child,
    port: u16,
}

impl SshServer {
    fn start(project: &Project) -> Self {
        project
            .shell("mkdir -p /run/sshd; for name in host key other; do ssh-keygen -qt ed25519 -N '' -f $name; done")
            .ok();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let folder = project.path("").display().to_string();
        let settings = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {folder}host\nAuthorizedKeysFile {folder}key.pub\nPidFile none\n\
             StrictModes no\nAcceptEnv GIT_PROTOCOL\nPasswordAuthentication no\nUsePAM yes"
        );
        project.write("sshd.conf", settings);
        let process = project.command("/usr/sbin/sshd").args(["-Df", "sshd.conf"]).stderr(Stdio::null()).spawn();
        let server = Self { process: process.unwrap(), port };
        let is_up = |_| {
            TcpStream::connect(("127.0.0.1", port)).map_err(|_| std::thread::sleep(Duration::from_millis(50))).is_ok()
        };
        assert!((0..600).any(is_up), "sshd did not start");
        server
    }
}

impl Drop for SshServer {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
fn git_fetches_over_ssh_with_this_machines_keys_and_a_lock_pins_that() {
    need!("git", "git-lfs", "/usr/sbin/sshd", "root");
    let mut project = Project::new();
    project.manifest(&DEBIAN.folder, "[apt]\npackages = ['git']");
    project.mlimg("build app.toml -o oci:base").ok();
    let SshServer { port, .. } = &SshServer::start(&project);
    let folder = project.path("").display().to_string();
    project.shell(&format!("echo \"[127.0.0.1]:{port} $(cat host.pub)\" >known")).ok();
    // The name `git` stands for root, as the tests make no account.
    let client = format!("ssh -F /dev/null -l root -p {port} -oHostName=127.0.0.1 -oUserKnownHostsFile={folder}known");
    project.variables.push(("GIT_SSH_COMMAND", client));

    git::commit(&project, "app", "echo first >f");
    let steps = format!(
        "RUN ssh-keyscan -p {port} 127.0.0.1 >/known_hosts
        RUN --mount=type=ssh git clone git@git.test:{folder}git/app /a && \
            git -c protocol.version=0 clone --depth 1 ssh://git@git.test{folder}git/app /b"
    );
    project.write("Dockerfile", format!("FROM oci:{folder}base\n{steps}"));
    project.mlimg("build Dockerfile --no-lock").exits(1).says(&["--network host"]);
    project.mlimg("build Dockerfile --no-lock --network host").exits(1).says(&["--ssh default"]);
    project
        .mlimg("build Dockerfile --no-lock --network host --ssh default=other")
        .exits(1)
        .says(&["Permission denied"]);
    let digest = project.mlimg("build Dockerfile --network host --ssh default=key").ok();
    let seen = project.inside("cat /a/f /b/f /known_hosts /a/.git/config; ls /usr/local/bin");
    contains(&seen, &["first\nfirst\n", project.read("host.pub").split(' ').nth(1).unwrap(), "url = git@git.test:"]);
    assert!(!seen.contains("ssh-keyscan"));

    git::commit(&project, "app", "echo second >f");
    project.empty_the_store();
    assert_eq!(project.mlimg("build Dockerfile --locked --ssh default=key").ok(), digest);
}

#[test]
fn a_cache_with_a_source_starts_from_that_and_lasts() {
    let project = Project::on_busybox();
    let build = |seed: &str, word: &str| {
        let mount = "--mount=type=cache,id=c,from=seed,source=/s,target=/c";
        let steps = format!("RUN {mount} echo {word} >>/c/d/f\nRUN {mount} cp /c/l /out");
        let seed = format!("RUN mkdir -p /s/d && echo {seed} >/s/d/f && ln -s d/f /s/l");
        project.write("Dockerfile", format!("FROM oci:base AS seed\n{seed}\nFROM oci:base\n{steps}"));
        project.mlimg("build Dockerfile --no-lock").ok();
        project.inside("xargs </out; test ! -e /c")
    };
    assert_eq!(build("one", "a"), "one a");
    assert_eq!(build("one", "b"), "one a b");
    assert_eq!(build("two", "c"), "two c");
}

#[test]
fn two_clones_give_one_digest_though_a_step_mounts_their_git_folders() {
    need!("git", "git-lfs");
    let project = Project::on_busybox();
    let step = "RUN --mount=type=bind,source=.git,target=/.git cat /.git/refs/heads/main >/version";
    project.write("git/app/Dockerfile", format!("FROM oci:{}\n{step}", project.path("base").display()));
    let commit = git::commit(&project, "app", "true");
    let digest = project.shell("cd git/app; $MLIMG build Dockerfile").ok();
    assert_eq!(project.shell("cd git/app; $MLIMG run -- cat /version").ok(), commit);
    let in_a_clone = "git clone -q --no-local git/app clone; cp -r git/app/Dockerfile.lock* clone; cd clone; $MLIMG build Dockerfile --locked";
    assert_eq!(project.shell(in_a_clone).ok(), digest);
}

#[test]
fn a_step_may_open_as_many_files_as_the_machine_allows() {
    let project = Project::on_busybox();
    project.dockerfile("RUN test $(ulimit -n) -ge 4096 && ulimit -n 2048");
    project.shell("ulimit -Sn 1024; $MLIMG build Dockerfile --no-lock").ok();
}
