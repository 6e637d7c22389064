//! `$NAME` and `${NAME:-default}` in a Compose file.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::target::Table;

const DEEPEST: usize = 32;

/// Keys stay as they are.
pub fn fill_all(value: &mut Value, variables: &Table) -> Result<()> {
    match value {
        Value::String(text) => *text = fill(text, variables, 0)?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| fill_all(item, variables))?,
        Value::Object(table) => table.values_mut().try_for_each(|item| fill_all(item, variables))?,
        _ => {}
    }
    Ok(())
}

fn split_after_name(text: &str) -> (&str, &str) {
    let starts_a_name = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    text.split_at(if starts_a_name { end } else { 0 })
}

fn fill(mut text: &str, variables: &Table, depth: usize) -> Result<String> {
    ensure!(depth < DEEPEST, "its variables are nested more than {DEEPEST} deep");
    let mut filled = String::new();
    while let Some((before, after)) = text.split_once('$') {
        filled += before;
        if let Some(inside) = after.strip_prefix('{') {
            let end = closing_brace(inside).context("a `${` has no `}`")?;
            filled += &in_braces(&inside[..end], variables, depth)?;
            text = &inside[end + 1..];
        } else if let (name, rest) = split_after_name(after)
            && !name.is_empty()
        {
            filled += value_of(name, variables);
            text = rest;
        } else {
            filled.push('$');
            text = after.strip_prefix('$').unwrap_or(after);
        }
    }
    Ok(filled + text)
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 1;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}

fn value_of<'v>(name: &str, variables: &'v Table) -> &'v str {
    variables.get(name).map_or_else(
        || {
            tracing::warn!("the variable {name} is not set, and counts as empty");
            ""
        },
        String::as_str,
    )
}

fn in_braces(text: &str, variables: &Table, depth: usize) -> Result<String> {
    let (name, rest) = split_after_name(text);
    ensure!(!name.is_empty(), "`${{{text}}}` names no variable");
    if rest.is_empty() {
        return Ok(value_of(name, variables).to_owned());
    }
    // With a colon, an empty value counts as none.
    let value = variables.get(name).filter(|value| !(rest.starts_with(':') && value.is_empty()));
    let (operator, other) = rest.strip_prefix(':').unwrap_or(rest).split_at_checked(1).unwrap_or_default();
    match (operator, value) {
        ("-" | "?", Some(value)) => Ok(value.clone()),
        ("-", None) | ("+", Some(_)) => fill(other, variables, depth + 1),
        ("+", None) => Ok(String::new()),
        ("?", None) => bail!("the variable {name} is needed: {other}"),
        _ => bail!("`${{{text}}}` is not understood"),
    }
}
