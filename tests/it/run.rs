//! `mlimg run`, and the sandbox without root.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::need;
use crate::support::images::{DEBIAN, Layout};
use crate::support::servers::{Response, Server};
use crate::support::wheels::Wheel;
use crate::support::{MLIMG, Project, contains};

fn built(rest: &str) -> Project {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, rest);
    project.mlimg("build app.toml").ok();
    project
}

#[test]
fn commands_get_mounts_variables_limits_and_the_network() {
    let project = built("[run]\nshm-size = \"2GiB\"\nulimits = { stack = \"4MiB\", nofile = 512 }");
    assert_eq!(project.inside("ulimit -s; ulimit -n; df -h --output=size /dev/shm | tail -1"), "4096\n512\n 2.0G");
    project.write("my data/in", "text");
    project
        .mlimg("run -v 'my data:/data' -e 'A=b c' -- sh -c 'echo \"$A$MLIMG\" | cat /data/in - >/data/out; exit 7'")
        .exits(7);
    assert_eq!(project.read("my data/out"), "textb c\n");
    project.mlimg("run -v 'my data:/data:ro' -- touch /data/x").exits(1).says(&["Read-only"]);
    project.mlimg("run -- absent").exits(127).says(&["cannot run `absent`"]);
    assert_eq!(
        project.shell("echo 'touch /new; echo piped' | $MLIMG run app.lock; $MLIMG run -- test ! -e /new").ok(),
        "piped"
    );
    let server = Server::start(|_| Response::new(200, "reached"));
    contains(
        &project
            .inside(&format!("python3 -c 'import urllib.request as r; print(r.urlopen(\"{}\").read())'", server.url)),
        &["reached"],
    );
}

#[test]
fn a_signal_reaches_the_command() {
    let project = built("");
    let script = "trap 'exit 9' TERM; echo ready; sleep 60 & wait";
    let mut child =
        project.command(MLIMG).args(["run", "--", "sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    project.shell(&format!("kill {}", child.id())).ok();
    assert_eq!(child.wait().unwrap().code(), Some(9));
}

#[test]
fn the_shell_has_a_terminal_with_job_control() {
    need!("script");
    let project = built("[user]\nname = \"dev\"");
    project.write(
        "typed",
        "tty; stty size; echo again >/dev/stdout\nsleep 30 &\nkill %1; wait; echo $((6 * 7)); exit 5\n",
    );
    let session = project.shell("(cat typed; while [ ! -e over ]; do sleep 0.1; done) | script -qec 'stty rows 31 cols 97; $MLIMG run; code=$?; touch over; exit $code' /dev/null");
    let session = session.exits(5).says(&["dev@mlimg", "/dev/pts/0", "31 97", "again\r", "[1] ", "42"]);
    assert!(!session.stdout.contains("no job control"));
}

#[test]
fn an_ordinary_user_needs_subordinate_ids_only_for_apt() {
    need!("root", "newuidmap", "unshare", "setpriv");
    for (has_subordinate_ids, uid) in [(false, 1000), (true, 1000), (true, 1_553_201_121)] {
        let project = Project::new();
        Wheel::new("a", "1").save(&project);
        project.pip(
            &Layout::debian(&project).save(),
            &format!("packages = [\"a\"]\n[verify]\nimports = [\"a\"]\n[user]\nname = \"dev\"\nuid = {uid}"),
        );
        let digest = project.mlimg("build app.toml").ok();
        let script = r#""$MLIMG" build ../app.lock --verify; "$MLIMG" run -v .:/out -- sh -ec 'id -un; touch ~/x /out/made'; stat -c %U made; ls store/tmp"#;
        assert_eq!(project.as_ordinary_user(has_subordinate_ids, script).ok(), format!("{digest}\ndev\nnobody"));
    }
    let project = Project::new();
    project.write("app.toml", "[base]\nbootstrap = true");
    project
        .as_ordinary_user(false, "\"$MLIMG\" lock ../app.toml -o app.lock")
        .exits(3)
        .says(&["subordinate IDs", "/etc/subuid"]);
}

#[test]
fn run_takes_a_file_of_variables_a_user_and_an_entry_point_and_says_when_files_are_newer() {
    let project = Project::on_busybox();
    project.write("code", "first");
    project.dockerfile("COPY code /\nENV A=own\nCMD echo started $A $B $(id -un)");
    project.mlimg("build Dockerfile").ok();
    project.write("variables", "\u{feff}# A comment\r\n\r\nA='one' two\r\nB=file\r\n");
    let started = project.mlimg("run --start --env-file variables -e B=flag --user app");
    assert!(!started.stderr.contains("older"));
    assert_eq!(started.ok(), "started 'one' two flag app");
    assert_eq!(project.mlimg("run --entrypoint cat -- /code").ok(), "first");
    project.write("variables", "export A=made-up");
    assert!(!project.mlimg("run --env-file variables").exits(2).says(&["line 1"]).stderr.contains("made-up"));

    project.write("code", "second");
    project.mlimg("run -- true").exits(0).says(&["older than its files", "mlimg build Dockerfile"]);
    project
        .write("app.toml", "base.image = 'oci:base'\ncopy = [{ from = 'code', to = '/', late = true, pin = false }]");
    project.mlimg("build app.toml").ok();
    assert!(!project.mlimg("run -- true").stderr.contains("older"));
    project.write("code", "third");
    project.mlimg("run -- true").exits(0).says(&["older than its files", "mlimg build app.toml"]);
}
