//! Requests with a large body. reqwest's blocking client hands one to its own thread 8 KiB at a time, which costs
//! more than sending it. Here the calling thread reads and sends, in large pieces.

use std::io::{self, Read};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use reqwest::ResponseBuilderExt;
use reqwest::blocking::{Request, Response};

/// From this size on, that is worth a connection of its own.
pub const LARGE_BODY: u64 = 8 << 20;
const PIECE: usize = 256 << 10;
const LONGEST_REPLY: usize = 64 << 10;

pub type Content = Box<dyn Read + Send + Sync>;

/// `client` must keep no idle connections, as each ends with this call. `head` states the body's length.
pub fn send(client: &reqwest::Client, head: &Request, mut content: Content) -> Result<Response> {
    let mut next_piece = move || {
        let mut piece = vec![0; PIECE];
        let count = content.read(&mut piece)?;
        io::Result::Ok((count > 0).then(|| Frame::data(Bytes::from(piece).slice(..count))))
    };
    let pieces = futures_util::stream::iter(std::iter::from_fn(move || next_piece().transpose()));
    let mut request = reqwest::Request::new(head.method().clone(), head.url().clone());
    *request.headers_mut() = head.headers().clone();
    *request.timeout_mut() = head.timeout().copied();
    *request.body_mut() = Some(reqwest::Body::wrap(StreamBody::new(pieces)));

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let reply = client.execute(request).await.map_err(reqwest::Error::without_url)?;
        let mut copy = hyper::Response::builder().status(reply.status()).url(reply.url().clone());
        for (name, value) in reply.headers() {
            copy = copy.header(name, value);
        }
        // It can only have the reasons for a refusal.
        let text = Limited::new(reqwest::Body::from(reply), LONGEST_REPLY).collect().await.unwrap_or_default();
        Ok(copy.body(text.to_bytes())?.into())
    })
}
