//! A port on the sandbox's own loopback device that the caller serves. It is opened inside, and handed out.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tempfile::TempDir;

use crate::store::Store;

/// Always the same, as a step may write it down.
pub const PROXY_PORT: u16 = 39_281;
const ROOM: usize = rustix::cmsg_space!(ScmRights(1));

pub struct Port {
    folder: TempDir,
    socket: UnixDatagram,
}

/// A socket's path may have only 107 bytes, and the store's may be longer.
fn socket_in(folder: &File) -> String {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd())
}

impl Port {
    pub fn new(store: &Store) -> Result<Self> {
        let folder = store.temporary_folder()?;
        Ok(Self { socket: UnixDatagram::bind(socket_in(&File::open(&folder)?))?, folder })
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

    fn receive(&self) -> Option<TcpListener> {
        let mut room = [MaybeUninit::uninit(); ROOM];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).ok()?;
        let RecvAncillaryMessage::ScmRights(mut descriptors) = control.drain().next()? else { return None };
        descriptors.next().map(TcpListener::from)
    }

    fn accept(&self, listener: &TcpListener) -> Option<TcpStream> {
        let mut both = [PollFd::new(listener, PollFlags::IN), PollFd::new(&self.socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut both, None)).ok()?;
        both[1].revents().is_empty().then(|| listener.accept().ok())?.map(|(stream, _)| stream)
    }
}

/// The sandbox's side.
pub fn hand_out(folder: &Path) -> Result<()> {
    let (listener, socket) = (TcpListener::bind(("127.0.0.1", PROXY_PORT))?, UnixDatagram::unbound()?);
    socket.connect(socket_in(&File::open(folder)?))?;
    let (descriptors, mut room) = ([listener.as_fd()], [MaybeUninit::uninit(); ROOM]);
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).map(drop)?)
}
