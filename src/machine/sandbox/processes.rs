//! A job's processes where they can have no namespace of their own.
//!
//! A container hides parts of its /proc, and the kernel then refuses a new one. The container's /proc would show wrong
//! numbers in another namespace. So the job shares both, and what it leaves running is ended from here.

use std::io::{PipeReader, Read};

use anyhow::Result;
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::UnshareFlags;

use super::system::{fork, mount_proc, unshare, wait_for};

/// The caller has a mount namespace of its own.
pub fn can_have_a_namespace() -> Result<bool> {
    let mounts = fs_err::read("/proc/self/mountinfo")?;
    if memchr::memmem::find(&mounts, b" /proc/").is_none() {
        return Ok(true);
    }
    let is_refused = || {
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWPID)?;
        fork()?.map_or_else(|| Ok(mount_proc("/proc").is_err().into()), wait_for)
    };
    match fork()? {
        Some(child) => Ok(wait_for(child)? == 0),
        None => std::process::exit(is_refused().unwrap_or(1).into()),
    }
}

/// A descendant whose parent ends becomes a child of this process.
pub fn adopt_orphans() -> Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// `line` closes when the helper ends, however that happens.
pub fn end_all_with(mut line: PipeReader) {
    std::thread::spawn(move || {
        line.read_exact(&mut [0]).ok();
        end_all();
        std::process::exit(1);
    });
}

/// After [`adopt_orphans`]: kills all that descend from this process.
pub fn end_all() {
    loop {
        let children = children();
        if children.is_empty() {
            return;
        }
        for child in children {
            process::kill_process(child, Signal::KILL).ok();
            process::waitpid(Some(child), WaitOptions::empty()).ok();
        }
    }
}

fn children() -> Vec<Pid> {
    let own = std::process::id().to_string();
    let child = |entry: std::fs::DirEntry| {
        let number = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = std::fs::read(entry.path().join("stat")).ok()?;
        // The program's name comes in brackets, and then the state and the parent.
        let after_name = str::from_utf8(status.rsplit(|byte| *byte == b')').next()?).ok()?;
        (after_name.split_whitespace().nth(1)? == own).then_some(number)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
