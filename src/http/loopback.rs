//! A short-lived HTTP server on the loopback address. uv and apt fetch through one, so that they
//! get this machine's mirrors, certificates and logins without ever holding a credential.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::store::Digest;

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
    let respond = |stream: TcpStream| -> Result<()> {
        let path = request_path(&stream)?;
        // A client that takes this for its proxy sends a whole URL.
        let reply = path.split_once(&prefix).map_or(Ok(Reply::status(404)), |(_, rest)| answer(rest));
        let reply = reply.unwrap_or_else(|error| {
            if let Ok(mut first) = first_error.lock() {
                first.get_or_insert(error);
            }
            // Not a 5xx, which the client would retry.
            Reply::status(424)
        });
        Ok(write_reply(stream, reply)?)
    };
    let result = std::thread::scope(|scope| {
        let stop = Stop { flag: &stopping, address: listener.local_addr()? };
        scope.spawn(|| {
            let open = listener.incoming().take_while(|_| !stopping.load(Ordering::SeqCst));
            for stream in open.flatten() {
                scope.spawn(|| respond(stream).ok());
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

fn request_path(mut stream: &TcpStream) -> Result<String> {
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let (mut head, mut length) = ([0; 1 << 16], 0);
    loop {
        let (count, mut headers) = (stream.read(&mut head[length..])?, [httparse::EMPTY_HEADER; 64]);
        ensure!(count > 0, "the request is cut short or too long");
        length += count;
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&head[..length])?.is_complete() {
            return Ok(request.path.unwrap_or_default().to_owned());
        }
    }
}

fn write_reply(mut stream: TcpStream, mut reply: Reply) -> io::Result<()> {
    let reason = reqwest::StatusCode::from_u16(reply.status).ok().and_then(|status| status.canonical_reason());
    let length = reply.length.map(|length| format!("Content-Length: {length}\r\n"));
    let head = format!(
        "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: close\r\n{}\r\n",
        reply.status,
        reason.unwrap_or("Unknown"),
        reply.content_type,
        length.unwrap_or_default()
    );
    stream.set_nodelay(true)?;
    stream.write_all(head.as_bytes())?;
    io::copy(&mut reply.body, &mut stream).map(drop)
}
