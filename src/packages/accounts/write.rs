//! The files that make the user exist.

use anyhow::{Context, Result};

use super::database::{HOME, ID, MEMBERS, NAME, PRIMARY_GROUP, Row, SHELL};
use super::{Accounts, Action, User};
use crate::format::EPOCH;
use crate::oci::layer::{Entry, Kind, Shape, Tree};
use crate::platform::store::Store;

/// The account files, the home and the sudo rule, each with its content.
pub fn entries(store: &Store, tree: &Tree, user: &User) -> Result<Vec<(Entry, Vec<u8>)>> {
    let mut accounts = Accounts::read(store, tree)?;
    add_account(&mut accounts, user)?;
    add_groups(&mut accounts, user)?;
    let file = |path: String, content: Vec<u8>, mode| {
        (Entry::new(path, Kind::File { size: content.len() as u64 }, mode), content)
    };

    let mut entries = Vec::new();
    let Accounts { passwd, group, shadow, gshadow } = &accounts;
    for (name, table, mode) in
        [("passwd", passwd, 0o644), ("group", group, 0o644), ("shadow", shadow, 0o640), ("gshadow", gshadow, 0o640)]
    {
        let path = tree.resolve(&format!("etc/{name}"))?;
        let (mode, uid, gid) = match tree.get(&path) {
            Some(old) => (old.mode, old.uid, old.gid),
            // A gshadow that lacks the base's groups would upset the group tools.
            None if name == "gshadow" => continue,
            None => (mode, 0, 0),
        };
        let (entry, content) = file(path, table.to_text().into_bytes(), mode);
        entries.push((entry.owned_by(uid, gid), content));
    }
    if user.sudo {
        // By number, because sudoers gives some names a meaning.
        let rule = format!("#{} ALL=(ALL:ALL) NOPASSWD: ALL\n", user.uid);
        entries.push(file(tree.place("etc/sudoers.d/mlimg")?, rule.into_bytes(), 0o440));
    }

    let home = tree.resolve(user.home.as_str())?;
    let existing = tree.get(&home);
    let mut own = vec![(Entry::new(&home, Kind::Folder, existing.map_or(0o755, |old| old.mode)), Vec::new())];
    let skeleton = tree.find("etc/skel").filter(|_| existing.is_none());
    for (name, node) in skeleton.into_iter().flat_map(|folder| &folder.children) {
        if let Shape::File { kept: Some(digest), .. } = &node.shape {
            own.push(file(format!("{home}/{name}"), store.read(digest)?, node.mode));
        }
    }
    entries.extend(own.into_iter().map(|(entry, content)| (entry.owned_by(user.uid, user.gid), content)));
    Ok(entries)
}

fn add_account(accounts: &mut Accounts, user: &User) -> Result<()> {
    let name = user.name.as_str();
    let old_name = user.base_account.as_deref().unwrap_or(name);
    if user.action == Action::Created {
        accounts.passwd.0.push(Row::new(&format!("{name}:x")));
    }
    let row = accounts.passwd.named_mut(old_name).with_context(|| format!("the base has no account `{old_name}`"))?;
    row.set(NAME, name);
    row.set(ID, user.uid);
    row.set(PRIMARY_GROUP, user.gid);
    row.set(HOME, &user.home);
    row.set(SHELL, &user.shell);
    match accounts.shadow.named_mut(old_name) {
        Some(row) => row.set(NAME, name),
        None => accounts.shadow.0.push(Row::new(&format!("{name}:!:{}:0:99999:7:::", EPOCH / 86_400))),
    }
    if old_name == name {
        return Ok(());
    }
    let is_own_group = accounts.group.named(old_name).is_some_and(|row| row.number(ID) == Some(user.gid));
    let renames_group = is_own_group && accounts.group.named(name).is_none();
    for row in accounts.group.0.iter_mut().chain(&mut accounts.gshadow.0) {
        if renames_group && row.get(NAME) == old_name {
            row.set(NAME, name);
        }
        if row.members().contains(&old_name) {
            let members: Vec<_> =
                row.members().into_iter().map(|member| if member == old_name { name } else { member }).collect();
            row.set(MEMBERS, members.join(","));
        }
    }
    Ok(())
}

fn add_groups(accounts: &mut Accounts, user: &User) -> Result<()> {
    let name = user.name.as_str();
    let create = |accounts: &mut Accounts, group: &str, gid: u32| {
        accounts.group.0.push(Row::new(&format!("{group}:x:{gid}:")));
        accounts.gshadow.0.push(Row::new(&format!("{group}:!::")));
    };
    if accounts.group.numbered(user.gid).is_none() {
        let group = if accounts.group.named(name).is_none() { name.to_owned() } else { format!("{name}{}", user.gid) };
        create(accounts, &group, user.gid);
    }
    for group in user.groups.iter().map(super::Name::as_str) {
        if accounts.group.named(group).is_none() {
            // From the top of the system range, as `groupadd --system` counts.
            let free = (100..1000).rev().find(|gid| accounts.group.numbered(*gid).is_none());
            create(accounts, group, free.context("the base has no free system GID")?);
        }
        for row in [accounts.group.named_mut(group), accounts.gshadow.named_mut(group)].into_iter().flatten() {
            if !row.members().contains(&name) {
                row.set(MEMBERS, [row.members(), vec![name]].concat().join(","));
            }
        }
    }
    Ok(())
}
