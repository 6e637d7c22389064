//! Which user and group IDs exist inside the sandbox.

use std::io::{Read, Write};
use std::process::Command;

use anyhow::{Context, Result, bail};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::system::{fork, is_in_a_container, restricted, unshare, wait_for};
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text;

/// The first ID inside, the first outside, and how many.
type Range = [u32; 3];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IdMap {
    uids: Vec<Range>,
    gids: Vec<Range>,
    pub is_root: bool,
}

impl IdMap {
    /// Root keeps every ID it has. Another user becomes root, with its subordinate IDs above.
    pub fn detect() -> Self {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        if uid == 0 {
            return Self { uids: own_ranges("uid_map"), gids: own_ranges("gid_map"), is_root: true };
        }
        let mut map = Self { uids: vec![[0, uid, 1]], gids: vec![[0, gid, 1]], is_root: false };
        let names = [crate::platform::own_user_name(), uid.to_string()];
        let has_tools = which::which("newuidmap").is_ok() && which::which("newgidmap").is_ok();
        if has_tools
            && let (Some(uids), Some(gids)) = (delegated("/etc/subuid", &names), delegated("/etc/subgid", &names))
        {
            map.uids.push(uids);
            map.gids.push(gids);
        }
        map
    }

    pub fn key(&self) -> String {
        // An ordinary user's folders also note the owners that the map lacks.
        let notes = if self.is_root { "" } else { "with owners" };
        Digest::of(format!("{:?}{:?}{notes}", self.uids, self.gids)).short()
    }

    pub fn has(&self, uid: u32, gid: u32) -> bool {
        let holds = |ranges: &[Range], id: u32| {
            ranges.iter().any(|[first, _, count]| id.checked_sub(*first).is_some_and(|offset| offset < *count))
        };
        holds(&self.uids, uid) && holds(&self.gids, gid)
    }

    pub fn is_single(&self) -> bool {
        !self.has(1, 1)
    }

    pub fn require_many(&self, work: &str) -> Result<()> {
        // Debian gives files to `nobody`, which is 65534.
        if !self.has(65_534, 65_534) {
            let problem = Problem::machine(format!("{work} changes files' owners, and you have no subordinate IDs"));
            bail!(problem.hint(
                "install the `uidmap` package and have 65536 IDs added for you in /etc/subuid and /etc/subgid \
                 (`usermod --add-subuids`), or run as root. Adding wheels to a base image needs neither"
            ));
        }
        Ok(())
    }

    /// Moves this process into a new user namespace. The maps must be written from outside it, so
    /// a child stays behind to do that.
    pub fn enter(&self) -> Result<()> {
        let target = std::process::id();
        let (mut entered, mut tell_entered) = std::io::pipe()?;
        let (mut complaint, mut complain) = std::io::pipe()?;
        let Some(child) = fork()? else {
            drop(tell_entered);
            if entered.read_exact(&mut [0]).is_ok()
                && let Err(error) = self.write(target)
            {
                write!(complain, "{error:#}").ok();
            }
            std::process::exit(0);
        };
        drop(complain);
        unshare(UnshareFlags::NEWUSER)
            .map_err(|error| restricted(&format!("cannot make a user namespace: {error}")))?;
        tell_entered.write_all(&[0])?;
        let mut message = String::new();
        complaint.read_to_string(&mut message)?;
        wait_for(child)?;
        if !message.is_empty() {
            let problem = restricted(&format!("cannot map IDs in the sandbox: {message}"));
            let hint = "keep this container's capabilities SETUID and SETGID, and do not set allowPrivilegeEscalation \
                        to false; root also needs SETFCAP. mlimg's own image has a user who needs no more";
            bail!(if is_in_a_container() { problem.hint(hint) } else { problem });
        }
        Ok(())
    }

    fn write(&self, process: u32) -> Result<()> {
        if self.is_root || self.is_single() {
            return write_maps(&process.to_string(), &self.uids, &self.gids, self.is_single());
        }
        for (tool, ranges) in [("newuidmap", &self.uids), ("newgidmap", &self.gids)] {
            let numbers = [process].into_iter().chain(ranges.iter().flatten().copied());
            let output = Command::new(tool).args(numbers.map(|number| number.to_string())).output().context(tool)?;
            if !output.status.success() {
                bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
            }
        }
        Ok(())
    }
}

/// Makes this process, root until now, appear as another user, whatever its numbers.
pub fn become_in_nested_namespace(uid: u32, gid: u32) -> Result<()> {
    unshare(UnshareFlags::NEWUSER)?;
    write_maps("self", &[[uid, 0, 1]], &[[gid, 0, 1]], true)
}

fn write_maps(process: &str, uids: &[Range], gids: &[Range], deny_groups: bool) -> Result<()> {
    if deny_groups {
        fs_err::write(format!("/proc/{process}/setgroups"), "deny")?;
    }
    for (file, ranges) in [("uid_map", uids), ("gid_map", gids)] {
        let lines = text::join(ranges.iter().map(|range| text::join(range, " ")), "\n");
        fs_err::write(format!("/proc/{process}/{file}"), lines)?;
    }
    Ok(())
}

fn own_ranges(file: &str) -> Vec<Range> {
    let lines = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default();
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().map(|number| number.parse().ok());
        let first = numbers.next()??;
        Some([first, first, numbers.nth(1)??])
    };
    lines.lines().filter_map(range).collect()
}

fn delegated(file: &str, names: &[String]) -> Option<Range> {
    let lines = std::fs::read_to_string(file).ok()?;
    let ranges = lines.lines().filter_map(|line| match line.trim().split(':').collect::<Vec<_>>()[..] {
        [name, first, count] if names.iter().any(|own| own == name) => {
            Some([1, first.parse().ok()?, count.parse().ok()?])
        }
        _ => None,
    });
    ranges.max_by_key(|[_, _, count]| *count)
}
