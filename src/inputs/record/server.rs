//! The proxy's connections. Its port is in the sandbox's own network, so nothing else can reach it.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::thread::Scope;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::Method;
use rustls::AlertDescription;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::LazyConfigAcceptor;
use url::Url;

use super::authority::Authority;
use super::tape::{Mode, Tape};
use super::wire::Request;
use crate::machine::sandbox::{self, Certificate, HostPorts, Port};
use crate::platform::http::server::{Malformed, Responder, Server};
use crate::platform::store::Digest;
use crate::report::Problem;

const TLS_HANDSHAKE: u8 = 0x16;
/// A client of FTP or of a database waits for its server to speak first.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// What a job needs to use the proxy.
pub struct Access {
    pub port: PathBuf,
    pub certificate: Certificate,
    pub host_ports: HostPorts,
    pub mode: Mode,
    /// The hashes of the apt release files that the proxy has cut from signed ones.
    pub cut_releases: Vec<Digest>,
}

/// Answers from `tape` while `work` runs its job.
pub fn serve<T>(tape: &Tape, work: impl FnOnce(&Access) -> Result<T>) -> Result<T> {
    let authority = Authority::new()?;
    let port = Port::new(tape.machine().store)?;
    let access = Access {
        port: port.folder().to_owned(),
        certificate: authority.certificate(),
        host_ports: tape.host_ports(),
        mode: tape.mode,
        cut_releases: tape.cut_releases(),
    };
    std::thread::scope(|scope| {
        let proxy = Proxy { tape, authority: &authority, port: &port, scope };
        let connection = |stream| {
            if let Err(error) = proxy.accept(stream) {
                tracing::debug!("a connection to the proxy ended: {error:#}");
            }
            proxy.end_job_if_refused();
        };
        port.serve(connection, || {
            let result = work(&access);
            tape.step_has_ended(result.is_ok());
            result
        })
    })
}

struct Proxy<'scope, 'outer> {
    tape: &'scope Tape<'scope>,
    authority: &'scope Authority,
    port: &'scope Port,
    /// For downloads, which may outlast the connection that asked for them.
    scope: &'scope Scope<'scope, 'outer>,
}

/// Where the requests of a connection go.
#[derive(Clone, Copy)]
enum Origin<'a> {
    /// The client takes this for a proxy, so each request has a whole URL.
    InRequest,
    /// The client has asked for a tunnel to this host and port.
    Tunnel(&'a str),
    /// The client means this address, and knows of no proxy. Each request names its host.
    Intercepted(SocketAddr),
}

impl Proxy<'_, '_> {
    fn end_job_if_refused(&self) {
        if self.tape.has_refused() {
            self.port.end_job();
        }
    }

    fn accept(&self, stream: TcpStream) -> Result<()> {
        let origin = sandbox::destination(&stream)?.map_or(Origin::InRequest, Origin::Intercepted);
        self.converse(stream, origin)
    }

