//! What an image's interpreter says of itself and of the distributions that it sees.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use pep508_rs::MarkerEnvironment;
use serde::{Deserialize, Serialize};

use super::tags::Abi;
use super::{ExtraName, Metadata, PackageName, Requirement, Version};
use crate::machine::Machine;
use crate::machine::sandbox::{Job, Output};
use crate::oci::image::Image;
use crate::oci::layer::Layer;
use crate::platform::store::key;
use crate::report::Problem;
use crate::text;

const SCRIPT: &str = include_str!("inventory.py");
/// Where apt puts its Python packages.
const APT_SITE: &str = "/usr/lib/python3/dist-packages";

/// Where pip would install, by the interpreter's own account.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Scheme {
    pub executable: String,
    pub version: Version,
    pub cache_tag: String,
    pub purelib: String,
    pub platlib: String,
    pub scripts: String,
    pub data: String,
    pub headers: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Distribution {
    name: String,
    version: String,
    pub metadata: Metadata,
    /// The folder of `sys.path` that it was installed into.
    pub site: String,
    /// Its files and folders. Some may be gone.
    pub files: Vec<String>,
}

impl Distribution {
    /// Debian has versions such as `1.1build1`, which count as their leading numbers.
    pub fn version(&self) -> Version {
        let numbers = self.version.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or_default();
        self.version.parse().or_else(|_| numbers.trim_end_matches('.').parse()).unwrap_or_else(|_| Version::new([0]))
    }

    pub fn is_named(&self, name: &PackageName) -> bool {
        self.name == name.as_ref()
    }

    pub fn belongs_to_apt(&self) -> bool {
        self.site == APT_SITE
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub scheme: Scheme,
    pub abi: Abi,
    pub markers: MarkerEnvironment,
    /// `sys.path`, with links resolved.
    pub path: Vec<String>,
    /// In the order of `sys.path`, hidden ones included.
    pub all: Vec<Distribution>,
}

/// A build job that finds programs, libraries and modules as the image would.
pub fn python_job(image: &Image) -> Job {
    let is_search_path = |name: &str| ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME"].contains(&name);
    Job::new([""]).with_variables(image.environment().into_iter().filter(|(name, _)| is_search_path(name)))
}

key! {
    struct InventoryOf<'a>: "python" => Inventory {
        layers: &'a [Layer],
        variables: &'a BTreeMap<String, String>,
        python: &'a str,
        script: &'a str,
    }
}
key! {
    struct ImportProof<'a>: "importable" => () { layers: &'a [Layer], job: &'a Job }
}

impl Inventory {
    /// Asks `python` in `image`, or remembers its answer.
    pub fn of(machine: &Machine, image: &Image, python: &str) -> Result<Self> {
        let job = python_job(image);
        let key = InventoryOf { layers: &image.layers, variables: &job.environment, python, script: SCRIPT };
        machine.store.memoize(
            &key,
            |_| true,
            || Self::ask(python, |command| machine.sandbox.output(&image.layers, &job.running(command))),
        )
    }

    /// Fails unless a module in each of the folders that wheels go to is found.
    pub fn require_importable(&self, machine: &Machine, image: &Image) -> Result<()> {
        const PROOF: &str = "import os, subprocess, sys
for number, folder in enumerate(sys.argv[1:]):
    os.makedirs(folder, exist_ok=True)
    open(f'{folder}/mlimg_proof_{number}.py', 'w').close()
    if subprocess.call([sys.executable, '-s', '-B', '-c', f'import mlimg_proof_{number}']): sys.exit(1)";
        let Scheme { executable, purelib, platlib, .. } = &self.scheme;
        let job = python_job(image).running([executable, "-c", PROOF, purelib, platlib]);
        let prove = || {
            if !machine.sandbox.output(&image.layers, &job)?.succeeded() {
                let problem =
                    Problem::failed(format!("{executable} does not import from {purelib}, where it installs packages"));
                bail!(problem.hint("add that folder to PYTHONPATH in [image], or name another `python` in [pip]"));
            }
            Ok(())
        };
        machine.store.memoize(&ImportProof { layers: &image.layers, job: &job }, |()| true, prove)
    }

    pub fn ask(python: &str, run: impl FnOnce([&str; 5]) -> Result<Output>) -> Result<Self> {
        let output = run([python, "-s", "-B", "-c", SCRIPT])?;
        if !output.succeeded() {
            let problem =
                Problem::failed(format!("the image has no working `{python}`:\n{}", text::tail(&output.stderr, 8)));
            bail!(
                problem
                    .hint("add \"python3\" to `packages` in [apt], or set `python` in [pip] to a CPython 3.8 or later")
            );
        }
        let report = output.text()?;
        serde_json::from_str(report.lines().rfind(|line| line.starts_with('{')).unwrap_or_default())
            .with_context(|| format!("cannot understand what `{python}` says of itself"))
    }

    /// For each name, the distribution that an import finds first.
    pub fn visible(&self) -> BTreeMap<PackageName, &Distribution> {
        self.all.iter().rev().filter_map(|distribution| Some((distribution.name.parse().ok()?, distribution))).collect()
    }

    pub fn unmet(&self) -> Vec<Unmet> {
        let visible = self.visible().into_iter();
        unmet(
            &visible.map(|(name, installed)| (name, (installed.version(), &installed.metadata))).collect(),
            &self.markers,
        )
    }
}

/// A requirement of one installed package that the others do not meet.
#[derive(Debug, Clone, derive_more::Display)]
#[display("{package} needs {}, but the image has {}", requirement.bare(),
    found.as_ref().map_or("none".into(), Version::to_string))]
pub struct Unmet {
    pub package: PackageName,
    pub requirement: Requirement,
    pub found: Option<Version>,
}

impl Unmet {
    /// How the lock lists it among those that are known.
    pub fn key(&self) -> String {
        format!("{} needs {}", self.package, self.requirement.name)
    }
}

/// What `pip check` would report, and the same for the extras that one package asks of another.
pub fn unmet(installed: &BTreeMap<PackageName, (Version, &Metadata)>, markers: &MarkerEnvironment) -> Vec<Unmet> {
    let mut todo: Vec<(PackageName, Option<ExtraName>)> =
        installed.keys().rev().map(|name| (name.clone(), None)).collect();
    let (mut seen, mut all) = (BTreeSet::new(), Vec::new());
    while let Some((package, extra)) = todo.pop() {
        let Some((_, metadata)) = installed.get(&package).filter(|_| seen.insert((package.clone(), extra.clone())))
        else {
            continue;
        };
        let is_new = |needed: &Requirement| {
            needed.applies(markers, extra.as_slice()) && (extra.is_none() || !needed.applies(markers, &[]))
        };
        for requirement in metadata.requirements().filter(is_new) {
            todo.extend(requirement.extras.iter().map(|extra| (requirement.name.clone(), Some(extra.clone()))));
            let found = installed.get(&requirement.name).map(|(version, _)| version.clone());
            if !found.as_ref().is_some_and(|version| requirement.allows(version)) {
                all.push(Unmet { package: package.clone(), requirement, found });
            }
        }
    }
    all
}
