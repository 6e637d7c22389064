//! Finds the login that Docker or podman has for a repository.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use serde_json::{Value, json};

const HUB: &str = "index.docker.io";

fn server_of(host: &str) -> &str {
    if host == HUB { "https://index.docker.io/v1/" } else { host }
}

/// A key and a value for the `auths` of a configuration.
pub fn login_as_docker_stores_it<'h>(host: &'h str, repository: &str) -> Option<(&'h str, Value)> {
    let entry = match find(host, repository)? {
        DockerCredential::IdentityToken(token) => json!({"identitytoken": token}),
        DockerCredential::UsernamePassword(user, password) => {
            json!({"auth": BASE64_STANDARD.encode(format!("{user}:{password}"))})
        }
    };
    Some((server_of(host), entry))
}

pub fn find(host: &str, repository: &str) -> Option<DockerCredential> {
    let is_hub = host == HUB;
    let server = server_of(host);
    let from_docker = docker_credential::get_credential(server).inspect_err(|error| {
        // The helper's own output is left out: it could hold a secret.
        if matches!(error, CredentialRetrievalError::HelperCommunicationError) {
            tracing::warn!("Docker's credential helper for {server} could not be run");
        }
    });
    let name = format!("{}/{repository}", if is_hub { "docker.io" } else { host });
    let from_podman = || podman_files().iter().find_map(|file| in_podman_file(file, &name));
    from_docker.ok().or_else(from_podman).or_else(|| docker_credential::get_podman_credential(server).ok())
}

/// In the order of containers-auth.json(5).
fn podman_files() -> Vec<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_session = variable("REGISTRY_AUTH_FILE")
        .or_else(|| Some(variable("XDG_RUNTIME_DIR")?.join("containers/auth.json")))
        .unwrap_or_else(|| format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()).into());
    let settings = variable("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")));
    [of_session].into_iter().chain(settings.map(|folder| folder.join("containers/auth.json"))).collect()
}

/// A key may be a host, or have any part of the repository's path. The longest wins.
fn in_podman_file(file: &Path, name: &str) -> Option<DockerCredential> {
    let content = std::fs::read(file).ok()?;
    let listed: Value = serde_json::from_slice(&content).ok()?;
    let mut keys = Path::new(name).ancestors().filter_map(Path::to_str);
    let key = keys.find(|key| !listed["auths"][key].is_null() || !key.contains('/'))?;
    docker_credential::get_credential_from_reader(content.as_slice(), key).ok()
}
