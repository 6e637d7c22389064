//! Expands the variables in a manifest's values.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::sources::with_commits;
use crate::documents::manifest::Variable;
use crate::execute::Assembly;
use crate::oci::image::Image;
use crate::report::Problem;
use crate::text;

const DEEPEST: usize = 16;
/// What Linux allows for one variable.
const LONGEST: usize = 128 << 10;

pub fn expanded(table: &BTreeMap<Variable, String>, assembly: &Assembly) -> Result<BTreeMap<Variable, String>> {
    let own = table.iter().map(|(name, value)| Ok((name.to_string(), with_commits(value, &assembly.sources)?)));
    let scope = Scope { own: own.collect::<Result<_>>()?, below: assembly.image.environment(), signs: Signs::Shell };
    let value = |name: &Variable| {
        let value =
            scope.value(name.as_str(), 0).map_err(|error| Problem::usage(format!("`{name}` in `env`: {error}")))?;
        Ok((name.clone(), value))
    };
    table.keys().map(value).collect()
}

/// For any value under Docker's rules.
pub fn with_base_values(text: &str, base: &Image) -> Result<String> {
    let mut below = base.environment();
    below.extend(["WorkingDir", "User"].map(|key| (key.to_owned(), base.setting(key))));
    Scope { own: BTreeMap::new(), below, signs: Signs::BaseAlone }.expand("", text, 0)
}

/// A label takes no variable, so one that names any was meant for a shell or for CI to fill in.
pub fn label(value: &str) -> Result<String> {
    for (start, _) in value.match_indices("${").filter(|(start, _)| !value[..*start].ends_with('\\')) {
        if let Some((name, _)) = value[start + 2..].split_once('}') {
            let problem = Problem::usage(format!("a label has `${{{name}}}`, which nothing fills in"));
            bail!(problem.hint("write its value, or `${source.NAME.commit}`; for that very text, put `\\` before it"));
        }
    }
    Ok(value.replace("\\${", "${"))
}

struct Scope {
    own: BTreeMap<String, String>,
    below: BTreeMap<String, String>,
    signs: Signs,
}

/// Which dollar signs start a variable.
#[derive(Clone, Copy, PartialEq)]
enum Signs {
    /// Those that would in a shell, unless a backslash comes first.
    Shell,
    /// Only that of `${base.`, so that any other text can stand as it is.
    BaseAlone,
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

impl Scope {
    /// `text` follows a dollar sign.
    fn starts_a_variable(&self, text: &str) -> bool {
        match self.signs {
            Signs::Shell => text.starts_with(|letter: char| letter.is_ascii_alphabetic() || "_{".contains(letter)),
            Signs::BaseAlone => text.starts_with("{base."),
        }
    }

    fn value(&self, name: &str, depth: usize) -> Result<String> {
        let value = self.expand(name, &self.own[name], depth)?;
        // An empty entry in a search path would mean the working folder.
        Ok(if name.ends_with("PATH") {
            text::join(value.split(':').filter(|entry| !entry.is_empty()), ":")
        } else {
            value
        })
    }

    /// What `name` means in the value of `key`.
    fn look_up(&self, key: &str, name: &str, depth: usize) -> Result<Option<String>> {
        let below = self.below.get(name.trim_start_matches("base.")).cloned();
        if name == key || !self.own.contains_key(name) {
            return Ok(below);
        }
        let own = self.value(name, depth + 1)?;
        // A table has no order that would say which.
        ensure!(
            below.is_none_or(|below| below == own),
            "`${{{name}}}` could be this table's value or the base's; write out the one, or `${{base.{name}}}` for the other"
        );
        Ok(Some(own))
    }

    fn expand(&self, key: &str, mut rest: &str, depth: usize) -> Result<String> {
        ensure!(depth < DEEPEST, "its variables refer to each other in a circle, or more than {DEEPEST} deep");
        let mut result = String::new();
        while let Some((before, after)) = rest.split_once('$') {
            let escaped =
                before.strip_suffix('\\').filter(|_| self.signs == Signs::Shell && self.starts_a_variable(after));
            result += escaped.unwrap_or(before);
            rest = after;
            if escaped.is_some() || !self.starts_a_variable(after) {
                result.push('$');
            } else if let Some(inside) = after.strip_prefix('{') {
                let Some((inside, after_it)) = until_closed(inside) else { bail!("`${after}` has no closing brace") };
                result += &self.braced(key, inside, depth)?;
                rest = after_it;
            } else {
                let name;
                (name, rest) = after.split_at(after.find(|letter| !is_in_name(letter)).unwrap_or(after.len()));
                result += &match self.look_up(key, name, depth)? {
                    Some(value) => value,
                    None if name == key || name.ends_with("PATH") => String::new(),
                    // The dynamic loader's own.
                    None if name == "ORIGIN" => "$ORIGIN".into(),
                    None => {
                        bail!("`${name}` is not set; write `${{{name}}}` for nothing, or `\\${name}` for that text")
                    }
                };
            }
            // Only the values of a table can refer to each other, and so grow without end.
            ensure!(self.own.is_empty() || result.len() <= LONGEST, "it is longer than {} KiB", LONGEST >> 10);
        }
        Ok(result + rest)
    }

