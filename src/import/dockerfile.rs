//! From a Dockerfile's instructions.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use parse_dockerfile::{Command, Dockerfile, Flag, Instruction, RunInstruction};

use super::dockerignore::Dockerignore;
use super::draft::Draft;
use super::shell::{self, Dialect};
use super::stage::Stage;
use super::{Request, commands, secrets};
use crate::image::Platform;
use crate::util::{Problem, text};

pub struct Reader<'a> {
    pub request: &'a Request<'a>,
    pub content: &'a str,
    globals: BTreeMap<String, String>,
    pub stage: Stage,
    pub ignored: Dockerignore,
}

pub fn read(request: &Request, path: &Path, content: &str) -> Result<Draft> {
    let (origin, own) = (path.display(), path.with_added_extension("dockerignore"));
    let ignored = [own, request.context.join(".dockerignore")].into_iter().find(|file| file.exists());
    let ignored = Dockerignore::parse(&ignored.map(|file| text::read(&file)).transpose()?.unwrap_or_default());
    let file = parse_dockerfile::parse(content).map_err(|error| Problem::usage(format!("{origin}: {error}")))?;
    let architecture = Platform::HOST.architecture();
    let given = [
        ("TARGETARCH", architecture.into()),
        ("TARGETOS", "linux".into()),
        ("TARGETPLATFORM", Platform::HOST.to_string()),
    ];
    let stage = Stage { arguments: given.map(|(name, value)| (name.to_owned(), value)).into(), ..Stage::default() };
    let mut reader = Reader { request, content, globals: BTreeMap::new(), stage, ignored };
    for argument in file.global_args() {
        reader.stage.line = reader.line(argument.arg.span.start);
        reader.declare(&argument.arguments.value);
    }
    reader.globals = reader.stage.arguments.clone();
    reader.stages(&file).map_err(|error| Problem::usage(format!("{origin}: {error:#}")))?;
    reader.stage.draft.is_from_dockerfile = true;
    Ok(reader.stage.finish())
}

