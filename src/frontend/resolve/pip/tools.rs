//! Chooses Python packages that stay out of the image: the tools of source builds and of steps.

use anyhow::{Context as _, Result};

use super::Context;
use super::catalog::Catalog;
use super::solution::{self, Versions};
use super::solver::Solver;
use crate::documents::lockfile::Recipe;
use crate::documents::manifest::{Provided, Step};
use crate::packages::python::requirements_file::Line;
use crate::packages::python::uv::Question;
use crate::packages::python::{PackageName, Pin, Requirement};

/// A tool may come as source, but its own tools may not.
const DEEPEST: usize = 2;

/// One set of tools to choose.
#[derive(Default)]
pub struct Request<'a> {
    /// Who needs them, for messages and the lock.
    pub user: String,
    pub wanted: Vec<Requirement>,
    pub constraints: Vec<Requirement>,
    pub overrides: Vec<Requirement>,
    /// The image's lines that name a file or a project.
    pub named: Vec<&'a Line>,
    pub provided: Vec<Provided>,
    pub earlier: &'a [Pin],
    /// The versions to take where they will do, and not the newest.
    pub preferred: Versions,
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
                preferred: self.base.versions().chain(image.clone()).collect(),
                ..Request::default()
            };
            let (mut pins, theirs) = self.tools(request, &image, 1)?;
            pins.retain(|tool| !early.iter().any(|pin| (&pin.name, pin.sha256) == (&tool.name, tool.sha256)));
            recipes.extend(theirs);
            all.push(pins);
        }
        Ok(all)
    }

    pub(super) fn named(&self, is_wanted: impl Fn(&PackageName) -> bool) -> Vec<&Line> {
        let lines = self
            .inputs
            .requirements
            .wanted
            .iter()
            .chain(&self.inputs.late)
            .chain(&self.inputs.requirements.constraints);
        let is_named = |line: &Line| line.requirement.link.is_some() || line.requirement.project.is_some();
        lines
            .filter(|line| {
                is_named(line)
                    && is_wanted(&line.requirement.name)
                    && line.requirement.applies(&self.inventory.markers, &[])
            })
            .collect()
    }

    /// Pins for the tools that the base does not have, and recipes for those that are not wheels.
    pub(super) fn tools(&self, request: Request, image: &Versions, depth: usize) -> Result<(Vec<Pin>, Vec<Recipe>)> {
        let lines = |requirements: Vec<Requirement>| -> Vec<Line> {
            let applying =
                requirements.into_iter().filter(|requirement| requirement.applies(&self.inventory.markers, &[]));
            applying.map(|requirement| Line::new(requirement, &request.user)).collect()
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
        let mut preferred = request.preferred;
        // The image's own pins come before the earlier tools.
        let kept: Versions =
            kept.filter(|(name, _)| !(image.contains_key(name) && preferred.contains_key(name))).collect();
        preferred.extend(kept);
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
