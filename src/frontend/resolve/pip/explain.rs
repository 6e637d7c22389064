//! Says why the Python packages cannot be locked, and what to do about it.

use super::catalog::Catalog;
use crate::packages::python::Unmet;
use crate::packages::python::index::PackageFile;
use crate::packages::python::sdist::{Placeholder, successor};
use crate::platform::held;
use crate::report::Problem;
use crate::text;

/// Adds to uv's account what only mlimg knows of the packages that it mentions.
pub fn conflict(catalog: &Catalog, account: &str) -> Problem {
    let words: Vec<_> = account.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').collect();
    let mut message = format!("the Python requirements cannot all be met:\n{}", text::tail(account, 30));
    let mut hint = "loosen one of them, or overrule a package's own with `override` in [pip]".to_owned();
    for (name, project) in held(&catalog.projects).iter().filter(|(name, _)| words.contains(&name.as_ref())) {
        if let Some(version) = catalog.base.version(name).filter(|_| catalog.base.is_protected(name)) {
            message += &format!("\n{name} {version} is the base's own build, and is protected.");
            if version.any_prerelease() {
                message += &format!(" It is a pre-release, so it sorts below {}.", version.only_release());
            }
            hint = format!(
                "choose versions that accept the base's {name}. In [pip], `override = [\"{name}\"]` keeps it whatever \
                 they declare, and `replace = [\"{name}\"]` gives it up"
            );
        } else if let Some(locked) = catalog.describe_locked(name) {
            let is_gone = project.versions.is_empty() && project.passed_over.is_empty();
            message += &format!("\n{locked}{}.", if is_gone { ", and no index has those files" } else { "" });
            hint = format!(
                "update the project's lock with its own tool, or leave it for one package with `override = [\"{name}\"]` in [pip]"
            );
        } else if let Some(version) = &project.hidden_prerelease {
            message += &format!("\n{name} {version} is a pre-release, and no requirement names one.");
            hint = format!("to take it, add \"{name}>={version}\" to `packages` in [pip]; or loosen a requirement");
        } else if project.versions.is_empty() && project.passed_over.is_empty() {
            message += &format!("\nNo index has {name}.");
            hint = format!("check the name, or add the index that has {name} as a [[pip.extra-index]]");
        } else if let Some(successor) = successor(name) {
            message += &format!("\n{name} became {successor}.");
        }
        let has_none = ["no version of", "no versions of", "only"]
            .iter()
            .any(|phrase| account.contains(&format!("{phrase} {name}")));
        for (reason, count) in project.passed_over.iter().filter(|_| has_none) {
            message += &format!("\n{count} files of {name} {reason}.");
        }
    }
    Problem::failed(message).hint(hint)
}

pub fn placeholder(offer: &PackageFile, kind: &Placeholder, chain: &str) -> Problem {
    let name = &offer.parsed.name;
    let mut message = format!("{} from {} is a placeholder, not the package", offer.file_name, offer.listing);
    let mut hint = format!("find the index that has the real {name}, and add it as a [[pip.extra-index]]");
    if let Placeholder::Stub { index } = kind {
        message += &format!(
            ": building it would download the real wheel from {}",
            index.as_deref().unwrap_or("another index")
        );
        if let Some(index) = index {
            hint = format!(
                "add this to the manifest:\n[[pip.extra-index]]\nurl = {}\npackages = [\"{name}\"]",
                toml::Value::from(index.as_str())
            );
        }
    }
    if let Some(successor) = successor(name) {
        message += &format!("\n{name} became {successor}");
        hint = format!(
            "{successor} is no drop-in replacement, so use a version of what requires {name} that has moved to it"
        );
    }
    Problem::failed(format!("{message}\nrequired by: {chain}")).hint(hint)
}

pub fn broken(unmet: &[Unmet]) -> Problem {
    let mut names: Vec<_> = unmet.iter().map(|unmet| format!("\"{}\"", unmet.package)).collect();
    names.dedup();
    let lines = text::tail(&text::join(unmet, "\n").replace("the image has", "the image would have"), 30);
    Problem::failed(format!("this would break packages of the base:\n{lines}")).hint(format!(
        "change the requirement, upgrade or `remove` them, or add `allow-broken = [{}]` to [pip]",
        names.join(", ")
    ))
}
