//! From .dockerignore to `exclude`. Docker's patterns start at the context, the last that matches a file or a
//! folder above it wins, and an exception reaches into a folder that is left out.

use std::path::Path;

use crate::util::files;

pub struct Dockerignore(Vec<Rule>);

struct Rule {
    is_exception: bool,
    parts: Vec<String>,
}

impl Dockerignore {
    pub fn parse(content: &str) -> Self {
        let rule = |line: &str| {
            let (is_exception, pattern) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest.trim()));
            let plain = files::plain(Path::new(pattern)).to_string_lossy().into_owned();
            // Docker takes `**.log` for any path with that ending.
            let is_ending = |rest: &&str| !rest.is_empty() && !rest.contains(['*', '?', '[', '/']);
            let plain = plain.strip_prefix("**").filter(is_ending).map_or(plain.clone(), |end| format!("**/*{end}"));
            let single = |part: &str| if part == "**" { part.to_owned() } else { part.replace("**", "*") };
            (!plain.is_empty()).then(|| Rule { is_exception, parts: plain.split('/').map(single).collect() })
        };
        Self(content.lines().filter(|line| !line.starts_with('#')).filter_map(|line| rule(line.trim())).collect())
    }

    pub fn leaves_out(&self, file: &Path) -> bool {
        let matches = |rule: &&Rule| rule.below(file).iter().any(|rest| rest.is_empty());
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// The same, for a copy of this folder of the context.
    pub fn exclude(&self, folder: &Path) -> Vec<String> {
        let rests = self.0.iter().flat_map(|rule| rule.below(folder).into_iter().map(|rest| (rule.is_exception, rest)));
        let rests: Vec<_> = rests.skip_while(|(is_exception, _)| *is_exception).collect();
        let last_exception = rests.iter().rposition(|(is_exception, _)| *is_exception);
        let mut patterns = Vec::new();
        for (position, (is_exception, rest)) in rests.iter().enumerate() {
            let (sign, path) =
                (if *is_exception { "!" } else { "" }, if rest.is_empty() { "*".into() } else { rest.join("/") });
            let pattern = format!("{sign}{}{path}", if path.starts_with("**/") { "" } else { "/" });
            // git never looks into a folder that is left out. So up to here the files are matched, and no folder is.
            let inside = (Some(position) <= last_exception && !path.ends_with("**")).then(|| format!("{pattern}/**"));
            patterns.extend([pattern].into_iter().chain(inside));
            patterns.extend((Some(position) == last_exception).then(|| "!*/".to_owned()));
        }
        patterns
    }
}

impl Rule {
    /// What is left to match inside `folder`, in each way that there is. Nothing is left if all of it matches.
    fn below(&self, folder: &Path) -> Vec<&[String]> {
        let mut rests = vec![self.parts.as_slice()];
        for name in files::plain(folder).iter().map(|name| name.to_string_lossy()) {
            let (mut todo, mut next) = (rests, Vec::new());
            while let Some(rest) = todo.pop() {
                match rest {
                    [] => next.push(rest),
                    [last] if last == "**" => next.push(&[]),
                    [first, others @ ..] if first == "**" => {
                        next.push(rest);
                        todo.extend((!todo.contains(&others)).then_some(others));
                    }
                    [first, others @ ..] => next.extend(matches_name(first, &name).then_some(others)),
                }
            }
            next.sort();
            next.dedup();
            rests = next;
        }
        rests
    }
}

fn matches_name(pattern: &str, name: &str) -> bool {
    let mut rules = ignore::gitignore::GitignoreBuilder::new(".");
    let line = format!("/{}", pattern.replace('{', "\\{").replace('}', "\\}"));
    rules
        .add_line(None, &line)
        .and_then(|rules| rules.build())
        .is_ok_and(|rules| rules.matched(name, false).is_ignore())
}

#[test]
fn exclude_leaves_out_what_docker_does() {
    let files = ["main.py", "a.env", "conf/prod.env", "conf/public/a", "conf/public/b.env", "src/conf/x", "src/a.log"];
    for (content, kept) in [
        ("*\n!main.py", "main.py"),
        ("**/*.env\n# src\n/src/conf/", "main.py conf/public/a src/a.log"),
        ("conf\n!conf/public\n**.env", "main.py conf/public/a src/conf/x src/a.log"),
        ("*.env\n*/conf\n*/*.log\nconf/**", "main.py"),
        ("**\n!**/*.env\nconf/public", "a.env conf/prod.env"),
    ] {
        let rules = Dockerignore::parse(content);
        assert_eq!(Vec::from_iter(files.into_iter().filter(|file| !rules.leaves_out(Path::new(file)))).join(" "), kept);
        for folder in ["", "conf/", "conf/public/", "src/"] {
            let patterns: crate::source::Patterns =
                serde_json::from_value(rules.exclude(Path::new(folder)).into()).unwrap();
            let matcher = patterns.matcher(crate::format::Format::NEWEST).unwrap();
            for (file, inner) in files.iter().filter_map(|file| Some((file, file.strip_prefix(folder)?))) {
                assert_eq!(
                    matcher.matches(inner, false),
                    rules.leaves_out(Path::new(file)),
                    "{content}: {folder} {file}"
                );
            }
        }
    }
}
