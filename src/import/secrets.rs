//! Tells the build arguments that must not be written into a manifest.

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

/// What stands in for the argument: a variable for a token, and a URL without its login.
pub fn masked(name: &str, value: &str, is_given: bool) -> String {
    if looks_secret(name, value, is_given) {
        format!("${{{name}}}")
    } else {
        crate::util::text::redact(value).replace("***@", "")
    }
}

/// Whether `word` has no variable but in a URL's login, which a manifest takes from the environment.
pub fn has_variables_only_in_a_login(word: &str) -> bool {
    let login = word.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
    word.matches("${").count() == login.map_or(0, |(login, _)| login.matches("${").count())
}
