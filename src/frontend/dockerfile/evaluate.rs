//! Goes through the stages that the target needs, line by line. Each is read once its base's config is known.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::flags::Flags;
use super::scope::Scope;
use super::stage::{BaseImage, Evaluated, Source, Stage};
use super::syntax::{self, Instruction};
use crate::documents::manifest::ImageName;
use crate::inputs::transfer::Transfer;
use crate::oci::image::{Location, Platform};
use crate::packages::source::Name;
use crate::platform::files;
use crate::report::Problem;
use crate::text;

const MOST_STAGES: usize = 100;
const MOST_INSTRUCTIONS: usize = 10_000;

#[derive(Clone)]
pub struct Dockerfile {
    pub path: PathBuf,
    pub text: String,
    /// Its own list of the files to leave out of the context.
    pub ignore: Option<PathBuf>,
}

impl Dockerfile {
    pub fn read(path: &Path) -> Result<Self> {
        let own_lists = ["dockerignore", "containerignore"].map(|ending| path.with_added_extension(ending));
        let ignore = own_lists.into_iter().find(|file| file.exists());
        Ok(Self { path: path.to_owned(), text: text::read_with_scripts(path)?, ignore })
    }

    pub fn image_name(&self) -> ImageName {
        ImageName::nearest(&self.path.file_stem().unwrap_or_default().to_string_lossy())
    }

    /// Starts a message.
    pub fn place(&self, line: usize) -> String {
        format!("{}: line {line}", self.path.display())
    }
}

/// Gives the image that a name stands for.
pub type Images<'a> = &'a mut dyn FnMut(&Location, Platform) -> Result<BaseImage>;

/// It reads no file, and the local paths of the result start at `folder`.
pub fn evaluate(dockerfile: &Dockerfile, flags: &Flags, folder: &Path, images: Images) -> Result<Evaluated> {
    let ignore = if flags.ignores_nothing { Some(Path::new("/dev/null")) } else { dockerfile.ignore.as_deref() };
    let context = Transfer {
        context: Some(files::relative_to(folder, flags.context())?),
        ignore: ignore.map(|file| files::relative_to(folder, file)).transpose()?,
        ..Transfer::default()
    };
    let mut evaluator = Evaluator {
        flags,
        folder,
        context,
        images,
        bases: BTreeMap::new(),
        other_base: flags.base.clone(),
        globals: Scope::global(),
        texts: Vec::new(),
        done: BTreeMap::new(),
        stages: Vec::new(),
        declared: BTreeSet::new(),
        used_contexts: BTreeSet::new(),
    };
    evaluator.target(&dockerfile.text).map_err(|error| {
        // Only getting an image gives a problem of its own. All else is the Dockerfile's fault.
        let problem = error.downcast_ref().cloned().unwrap_or(Problem::usage(""));
        Problem { message: format!("{}: {error:#}", dockerfile.path.display()), ..problem }
    })?;
    let contexts = flags.images.keys().chain(flags.folders.keys());
    Ok(Evaluated {
        unused_arguments: flags.arguments.keys().filter(|name| !evaluator.declared.contains(*name)).cloned().collect(),
        unused_contexts: contexts.filter(|name| !evaluator.used_contexts.contains(*name)).cloned().collect(),
        stages: evaluator.stages,
    })
}

/// A stage as it is written.
#[derive(Clone)]
struct Text {
    name: String,
    /// Only a name that the file gives can be referred to.
    is_named: bool,
    from: Instruction,
    body: Vec<Instruction>,
}

struct Evaluator<'a, 'i> {
    flags: &'a Flags,
    folder: &'a Path,
    context: Transfer,
    images: Images<'i>,
    /// By name and platform, so that a tag means one image in all the file.
    bases: BTreeMap<(String, String), Arc<BaseImage>>,
    /// `--base`, until the first image has been read, which is the one below the target.
    other_base: Option<String>,
    globals: Scope,
    texts: Vec<Text>,
    /// For each text that has been evaluated: its position among the stages, and the scope at its end.
    done: BTreeMap<usize, (usize, Scope)>,
    stages: Vec<Stage>,
    declared: BTreeSet<String>,
    used_contexts: BTreeSet<String>,
}

