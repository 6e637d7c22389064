//! The chains of requirements that brought a package into an image.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::{Result, bail};

use crate::documents::installed::Contents;
use crate::inputs::cut::{Kind, Package};
use crate::packages::python::PackageName;
use crate::report::Problem;
use crate::text;

/// Each package's version, and who requires it.
type Graph<'a> = BTreeMap<&'a str, (String, &'a [String])>;

/// One for each package that requires `name`, from what was asked for down to it.
pub fn why(contents: &Contents, name: &str) -> Result<Vec<Vec<String>>> {
    let python = name.parse::<PackageName>().map_or(name.to_owned(), |name| name.to_string());
    let (mut found, lock) = (Vec::new(), contents.lock.as_ref());
    let pins = lock.iter().flat_map(|lock| &lock.pip).flat_map(|plan| &plan.packages);
    found.extend(chains(
        &pins.map(|pin| (pin.name.as_ref(), (pin.version.to_string(), &*pin.required_by))).collect(),
        &python,
        "[pip]",
    ));
    for step in lock.iter().flat_map(|lock| &lock.steps) {
        let provided = step.provides.iter().filter(|provided| provided.name.as_ref() == python);
        found.extend(
            provided.map(|provided| vec![format!("the step {}", step.name), format!("{python} {}", provided.version)]),
        );
    }
    for (key, pin) in lock.iter().flat_map(|lock| lock.all_models()) {
        let chain = vec![format!("[model.{key}]"), format!("{} {}", pin.repo, pin.commit)];
        found.extend([key.as_str(), pin.repo.as_str()].contains(&name).then_some(chain));
    }
    let pins = lock.iter().flat_map(|lock| &lock.conda).flat_map(|plan| &plan.packages);
    found.extend(chains(
        &pins.map(|pin| (&*pin.name, (pin.version.clone(), &*pin.required_by))).collect(),
        name,
        "[conda]",
    ));
    for step in lock.iter().flat_map(|lock| &lock.steps) {
        let packages = step.responses.iter().filter_map(|response| Package::at(&response.request.url));
        let fetched = packages.filter(|package| text::plain_name(&package.name) == text::plain_name(name));
        // It may have been only a tool for a build.
        let is_there = |package: &Package| {
            contents.debs.contains_key(&package.name)
                || contents
                    .python
                    .keys()
                    .any(|(other, version)| other.as_ref() == python && *version == package.version)
                || contents.conda.keys().any(|[other, ..]| *other == package.name)
                || contents.other_packages.iter().any(|other| other.name == package.name)
        };
        let chain = |package: Package| {
            // A deb is pinned with the step that fetched its list, and a later one may have installed it.
            let source = if package.kind == Kind::Apt { "the apt lists of the step" } else { "the step" };
            vec![format!("{source} {}", step.name), format!("{} {}", package.name, package.version)]
        };
        found.extend(fetched.filter(is_there).map(chain));
    }
    let outside = if lock.is_some() { "the base, a copy or a step" } else { "an image with no lock" };
    if found.is_empty() {
        let versions = contents.python.keys().filter(|(other, _)| other.as_ref() == python);
        found.extend(versions.map(|(_, version)| vec![outside.into(), format!("{python} {version}")]));
    }
    if found.is_empty() {
        let versions = contents.conda.keys().filter(|[other, ..]| other == name);
        found.extend(versions.map(|[_, version, _]| vec![outside.into(), format!("{name} {version}")]));
    }
    let plans = lock.iter().flat_map(|lock| [(&lock.apt, "[apt]"), (&lock.base.bootstrap, "the bootstrap")]);
    let mut planned = plans.map(|(plan, root)| {
        let debs = plan.iter().flat_map(|plan| &plan.packages);
        chains(&debs.map(|deb| (deb.name.as_str(), (deb.version.clone(), &*deb.required_by))).collect(), name, root)
    });
    let unexplained = contents.debs.get(name).filter(|_| found.is_empty());
    let installed = || Some(vec![vec![outside.into(), format!("{name} {}", unexplained?.version)]]);
    found.extend(planned.find(|chains| !chains.is_empty()).or_else(installed).unwrap_or_default());
    if found.is_empty() {
        let known =
            contents.python.keys().map(|(name, _)| name.as_ref()).chain(contents.debs.keys().map(String::as_str));
        let hint = text::closest(name, known)
            .map_or("`mlimg inspect --json` lists them".into(), |meant| format!("did you mean `{meant}`?"));
        bail!(Problem::failed(format!("the image has no package {name}")).hint(hint));
    }
    Ok(found)
}

/// `root` names the start of a chain whose first package nothing requires.
fn chains(graph: &Graph, name: &str, root: &str) -> Vec<Vec<String>> {
    let Some((_, parents)) = graph.get(name) else { return Vec::new() };
    let starts: Vec<_> =
        if parents.is_empty() { vec![vec![name]] } else { parents.iter().map(|parent| vec![parent, name]).collect() };
    let label = |name: &str| graph.get(name).map_or(name.to_owned(), |(version, _)| format!("{name} {version}"));
    let describe = |chain: Vec<&str>| {
        graph.contains_key(chain[0]).then(|| root.to_owned()).into_iter().chain(chain.into_iter().map(label)).collect()
    };
    starts.into_iter().map(|start| describe(shortest(graph, start))).collect()
}

/// Lengthens `chain` to something that nothing requires; in a circle, as far as that goes.
fn shortest<'a>(graph: &Graph<'a>, mut chain: Vec<&'a str>) -> Vec<&'a str> {
    let (mut seen, mut todo) = (BTreeSet::from_iter(chain.clone()), VecDeque::new());
    while let Some((_, parents @ [_, ..])) = graph.get(chain[0]) {
        todo.extend(
            parents.iter().filter(|parent| seen.insert(parent)).map(|parent| [&[parent.as_str()], &chain[..]].concat()),
        );
        let Some(next) = todo.pop_front() else { break };
        chain = next;
    }
    chain
}
