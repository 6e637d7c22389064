//! A Dockerfile as manifests: one for its target, and one for each stage that gives that files.

mod copy;
mod run;
mod settings;
mod stage;
mod syntax;
mod tokens;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::image::{Location, Platform};
use crate::manifest::base_values::START;
use crate::manifest::{DockerFlags, Imported, Rules};
use crate::transfer::Transfer;
use crate::util::{Problem, files, text};
use stage::Stage;
use syntax::Instruction;
pub use tokens::looks_like_a_token;

const MOST_STAGES: usize = 100;
const MOST_INSTRUCTIONS: usize = 2000;

pub struct Manifests {
    pub all: BTreeMap<PathBuf, Imported>,
    /// The build arguments that no `ARG` took.
    pub unused: Vec<String>,
    /// The build contexts that replaced nothing.
    pub unused_contexts: Vec<String>,
}

/// `manifest` is where the target's is to be, with the others beside it. The context starts at the working folder.
pub fn read(dockerfile: &Path, manifest: &Path, flags: &DockerFlags) -> Result<Manifests> {
    let (content, folder) = (text::read_with_scripts(dockerfile)?, files::folder_of(manifest));
    let own_lists = ["dockerignore", "containerignore"].map(|ending| dockerfile.with_added_extension(ending));
    let ignore = own_lists.into_iter().find(|file| file.exists());
    let context = Transfer {
        context: Some(files::relative_to(&folder, &flags.context)?),
        ignore: ignore.map(|file| files::relative_to(&folder, &file)).transpose()?,
        ..Transfer::default()
    };
    let mut reader = Reader {
        flags,
        manifest,
        is_for_files: manifest != dockerfile,
        context,
        other_base: flags.base.clone(),
        globals: Stage::default(),
        texts: Vec::new(),
        stages: BTreeMap::new(),
        declared: BTreeSet::new(),
        used_contexts: BTreeSet::new(),
    };
    let usage = |error| Problem::usage(format!("{}: {error:#}", dockerfile.display()));
    let target = reader.target(&content).map_err(usage)?;
    let (mut all, mut todo) = (BTreeMap::new(), BTreeSet::from([target]));
    while let Some(position) = todo.pop_last() {
        let stage = &reader.stages[&position];
        todo.extend(&stage.needs);
        let path = if position == target { manifest.to_owned() } else { folder.join(reader.file_of(position)) };
        let lines = stage.steps.iter().map(|(line, step)| (step.name.clone(), *line)).collect();
        let text = stage.to_toml(position == target)?;
        all.insert(
            path,
            Imported { dockerfile: dockerfile.to_owned(), text, lines, inherited: stage.inherited.clone() },
        );
    }
    let unused = flags.arguments.keys().filter(|name| !reader.declared.contains(*name)).cloned().collect();
    let contexts = flags.images.keys().chain(flags.folders.keys());
    let unused_contexts = contexts.filter(|name| !reader.used_contexts.contains(*name)).cloned().collect();
    Ok(Manifests { all, unused, unused_contexts })
}

/// A stage as it is written.
#[derive(Clone)]
struct Text {
    /// For its file. Only a name that `is_written` can be referred to.
    name: String,
    is_written: bool,
    from: Instruction,
    body: Vec<Instruction>,
}

struct Reader<'a> {
    flags: &'a DockerFlags,
    manifest: &'a Path,
    /// Whether the manifests are to be saved, and so cannot be made again once their bases are known.
    is_for_files: bool,
    context: Transfer,
    /// `--base`, until the first image has been read, which is the one below the target.
    other_base: Option<String>,
    /// What comes before the first `FROM`.
    globals: Stage,
    texts: Vec<Text>,
    /// Those that the target needs, by position.
    stages: BTreeMap<usize, Stage>,
    declared: BTreeSet<String>,
    used_contexts: BTreeSet<String>,
}

/// Only the innermost line is named.
fn at_line<T>(line: usize, result: Result<T>) -> Result<T> {
    result.map_err(
        |error| if error.to_string().starts_with("line ") { error } else { error.context(format!("line {line}")) },
    )
}

/// As BuildKit compares the names of build contexts.
fn familiar(name: &str) -> String {
    let name = name.to_lowercase();
    let short = ["docker.io/library/", "docker.io/", "library/"].iter().find_map(|start| name.strip_prefix(start));
    let short = short.unwrap_or(&name);
    short.strip_suffix(":latest").unwrap_or(short).to_owned()
}

