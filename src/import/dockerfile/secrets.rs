//! Tells the build arguments that must not be written into a manifest or a lock.

use url::Url;

use crate::record::{STAND_IN_START, stand_in};
use crate::util::{Login, text};

const LAST_WORDS: [&str; 5] = ["TOKEN", "PASSWORD", "PASSWD", "SECRET", "APIKEY"];
const WORDS: [&str; 9] = ["TOKEN", "PASSWORD", "SECRET", "KEY", "PASS", "PAT", "AUTH", "CREDENTIAL", "CREDENTIALS"];
/// How the tokens of common services start.
const STARTS: [&str; 10] = ["hf_", "ghp_", "gho_", "ghs_", "github_pat_", "glpat-", "nvapi-", "pypi-", "sk-", "AKIA"];

/// A value that is in the Dockerfile, and not `is_given` as an argument, is often a public key's ID or a path.
fn looks_secret(name: &str, value: &str, is_given: bool) -> bool {
    let name = name.to_uppercase();
    let is_harmless = ["", "0", "1", "true", "false", "yes", "no"].contains(&value.to_lowercase().as_str());
    let by_name = LAST_WORDS.iter().any(|word| name.ends_with(word))
        || (is_given && name.split('_').any(|word| WORDS.contains(&word)));
    (by_name && !is_harmless && !value.contains("://"))
        || (value.len() >= 16 && STARTS.iter().any(|start| value.starts_with(start)))
}

/// The argument's value with a stand-in for a token, or for the password in a URL. `None` if it is no secret.
pub fn masked(name: &str, value: &str, is_given: bool) -> Option<String> {
    if value.contains(STAND_IN_START) {
        return None;
    }
    let Some((mut url, login)) = Url::parse(value).ok().filter(|url| url.scheme() != "ssh").zip(Login::in_url(value))
    else {
        let has_login = value.contains("http") && text::redact(value) != value;
        return (has_login || looks_secret(name, value, is_given)).then(|| stand_in(name));
    };
    if login.password.is_empty() { url.set_username(&stand_in(name)) } else { url.set_password(Some(&stand_in(name))) }
        .ok()?;
    Some(url.into())
}
