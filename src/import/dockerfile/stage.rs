//! What is known at one line of a stage, and the stage as a manifest.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use toml::{Table, Value as Toml};

use super::syntax::Instruction;
use super::words::{Expander, Value};
use crate::manifest::base_values::{START, WORKDIR};
use crate::manifest::{ImageSettings, Step, Variable};
use crate::source::Name;
use crate::transfer::Transfer;
use crate::util::files;

/// It starts as a copy of the stage that it is built on.
#[derive(Clone, Default)]
pub struct Stage {
    /// Empty before the first `FROM`.
    pub base: String,
    pub image: ImageSettings,
    /// The `ARG`s in force.
    pub arguments: BTreeMap<String, Option<String>>,
    /// Whether this very stage has had a `CMD`.
    pub has_own_cmd: bool,
    /// The `ARG`s that this very stage has given a value since the last `ENV` of their name, and that so win over that.
    pub later_arguments: BTreeSet<String>,
    /// The `ARG`s that came from an earlier stage, and that a variable of the base would win over.
    pub inherited: BTreeSet<String>,
    /// Whether it is for `init`, which never learns the base's variables.
    pub is_for_files: bool,
    pub sources: BTreeMap<Name, Table>,
    /// The stages that it takes files from.
    pub needs: BTreeSet<usize>,
    pub steps: Vec<(usize, Step)>,
    /// The bytes of its expanded words, and of the variables of each `RUN`.
    pub expanded: Cell<usize>,
}

fn unless_base_has(name: &str, value: &str) -> String {
    format!("{START}{name}-{value}}}")
}

impl Stage {
    /// Makes a copy of a stage the start of one that is built on it. As in BuildKit, that applies the image's variables
    /// again. `of_base` are those that the base is known to have.
    pub fn start_child(&mut self, of_base: &BTreeSet<String>) {
        self.has_own_cmd = false;
        self.later_arguments.clear();
        for (name, value) in &mut self.arguments {
            match value {
                Some(value) if of_base.contains(name) => *value = unless_base_has(name, value),
                Some(_) => drop(self.inherited.insert(name.clone())),
                None => {}
            }
        }
    }

    /// An `ARG` with no value leaves what the name has.
    pub fn declare(&mut self, name: &str, value: Option<String>) {
        let known = self.arguments.entry(name.to_owned()).or_default();
        if value.is_some() {
            *known = value;
            self.later_arguments.insert(name.to_owned());
        }
    }

    /// What a `RUN` has beside the base's.
    pub fn variables(&self) -> BTreeMap<Variable, String> {
        let mut all = self.image.env.clone();
        for (name, value) in &self.arguments {
            let (Ok(variable), Some(value)) = (name.parse(), value) else { continue };
            if self.later_arguments.contains(name) {
                all.insert(variable, value.clone());
            } else {
                all.entry(variable).or_insert(if self.is_for_files {
                    unless_base_has(name, value)
                } else {
                    value.clone()
                });
            }
        }
        all
    }

    fn look_up(&self, name: &str, needs_exact: bool) -> Value {
        let own = name
            .parse()
            .ok()
            .and_then(|name| self.image.env.get(&name))
            .filter(|_| !self.later_arguments.contains(name));
        match (own, self.arguments.get(name)) {
            (Some(value), _) | (None, Some(Some(value))) => Value::Set(value.clone()),
            (None, Some(None)) if needs_exact => Value::Unset,
            _ if self.base.is_empty() => Value::Unset,
            _ => Value::OfBase,
        }
    }

    pub fn expand(&self, at: &Instruction, word: &str) -> Result<String> {
        let look_up = &|name: &str| self.look_up(name, false);
        let value = Expander { escape: at.escape, has_quotes: true, look_up }.expand(word)?;
        self.count(value.len()).map(|()| value)
    }

    /// A few lines that each double a value would otherwise take all memory.
    pub fn count(&self, bytes: usize) -> Result<()> {
        self.expanded.set(self.expanded.get() + bytes);
        ensure!(self.expanded.get() <= 8 << 20, "with its variables filled in, the stage has more than 8 MiB of text");
        Ok(())
    }

    pub fn expand_document(&self, text: &str) -> Result<String> {
        let look_up = &|name: &str| self.look_up(name, false);
        let value = Expander { escape: '\\', has_quotes: false, look_up }.expand(text)?;
        self.count(value.len()).map(|()| value)
    }

    /// For a word that has to be known before the base is.
    pub fn exact(&self, at: &Instruction, word: &str) -> Result<String> {
        let value =
            Expander { escape: at.escape, has_quotes: true, look_up: &|name| self.look_up(name, true) }.expand(word)?;
        ensure!(!value.contains(START), "`{word}` depends on a variable of the base; set it with ARG or ENV");
        self.count(value.len()).map(|()| value)
    }

    /// It ends in a slash if `path` can only be a folder.
    pub fn absolute(&self, path: &str) -> String {
        let folder = self.image.workdir.as_ref().map_or(WORKDIR, |folder| folder.as_str());
        let full =
            if path.starts_with('/') || path.starts_with(START) { path.to_owned() } else { format!("{folder}/{path}") };
        let plain = match full.contains(START) {
            true => full.trim_end_matches("/.").to_owned(),
            false => format!("/{}", files::plain(full.as_ref()).display()),
        };
        let is_folder = full.ends_with('/') || full.ends_with("/.");
        if is_folder && !plain.ends_with('/') { plain + "/" } else { plain }
    }

    /// Its name has no line number, so that a new comment changes no digest.
    pub fn next_step(&self, at: &Instruction) -> Result<Step> {
        Ok(Step::empty(format!("{}-{}", self.steps.len() + 1, at.keyword.to_lowercase()).parse()?))
    }

    pub fn add_copy(&mut self, at: &Instruction, copy: Transfer) -> Result<()> {
        self.steps.push((at.line, Step { copy: Some(copy), ..self.next_step(at)? }));
        Ok(())
    }

    /// Returns the name that it gets, or has already.
    pub fn add_source(&mut self, like: &str, keys: impl IntoIterator<Item = (&'static str, Toml)>) -> Result<Name> {
        let keys = Table::from_iter(keys.into_iter().map(|(key, value)| (key.to_owned(), value)));
        let mut name: Name = like.parse()?;
        for number in 2.. {
            if *self.sources.entry(name.clone()).or_insert(keys.clone()) == keys {
                break;
            }
            name = format!("{like}-{number}").parse()?;
        }
        Ok(name)
    }

    /// Of a stage that only gives files, the settings do not matter.
    pub fn to_toml(&self, is_target: bool) -> Result<String> {
        let ImageSettings { rules, platform, triggered, .. } = self.image.clone();
        let least = ImageSettings { rules, platform, triggered, ..ImageSettings::default() };
        let mut parts = vec![
            format!("[base]\nimage = {}\n", Toml::from(self.base.as_str())),
            toml::to_string(&BTreeMap::from([("image", if is_target { &self.image } else { &least })]))?,
        ];
        if !self.sources.is_empty() {
            parts.push(toml::to_string(&BTreeMap::from([("source", &self.sources)]))?);
        }
        for (line, step) in &self.steps {
            parts.push(format!("# From line {line}.\n{}", toml::to_string(&BTreeMap::from([("step", [step])]))?));
        }
        Ok(parts.join("\n"))
    }
}
