//! Child processes that do not outlive mlimg, even if it is killed.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{self, Signal};

/// The program is killed when the thread that starts it ends, so that thread must wait for it.
pub fn tied(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    tie(&mut command, Signal::KILL);
    command
}

/// Like `tied`, with a signal of the caller's choice.
pub fn tie(command: &mut Command, signal: Signal) {
    let parent = process::getpid();
    let ask = move || {
        process::set_parent_process_death_signal(Some(signal))?;
        // The parent may have gone just before that.
        if process::getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(ask) };
}

/// Asks `id`, which also knows the users of a directory service. Empty if it has no answer.
pub fn own_user_name() -> String {
    let output = std::process::Command::new("id").arg("-un").output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned()).unwrap_or_default()
}
