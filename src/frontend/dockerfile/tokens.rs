//! Guesses which build arguments are tokens. That keeps them out of files, and never changes what a step sees.

use crate::text;

const WORDS: [&str; 9] = ["TOKEN", "PASSWORD", "SECRET", "KEY", "PASS", "PAT", "AUTH", "CREDENTIAL", "CREDENTIALS"];
const LAST_WORDS: [&str; 5] = ["TOKEN", "PASSWORD", "PASSWD", "SECRET", "APIKEY"];
/// How the tokens of common services start.
const STARTS: [&str; 10] = ["hf_", "ghp_", "gho_", "ghs_", "github_pat_", "glpat-", "nvapi-", "pypi-", "sk-", "AKIA"];

pub fn looks_like_a_token(name: &str, value: &str) -> bool {
    let name = name.to_uppercase();
    let is_switch = ["", "0", "1", "true", "false", "yes", "no"].contains(&value.to_lowercase().as_str());
    let by_name =
        LAST_WORDS.iter().any(|word| name.ends_with(word)) || name.split('_').any(|word| WORDS.contains(&word));
    let by_start = value.len() >= 16 && STARTS.iter().any(|start| value.starts_with(start));
    let has_login = value.contains("http") && text::redact(value) != value;
    (by_name && !is_switch && !value.contains("://")) || by_start || has_login
}
