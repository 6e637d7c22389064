//! Asks uv until every package that it picks is known, and none of the base's is broken.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::catalog::{Candidate, Catalog, Knowledge};
use super::solution::{Chosen, Solution, files, reasons, versions};
use super::{explain, prereleases};
use crate::packages::python::index::{Listing, PackageFile};
use crate::packages::python::requirements_file::Line;
use crate::packages::python::uv::{self, Answer, Question};
use crate::packages::python::{self, Metadata, Outline, PackageName, Unmet};
use crate::platform::http::loopback;
use crate::platform::store::PARALLEL_TRANSFERS;
use crate::platform::{held, parallel};
use crate::report::{Problem, progress::Task};

pub struct Solver<'a> {
    pub context: &'a super::Context<'a>,
    pub catalog: Catalog<'a>,
    pub roots: Vec<&'a Line>,
    pub question: Question,
    /// 0 for the image's packages, 1 for their tools and those of steps, 2 for the tools' tools.
    pub depth: usize,
}

impl Solver<'_> {
    /// The files of the result have their hash and size filled in.
    pub fn solve(&self) -> Result<Solution> {
        let (mut question, mut broken) = (self.question.clone(), Vec::new());
        let mut exact = question.preferred.clone();
        loop {
            let task = Task::start("Resolving Python packages", None);
            let store = self.catalog.indexes.machine.store;
            let (answer, failure) = loopback::serve(
                |path| self.catalog.answer(path, &exact),
                |index| {
                    std::thread::scope(|scope| {
                        scope.spawn(|| self.look_ahead());
                        Ok(uv::solve(store, index, &question))
                    })
                },
            )?;
            drop(task);
            let versions = match (failure, answer) {
                (Some(error), _) | (_, Err(error)) => return Err(error),
                (_, Ok(Answer::Conflict(account))) if account.contains('+') && !exact.is_empty() => {
                    // A local variant may be just what is required.
                    exact.clear();
                    continue;
                }
                (_, Ok(Answer::Conflict(account))) if broken.is_empty() => {
                    bail!(explain::conflict(&self.catalog, &account))
                }
                (_, Ok(Answer::Conflict(_))) => bail!(explain::broken(&broken)),
                (_, Ok(Answer::Versions(versions))) => versions,
            };
            let mut solution = Solution::new();
            for (name, version) in versions {
                let metadata = if let Knowledge::Known(metadata) = self.catalog.knowledge(&name, &version)? {
                    metadata
                } else {
                    Metadata::default()
                };
                solution.insert(
                    name.clone(),
                    Chosen { candidate: self.catalog.candidate(&name, &version)?, version, metadata },
                );
            }
            if self.learn(&solution)? || self.hide_unasked_prereleases(&solution)? {
                continue;
            }
            // Another choice may leave the base whole, so its needs become constraints.
            let newly_broken = self.newly_broken(&solution);
            if let Some(first) = newly_broken.first() {
                if first.found.is_none() || broken.iter().any(|known: &Unmet| known.key() == first.key()) {
                    bail!(explain::broken(&newly_broken));
                }
                question.constraints.extend(
                    newly_broken
                        .iter()
                        .map(|unmet| format!("{}{}", unmet.requirement.name, unmet.requirement.versions)),
                );
                broken.extend(newly_broken);
            } else if self.identify(&mut solution)? {
                return Ok(solution);
            }
        }
    }

    /// While uv starts, gets what it will ask for first. A failure here is met again when uv asks, and is reported then.
    fn look_ahead(&self) {
        let look_up = |line: &&Line| {
            let name = &line.requirement.name;
            self.catalog.project(name)?;
            if let Some(version) = self.question.preferred.get(name).filter(|it| line.requirement.allows(it)) {
                self.catalog.knowledge(name, version).ok();
            }
            Ok(())
        };
        parallel::map(PARALLEL_TRANSFERS, &self.roots, look_up).ok();
    }

    /// What `pip check` would say of the image with this solution in it.
    pub fn unmet(&self, solution: &Solution) -> Vec<Unmet> {
        let staying = self
            .catalog
            .base
            .staying
            .iter()
            .map(|(name, installed)| (name.clone(), (installed.version(), &installed.metadata)));
        let added = files(solution)
            .map(|(chosen, offer)| (offer.parsed.name.clone(), (chosen.version.clone(), &chosen.metadata)));
        let unknown = Metadata::default();
        let built =
            self.catalog.provided.iter().map(|stated| (stated.name.clone(), (stated.version.clone(), &unknown)));
        python::unmet(&staying.chain(added).chain(built).collect(), &self.catalog.inventory.markers)
    }

    /// Returns whether there were any.
    fn hide_unasked_prereleases(&self, solution: &Solution) -> Result<bool> {
        let mut unasked = prereleases::chosen(&self.catalog, solution, &self.roots)?;
        unasked.retain(|prerelease| prerelease.permission.is_none());
        unasked.iter().try_for_each(|prerelease| self.catalog.hide_prereleases(prerelease.name))?;
        Ok(!unasked.is_empty())
    }

    fn newly_broken(&self, solution: &Solution) -> Vec<Unmet> {
        let is_overridden =
            |unmet: &Unmet| self.catalog.overrides.iter().any(|line| line.requirement.name == unmet.requirement.name);
        let mut unmet = if self.depth > 0 { Vec::new() } else { self.unmet(solution) };
        // uv has seen to the packages that it added.
        let is_added = |name: &PackageName| files(solution).any(|(_, offer)| offer.parsed.name == *name);
        unmet.retain(|unmet| !is_added(&unmet.package) && !self.catalog.base.tolerates(unmet) && !is_overridden(unmet));
        unmet
    }

    /// Refuses the chosen files that are unusable, and runs the backends that must be asked.
    /// Returns whether there is anything new for uv to know.
    fn learn(&self, solution: &Solution) -> Result<bool> {
        let reasons = reasons(solution, &self.roots, &self.catalog.inventory.markers);
        let (mut unknown, mut has_passed_over) = (Vec::new(), false);
        for (chosen, offer) in files(solution) {
            let reason = reasons.get(&offer.parsed.name);
            let chain = reason.map_or("an override", |reason| &reason.chain);
            let name = &offer.parsed.name;
            let is_stated = self.roots.iter().chain(&self.catalog.overrides).any(|line| line.requirement.name == *name)
                || matches!(offer.listing, Listing::Direct | Listing::Project(_));
            // Taking that name from an index instead could bring a stranger's package.
            if let Some(link) = reason.and_then(|reason| reason.wants_link.as_ref()).filter(|_| !is_stated) {
                let problem = Problem::failed(format!("a package requires {name} from {link}\nrequired by: {chain}"));
                bail!(
                    problem.hint(format!(
                        "name a wheel of it, or just \"{name}\" for the index's, in `packages` in [pip]"
                    ))
                );
            }
            if !is_stated && self.depth == 0 && self.catalog.base.must_stay_out(name) {
                let problem = Problem::failed(format!(
                    "{name} is in `remove`, but would be installed again\nrequired by: {chain}"
                ));
                bail!(problem.hint("take it out of `remove`, or add it to `replace` to have it installed anew"));
            }
            let invalid =
                chosen.metadata.invalid_requirement().map(|invalid| format!("has the invalid requirement `{invalid}`"));
            match invalid
                .map_or_else(|| self.catalog.knowledge(name, &chosen.version), |why| Ok(Knowledge::Unusable(why)))?
            {
                Knowledge::Unusable(why) if self.catalog.pass_over(name, &chosen.version)? => {
                    tracing::warn!("{} is passed over, as it {why}", offer.file_name);
                    has_passed_over = true;
                }
                Knowledge::Unusable(why) => {
                    let problem = Problem::failed(format!("{} {why}\nrequired by: {chain}", offer.file_name));
                    bail!(problem.hint(format!("ask for another version of {name}")));
                }
                Knowledge::Placeholder(kind) => bail!(explain::placeholder(offer, &kind, chain)),
                Knowledge::Failed(problem) => {
                    bail!(Problem { message: format!("{}\nrequired by: {chain}", problem.message), ..problem })
                }
                Knowledge::NeedsBackend => unknown.push((offer, chain)),
                Knowledge::Known(_) => {}
            }
        }
        for (offer, chain) in &unknown {
            let metadata = self
                .context
                .metadata(offer, &versions(solution), self.depth)
                .with_context(|| format!("cannot tell what {} ({chain}) requires", offer.file_name))?;
            self.correct(offer, Metadata::parse(&metadata));
        }
        Ok(has_passed_over || !unknown.is_empty())
    }

    fn correct(&self, offer: &PackageFile, metadata: Metadata) {
        held(&self.catalog.knowledge)
            .insert((offer.parsed.name.clone(), offer.parsed.version.clone()), Knowledge::Known(metadata));
    }

    /// Returns whether each wheel's own metadata is what its index had said.
    fn identify(&self, solution: &mut Solution) -> Result<bool> {
        let machine = self.catalog.indexes.machine;
        let wanted: Vec<_> = files(solution).collect();
        let fetched = parallel::map(PARALLEL_TRANSFERS, &wanted, |(chosen, offer)| {
            let outline = offer.parsed.is_wheel().then(|| Outline::of_offer(machine, offer)).transpose()?;
            let blob = outline.as_ref().map_or_else(|| offer.fetch(machine), |(blob, _)| Ok(*blob))?;
            let own = outline.map(|(_, outline)| Metadata::of_wheel(&outline.parts.metadata, &offer.parsed));
            let own = own.transpose().with_context(|| format!("{} is not a valid wheel", offer.file_name))?;
            let differs = own.filter(|own| *own != chosen.metadata).map(|own| self.correct(offer, own));
            Ok((offer.parsed.name.clone(), (blob, differs.is_none())))
        })?;
        let fetched = BTreeMap::from_iter(fetched);
        for (name, chosen) in solution {
            if let (Candidate::File(offer), Some((blob, _))) = (&mut chosen.candidate, fetched.get(name)) {
                (offer.sha256, offer.size) = (Some(blob.digest), Some(blob.size));
            }
        }
        Ok(fetched.values().all(|(_, agrees)| *agrees))
    }
}
