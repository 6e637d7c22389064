//! What is known at one point of a Dockerfile.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::draft::Draft;
use crate::util::{files, text};

#[derive(Default)]
pub struct Stage {
    pub draft: Draft,
    pub line: usize,
    /// The `ARG`s in force. One with no value is empty.
    pub arguments: BTreeMap<String, String>,
    /// The `ARG`s that are not to be written down. A token's value is its own `${NAME}`.
    pub secrets: BTreeSet<String>,
    /// The working folder of the command at hand.
    pub folder: String,
    /// What the last `USER` says, and its line.
    pub user: Option<(String, usize)>,
    /// Whether any `pip install` so far went without `--no-index`.
    pub uses_an_index: bool,
    pub group_ids: BTreeMap<String, u32>,
    /// The lines of commands that a locked build has no use for.
    pub needless: BTreeSet<usize>,
}

impl Stage {
    pub fn note(&mut self, text: impl AsRef<str>) {
        self.draft.note(Some(self.line), text);
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.draft.image.env.get(name).or(self.arguments.get(name)).cloned()
    }

    pub fn has_secret(&self, text: &str) -> bool {
        self.secrets.iter().any(|name| text.contains(&format!("${{{name}}}")))
    }

    /// With no `.`, `..` or slash at the end.
    pub fn absolute(&self, path: &str) -> String {
        let home = path.strip_prefix("~").filter(|rest| rest.is_empty() || rest.starts_with('/'));
        let full = Path::new(&self.folder).join(home.map_or(path.into(), |rest| format!("/root{rest}")));
        format!("/{}", files::plain(&full).display())
    }

    /// The local path or `source:NAME/PATH` that a copy brought to `path`, the nearest and latest first.
    pub fn origin(&self, path: &str) -> Option<String> {
        let path = self.absolute(path);
        let inside =
            self.draft.copies.iter().filter_map(|copy| Some((copy, Path::new(&path).strip_prefix(&copy.to).ok()?)));
        let (copy, rest) = inside.max_by_key(|(copy, _)| copy.to.len())?;
        Some(if rest.as_os_str().is_empty() {
            copy.from.clone()
        } else {
            Path::new(&copy.from).join(rest).display().to_string()
        })
    }

    /// Settles what depends on later lines.
    pub fn finish(mut self) -> Draft {
        self.settle_user();
        let steps = self.draft.steps.iter_mut().map(|step| &mut step.env);
        steps.chain([&mut self.draft.image.env]).for_each(spell_for_a_manifest);
        let (last_step, mut lost) = (self.draft.steps.last().map_or(0, |step| step.line), Vec::new());
        let user = self.draft.user.as_ref().map(|user| user.name.clone());
        for copy in &mut self.draft.copies {
            copy.late = (copy.line > last_step).then_some(true);
            if user.is_some() && copy.owner.as_ref().and_then(|owner| owner.split(':').next()) == user.as_deref() {
                copy.owner = copy.late.map(|_| "user".into());
                lost.extend(copy.owner.is_none().then_some(copy.line));
            }
        }
        for line in lost {
            self.draft.note(Some(line), "the copy is root's, as a step follows and the user is made last");
        }
        let names_user = |run: &str| run.split([' ', ':', '\n']).any(|word| Some(word) == user.as_deref());
        for line in Vec::from_iter(self.draft.steps.iter().filter(|step| names_user(&step.run)).map(|step| step.line)) {
            self.draft.note(Some(line), "this step names the user, who is made after all steps");
        }
        self.draft.notes.sort_by_key(|note| note.line);
        if !self.needless.is_empty() {
            let lines = text::join(&self.needless, ", ");
            self.draft
                .note(None, format!("left out as needless: updating lists and clearing caches, on lines {lines}"));
        }
        self.draft
    }

    fn settle_user(&mut self) {
        let (stated, line) = self.user.clone().map_or(("root".into(), None), |(user, line)| (user, Some(line)));
        let name = stated.split(':').next().unwrap_or_default();
        match &self.draft.user {
            Some(user) if user.name == name || user.uid.is_some_and(|uid| uid.to_string() == name) => {}
            Some(user) => {
                self.draft.note(line, format!("the image runs as {}, not as {name}: [user] sets both", user.name))
            }
            None if matches!(name, "root" | "0") => {
                line.iter()
                    .for_each(|_| self.draft.note(line, "the image runs as the base's user; see that this is root"));
            }
            None => {
                let uid = name.parse().ok();
                let name = uid.map_or(name.to_owned(), |uid| format!("user{uid}"));
                self.draft.user = Some(super::draft::User { name, uid, ..Default::default() });
            }
        }
    }
}

/// By now a `${NAME}` is the base's variable, and any other dollar sign is text.
fn spell_for_a_manifest(env: &mut BTreeMap<String, String>) {
    let names: Vec<_> = env.keys().cloned().collect();
    for (key, value) in env {
        let is_name = |rest: &str| rest.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        let escape = |(at, letter): (usize, char)| {
            if letter == '$' && is_name(&value[at + 1..]) { "\\$".into() } else { letter.to_string() }
        };
        let escaped: String = value.char_indices().map(escape).collect();
        let is_also_own = |name: &str| name != key && names.iter().any(|own| own == name);
        *value = text::expand(&escaped, |name| is_also_own(name).then(|| format!("${{base.{name}}}")));
    }
}
