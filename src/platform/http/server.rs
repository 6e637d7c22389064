//! The server's side of HTTP/1.1, for the loopback relay and the recording proxy.
//!
//! hyper speaks the protocol. The answers block on disks and on other servers, so each is made on a thread of its own.

use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

const LONGEST_HEAD: usize = 64 << 10;
pub const LONGEST_BODY: usize = 64 << 20;
const PIECE: usize = 128 << 10;

type Piece = io::Result<Frame<Bytes>>;

/// Serves one connection.
pub struct Server {
    runtime: tokio::runtime::Runtime,
    /// How long a client may take to say what it wants.
    patience: Option<Duration>,
}

/// If it is dropped unused, the connection is cut.
pub struct Responder {
    head: oneshot::Sender<Response<()>>,
    body: mpsc::Sender<Piece>,
}

/// The client sent something that is not HTTP, or is too long.
#[derive(Debug, Clone, derive_more::Display)]
pub struct Malformed(String);

impl std::error::Error for Malformed {}

impl Responder {
    /// Returns once the client has taken all of `body`, or has gone.
    pub fn send(self, head: Response<()>, mut body: impl Read) -> Result<()> {
        self.head.send(head).ok().context("the client has gone")?;
        loop {
            let mut buffer = vec![0; PIECE];
            let piece = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => Ok(Frame::data(Bytes::from(buffer).slice(..count))),
                // This cuts the connection, so that the client does not take a part for the whole.
                Err(error) => Err(error),
            };
            let is_last = piece.is_err();
            if self.body.blocking_send(piece).is_err() || is_last {
                return Ok(());
            }
        }
    }
}

impl Server {
    pub fn new(patience: Option<Duration>) -> Result<Self> {
        Ok(Self { runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?, patience })
    }

    pub fn adopt(&self, stream: std::net::TcpStream) -> Result<tokio::net::TcpStream> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let _entered = self.runtime.enter();
        Ok(tokio::net::TcpStream::from_std(stream)?)
    }

    pub fn wait_for<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// Answers requests until the client has done, or has been granted a `CONNECT`. Returns the stream.
    pub fn converse<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        answer: &(dyn Fn(Request<Bytes>, Responder) + Sync),
    ) -> Result<S> {
        let mut options = hyper::server::conn::http1::Builder::new();
        // BusyBox's wget closes its side once it has asked, and a date could end up in a step's files.
        options.half_close(true).auto_date_header(false).title_case_headers(true);
        options.max_buf_size(LONGEST_HEAD).max_headers(128);
        options.timer(TokioTimer::new()).header_read_timeout(self.patience);
        std::thread::scope(|scope| {
            let service = hyper::service::service_fn(|request: Request<Incoming>| async move {
                let request = whole(request).await?;
                let (head_sender, head) = oneshot::channel();
                let (body_sender, mut body) = mpsc::channel(4);
                scope.spawn(move || answer(request, Responder { head: head_sender, body: body_sender }));
                let pieces = futures_util::stream::poll_fn(move |context| body.poll_recv(context));
                Ok::<_, BoxError>(head.await?.map(|()| StreamBody::new(pieces)))
            });
            let connection = options.serve_connection(TokioIo::new(stream), service);
            let parts = self.wait_for(connection.without_shutdown()).map_err(classified)?;
            Ok(parts.io.into_inner())
        })
    }
}

type BoxError = Box<dyn std::error::Error + Send + Sync>;

async fn whole(request: Request<Incoming>) -> Result<Request<Bytes>, BoxError> {
    let (head, body) = request.into_parts();
    match Limited::new(body, LONGEST_BODY).collect().await {
        Ok(body) => Ok(Request::from_parts(head, body.to_bytes())),
        Err(error) if error.is::<http_body_util::LengthLimitError>() => {
            Err(Malformed(format!("a request has a body of more than {} MiB", LONGEST_BODY >> 20)).into())
        }
        Err(error) => Err(error),
    }
}

fn classified(error: hyper::Error) -> anyhow::Error {
    match std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<Malformed>()) {
        Some(malformed) => anyhow!(malformed.clone()),
        None if error.is_parse_too_large() => anyhow!(Malformed("a request has more than 64 KiB of headers".into())),
        None if error.is_parse() => anyhow!(Malformed(error.to_string())),
        None => anyhow!(error),
    }
}

/// What a client that sends `requests` and then closes its side gets back, and how the conversation ended.
#[cfg(test)]
pub fn exchange(requests: &[u8], answer: &(dyn Fn(Request<Bytes>, Responder) + Sync)) -> (String, Result<()>) {
    let mut replies = Vec::new();
    let ended = Server::new(None).unwrap().converse(tokio::io::join(requests, &mut replies), answer).map(drop);
    (String::from_utf8_lossy(&replies).into_owned(), ended)
}

#[test]
fn requests_in_a_row_are_answered_in_order_and_a_malformed_one_is_told_apart() {
    let echo = |request: Request<Bytes>, responder: Responder| {
        responder.send(Response::new(()), request.body().as_ref()).unwrap();
    };
    let requests = "POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n0\r\n\r\n\
                    POST /b HTTP/1.1\r\nContent-Length: 3\r\n\r\ntwo";
    let (replies, ended) = exchange(requests.as_bytes(), &echo);
    assert!(ended.is_ok() && replies.find("one").unwrap() < replies.find("two").unwrap(), "{replies}");
    assert!(!replies.contains("Date"), "{replies}");
    assert!(exchange(b"GET\0 / HTTP/1.1\r\n\r\n", &echo).1.unwrap_err().is::<Malformed>());
}
