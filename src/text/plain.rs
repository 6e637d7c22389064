//! Text as people save it, and text for people to read.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};
use serde::de::DeserializeOwned;

use crate::report::Problem;

/// The largest real locks have a tenth of this.
const LARGEST_FILE: u64 = 64 << 20;

/// Reads UTF-8, or UTF-16 with a byte order mark, and turns every line end into LF.
pub fn read(path: &Path) -> Result<String> {
    decode(&path.to_string_lossy(), &bytes_of(path)?)
}

/// The same, for a file that holds scripts: among lines that end in LF, a CR that ends none is text.
pub fn read_with_scripts(path: &Path) -> Result<String> {
    let text = to_unicode(&path.to_string_lossy(), &bytes_of(path)?)?;
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

fn bytes_of(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    read.map_err(|error| Problem::usage(format!("cannot read {}: {error}", path.display())))?;
    if bytes.len() as u64 > LARGEST_FILE {
        bail!(Problem::usage(format!("{} has more than {} MiB of text", path.display(), LARGEST_FILE >> 20)));
    }
    Ok(bytes)
}

pub fn decode(origin: &str, bytes: &[u8]) -> Result<String> {
    Ok(to_unicode(origin, bytes)?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn to_unicode(origin: &str, bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = Some(text)
        .filter(|text| !is_malformed && !text.contains('\0'))
        .ok_or_else(|| Problem::usage(format!("{origin} is not UTF-8 or UTF-16 text")).hint("save it as UTF-8"))?;
    Ok(text.into_owned())
}

/// Parses TOML, with errors that point at the line and suggest the key that was meant.
pub fn parse_toml<T: DeserializeOwned>(origin: &str, text: &str) -> Result<T, Problem> {
    toml::from_str(text).map_err(|error| {
        let message = error.message().trim().replace("unknown field", "unknown key");
        let message = message.replace("missing field", "missing key");
        let mut quoted = message.split('`').skip(1).step_by(2);
        let meant = message.starts_with("unknown").then(|| closest(quoted.next()?, quoted)).flatten();
        let problem = Problem::usage(point_at(origin, text, error.span().map_or(0, |span| span.start), &message));
        match meant {
            Some(meant) => problem.hint(format!("did you mean `{meant}`?")),
            None => problem,
        }
    })
}

pub fn parse_yaml<T: DeserializeOwned>(origin: &str, text: &str) -> Result<T> {
    Ok(serde_saphyr::from_str(text).map_err(|error| Problem::usage(format!("{origin}: {error}")))?)
}

/// `message`, with the place of the byte at `offset` and its line.
pub fn point_at(origin: &str, text: &str, offset: usize, message: &str) -> String {
    let before = &text[..text.floor_char_boundary(offset)];
    let start = before.rfind('\n').map_or(0, |newline| newline + 1);
    let (number, column) = (before.matches('\n').count() + 1, before[start..].chars().count() + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    format!("{origin}:{number}:{column}: {message}\n{number:>5} | {line}\n      | {:>column$}", "^")
}

pub fn closest<'a>(word: &str, choices: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored = choices.map(|choice| (strsim::jaro_winkler(&word.to_lowercase(), choice), choice));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

/// Replaces each `${NAME}` with what `value` gives for NAME; where it gives nothing, the text stays.
pub fn expand(text: &str, mut value: impl FnMut(&str) -> Option<String>) -> String {
    let (mut result, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${")
        && let Some((name, tail)) = after.split_once('}')
    {
        result += before;
        result += &value(name).unwrap_or_else(|| format!("${{{name}}}"));
        rest = tail;
    }
    result + rest
}

/// The token of a URL with `/t/TOKEN` in its path, as conda's servers have it.
pub fn token_in_path(url: &str) -> Option<&str> {
    url.match_indices("/t/").find_map(|(start, sign)| {
        let rest = &url[start + sign.len()..];
        let length = rest.find(|letter: char| !letter.is_ascii_alphanumeric() && !"-_".contains(letter));
        let (token, after) = rest.split_at(length.unwrap_or(rest.len()));
        // Archives of packages have a folder for each first letter.
        let is_by_letter = ["/pool/", "/source/", "/Packages/"].iter().any(|folder| url[..=start].contains(folder));
        let is_like_one = token.len() >= 20 || (token.len() >= 6 && token.contains(char::is_numeric));
        let is_stand_in = token.starts_with("hidden-") || token.starts_with("mlimg-");
        (is_like_one && !is_by_letter && !is_stand_in && !after.starts_with('.')).then_some(token)
    })
}

/// Masks the login and the token in every URL and image reference of `text`. A variable in its place is no secret.
pub fn redact(text: &str) -> String {
    let tokens = text.split(char::is_whitespace).filter(|word| word.contains("://")).filter_map(token_in_path);
    let text = tokens.fold(text.to_owned(), |text, token| text.replace(&format!("/t/{token}"), "/t/***"));
    let mut parts = text.split("://");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let word = part.split(|c: char| c.is_whitespace() || c == '"').next().unwrap_or_default();
        // A password with a bare slash in it makes no valid URL, but is quoted in the error.
        let authority = word.split('/').next().unwrap_or_default();
        let is_cut_short = authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
        let at = authority.rfind('@').or_else(|| word.rfind('@').filter(|_| is_cut_short));
        let at = at.filter(|at| !ends_in_a_variable(&word[..*at]));
        result += if at.is_some() { "://***" } else { "://" };
        result += &part[at.unwrap_or(0)..];
    }
    result.split_inclusive(|c: char| c.is_whitespace() || "\"'`".contains(c)).map(without_bare_login).collect()
}

fn ends_in_a_variable(login: &str) -> bool {
    let name = login.rsplit(':').next().and_then(|secret| secret.strip_prefix("${")?.strip_suffix('}'));
    name.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
}

/// For `USER:PASSWORD@HOST/…`, but not `NAME:TAG@sha256:…`.
fn without_bare_login(word: &str) -> String {
    let reference = word.split("@sha256:").next().unwrap_or_default();
    let login = reference.rsplit_once('@').map(|(login, _)| login).filter(|login| !login.contains("://"));
    match login.filter(|login| login.split_once(':').is_some_and(|(user, _)| !user.contains('/'))) {
        Some(login) => format!("***{}", &word[login.len()..]),
        None => word.to_owned(),
    }
}

/// The values of a header in an email-style file, such as METADATA, PKG-INFO or WHEEL.
pub fn fields(text: &str, name: &str) -> Vec<String> {
    let (mut values, mut is_wanted) = (Vec::<String>::new(), false);
    for line in text.lines().take_while(|line| !line.is_empty()) {
        if !line.starts_with([' ', '\t']) {
            let value = line.split_once(':').filter(|(key, _)| key.eq_ignore_ascii_case(name));
            is_wanted = value.is_some();
            values.extend(value.map(|(_, value)| value.trim().to_owned()));
        } else if let Some(value) = values.last_mut().filter(|_| is_wanted) {
            value.push_str(line);
        }
    }
    values
}

/// The last `count` lines that are not blank, indented.
pub fn tail(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    join(lines[lines.len().saturating_sub(count)..].iter().map(|line| format!("    {line}")), "\n")
}

pub fn without_empty_lines(text: &str) -> String {
    join(text.lines().map(str::trim_end).filter(|line| !line.is_empty()), "\n")
}

/// A number of bytes, whose units are powers of 1024.
pub fn size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim().trim_end_matches("ib").trim_end_matches('b');
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

pub fn join(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// A package's name as it is compared, whatever its case and its separators.
pub fn plain_name(name: &str) -> String {
    name.to_lowercase().replace(['_', '.'], "-")
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The first `most` items, and a count of the others.
pub fn some_of(items: &[impl Display], most: usize) -> String {
    let shown = join(items.iter().take(most), ", ");
    match items.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_masked_and_other_at_signs_are_not() {
        assert_eq!(redact("a https://me:p@ss@host/x b"), "a https://***@host/x b");
        assert_eq!(redact("\"https://me:p/ss@host/x\""), "\"https://***@host/x\"");
        assert_eq!(redact("http://host:80/repo@sha256:1"), "http://host:80/repo@sha256:1");
        assert_eq!(redact("value 'me:p@s/s@host:1/a@sha256:1'"), "value '***@host:1/a@sha256:1'");
        assert_eq!(redact("`https://host/api/t/tk-123/own`"), "`https://host/api/t/***/own`");
        let harmless = "http://host/pool/main/t/tcl8-6/a.deb python:3@sha256:1 git@host:a/b https://me:${TOKEN}@host";
        assert_eq!(redact(harmless), harmless);
    }

    #[test]
    fn unknown_variables_stay() {
        assert_eq!(expand("${A}:${B}:$A${", |name| (name == "A").then(|| "1".into())), "1:${B}:$A${");
    }
}
