//! A short-lived HTTP server on the loopback address. uv and apt fetch through one, so that they
//! get this machine's mirrors, certificates and logins without ever holding a credential.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE};

use super::server::{Responder, Server};
use crate::platform::store::Digest;

/// Another user's idle connection must not keep the server from ending.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Reply {
    pub status: u16,
    pub content_type: &'static str,
    pub length: Option<u64>,
    pub body: Box<dyn Read>,
}

impl Reply {
    pub fn bytes(content_type: &'static str, body: Vec<u8>) -> Self {
        Self { status: 200, content_type, length: Some(body.len() as u64), body: Box::new(io::Cursor::new(body)) }
    }

    pub fn status(status: u16) -> Self {
        Self { status, ..Self::bytes("text/plain", Vec::new()) }
    }

    fn send(self, responder: Responder) -> Result<()> {
        let mut head = hyper::Response::builder().status(self.status);
        head = head.header(CONTENT_TYPE, self.content_type).header(CONNECTION, "close");
        if let Some(length) = self.length {
            head = head.header(CONTENT_LENGTH, length);
        }
        responder.send(head.body(())?, self.body)
    }
}

/// Serves `answer` while `client` runs with the server's URL. `answer` gets the path below that
/// URL. Returns what `client` returned, and the first error of `answer`.
pub fn serve<T>(
    answer: impl Fn(&str) -> Result<Reply> + Sync,
    client: impl FnOnce(&str) -> Result<T>,
) -> Result<(T, Option<anyhow::Error>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    // Other users of this machine can reach the port, but do not know the path.
    let mut random = [0; 32];
    getrandom::fill(&mut random)?;
    let prefix = format!("/{}/", &Digest::of(random).hex()[..32]);
    let (stopping, first_error) = (AtomicBool::new(false), Mutex::new(None));
    let respond = |request: hyper::Request<bytes::Bytes>, responder| {
        let path = request.uri().to_string();
        // A client that takes this for its proxy sends a whole URL.
        let reply = path.split_once(&prefix).map_or(Ok(Reply::status(404)), |(_, rest)| answer(rest));
        let reply = reply.unwrap_or_else(|error| {
            if let Ok(mut first) = first_error.lock() {
                first.get_or_insert(error);
            }
            // Not a 5xx, which the client would retry.
            Reply::status(424)
        });
        // A client that gets no reply says so itself.
        reply.send(responder).ok();
    };
    let converse = |stream| {
        let server = Server::new(Some(PATIENCE))?;
        server.converse(server.adopt(stream)?, &respond).map(drop)
    };
    let result = std::thread::scope(|scope| {
        let stop = Stop { flag: &stopping, address: listener.local_addr()? };
        scope.spawn(|| {
            let open = listener.incoming().take_while(|_| !stopping.load(Ordering::SeqCst));
            for stream in open.flatten() {
                scope.spawn(|| converse(stream).ok());
            }
        });
        client(&format!("http://{}{}", stop.address, prefix.trim_end_matches('/')))
    })?;
    Ok((result, first_error.into_inner().ok().flatten()))
}

struct Stop<'a> {
    flag: &'a AtomicBool,
    address: SocketAddr,
}

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.flag.store(true, Ordering::SeqCst);
        // Wakes the thread that waits for a connection.
        TcpStream::connect(self.address).ok();
    }
}
