//! Finds the Python that `python` in [pip], or a project, asks for: the base's if it has it, else conda-forge's.

use anyhow::{Result, bail};
use pep440_rs::{Operator, VersionSpecifier, VersionSpecifiers};

use super::Locker;
use crate::documents::manifest::{Copy, PipInputs};
use crate::execute::Assembly;
use crate::packages::python::project::Followed;
use crate::packages::python::{Inventory, Version};
use crate::report::Problem;

/// In the order in which they are tried: a project's lock has wheels only for the Pythons of its day.
const MINOR_VERSIONS: [u64; 8] = [11, 12, 10, 13, 14, 15, 9, 8];

#[derive(Default)]
pub struct Interpreter {
    /// What the image's Python must be, and who says so.
    wanted: Option<(VersionSpecifiers, String)>,
    /// For conda's solver.
    pub version: Option<Version>,
    pub comes_from_conda: bool,
    /// They make one of the base's other Pythons the first on PATH.
    pub links: Vec<Copy>,
}

impl Locker<'_> {
    /// `assembly` has the base and `[apt]`.
    pub(super) fn interpreter(&self, assembly: &Assembly, inputs: &PipInputs) -> Result<Interpreter> {
        let sections = &self.manifest.sections;
        let stated = sections.pip.python_version();
        if let Some((version, wanted)) = stated.as_ref().zip(inputs.project.python.as_ref())
            && !admits(wanted, version)
        {
            let problem = Problem::usage(format!("`python` in [pip] is {version}, but the project requires {wanted}"));
            bail!(problem.hint("change one of them, or leave `python` out to follow the project"));
        }
        let file = sections.conda.environment(&self.manifest.folder(), assembly.platform)?;
        let is_in_conda = file.locked.is_some()
            || file.specs.iter().chain(&sections.conda.packages).any(|spec| spec.name == "python");
        // The manifest's own choice comes before `.python-version`.
        let requested = if is_in_conda || sections.pip.python.is_some() { None } else { requested(&inputs.project)? };
        let (wanted, origin) = match (&stated, &inputs.project.python) {
            (Some(version), _) => (starting_with(version)?, "`python` in [pip]".to_owned()),
            _ if let Some(version) = &requested => (starting_with(version)?, ".python-version".to_owned()),
            (None, Some(wanted)) => (wanted.clone(), "the project".to_owned()),
            _ => return Ok(Interpreter::default()),
        };
        let mut found = Interpreter {
            wanted: Some((wanted.clone(), origin.clone())),
            version: stated.clone().or(requested),
            ..Interpreter::default()
        };
        if is_in_conda || (stated.is_none() && sections.pip.python.is_some()) {
            return Ok(found);
        }
        let fits = |minor: &&u64| [0, 99].iter().any(|patch| wanted.contains(&Version::new([3, **minor, *patch])));
        let minors: Vec<_> = MINOR_VERSIONS.iter().filter(fits).collect();
        let path = assembly.image.environment().remove("PATH").unwrap_or_default();
        for name in ["python3".to_owned()].into_iter().chain(minors.iter().map(|minor| format!("python3.{minor}"))) {
            let mut places = path.split(':').map(|folder| format!("{folder}/{name}"));
            let Some(program) = places.find(|program| assembly.tree.find(program).is_some()) else { continue };
            let Some(has) = Inventory::of(self.machine, &assembly.image, &program).ok().map(|it| it.scheme.version)
            else {
                continue;
            };
            if wanted.contains(&has) {
                if name != "python3" {
                    let link = |name| Ok(Copy::link(&program, format!("/usr/local/bin/{name}").parse()?));
                    found.links = ["python", "python3"].into_iter().map(link).collect::<Result<_>>()?;
                }
                found.version.get_or_insert(Version::new(&has.release()[..2]));
                return Ok(found);
            }
        }
        found.version = found.version.or(minors.first().map(|minor| Version::new([3, **minor])));
        let Some(version) = &found.version else {
            bail!(Problem::usage(format!("no Python 3 is {wanted}, as {origin} asks")))
        };
        tracing::info!("The base has no Python {wanted}, which {origin} asks for, so it gets conda's {version}");
        Ok(Interpreter { comes_from_conda: true, ..found })
    }
}

/// As uv does, this passes over what names no Python, such as an environment of pyenv's.
fn requested(project: &Followed) -> Result<Option<Version>> {
    let Some(request) = &project.python_request else { return Ok(None) };
    let refuse = |why: String| {
        Problem::usage(format!(".python-version asks for {request}, {why}"))
            .hint("change it, or choose the image's Python with `python` in [pip]")
    };
    let number = request.trim_start_matches("cpython").trim_start_matches("python").trim_start_matches(['@', '-']);
    let Ok(version) = number.parse::<Version>() else {
        let is_a_python = number.starts_with(|c: char| c.is_ascii_digit() || "<>=~".contains(c))
            || ["pypy", "graalpy"].iter().any(|name| request.starts_with(name));
        return if is_a_python { Err(refuse("which is no plain version of CPython".into()).into()) } else { Ok(None) };
    };
    match &project.python {
        _ if version.release().len() < 2 => Ok(None),
        Some(wanted) if !admits(wanted, &version) => {
            bail!(refuse(format!("but the project requires {wanted}")))
        }
        _ => Ok(Some(version)),
    }
}

/// Whether any release of the minor `version` is `wanted`.
fn admits(wanted: &VersionSpecifiers, version: &Version) -> bool {
    let [major, minor, ..] = *version.release() else { return true };
    (0..100).any(|patch| wanted.contains(&Version::new([major, minor, patch])))
}

fn starting_with(version: &Version) -> Result<VersionSpecifiers> {
    Ok(VersionSpecifier::from_version(Operator::EqualStar, version.clone())?.into())
}

impl Interpreter {
    pub fn require(&self, assembly: &Assembly, program: &str) -> Result<()> {
        let Some((wanted, origin)) = &self.wanted else { return Ok(()) };
        let scheme = Inventory::of(assembly.machine, &assembly.image, program)?.scheme;
        if !wanted.contains(&scheme.version) {
            let problem = Problem::failed(format!(
                "{origin} asks for Python {wanted}, but {} is {}",
                scheme.executable, scheme.version
            ));
            bail!(problem.hint("make `python` in [pip], [conda] and PATH in [image] agree with it"));
        }
        Ok(())
    }
}
