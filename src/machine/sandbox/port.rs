//! A port on the sandbox's own loopback device that the caller serves. It is opened inside, and handed out.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tempfile::TempDir;

use crate::platform::store::Store;

/// Always the same, as a step may write it down.
pub const PROXY_PORT: u16 = 39_281;
const ROOM: usize = rustix::cmsg_space!(ScmRights(2));
/// Starts a connection that was meant for another address. No request and no TLS handshake starts with it.
const ANNOUNCEMENT: u8 = 0;

pub struct Port {
    folder: TempDir,
    socket: UnixDatagram,
    /// A byte on it ends the job.
    line_to_job: OnceLock<UnixStream>,
}

/// A socket's path may have only 107 bytes, and the store's may be longer.
fn socket_in(folder: &File) -> String {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd())
}

impl Port {
    pub fn new(store: &Store) -> Result<Self> {
        let folder = store.temporary_folder()?;
        let socket = UnixDatagram::bind(socket_in(&File::open(&folder)?))?;
        Ok(Self { folder, socket, line_to_job: OnceLock::new() })
    }

    /// For the job.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Gives each connection a thread for as long as `work` runs.
    pub fn serve<T>(&self, connection: impl Fn(TcpStream) + Sync, work: impl FnOnce() -> T) -> T {
        struct Stop<'a>(&'a UnixDatagram);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.shutdown(std::net::Shutdown::Read).ok();
            }
        }
        let connection = &connection;
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let Some(listener) = self.receive() else { return };
                while let Some(stream) = self.accept(&listener) {
                    scope.spawn(move || connection(stream));
                }
            });
            let _stop = Stop(&self.socket);
            work()
        })
    }

    /// For a job that has failed whatever it goes on to do.
    pub fn end_job(&self) {
        if let Some(mut line) = self.line_to_job.get() {
            // It may have ended by itself.
            line.write_all(&[0]).ok();
        }
    }

    fn receive(&self) -> Option<TcpListener> {
        let mut room = [MaybeUninit::uninit(); ROOM];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).ok()?;
        let RecvAncillaryMessage::ScmRights(mut descriptors) = control.drain().next()? else { return None };
        let listener = descriptors.next()?;
        self.line_to_job.set(descriptors.next()?.into()).ok()?;
        Some(listener.into())
    }

    fn accept(&self, listener: &TcpListener) -> Option<TcpStream> {
        let mut both = [PollFd::new(listener, PollFlags::IN), PollFd::new(&self.socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut both, None)).ok()?;
        both[1].revents().is_empty().then(|| listener.accept().ok())?.map(|(stream, _)| stream)
    }
}

/// The sandbox's side. A byte on the result asks it to end.
pub fn hand_out(folder: &Path) -> Result<UnixStream> {
    let listener = TcpListener::bind(("127.0.0.1", PROXY_PORT))?;
    let (own_end, other_end) = UnixStream::pair()?;
    let socket = UnixDatagram::unbound()?;
    socket.connect(socket_in(&File::open(folder)?))?;
    let descriptors = [listener.as_fd(), other_end.as_fd()];
    let mut room = [MaybeUninit::uninit(); ROOM];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(own_end)
}

/// Says on a new connection to the port where the job meant it to go.
pub fn announce(socket: &OwnedFd, destination: SocketAddr) -> rustix::io::Result<()> {
    let text = destination.to_string();
    let bytes = [&[ANNOUNCEMENT, text.len() as u8], text.as_bytes()].concat();
    rustix::net::send(socket, &bytes, SendFlags::NOSIGNAL).map(drop)
}

/// What `announce` said. `None` if the job itself connected to the port, as to a proxy.
pub fn destination(mut stream: &TcpStream) -> io::Result<Option<SocketAddr>> {
    let mut start = [0; 2];
    if stream.peek(&mut start[..1])? == 0 || start[0] != ANNOUNCEMENT {
        return Ok(None);
    }
    stream.read_exact(&mut start)?;
    io::read_to_string(stream.take(start[1].into()))?.parse().map(Some).map_err(io::Error::other)
}
