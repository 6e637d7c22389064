//! Secrets stay where they are, and nothing of a project's or an image's runs with the host's powers.

use crate::need;
use crate::support::Project;
use crate::support::images::DEBIAN;
use crate::support::servers::{Response, Server};

#[test]
fn import_keeps_out_what_dockerignore_does() {
    let project = Project::new();
    project.shell("mkdir -p context/conf/public; cd context; touch main.py a.env conf/a.env conf/private conf/public/a conf/public/b.env").ok();
    project.write("context/.dockerignore", "\u{feff}conf\r\n!conf/public\r\n\r\n**/*.env\r\n.*\r\n");
    project.write("Dockerfile", "FROM a\nCOPY . /app\nCOPY conf /app/again\nCOPY *.env /app/\n");
    project.mlimg(&format!("init --from Dockerfile --context context --base oci:{}", DEBIAN.folder.display())).ok();
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside("cd /app; find . -type f | sort"), "./again/public/a\n./conf/public/a\n./main.py");
}

#[test]
fn a_secret_build_argument_reaches_no_manifest() {
    let project = Project::new();
    let dockerfile = r#"FROM scratch
ARG HF_TOKEN INDEX GPG_KEY=A035C8
RUN echo "$HF_TOKEN $GPG_KEY" >/a && pip install -i $INDEX a
"#;
    project.write("Dockerfile", dockerfile);
    for argument in ["HF_TOKEN=hf_madeUp0123456789madeUp", "INDEX=https://me:madeUp2@h.test/simple"] {
        let refused = project.mlimg(&format!("init --from Dockerfile --build-arg {argument}")).exits(2);
        assert!(!refused.stderr.contains("madeUp") && !project.path("app.toml").exists(), "{}", refused.stderr);
    }
    project.mlimg("init --from Dockerfile").ok();
    assert!(project.read("app.toml").contains("A035C8"));
}

#[test]
fn a_password_in_a_reference_is_not_printed() {
    let project = Project::new();
    project.write("app.toml", "base.image = 'me:madeUp@localhost:1/a'");
    for command in
        ["build a.lock --push me:madeUp@localhost:1/a", "verify me:madeUp@localhost:1/a --json", "lock app.toml"]
    {
        let outcome = project.mlimg(command).exits(2);
        assert!(!(outcome.stdout + &outcome.stderr).contains("madeUp"), "{command}");
    }
}

#[test]
fn a_projects_pip_py_is_not_run() {
    let mut project = Project::new();
    let server = Server::start(|_| Response::new(404, ""));
    project.write("pip.py", "open('ran', 'w')");
    project.write("pip.conf", format!("[global]\nindex-url = {}", server.url));
    // uv is there by now, whichever index is asked for the package.
    project.pip(&DEBIAN.folder, "packages = ['absent']");
    project.mlimg("lock app.toml").exits(1);
    project.variables.extend(["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"].map(|name| (name, String::new())));
    project.variables.push(("PIP_CONFIG_FILE", project.path("pip.conf").display().to_string()));
    project.manifest(&DEBIAN.folder, "[pip]\npackages = ['absent']");
    project.mlimg("lock app.toml").exits(1);
    assert!(!project.path("ran").exists() && !server.requests().is_empty());
}

#[test]
fn a_lock_cannot_send_out_a_variable() {
    let project = Project::with_empty_store();
    let server = Server::start(|_| Response::new(200, "a"));
    project.manifest(&DEBIAN.folder, &format!("[source.a]\nurl = '{}/a'", server.url));
    project.mlimg("lock app.toml").ok();
    project.write("app.lock", project.read("app.lock").replace("http://", "http://me:${HOME}@"));
    server.requests();
    project.shell("rm -r store; $MLIMG build app.lock --locked").exits(2).says(&["has a login in `url`"]);
    assert!(server.requests().is_empty());
}

#[test]
fn a_login_goes_to_no_plain_realm_of_a_secure_registry() {
    need!("openssl");
    let project = Project::new();
    let realm = Server::start(|_| Response::new(200, r#"{"token": "a"}"#));
    let script = r#"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1 \
        -addext basicConstraints=CA:FALSE -keyout key.pem -out cert.pem 2>/dev/null
echo "certificates = ['$PWD/cert.pem']" >settings.toml
python3 - <<'END'
import http.server, json, os, socket, ssl, subprocess, sys, threading
class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Bearer realm="REALM"')
        self.send_header("Content-Length", "0")
        self.end_headers()
    do_HEAD = do_GET
server, context = http.server.HTTPServer(("127.0.0.1", 0), Registry), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
def accept():
    client, address = server.socket.accept()
    if client.recv(1, socket.MSG_PEEK) == b"G":
        client.recv(9999)
        client.sendall(b"HTTP/1.0 400 This is a TLS server\r\nContent-Length: 0\r\n\r\n")
        raise OSError
    return context.wrap_socket(client, server_side=True), address
server.get_request = accept
threading.Thread(target=server.serve_forever, daemon=True).start()
host = f"127.0.0.1:{server.server_port}"
open("docker/config.json", "w").write(json.dumps({"auths": {host: {"auth": "bWU6cHc="}}}))
sys.exit(subprocess.call([os.environ["MLIMG"], "inspect", f"{host}/a"]))
END"#;
    project.shell(&script.replace("REALM", &realm.url)).exits(1).says(&["not encrypted"]);
    assert!(realm.requests().is_empty());
}

#[test]
fn commands_keep_only_the_capabilities_that_dpkg_needs() {
    let project = Project::new();
    project.manifest(
        &DEBIAN.folder,
        "[[step]]\nname = 'a'\nrun = \"grep -E '^Cap(Eff|Bnd)' /proc/self/status | cut -f2 >/a\"",
    );
    project.mlimg("build app.toml").ok();
    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE, SYS_CHROOT and SETFCAP.
    assert_eq!(project.inside("cat /a; grep ^CapBnd /proc/self/status | cut -f2"), ["00000000800404fb"; 3].join("\n"));
}
