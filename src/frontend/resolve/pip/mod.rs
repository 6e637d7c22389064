//! Locks `[pip]` against what the image already has.

mod base;
mod catalog;
mod explain;
mod offers;
mod prereleases;
mod project_lock;
mod recipes;
mod solution;
mod solver;
mod tools;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result, bail};

use super::{Locker, sources};
use crate::documents::lockfile::{Lock, Recipe};
use crate::documents::manifest::{Pip, PipInputs, PythonGlob};
use crate::execute::Assembly;
use crate::machine::Machine;
use crate::machine::sandbox::require_runnable;
use crate::packages::python::index::{Indexes, Listing, PackageFile};
use crate::packages::python::requirements_file::Line;
use crate::packages::python::uv::Question;
use crate::packages::python::{Inventory, Link, Metadata, PackageName, Pin, Plan, Project, Unmet, configured};
use crate::packages::source::Place;
use crate::platform::files;
use crate::platform::store::Blob;
use crate::report::Problem;
use crate::text;
use base::BasePackages;
use catalog::{Candidate, Catalog};
use solution::{Versions, reasons};
use solver::Solver;

pub struct Resolved {
    pub plan: Plan,
    pub recipes: Vec<Recipe>,
    /// For each step, in order.
    pub step_tools: Vec<Vec<Pin>>,
}

/// What the image's packages and every set of tools are chosen against.
#[derive(Clone, Copy)]
struct Context<'a> {
    locker: &'a Locker<'a>,
    assembly: &'a Assembly<'a>,
    /// As far as it has got.
    lock: &'a Lock,
    previous: Option<&'a Lock>,
    indexes: &'a Indexes<'a>,
    inventory: &'a Inventory,
    base: &'a BasePackages<'a>,
    inputs: &'a PipInputs,
    /// The projects in sources that the requirements name.
    projects: &'a BTreeMap<PackageName, (PackageFile, Metadata)>,
}

pub fn resolve(
    locker: &Locker,
    assembly: &Assembly,
    lock: &Lock,
    previous: Option<&Lock>,
    inputs: PipInputs,
) -> Result<Resolved> {
    require_runnable(lock.platform())?;
    let (machine, wishes) = (locker.machine, &locker.manifest.sections.pip);
    let inventory = &Inventory::of(machine, &assembly.image, wishes.interpreter())?;
    inventory.require_importable(machine, &assembly.image)?;
    project_lock::require_environment(&inputs.project, inventory)?;
    warn_of_unused_indexes(machine, wishes, &inputs);
    let (base, indexes, mut projects) =
        (&BasePackages::new(wishes, inventory), &assembly.fetcher.indexes, BTreeMap::new());
    let (none_yet, inputs) = (&BTreeMap::new(), &inputs);
    let context = Context { locker, assembly, lock, previous, indexes, inventory, base, inputs, projects: none_yet };
    let mut named = inputs.clone();
    for requirement in
        named.lines_mut().map(|line| &mut line.requirement).filter(|wanted| wanted.applies(&inventory.markers, &[]))
    {
        let Some(Project::Place(place)) = &requirement.project else { continue };
        let found = Context { projects: &projects, ..context }.project(&requirement.name, place);
        let (offer, metadata) = found.with_context(|| format!("cannot tell what {place} is"))?;
        if offer.parsed.name != requirement.name && !requirement.is_guessed {
            bail!(Problem::usage(format!("{place} is the package {}, not {}", offer.parsed.name, requirement.name)));
        }
        requirement.name = offer.parsed.name.clone();
        projects.insert(requirement.name.clone(), (offer, metadata));
    }
    Context { inputs: &named, projects: &projects, ..context }.resolve()
}

/// Searching them unasked would make a lock depend on the machine.
fn warn_of_unused_indexes(machine: &Machine, wishes: &Pip, inputs: &PipInputs) {
    let options = &inputs.requirements;
    if options.no_index || options.index.is_some() || machine.settings.index.is_some() {
        return;
    }
    let used: Vec<_> = wishes
        .extra_index
        .iter()
        .map(|index| Link::Url(index.url.clone()))
        .chain(options.extra_indexes.clone())
        .collect();
    for url in configured::extra_indexes(machine.store) {
        if used.iter().all(|other| other.to_string().trim_end_matches('/') != url.as_folder()) {
            tracing::warn!(
                "this machine's pip or uv also searches {url}, which mlimg does not. To take packages from it, add:\n\
                 [[pip.extra-index]]\nurl = \"{url}\"\npackages = [\"NAME\"]"
            );
        }
    }
}

