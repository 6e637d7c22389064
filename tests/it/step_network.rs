//! What the proxy does with servers that fail, and with addresses of this machine.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use crate::need;
use crate::support::servers::{Response, Server, give_names, web};
use crate::support::wheels::noise;
use crate::support::{Project, contains, sha256};

#[test]
fn loopback_is_the_steps_own_unless_the_host_is_asked_for() {
    need!("busybox");
    let project = Project::on_busybox();
    let host = Server::start(|_| Response::new(200, "host")).host;
    project.dockerfile(&format!(
        "RUN echo step >/tmp/who; httpd -h /tmp -p {host}; wget -qO /seen {host}/who; env >/variables"
    ));
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /seen; grep -ci '_proxy=' /variables || :"), "step\n0");
    project.dockerfile(&format!("RUN wget -qO /seen {host}/who"));
    project.mlimg("build Dockerfile").exits(1);
    project.mlimg("build Dockerfile --network host").ok();
    assert_eq!(project.mlimg("run Dockerfile.lock -- cat /seen").ok(), "host");
}

#[test]
fn an_outage_or_a_cut_body_is_never_pinned() {
    need!("busybox");
    let project = Project::on_busybox();
    let _web = web(&project, |request| match request.path.as_str() {
        "/busy" => Response::new(503, "").with("Retry-After", "0"),
        _ => Response { cut_after: Some(3), ..Response::new(200, "mkdir /opt/tool") },
    });
    for path in ["/busy", "/cut"] {
        project.dockerfile(&format!("RUN wget -qO /a web.test{path} || echo fallback >/a"));
        project.mlimg("build Dockerfile").exits(1).says(&[path]);
        assert!(!project.path("Dockerfile.lock").exists());
    }
}

#[test]
fn a_cut_body_is_resumed_a_limit_is_waited_out_and_polling_ends() {
    need!("busybox");
    let project = Project::on_busybox();
    let (body, window, polled) = (noise(1, 3 << 20), OnceLock::new(), AtomicUsize::new(0));
    let hash = sha256(&body);
    let _web = web(&project, move |request| match request.path.as_str() {
        "/large" => Response { cut_after: Some(1 << 20), ..Response::ranged(&body, request) },
        // For longer than any other failure is tried.
        "/limited" if window.get_or_init(Instant::now).elapsed().as_secs() < 5 => {
            Response::new(429, "").with("RateLimit", "\"api\";r=0;t=5")
        }
        "/export" if polled.fetch_add(1, Ordering::Relaxed) == 0 => Response::new(404, ""),
        _ => Response::new(200, "ready"),
    });
    project
        .dockerfile("RUN wget -q web.test/large web.test/limited && until wget -q web.test/export; do sleep 0.1; done");
    project.mlimg("build Dockerfile --check").ok();
    assert_eq!(project.inside("sha256sum large | cut -c-64; cat limited export"), format!("{hash}\nreadyready"));
}

#[test]
fn a_body_streams_and_a_request_ends_with_its_step() {
    need!("busybox");
    let project = Project::on_busybox();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        // Each body starts, and never ends.
        let start = |mut stream: std::net::TcpStream| {
            std::io::Read::read(&mut stream, &mut [0; 4096]).ok();
            std::io::Write::write_all(&mut stream, b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nthe start\n").ok();
            stream
        };
        listener.incoming().flatten().map(start).collect::<Vec<_>>()
    });
    let get =
        format!("(printf 'GET /a HTTP/1.1\\r\\nHost: {host}\\r\\n\\r\\n'; sleep 999) | nc 127.0.0.1 {}", host.port());
    let step =
        format!("[[step]]\nname = 'get'\nnetwork = 'record'\ntimeout = '10s'\nshell = ['sh', '-c']\nrun = '''{get}'''");
    project.write("app.toml", format!("base.image = 'oci:base'\n{step}"));
    project.mlimg("lock app.toml --network host").exits(1).says(&["the start", "time"]);
    project.dockerfile(&format!("RUN timeout 1 wget -q {host}/optional || true"));
    project.mlimg("lock Dockerfile --network host").exits(1).says(&["/optional", "had not finished"]);
}

