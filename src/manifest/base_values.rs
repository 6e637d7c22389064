//! `${base.NAME}` under Docker's rules, where it is the only text with a meaning. It lets a Dockerfile be read before
//! its base is known.

use anyhow::{Context, Result, bail, ensure};

use crate::image::Image;

pub const START: &str = "${base.";
pub const WORKDIR: &str = "${base.WorkingDir}";
pub const USER: &str = "${base.User}";
/// As the first word of a command, it stands for all the words of the base's shell.
pub const SHELL: &str = "${base.Shell}";
const DEEPEST: usize = 16;

pub fn shell_of(image: &Image) -> Vec<String> {
    image.setting::<Option<_>>("Shell").unwrap_or_else(|| ["/bin/sh", "-c"].map(str::to_owned).into())
}

pub fn fill(text: &str, base: &Image) -> Result<String> {
    fill_within(DEEPEST, text, base)
}

fn fill_within(depth: usize, mut rest: &str, base: &Image) -> Result<String> {
    ensure!(depth > 0, "variables are nested more than {DEEPEST} deep");
    let mut result = String::new();
    while let Some((before, after)) = rest.split_once(START) {
        let (inside, after) = until_closed(after)?;
        let (name, operation) = match inside.strip_prefix('{') {
            Some(braced) => until_closed(braced)?,
            None => inside.split_at(inside.find([':', '-', '+']).unwrap_or(inside.len())),
        };
        let value = match name {
            // `${base.{TEXT}:-other}` asks whether a whole text comes out empty.
            _ if inside.starts_with('{') => Some(fill_within(depth - 1, name, base)?),
            "WorkingDir" | "User" => Some(base.setting(name)),
            _ => base.environment().remove(name),
        };
        let value = value.filter(|value| !(value.is_empty() && operation.starts_with(':')));
        result += before;
        result += &match (operation.trim_start_matches(':').split_at_checked(1), value) {
            (None, value) => value.unwrap_or_default(),
            (Some(("-", _)), Some(value)) => value,
            (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => fill_within(depth - 1, other, base)?,
            (Some(("+", _)), None) => String::new(),
            _ => bail!("`{START}{inside}}}` takes only `-`, `:-`, `+` and `:+` after its name"),
        };
        rest = after;
    }
    Ok(result + rest)
}

/// What comes before and after the brace that closes one which is open at the start.
fn until_closed(text: &str) -> Result<(&str, &str)> {
    let mut open = 1;
    let end = text.find(|letter| {
        open += i32::from(letter == '{') - i32::from(letter == '}');
        open == 0
    });
    let end = end.with_context(|| format!("`{START}{text}` has no closing brace"))?;
    Ok((&text[..end], &text[end + 1..]))
}