/// Only the innermost line is named.
fn at_line<T>(line: usize, result: Result<T>) -> Result<T> {
    result.map_err(
        |error| {
            if error.to_string().starts_with("line ") { error } else { error.context(format!("line {line}")) }
        },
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

impl Evaluator<'_, '_> {
    fn target(&mut self, content: &str) -> Result<()> {
        let instructions = syntax::parse(content)?;
        ensure!(instructions.len() <= MOST_INSTRUCTIONS, "it has more than {MOST_INSTRUCTIONS} instructions");
        self.set_built_in_arguments(&instructions);
        instructions.into_iter().try_for_each(|it| at_line(it.line, self.sort(it)))?;
        ensure!(self.texts.len() <= MOST_STAGES, "it has more than {MOST_STAGES} stages");
        let target = match &self.flags.target {
            Some(name) => {
                self.text_named(name, self.texts.len()).with_context(|| format!("there is no stage {name}"))?
            }
            None => self.texts.len().checked_sub(1).context("it has no FROM")?,
        };
        self.stage(target).map(drop)
    }

    fn set_built_in_arguments(&mut self, instructions: &[Instruction]) {
        let last = instructions.iter().rfind(|it| it.keyword == "FROM");
        let last = last.and_then(|from| from.words().into_iter().nth(2)).map(|name| name.to_lowercase());
        let target = self.flags.target.clone().or(last).unwrap_or("default".into());
        let mut values = vec![("TARGETSTAGE".to_owned(), target)];
        for (side, platform) in [("TARGET", self.flags.platform()), ("BUILD", Platform::HOST)] {
            let whole = platform.to_string();
            let parts =
                [("PLATFORM", whole.as_str()), ("OS", "linux"), ("ARCH", platform.architecture()), ("VARIANT", "")];
            values.extend(parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned())));
        }
        for (name, usual) in values {
            self.globals.declare(&name, self.flags.arguments.get(&name).cloned().unwrap_or(usual));
        }
    }

    /// Gives an instruction to the stage that it is in.
    fn sort(&mut self, it: Instruction) -> Result<()> {
        match (it.keyword.as_str(), self.texts.last_mut()) {
            ("FROM", _) => {
                let name = match &it.words()[..] {
                    [_] => format!("stage-{}", self.texts.len()),
                    [_, word, name] if word.eq_ignore_ascii_case("as") => {
                        name.to_lowercase().parse::<Name>()?.to_string()
                    }
                    _ => bail!("write FROM IMAGE, or FROM IMAGE AS NAME"),
                };
                self.texts.push(Text { name, is_named: it.words().len() > 1, from: it, body: Vec::new() });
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

    /// Among those before `end`.
    fn text_named(&self, name: &str, end: usize) -> Option<usize> {
        self.texts[..end].iter().rposition(|text| text.is_named && text.name.eq_ignore_ascii_case(name))
    }

    /// Evaluates the text with this number unless that has been done, and returns its position among the stages.
    fn stage(&mut self, number: usize) -> Result<usize> {
        if let Some((position, _)) = self.done.get(&number) {
            return Ok(*position);
        }
        let Text { name, is_named, from, mut body } = self.texts[number].clone();
        if is_named && context_for(&self.flags.images, &name, &mut self.used_contexts).is_some() {
            body.clear();
        }
        let (mut scope, parent) = at_line(from.line, self.start(number, &from))?;
        let triggers = at_line(from.line, syntax::parse(&std::mem::take(&mut scope.settings.on_build).join("\n")))?;
        for it in triggers.into_iter().map(|it| Instruction { line: from.line, ..it }).chain(body) {
            at_line(it.line, self.carry_out(number, &mut scope, &it))?;
        }
        let position = self.add_stage(&mut scope, &name, from.line, parent);
        self.done.insert(number, (position, scope));
        Ok(position)
    }

    fn add_stage(&mut self, scope: &mut Scope, name: &str, line: usize, parent: Option<usize>) -> usize {
        let position = self.stages.len();
        let mut name = name.to_owned();
        while self.stages.iter().any(|stage| stage.name == name) {
            name = format!("{name}-{position}");
        }
        self.stages.push(scope.finish(name, line, parent));
        position
    }

    /// The scope after a `FROM`, and the stage that that names, if it names one.
    fn start(&mut self, number: usize, from: &Instruction) -> Result<(Scope, Option<usize>)> {
        from.allow_flags(&["platform"])?;
        let written = self.globals.expand(from, &from.words()[0])?;
        let own = Some(&self.texts[number]).filter(|text| text.is_named).map(|text| text.name.clone());
        let mut replacement = None;
        for name in own.iter().chain([&written]) {
            let folder = context_for(&self.flags.folders, name, &mut self.used_contexts);
            ensure!(folder.is_none(), "a folder of --build-context is only for `--from`");
            replacement = replacement.or_else(|| context_for(&self.flags.images, name, &mut self.used_contexts));
        }
        let named = replacement.unwrap_or(written);
        if let Some(earlier) = self.text_named(&named, number) {
            let parent = self.stage(earlier)?;
            return Ok((self.done[&earlier].1.clone(), Some(parent)));
        }
        let stated =
            from.flag("platform").map(|name| Platform::spelled(&self.globals.expand(from, name)?)).transpose()?;
        let name = self.other_base.take().unwrap_or(named);
        let hint = || format!("`{}` is no image; it may need a --build-arg, or --base", from.words()[0]);
        let base = self.image(&name.parse().with_context(hint)?, stated.unwrap_or(self.flags.platform()))?;
        let mut scope = self.globals.on(base);
        scope.settings.platform = stated;
        Ok((scope, None))
    }

    fn image(&mut self, location: &Location, platform: Platform) -> Result<Arc<BaseImage>> {
        let key = (location.to_string(), platform.to_string());
        if !self.bases.contains_key(&key) {
            let base = match location {
                Location::Name(name, _) if name == "scratch" => BaseImage::scratch(platform),
                _ => (self.images)(location, platform).map_err(|error| Problem::of(&error))?,
            };
            self.bases.insert(key.clone(), base.into());
        }
        Ok(self.bases[&key].clone())
    }

    fn carry_out(&mut self, number: usize, scope: &mut Scope, it: &Instruction) -> Result<()> {
        match it.keyword.as_str() {
            "ARG" => self.declare(scope, it),
            "COPY" | "ADD" => {
                let from = it.flag("from").map(|from| scope.expand(it, from)).transpose()?;
                let origin = self.origin(number, scope, it, from.as_ref())?;
                scope.copy(it, origin)
            }
            "RUN" => {
                let mut mounts = Vec::new();
                for mount in scope.mounts_of(it)? {
                    let origin = self.origin(number, scope, it, mount.get("from"))?;
                    mounts.push((mount, origin));
                }
                scope.run(it, mounts, self.flags)
            }
            _ => scope.set(it),
        }
    }

    /// Where files come from: the context, an earlier stage, or an image.
    fn origin(
        &mut self,
        number: usize,
        scope: &mut Scope,
        at: &Instruction,
        from: Option<&String>,
    ) -> Result<Transfer> {
        let Some(from) = from.filter(|from| !from.is_empty()) else { return Ok(self.context.clone()) };
        if let Some(folder) = context_for(&self.flags.folders, from, &mut self.used_contexts) {
            return Ok(Transfer { context: Some(files::relative_to(self.folder, &folder)?), ..Transfer::default() });
        }
        let from = &context_for(&self.flags.images, from, &mut self.used_contexts).unwrap_or(from.clone());
        let source = match from.parse().ok().or_else(|| self.text_named(from, self.texts.len())) {
            Some(other) => {
                ensure!(other < number, "the stage {from} does not come before this one");
                let position = self.stage(other)?;
                scope.add_source(&self.texts[other].name, Source::Stage(position))?
            }
            None => scope.add_source("image", Source::Stage(self.stage_of_image(from, at.line)?))?,
        };
        Ok(Transfer { source: Some(source), ..Transfer::default() })
    }

    /// A stage that has only this image.
    fn stage_of_image(&mut self, name: &str, line: usize) -> Result<usize> {
        let base = self.image(&name.parse()?, self.flags.platform())?;
        let is_it = |stage: &Stage| Arc::ptr_eq(&stage.base, &base) && stage.parent.is_none() && stage.steps.is_empty();
        Ok(match self.stages.iter().position(is_it) {
            Some(position) => position,
            None => self.add_stage(&mut self.globals.on(base), "image", line, None),
        })
    }

    /// An `ARG` that gets no value leaves what its name has.
    fn declare(&mut self, scope: &mut Scope, it: &Instruction) -> Result<()> {
        it.allow_flags(&[])?;
        for word in it.words() {
            let (name, default) = word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
            ensure!(!name.is_empty(), "an ARG has no name");
            let value = match (self.flags.arguments.get(name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(scope.expand(it, default)?),
                (None, None) => self.globals.arguments.get(name).cloned(),
            };
            self.declared.insert(name.to_owned());
            if let Some(value) = value {
                scope.declare(name, value);
            }
        }
        Ok(())
    }
}
