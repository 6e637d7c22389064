//! Quotes and variables in a Dockerfile's words. What only the base can tell stays as `${base.NAME}`.

use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

use crate::manifest::base_values::START;

const DEEPEST: usize = 16;
const LONGEST: usize = 1 << 20;

pub enum Value {
    Unset,
    Set(String),
    OfBase,
}

pub struct Expander<'a> {
    pub escape: char,
    /// In a here-document they are text.
    pub has_quotes: bool,
    pub look_up: &'a dyn Fn(&str) -> Value,
}

type Letters<'a> = Peekable<Chars<'a>>;

impl Expander<'_> {
    pub fn expand(&self, text: &str) -> Result<String> {
        Ok(self.until(&mut text.chars().peekable(), "", 0)?.0)
    }

    /// Also returns which of `ends` it stopped at.
    fn until(&self, letters: &mut Letters, ends: &str, depth: usize) -> Result<(String, char)> {
        ensure!(depth < DEEPEST, "variables are nested more than {DEEPEST} deep");
        let (mut result, mut quote) = (String::new(), None);
        while let Some(letter) = letters.next() {
            match (letter, quote) {
                (_, None) if ends.contains(letter) => return Ok((result, letter)),
                _ if quote == Some(letter) => quote = None,
                (_, Some('\'')) => result.push(letter),
                ('"' | '\'', None) if self.has_quotes => quote = Some(letter),
                ('$', _) => result += &self.variable(letters, depth)?,
                _ if letter == self.escape && quote.is_none() => result.extend(letters.next()),
                _ if letter == self.escape => {
                    let is_special = |next: &char| ['$', self.escape].contains(next) || Some(*next) == quote;
                    result.push(letters.next_if(is_special).unwrap_or(letter));
                }
                _ => result.push(letter),
            }
            ensure!(result.len() <= LONGEST, "a value is longer than 1 MiB");
        }
        ensure!(quote.is_none(), "a quote is not closed");
        ensure!(ends.is_empty(), "a `${{` is not closed");
        Ok((result, ' '))
    }

    fn variable(&self, letters: &mut Letters, depth: usize) -> Result<String> {
        let is_braced = letters.next_if_eq(&'{').is_some();
        let name: String = match letters.next_if(|first| "@*#?-$!".contains(*first)) {
            Some(special) => special.into(),
            None if letters.peek().is_some_and(char::is_ascii_digit) => {
                std::iter::from_fn(|| letters.next_if(char::is_ascii_digit)).collect()
            }
            None => std::iter::from_fn(|| letters.next_if(|c| c.is_alphanumeric() || *c == '_')).collect(),
        };
        if name.is_empty() {
            ensure!(!is_braced, "a `${{` has no name");
            return Ok("$".into());
        }
        let is_name = name.starts_with(|first: char| first.is_alphabetic() || first == '_');
        let value = if is_name { (self.look_up)(&name) } else { Value::Unset };
        if !is_braced || letters.next_if_eq(&'}').is_some() {
            return Ok(match value {
                Value::Unset => String::new(),
                Value::Set(value) => value,
                Value::OfBase => format!("{START}{name}}}"),
            });
        }
        let has_colon = letters.next_if_eq(&':').is_some();
        match letters.next().context("a `${` is not closed")? {
            sign @ ('-' | '+' | '?') => choose(&name, value, has_colon, sign, self.until(letters, "}", depth + 1)?.0),
            sign @ ('#' | '%' | '/') if !has_colon => {
                let is_greedy = letters.next_if_eq(&sign).is_some();
                let (pattern, end) = self.until(letters, if sign == '/' { "/}" } else { "}" }, depth + 1)?;
                let new = if end == '/' { self.until(letters, "}", depth + 1)?.0 } else { String::new() };
                match value {
                    Value::Unset => Ok(String::new()),
                    Value::Set(value) if !value.contains(START) && !pattern.contains(START) => {
                        edit(&value, sign, is_greedy, &pattern, &new)
                    }
                    _ => bail!("`${{{name}{sign}…}}` needs a value that the Dockerfile sets, and not its base"),
                }
            }
            other => bail!("`${{{name}` cannot be followed by `{other}`"),
        }
    }
}

