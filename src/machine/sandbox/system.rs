//! The system calls that the helper's parts share.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;
use rustix::process::{self, Pid, WaitOptions, WaitStatus};
use rustix::thread::UnshareFlags;

use crate::report::Problem;

const IN_A_CONTAINER: &str =
    "this container's profile forbids namespaces. It needs no privilege, only these lines in its pod:
  securityContext:
    seccompProfile: {type: Unconfined}
    appArmorProfile: {type: Unconfined}
or these flags of `docker run`: --security-opt seccomp=unconfined --security-opt apparmor=unconfined";

pub fn is_in_a_container() -> bool {
    let has_marker = ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists());
    has_marker || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

pub fn restricted(message: &str) -> Problem {
    if is_in_a_container() {
        return Problem::machine(message).hint(IN_A_CONTAINER);
    }
    let apparmor = std::fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    Problem::machine(message).hint(if apparmor.is_ok_and(|value| value.trim() == "1") {
        "AppArmor restricts user namespaces here: run as root, or \
         `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    } else {
        "the sandbox needs Linux 5.12 or later with user namespaces (sysctl user.max_user_namespaces)"
    })
}

/// A folder that inherits no group, set-group-ID bit or ACL from the store.
pub fn fresh_folder(path: &Path) -> Result<()> {
    fs_err::create_dir(path)?;
    for name in ["system.posix_acl_default", "system.posix_acl_access"] {
        rustix::fs::removexattr(path, name).ok();
    }
    std::os::unix::fs::chown(path, Some(0), Some(0)).ok();
    Ok(fs_err::set_permissions(path, std::fs::Permissions::from_mode(0o755))?)
}

pub fn mount_proc(target: &str) -> rustix::io::Result<()> {
    rustix::mount::mount("proc", target, "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)
}

pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the file table is unsound, and no caller asks for that.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Returns the child's ID to the parent, and `None` to the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the helper has only one thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        id => Ok(Pid::from_raw(id)),
    }
}

pub fn wait_for(child: Pid) -> Result<u8> {
    let ended = rustix::io::retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()))?;
    Ok(exit_code(ended.context("a child process vanished")?.1))
}

/// As a shell reports it.
pub fn exit_code(status: WaitStatus) -> u8 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
