//! From a Dockerfile's text to its instructions, with nothing expanded yet.

use anyhow::{Context, Result, bail, ensure};

#[derive(Clone)]
pub struct Instruction {
    pub line: usize,
    /// The file's escape character.
    pub escape: char,
    /// In upper case.
    pub keyword: String,
    /// With no dashes. One with no value has `true`.
    pub flags: Vec<(String, String)>,
    pub rest: String,
    pub documents: Vec<Document>,
}

/// A here-document.
#[derive(Clone)]
pub struct Document {
    /// Such as `<<-'EOF'`.
    pub opener: String,
    pub name: String,
    written: String,
}

impl Document {
    fn opened_by(word: &str) -> Option<Self> {
        let name = word
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .strip_prefix("<<")?
            .trim_start_matches(['-', ' ', '\t']);
        let name = name.replace(['"', '\'', '\\'], "");
        (!name.is_empty() && !name.contains('<')).then(|| Self { opener: word.into(), name, written: String::new() })
    }

    fn plain<'a>(&self, line: &'a str) -> &'a str {
        if self.opener.contains("<<-") { line.trim_start_matches('\t') } else { line }
    }

    pub fn text(&self) -> String {
        self.written.split_inclusive('\n').map(|line| self.plain(line)).collect()
    }

    pub fn expands(&self) -> bool {
        !self.opener.contains(['"', '\''])
    }
}

impl Instruction {
    pub fn json(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.rest).ok()
    }

    /// With their quotes.
    pub fn words(&self) -> Vec<String> {
        words(&self.rest, self.escape)
    }

    /// What follows the flags, here-documents included.
    pub fn whole(&self) -> String {
        let documents = self.documents.iter().map(|document| format!("\n{}{}", document.written, document.name));
        [self.rest.clone()].into_iter().chain(documents).collect()
    }

    pub fn allow_flags(&self, known: &[&str]) -> Result<()> {
        match self.flags.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            Some((name, _)) => bail!("mlimg cannot keep `--{name}` of {}", self.keyword),
            None => Ok(()),
        }
    }

    pub fn all<'a>(&'a self, flag: &'a str) -> impl Iterator<Item = &'a str> {
        self.flags.iter().filter(move |(name, _)| name == flag).map(|(_, value)| value.as_str())
    }

    pub fn flag<'a>(&'a self, flag: &'a str) -> Option<&'a str> {
        self.all(flag).last()
    }
}

fn words(text: &str, escape: char) -> Vec<String> {
    let (mut all, mut quote, mut letters) = (vec![String::new()], None, text.chars().peekable());
    while let Some(letter) = letters.next() {
        let last = all.len() - 1;
        // A space may follow the sign of a here-document, but a number or a variable after it means a shift.
        let is_opener = ["<<", "<<-"].contains(&all[last].trim_end())
            && letters
                .clone()
                .take(64)
                .find(|next| !next.is_whitespace())
                .is_some_and(|next| !next.is_ascii_digit() && !"$(".contains(next));
        if letter.is_whitespace() && quote.is_none() && !is_opener {
            all.push(String::new());
            continue;
        }
        all[last].push(letter);
        match (letter, quote) {
            _ if letter == escape && quote != Some('\'') => all[last].extend(letters.next()),
            ('"' | '\'', None) => quote = Some(letter),
            _ if quote == Some(letter) => quote = None,
            _ => {}
        }
    }
    all.retain(|word| !word.is_empty());
    all
}

fn escape_of(content: &str) -> Result<char> {
    let mut escape = '\\';
    let pairs = content.lines().map_while(|line| line.trim_start().strip_prefix('#')?.split_once('='));
    for (position, (name, value)) in pairs.enumerate() {
        match (name.trim().to_lowercase().as_str(), value.trim()) {
            ("escape", "`") => escape = '`',
            ("escape", "\\") | ("check", _) => {}
            ("syntax", frontend) if frontend.contains("docker/dockerfile") => {}
            (name @ ("escape" | "syntax"), value) => {
                bail!("line {}: mlimg cannot keep the {name} `{value}`", position + 1)
            }
            _ => break,
        }
    }
    Ok(escape)
}

pub fn parse(content: &str) -> Result<Vec<Instruction>> {
    let (escape, mut lines, mut all) = (escape_of(content)?, (1..).zip(content.lines()), Vec::new());
    let says_something = |(_, text): &(usize, &str)| !text.trim().is_empty() && !text.trim_start().starts_with('#');
    while let Some((line, mut part)) = lines.find(says_something) {
        let mut text = String::new();
        while let Some(start) =
            part.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|start| !start.ends_with(escape))
        {
            text += start;
            part = lines.find(says_something).map_or("", |(_, text)| text);
        }
        let mut instruction = split(line, escape, &(text + part)).with_context(|| format!("line {line}"))?;
        for document in &mut instruction.documents {
            loop {
                let (_, text) =
                    lines.next().with_context(|| format!("line {line}: `{}` never ends", document.opener))?;
                if document.plain(text) == document.name {
                    break;
                }
                document.written.extend([text, "\n"]);
            }
        }
        all.push(instruction);
    }
    Ok(all)
}

fn split(line: usize, escape: char, text: &str) -> Result<Instruction> {
    let (keyword, mut rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    let (keyword, mut flags) = (keyword.to_uppercase(), Vec::new());
    for word in words(rest, '\\').iter().take_while(|word| word.starts_with("--")) {
        rest = &rest.trim_start()[word.len()..];
        let (name, value) = word[2..].split_once('=').unwrap_or((&word[2..], "true"));
        flags.extend((!name.is_empty()).then(|| (name.to_owned(), value.to_owned())));
    }
    let mut instruction = Instruction { line, escape, keyword, flags, rest: rest.trim().into(), documents: Vec::new() };
    ensure!(!instruction.rest.is_empty(), "{} has no arguments", instruction.keyword);
    let words = instruction.words();
    let acts = if instruction.keyword == "ONBUILD" { words[0].to_uppercase() } else { instruction.keyword.clone() };
    if ["RUN", "COPY", "ADD"].contains(&acts.as_str()) && instruction.json().is_none() {
        instruction.documents = words.iter().filter_map(|word| Document::opened_by(word)).collect();
    }
    Ok(instruction)
}