fn choose(name: &str, value: Value, has_colon: bool, sign: char, word: String) -> Result<String> {
    let of_base = |base_name: &str| {
        ensure!(sign != '?', "{name} needs a value: {word}");
        for text in [base_name, &word] {
            ensure!(text.matches('{').count() == text.matches('}').count(), "the braces in `{text}` do not match");
        }
        Ok(format!("{START}{base_name}{}{sign}{word}}}", if has_colon { ":" } else { "" }))
    };
    let value = match value {
        Value::OfBase => return of_base(name),
        // Only the base can tell whether it is empty.
        Value::Set(value) if has_colon && value.starts_with(START) && value.ends_with('}') => {
            let inside = &value[START.len()..value.len() - 1];
            match inside.split_once('}') {
                None if !inside.contains([':', '-', '+']) => return of_base(inside),
                Some((first, rest)) if !first.contains('{') && !rest.starts_with(START) => Some(value),
                _ => return of_base(&format!("{{{value}}}")),
            }
        }
        Value::Set(value) => Some(value).filter(|value| !(has_colon && value.is_empty())),
        Value::Unset => None,
    };
    match (sign, value) {
        ('-', None) | ('+', Some(_)) => Ok(word),
        ('?', None) => bail!("{name} needs a value: {word}"),
        (_, value) => Ok(value.unwrap_or_default()),
    }
}

/// Takes off a start (`#`) or an end (`%`), or replaces (`/`).
fn edit(value: &str, sign: char, is_greedy: bool, pattern: &str, new: &str) -> Result<String> {
    ensure!(value.len() <= 1024 && pattern.len() <= 64, "a pattern or its value is too long");
    let spelled = glob::Pattern::escape(pattern).replace("[?]", "?").replace("[*][*]", "*").replace("[*]", "*");
    let pattern = glob::Pattern::new(&spelled)?;
    let mut cuts = Vec::from_iter(value.char_indices().map(|(at, _)| at).chain([value.len()]));
    if sign == '/' {
        let (mut result, mut done) = (String::new(), 0);
        for start in &cuts {
            let mut ends =
                cuts.iter().rev().take_while(|end| *end > start && *start >= done && (is_greedy || done == 0));
            if let Some(end) = ends.find(|end| pattern.matches(&value[*start..**end])) {
                result.extend([&value[done..*start], new]);
                done = *end;
            }
        }
        return Ok(result + &value[done..]);
    }
    if is_greedy == (sign == '#') {
        cuts.reverse();
    }
    let mut halves = cuts
        .into_iter()
        .map(|cut| value.split_at(cut))
        .map(|(start, end)| if sign == '#' { (start, end) } else { (end, start) });
    Ok(halves.find(|(cut, _)| pattern.matches(cut)).map_or(value, |(_, kept)| kept).into())
}

#[test]
fn words_mean_what_they_do_in_docker() {
    let look_up = |name: &str| match name {
        "V" => Value::Set("1.22.3".into()),
        "EMPTY" => Value::Set(String::new()),
        "BASE" => Value::OfBase,
        _ => Value::Unset,
    };
    let expand = |text| Expander { escape: '\\', has_quotes: true, look_up: &look_up }.expand(text);
    for (text, meant) in [
        (r#"a\ b'$V'"$V \$V \n"\$V$"#, r"a b$V1.22.3 $V \n$V$"),
        ("${NO:-$V}|${EMPTY-x}|${EMPTY:-x}|${V:+y}|${NO+y}", "1.22.3||x|y|"),
        ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V/./_} ${V//./}", "1.22 1 22.3 3 1_22.3 1223"),
        ("$BASE:${BASE:+:$BASE}", "${base.BASE}:${base.BASE:+:${base.BASE}}"),
    ] {
        assert_eq!(expand(text).unwrap(), meant);
    }
    assert!(["'a", "${V", "${NO:?}", "${BASE%a}", "${V^^}"].into_iter().all(|text| expand(text).is_err()));
}
