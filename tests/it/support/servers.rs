//! Loopback servers: a real docker-registry, and a small one for files and faults.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::json;

use super::Project;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// The same, not decoded.
    pub target: String,
    pub body: Vec<u8>,
    headers: BTreeMap<String, String>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

#[derive(Default)]
pub struct Response {
    /// 0 hangs up without a word.
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The connection breaks after so many bytes of the body.
    pub cut_after: Option<usize>,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// A file, honouring closed ranges, or a folder's listing.
    pub fn file(path: &Path, request: &Request) -> Self {
        if let Ok(entries) = std::fs::read_dir(path) {
            let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
            return Self::new(
                200,
                names.map(|name| format!("<a href=\"{}\">x</a>", name.replace('+', "%2B"))).collect::<String>(),
            )
            .with("Content-Type", "text/html");
        }
        std::fs::read(path).map_or_else(|_| Self::new(404, ""), |bytes| Self::ranged(&bytes, request))
    }

    pub fn ranged(bytes: &[u8], request: &Request) -> Self {
        let Some((first, last)) =
            request.header("range").strip_prefix("bytes=").and_then(|range| range.split_once('-'))
        else {
            return Self::new(200, bytes);
        };
        let (Ok(first), Ok(last)) = (first.parse::<usize>(), last.parse::<usize>()) else { return Self::new(416, "") };
        let last = last.min(bytes.len() - 1);
        Self::new(206, &bytes[first..=last]).with("Content-Range", format!("bytes {first}-{last}/{}", bytes.len()))
    }
}

