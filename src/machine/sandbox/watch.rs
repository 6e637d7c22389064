//! Has the kernel hold up a job's `connect` and `execve` until this process has seen them, with a seccomp filter.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// How the kernel's audit system names this machine's own calling convention.
const ARCHITECTURE: u32 = if cfg!(target_arch = "aarch64") { 0xC000_00B7 } else { 0xC000_003E };
const RECEIVE: u32 = 0xC050_2100;
const REPLY: u32 = 0xC018_2101;

pub struct Watch(OwnedFd);

/// A system call that waits for its reply.
pub struct Call(libc::seccomp_notif);

pub enum Reply {
    /// The kernel carries it out as it was made.
    Proceed,
    /// It has been carried out in the caller's place.
    Done(rustix::io::Result<()>),
}

impl Watch {
    /// Covers this thread and all that it starts. It fails where something around mlimg is watching already.
    pub fn install() -> io::Result<Self> {
        let load = |offset| sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset };
        let skip = |k, if_equal, otherwise| sock_filter {
            code: (BPF_JMP | BPF_JEQ | BPF_K) as u16,
            jt: if_equal,
            jf: otherwise,
            k,
        };
        let end = |verdict| sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: verdict };
        let mut filter = [
            load(std::mem::offset_of!(libc::seccomp_data, arch) as u32),
            skip(ARCHITECTURE, 0, 3),
            load(std::mem::offset_of!(libc::seccomp_data, nr) as u32),
            skip(libc::SYS_connect as u32, 2, 0),
            skip(libc::SYS_execve as u32, 1, 0),
            end(libc::SECCOMP_RET_ALLOW),
            end(libc::SECCOMP_RET_USER_NOTIF),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // From Linux 5.19 on, a signal need not interrupt a call that is being answered.
        for flags in [flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, flags] {
            // SAFETY: the program and its filter outlive the call, which returns a new descriptor or -1.
            unsafe {
                let listener =
                    libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program);
                if listener >= 0 {
                    return Ok(Self(OwnedFd::from_raw_fd(listener as i32)));
                }
            }
        }
        Err(io::Error::last_os_error())
    }

    /// Never returns. It must run on a thread that is not watched itself.
    pub fn answer_all(&self, mut answer: impl FnMut(&Call) -> Reply) {
        loop {
            // SAFETY: all zeros is what the kernel wants, and it writes no more than that struct.
            let call = unsafe {
                let mut call: libc::seccomp_notif = std::mem::zeroed();
                (libc::ioctl(self.0.as_raw_fd(), RECEIVE as _, &raw mut call) == 0).then_some(Call(call))
            };
            // Otherwise the caller has been killed or interrupted meanwhile.
            let Some(call) = call else { continue };
            let (error, flags) = match answer(&call) {
                Reply::Proceed => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
                Reply::Done(result) => (result.err().map_or(0, |error| -error.raw_os_error()), 0),
            };
            let reply = libc::seccomp_notif_resp { id: call.0.id, val: 0, error, flags };
            // SAFETY: the kernel reads only that struct.
            unsafe { libc::ioctl(self.0.as_raw_fd(), REPLY as _, &raw const reply) };
        }
    }
}

impl Call {
    pub fn is_connect(&self) -> bool {
        i64::from(self.0.data.nr) == libc::SYS_connect
    }

    /// The calling thread's folder in /proc.
    pub fn folder(&self) -> String {
        format!("/proc/{}", self.0.pid)
    }

    /// As much of the memory that an argument points to as can be read, up to `most` bytes.
    pub fn memory(&self, argument: usize, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; most];
        let own = IoSliceMut::new(&mut bytes);
        let theirs = libc::iovec { iov_base: self.0.data.args[argument] as *mut _, iov_len: most };
        // SAFETY: an `IoSliceMut` is an `iovec`, and the other address is only read in the other process.
        let count = unsafe {
            libc::process_vm_readv(self.0.pid.cast_signed(), (&raw const own).cast(), 1, &raw const theirs, 1, 0)
        };
        bytes.truncate(count.try_into().unwrap_or(0));
        bytes
    }

    /// A second descriptor for the open file that an argument names.
    pub fn descriptor(&self, argument: usize) -> Option<OwnedFd> {
        let status = std::fs::read(format!("{}/status", self.folder())).ok()?;
        let status = String::from_utf8_lossy(&status);
        let process = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()?;
        let process = pidfd_open(Pid::from_raw(process)?, PidfdFlags::empty()).ok()?;
        pidfd_getfd(process, self.0.data.args[argument] as i32, PidfdGetfdFlags::empty()).ok()
    }
}
