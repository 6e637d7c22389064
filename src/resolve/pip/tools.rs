//! Locks what stays out of the image: the tools of source builds and of steps.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail};

use super::Context;
use super::catalog::Catalog;
use super::solution::{self, Versions};
use super::solver::Solver;
use crate::assemble::SourceBuilder;
use crate::lockfile::Recipe;
use crate::manifest::{Provided, Step};
use crate::python::index::{Listing, PackageFile};
use crate::python::requirements_file::Line;
use crate::python::sdist::Sdist;
use crate::python::uv::Question;
use crate::python::{FileName, Metadata, PackageName, Pin, Requirement, Version, fields};
use crate::resolve::expanded;
use crate::source::Place;
use crate::store::{Blob, Digest};
use crate::util::Problem;

/// A tool may come as source, but its own tools may not.
const DEEPEST: usize = 2;

/// One set of tools to choose.
#[derive(Default)]
struct Request<'a> {
    /// Who needs them, for messages and the lock.
    user: String,
    wanted: Vec<Requirement>,
    constraints: Vec<Requirement>,
    overrides: Vec<Requirement>,
    /// The image's lines that name a file or a project.
    named: Vec<&'a Line>,
    provided: Vec<Provided>,
    earlier: &'a [Pin],
}

impl Context<'_> {
    /// Each step's Python tools, less those that the image has by then. `recipes` gains theirs.
    pub fn step_tools(&self, steps: &[Step], early: &[&Pin], recipes: &mut Vec<Recipe>) -> Result<Vec<Vec<Pin>>> {
        let image: Versions = early.iter().map(|pin| (pin.name.clone(), pin.version.clone())).collect();
        let mut all = Vec::new();
        for (position, step) in steps.iter().enumerate() {
            let earlier = self.previous.and_then(|lock| lock.steps.iter().find(|earlier| earlier.name == step.name));
            let request = Request {
                user: format!("the step {}", step.name),
                wanted: step.pip.iter().map(|tool| tool.0.clone()).collect(),
                overrides: self.inputs.overrides.iter().map(|line| line.requirement.clone()).collect(),
                named: self.named(|name| image.contains_key(name)),
                provided: steps[..position].iter().flat_map(|step| step.provides.clone()).collect(),
                earlier: earlier.map_or(&[], |step| &step.pip),
                ..Request::default()
            };
            let (mut pins, theirs) = self.tools(request, &image, 1)?;
            pins.retain(|tool| !early.iter().any(|pin| (&pin.name, pin.sha256) == (&tool.name, tool.sha256)));
            recipes.extend(theirs);
            all.push(pins);
        }
        Ok(all)
    }

    /// How to build `offer`, then how to build those of its tools that are not wheels. `image` has
    /// the versions that the image's pins have, as far as they are known.
    pub fn recipes(&self, offer: &PackageFile, image: &Versions, depth: usize) -> Result<Vec<Recipe>> {
        let (sdist, digest) = self.sdist(offer)?;
        self.recipes_of(&sdist, &offer.parsed.name, digest, image, depth)
    }

    /// The METADATA that building `offer` would give.
    pub fn metadata(&self, offer: &PackageFile, image: &Versions, depth: usize) -> Result<String> {
        let recipes = self.recipes(offer, image, depth)?;
        self.builder(&recipes[1..]).ask("metadata", &self.sdist(offer)?.0, &recipes[0])
    }

    /// What the project at `place` is, by its backend's account. `name` is what it is taken for.
    pub fn project(&self, name: &PackageName, place: &Place) -> Result<(PackageFile, Metadata)> {
        let Place::Source(source, subfolder) = place else { bail!("{place} is not in a source") };
        let tree = Blob {
            digest: self.assembly.sources.get(source)?.1.digest(),
            size: self.assembly.sources.below(source, subfolder)?.size(),
        };
        let offer = |name, version| PackageFile::of_project(FileName::of_source(name, version), place, tree);
        let text = self.metadata(&offer(name.clone(), Version::new([0])), &self.earlier_versions(), 0)?;
        let field = |name| fields(&text, name).pop().with_context(|| format!("its metadata has no {name}"));
        Ok((offer(field("Name")?.parse()?, field("Version")?.parse()?), Metadata::parse(&text)))
    }

    fn sdist(&self, offer: &PackageFile) -> Result<(Sdist, Digest)> {
        let machine = self.locker.machine;
        let digest = offer.fetch(machine)?.digest;
        let sdist = match &offer.listing {
            Listing::Project(place) => Sdist::of_project(machine.store, self.assembly.sources, place)?,
            _ => Sdist::of_archive(machine.store, &offer.parsed.name, &digest, &offer.file_name)?,
        };
        Ok((sdist.validated()?, digest))
    }

    fn builder<'w>(&'w self, recipes: &'w [Recipe]) -> SourceBuilder<'w> {
        SourceBuilder { indexes: self.indexes, assembly: self.assembly, scheme: Some(&self.inventory.scheme), recipes }
    }

    fn named(&self, is_wanted: impl Fn(&PackageName) -> bool) -> Vec<&Line> {
        let lines = self.inputs.requirements.wanted.iter().chain(&self.inputs.late);
        let is_named = |line: &Line| line.requirement.link.is_some() || line.requirement.project.is_some();
        lines
            .filter(|line| {
                is_named(line)
                    && is_wanted(&line.requirement.name)
                    && line.requirement.applies(&self.inventory.markers, &[])
            })
            .collect()
    }

    fn recipes_of(
        &self,
        sdist: &Sdist,
        package: &PackageName,
        sha256: Digest,
        image: &Versions,
        depth: usize,
    ) -> Result<Vec<Recipe>> {
        let settings = self.locker.manifest.sections.pip.build.get(package).cloned().unwrap_or_default();
        let earlier = self.previous.and_then(|lock| lock.recipes.iter().find(|recipe| recipe.package == *package));

        let earlier_debs = earlier.and_then(|recipe| recipe.apt.as_ref());
        let apt = self.locker.apt_tools(self.assembly, self.lock, &settings.apt, earlier_debs)?;
        let mut env = expanded(&settings.env, self.assembly)?;
        if let Some(version) = self.scm_version(sdist) {
            env.entry("SETUPTOOLS_SCM_PRETEND_VERSION".parse()?).or_insert(version);
        }
        let from_image =
            settings.from_image.iter().map(|name| self.as_in_image(name, image)).collect::<Result<Vec<_>>>()?;
        let choose = |declared: &[String]| {
            let declared = declared.iter().filter_map(|text| Requirement::declared(text));
            let request = Request {
                user: format!("the build of {package}"),
                wanted: declared
                    .chain(settings.requires.iter().map(|tool| tool.0.clone()))
                    .chain(from_image.clone())
                    .collect(),
                constraints: settings.constraints.iter().map(|tool| tool.0.clone()).collect(),
                overrides: from_image.clone(),
                named: self.named(|name| settings.from_image.contains(name)),
                earlier: earlier.map_or(&[], |recipe| &recipe.pip),
                ..Request::default()
            };
            let (pip, theirs) = self.tools(request, image, depth + 1)?;
            let own = Recipe { package: package.clone(), sha256, env: env.clone(), apt: apt.clone(), pip };
            anyhow::Ok([vec![own], theirs].concat())
        };
        let mut declared = sdist.build_requires();
        let recipes = choose(&declared)?;
        let more = self.builder(&recipes[1..]).ask("requires", sdist, &recipes[0])?;
        declared.extend(more.lines().map(str::to_owned));
        if more.is_empty() { Ok(recipes) } else { choose(&declared) }
    }

    /// Backends that ask git for the version find no history here, so they are told the tag or the commit.
    fn scm_version(&self, sdist: &Sdist) -> Option<String> {
        let (pin, _) = self
            .assembly
            .sources
            .0
            .get(&sdist.name.parse().ok()?)
            .filter(|_| sdist.files.file("PKG-INFO").is_none())?;
        let commit = pin.commit.as_ref().filter(|_| sdist.asks_git_for_its_version())?;
        let tag = pin.rev.as_ref().filter(|rev| !commit.starts_with(*rev)).and_then(|rev| rev.parse::<Version>().ok());
        Some(tag.map_or(format!("0+g{}", commit.get(..9)?), |version| version.to_string()))
    }

    /// The requirement for exactly the image's `name`; until that is chosen, for what the manifest asks of it.
    fn as_in_image(&self, name: &PackageName, image: &Versions) -> Result<Requirement> {
        let stated =
            self.inputs.requirements.wanted.iter().chain(&self.inputs.late).find(|line| line.requirement.name == *name);
        let known = image.get(name).cloned().or_else(|| self.base.version(name));
        match (known.filter(|version| stated.is_none_or(|line| line.requirement.allows(version))), stated) {
            (Some(version), _) => format!("{name}=={version}").parse(),
            (None, Some(line)) => line.requirement.bare().parse(),
            (None, None) => bail!(
                Problem::usage(format!("`from-image` names {name}, which the image does not have"))
                    .hint("add it to `packages` in [pip]")
            ),
        }
    }

    /// Pins for the tools that the base does not have, and recipes for those that are not wheels.
    fn tools(&self, request: Request, image: &Versions, depth: usize) -> Result<(Vec<Pin>, Vec<Recipe>)> {
        let lines = |requirements: Vec<Requirement>| -> Vec<Line> {
            let applying =
                requirements.into_iter().filter(|requirement| requirement.applies(&self.inventory.markers, &[]));
            applying.map(|requirement| Line { requirement, hashes: Vec::new(), origin: request.user.clone() }).collect()
        };
        let (wanted, constraints, overrides) =
            (lines(request.wanted), lines(request.constraints), lines(request.overrides));
        if wanted.is_empty() {
            return Ok(Default::default());
        }
        let mut inputs = self.inputs.clone();
        // `--no-binary :all:` is meant for the image; tools could never start from it.
        inputs.requirements.binary = if depth < DEEPEST { Vec::new() } else { vec![(true, ":all:".into())] };
        let earlier: Vec<_> =
            request.earlier.iter().filter(|pin| !self.locker.upgrade.frees(pin.name.as_ref())).collect();
        let catalog = Catalog {
            inputs: &inputs,
            base: &self.base.for_tools(),
            overrides: overrides.iter().collect(),
            lines: wanted.iter().chain(&constraints).chain(request.named).collect(),
            earlier: earlier.iter().map(|pin| pin.sha256).collect(),
            provided: request.provided,
            ..self.catalog()
        };
        let kept = earlier.iter().map(|pin| (pin.name.clone(), pin.version.clone()));
        let preferred: BTreeMap<_, _> = self.base.versions().chain(kept).chain(image.clone()).collect();
        let question = Question {
            preferred,
            prereleases: false,
            ..catalog.question(&wanted.iter().collect::<Vec<_>>(), &constraints.iter().collect::<Vec<_>>())
        };
        let solver = Solver { context: self, catalog, roots: wanted.iter().collect(), question, depth };
        let solution = solver.solve().with_context(|| format!("cannot choose the tools of {}", request.user))?;
        let (mut pins, mut recipes) = (Vec::new(), Vec::new());
        for (_, offer) in solution::files(&solution) {
            pins.push(self.pin(offer)?);
            if !offer.parsed.is_wheel() {
                recipes.extend(self.recipes(offer, image, depth)?);
            }
        }
        Ok((pins, recipes))
    }
}
