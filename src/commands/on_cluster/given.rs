//! What a Job gets of this machine's settings and logins.

use std::collections::BTreeMap;

use anyhow::Result;
use oci_spec::distribution::Reference;
use serde_json::json;

use crate::machine::Machine;
use crate::machine::kubernetes::GIVEN;
use crate::oci::registry::login_as_docker_stores_it;
use crate::packages::{apt, python};
use crate::platform::settings::Settings;
use crate::platform::{Login, WebUrl, http};

/// Files for [`GIVEN`] by their names, and the variables that lead to those.
type Given = (BTreeMap<&'static str, Vec<u8>>, BTreeMap<&'static str, String>);

/// It has the logins of the `repositories`, of the hosts in the settings and of those of `--login`, and no other.
pub fn of_machine<'r>(machine: &Machine, repositories: impl Iterator<Item = &'r Reference>) -> Result<Given> {
    let own = &machine.settings;
    let mut logins = json!({"auths": {}});
    for repository in repositories {
        let mirror = own.registries.get(repository.registry()).and_then(|place| place.split('/').next());
        for host in mirror.into_iter().chain([repository.resolve_registry()]) {
            if let Some((server, entry)) = login_as_docker_stores_it(host, repository.repository()) {
                logins["auths"][server] = entry;
            }
        }
    }
    let certificates = own.certificates.iter().map(fs_err::read).collect::<Result<Vec<_>, _>>()?.join(&b'\n');
    let settings = Settings {
        certificates: Vec::from_iter((!certificates.is_empty()).then(|| format!("{GIVEN}/certificates.pem").into())),
        index: own.index.clone().map(Ok).or_else(|| python::configured::stated_index(machine.store)).transpose()?,
        archives: apt::archives_of_machine(machine),
        uv: None,
        cdi: None,
        driver_root: None,
        ..own.clone()
    };
    let files = [
        ("config.json", logins.to_string().into()),
        ("netrc", netrc(&settings, &machine.grants.logins)?.into()),
        ("certificates.pem", certificates),
        ("settings.toml", toml::to_string(&settings)?.into()),
    ];
    let variables = [
        ("DOCKER_CONFIG", GIVEN.to_owned()),
        ("NETRC", format!("{GIVEN}/netrc")),
        ("MLIMG_CONFIG", format!("{GIVEN}/settings.toml")),
    ];
    Ok((files.into(), variables.into()))
}

fn netrc(settings: &Settings, hosts: &[String]) -> Result<String> {
    let Settings { index, mirrors, channels, archives, snapshots, .. } = settings;
    let lent = hosts.iter().map(|host| format!("https://{host}").parse()).collect::<Result<Vec<WebUrl>>>()?;
    let named = [channels, archives, snapshots].into_iter().flat_map(BTreeMap::values);
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    let line = |url: &WebUrl| {
        let Login { user, password } = http::login_for(url)?;
        Some(format!("machine {} login {} password {}\n", url.url().host_str()?, quoted(&user), quoted(&password)))
    };
    Ok(index.iter().chain(mirrors.values()).chain(named).chain(&lent).filter_map(line).collect())
}