impl<'a> Context<'a> {
    fn earlier_pins(&self) -> impl Iterator<Item = &'a Pin> {
        let pins = self.previous.iter().flat_map(|lock| &lock.pip).flat_map(|plan| &plan.packages);
        pins.filter(|pin| !self.locker.upgrade.frees(pin.name.as_ref()))
    }

    fn earlier_versions(&self) -> Versions {
        self.earlier_pins().map(|pin| (pin.name.clone(), pin.version.clone())).collect()
    }

    /// With no lines of its own yet.
    fn catalog(&self) -> Catalog<'a> {
        let Self { indexes, inputs, inventory, base, projects: in_sources, .. } = *self;
        let (overrides, lines, earlier, provided, projects, knowledge, follows_versions, excluded) = Default::default();
        let wishes = &self.locker.manifest.sections.pip;
        Catalog {
            indexes,
            wishes,
            inputs,
            inventory,
            base,
            in_sources,
            overrides,
            lines,
            earlier,
            provided,
            projects,
            lookups: Default::default(),
            knowledge,
            follows_versions,
            excluded,
        }
    }

    fn resolve(&'a self) -> Result<Resolved> {
        let (Self { inputs, inventory, base, .. }, sections) = (*self, &self.locker.manifest.sections);
        let [mut early, mut late, constraints, overrides] =
            [&inputs.requirements.wanted, &inputs.late, &inputs.requirements.constraints, &inputs.overrides].map(
                |lines| {
                    lines.iter().filter(|line| line.requirement.applies(&inventory.markers, &[])).collect::<Vec<_>>()
                },
            );
        // As in uv, an override that is for other machines leaves its package out.
        let is_dropped = |name: &&PackageName| overrides.iter().all(|line| line.requirement.name != **name);
        let dropped = inputs
            .overrides
            .iter()
            .map(|line| &line.requirement.name)
            .filter(is_dropped)
            .chain(&inputs.project.excluded);
        let is_asked_for = |name: &&PackageName| {
            early.iter().chain(&late).any(|line| line.origin == Line::MANIFEST && line.requirement.name == **name)
        };
        let dropped = dropped.filter(|name| !is_asked_for(name)).map(|name| name.as_ref().parse());
        let excluded =
            sections.pip.exclude.iter().cloned().map(Ok).chain(dropped).collect::<Result<Vec<PythonGlob>, _>>()?;
        for lines in [&mut early, &mut late] {
            lines.retain(|line| !excluded.iter().any(|glob| glob.matches(line.requirement.name.as_ref())));
        }
        let roots = [early.as_slice(), &late].concat();
        let provided: Vec<_> = sections.steps.iter().flat_map(|step| step.provides.clone()).collect();
        if let Some(stated) = provided.iter().find(|stated| base.is_protected(&stated.name)) {
            let problem = Problem::failed(format!("a step's {stated} would replace the base's own build"));
            bail!(problem.hint(format!("if that is meant, add `replace = [\"{}\"]` to [pip]", stated.name)));
        }
        let has_wheels = sections.steps.iter().any(|step| !step.wheels.is_empty());
        let overridden =
            overrides.iter().filter(|_| has_wheels).map(|line| line.requirement.name.clone()).collect::<BTreeSet<_>>();
        let (lines, earlier) =
            ([roots.as_slice(), &constraints].concat(), self.earlier_pins().map(|pin| pin.sha256).collect());
        let catalog =
            Catalog { overrides, lines, earlier, provided, follows_versions: true, excluded, ..self.catalog() };
        let solve = |catalog: Catalog<'a>, roots: Vec<&'a Line>, preferred: Versions| {
            let question = Question {
                preferred: base.versions().chain(preferred).collect(),
                ..catalog.question(&roots, &constraints)
            };
            let solver = Solver { context: self, catalog, roots, question, depth: 0 };
            solver.solve().map(|solution| (solver, solution))
        };
        // What the steps see is chosen first, so that late packages leave it alone if they can.
        let (mut catalog, mut for_steps) = (catalog, None);
        if !sections.steps.is_empty() && !late.is_empty() {
            let mut preferred = self.earlier_versions();
            // A late pin that replaces the base's package is to stay late.
            for pin in self.earlier_pins().filter(|pin| pin.late && pin.replaces.is_some()) {
                preferred.remove(&pin.name);
            }
            let (solver, solution) = solve(catalog, early.clone(), preferred)?;
            (catalog, for_steps) = (solver.catalog, Some(solution::versions(&solution)));
        }
        let preferred = self.earlier_versions().into_iter().chain(for_steps.clone().unwrap_or_default()).collect();
        let (solver, solution) = solve(catalog, roots, preferred)?;
        let chosen = solution::versions(&solution);
        if let Some((name, _)) = for_steps.iter().flatten().find(|(name, version)| chosen.get(*name) != Some(*version))
        {
            tracing::warn!(
                "the late packages need another {name} than the others would get, so the steps see their choice"
            );
            for_steps = None;
        }
        solution::warn_of_unknown_extras(&solution, &solver.roots);
        for prerelease in prereleases::chosen(&solver.catalog, &solution, &solver.roots)? {
            prerelease.permission.iter().for_each(|permission| tracing::info!("{permission}"));
        }

        let (all, of_early) =
            (reasons(&solution, &solver.roots, &inventory.markers), reasons(&solution, &early, &inventory.markers));
        let (mut packages, mut undated) = (Vec::new(), Vec::new());
        for (chosen, offer) in solution::files(&solution) {
            let name = &offer.parsed.name;
            packages.push(Pin {
                replaces: base.staying.get(name).or(base.removed.get(name)).map(|installed| installed.version()),
                late: matches!(&offer.listing, Listing::Project(Place::Source(source, _)) if self.lock.sources[source].own_code) || for_steps.as_ref().map_or(all.contains_key(name) && !of_early.contains_key(name), |seen| !seen.contains_key(name)),
                required_by: all.get(name).into_iter().flat_map(|reason| reason.required_by.clone()).collect(),
                allowed: all.get(name).map(|reason| text::join(&reason.wishes, " ")).filter(|wishes| !wishes.is_empty()),
                license: chosen.metadata.licences.clone(),
..self.pin(offer)?
            });
            if sections.pip.exclude_newer.is_some()
                && offer.uploaded.is_none()
                && !matches!(offer.listing, Listing::Project(_))
            {
                undated.push(name.clone());
            }
        }
        if !undated.is_empty() {
            tracing::warn!(
                "`exclude-newer` was not applied to these, whose files have no date: {}",
                text::join(&undated, ", ")
            );
        }
        project_lock::require_complete(&solver.catalog, &packages)?;
        project_lock::say_what_is_held_back(&solver.catalog, &packages, self.locker.upgrade)?;
        base::warn_of_pip_constraints(self.locker.machine.store, self.assembly, &packages)?;

        let mut recipes = Vec::new();
        for ((_, offer), pin) in solution::files(&solution).zip(&packages).filter(|(_, pin)| !pin.is_wheel()) {
            // What is below the steps must not depend on what is above them.
            let seen = packages
                .iter()
                .filter(|other| pin.late || !other.late)
                .map(|pin| (pin.name.clone(), pin.version.clone()));
            recipes.extend(
                self.recipes(offer, &seen.collect(), 0)
                    .with_context(|| format!("cannot prepare the build of {}", offer.file_name))?,
            );
        }
        let step_tools = self.step_tools(
            &sections.steps,
            &packages.iter().filter(|pin| !pin.late).collect::<Vec<_>>(),
            &mut recipes,
        )?;
        recipes.sort_by_key(|recipe| (recipe.package.clone(), recipe.sha256));
        recipes.dedup_by_key(|recipe| (recipe.package.clone(), recipe.sha256));
        for name in sections.pip.build.keys().filter(|name| !recipes.iter().any(|recipe| recipe.package == **name)) {
            tracing::warn!("[pip.build.{name}] has no effect, because no {name} is built from source");
        }

        let tolerated: BTreeSet<_> = solver.unmet(&solution).iter().map(Unmet::key).collect();
        let kept = solution.iter().filter(|(_, chosen)| matches!(chosen.candidate, Candidate::Base));
        let is_back = |name: &PackageName| {
            packages.iter().any(|pin| pin.name == *name)
                || solver.catalog.provided.iter().any(|stated| stated.name == *name)
        };
        let removed = base.removed.iter().filter(|(name, _)| !is_back(name));
        let is_built = |name: &PackageName| {
            recipes.iter().any(|recipe| recipe.package == *name)
                || solver.catalog.provided.iter().any(|stated| stated.name == *name)
        };
        let asked =
            solver.roots.iter().map(|line| &line.requirement).filter(|it| !it.extras.is_empty() && is_built(&it.name));
        let asked = asked.map(|it| format!("{}[{}]", it.name, text::join(&it.extras, ",")));
        let plan = Plan {
            extras: asked.collect(),
            excluded: solver.catalog.excluded.iter().map(ToString::to_string).collect(),
            bytecode: sections.pip.bytecode.unwrap_or(true),
            prefer: sections.pip.prefer.clone(),
            stray: BTreeMap::new(),
            tolerated: tolerated.into_iter().collect(),
            overridden: overridden.into_iter().collect(),
            undated,
            python: inventory.scheme.clone(),
            kept: kept.map(|(name, chosen)| (name.clone(), chosen.version.clone())).collect(),
            removed: removed.map(|(name, installed)| (name.clone(), installed.version())).collect(),
            packages,
        };
        Ok(Resolved { plan, recipes, step_tools })
    }

    /// The file, and where it is to be found again.
    fn pin(&self, offer: &PackageFile) -> Result<Pin> {
        let Locker { machine, folder, .. } = self.locker;
        let (digest, size) = offer.sha256.zip(offer.size).context("the solver has left a file without its hash")?;
        let mut pin = Pin::new(&offer.parsed, &offer.file_name, Blob { digest, size });
        match (&offer.link, &offer.listing) {
            (_, Listing::Project(place)) => (pin.source, pin.file) = (Some(place.clone()), String::new()),
            (Link::Path(local), _) => match sources::place_of(machine.store, local) {
                Some(place) => pin.source = Some(place),
                None => pin.path = Some(files::relative_to(folder, &files::folder_of(local))?.join(&offer.file_name)),
            },
            (_, Listing::Default) => {}
            (_, Listing::Index(address)) => pin.index = Some(address.clone()),
            (_, Listing::Links(Link::Url(page))) => pin.find_links = Some(page.clone()),
            (Link::Url(address), _) => pin.url = Some(address.clone()),
        }
        Ok(pin)
    }
}
