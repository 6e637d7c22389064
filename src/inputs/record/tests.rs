//! A tape between a client's bytes and a real loopback server, with no sandbox.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

use super::wire::Request;
use super::{Mode, Response, Secrets, Tape};
use crate::format::Format;
use crate::machine::Machine;
use crate::machine::grants::Grants;
use crate::platform::http::loopback::{self, Reply};
use crate::platform::http::{Http, server};
use crate::platform::settings::Settings;
use crate::platform::store::Store;

struct Played {
    replies: String,
    responses: Vec<Response>,
    failure: Option<String>,
}

fn play(machine: &Machine, mode: Mode, known: &[Response], secrets: Secrets, urls: &[String]) -> Played {
    let tape = Tape::new(super::Fetcher { machine, layers: &[] }, mode, Format::NEWEST, known, secrets);
    let requests: String = urls.iter().map(|url| format!("GET {url} HTTP/1.1\r\n\r\n")).collect();
    let replies = std::thread::scope(|scope| {
        let answer = |request, client| {
            let request = Request::decode(request).unwrap();
            tape.answer(scope, &request, &request.target.parse().unwrap(), client).ok();
        };
        server::exchange(requests.as_bytes(), &answer).0
    });
    Played { replies, responses: tape.responses(), failure: tape.verdict(&Ok(())).map(|error| format!("{error:#}")) }
}

/// `test` gets the address of a server whose replies have their paths and their numbers.
fn with_server(test: impl FnOnce(&Machine, &str)) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let grants = Grants { host_network: true, ..Grants::default() };
    let machine = Machine::new(&store, Settings::default(), Http::new(&Settings::default(), false), 1, grants.into());
    let count = AtomicUsize::new(1);
    let answer = |path: &str| -> Result<Reply> {
        let body = format!("<{path} {}>", count.fetch_add(1, Ordering::Relaxed));
        Ok(Reply::bytes("text/plain", body.into()))
    };
    let client = |url: &str| {
        test(&machine, url.trim_end_matches('/'));
        Ok(())
    };
    loopback::serve(answer, client).unwrap();
}

#[test]
fn a_replay_has_the_recorded_answers_and_fails_on_any_other_request() {
    with_server(|machine, url| {
        let [old, new] = ["old", "new"].map(|path| format!("{url}/{path}"));
        let first = play(machine, Mode::Recording, &[], Secrets::default(), &[old.clone(), old.clone()]);
        assert_eq!((first.replies.matches("<old 1>").count(), first.responses.len()), (2, 1), "{}", first.replies);

        let both = [old, new.clone()];
        let replay = play(machine, Mode::Replaying, &first.responses, Secrets::default(), &both);
        assert!(replay.replies.contains("<old 1>") && !replay.replies.contains("<new"), "{}", replay.replies);
        assert!(replay.failure.unwrap().contains(&new));

        let more = play(machine, Mode::Recording, &first.responses, Secrets::default(), &both);
        assert!(more.replies.contains("<old 1>") && more.replies.contains("<new 2>"), "{}", more.replies);
        assert_eq!((more.responses.len(), more.failure), (2, None));
    });
}

#[test]
fn a_secret_and_a_signature_reach_the_server_and_not_the_responses() {
    with_server(|machine, url| {
        let mut secrets = Secrets::default();
        secrets.add("A", b"very-private-value".to_vec());
        let urls = [format!("{url}/very-private-value?sig=also-private")];
        let played = play(machine, Mode::Recording, &[], secrets, &urls);
        assert!(played.replies.contains("<very-private-value?sig=also-private 1>"), "{}", played.replies);
        assert!(!format!("{:?}", played.responses).contains("private"), "{:?}", played.responses);
    });
}
