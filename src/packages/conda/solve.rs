//! Chooses conda packages for the image's machine, with rattler's solver.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use rattler_conda_types::{GenericVirtualPackage, MatchSpec, PackageRecord, RepoDataRecord};
use rattler_solve::{ChannelPriority, SolverImpl, SolverTask, resolvo};
use serde::Deserialize;

use super::repodata::{Repodata, record};
use super::{Channel, Pin, Spec};
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::oci::layer::{self, Layer, Tree};
use crate::platform::parallel;
use crate::platform::store::Store;
use crate::report::{Problem, progress::Task};
use crate::text;

pub fn subdir(platform: Platform) -> &'static str {
    if platform == Platform::Arm64 { "linux-aarch64" } else { "linux-64" }
}

/// A package in one of the base's prefixes, from its record in `conda-meta`.
#[derive(Deserialize)]
pub struct Installed {
    #[serde(flatten)]
    pub record: PackageRecord,
    #[serde(default)]
    pub files: Vec<String>,
}

impl Installed {
    pub fn release(&self) -> String {
        format!("{}-{}", self.record.version, self.record.build)
    }
}

/// By name.
pub fn installed_in(store: &Store, layers: &[Layer], tree: &Tree, prefix: &str) -> Result<BTreeMap<String, Installed>> {
    let (folder, mut found) = (tree.resolve(&format!("{prefix}/conda-meta"))?, BTreeMap::new());
    let names = tree.get(&folder).into_iter().flat_map(|node| node.children.keys());
    let paths = names.filter(|name| name.ends_with(".json")).map(|name| format!("{folder}/{name}")).collect();
    layer::read_files(store, layers, paths, |path, content| {
        let installed: Installed = serde_json::from_reader(std::io::BufReader::new(content))
            .with_context(|| format!("cannot understand the base's /{path}"))?;
        found.insert(installed.record.name.as_normalized().to_owned(), installed);
        Ok(())
    })?;
    Ok(found)
}

/// What `conda-meta/pinned` holds the base's packages to.
pub fn pinned_in(store: &Store, layers: &[Layer], tree: &Tree, prefix: &str) -> Result<Vec<Spec>> {
    let (path, mut pins) = (tree.resolve(&format!("{prefix}/conda-meta/pinned"))?, Vec::new());
    layer::read_files(store, layers, tree.get(&path).map(|_| path.clone()).into_iter().collect(), |path, content| {
        for line in std::io::read_to_string(content)?.lines().map(str::trim) {
            if !line.is_empty() && !line.starts_with('#') {
                pins.push(line.parse().with_context(|| format!("cannot understand the base's /{path}"))?);
            }
        }
        Ok(())
    })?;
    Ok(pins)
}

pub struct Request<'a> {
    pub platform: Platform,
    /// The first that has a name supplies it, if that can be solved.
    pub channels: Vec<Channel>,
    pub specs: Vec<Spec>,
    /// These bind a package only if it is installed.
    pub constraints: Vec<Spec>,
    pub virtual_packages: &'a BTreeMap<String, String>,
    /// They all stay, in their versions if that can be.
    pub installed: &'a BTreeMap<String, Installed>,
    /// Earlier pins, kept where they still can be.
    pub preferred: Vec<&'a Pin>,
}

/// The whole environment. A package that the base has comes without a channel.
pub fn solve(machine: &Machine, request: &Request) -> Result<Vec<RepoDataRecord>> {
    let own = |installed: &Installed| {
        let file = format!("{}-{}.conda", installed.record.name.as_normalized(), installed.release());
        Some(RepoDataRecord { channel: None, ..record(installed.record.clone(), &"base".parse().ok()?, &file)? })
    };
    let installed: Vec<_> = request.installed.values().filter_map(own).collect();
    let staying = request.installed.keys().map(|name| name.parse()).collect::<Result<Vec<Spec>>>()?;
    let specs: Vec<_> = request.specs.iter().chain(&staying).collect();
    let available = offers(machine, request, &specs, &installed)?;
    let _task = Task::start("Resolving conda packages", None);
    let was_pinned = |offer: &&RepoDataRecord| {
        let file = offer.identifier.to_file_name();
        request.preferred.iter().any(|pin| pin.file == file && offer.channel.as_deref() == Some(pin.channel.as_str()))
    };
    let preferred = installed.iter().chain(available.iter().flatten().filter(was_pinned));
    let preferred: BTreeMap<_, _> = preferred.map(|record| (&record.package_record.name, record)).collect();
    let pretended = request.virtual_packages.iter().map(|(name, value)| {
        let (version, build) = value.split_once('=').unwrap_or((value, "0"));
        Ok(GenericVirtualPackage { name: name.parse()?, version: version.parse()?, build_string: build.parse()? })
    });
    let pretended = pretended.collect::<Result<Vec<_>>>()?;
    let attempt = |specs: Vec<MatchSpec>, channel_priority| {
        resolvo::Solver.solve(SolverTask {
            specs,
            constraints: request.constraints.iter().map(|spec| spec.matcher.clone()).collect(),
            locked_packages: preferred.values().copied().collect(),
            virtual_packages: pretended.clone(),
            channel_priority,
            ..SolverTask::from_iter(&available)
        })
    };
    let mut wanted: Vec<_> = specs.iter().map(|spec| spec.matcher.clone()).collect();
    loop {
        let strict = attempt(wanted.clone(), ChannelPriority::Strict);
        let solution = strict.or_else(|_| attempt(wanted.clone(), ChannelPriority::Disabled));
        let records = solution.map_err(|error| conflict(request, &error.to_string()))?.records;
        // conda adds pip to Python.
        let has = |name| records.iter().any(|record| record.package_record.name.as_normalized() == name);
        if !has("python") || has("pip") || request.installed.contains_key("python") {
            return Ok(records);
        }
        wanted.push("pip".parse::<Spec>()?.matcher);
    }
}