impl Reader<'_> {
    fn line(&self, offset: usize) -> usize {
        self.content[..offset].matches('\n').count() + 1
    }

    /// With variables that the Dockerfile does not set left as `${NAME}`, for the base to fill.
    fn words(&self, text: &str) -> Option<Vec<String>> {
        shell::words(text, Dialect::Dockerfile, &|name| self.stage.variable(name).or(Some(format!("${{{name}}}"))))
    }

    pub(super) fn word(&self, text: &str) -> Option<String> {
        Some(self.words(text)?.join(" ")).filter(|word| !word.contains("${"))
    }

    /// Reads the last stage, or the target, after those that it starts from.
    fn stages(&mut self, file: &Dockerfile) -> Result<()> {
        let all: Vec<_> = file.stages().collect();
        let named = |name: &str, before: usize| {
            all[..before]
                .iter()
                .position(|stage| stage.from.as_.as_ref().is_some_and(|(_, own)| own.value.eq_ignore_ascii_case(name)))
        };
        let target =
            self.request.target.map(|name| named(name, all.len()).with_context(|| format!("there is no stage {name}")));
        let mut chain = vec![target.unwrap_or(Ok(all.len() - 1))?];
        let base = loop {
            let from = all[chain[0]].from;
            let image = self.word(&from.image.value).filter(|image| !image.is_empty() && !image.ends_with(':'));
            let image = image.or(self.request.base.map(str::to_owned)).with_context(|| {
                format!(
                    "line {}: `{}` needs a --build-arg, or --base",
                    self.line(from.from.span.start),
                    from.image.value
                )
            })?;
            match named(&image, chain[0]) {
                Some(earlier) => chain.insert(0, earlier),
                None => break image,
            }
        };
        self.stage.draft.base = Some(base);
        self.stage.draft.image.platform = self.flag(&all[chain[0]].from.options, "platform");
        for (position, stage) in all.iter().enumerate() {
            self.stage.line = self.line(stage.from.from.span.start);
            if !chain.contains(&position) {
                self.stage.note(
                    "this stage is left out; what the image takes from it needs a [[step]] with `outputs` or `wheels`",
                );
                continue;
            }
            if position == chain[0] {
                self.stage.arguments.clear();
            }
            stage.instructions.iter().try_for_each(|instruction| self.instruction(instruction))?;
        }
        Ok(())
    }

    pub(super) fn flag(&self, flags: &[Flag], name: &str) -> Option<String> {
        self.word(&flags.iter().find(|flag| flag.name.value == name)?.value.as_ref()?.value)
    }

    fn instruction(&mut self, instruction: &Instruction) -> Result<()> {
        let keyword = match instruction {
            Instruction::Add(it) => &it.add,
            Instruction::Arg(it) => &it.arg,
            Instruction::Cmd(it) => &it.cmd,
            Instruction::Copy(it) => &it.copy,
            Instruction::Entrypoint(it) => &it.entrypoint,
            Instruction::Env(it) => &it.env,
            Instruction::Expose(it) => &it.expose,
            Instruction::Healthcheck(it) => &it.healthcheck,
            Instruction::Label(it) => &it.label,
            Instruction::Maintainer(it) => &it.maintainer,
            Instruction::Onbuild(it) => &it.onbuild,
            Instruction::Run(it) => &it.run,
            Instruction::Shell(it) => &it.shell,
            Instruction::Stopsignal(it) => &it.stopsignal,
            Instruction::User(it) => &it.user,
            Instruction::Volume(it) => &it.volume,
            Instruction::Workdir(it) => &it.workdir,
            _ => anyhow::bail!("the instruction after line {} is unknown", self.stage.line),
        };
        self.stage.line = self.line(keyword.span.start);
        let name = self.content[keyword.span.clone()].to_uppercase();
        let done = match instruction {
            Instruction::Run(run) => Some(self.run(run)?),
            Instruction::Copy(it) => Some(self.copy(&it.options, &it.src, &it.dest.value, false)?),
            Instruction::Add(it) => Some(self.copy(&it.options, &it.src, &it.dest.value, true)?),
            other => self.setting(other),
        };
        if done.is_none() {
            self.stage.note(format!("{name} is left out: a manifest has no form for it, or for one of its variables"));
        }
        Ok(())
    }

    fn setting(&mut self, instruction: &Instruction) -> Option<()> {
        match instruction {
            Instruction::Arg(it) => self.declare(&it.arguments.value),
            Instruction::Env(it) => {
                self.pairs(&it.arguments.value).map(|pairs| self.stage.draft.image.env.extend(pairs))?
            }
            Instruction::Label(it) => {
                self.pairs(&it.arguments.value).map(|pairs| self.stage.draft.image.labels.extend(pairs))?
            }
            Instruction::Maintainer(it) => {
                drop(self.stage.draft.image.labels.insert("maintainer".into(), it.name.value.to_string()))
            }
            Instruction::Cmd(it) => self.stage.draft.image.cmd = Some(arguments(&it.arguments)?),
            Instruction::Entrypoint(it) => self.stage.draft.image.entrypoint = Some(arguments(&it.arguments)?),
            Instruction::User(it) => self.stage.user = Some((self.word(&it.arguments.value)?, self.stage.line)),
            Instruction::Expose(it) => {
                let ports = it.arguments.iter().map(|port| self.word(&port.value).filter(|port| !port.contains('-')));
                ports.collect::<Option<Vec<_>>>().map(|ports| self.stage.draft.image.ports.extend(ports))?;
            }
            Instruction::Workdir(it) => {
                self.stage.folder = self.stage.absolute(&self.word(&it.arguments.value)?);
                self.stage.draft.image.workdir = Some(self.stage.folder.clone());
            }
            _ => return None,
        }
        Some(())
    }

    fn declare(&mut self, text: &str) {
        let Some(words) = self.words(text) else {
            return self.stage.note("ARG is left out: its value cannot be worked out");
        };
        for word in words {
            let (name, default) =
                word.split_once('=').map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
            let value = self
                .request
                .arguments
                .get(name)
                .map(String::as_str)
                .or(default)
                .or(self.globals.get(name).map(String::as_str));
            let (value, masked) = (
                value.unwrap_or_default(),
                secrets::masked(name, value.unwrap_or_default(), self.request.arguments.contains_key(name)),
            );
            if masked != value {
                self.stage.note(format!("{name} looks like a secret, and is kept from the manifest and its steps"));
                self.stage.secrets.insert(name.into());
            }
            self.stage.arguments.insert(name.into(), masked);
        }
    }

    /// `A=1 B=2`, or the older `A 1`.
    fn pairs(&self, text: &str) -> Option<Vec<(String, String)>> {
        let words = self.words(text).filter(|words| !words.iter().any(|word| self.stage.has_secret(word)))?;
        match words.split_first()? {
            (name, value) if !name.contains('=') => Some(vec![(name.clone(), value.join(" "))]),
            _ => {
                words.iter().map(|word| word.split_once('=').map(|(name, value)| (name.into(), value.into()))).collect()
            }
        }
    }

    fn run(&mut self, run: &RunInstruction) -> Result<()> {
        for flag in &run.options {
            let text = &self.content[flag.span()];
            if text.contains("type=cache") {
                self.stage.needless.insert(self.stage.line);
            } else {
                self.stage.note(format!("`{text}` is left out"));
            }
        }
        let script = match (&run.arguments, &run.here_docs[..]) {
            (Command::Shell(text), []) => joined(text.value),
            (Command::Shell(text), [document]) if text.value.trim().is_empty() && !document.value.starts_with("#!") => {
                format!("\n{}", document.value)
            }
            (Command::Shell(text), [document]) => {
                let (program, quote) = (
                    document.value.strip_prefix("#!").and_then(|rest| rest.lines().next()),
                    if document.expand { "" } else { "'" },
                );
                let program = Some(text.value.trim()).filter(|text| !text.is_empty()).or(program).unwrap_or_default();
                format!("{program} <<{quote}END_OF_TEXT{quote}\n{}END_OF_TEXT", document.value)
            }
            (exec, []) => shlex::try_join(arguments(exec).iter().flatten().map(String::as_str))?,
            _ => {
                self.stage.note("RUN is left out: it has several here-documents");
                return Ok(());
            }
        };
        commands::run(&mut self.stage, &script)
    }
}

fn arguments(command: &Command) -> Option<Vec<String>> {
    match command {
        Command::Exec(words) => Some(words.value.iter().map(|word| word.value.to_string()).collect()),
        Command::Shell(text) => Some(vec!["/bin/sh".into(), "-c".into(), joined(text.value).replace("\\\n", "")]),
        _ => None,
    }
}

/// As a shell takes it, line for line: Docker skips the blank lines and comments inside an instruction.
fn joined(text: &str) -> String {
    let lines = text.trim_end().lines().enumerate().map(|(number, line)| match line.trim() {
        rest if number > 0 && (rest.is_empty() || rest.starts_with('#')) => "\\",
        _ => line.trim_end(),
    });
    text::join(lines, "\n")
}
