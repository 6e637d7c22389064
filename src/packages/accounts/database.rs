//! passwd, group and their shadows.

use anyhow::{Context, Result};

use crate::machine::sandbox::Identity;
use crate::oci::layer::Tree;
use crate::platform::store::Store;
use crate::text;

pub const NAME: usize = 0;
/// The UID in passwd, the GID in group.
pub const ID: usize = 2;
pub const PRIMARY_GROUP: usize = 3;
pub const HOME: usize = 5;
pub const SHELL: usize = 6;
/// In both group and gshadow.
pub const MEMBERS: usize = 3;

/// One line. Those that are not understood pass through unchanged.
#[derive(Debug, Clone)]
pub struct Row(Vec<String>);

impl Row {
    pub fn new(line: &str) -> Self {
        Self(line.split(':').map(str::to_owned).collect())
    }

    pub fn get(&self, field: usize) -> &str {
        self.0.get(field).map_or("", String::as_str)
    }

    pub fn number(&self, field: usize) -> Option<u32> {
        self.get(field).parse().ok()
    }

    pub fn set(&mut self, field: usize, value: impl ToString) {
        self.0.resize(self.0.len().max(field + 1), String::new());
        self.0[field] = value.to_string();
    }

    pub fn members(&self) -> Vec<&str> {
        self.get(MEMBERS).split(',').filter(|member| !member.is_empty()).collect()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Table(pub Vec<Row>);

impl Table {
    pub fn named(&self, name: &str) -> Option<&Row> {
        self.0.iter().find(|row| row.get(NAME) == name)
    }

    pub fn named_mut(&mut self, name: &str) -> Option<&mut Row> {
        self.0.iter_mut().find(|row| row.get(NAME) == name)
    }

    pub fn numbered(&self, id: u32) -> Option<&Row> {
        self.0.iter().find(|row| row.number(ID) == Some(id))
    }

    pub fn to_text(&self) -> String {
        text::join(self.0.iter().map(|row| row.0.join(":") + "\n"), "")
    }
}

#[derive(Debug, Clone)]
pub struct Accounts {
    pub(super) passwd: Table,
    pub(super) group: Table,
    pub(super) shadow: Table,
    pub(super) gshadow: Table,
}

impl Accounts {
    pub fn read(store: &Store, tree: &Tree) -> Result<Self> {
        let table = |name| {
            let text = tree.read_text(store, &format!("etc/{name}"))?.unwrap_or_default();
            anyhow::Ok(Table(text.lines().map(Row::new).collect()))
        };
        Ok(Self {
            passwd: table("passwd")?,
            group: table("group")?,
            shadow: table("shadow")?,
            gshadow: table("gshadow")?,
        })
    }

    /// The IDs that `COPY --chown` means. A number alone is the group's too.
    pub fn owner(&self, setting: &str) -> Result<(u32, u32)> {
        setting.parse().map(|id| (id, id)).or_else(|_| self.identity(setting).map(|user| (user.uid, user.gid)))
    }

    /// Whom an image config's `User` means, by the rules of container runtimes.
    pub fn identity(&self, setting: &str) -> Result<Identity> {
        let (user, group) = setting.split_once(':').map_or((setting, None), |(user, group)| (user, Some(group)));
        let id = |table: &Table, text: &str| {
            let id = table.named(text).map_or_else(|| text.parse().ok(), |row| row.number(ID));
            id.with_context(|| format!("the image has no account or group `{text}`"))
        };
        let uid = if user.is_empty() { 0 } else { id(&self.passwd, user)? };
        let account = self.passwd.named(user).or_else(|| self.passwd.numbered(uid));
        let is_member =
            |row: &&Row| group.is_none() && account.is_some_and(|account| row.members().contains(&account.get(NAME)));
        let gid = match group {
            Some(group) => id(&self.group, group)?,
            None => account.and_then(|account| account.number(PRIMARY_GROUP)).unwrap_or(0),
        };
        let others = self.group.0.iter().filter(is_member).filter_map(|row| row.number(ID));
        Ok(Identity {
            uid,
            gid,
            // Engines list the primary group too, so that a setgid program cannot shed it.
            groups: std::iter::once(gid).chain(others.filter(|other| *other != gid)).collect(),
            home: account.map_or("/", |account| account.get(HOME)).to_owned(),
        })
    }
}
