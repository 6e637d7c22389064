//! The one index that uv sees. Each version on it is the best file for the image's interpreter, or
//! the base's own copy, described by metadata whose markers are already evaluated.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use pep440_rs::VersionSpecifiers;
use serde_json::json;

use super::base::BasePackages;
use crate::documents::manifest::{Pip, PipInputs, Provided, PythonGlob};
use crate::graph::InFlight;
use crate::packages::python::index::{Indexes, Listing, PackageFile};
use crate::packages::python::requirements_file::Line;
use crate::packages::python::sdist::{Placeholder, Sdist};
use crate::packages::python::uv::Question;
use crate::packages::python::{self, FileName, Inventory, Metadata, PackageName, Requirement, Version};
use crate::platform::held;
use crate::platform::http::loopback::Reply;
use crate::platform::store::Digest;
use crate::report::Problem;

/// uv would hold `Requires-Python` against the host's Python. So a file for another Python is said
/// to require this package, whose only version is the image's.
pub const IMAGE_PYTHON: &str = "the-image-python";

#[derive(Clone)]
pub enum Candidate {
    Base,
    /// A step builds it. What it requires is checked then.
    Step,
    File(Box<PackageFile>),
}

/// How much is known of a candidate's requirements.
#[derive(Clone)]
pub enum Knowledge {
    Known(Metadata),
    /// Only its build backend can tell. It runs if uv picks this version, and until then the
    /// version is said to require nothing.
    NeedsBackend,
    Placeholder(Placeholder),
    /// As pip does, another version is tried. It has the reason.
    Unusable(String),
    /// It only matters if uv picks this version.
    Failed(Problem),
}

#[derive(Clone, Default)]
pub struct Project {
    pub versions: BTreeMap<Version, Candidate>,
    /// Why files were passed over, and how many.
    pub passed_over: BTreeMap<String, usize>,
    /// The newest of the pre-releases that were taken out of `versions`, as nothing named one.
    pub hidden_prerelease: Option<Version>,
}

pub struct Catalog<'a> {
    pub indexes: &'a Indexes<'a>,
    pub wishes: &'a Pip,
    pub inputs: &'a PipInputs,
    pub inventory: &'a Inventory,
    pub base: &'a BasePackages<'a>,
    pub in_sources: &'a BTreeMap<PackageName, (PackageFile, Metadata)>,
    pub provided: Vec<Provided>,
    /// Whether a project's lock binds versions, as it does for the image. For tools it only says where to look.
    pub follows_versions: bool,
    /// What is left out, whatever requires it.
    pub excluded: Vec<PythonGlob>,
    pub overrides: Vec<&'a Line>,
    /// The other lines, which may name a file or hashes.
    pub lines: Vec<&'a Line>,
    /// The files of the earlier lock, which stay the choice for their versions.
    pub earlier: Vec<Digest>,
    pub projects: Mutex<BTreeMap<PackageName, Arc<Project>>>,
    /// The names that are being looked up.
    pub lookups: InFlight,
    pub knowledge: Mutex<BTreeMap<(PackageName, Version), Knowledge>>,
}

/// `requirement` with the versions of its override, if it has one. Its extras stay.
fn overridden(requirement: &Requirement, overrides: &[&Line]) -> Requirement {
    let mut result = requirement.clone();
    if let Some(line) = overrides.iter().find(|line| line.requirement.name == requirement.name) {
        result.versions = line.requirement.versions.clone();
        result.extras.extend(line.requirement.extras.iter().cloned());
    }
    result
}

