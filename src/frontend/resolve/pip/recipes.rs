//! Locks how a package that comes as source is built, and asks its backend what it is.

use anyhow::{Context as _, Result, bail};

use super::Context;
use super::solution::Versions;
use super::tools::Request;
use crate::documents::lockfile::Recipe;
use crate::documents::manifest::{BuildSettings, Tool};
use crate::execute::SourceBuilder;
use crate::frontend::resolve::expanded;
use crate::packages::python::index::{Listing, PackageFile};
use crate::packages::python::sdist::Sdist;
use crate::packages::python::{FileName, Metadata, PackageName, Requirement, Version, fields};
use crate::packages::source::Place;
use crate::platform::store::{Blob, Digest};
use crate::report::Problem;
use crate::text;

/// What a setup.py that imports torch takes for granted, since it is run without build isolation.
const BESIDE_TORCH: [&str; 7] = ["torch", "setuptools", "wheel", "ninja", "packaging", "psutil", "numpy"];

const ARCHITECTURES: &str = "TORCH_CUDA_ARCH_LIST";
/// From A100 to H200, with code that newer cards compile for themselves.
const USUAL_ARCHITECTURES: &str = "8.0 9.0+PTX";

impl Context<'_> {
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
            Listing::Project(place) => Sdist::of_project(machine.store, &self.assembly.sources, place)?,
            _ => Sdist::of_archive(machine.store, &offer.parsed.name, &digest, &offer.file_name)?,
        };
        Ok((sdist.validated()?, digest))
    }

    fn builder<'w>(&'w self, recipes: &'w [Recipe]) -> SourceBuilder<'w> {
        SourceBuilder { assembly: self.assembly, scheme: Some(&self.inventory.scheme), recipes }
    }

    fn recipes_of(
        &self,
        sdist: &Sdist,
        package: &PackageName,
        sha256: Digest,
        image: &Versions,
        depth: usize,
    ) -> Result<Vec<Recipe>> {
        let settings = self.settings(sdist, package, image)?;
        let earlier = self.previous.and_then(|lock| lock.recipes.iter().find(|recipe| recipe.package == *package));

        let earlier_debs = earlier.and_then(|recipe| recipe.apt.as_ref());
        let apt = self.locker.apt_tools(self.assembly, self.lock, &settings.apt, earlier_debs)?;
        let mut env = expanded(&settings.env, self.assembly)?;
        if let Some((variable, version)) = sdist.version_variable().zip(self.scm_version(sdist)) {
            env.entry(variable.parse()?).or_insert(version);
        }
        let mut config_settings = self.inputs.requirements.config_settings.get(package).cloned().unwrap_or_default();
        config_settings.extend(settings.config_settings.iter().map(|(key, value)| (key.clone(), vec![value.clone()])));
        let from_image =
            settings.from_image.iter().map(|name| self.as_in_image(name, image)).collect::<Result<Vec<_>>>()?;
        let choose = |declared: &[String]| {
            let declared: Vec<_> = declared.iter().filter_map(|text| Requirement::declared(text)).collect();
            // What it declares is the newest, as in pip's isolated build. One against the image's packages takes the
            // rest from there too.
            let mut preferred: Versions = self.base.versions().chain(image.clone()).collect();
            preferred.retain(|name, _| !from_image.is_empty() && declared.iter().all(|tool| tool.name != *name));
            let request = Request {
                preferred,
                user: format!("the build of {package}"),
                wanted: declared
                    .into_iter()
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
            let own = Recipe {
                package: package.clone(),
                sha256: Some(sha256),
                own_code: None,
                env: env.clone(),
                config_settings: config_settings.clone(),
                apt: apt.clone(),
                pip,
            };
            anyhow::Ok([vec![own], theirs].concat())
        };
        let mut declared = sdist.build_requires();
        let recipes = choose(&declared)?;
        let more = self.builder(&recipes[1..]).ask("requires", sdist, &recipes[0])?;
        declared.extend(more.lines().map(str::to_owned));
        if more.is_empty() { Ok(recipes) } else { choose(&declared) }
    }

    /// The manifest's, with the project's, and with what the package is known to need.
    fn settings(&self, sdist: &Sdist, package: &PackageName, image: &Versions) -> Result<BuildSettings> {
        let (sections, project) = (&self.locker.manifest.sections, &self.inputs.project);
        let mut settings = sections.pip.build.get(package).cloned().unwrap_or_default();
        let mut tools = project.build_tools.get(package).cloned().unwrap_or_default();
        let mut variables = project.build_variables.get(package).cloned().unwrap_or_default();
        if sdist.files.has_history() && self.assembly.tree.find("usr/bin/apt-get").is_some() {
            settings.apt.insert("git".parse()?);
        }
        if sdist.imports_torch() || tools.iter().any(|tool| tool.name.as_ref() == "torch") {
            let torch = "torch".parse()?;
            if self.as_in_image(&torch, image).is_ok() {
                settings.from_image.insert(torch);
            }
            tools.extend(BESIDE_TORCH.into_iter().flat_map(str::parse));
            variables.extend(sdist.force_build_variables().map(|name| (name.to_owned(), "TRUE".to_owned())));
            // With no list, torch asks the machine's GPU, which a build does not have.
            let targets = sections
                .verify
                .gpu
                .iter()
                .flat_map(|gpu| &gpu.architectures)
                .map(|target| format!("{}.{}", target.0 / 10, target.0 % 10));
            let targets = Some(text::join(targets, " ")).filter(|targets| !targets.is_empty());
            let usual =
                (!self.assembly.image.environment().contains_key(ARCHITECTURES)).then(|| USUAL_ARCHITECTURES.into());
            if let Some(list) = targets.or(usual) {
                variables.entry(ARCHITECTURES.into()).or_insert(list);
            }
        }
        settings.requires.extend(tools.into_iter().map(Tool));
        for (name, value) in variables {
            settings.env.entry(name.parse()?).or_insert(value);
        }
        Ok(settings)
    }

    /// A git source has no history, so backends that ask for the version are told the tag or the commit.
    fn scm_version(&self, sdist: &Sdist) -> Option<String> {
        let (pin, _) = self
            .assembly
            .sources
            .0
            .get(&sdist.name.parse().ok()?)
            .filter(|_| sdist.files.file("PKG-INFO").is_none())?;
        let commit = pin.commit.as_ref()?;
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
}