    fn braced(&self, key: &str, inside: &str, depth: usize) -> Result<String> {
        let (name, value, operation) = match inside.strip_prefix("base.{").and_then(until_closed) {
            // `${base.{TEXT}:-other}` asks whether a whole text comes out empty.
            Some((text, operation)) => (text, Some(self.expand(key, text, depth + 1)?), operation),
            None => {
                let start = if inside.starts_with("base.") { "base.".len() } else { 0 };
                let ends_name = |letter: char| !is_in_name(letter) && !letter.is_alphanumeric();
                let (name, operation) =
                    inside.split_at(inside[start..].find(ends_name).map_or(inside.len(), |end| start + end));
                (name, self.look_up(key, name, depth)?, operation)
            }
        };
        let value = value.filter(|value| !(value.is_empty() && operation.starts_with(':')));
        match (operation.strip_prefix(':').unwrap_or(operation).split_at_checked(1), value) {
            (_, value) if operation.is_empty() && !name.is_empty() => Ok(value.unwrap_or_default()),
            (Some(("-", _)), Some(value)) => Ok(value),
            (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => self.expand(key, other, depth + 1),
            (Some(("+", _)), None) => Ok(String::new()),
            _ => bail!(
                "`${{{inside}}}` is not one of `${{X}}`, `${{X:-y}}` and `${{X:+y}}`; for that text, put `\\` before it"
            ),
        }
    }
}

/// What comes before and after the brace that closes one which is open at the start.
fn until_closed(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let end = text.find(|letter| {
        open += i32::from(letter == '{') - i32::from(letter == '}');
        open == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

/// The value of a key among a few others.
#[cfg(test)]
pub fn expand_any(text: &str) -> Result<String> {
    let table = |pairs: &[(&str, &str)]| pairs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
    let own = table(&[("V", text), ("CUDA", "/opt/cuda"), ("HOME", "/home"), ("A", "$B"), ("B", "$A")]);
    Scope { own, below: table(&[("PATH", "/bin"), ("HOME", "/root"), ("EMPTY", "")]), signs: Signs::Shell }
        .value("V", 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_mean_what_they_do_in_a_dockerfile() {
        for (text, meant) in [
            ("/opt:$PATH:${PATH}$V$PYTHONPATH${UNSET}", "/opt:/bin:/bin"),
            ("${UNSET:-${CUDA}/a} ${EMPTY:-b} ${EMPTY-c} ${PATH:+d} ${UNSET:+e}", "/opt/cuda/a b  d "),
            (
                r"$CUDA/bin ${base.HOME} \$PATH \${PATH} \$ 5$ $1 $ORIGIN",
                r"/opt/cuda/bin /root $PATH ${PATH} \$ 5$ $1 $ORIGIN",
            ),
        ] {
            assert_eq!(expand_any(text).unwrap(), meant);
        }
    }

    #[test]
    fn under_dockers_rules_only_the_bases_values_are_filled_in() {
        let mut base = Image::empty(crate::oci::image::Platform::HOST);
        base.set_variables([("A".into(), "a".into())]);
        base.set("User", "me");
        let text = r"$A ${A} \${base.A} ${base.User}:${base.WorkingDir} ${base.B-${base.A}$} ${base.{${base.B}}:-c}";
        assert_eq!(with_base_values(text, &base).unwrap(), r"$A ${A} \a me: a$ c");
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        for (text, words) in [
            ("$HOME", "base.HOME"),
            ("$A", "circle"),
            ("$TYPO", "not set"),
            ("${PATH%/*}", "not one of"),
            ("${PATH", "brace"),
        ] {
            assert!(expand_any(text).unwrap_err().to_string().contains(words), "{text}");
        }
    }
}
