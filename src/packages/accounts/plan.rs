//! Deciding how the wished-for user fits among the base's accounts.

use anyhow::{Result, bail};

use super::database::{HOME, ID, NAME, PRIMARY_GROUP, Row, SHELL};
use super::{Accounts, Action, IfTaken, User, Wish};
use crate::oci::layer::Tree;
use crate::report::Problem;
use crate::text::AbsolutePath;

const FIRST_ORDINARY_ID: u32 = 1000;
const NOBODY: u32 = 65_534;
/// Docker refuses larger IDs.
const LARGEST_ID: u32 = i32::MAX as u32;

pub fn plan(accounts: &Accounts, tree: &Tree, wish: &Wish) -> Result<User> {
    let same_name = accounts.passwd.named(wish.name.as_str());
    let uid = wish.uid.or_else(|| same_name?.number(ID)).unwrap_or(FIRST_ORDINARY_ID);
    let (action, existing) = choose(accounts, wish, uid)?;
    let reused = existing.filter(|_| action == Action::Reused);
    let name = reused.map_or(Ok(wish.name.clone()), |row| row.get(NAME).parse())?;
    let gid =
        wish.gid.or_else(|| existing.filter(|_| action != Action::Renumbered)?.number(PRIMARY_GROUP)).unwrap_or(uid);
    if uid.max(gid) > LARGEST_ID {
        bail!(
            Problem::usage(format!("the user's IDs {uid}:{gid} are too large"))
                .hint(format!("runtimes stop at {LARGEST_ID}"))
        );
    }
    if uid.max(gid) > u32::from(u16::MAX) {
        tracing::warn!(
            "{uid}:{gid} is beyond the 65536 IDs that rootless Docker and podman usually map; \
             they need more subordinate IDs to pull this image"
        );
    }
    let kept = |field| reused.and_then(|row| row.get(field).parse().ok());
    // System accounts have homes such as /usr/sbin, which must not become theirs.
    let may_own = |home: &AbsolutePath| tree.find(home.as_str()).is_none_or(|folder| folder.uid == uid);
    let home =
        wish.home.clone().or_else(|| kept(HOME).filter(may_own)).map_or_else(|| format!("/home/{name}").parse(), Ok)?;
    let default_shell = if tree.find("/bin/bash").is_some() { "/bin/bash" } else { "/bin/sh" };
    let shell = wish.shell.clone().or_else(|| kept(SHELL)).map_or_else(|| default_shell.parse(), Ok)?;
    if wish.shell.is_some() && tree.find(shell.as_str()).is_none() {
        bail!(
            Problem::failed(format!("the user's shell {shell} is not in the image")).hint("add its package to [apt]")
        );
    }
    if tree.resolve(home.as_str())?.is_empty() {
        bail!(Problem::usage("the user's home cannot be the root folder").hint("set `home` in [user]"));
    }
    let base_account = existing.map(|row| row.get(NAME).to_owned());
    let Wish { groups, sudo, if_taken, .. } = wish.clone();
    Ok(User { name, uid, gid, home, shell, groups, sudo, if_taken, action, base_account })
}

fn choose<'a>(accounts: &'a Accounts, wish: &Wish, uid: u32) -> Result<(Action, Option<&'a Row>)> {
    let name = wish.name.as_str();
    let (holder, action) = match (accounts.passwd.named(name), accounts.passwd.numbered(uid)) {
        (None, None) => return Ok((Action::Created, None)),
        (Some(same), _) if same.number(ID) == Some(uid) => return Ok((Action::Reused, Some(same))),
        (None, Some(holder)) => (holder, Action::Renamed),
        (Some(holder), None) => (holder, Action::Renumbered),
        (Some(named), Some(numbered)) => {
            let message =
                format!("in the base, `{name}` has UID {} and UID {uid} is `{}`", named.get(ID), numbered.get(NAME));
            bail!(Problem::failed(message).hint("choose another name or UID for the user"));
        }
    };
    let taken = format!(
        "the user `{name}` with UID {uid} clashes with the base's `{}`, UID {}",
        holder.get(NAME),
        holder.get(ID)
    );
    let is_system = holder.number(ID).is_none_or(|id| id < FIRST_ORDINARY_ID || id == NOBODY);
    match wish.if_taken {
        IfTaken::Reuse if action == Action::Renamed => Ok((Action::Reused, Some(holder))),
        IfTaken::Rename if !is_system => Ok((action, Some(holder))),
        IfTaken::Rename => bail!(
            Problem::failed(format!("{taken}, a system account, which is never changed"))
                .hint("choose another name or UID, or set `if-taken = \"reuse\"` to run as the account with that UID")
        ),
        _ => bail!(Problem::failed(taken).hint("choose another name or UID, or set `if-taken = \"rename\"`")),
    }
}
