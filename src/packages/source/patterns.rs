//! The globs of `exclude` and `lfs`.

use std::path::Path;

use anyhow::{Context, Result};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::format::Format;

/// As in `.gitignore`: one without a slash matches at any depth, and a folder's match covers what is in it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Patterns(Vec<String>);

pub enum Matcher {
    Gitignore(Gitignore),
    /// Format 1's rules.
    Globs(Vec<glob::Pattern>),
}

impl Patterns {
    pub fn matcher(&self, format: Format) -> Result<Matcher> {
        let invalid = |text: &str| format!("`{text}` is not a glob");
        if !format.has_gitignore_patterns {
            let compile = |text: &String| {
                let body = text.trim_end_matches('/');
                let depth = if body.contains('/') { "" } else { "**/" };
                let glob = format!("{depth}{}", body.trim_start_matches("./").trim_start_matches('/'));
                glob.parse().with_context(|| invalid(text))
            };
            return self.0.iter().map(compile).collect::<Result<_>>().map(Matcher::Globs);
        }
        let mut builder = GitignoreBuilder::new(".");
        builder.allow_unclosed_class(false);
        for text in &self.0 {
            builder.add_line(None, &as_line(text)).with_context(|| invalid(text))?;
        }
        Ok(Matcher::Gitignore(builder.build()?))
    }

    /// A pattern that matches none of these files.
    pub fn unused(&self, format: Format, paths: &[String]) -> Option<&String> {
        self.0.iter().filter(|text| !text.starts_with('!')).find(|text| {
            let alone = Self(vec![(*text).clone()]).matcher(format);
            alone.is_ok_and(|alone| !paths.iter().any(|path| alone.matches(path, false)))
        })
    }
}

/// A list has no comments, git knows no `{a,b}`, and people write `./a` for `/a`.
fn as_line(pattern: &str) -> String {
    let (sign, body) = pattern.strip_prefix('!').map_or(("", pattern), |body| ("!", body));
    let (mut line, mut is_escaped) = (sign.to_owned(), false);
    for letter in body.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(body).chars() {
        line.extend((!is_escaped && "{}#".contains(letter)).then_some('\\'));
        line.push(letter);
        is_escaped = !is_escaped && letter == '\\';
    }
    line
}

impl Matcher {
    pub fn matches(&self, path: &str, is_folder: bool) -> bool {
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        Path::new(path).ancestors().filter(|part| *part != Path::new("")).enumerate().any(|(up, part)| match self {
            Self::Gitignore(rules) => rules.matched(part, is_folder || up > 0).is_ignore(),
            Self::Globs(globs) => globs.iter().any(|glob| glob.matches_path_with(part, options)),
        })
    }
}

#[test]
fn a_slash_means_a_folder_and_a_bang_an_exception_from_format_2_on() {
    let patterns = Patterns(["build/", "*.log", "!kept.log", "./top", "#a", "{b,c}"].map(str::to_owned).into());
    let matched = |format| {
        let matcher = patterns.matcher(format).unwrap();
        let files =
            ["bin/build", "a/build/x", "a.log", "kept.log", "build/kept.log", "top", "a/top", "#a", "b", "{b,c}"];
        files.into_iter().filter(|file| matcher.matches(file, false)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(matched(Format::FIRST), "bin/build a/build/x a.log kept.log build/kept.log top #a {b,c}");
    assert_eq!(matched(Format::NEWEST), "a/build/x a.log build/kept.log top #a {b,c}");
}
