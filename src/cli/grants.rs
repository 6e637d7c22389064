//! The flags that let steps have secrets, logins and this machine's network.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use crate::machine::grants::{Grants, Secret, ssh_keys};
use crate::report::Problem;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Network {
    Default,
    Host,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For steps")]
pub struct GrantArguments {
    /// A file or a variable for `RUN --mount=type=secret`, or for a step's `secrets`; may be repeated
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]")]
    secret: Vec<String>,
    /// Let steps read from this host with this machine's login for it; may be repeated
    #[arg(long, value_name = "HOST")]
    login: Vec<String>,
    /// Let git in a `RUN --mount=type=ssh` fetch with this machine's SSH keys; may be repeated
    #[arg(long, value_name = "ID[=KEY|SOCKET]")]
    ssh: Vec<String>,
    /// With `host`, a step reaches this machine's HTTP servers at 127.0.0.1
    #[arg(long, value_name = "MODE")]
    network: Option<Network>,
}

impl GrantArguments {
    pub fn grants(&self) -> Result<Grants> {
        let ssh = self.ssh.iter().map(|flag| flag.split_once('=').unwrap_or((flag, "")));
        Ok(Grants {
            ssh: ssh.map(|(id, paths)| ssh_keys(id, paths)).collect::<Result<_>>()?,
            secrets: self.secret.iter().map(|flag| secret(flag)).collect::<Result<_>>()?,
            logins: self.login.iter().map(|host| host.to_lowercase()).collect(),
            host_network: self.network == Some(Network::Host),
            ..Grants::default()
        })
    }

    pub fn secret_ids(&self) -> BTreeSet<String> {
        self.secret.iter().filter_map(|flag| keys_of(flag).remove("id")).map(str::to_owned).collect()
    }
}

fn keys_of(flag: &str) -> BTreeMap<&str, &str> {
    flag.split(',').map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect()
}

fn secret(flag: &str) -> Result<(String, Vec<u8>)> {
    let keys = keys_of(flag);
    let is_known = keys.keys().all(|key| ["id", "src", "source", "env", "type"].contains(key));
    let Some(id) = keys.get("id").filter(|_| is_known) else {
        bail!(Problem::usage("write --secret id=ID,src=FILE or --secret id=ID,env=NAME"));
    };
    let file = keys.get("src").or(keys.get("source"));
    let secret = match (file, keys.get("env")) {
        (Some(file), None) if keys.get("type") != Some(&"env") => Secret::File(file.as_ref()),
        (_, name) => Secret::Variable(name.or(file).unwrap_or(id)),
    };
    Ok((id.to_string(), secret.read(id)?))
}