#[test]
fn replies_arrive_as_they_were_sent_but_a_token_service_is_kept_without_its_token() {
    need!("busybox");
    let project = Project::on_busybox();
    const DATA: &str = r#"{"token": "<|begin_of_sentence|>", "access_token": "a-word-in-a-vocabulary"}"#;
    let store = Server::start(|_| Response::new(200, "weights"));
    let server = Server::start(|request| match (request.path.as_str(), request.header("authorization")) {
        ("/special.json", _) => Response::new(200, DATA),
        ("/absent", _) => Response::new(404, "no such file").with("X-Error-Code", "EntryNotFound"),
        ("/token", _) => Response::new(200, r#"{"token":"madeUp0123456789"}"#),
        (_, "Bearer madeUp0123456789") => Response::new(307, "").with("Location", "http://store.test/blob?sig=1"),
        _ => Response::new(401, "").with("WWW-Authenticate", "Bearer realm=\"http://web.test/token\""),
    });
    give_names(&project, &[("web", &server), ("store", &store)]);
    project.dockerfile(
        r#"RUN wget -q web.test/special.json; wget -q web.test/v2/; \
    (printf 'GET /absent HTTP/1.0\r\nHost: web.test\r\n\r\n'; sleep 1) | nc web.test 80 >headers; \
    token=$(wget -qO- web.test/token | cut -d'"' -f4); \
    wget -SqO blob --header "Authorization: Bearer $token" web.test/v2/a/blobs/b 2>>headers"#,
    );
    project.mlimg("build Dockerfile --check").ok();
    assert_eq!(project.inside("cat special.json blob"), format!("{DATA}weights"));
    // The Hub's client needs the first, and ollama the second.
    contains(
        &project.inside("cat headers").to_lowercase(),
        &["x-error-code: entrynotfound", "no such file", "location: http://web.test/v2/"],
    );
    assert_eq!(project.shell("grep -rl madeUp Dockerfile.lock store || :").ok(), "");
}

#[test]
fn a_header_that_a_step_chooses_is_part_of_its_request() {
    need!("busybox");
    let project = Project::on_busybox();
    let _web = web(&project, |request| Response::new(200, request.header("x-edition")));
    let ask = |edition: &str| {
        format!("wget -qO- --header \"X-Edition: {edition}\" --header \"X-Request-Id: $RANDOM\" web.test/ >>/out")
    };
    project.dockerfile(&format!("ARG LAST=b\nRUN {}; {}", ask("a"), ask("$LAST")));
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /out"), "ab");
    project.mlimg("build Dockerfile --build-arg LAST=c --locked").exits(2).says(&["the lock is stale"]);
    project.mlimg("build Dockerfile --build-arg LAST=c").ok();
    assert_eq!(project.inside("cat /out"), "ac");
}

#[test]
fn answers_that_a_lock_cannot_tell_apart_are_refused_and_need_no_lock() {
    need!("busybox");
    let project = Project::on_busybox();
    let count = AtomicUsize::new(0);
    let _web = web(&project, move |request| match request.path.as_str() {
        "/who" => Response::new(200, request.header("authorization")),
        "/next" => Response::new(200, (count.fetch_add(1, Ordering::Relaxed) % 2).to_string()),
        _ => Response::new(200, "same"),
    });
    let twice = |request: &str| project.dockerfile(&format!("RUN for it in a b; do wget -qO- {request}; done >/out"));
    for (request, out) in [("--header Authorization:$it web.test/who", "ab"), ("--post-data x web.test/next", "01")] {
        twice(request);
        project.mlimg("build Dockerfile").exits(1).says(&["different answers", "a step of its own"]);
        project.mlimg("build Dockerfile --no-lock").ok();
        assert_eq!(project.inside("cat /out"), out);
    }
    twice("web.test/next");
    project.mlimg("build Dockerfile --no-lock").ok();
    assert_eq!(project.inside("cat /out"), "01");
    twice("--header Authorization:$it web.test/same");
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /out"), "samesame");
}

#[test]
fn an_added_step_does_not_get_the_answer_to_the_credentials_or_the_post_of_another() {
    need!("busybox");
    let project = Project::on_busybox();
    let count = AtomicUsize::new(0);
    let _web = web(&project, move |request| match request.path.as_str() {
        "/next" => Response::new(200, count.fetch_add(1, Ordering::Relaxed).to_string()),
        header => Response::new(200, request.header(&header[1..])),
    });
    let requests = "--header Authorization:$it web.test/authorization;--header X-Api-Key:$it web.test/x-api-key;\
                    --post-data x web.test/next";
    let asking = Vec::from_iter(requests.split(';').map(|request| format!("wget -qO- {request} >>/out"))).join("; ");
    project.dockerfile(&format!("RUN it=a; {asking}"));
    project.mlimg("build Dockerfile").ok();
    project.dockerfile(&format!("RUN it=a; {asking}\nRUN it=b; {asking}"));
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /out"), "aa0bb1");
}
