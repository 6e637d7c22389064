//! Checks that the installed packages are the locked ones, and fit together.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Verifier;
use super::runtime::Runtime;
use crate::documents::installed;
use crate::documents::lockfile::{Lock, Step};
use crate::oci::image::Image;
use crate::packages::python::{Inventory, Plan, Version};
use crate::packages::{apt, conda};
use crate::report::Finding;

/// Modules whose package has another name.
const PROVIDERS: &[(&str, &str)] = &[
    ("absl", "absl-py"),
    ("ammo", "nvidia-modelopt"),
    ("bs4", "beautifulsoup4"),
    ("cuda", "cuda-python"),
    ("cv2", "opencv-python-headless"),
    ("dateutil", "python-dateutil"),
    ("git", "gitpython"),
    ("google", "protobuf"),
    ("mlperf_loadgen", "mlcommons-loadgen"),
    ("modelopt", "nvidia-modelopt"),
    ("PIL", "pillow"),
    ("pkg_resources", "setuptools<81"),
    ("pynvml", "nvidia-ml-py"),
    ("skimage", "scikit-image"),
    ("sklearn", "scikit-learn"),
    ("yaml", "pyyaml"),
    ("zmq", "pyzmq"),
];

/// `None` stands for not installed.
fn compare(locked: BTreeMap<String, Option<String>>, installed: &BTreeMap<String, String>) -> Finding {
    let shown = |version: Option<&String>| version.map_or("none", String::as_str).to_owned();
    let wrong = locked.iter().filter(|(name, version)| installed.get(*name) != version.as_ref());
    let faults = wrong.map(|(name, version)| {
        format!("{name}: the lock has {}, the image {}", shown(version.as_ref()), shown(installed.get(name)))
    });
    Finding::unless(faults.collect(), format!("{} as locked", locked.len()))
}

impl Verifier<'_> {
    pub(super) fn conda_versions(&self, plan: &conda::Plan) -> Result<Finding> {
        let listing =
            self.run(["ls", &format!("{}/conda-meta", plan.prefix)])?.require("listing conda's records")?.text()?;
        let found = listing.lines().filter_map(installed::conda_package);
        let found = found.map(|[name, version, build]| (name, format!("{version}-{build}"))).collect();
        let locked = plan.packages.iter().map(|pin| (pin.name.clone(), Some(format!("{}-{}", pin.version, pin.build))));
        Ok(compare(locked.collect(), &found))
    }

    /// For a lock with no [pip], which does not say what was unmet before the steps.
    pub(super) fn requirements_after_steps(&self, inventory: &Inventory) -> Result<Finding> {
        let mut unmet = inventory.unmet();
        if !unmet.is_empty() {
            let (Runtime::Sandbox { image, .. }, Some(lock)) = (&self.runtime, self.lock) else {
                return Ok(Finding::not_run("only the sandbox can tell the base's unmet requirements from the steps'"));
            };
            let is_step =
                |(position, origin): (usize, &&str)| position >= lock.base.layers && origin.starts_with("mlimg: step ");
            let mut before = Image::clone(image);
            before.layers.truncate(image.origins().iter().enumerate().position(is_step).unwrap_or(usize::MAX));
            // A step may have brought Python itself.
            let known = Inventory::of(self.machine, &before, "python3").map(|it| it.unmet()).unwrap_or_default();
            unmet.retain(|unmet| known.iter().all(|other| other.key() != unmet.key()));
        }
        let finding =
            Finding::unless(unmet.iter().map(ToString::to_string).collect(), "the steps leave none unmet".into());
        Ok(finding.hint("add those packages to [pip], or install them in the step"))
    }

    pub(super) fn apt_versions(&self, lock: &Lock) -> Result<Finding> {
        let status = self.run(["cat", "/var/lib/dpkg/status"])?.require("reading dpkg's status")?.text()?;
        let installed = apt::installed(&status, lock.platform().architecture())?.into_iter();
        let installed = installed.map(|(name, has)| {
            (name, if has.is_configured { has.version } else { format!("{}, unconfigured", has.version) })
        });
        let mut locked = BTreeMap::new();
        for plan in lock.base.bootstrap.iter().chain(&lock.apt) {
            locked.extend(plan.packages.iter().map(|deb| (deb.name.clone(), Some(deb.version.clone()))));
            locked.extend(plan.removed.keys().map(|name| (name.clone(), None)));
        }
        Ok(compare(locked, &installed.collect()))
    }
}

pub fn python_versions(plan: &Plan, steps: &[Step], inventory: &Inventory) -> Finding {
    let visible = inventory.visible();
    let present = plan
        .packages
        .iter()
        .map(|pin| (&pin.name, &pin.version))
        .chain(&plan.kept)
        .chain(steps.iter().flat_map(|step| &step.provides).map(|stated| (&stated.name, &stated.version)));
    let (mut locked, mut installed) = (BTreeMap::new(), BTreeMap::new());
    for (name, version) in
        present.map(|(name, version)| (name, Some(version))).chain(plan.removed.keys().map(|name| (name, None)))
    {
        locked.insert(name.to_string(), version.map(ToString::to_string));
        // 1.0 and 1.0.0 are one version.
        // A wheel may have its local version in its name alone, or in its metadata alone.
        let is_pinned = plan.packages.iter().any(|pin| pin.name == *name);
        let is_same = |locked: &Version, found: &Version| {
            locked == found
                || (is_pinned && (locked.clone().without_local() == *found || found.clone().without_local() == *locked))
        };
        let found = visible.get(name).map(|found| found.version());
        let found = found.map(|found| version.filter(|locked| is_same(locked, &found)).cloned().unwrap_or(found));
        installed.extend(found.map(|found| (name.to_string(), found.to_string())));
    }
    compare(locked, &installed)
}

pub fn requirements(plan: &Plan, inventory: &Inventory) -> Finding {
    let (known, new): (Vec<_>, Vec<_>) = inventory.unmet().into_iter().partition(|unmet| plan.tolerates(unmet));
    let detail = if known.is_empty() {
        "all are met".to_owned()
    } else {
        format!("met, but for {} that the lock tolerates", known.len())
    };
    Finding::unless(new.iter().map(ToString::to_string).collect(), detail)
}

/// The line to add to the manifest, from the last line of a traceback.
pub fn missing_module_hint(lock: Option<&Lock>, last_line: &str) -> Option<String> {
    let missing = last_line.split_once("No module named '")?.1.split('\'').next()?;
    let top = missing.split('.').next()?;
    let provider = PROVIDERS.iter().find(|(module, _)| *module == top).map(|(_, package)| (*package).to_owned());
    let package = provider.unwrap_or_else(|| top.to_lowercase().replace('_', "-"));
    let pinned =
        lock.iter().flat_map(|lock| &lock.pip).flat_map(|plan| &plan.packages).find(|pin| pin.name.as_ref() == package);
    Some(match pinned {
        Some(pin) => format!("{package} {} has no module {missing}; another version may", pin.version),
        None => format!(
            "add the package that has `{missing}` to the manifest, most likely:\n[pip]\npackages = [\"{package}\"]"
        ),
    })
}