    fn converse(&self, stream: TcpStream, origin: Origin) -> Result<()> {
        let is_usual_port = !matches!(origin, Origin::Intercepted(address) if ![80, 443].contains(&address.port()));
        stream.set_read_timeout((!is_usual_port).then_some(LONGEST_SILENCE))?;
        let mut start = [0; 4];
        let count = stream.peek(&mut start).inspect_err(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                self.refuse_protocol(origin);
            }
        })?;
        stream.set_read_timeout(None)?;
        match &start[..count] {
            [] => Ok(()),
            [TLS_HANDSHAKE, ..] => self.converse_securely(stream, origin),
            start if start == b"SSH-" || !start[0].is_ascii_uppercase() => {
                self.refuse_protocol(origin);
                Ok(())
            }
            _ => self.converse_plainly(stream, origin),
        }
    }

    fn converse_plainly(&self, stream: TcpStream, origin: Origin) -> Result<()> {
        let server = Server::new(None)?;
        let (stream, tunnel) = self.answer_all(&server, server.adopt(stream)?, "http", origin)?;
        let Some(address) = tunnel else { return Ok(()) };
        let stream = stream.into_std()?;
        stream.set_nonblocking(false)?;
        self.converse(stream, Origin::Tunnel(&address))
    }

    /// In Docker such a connection would have worked, so a step that does without it makes another image.
    fn refuse_protocol(&self, origin: Origin) {
        let port = match origin {
            // That may be a client which is early for the step's own server.
            Origin::Intercepted(address) if address.ip().is_loopback() => return,
            Origin::Intercepted(address) => address.port().to_string(),
            Origin::Tunnel(address) => address.rsplit(':').next().unwrap_or_default().to_owned(),
            Origin::InRequest => return,
        };
        let problem = Problem::failed(format!("it connected to port {port} of another machine, and not for HTTP"));
        self.tape.refuse(
            problem
                .hint("only HTTP and HTTPS can be recorded; use an https:// address, or for git `RUN --mount=type=ssh` with git@HOST:PATH or ssh://")
                .into(),
        );
    }

    fn converse_securely(&self, stream: TcpStream, origin: Origin) -> Result<()> {
        let server = Server::new(None)?;
        let accepted = server.wait_for(LazyConfigAcceptor::new(Acceptor::default(), server.adopt(stream)?))?;
        let host = match (accepted.client_hello().server_name(), origin) {
            (Some(name), _) => name.to_owned(),
            (None, Origin::Intercepted(address)) => address.ip().to_string(),
            (None, Origin::Tunnel(address)) => address.rsplit_once(':').context("no port")?.0.replace(['[', ']'], ""),
            (None, Origin::InRequest) => bail!("a TLS handshake names no host"),
        };
        let handshake = accepted.into_stream(self.authority.pose_as(&host)?);
        let secure = server.wait_for(handshake).inspect_err(|error| self.refuse_distrust(&host, error))?;
        let (mut secure, _) = self.answer_all(&server, secure, "https", origin)?;
        Ok(server.wait_for(secure.shutdown())?)
    }

    fn refuse_distrust(&self, host: &str, error: &io::Error) {
        use AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA};
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        if let Some(rustls::Error::AlertReceived(BadCertificate | CertificateUnknown | UnknownCA)) = cause {
            let problem =
                Problem::failed(format!("a program that connected to {host} trusts only authorities of its own"));
            self.tape.refuse(problem.hint("have it use the system's certificates, or those in $SSL_CERT_FILE").into());
        }
    }

    /// Until the client has done, or asks for a tunnel, whose address is returned.
    fn answer_all<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        server: &Server,
        stream: S,
        scheme: &str,
        origin: Origin,
    ) -> Result<(S, Option<String>)> {
        let tunnel = OnceLock::new();
        let answer = |request, client: Responder| {
            let request = Request::decode(request).inspect_err(|error| self.refuse_request(error))?;
            if request.method == Method::CONNECT {
                tunnel.get_or_init(|| request.target);
                return client.send(hyper::Response::new(()), io::empty());
            }
            self.tape.answer(self.scope, &request, &url_of(&request, scheme, origin)?, client)
        };
        let ended = server.converse(stream, &|request, client| {
            if let Err(error) = answer(request, client) {
                tracing::debug!("a request to the proxy got no answer: {error:#}");
            }
            self.end_job_if_refused();
        });
        match ended {
            Ok(stream) => Ok((stream, tunnel.into_inner())),
            Err(error) if error.is::<Malformed>() => {
                self.refuse_request(&error);
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    fn refuse_request(&self, error: &anyhow::Error) {
        self.tape.refuse(Problem::failed(format!("it sent what cannot be recorded: {error:#}")).into());
    }
}

fn url_of(request: &Request, scheme: &str, origin: Origin) -> Result<Url> {
    let start = match origin {
        // Also for a proxy that the Dockerfile names.
        _ if !request.target.starts_with('/') => String::new(),
        Origin::InRequest => bail!("a request names no host"),
        Origin::Tunnel(address) => format!("{scheme}://{address}"),
        Origin::Intercepted(address) => {
            format!("{scheme}://{}", request.header("host").unwrap_or(&address.to_string()))
        }
    };
    let mut url = Url::parse(&(start + &request.target))?;
    url.set_username("").and_then(|()| url.set_password(None)).ok().context("no host")?;
    Ok(url)
}