/// For each channel and platform, the records of all the names that `specs` can lead to.
fn offers(
    machine: &Machine,
    request: &Request,
    specs: &[&Spec],
    installed: &[RepoDataRecord],
) -> Result<Vec<Vec<RepoDataRecord>>> {
    let mut channels = request.channels.clone();
    for channel in specs.iter().filter_map(|spec| spec.channel.as_ref()) {
        channels.extend((!channels.contains(channel)).then(|| channel.clone()));
    }
    let places = channels.iter().flat_map(|channel| [(channel, subdir(request.platform)), (channel, "noarch")]);
    let places: Vec<_> = places.collect();
    let lists = parallel::map(4, &places, |(channel, subdir)| Repodata::fetch(machine, channel, subdir))?;
    if let Some((channel, _)) = channels.iter().zip(lists.chunks(2)).find(|(_, pair)| pair.iter().all(Option::is_none))
    {
        let problem = Problem::failed(format!("there is no channel {channel}"));
        bail!(problem.hint("check its name, or give its address under [channels] in mlimg's settings"));
    }
    let needs = |record: &RepoDataRecord| Vec::from_iter(record.package_record.depends.iter().map(|it| name_in(it)));
    let mut todo: Vec<_> = specs.iter().map(|spec| spec.name.clone()).chain(installed.iter().flat_map(needs)).collect();
    todo.push("pip".into());
    let (mut seen, mut available) = (BTreeSet::new(), vec![Vec::new(); lists.len()]);
    while let Some(name) = todo.pop() {
        if !seen.insert(name.clone()) {
            continue;
        }
        let bound = specs.iter().filter(|spec| spec.name == name).find_map(|spec| spec.channel.as_ref());
        for ((list, (channel, _)), found) in lists.iter().zip(&places).zip(&mut available) {
            if let Some(list) = list.as_ref().filter(|_| bound.is_none_or(|bound| bound == *channel)) {
                let records = list.records(&name)?;
                todo.extend(
                    records.iter().flat_map(needs).filter(|name| !seen.contains(name)).collect::<BTreeSet<_>>(),
                );
                found.extend(records);
            }
        }
    }
    Ok(available)
}

/// The package that a line of `depends` is about.
pub(super) fn name_in(need: &str) -> String {
    need.split([' ', '=', '<', '>', '!', '~', '[']).next().unwrap_or_default().to_lowercase()
}

fn conflict(request: &Request, account: &str) -> Problem {
    let hint = if account.contains("__cuda") {
        "set `cuda` in [conda] to the newest CUDA that the machines' driver runs, as in `cuda = \"12.8\"`".into()
    } else if account.contains("__glibc") {
        "use a base with a newer glibc, or older packages".into()
    } else {
        format!("check the names and versions, and `channels` in [conda], now {}", text::join(&request.channels, ", "))
    };
    let mut lines: Vec<_> = account.lines().collect();
    // The solver has a line for each build of each version.
    lines.dedup_by(|one, other| {
        one.split_once(", ").zip(other.split_once(", ")).is_some_and(|(one, other)| one.1 == other.1)
    });
    let lines = text::join(lines.iter().take(30).map(|line| line.chars().take(200).collect::<String>()), "\n");
    Problem::failed(format!("the conda packages cannot all be had:\n{}", text::tail(&lines, 30))).hint(hint)
}
