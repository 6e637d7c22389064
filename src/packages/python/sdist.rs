//! Python projects that come as source: what they say without being run.

use anyhow::{Result, bail};

use super::metadata::fields;
use super::{Metadata, PackageName, Scheme};
use crate::packages::source::{self, Files, Place, Sources};
use crate::platform::store::{Digest, Store};
use crate::report::Problem;

/// Where the build requirements are installed.
pub const TOOLS: &str = "/mlimg-build";

/// An archive that stands in for a package and does not hold it.
#[derive(Debug, Clone)]
pub enum Placeholder {
    /// Its build only fails.
    Fake,
    /// Its build downloads the real wheel from this index, so its hash pins nothing.
    Stub { index: Option<String> },
}

/// The package that took over from one that was given up.
pub fn successor(name: &PackageName) -> Option<&'static str> {
    (name.as_ref() == "nvidia-ammo").then_some("nvidia-modelopt")
}

pub struct Sdist {
    /// All that a build sees, under this name in /src.
    pub files: Files,
    pub name: String,
    /// Where in `files` the project is.
    pub subfolder: String,
    info: String,
    setup: String,
    project: toml::Value,
    /// Why its pyproject.toml cannot be read.
    fault: Option<Problem>,
}

impl Sdist {
    pub fn of_archive(store: &Store, name: &PackageName, digest: &Digest, file_name: &str) -> Result<Self> {
        let files = source::unpack_stored(store, digest, file_name)?;
        let is_flat = ["pyproject.toml", "setup.py"].iter().any(|name| files.file(name).is_some());
        Self::new(store, files.stripped(usize::from(!is_flat)), name.to_string(), "")
    }

    pub fn of_project(store: &Store, sources: &Sources, place: &Place) -> Result<Self> {
        let Place::Source(name, subfolder) = place else { bail!("{place} is not in a source") };
        let project = sources.below(name, subfolder)?;
        if ["pyproject.toml", "setup.py"].iter().all(|name| project.file(name).is_none()) {
            bail!(
                Problem::failed(format!("{place} has no pyproject.toml or setup.py"))
                    .hint("name the folder that has; with git+, in `#subdirectory=`")
            );
        }
        let (files, place) = sources.get(name)?.1.clone().into_repository_layout(store)?;
        Self::new(store, files, name.to_string(), place.as_ref().unwrap_or(subfolder))
    }

    fn new(store: &Store, files: Files, name: String, subfolder: &str) -> Result<Self> {
        let text = |name| files.text(store, &format!("{subfolder}/{name}")).map(Option::unwrap_or_default);
        let (info, project) = (text("PKG-INFO")?, crate::text::parse_toml("pyproject.toml", &text("pyproject.toml")?));
        let (fault, project) = (project.clone().err(), toml::Value::Table(project.unwrap_or_default()));
        Ok(Self { setup: text("setup.py")?, files, name, subfolder: subfolder.to_owned(), info, project, fault })
    }

    /// For `lock`. A lock that was made with a broken pyproject.toml goes on building as it did.
    pub fn validated(self) -> Result<Self> {
        if let Some(fault) = self.fault {
            let problem = Problem::failed(format!("{} cannot be built: {fault}", self.name));
            bail!(problem.hint("choose another version, or mend the file with `patches` in a [source.NAME]"));
        }
        Ok(self)
    }

    /// The backend's name, then its folders within the project.
    pub fn backend_arguments(&self) -> Vec<String> {
        [self.backend().to_owned()]
            .into_iter()
            .chain(self.strings(&["build-system", "backend-path"]).unwrap_or_default())
            .collect()
    }

    fn setting(&self, keys: &[&str]) -> Option<&toml::Value> {
        keys.iter().try_fold(&self.project, |value, key| value.get(key))
    }

    fn strings(&self, keys: &[&str]) -> Option<Vec<String>> {
        self.setting(keys)?.clone().try_into().ok()
    }

    fn backend(&self) -> &str {
        let stated = self.setting(&["build-system", "build-backend"]).and_then(toml::Value::as_str);
        stated.unwrap_or("setuptools.build_meta:__legacy__")
    }