/// What `--build-context` gives for a name. `used` gains its key.
fn context_for<T: Clone>(contexts: &BTreeMap<String, T>, name: &str, used: &mut BTreeSet<String>) -> Option<T> {
    let (key, value) = contexts.iter().find(|(key, _)| familiar(key) == familiar(name))?;
    used.insert(key.clone());
    Some(value.clone())
}

impl Reader<'_> {
    fn target(&mut self, content: &str) -> Result<usize> {
        let is_taken = |text: &str| text.contains(START);
        if let Some(position) = content.lines().position(is_taken) {
            bail!("line {}: `{START}` has a meaning of its own to mlimg", position + 1);
        }
        ensure!(!self.flags.arguments.values().any(|value| is_taken(value)), "a build argument cannot hold `{START}`");
        let instructions = syntax::parse(content)?;
        self.set_built_in_arguments(&instructions);
        ensure!(instructions.len() <= MOST_INSTRUCTIONS, "it has more than {MOST_INSTRUCTIONS} instructions");
        instructions.into_iter().try_for_each(|it| at_line(it.line, self.sort(it)))?;
        ensure!(self.texts.len() <= MOST_STAGES, "it has more than {MOST_STAGES} stages");
        let target = match &self.flags.target {
            Some(name) => self.position_of(name).with_context(|| format!("there is no stage {name}"))?,
            None => self.texts.len().checked_sub(1).context("it has no FROM")?,
        };
        self.stage(target)?;
        Ok(target)
    }

    fn set_built_in_arguments(&mut self, instructions: &[Instruction]) {
        let last =
            instructions.iter().rfind(|it| it.keyword == "FROM").and_then(|from| from.words().into_iter().nth(2));
        let target = self.flags.target.clone().or(last.map(|name| name.to_lowercase()));
        let mut values = vec![("TARGETSTAGE".to_owned(), target.unwrap_or("default".into()))];
        for (side, platform) in [("TARGET", self.flags.platform.unwrap_or(Platform::HOST)), ("BUILD", Platform::HOST)] {
            let whole = platform.to_string();
            let parts =
                [("PLATFORM", whole.as_str()), ("OS", "linux"), ("ARCH", platform.architecture()), ("VARIANT", "")];
            values.extend(parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned())));
        }
        for (name, usual) in values {
            let value = self.flags.arguments.get(&name).cloned().unwrap_or(usual);
            self.globals.arguments.insert(name, Some(value));
        }
    }

    fn sort(&mut self, it: Instruction) -> Result<()> {
        match (it.keyword.as_str(), self.texts.last_mut()) {
            ("FROM", _) => {
                let name = match &it.words()[..] {
                    [_] => format!("stage-{}", self.texts.len()),
                    [_, word, name] if word.eq_ignore_ascii_case("as") => {
                        name.to_lowercase().parse::<crate::source::Name>()?.to_string()
                    }
                    _ => bail!("write FROM IMAGE, or FROM IMAGE AS NAME"),
                };
                self.texts.push(Text { name, is_written: it.words().len() > 1, from: it, body: Vec::new() });
            }
            (_, Some(text)) => text.body.push(it),
            ("ARG", None) => {
                let mut globals = self.globals.clone();
                self.declare(&mut globals, &it)?;
                self.globals = globals;
            }
            (other, None) => bail!("`{other}` comes before the first FROM"),
        }
        Ok(())
    }

    fn position_of(&self, name: &str) -> Option<usize> {
        self.position_before(self.texts.len(), name)
    }

    fn position_before(&self, end: usize, name: &str) -> Option<usize> {
        self.texts[..end].iter().rposition(|text| text.is_written && text.name.eq_ignore_ascii_case(name))
    }

    fn file_of(&self, position: usize) -> String {
        let name = &self.texts[position].name;
        let is_last = self.texts.iter().rposition(|text| text.name == *name) == Some(position);
        let number = if is_last { String::new() } else { format!("-{position}") };
        format!("{}.{name}{number}.toml", self.manifest.file_stem().unwrap_or_default().display())
    }

    fn stage(&mut self, position: usize) -> Result<Stage> {
        if !self.stages.contains_key(&position) {
            let Text { name, is_written, from, mut body } = self.texts[position].clone();
            if is_written && context_for(&self.flags.images, &name, &mut self.used_contexts).is_some() {
                body.clear();
            }
            let mut stage = at_line(from.line, self.start(position, &from))?;
            let triggers = syntax::parse(&std::mem::take(&mut stage.image.on_build).join("\n"))?;
            for it in triggers.into_iter().map(|it| Instruction { line: from.line, ..it }).chain(body) {
                at_line(it.line, self.carry_out(position, &mut stage, &it))?;
            }
            self.stages.insert(position, stage);
        }
        Ok(self.stages[&position].clone())
    }

    fn start(&mut self, position: usize, from: &Instruction) -> Result<Stage> {
        from.allow_flags(&["platform"])?;
        let written = self.globals.exact(from, &from.words()[0])?;
        let own = Some(&self.texts[position]).filter(|text| text.is_written).map(|text| text.name.clone());
        let mut replacement = None;
        for name in own.iter().chain([&written]) {
            let folder = context_for(&self.flags.folders, name, &mut self.used_contexts);
            ensure!(folder.is_none(), "a folder of --build-context is only for `--from`");
            replacement = replacement.or_else(|| context_for(&self.flags.images, name, &mut self.used_contexts));
        }
        let named = replacement.unwrap_or(written);
        if let Some(earlier) = self.position_before(position, &named) {
            let mut stage = self.stage(earlier)?;
            stage.start_child(self.flags.shadowed.get(&stage.base).unwrap_or(&BTreeSet::new()));
            return Ok(stage);
        }

        let base = self.other_base.take().unwrap_or(named);
        let hint = || format!("`{}` is no image; it may need a --build-arg, or --base", from.words()[0]);
        let mut stage = Stage { base: base.parse::<Location>().with_context(hint)?.to_string(), ..Stage::default() };
        stage.image.rules = Some(Rules::Docker);
        stage.is_for_files = self.is_for_files;
        stage.image.platform =
            from.flag("platform").map(|name| Platform::spelled(&self.globals.exact(from, name)?)).transpose()?;
        stage.image.triggered = self.flags.triggers.get(&stage.base).cloned().unwrap_or_default();
        stage.image.on_build = stage.image.triggered.clone();
        Ok(stage)
    }

    fn carry_out(&mut self, position: usize, stage: &mut Stage, it: &Instruction) -> Result<()> {
        match it.keyword.as_str() {
            "ARG" => self.declare(stage, it),
            "COPY" | "ADD" => {
                let from = it.flag("from").map(|from| stage.exact(it, from)).transpose()?;
                let origin = self.origin(position, stage, from.as_ref())?;
                stage.copy(it, origin)
            }
            "RUN" => {
                let mut mounts = Vec::new();
                for mount in stage.mounts_of(it)? {
                    let origin = self.origin(position, stage, mount.get("from"))?;
                    mounts.push((mount, origin));
                }
                stage.run(it, mounts, &self.flags.secrets)
            }
            _ => stage.set(it),
        }
    }

    /// Where files come from: the context, an earlier stage, or an image.
    fn origin(&mut self, position: usize, stage: &mut Stage, from: Option<&String>) -> Result<Transfer> {
        let Some(from) = from.filter(|from| !from.is_empty()) else { return Ok(self.context.clone()) };
        if let Some(folder) = context_for(&self.flags.folders, from, &mut self.used_contexts) {
            let context = Some(files::relative_to(&files::folder_of(self.manifest), &folder)?);
            return Ok(Transfer { context, ..Transfer::default() });
        }
        let from = &context_for(&self.flags.images, from, &mut self.used_contexts).unwrap_or(from.clone());
        let source = match from.parse().ok().or_else(|| self.position_of(from)) {
            Some(other) => {
                ensure!(other < position, "the stage {from} does not come before this one");
                self.stage(other)?;
                stage.needs.insert(other);
                stage.add_source(&self.texts[other].name, [("manifest", self.file_of(other).into())])?
            }
            None => stage.add_source("image", [("image", from.parse::<Location>()?.to_string().into())])?,
        };
        Ok(Transfer { source: Some(source), ..Transfer::default() })
    }

    fn declare(&mut self, stage: &mut Stage, it: &Instruction) -> Result<()> {
        it.allow_flags(&[])?;
        for word in it.words() {
            let (name, default) =
                word.split_once('=').map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
            ensure!(!name.is_empty(), "an ARG has no name");
            let value = match (self.flags.arguments.get(name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(stage.expand(it, default)?),
                (None, None) => self.globals.arguments.get(name).cloned().flatten(),
            };
            self.declared.insert(name.to_owned());
            stage.declare(name, value);
        }
        Ok(())
    }
}
