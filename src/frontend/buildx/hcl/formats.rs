//! The small languages of `format`, `formatdate` and `regex`.

use anyhow::{Context, Result, bail, ensure};
use regex::{Captures, Regex};
use serde_json::Value;

use super::values::{list_of, whole_number_of};
use crate::frontend::buildx::entry::text_of;

pub fn format(pattern: &str, arguments: &[Value]) -> Result<String> {
    let mut arguments = arguments.iter();
    let mut characters = pattern.chars();
    let mut text = String::new();
    while let Some(character) = characters.next() {
        if character != '%' {
            text.push(character);
            continue;
        }
        let mut next = || arguments.next().context("it has too few values");
        match characters.next() {
            Some('%') => text.push('%'),
            Some('s' | 'v') => text += &text_of(next()?)?,
            Some('d') => text += &whole_number_of(next()?)?.to_string(),
            Some('q') => text += &Value::from(text_of(next()?)?).to_string(),
            _ => bail!("mlimg has only %s, %d, %v and %q"),
        }
    }
    ensure!(arguments.next().is_none(), "it has too many values");
    Ok(text)
}

/// One text for each position in the lists among `arguments`.
pub fn format_each(pattern: &str, arguments: &[Value]) -> Result<Value> {
    let lengths = Vec::from_iter(arguments.iter().filter_map(|argument| Some(list_of(argument).ok()?.len())));
    let count = lengths.first().copied().unwrap_or(1);
    ensure!(lengths.iter().all(|length| *length == count), "its lists differ in length");
    let at = |position: usize| Vec::from_iter(arguments.iter().map(|it| it.get(position).unwrap_or(it).clone()));
    (0..count).map(|position| format(pattern, &at(position))).collect()
}

/// For a time in UTC, as `timestamp()` gives it.
pub fn date(pattern: &str, time: &str) -> Result<String> {
    ensure!(time.ends_with('Z'), "mlimg takes only a time in UTC");
    let time: jiff::Timestamp = time.parse()?;
    let mut text = String::new();
    let parts = pattern.split('\'');
    let last = parts.clone().count() - 1;
    for (position, part) in parts.enumerate() {
        // Every other part is in quotes, and two quotes in a row stand for one.
        let is_quoted = position % 2 == 1;
        if part.is_empty() && position > 0 && position < last {
            text.push('\'');
        } else if is_quoted {
            text += part;
        } else {
            for run in Vec::from_iter(part.chars()).chunk_by(|one, next| one == next) {
                text += &part_of_date(&String::from_iter(run), time)?;
            }
        }
    }
    Ok(text)
}

fn part_of_date(letters: &str, time: jiff::Timestamp) -> Result<String> {
    const MEANINGS: &str = "YYYY=%Y YY=%y MMMM=%B MMM=%b MM=%m M=%-m DD=%d D=%-d EEEE=%A EEE=%a hh=%H h=%-H HH=%I H=%-I \
                            AA=%p aa=%P mm=%M m=%-M ss=%S s=%-S ZZZZZ=+00:00 ZZZZ=+0000 ZZZ=UTC Z=Z";
    if !letters.starts_with(|c: char| c.is_ascii_alphabetic()) {
        return Ok(letters.to_owned());
    }
    let meaning = MEANINGS.split_whitespace().find_map(|pair| pair.strip_prefix(letters)?.strip_prefix('='));
    Ok(time.strftime(meaning.with_context(|| format!("`{letters}` is no part of a date"))?).to_string())
}

/// Each is a text, or the list or the object of the pattern's groups.
pub fn matches(pattern: &str, text: &str) -> Result<Vec<Value>> {
    let pattern = Regex::new(pattern)?;
    let names = Vec::from_iter(pattern.capture_names().flatten());
    let value = |found: Captures| {
        let text_of = |group: Option<regex::Match>| Value::from(group.map(|group| group.as_str()));
        match (found.len(), names.is_empty()) {
            (1, _) => text_of(found.get(0)),
            (_, true) => found.iter().skip(1).map(text_of).collect(),
            (_, false) => names.iter().map(|name| (*name, text_of(found.name(name)))).collect(),
        }
    };
    Ok(pattern.captures_iter(text).map(value).collect())
}
