//! The sandbox's first process: sets up the remaining namespaces, starts the command, and reaps.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{self, Gid, Pid, Signal, Uid, WaitOptions};
use rustix::thread::UnshareFlags;

use super::ids::{self, IdMap};
use super::system::{exit_code, unshare};
use super::terminal::Terminal;
use super::{Identity, Job, intercept, names, port, processes, root, signals};
use crate::oci::image::DEFAULT_PATH;

/// There is a `line_from_helper` if the job's processes have no namespace of their own.
pub fn run(job: &Job, ids: &IdMap, attached: bool, line_from_helper: Option<io::PipeReader>) -> Result<u8> {
    let shares_processes = line_from_helper.is_some();
    if shares_processes {
        processes::adopt_orphans()?;
    } else {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC)?;
    rustix::system::sethostname(root::HOSTNAME.as_bytes())?;
    let mut line_from_caller = None;
    if !job.network {
        unshare(UnshareFlags::NEWNET)?;
        raise_loopback(job).context("cannot set up the loopback device")?;
        line_from_caller =
            job.port.as_deref().map(port::hand_out).transpose().context("cannot open the proxy's port")?;
    }
    if !job.like_a_container {
        // Addresses reach output through hashes, such as that of None before Python 3.12.
        // SAFETY: the call takes no pointer. Where it is forbidden, nothing changes.
        unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as libc::c_ulong) };
    }
    root::enter(job, shares_processes)?;
    line_from_helper.into_iter().for_each(processes::end_all_with);
    limit_capabilities().context("cannot drop capabilities")?;
    if let Some((program, arguments)) = job.setup.split_first() {
        let output = Command::new(program).args(arguments).env_clear().env("PATH", DEFAULT_PATH).output()?;
        ensure!(output.status.success(), "cannot prepare the sandbox: {}", String::from_utf8_lossy(&output.stderr));
    }
    if let Some(workdir) = &job.workdir {
        fs_err::create_dir_all(workdir)?;
        std::env::set_current_dir(workdir)?;
    }

    let (program, arguments) = job.command.split_first().context("there is no command to run")?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(&job.environment);
    let intercepting = job.interception.as_ref().map(intercept::start).transpose()?;
    if let Some((wishes, intercepting)) = job.interception.as_ref().zip(intercepting.as_ref()) {
        if !intercepting.sees_connections {
            command.envs(wishes.proxy_variables.iter().filter(|(name, _)| !job.environment.contains_key(*name)));
        }
        std::thread::spawn(move || {
            if line_from_caller.is_some_and(|mut line| line.read_exact(&mut [0]).is_ok()) {
                std::process::exit(1);
            }
        });
    }
    let switch = Switch::to(job, ids);
    let terminal = if attached && io::stdin().is_terminal() && io::stdout().is_terminal() {
        Some(Terminal::open(&mut command, switch.owner())?)
    } else {
        None
    };
    let has_terminal = terminal.is_some();
    let prepare = move || -> io::Result<()> {
        // A session of its own keeps the command from typing into the caller's terminal.
        process::setsid()?;
        if has_terminal {
            process::ioctl_tiocsctty(io::stdin())?;
        }
        signals::release();
        switch.apply()
    };
    // SAFETY: the other threads hold no lock that the closure takes but the allocator's, which survives a fork.
    let spawned = unsafe { command.pre_exec(prepare) }.spawn();
    drop(command);
    let child = match spawned {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            eprintln!("cannot run `{program}` in the image: {error}");
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    signals::forward_all(-child.as_raw_pid());
    if let Some(terminal) = terminal {
        terminal.relay(child)?;
    }
    loop {
        if let Some((ended, status)) = rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))?
            && ended == child
        {
            intercepting.map(intercept::Intercepting::finish).transpose()?;
            return Ok(exit_code(status));
        }
    }
}

/// Leaves the image's programs what dpkg and maintainer scripts need. With more they could undo the read-only mounts.
fn limit_capabilities() -> io::Result<()> {
    use rustix::thread::CapabilitySet as Can;
    let of_files = Can::CHOWN | Can::DAC_OVERRIDE | Can::FOWNER | Can::FSETID | Can::SETFCAP;
    let kept = of_files | Can::SETUID | Can::SETGID | Can::KILL | Can::SYS_CHROOT | Can::NET_BIND_SERVICE;
    // Starting a program gives root the bounding set and no more, as a new user namespace inherits nothing.
    for other in (0..64).map(|bit| Can::from_bits_retain(1 << bit)).filter(|other| !kept.contains(*other)) {
        match rustix::thread::remove_capability_from_bounding_set(other) {
            // The kernel has no more.
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}

/// How the command becomes the job's user.
enum Switch {
    Stay,
    Real(Identity),
    /// The caller's own ID appears as the user's, so the caller's files are the user's too.
    Nested(Identity),
}

impl Switch {
    fn to(job: &Job, ids: &IdMap) -> Self {
        let Some(mut user) = job.user.clone().filter(|user| (user.uid, user.gid) != (0, 0)) else { return Self::Stay };
        if ids.has(user.uid, user.gid) && (ids.is_root || job.mounts.is_empty() || !job.like_a_container) {
            user.groups.retain(|group| ids.has(0, *group));
            return Self::Real(user);
        }
        // The home may belong to a subordinate ID. This is only the throw-away upper layer.
        let home = walkdir::WalkDir::new(&user.home).same_file_system(true).into_iter().flatten();
        let is_mounted = |path: &std::path::Path| job.mounts.iter().any(|mount| path.starts_with(&mount.target));
        for entry in home.take_while(|_| user.home != "/").filter(|entry| !is_mounted(entry.path())) {
            std::os::unix::fs::lchown(entry.path(), Some(0), Some(0)).ok();
        }
        Self::Nested(user)
    }

    fn owner(&self) -> u32 {
        if let Self::Real(user) = self { user.uid } else { 0 }
    }

    fn apply(&self) -> io::Result<()> {
        match self {
            Self::Stay => {
                // The caller's groups must not show. With a single ID they cannot be dropped.
                rustix::thread::set_thread_groups(&[]).ok();
                Ok(())
            }
            Self::Real(user) => {
                let groups: Vec<_> = user.groups.iter().map(|group| Gid::from_raw(*group)).collect();
                rustix::thread::set_thread_groups(&groups)?;
                rustix::thread::set_thread_gid(Gid::from_raw(user.gid))?;
                Ok(rustix::thread::set_thread_uid(Uid::from_raw(user.uid))?)
            }
            Self::Nested(user) => ids::become_in_nested_namespace(user.uid, user.gid).map_err(io::Error::other),
        }
    }
}

fn raise_loopback(job: &Job) -> io::Result<()> {
    configure("lo", libc::SIOCSIFFLAGS, |request| request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short)?;
    if job.interception.is_none() {
        return Ok(());
    }
    // A resolver may not look for IPv4 addresses on a machine that has none but 127.0.0.1.
    configure("lo:0", libc::SIOCSIFADDR, |request| {
        // The address follows the port.
        let mut sa_data = [0; 14];
        sa_data[2..6].copy_from_slice(&names::EVERY_HOST.octets().map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data };
    })
}

fn configure(device: &str, action: libc::c_ulong, fill: impl FnOnce(&mut libc::ifreq)) -> io::Result<()> {
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid `ifreq`, and the call reads only that struct.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(device.bytes()).for_each(|(place, byte)| *place = byte as libc::c_char);
        fill(&mut request);
        libc::ioctl(socket.as_raw_fd(), action as _, &raw const request)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