pub struct Server {
    /// `127.0.0.1:PORT`
    pub host: String,
    pub url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (host, log) = (listener.local_addr().unwrap().to_string(), Arc::new(Mutex::new(Vec::new())));
        let server = Self { url: format!("http://{host}"), host, log: log.clone() };
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let mut reader = BufReader::new(&stream);
                let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let Some(first) = lines.next() else { continue };
                let path =
                    percent_encoding::percent_decode_str(first.split(' ').nth(1).unwrap()).decode_utf8_lossy().into();
                let headers = lines
                    .filter_map(|line| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into())));
                let mut request = Request {
                    method: first.split(' ').next().unwrap().into(),
                    path,
                    target: first.split(' ').nth(1).unwrap().into(),
                    body: Vec::new(),
                    headers: headers.collect(),
                };
                reader
                    .take(request.header("content-length").parse().unwrap_or(0))
                    .read_to_end(&mut request.body)
                    .unwrap();
                log.lock().unwrap().push(request.clone());
                let Response { status, headers, body, cut_after } = answer(&request);
                if status == 0 {
                    continue;
                }
                let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
                let head = format!(
                    "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
                    body.len()
                );
                stream
                    .write_all(&[head.as_bytes(), &body[..cut_after.unwrap_or(usize::MAX).min(body.len())]].concat())
                    .ok();
            }
        });
        server
    }

    pub fn folder(folder: PathBuf) -> Self {
        Self::start(move |request| Response::file(&folder.join(&request.path[1..]), request))
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

pub struct Registry {
    pub host: String,
    processes: Vec<Child>,
}

impl Registry {
    /// With `login`, it takes only the user `me` with that password.
    pub fn start(project: &Project, login: Option<&str>) -> Self {
        login.iter().for_each(|password| drop(project.shell(&format!("htpasswd -Bbc htpasswd me {password}")).ok()));
        Self::with(
            project,
            if login.is_some() { "auth:\n  htpasswd:\n    realm: test\n    path: htpasswd\n" } else { "" },
        )
    }

    /// With TLS under the authority `ca.pem`, and tokens that only `me:s3cret` gets.
    pub fn secure(project: &Project) -> Self {
        let new = "openssl req -x509 -newkey rsa:2048 -nodes -days 2";
        project.shell(&format!("{new} -subj /CN=tests -keyout ca.key -out ca.pem
            {new} -subj /CN=registry -keyout tls.key -out tls.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1,DNS:localhost -addext basicConstraints=CA:FALSE")).ok();
        let authority: String = project.read("ca.pem").lines().filter(|line| !line.starts_with('-')).collect();
        let key = project.path("ca.key");
        let tokens = Server::start(move |request| {
            if request.header("authorization") != format!("Basic {}", STANDARD.encode("me:s3cret")) {
                return Response::new(if request.method == "GET" { 401 } else { 404 }, "");
            }
            let scopes = request
                .path
                .split(['?', '&', '+', ' '])
                .filter_map(|part| part.trim_start_matches("scope=").strip_prefix("repository:")?.split_once(':'));
            let access: Vec<_> = scopes.map(|(name, actions)| json!({"type": "repository", "name": name, "actions": actions.split(',').collect::<Vec<_>>()})).collect();
            let claims = json!({"iss": "tests", "aud": "registry", "sub": "me", "exp": jiff::Timestamp::now().as_second() + 300, "access": access});
            let text = [json!({"alg": "RS256", "typ": "JWT", "x5c": [authority]}), claims]
                .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
                .join(".");
            let signature = Command::new("sh")
                .args(["-c", r#"printf %s "$0" | openssl dgst -sha256 -sign "$1""#, &text])
                .arg(&key)
                .output()
                .unwrap()
                .stdout;
            Response::new(200, json!({"token": format!("{text}.{}", URL_SAFE_NO_PAD.encode(signature))}).to_string())
        });
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let arguments = [
            format!("OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,cert=tls.pem,key=tls.key,verify=0"),
            format!("TCP:{}", tokens.host),
        ];
        let front = project.command("socat").args(arguments).stderr(Stdio::null()).spawn().unwrap();
        let auth = format!(
            "auth:\n  token: {{realm: 'https://localhost:{port}/token', service: registry, issuer: tests, rootcertbundle: ca.pem}}\n"
        );
        let mut registry = Self::with(project, &format!("  tls: {{certificate: tls.pem, key: tls.key}}\n{auth}"));
        registry.processes.push(front);
        registry
    }

    /// `rest` goes on from the section `http`.
    fn with(project: &Project, rest: &str) -> Self {
        let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let config = format!(
            "version: 0.1\nstorage:\n  filesystem:\n    rootdirectory: {}\nhttp:\n  addr: {host}\n{rest}",
            project.path("registry").display()
        );
        project.write("registry.yml", config);
        let process = project
            .command("docker-registry")
            .args(["serve", "registry.yml"])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let registry = Self { host, processes: vec![process.unwrap()] };
        let is_up =
            |_| TcpStream::connect(&registry.host).map_err(|_| std::thread::sleep(Duration::from_millis(50))).is_ok();
        assert!((0..600).any(is_up), "docker-registry did not start");
        registry
    }

    /// The registry's own answer, for a proxy to pass on.
    pub fn forward(host: &str, request: &Request) -> Response {
        static CLIENT: LazyLock<reqwest::blocking::Client> =
            LazyLock::new(|| reqwest::blocking::Client::builder().no_proxy().build().unwrap());
        let mut outgoing = CLIENT
            .request(request.method.parse().unwrap(), format!("http://{host}{}", request.target))
            .body(request.body.clone());
        for name in ["host", "accept", "content-type", "content-range", "range", "authorization"]
            .into_iter()
            .filter(|name| !request.header(name).is_empty())
        {
            outgoing = outgoing.header(name, request.header(name));
        }
        let reply = outgoing.send().unwrap();
        let kept = ["location", "range", "content-range", "content-type", "docker-content-digest", "www-authenticate"];
        let headers = kept
            .into_iter()
            .filter_map(|name| Some((name, reply.headers().get(name)?.to_str().ok()?.to_owned())))
            .collect();
        Response { status: reply.status().as_u16(), headers, body: reply.bytes().unwrap().into(), cut_after: None }
    }

    /// Pushes the project's `base/`, with Docker's media types.
    pub fn push(&self, project: &Project, name: &str, options: &str) {
        let destination = format!("docker://{}/{name}", self.host);
        project.shell(&format!("skopeo --insecure-policy copy -q --format v2s2 --dest-tls-verify=false {options} oci:base {destination}")).ok();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        for process in &mut self.processes {
            process.kill().ok();
            process.wait().ok();
        }
    }
}

/// `registry` behind GitLab's published rule: a manifest with an artifact type that it does not know is refused.
pub fn like_gitlab(registry: &Registry) -> Server {
    let host = registry.host.clone();
    Server::start(move |request| {
        let manifest = serde_json::from_slice::<serde_json::Value>(&request.body).unwrap_or_default();
        match manifest["artifactType"].as_str().filter(|_| request.path.contains("/manifests/")) {
            Some(kind) => {
                let error = json!({"code": "MANIFEST_INVALID", "message": "manifest invalid", "detail": format!("unknown media type: {kind}")});
                Response::new(400, json!({"errors": [error]}).to_string())
            }
            None => Registry::forward(&host, request),
        }
    })
}

/// Has `NAME.test` lead to each server, by HTTP and HTTPS.
pub fn give_names(project: &Project, servers: &[(&str, &Server)]) {
    let mut settings = String::from("[mirrors]\n");
    for (name, server) in servers {
        settings += &format!("'http://{name}.test' = '{0}'\n'https://{name}.test' = '{0}'\n", server.url);
    }
    project.write("settings.toml", settings);
}

/// Starts a server that steps reach as `web.test`.
pub fn web(project: &Project, answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Server {
    let server = Server::start(answer);
    give_names(project, &[("web", &server)]);
    server
}