impl Catalog<'_> {
    /// What to ask uv, with no preferences yet.
    pub fn question(&self, roots: &[&Line], constraints: &[&Line]) -> Question {
        // An override also wins over a requirements file, which may be someone else's.
        let wanted = |line: &&Line| {
            overridden(&line.requirement, if line.origin == Line::MANIFEST { &[] } else { &self.overrides }).bare()
        };
        let constraint = |line: &&Line| format!("{}{}", line.requirement.name, line.requirement.versions);
        Question {
            wanted: roots.iter().map(wanted).collect(),
            constraints: constraints.iter().chain(&self.overrides).map(constraint).collect(),
            preferred: BTreeMap::new(),
            prereleases: self.inputs.requirements.prereleases,
        }
    }

    /// Answers `NAME/` and `NAME/FILE.metadata`.
    ///
    /// uv takes a preference for 1.0 as one for 1.0+cpu too, so the local variants of the versions
    /// in `exact` are left out.
    pub fn answer(&self, path: &str, exact: &BTreeMap<PackageName, Version>) -> Result<Reply> {
        let path = percent_encoding::percent_decode_str(path).decode_utf8()?;
        let (name, file) = path.split_once('/').context("uv asked for an unknown path")?;
        if !file.is_empty() {
            let file = file.strip_suffix(".metadata").and_then(FileName::parse).context("uv asked for a file")?;
            return Ok(Reply::bytes("text/plain", self.metadata_text(&file.name, &file.version)?.into_bytes()));
        }
        let file = |(version, candidate): (&Version, &Candidate)| {
            let file = format!("{}-{version}-py3-none-any.whl", name.replace('-', "_"));
            let is_yanked = matches!(candidate, Candidate::File(offer) if offer.is_yanked && !self.was_locked(offer));
            json!({"filename": file, "url": format!("./{file}"), "hashes": {}, "core-metadata": true, "yanked": is_yanked})
        };
        let package = name.parse()?;
        let is_shown = |(version, _): &(&Version, &Candidate)| {
            !version.is_local() || exact.get(&package) != Some(&(*version).clone().without_local())
        };
        let files: Vec<_> = self.project(&package)?.versions.iter().filter(is_shown).map(file).collect();
        let page = json!({"meta": {"api-version": "1.0"}, "name": name, "files": files});
        Ok(Reply::bytes("application/vnd.pypi.simple.v1+json", serde_json::to_vec(&page)?))
    }

    pub fn was_locked(&self, offer: &PackageFile) -> bool {
        offer.sha256.is_some_and(|digest| self.earlier.contains(&digest))
    }

    pub fn project(&self, name: &PackageName) -> Result<Arc<Project>> {
        self.lookups.alone(Digest::of(name.as_ref()), || {
            if let Some(project) = held(&self.projects).get(name) {
                return Ok(project.clone());
            }
            let project = Arc::new(self.gather(name).with_context(|| format!("cannot look up {name}"))?);
            held(&self.projects).insert(name.clone(), project.clone());
            Ok(project)
        })
    }

    /// Takes the pre-releases of `name` off the index, but for the base's.
    pub fn hide_prereleases(&self, name: &PackageName) -> Result<()> {
        let mut project = Project::clone(&*self.project(name)?);
        let is_hidden = |version: &Version, candidate: &mut Candidate| {
            version.any_prerelease() && matches!(candidate, Candidate::File(_))
        };
        project.hidden_prerelease = project.versions.extract_if(.., is_hidden).last().map(|(version, _)| version);
        held(&self.projects).insert(name.clone(), Arc::new(project));
        Ok(())
    }

    /// Takes a version off the index. Returns whether there is another.
    pub fn pass_over(&self, name: &PackageName, version: &Version) -> Result<bool> {
        let mut project = Project::clone(&*self.project(name)?);
        project.versions.remove(version);
        *project.passed_over.entry("are broken".into()).or_default() += 1;
        let has_more = !project.versions.is_empty();
        held(&self.projects).insert(name.clone(), Arc::new(project));
        Ok(has_more)
    }

    pub fn is_excluded(&self, name: &PackageName) -> bool {
        self.excluded.iter().any(|glob| glob.matches(name.as_ref()))
    }

    pub fn candidate(&self, name: &PackageName, version: &Version) -> Result<Candidate> {
        self.project(name)?.versions.get(version).cloned().with_context(|| format!("there is no {name} {version}"))
    }

    /// The Pythons that a `Requires-Python` asks for, if the image's is not one of them.
    pub fn other_python(&self, requires_python: Option<&str>) -> Option<VersionSpecifiers> {
        requires_python?
            .parse()
            .ok()
            .filter(|needs: &VersionSpecifiers| !needs.contains(&self.inventory.scheme.version))
    }

    pub fn knowledge(&self, name: &PackageName, version: &Version) -> Result<Knowledge> {
        let key = (name.clone(), version.clone());
        if let Some(known) = held(&self.knowledge).get(&key) {
            return Ok(known.clone());
        }
        let known = match self.candidate(name, version)? {
            Candidate::Base => Knowledge::Known(self.base.description(name)),
            Candidate::Step => Knowledge::Known(Metadata::default()),
            Candidate::File(offer) => self.examine(&offer).unwrap_or_else(|error| {
                Knowledge::Failed(Problem {
                    exit_code: 1,
                    ..Problem::of(&error.context(format!("cannot read {}", offer.file_name)))
                })
            }),
        };
        Ok(held(&self.knowledge).entry(key).or_insert(known).clone())
    }

    fn examine(&self, offer: &PackageFile) -> Result<Knowledge> {
        let machine = self.indexes.machine;
        if let (Listing::Project(_), Some((_, metadata))) = (&offer.listing, self.in_sources.get(&offer.parsed.name)) {
            return Ok(Knowledge::Known(metadata.clone()));
        }
        if !offer.parsed.is_wheel() {
            let sdist =
                Sdist::of_archive(machine.store, &offer.parsed.name, &offer.fetch(machine)?.digest, &offer.file_name)?;
            let other =
                sdist.version().filter(|it| it.clone().without_local() != offer.parsed.version.clone().without_local());
            let other = other.map(|version| Knowledge::Unusable(format!("holds version {version}")));
            let known = sdist
                .placeholder()
                .map(Knowledge::Placeholder)
                .or(other)
                .or_else(|| sdist.fixed_metadata().map(Knowledge::Known));
            return Ok(known.unwrap_or(Knowledge::NeedsBackend));
        }
        python::metadata_of(machine, offer).map(Knowledge::Known)
    }

    fn metadata_text(&self, name: &PackageName, version: &Version) -> Result<String> {
        let mut text = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
        let Knowledge::Known(metadata) = self.knowledge(name, version)? else { return Ok(text) };
        if let Some(needs) = self.other_python(metadata.requires_python.as_deref()) {
            writeln!(text, "Requires-Dist: {IMAGE_PYTHON}{needs}")?;
        }
        let extras: Vec<_> = metadata.extra_names().collect();
        for extra in &extras {
            writeln!(text, "Provides-Extra: {extra}")?;
        }
        let mut needs: Vec<_> = metadata.requirements().map(|it| overridden(&it, &self.overrides)).collect();
        if self.follows_versions {
            self.inputs.project.scoped.apply(name, version, &mut needs);
        }
        for requirement in needs.iter().filter(|requirement| !self.is_excluded(&requirement.name)) {
            if requirement.applies(&self.inventory.markers, &[]) {
                writeln!(text, "Requires-Dist: {}", requirement.bare())?;
                continue;
            }
            for extra in
                extras.iter().filter(|extra| requirement.applies(&self.inventory.markers, std::slice::from_ref(extra)))
            {
                writeln!(text, "Requires-Dist: {} ; extra == '{extra}'", requirement.bare())?;
            }
        }
        Ok(text)
    }
}
