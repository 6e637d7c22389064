//! Leads each connection that a job makes to another machine to the proxy's port, whatever its address and port.
//!
//! Nothing listens on the ports that the job asks for, so its own servers can have any of them.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketType, connect, getpeername, sockopt};

use super::job::{HostPorts, Interception};
use super::names;
use super::port::{PROXY_PORT, announce};
use super::trust::Trust;
use super::watch::{Call, Reply, Watch};
use crate::platform::held;

pub struct Intercepting {
    trust: Arc<Mutex<Option<Trust>>>,
    /// If not, only programs that heed the proxy's variables reach it.
    pub sees_connections: bool,
}

/// For the sandbox's first process, once it has its root.
pub fn start(wishes: &Interception) -> Result<Intercepting> {
    names::serve().context("cannot start the sandbox's name server")?;
    let mut trust = Trust::new(wishes.authority.clone(), wishes.bundles.clone());
    trust.lay_over_bundles();
    let trust = Arc::new(Mutex::new(Some(trust)));
    // The thread comes first, so that it is not watched.
    let (sender, receiver) = mpsc::channel::<Watch>();
    let shared_trust = trust.clone();
    let host_ports = wishes.host_ports.clone();
    std::thread::spawn(move || {
        let Ok(watch) = receiver.recv() else { return };
        watch.answer_all(|call| {
            if call.is_connect() {
                return redirect(call, &host_ports).map_or(Reply::Proceed, Reply::Done);
            }
            // The program before this one may have written a bundle anew.
            if let Some(trust) = held(&shared_trust).as_mut() {
                trust.lay_over_bundles();
                program_of(call).iter().for_each(|program| trust.lay_for_java(program));
            }
            Reply::Proceed
        });
    });
    let sees_connections = Watch::install().is_ok_and(|watch| sender.send(watch).is_ok());
    Ok(Intercepting { trust, sees_connections })
}

impl Intercepting {
    pub fn finish(self) -> Result<()> {
        held(&self.trust).take().map_or(Ok(()), Trust::take_back)
    }
}

fn program_of(call: &Call) -> Option<PathBuf> {
    let memory = call.memory(0, libc::PATH_MAX as usize);
    let path = memory.split(|byte| *byte == 0).next()?;
    Some(Path::new(&call.folder()).join("cwd").join(OsStr::from_bytes(path)))
}

/// From a `sockaddr_in` or a `sockaddr_in6`.
fn destination_of(call: &Call) -> Option<SocketAddr> {
    let memory = call.memory(1, size_of::<libc::sockaddr_in6>());
    let (family, rest) = memory.split_first_chunk::<2>()?;
    let (port, rest) = rest.split_first_chunk::<2>()?;
    let address: IpAddr = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => (*rest.first_chunk::<4>()?).into(),
        libc::AF_INET6 => (*rest.get(4..)?.first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(*port)))
}

/// `None` if the connection is not for the proxy.
fn redirect(call: &Call, host_ports: &HostPorts) -> Option<rustix::io::Result<()>> {
    let asked = destination_of(call)?;
    // As in Docker's default network, other machines cannot be reached over IPv6.
    let IpAddr::V4(address) = asked.ip().to_canonical() else { return None };
    let destination = SocketAddr::from((address, asked.port()));
    if address.is_loopback() || address.is_unspecified() {
        let has_own_server = || TcpListener::bind(destination).is_err();
        if !host_ports.has(asked.port()) || has_own_server() {
            return None;
        }
    }
    let socket = call.descriptor(0)?;
    // A program may call `connect` again to learn how the first call went.
    if sockopt::socket_type(&socket) != Ok(SocketType::STREAM) || getpeername(&socket).is_ok() {
        return None;
    }
    let proxy: IpAddr =
        if asked.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.to_ipv6_mapped().into() };
    Some(connect_now(&socket, SocketAddr::new(proxy, PROXY_PORT)).and_then(|()| announce(&socket, destination)))
}

fn connect_now(socket: &OwnedFd, address: SocketAddr) -> rustix::io::Result<()> {
    match connect(socket, &address) {
        Err(Errno::INPROGRESS | Errno::INTR) => {
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::OUT)], None))?;
            sockopt::socket_error(socket)?
        }
        result => result,
    }
}