    pub fn placeholder(&self) -> Option<Placeholder> {
        if let Some(tool @ ("wheel_stub" | "nvidia_stub")) = self.backend().strip_suffix(".buildapi") {
            let index = self.setting(&["tool", tool, "index_url"]).and_then(toml::Value::as_str);
            return Some(Placeholder::Stub { index: index.map(str::to_owned) });
        }
        let says_so =
            fields(&self.info, "Summary").iter().any(|summary| summary.to_lowercase().contains("a fake package"));
        (says_so || ["ERROR.txt", "PACKAGE_NAME"].iter().all(|name| self.files.file(name).is_some()))
            .then_some(Placeholder::Fake)
    }

    /// What PKG-INFO says.
    pub fn version(&self) -> Option<super::Version> {
        fields(&self.info, "Version").pop()?.parse().ok()
    }

    /// Whether its setup.py imports torch, which most such packages do not declare.
    pub fn imports_torch(&self) -> bool {
        self.setup.lines().map(str::trim_start).any(|line| {
            ["import torch", "from torch"].iter().any(|start| {
                line.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '.', ',']))
            })
        })
    }

    /// The variables, such as `MAMBA_FORCE_BUILD`, that keep its setup.py from downloading a wheel.
    pub fn force_build_variables(&self) -> impl Iterator<Item = &str> {
        let is_name = |word: &&str| word.chars().all(|c| c.is_ascii_uppercase() || c == '_');
        self.setup.split(['"', '\'']).filter(|word| word.ends_with("FORCE_BUILD")).filter(is_name)
    }

    /// The metadata in PKG-INFO, if that promises that a build will give the same.
    pub fn fixed_metadata(&self) -> Option<Metadata> {
        let version: super::Version = fields(&self.info, "Metadata-Version").first()?.parse().ok()?;
        let is_dynamic = fields(&self.info, "Dynamic").iter().any(|field| field.eq_ignore_ascii_case("Requires-Dist"));
        (version >= super::Version::new([2, 2]) && !is_dynamic).then(|| Metadata::parse(&self.info))
    }

    /// The variable that tells its backend the version, if that would ask git for it.
    pub fn version_variable(&self) -> Option<&'static str> {
        let known = [
            ("setuptools-scm", "SETUPTOOLS_SCM_PRETEND_VERSION"),
            ("hatch-vcs", "SETUPTOOLS_SCM_PRETEND_VERSION"),
            ("uv-dynamic-versioning", "UV_DYNAMIC_VERSIONING_BYPASS"),
            ("poetry-dynamic-versioning", "POETRY_DYNAMIC_VERSIONING_BYPASS"),
            ("pdm-backend", "PDM_BUILD_SCM_VERSION"),
        ];
        let is_used = |name: &str| self.build_requires().iter().any(|tool| tool.replace('_', "-").starts_with(name));
        known.into_iter().find(|(name, _)| is_used(name)).map(|(_, variable)| variable)
    }

    /// The standard makes `description` optional, and uv locks such a project, but flit refuses it.
    pub fn lacks_flits_description(&self) -> bool {
        let is_dynamic =
            self.strings(&["project", "dynamic"]).is_some_and(|keys| keys.iter().any(|key| key == "description"));
        self.backend().starts_with("flit_core.") && self.setting(&["project", "description"]).is_none() && !is_dynamic
    }

    pub fn build_requires(&self) -> Vec<String> {
        self.strings(&["build-system", "requires"]).unwrap_or_else(|| vec!["setuptools>=40.8.0".to_owned()])
    }
}

/// Where build requirements go, so that they come before the image's own packages.
pub fn tools_scheme(scheme: &Scheme) -> Scheme {
    let below = |folder| format!("{TOOLS}/{folder}");
    let (purelib, platlib) = (below("lib"), below("lib"));
    Scheme { purelib, platlib, scripts: below("bin"), data: below("data"), headers: below("include"), ..scheme.clone() }
}
