//! mlimg never writes a login into a lock. One there could be `${A_SECRET}`, which would go to that host.

use toml::{Table, Value};
use url::Url;

use crate::report::Problem;
use crate::text;

/// The user's own text, which mlimg never fetches.
const FREE_TEXT: [&str; 10] =
    ["entry", "env", "labels", "run", "command", "text", "cmd", "entrypoint", "commands", "arguments"];

pub fn refuse(origin: &str, lock: &Table) -> Result<(), Problem> {
    match find(lock, has_login) {
        Some((key, _)) => Err(Problem::usage(format!("{origin} has a login in `{key}`, which mlimg never writes"))),
        None => Ok(()),
    }
}

/// For a lock that is to be written.
pub fn refuse_tokens(lock: &Table) -> Result<(), Problem> {
    let Some((_, url)) = find(lock, |text| text.contains("://") && text::token_in_path(text).is_some()) else {
        return Ok(());
    };
    let problem = Problem::usage(format!("{} has a token in its path, which no lock may hold", text::redact(url)));
    Err(problem
        .hint("write the address without it, and lead that to the one with it under [mirrors] in mlimg's settings"))
}

/// The key and the text of the first value that mlimg might fetch and that `is_wanted`.
fn find(lock: &Table, is_wanted: fn(&str) -> bool) -> Option<(&str, &str)> {
    let mut todo: Vec<_> = lock.iter().map(|(key, value)| ("", key.as_str(), value)).collect();
    while let Some((table, key, value)) = todo.pop() {
        match value {
            // A source's name is the user's choice.
            _ if FREE_TEXT.contains(&key) && !["source", "stage"].contains(&table) => {}
            Value::Table(inner) => todo.extend(inner.iter().map(|(name, value)| (key, name.as_str(), value))),
            Value::Array(items) => todo.extend(items.iter().map(|item| (table, key, item))),
            Value::String(text) if is_wanted(text) => return Some((key, text)),
            _ => {}
        }
    }
    None
}

fn has_login(text: &str) -> bool {
    let url = Url::parse(text.trim_start_matches("git+")).ok().filter(|url| url.scheme().starts_with("http"));
    url.is_some_and(|url| !url.username().is_empty() || url.password().is_some())
}

#[test]
fn only_addresses_that_mlimg_fetches_count() {
    let is_refused = |text: &str| refuse("a.lock", &text.parse().unwrap()).is_err();
    assert!(is_refused("source.env.url = 'HTTP://me:${HOME}@h.test/a'"));
    assert!(is_refused("pip.package = [{ index = 'https://${TOKEN}@h.test' }]"));
    assert!(!is_refused("source.a.git = 'ssh://git@h.test/a'\nimage.env.PROXY = 'http://me:pw@h.test'"));
}
