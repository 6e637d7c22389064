//! What is known at one line of a stage, and the stage as a manifest.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use toml::{Table, Value as Toml};

use super::syntax::Instruction;
use super::words::{Expander, Value};
use crate::manifest::base_values::{START, WORKDIR};
use crate::manifest::{ImageSettings, Step};
use crate::record::STAND_IN_START;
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
    /// The line of each variable and label that holds a secret.
    pub leaks: BTreeMap<String, usize>,
    pub sources: BTreeMap<Name, Table>,
    /// The stages that it takes files from.
    pub needs: BTreeSet<usize>,
    pub steps: Vec<(usize, Step)>,
}

impl Stage {
    fn look_up(&self, name: &str, needs_exact: bool) -> Value {
        let own = name.parse().ok().and_then(|name| self.image.env.get(&name));
        match (own, self.arguments.get(name)) {
            (Some(value), _) | (None, Some(Some(value))) => Value::Set(value.clone()),
            (None, Some(None)) if needs_exact => Value::Unset,
            _ if self.base.is_empty() => Value::Unset,
            _ => Value::OfBase,
        }
    }

    pub fn expand(&self, at: &Instruction, word: &str) -> Result<String> {
        Expander { escape: at.escape, has_quotes: true, look_up: &|name| self.look_up(name, false) }.expand(word)
    }

    pub fn expand_document(&self, text: &str) -> Result<String> {
        Expander { escape: '\\', has_quotes: false, look_up: &|name| self.look_up(name, false) }.expand(text)
    }

    /// For a word that has to be known before the base is.
    pub fn exact(&self, at: &Instruction, word: &str) -> Result<String> {
        let value =
            Expander { escape: at.escape, has_quotes: true, look_up: &|name| self.look_up(name, true) }.expand(word)?;
        ensure!(!value.contains(START), "`{word}` depends on a variable of the base; set it with ARG or ENV");
        ensure!(!value.contains(STAND_IN_START), "`{word}` holds a secret, which only a RUN can use");
        Ok(value)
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
        Step::named(&format!("{}-{}", self.steps.len() + 1, at.keyword.to_lowercase()))
    }

    pub fn add_copy(&mut self, at: &Instruction, copy: Transfer) -> Result<()> {
        ensure!(!format!("{copy:?}").contains(STAND_IN_START), "it would write a secret into the image");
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
