//! The proxy's connections. Its port is in the sandbox's own network, so nothing else can reach it.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use reqwest::Method;
use rustls::{ServerConnection, StreamOwned};
use url::Url;

use super::authority::Authority;
use super::clients;
use super::tape::Tape;
use super::wire::Request;
use crate::sandbox::Port;

/// What a job needs to use the proxy.
pub struct Access {
    pub port: PathBuf,
    pub variables: Vec<(String, String)>,
    /// For the job's input folder.
    pub files: [(&'static str, String); 2],
    /// Text that a file has if it holds the proxy's certificate.
    pub mark: String,
}

/// Answers from `tape` while `work` runs its job.
pub fn serve<T>(tape: &Tape, work: impl FnOnce(&Access) -> T) -> Result<T> {
    let (authority, port) = (Authority::new()?, Port::new(tape.machine.store)?);
    let access = Access {
        port: port.folder().to_owned(),
        variables: clients::variables(),
        files: clients::files(&authority.pem),
        // The first line has the random serial number.
        mark: authority.pem.lines().nth(1).unwrap_or_default().to_owned(),
    };
    let connection = |stream| {
        if let Err(error) = converse(tape, &authority, stream) {
            tracing::debug!("a connection to the proxy ended: {error:#}");
        }
    };
    Ok(port.serve(connection, || work(&access)))
}

fn converse(tape: &Tape, authority: &Authority, stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut plain = BufReader::new(stream);
    let Some(address) = answer_all(tape, &mut plain, "")? else { return Ok(()) };
    let mut stream = plain.into_inner();
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    // Some programs ask for a tunnel for plain HTTP too. A TLS handshake starts with this byte.
    let mut first = [0];
    if stream.peek(&mut first)? == 0 || first != [0x16] {
        return answer_all(tape, &mut BufReader::new(stream), &format!("http://{address}")).map(drop);
    }
    let origin = format!("https://{address}");
    let config = authority.pose_as(Url::parse(&origin)?.host_str().context("no host")?.trim_matches(['[', ']']))?;
    let mut secure = BufReader::new(StreamOwned::new(ServerConnection::new(config)?, stream));
    answer_all(tape, &mut secure, &origin)?;
    secure.get_mut().conn.send_close_notify();
    Ok(secure.get_mut().flush()?)
}

/// Until the client has done, or asks for a tunnel, whose address is returned.
fn answer_all(tape: &Tape, stream: &mut BufReader<impl Read + Write>, origin: &str) -> Result<Option<String>> {
    while let Some(request) = Request::read(stream)? {
        if request.method == Method::CONNECT {
            return Ok(Some(request.target));
        }
        let mut url = Url::parse(&format!("{origin}{}", request.target))?;
        url.set_username("").and_then(|()| url.set_password(None)).ok().context("no host")?;
        tape.answer(&request, &url, stream.get_mut())?;
        stream.get_mut().flush()?;
        if !request.keeps_alive {
            break;
        }
    }
    Ok(None)
}
