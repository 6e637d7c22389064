//! Quotes and variables in a Dockerfile's words.

use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

const DEEPEST: usize = 16;
const LONGEST: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Quotes {
    Removed,
    /// As in a here-document.
    Text,
}

pub struct Expander<'a> {
    pub escape: char,
    pub quotes: Quotes,
    pub look_up: &'a dyn Fn(&str) -> Option<String>,
}

type Letters<'a> = Peekable<Chars<'a>>;

impl Expander<'_> {
    pub fn expand(&self, text: &str) -> Result<String> {
        Ok(self.until(&mut text.chars().peekable(), "", 0)?.0)
    }

    /// Also returns which of `ends` it stopped at.
    fn until(&self, letters: &mut Letters, ends: &str, depth: usize) -> Result<(String, char)> {
        ensure!(depth < DEEPEST, "variables are nested more than {DEEPEST} deep");
        let mut result = String::new();
        let mut quote = None;
        while let Some(letter) = letters.next() {
            match (letter, quote) {
                (_, None) if ends.contains(letter) => return Ok((result, letter)),
                _ if quote == Some(letter) => quote = None,
                (_, Some('\'')) => result.push(letter),
                ('"' | '\'', None) if self.quotes == Quotes::Removed => quote = Some(letter),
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
        let value = if is_name { (self.look_up)(&name) } else { None };
        if !is_braced || letters.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default());
        }
        let has_colon = letters.next_if_eq(&':').is_some();
        match letters.next().context("a `${` is not closed")? {
            sign @ ('-' | '+' | '?') => {
                let word = self.until(letters, "}", depth + 1)?.0;
                match (sign, value.filter(|value| !(has_colon && value.is_empty()))) {
                    ('-', None) | ('+', Some(_)) => Ok(word),
                    ('?', None) => bail!("{name} needs a value: {word}"),
                    (_, value) => Ok(value.unwrap_or_default()),
                }
            }
            sign @ ('#' | '%' | '/') if !has_colon => {
                let is_greedy = letters.next_if_eq(&sign).is_some();
                let (pattern, end) = self.until(letters, if sign == '/' { "/}" } else { "}" }, depth + 1)?;
                let new = if end == '/' { self.until(letters, "}", depth + 1)?.0 } else { String::new() };
                value.map_or(Ok(String::new()), |value| edit(&value, sign, is_greedy, &pattern, &new))
            }
            other => bail!("`${{{name}` cannot be followed by `{other}`"),
        }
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
        "V" => Some("1.22.3".into()),
        "EMPTY" => Some(String::new()),
        _ => None,
    };
    let expand = |text| Expander { escape: '\\', quotes: Quotes::Removed, look_up: &look_up }.expand(text);
    for (text, meant) in [
        (r#"a\ b'$V'"$V \$V \n"\$V$"#, r"a b$V1.22.3 $V \n$V$"),
        ("${NO:-$V}|${EMPTY-x}|${EMPTY:-x}|${V:+y}|${NO+y}", "1.22.3||x|y|"),
        ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V/./_} ${V//./}", "1.22 1 22.3 3 1_22.3 1223"),
    ] {
        assert_eq!(expand(text).unwrap(), meant);
    }
    assert!(["'a", "${V", "${NO:?}", "${V^^}"].into_iter().all(|text| expand(text).is_err()));
}
