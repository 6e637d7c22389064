//! Docker's patterns. They start at the context, the last that matches a file or a folder above it wins, and an
//! exception reaches into a folder that is left out.

use std::path::Path;

use anyhow::{Context, Result};
use glob::Pattern;

use crate::platform::files;
use crate::text;

/// The rules of each of its files.
#[derive(Default)]
pub struct Dockerignore(Vec<Vec<Rule>>);

struct Rule {
    is_exception: bool,
    /// `None` is `**`.
    parts: Vec<Option<Pattern>>,
}

/// For one name, with Go's `[^a]` and backslash.
pub fn pattern(text: &str) -> Result<Pattern> {
    let (mut spelled, mut letters) = (String::new(), text.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => spelled += &Pattern::escape(&letters.next().unwrap_or('\\').to_string()),
            '^' if spelled.ends_with('[') => spelled.push('!'),
            '*' if spelled.ends_with('*') => {}
            _ => spelled.push(letter),
        }
    }
    Pattern::new(&spelled).with_context(|| format!("`{text}` is not a pattern"))
}

impl Dockerignore {
    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(text::read(file)?.lines()).with_context(|| file.display().to_string())
    }

    /// Docker reads the one file and podman prefers the other, so what either leaves out stays out.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let mut lists = Vec::new();
        for file in [".dockerignore", ".containerignore"].map(|name| folder.join(name)) {
            if file.exists() {
                lists.extend(Self::read(&file)?.0);
            }
        }
        Ok(Self(lists))
    }
    pub fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut rules = Vec::new();
        for line in lines.filter(|line| !line.starts_with('#')).map(str::trim) {
            let (is_exception, text) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest.trim()));
            let plain = files::plain(Path::new(text)).to_string_lossy().into_owned();
            // Docker takes `**.log` for any path with that ending.
            let is_ending = |rest: &&str| !rest.is_empty() && !rest.contains(['*', '?', '[', '/']);
            let plain = plain.strip_prefix("**").filter(is_ending).map_or(plain.clone(), |end| format!("**/*{end}"));
            if !plain.is_empty() {
                let parts = plain.split('/').map(|part| (part != "**").then(|| pattern(part)).transpose());
                rules.push(Rule { is_exception, parts: parts.collect::<Result<_>>()? });
            }
        }
        Ok(Self(vec![rules]))
    }

    pub fn leaves_out(&self, path: &Path) -> bool {
        self.0.iter().any(|rules| {
            let last = rules.iter().rfind(|rule| rule.reached(path).contains(&rule.parts.len()));
            last.is_some_and(|rule| !rule.is_exception)
        })
    }

    /// Whether an exception may bring back something in this folder.
    pub fn reaches_into(&self, folder: &Path) -> bool {
        self.0.iter().flatten().any(|rule| rule.is_exception && !rule.reached(folder).is_empty())
    }
}

impl Rule {
    /// How many parts `path` can use up, in each way that there is.
    fn reached(&self, path: &Path) -> Vec<usize> {
        let mut places = vec![0];
        for name in path.iter().map(|name| name.to_string_lossy()) {
            let (mut todo, mut next) = (places, Vec::new());
            while let Some(place) = todo.pop() {
                match &self.parts[place..] {
                    [] => next.push(place),
                    [None] => next.push(place + 1),
                    [None, ..] => {
                        next.push(place);
                        todo.extend((!todo.contains(&(place + 1))).then_some(place + 1));
                    }
                    [Some(pattern), ..] => next.extend(pattern.matches(&name).then_some(place + 1)),
                }
            }
            next.sort_unstable();
            next.dedup();
            places = next;
        }
        places
    }
}

#[test]
fn it_leaves_out_what_docker_does() {
    let files = ["main.py", "a.env", "conf/prod.env", "conf/public/a", "conf/public/b.env", "src/conf/x", "src/a.log"];
    for (content, kept) in [
        ("*\n!main.py", "main.py"),
        ("**/*.env\n# src\n/src/conf/", "main.py conf/public/a src/a.log"),
        ("conf\n!conf/public\n**.env", "main.py conf/public/a src/conf/x src/a.log"),
        ("*.env\n*/conf\n*/*.log\nconf/**", "main.py"),
        ("**\n!**/*.env\nconf/public", "a.env conf/prod.env"),
        ("[^m]*\nmain\\?py", "main.py"),
    ] {
        let rules = Dockerignore::parse(content.lines()).unwrap();
        assert_eq!(Vec::from_iter(files.into_iter().filter(|file| !rules.leaves_out(Path::new(file)))).join(" "), kept);
    }
}
