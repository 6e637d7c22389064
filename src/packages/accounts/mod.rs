//! The image's user, written straight into the account files.

mod database;
mod plan;
mod write;

use std::str::FromStr;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::{AbsolutePath, checked_text, is_default};
pub use database::Accounts;
pub use plan::plan;
pub use write::entries;

// Directory services use dots and at signs.
checked_text!(Name, "an account name: use letters, digits and `_-.@`", |text| {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.@".contains(c))
        && !text.chars().all(|c| c.is_ascii_digit())
});

/// What to do when the base already gives the UID or the name to another account.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum IfTaken {
    #[default]
    Rename,
    Reuse,
    Fail,
}

/// The manifest's `[user]`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Wish {
    pub name: Name,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub home: Option<AbsolutePath>,
    pub shell: Option<AbsolutePath>,
    #[serde(default)]
    pub groups: Vec<Name>,
    #[serde(default)]
    pub sudo: bool,
    #[serde(default)]
    pub if_taken: IfTaken,
}

/// The lock's `[user]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct User {
    pub name: Name,
    pub uid: u32,
    pub gid: u32,
    pub home: AbsolutePath,
    pub shell: AbsolutePath,
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: Vec<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sudo: bool,
    pub if_taken: IfTaken,
    pub action: Action,
    /// The base's account that becomes this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base_account: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Created,
    Reused,
    Renamed,
    Renumbered,
}

impl User {
    /// The wish that gives this very user.
    pub fn wish(&self) -> Wish {
        let Self { name, uid, gid, home, shell, groups, sudo, if_taken, .. } = self.clone();
        Wish { name, uid: Some(uid), gid: Some(gid), home: Some(home), shell: Some(shell), groups, sudo, if_taken }
    }

    pub fn describe(&self) -> String {
        let base = self.base_account.as_deref().unwrap_or_default();
        let how = match self.action {
            Action::Created => "a new account".to_owned(),
            Action::Reused => "the base's own account".to_owned(),
            Action::Renamed => format!("renamed from the base's `{base}`"),
            Action::Renumbered => "the base's account with a new UID".to_owned(),
        };
        format!("{} ({}:{}), {how}", self.name, self.uid, self.gid)
    }
}

/// `build --user`: another identity for the locked user.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replacement {
    name: Name,
    uid: u32,
    gid: u32,
}

impl Replacement {
    /// Keeps the rest of what `locked` has, apart from a home that was named after it.
    pub fn wish(&self, locked: Option<&User>) -> Wish {
        Wish {
            name: self.name.clone(),
            uid: Some(self.uid),
            gid: Some(self.gid),
            home: locked
                .filter(|user| user.home.as_str() != format!("/home/{}", user.name))
                .map(|user| user.home.clone()),
            shell: locked.map(|user| user.shell.clone()),
            groups: locked.map(|user| user.groups.clone()).unwrap_or_default(),
            sudo: locked.is_some_and(|user| user.sudo),
            if_taken: locked.map(|user| user.if_taken).unwrap_or_default(),
        }
    }
}

impl FromStr for Replacement {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "host" {
            let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
            let name = crate::platform::own_user_name().parse().or_else(|_| format!("user{uid}").parse())?;
            return Ok(Self { name, uid, gid });
        }
        let [name, uid, gid] = text.split(':').collect::<Vec<_>>()[..] else {
            anyhow::bail!("write `host` or NAME:UID:GID")
        };
        Ok(Self { name: name.parse()?, uid: uid.parse()?, gid: gid.parse()? })
    }
}
