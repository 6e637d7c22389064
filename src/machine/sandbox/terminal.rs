//! A pseudo-terminal of the sandbox's own, joined to the caller's. With it, job control, `tty` and
//! /dev/stdout work for the image's user.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::process::Command;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};

pub struct Terminal(File);

impl Terminal {
    /// Connects `command` to a new terminal that `owner` may reopen.
    pub fn open(command: &mut Command, owner: u32) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let inner = pty::ioctl_tiocgptpeer(&master, flags)?;
        std::os::unix::fs::fchown(&inner, Some(owner), None)?;
        termios::tcsetattr(&inner, OptionalActions::Now, &termios::tcgetattr(io::stdin())?)?;
        termios::tcsetwinsize(&master, termios::tcgetwinsize(io::stdout())?)?;
        if io::stderr().is_terminal() {
            command.stderr(inner.try_clone()?);
        }
        command.stdin(inner.try_clone()?).stdout(inner);
        rustix::io::ioctl_fionbio(&master, true)?;
        Ok(Self(master.into()))
    }

    /// Copies both ways until `child` has ended.
    pub fn relay(self, child: Pid) -> Result<()> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        let result = self.copy(child);
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &saved)?;
        // Closing it now could hang up on a command that is still on its way out.
        std::mem::forget(self);
        result
    }

    fn copy(&self, child: Pid) -> Result<()> {
        let (mut master, stdin, ended) = (&self.0, io::stdin(), pidfd_open(child, PidfdFlags::empty())?);
        let (mut buffer, mut typed) = ([0; 1 << 14], Vec::new());
        loop {
            let (to_master, from_caller) = if typed.is_empty() {
                (PollFlags::empty(), PollFlags::IN)
            } else {
                (PollFlags::OUT, PollFlags::empty())
            };
            let mut watched = [
                PollFd::new(&self.0, PollFlags::IN | to_master),
                PollFd::new(&stdin, from_caller),
                PollFd::new(&ended, PollFlags::IN),
            ];
            // The time-out catches a change of size whose signal came between two polls.
            if let Ok(0) | Err(Errno::INTR) = poll(&mut watched, Some(&Timespec { tv_sec: 1, tv_nsec: 0 })) {
                termios::tcsetwinsize(master, termios::tcgetwinsize(io::stdout())?)?;
                continue;
            }
            let [_, has_input, has_ended] = watched.map(|watched| !watched.revents().is_empty());
            match master.read(&mut buffer) {
                Ok(count @ 1..) => {
                    io::stdout().write_all(&buffer[..count])?;
                    io::stdout().flush()?;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !has_ended => {}
                _ => return Ok(()),
            }
            if has_input {
                let count = rustix::io::read(&stdin, &mut buffer)?;
                anyhow::ensure!(count > 0, "the terminal was closed");
                typed.extend_from_slice(&buffer[..count]);
            }
            typed.drain(..master.write(&typed).unwrap_or(0));
        }
    }
}
