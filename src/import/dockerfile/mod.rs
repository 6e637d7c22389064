//! A Dockerfile as manifests: one for its target, and one for each stage that gives that files.

mod copy;
mod run;
mod secrets;
mod settings;
mod stage;
mod syntax;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::image::{Location, Platform};
use crate::manifest::base_values::START;
use crate::manifest::{DockerFlags, Imported, Rules};
use crate::record::STAND_IN_START;
use crate::transfer::Transfer;
use crate::util::{Problem, files, text};
pub use secrets::masked;
use stage::Stage;
use syntax::Instruction;

const MOST_STAGES: usize = 100;
const MOST_INSTRUCTIONS: usize = 2000;

pub struct Manifests {
    pub all: BTreeMap<PathBuf, Imported>,
    /// The defaults of `ARG`s that look like secrets, by name.
    pub secrets: BTreeMap<String, String>,
    /// The build arguments that no `ARG` took.
    pub unused: Vec<String>,
}

/// `manifest` is where the target's is to be, with the others beside it. The context starts at the working folder.
pub fn read(dockerfile: &Path, manifest: &Path, flags: &DockerFlags) -> Result<Manifests> {
    let (content, folder) = (text::read(dockerfile)?, files::folder_of(manifest));
    let ignore = Some(dockerfile.with_added_extension("dockerignore")).filter(|file| file.exists());
    let context = Transfer {
        context: Some(files::relative_to(&folder, &flags.context)?),
        ignore: ignore.map(|file| files::relative_to(&folder, &file)).transpose()?,
        ..Transfer::default()
    };
    let (globals, texts, stages, secrets, declared) = Default::default();
    let mut reader =
        Reader { flags, manifest, context, other_base: flags.base.clone(), globals, texts, stages, secrets, declared };
    let usage = |error| Problem::usage(format!("{}: {error:#}", dockerfile.display()));
    let target = reader.target(&content).map_err(usage)?;
    let (mut all, mut todo) = (BTreeMap::new(), BTreeSet::from([target]));
    while let Some(position) = todo.pop_last() {
        let stage = &reader.stages[&position];
        todo.extend(&stage.needs);
        let path = if position == target { manifest.to_owned() } else { folder.join(reader.file_of(position)) };
        let lines = stage.steps.iter().map(|(line, step)| (step.name.clone(), *line)).collect();
        all.insert(
            path,
            Imported { dockerfile: dockerfile.to_owned(), text: stage.to_toml(position == target)?, lines },
        );
    }
    let unused = flags.arguments.keys().filter(|name| !reader.declared.contains(*name)).cloned().collect();
    Ok(Manifests { all, secrets: reader.secrets, unused })
}

/// A stage as it is written.
#[derive(Clone)]
struct Text {
    name: String,
    from: Instruction,
    body: Vec<Instruction>,
}

struct Reader<'a> {
    flags: &'a DockerFlags,
    manifest: &'a Path,
    context: Transfer,
    /// `--base`, until the first image has been read, which is the one below the target.
    other_base: Option<String>,
    /// What comes before the first `FROM`.
    globals: Stage,
    texts: Vec<Text>,
    /// Those that the target needs, by position.
    stages: BTreeMap<usize, Stage>,
    secrets: BTreeMap<String, String>,
    declared: BTreeSet<String>,
}

/// Only the innermost line is named.
fn at_line<T>(line: usize, result: Result<T>) -> Result<T> {
    result.map_err(
        |error| if error.to_string().starts_with("line ") { error } else { error.context(format!("line {line}")) },
    )
}

