//! What is known at one line of a stage.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::stage::{BaseImage, Source, Stage, Step};
use super::syntax::Instruction;
use super::words::{Expander, Quotes};
use crate::documents::manifest::{ImageSettings, Variable};
use crate::frontend::lower::Action;
use crate::graph::EmptyLayer;
use crate::graph::operation::Copy;
use crate::inputs::transfer::Transfer;
use crate::oci::image::Platform;
use crate::packages::source::Name;
use crate::platform::files;

const MOST_TEXT: usize = 8 << 20;

/// That of a stage starts as a copy of its parent's.
#[derive(Clone)]
pub struct Scope {
    pub base: Arc<BaseImage>,
    variables_of_base: BTreeMap<String, String>,
    pub settings: ImageSettings,
    /// The `ARG`s that have values.
    pub arguments: BTreeMap<String, String>,
    /// Those that this very stage has given a value since the last `ENV` of their name, and that so win over that.
    pub later_arguments: BTreeSet<String>,
    /// Whether this very stage has had a `CMD`.
    pub has_own_cmd: bool,
    sources: BTreeMap<Name, Source>,
    steps: Vec<Step>,
    /// With those of its parents.
    count_of_steps: usize,
    has_values_of_base: Cell<bool>,
    /// The bytes of all the file's expanded words, and of the variables of each `RUN`.
    expanded: Rc<Cell<usize>>,
}

impl Scope {
    /// That of the lines before the first `FROM`.
    pub fn global() -> Self {
        Self {
            base: BaseImage::scratch(Platform::HOST).into(),
            variables_of_base: BTreeMap::new(),
            settings: ImageSettings::default(),
            arguments: BTreeMap::new(),
            later_arguments: BTreeSet::new(),
            has_own_cmd: false,
            sources: BTreeMap::new(),
            steps: Vec::new(),
            count_of_steps: 0,
            has_values_of_base: Cell::new(false),
            expanded: Rc::default(),
        }
    }

    /// For a stage of the same file that starts from an image.
    pub fn on(&self, base: Arc<BaseImage>) -> Self {
        let triggers: Vec<String> = base.image.setting("OnBuild");
        Self {
            variables_of_base: base.image.environment(),
            settings: ImageSettings { triggered: triggers.clone(), on_build: triggers, ..ImageSettings::default() },
            base,
            expanded: self.expanded.clone(),
            ..Self::global()
        }
    }

    /// Ends a stage, and leaves the scope as a stage that is built on that one starts. As in BuildKit, the image's
    /// variables then win over the arguments again.
    pub fn finish(&mut self, name: String, line: usize, parent: Option<usize>) -> Stage {
        self.has_own_cmd = false;
        self.later_arguments.clear();
        Stage {
            name,
            line,
            base: self.base.clone(),
            parent,
            steps: std::mem::take(&mut self.steps),
            settings: self.settings.clone(),
            sources: self.sources.clone(),
            has_values_of_base: self.has_values_of_base.get(),
        }
    }

    pub fn declare(&mut self, name: &str, value: String) {
        self.arguments.insert(name.to_owned(), value);
        self.later_arguments.insert(name.to_owned());
    }

    /// What a `RUN` has beside the base's.
    pub fn variables(&self) -> Result<BTreeMap<Variable, String>> {
        let mut all = self.settings.env.clone();
        for (name, value) in &self.arguments {
            let Ok(variable) = name.parse() else { continue };
            let is_hidden = all.contains_key(&variable) || self.variables_of_base.contains_key(name);
            if self.later_arguments.contains(name) || !is_hidden {
                all.insert(variable, value.clone());
            }
        }
        self.count(all.values().map(String::len).sum())?;
        Ok(all)
    }

    fn look_up(&self, name: &str) -> Option<String> {
        let argument = self.arguments.get(name).cloned();
        if self.later_arguments.contains(name) {
            return argument;
        }
        let own = name.parse().ok().and_then(|name| self.settings.env.get(&name).cloned());
        own.or_else(|| self.variables_of_base.get(name).map(|value| self.of_base(value.clone()))).or(argument)
    }

    fn of_base<T>(&self, value: T) -> T {
        self.has_values_of_base.set(true);
        value
    }

    /// `None` if neither the Dockerfile nor the base sets it.
    fn setting(&self, own: Option<&str>, key: &str) -> Option<String> {
        let of_base = || Some(self.base.image.setting::<String>(key)).filter(|value| !value.is_empty());
        own.map(str::to_owned).or_else(|| of_base().map(|value| self.of_base(value)))
    }

    pub fn user(&self) -> Option<String> {
        self.setting(self.settings.user.as_deref(), "User")
    }

    pub fn shell(&self) -> Vec<String> {
        match (&self.settings.shell, self.base.image.setting::<Option<Vec<String>>>("Shell")) {
            (Some(own), _) => own.clone(),
            (None, Some(stated)) => self.of_base(stated),
            (None, None) => self.base.image.shell(),
        }
    }

    pub fn expand(&self, at: &Instruction, word: &str) -> Result<String> {
        self.expand_with(at.escape, Quotes::Removed, word)
    }

    pub fn expand_document(&self, text: &str) -> Result<String> {
        self.expand_with('\\', Quotes::Text, text)
    }

    fn expand_with(&self, escape: char, quotes: Quotes, text: &str) -> Result<String> {
        let value = Expander { escape, quotes, look_up: &|name| self.look_up(name) }.expand(text)?;
        self.count(value.len()).map(|()| value)
    }

    /// A few lines that each double a value would otherwise take all memory.
    fn count(&self, bytes: usize) -> Result<()> {
        self.expanded.set(self.expanded.get() + bytes);
        ensure!(self.expanded.get() <= MOST_TEXT, "with its variables filled in, it has more than 8 MiB of text");
        Ok(())
    }

    /// It ends in a slash if `path` can only be a folder.
    pub fn absolute(&self, path: &str) -> String {
        let workdir = || self.setting(self.settings.workdir.as_ref().map(|folder| folder.as_str()), "WorkingDir");
        let full =
            if path.starts_with('/') { path.to_owned() } else { format!("{}/{path}", workdir().unwrap_or_default()) };
        let plain = format!("/{}", files::plain(full.as_ref()).display());
        let is_folder = full.ends_with('/') || full.ends_with("/.");
        if is_folder && !plain.ends_with('/') { plain + "/" } else { plain }
    }

    pub fn add_step(&mut self, at: &Instruction, action: Action) -> Result<()> {
        self.count_of_steps += 1;
        let name = format!("{}-{}", self.count_of_steps, at.keyword.to_lowercase()).parse()?;
        self.steps.push(Step { name, line: at.line, action });
        Ok(())
    }

    pub fn add_copy(&mut self, at: &Instruction, transfer: Transfer) -> Result<()> {
        self.add_step(at, Action::Copy(Copy { transfer, empty_layer: EmptyLayer::Dropped }))
    }

    /// Returns the name that it gets, or has already.
    pub fn add_source(&mut self, like: &str, source: Source) -> Result<Name> {
        let mut name: Name = like.parse()?;
        for number in 2.. {
            if *self.sources.entry(name.clone()).or_insert_with(|| source.clone()) == source {
                break;
            }
            name = format!("{like}-{number}").parse()?;
        }
        Ok(name)
    }
}
