//! Which files of a package the catalog offers: where they are looked for, and what rules one out.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::catalog::{Candidate, Catalog, IMAGE_PYTHON, Project};
use crate::packages::python::index::{Listing, PackageFile};
use crate::packages::python::project::Locked;
use crate::packages::python::requirements_file::Line;
use crate::packages::python::{Outline, PackageName, Version, fields, sdist};
use crate::report::Problem;
use crate::text;

impl Catalog<'_> {
    pub(super) fn gather(&self, name: &PackageName) -> Result<Project> {
        let only = |version: &Version, candidate| Project {
            versions: [(version.clone(), candidate)].into(),
            ..Project::default()
        };
        if name.as_ref() == IMAGE_PYTHON {
            return Ok(only(&self.inventory.scheme.version, Candidate::Base));
        }
        if let Some(stated) = self.provided.iter().find(|stated| stated.name == *name) {
            return Ok(only(&stated.version, Candidate::Step));
        }
        let is_of_name = |line: &&&Line| line.requirement.name == *name;
        let overrides: Vec<_> = self.overrides.iter().filter(is_of_name).collect();
        let has_file =
            overrides.iter().any(|line| line.requirement.link.is_some() || line.requirement.project.is_some());
        let lines = if has_file { overrides } else { self.lines.iter().filter(is_of_name).collect() };
        let named = self.named(name, &lines)?;
        let locked = if self.follows_versions && named.is_none() { self.locked(name) } else { Vec::new() };
        let allows = |version: &Version| {
            locked.is_empty() || locked.iter().any(|it| it.version.iter().all(|own| own == version))
        };
        let mut offers = match (&named, self.base.version(name).filter(|_| self.base.is_protected(name))) {
            (Some(offer), Some(_)) => bail!(
                Problem::failed(format!("{} would replace the base's own build", offer.file_name))
                    .hint(format!("if that is meant, add `replace = [\"{name}\"]` to [pip]"))
            ),
            (Some(offer), None) => vec![offer.clone()],
            (None, Some(own)) if !allows(&own) => bail!(
                Problem::failed(format!("{}, but the base's {name} {own} is protected", self.describe_locked(name).unwrap_or_default()))
                    .hint(format!("in [pip], `override = [\"{name}\"]` keeps the base's, and `replace = [\"{name}\"]` takes the lock's"))
            ),
            (None, Some(_)) => Vec::new(),
            (None, None) => self.search(name)?,
        };
        let hashes: Vec<_> = lines.iter().flat_map(|line| &line.hashes).collect();
        let mut project = Project::default();
        // The sort is stable, so among equal files the earlier listing wins.
        offers.sort_by_cached_key(|offer| {
            (!self.was_locked(offer), offer.is_yanked, !offer.parsed.is_wheel(), self.inventory.abi.rank(&offer.parsed))
        });
        for mut offer in offers {
            let mut objection = self.objection(&offer);
            if objection.is_none()
                && !hashes.is_empty()
                && lines.iter().all(|line| line.requirement.allows(&offer.parsed.version))
            {
                let digest =
                    offer.sha256.map_or_else(|| offer.fetch(self.indexes.machine).map(|blob| blob.digest), Ok)?;
                offer.sha256 = Some(digest);
                objection =
                    (!hashes.contains(&&digest)).then(|| "have none of the hashes that the requirements state".into());
            }
            match objection {
                Some(reason) => *project.passed_over.entry(reason).or_default() += 1,
                None => {
                    project.versions.entry(offer.parsed.version.clone()).or_insert(Candidate::File(offer.into()));
                }
            }
        }
        if let Some(version) = self.base.version(name).filter(|version| named.is_none() && allows(version)) {
            project.versions.remove(&version);
            project.versions.insert(version, Candidate::Base);
        }
        Ok(project)
    }

    /// The very file or project that one of `lines` names.
    fn named(&self, name: &PackageName, lines: &[&&Line]) -> Result<Option<PackageFile>> {
        if let Some((offer, _)) =
            self.in_sources.get(name).filter(|_| lines.iter().any(|line| line.requirement.project.is_some()))
        {
            return Ok(Some(offer.clone()));
        }
        let links = lines.iter().filter_map(|line| line.requirement.link.as_ref());
        let links: BTreeMap<_, _> = links.map(|link| (link.file_name(), link)).collect();
        if links.len() > 1 {
            bail!(
                Problem::usage(format!("several files are named for it: {}", text::join(links.keys(), ", ")))
                    .hint("name only one")
            );
        }
        let Some(mut offer) = links.into_values().find_map(|link| PackageFile::new(link.clone(), Listing::Direct))
        else {
            return Ok(None);
        };
        // Other packages may ask for a local version that only its metadata has.
        if offer.parsed.is_wheel() && !offer.parsed.version.is_local() {
            let (_, outline) = Outline::of_offer(self.indexes.machine, &offer)?;
            let stated = fields(&outline.parts.metadata, "Version").pop();
            let stated = stated.and_then(|text| text.parse::<Version>().ok());
            offer.parsed.version = stated
                .filter(|it| it.is_local() && it.clone().without_local() == offer.parsed.version)
                .unwrap_or(offer.parsed.version);
        }
        Ok(Some(offer))
    }

    fn locked(&self, name: &PackageName) -> Vec<&Locked> {
        let of_name = self.inputs.project.locked.iter().filter(|locked| locked.requirement.name == *name);
        of_name.filter(|locked| locked.requirement.applies(&self.inventory.markers, &[])).collect()
    }

    /// Such as `uv.lock has torch 2.6.0`.
    pub(super) fn describe_locked(&self, name: &PackageName) -> Option<String> {
        let versions: Vec<_> = self.locked(name).into_iter().filter_map(|locked| locked.version.as_ref()).collect();
        let file =
            self.inputs.project.lock.as_ref().filter(|_| self.follows_versions && !versions.is_empty())?.file_name()?;
        Some(format!("{} has {name} {}", file.display(), text::join(versions, " or ")))
    }

    /// The newest release of `name`, if the project's lock keeps it at an older one.
    pub(super) fn held_back(&self, name: &PackageName) -> Result<Option<Version>> {
        let locked = self.locked(name);
        let Some(held) = locked.iter().filter_map(|locked| locked.version.as_ref()).max() else { return Ok(None) };
        let offers = match locked.iter().find_map(|locked| locked.index.as_ref()) {
            Some(listing) => self.indexes.files(listing, name)?,
            None => self.usual_files(name)?,
        };
        let usable = offers.iter().filter(|offer| !offer.is_yanked && self.objection(offer).is_none());
        let releases = usable.map(|offer| &offer.parsed.version).filter(|version| !version.any_prerelease());
        Ok(releases.max().filter(|newest| (*newest).clone().without_local() > *held).cloned())
    }

    fn search(&self, name: &PackageName) -> Result<Vec<PackageFile>> {
        let locked = self.locked(name);
        let accepted = |offers: &[PackageFile]| -> Vec<_> {
            offers.iter().filter_map(|offer| locked.iter().find_map(|locked| locked.accept(offer))).collect()
        };
        let is_bound = |index: &&crate::documents::manifest::ExtraIndex| {
            index.packages.iter().any(|glob| glob.matches(name.as_ref()))
        };
        let bound = self.wishes.extra_index.iter().find(is_bound).map(|index| Listing::Index(index.url.clone()));
        let mut offers = match bound.or_else(|| locked.iter().find_map(|locked| locked.index.clone())) {
            Some(listing) => self.indexes.files(&listing, name)?,
            None => self.usual_files(name)?,
        };
        for listing in locked.iter().flat_map(|locked| &locked.fallbacks) {
            if accepted(&offers).iter().all(|offer| self.objection(offer).is_some())
                || matches!(listing, Listing::File(_))
            {
                offers.append(&mut self.indexes.files(listing, name)?);
            }
        }
        Ok(if locked.is_empty() || !self.follows_versions { offers } else { accepted(&offers) })
    }

    fn usual_files(&self, name: &PackageName) -> Result<Vec<PackageFile>> {
        let (options, project, mut offers) = (&self.inputs.requirements, &self.inputs.project, Vec::new());
        let mut indexes = vec![options.index.clone().map_or(Listing::Default, Listing::index)];
        indexes.extend(options.extra_indexes.iter().cloned().map(Listing::index));
        indexes.retain(|_| !options.no_index);
        for listing in &project.first_indexes {
            offers = self.indexes.files(listing, name)?;
            if !offers.is_empty() {
                indexes.clear();
                break;
            }
        }
        let links = options.find_links.iter().cloned().map(Listing::Links);
        for listing in links.chain(project.other_indexes.clone()).chain(indexes) {
            offers.append(&mut self.indexes.files(&listing, name)?);
        }
        Ok(offers)
    }

    fn objection(&self, offer: &PackageFile) -> Option<String> {
        let (options, python, name) = (&self.inputs.requirements, &self.inventory.scheme.version, &offer.parsed.name);
        let (is_wheel, abi) = (offer.parsed.is_wheel(), &self.inventory.abi);
        // A retired package is looked at whatever its Python, so that the error can say what it is.
        let is_for_other_python =
            self.other_python(offer.requires_python.as_deref()).is_some() && sdist::successor(name).is_none();
        if is_for_other_python || (is_wheel && abi.rank(&offer.parsed).is_none()) {
            Some(format!("are not for Python {python} on {}, with glibc 2.{}", abi.machine, abi.glibc_minor))
        } else if offer.uploaded.zip(self.wishes.exclude_newer).is_some_and(|(uploaded, cutoff)| uploaded > cutoff.0) {
            Some("are newer than `exclude-newer`".into())
        } else if options.must_be_wheel(name) == Some(!is_wheel) {
            Some("are ruled out by --only-binary or --no-binary".into())
        } else {
            None
        }
    }
}