impl Reader<'_> {
    fn target(&mut self, content: &str) -> Result<usize> {
        let is_taken = |text: &str| text.contains(START);
        if let Some(position) = content.lines().position(is_taken) {
            bail!("line {}: `{START}` has a meaning of its own to mlimg", position + 1);
        }
        ensure!(!self.flags.arguments.values().any(|value| is_taken(value)), "a build argument cannot hold `{START}`");
        let platform = self.flags.platform.unwrap_or(Platform::HOST);
        let (whole, architecture) = (platform.to_string(), platform.architecture());
        for (part, value) in [("PLATFORM", whole.as_str()), ("OS", "linux"), ("ARCH", architecture), ("VARIANT", "")] {
            for name in ["TARGET", "BUILD"].map(|side| format!("{side}{part}")) {
                let value = self.flags.arguments.get(&name).map_or(value, String::as_str);
                self.globals.arguments.insert(name, Some(value.into()));
            }
        }
        let instructions = syntax::parse(content)?;
        ensure!(instructions.len() <= MOST_INSTRUCTIONS, "it has more than {MOST_INSTRUCTIONS} instructions");
        instructions.into_iter().try_for_each(|it| at_line(it.line, self.sort(it)))?;
        ensure!(self.texts.len() <= MOST_STAGES, "it has more than {MOST_STAGES} stages");
        let target = match &self.flags.target {
            Some(name) => self.position_of(name).with_context(|| format!("there is no stage {name}"))?,
            None => self.texts.len().checked_sub(1).context("it has no FROM")?,
        };
        let stage = self.stage(target)?;
        if let Some((what, line)) = stage.leaks.first_key_value() {
            bail!("line {line}: {what} would put a secret into the image; use the ARG in the RUN that needs it");
        }
        ensure!(!format!("{:?}", stage.image).contains(STAND_IN_START), "a secret would be in the image's settings");

        Ok(target)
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
                self.texts.push(Text { name, from: it, body: Vec::new() });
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
        self.texts.iter().rposition(|text| text.name.eq_ignore_ascii_case(name))
    }

    fn file_of(&self, position: usize) -> String {
        let name = &self.texts[position].name;
        let number = if self.position_of(name) == Some(position) { String::new() } else { format!("-{position}") };
        format!("{}.{name}{number}.toml", self.manifest.file_stem().unwrap_or_default().display())
    }

    fn stage(&mut self, position: usize) -> Result<Stage> {
        if !self.stages.contains_key(&position) {
            let Text { name, from, mut body } = self.texts[position].clone();
            body.retain(|_| !self.flags.images.contains_key(&name));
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
        let (own, written) = (&self.texts[position].name, self.globals.exact(from, &from.words()[0])?);
        let names = [own.clone(), written.to_lowercase()];
        ensure!(
            !names.iter().any(|name| self.flags.folders.contains_key(name)),
            "a folder of --build-context is only for `--from`"
        );
        let named = names.iter().find_map(|name| self.flags.images.get(name)).cloned().unwrap_or(written);
        if let Some(earlier) = self.texts[..position].iter().rposition(|text| text.name.eq_ignore_ascii_case(&named)) {
            return Ok(Stage { has_own_cmd: false, ..self.stage(earlier)? });
        }

        let base = self.other_base.take().unwrap_or(named);
        let hint = || format!("`{}` is no image; it may need a --build-arg, or --base", from.words()[0]);
        let mut stage = Stage { base: base.parse::<Location>().with_context(hint)?.to_string(), ..Stage::default() };
        stage.image.rules = Some(Rules::Docker);
        stage.image.platform = from
            .flag("platform")
            .map(|name| anyhow::Ok(toml::Value::from(self.globals.exact(from, name)?).try_into()?))
            .transpose()?;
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
                let secrets = self.secrets.keys().chain(self.flags.arguments.keys()).cloned().collect();
                stage.run(it, mounts, &secrets, &self.flags.secrets)
            }
            _ => stage.set(it),
        }
    }

    /// Where files come from: the context, an earlier stage, or an image.
    fn origin(&mut self, position: usize, stage: &mut Stage, from: Option<&String>) -> Result<Transfer> {
        let Some(from) = from.filter(|from| !from.is_empty()) else { return Ok(self.context.clone()) };
        if let Some(folder) = self.flags.folders.get(&from.to_lowercase()) {
            let context = Some(files::relative_to(&files::folder_of(self.manifest), folder)?);
            return Ok(Transfer { context, ..Transfer::default() });
        }
        let from = self.flags.images.get(&from.to_lowercase()).unwrap_or(from);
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
                (None, Some(default)) => {
                    let value = stage.expand(it, default)?;
                    let masked = masked(name, &value, false).filter(|_| !value.contains(START));
                    self.secrets.extend(masked.as_ref().map(|_| (name.to_owned(), value.clone())));
                    masked.or(Some(value))
                }
                (None, None) => [&self.globals, &*stage].iter().find_map(|scope| scope.arguments.get(name)?.clone()),
            };
            self.declared.insert(name.to_owned());
            stage.arguments.insert(name.to_owned(), value);
        }
        Ok(())
    }
}
