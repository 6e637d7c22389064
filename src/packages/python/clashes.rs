//! Who gets a path that several packages fill with different bytes.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::PackageName;
use crate::report::Problem;
use crate::text;

/// Names that a project's checkout has at its top, and that reach a wheel when its build takes in too much.
const STRAY_NAMES: &str = "__init__ __pycache__ benchmark benchmarks build build_backend build_utils conftest doc \
    docs example examples licenses noxfile samples scripts setup test tests versioneer";
const DOCUMENTS: &str = "authors changelog changes contributing copying history licence license notice readme";
const PROJECT_FILES: &str = "pyproject.toml setup.cfg tox.ini manifest.in requirements.txt py.typed";

/// One package's bytes for a path.
#[derive(Debug, Clone)]
pub struct Claim {
    pub package: PackageName,
    /// Whether they are in the image already.
    pub is_installed: bool,
}

pub struct Rules<'a> {
    /// The real paths of the folders at whose top a file can be a stray.
    pub folders: &'a [String],
    pub prefer: &'a [PackageName],
    /// The winners that the lock has for stray files.
    pub recorded: &'a BTreeMap<String, PackageName>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    /// Each path, with a package that gives it up.
    pub losers: Vec<(String, PackageName)>,
    pub stray: BTreeMap<String, PackageName>,
    /// For the stray files that the lock does not have yet.
    pub warnings: Vec<String>,
}

impl Rules<'_> {
    /// Fails if neither `prefer` nor the rule for stray files names a winner.
    pub fn decide(&self, clashes: &BTreeMap<String, Vec<Claim>>) -> Result<Outcome> {
        let (mut outcome, mut unsettled, mut new) =
            (Outcome::default(), BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (path, claims) in clashes {
            let (names, full): (Vec<_>, _) = (claims.iter().map(|claim| &claim.package).collect(), format!("/{path}"));
            let by_rule = || {
                let first = claims.iter().min_by_key(|claim| (!claim.is_installed, &claim.package));
                first.map(|claim| &claim.package).filter(|_| self.is_stray(path, &names))
            };
            let winner = if let Some(preferred) = self.prefer.iter().find(|name| names.contains(name)) {
                preferred
            } else if let Some(recorded) = self.recorded.get(&full).filter(|name| names.contains(name)) {
                recorded
            } else if let Some(first) = by_rule() {
                outcome.stray.insert(full.clone(), first.clone());
                if !self.recorded.contains_key(&full) {
                    new.entry((names.clone(), first)).or_default().push(full);
                }
                first
            } else {
                unsettled.entry(names).or_default().push(full);
                continue;
            };
            outcome
                .losers
                .extend(names.iter().filter(|name| **name != winner).map(|name| (path.clone(), (*name).clone())));
        }
        if let Some(example) = unsettled.keys().next().map(|names| names[0]) {
            let line = |(names, paths): (_, &Vec<_>)| {
                format!("    {}: {}", text::join(names, " and "), text::some_of(paths, 3))
            };
            let lines = text::join(unsettled.iter().map(line), "\n");
            bail!(Problem::failed(format!("packages have different bytes at the same path:\n{lines}")).hint(format!(
                "name the winner in [pip], as in `prefer = [\"{example}\"]`, or leave one out (`remove` takes one out of the base)"
            )));
        }
        outcome.warnings.extend(new.iter().map(|((names, winner), paths)| {
            let (names, paths) = (text::join(names, " and "), text::some_of(paths, 3));
            format!("{names} each ship a stray {paths}; the image gets that of {winner}, unless `prefer` names another")
        }));
        Ok(outcome)
    }

    fn is_stray(&self, path: &str, packages: &[&PackageName]) -> bool {
        let below = self.folders.iter().filter_map(|folder| path.strip_prefix(folder)?.strip_prefix('/'));
        let Some(inner) = below.min_by_key(|inner| inner.len()).map(str::to_lowercase) else { return false };
        let (top, is_in_folder) = inner.split_once('/').map_or((inner.as_str(), false), |(top, _)| (top, true));
        let module = top.trim_end_matches(".py");
        let is_document = !is_in_folder
            && (PROJECT_FILES.split(' ').any(|name| name == top)
                || DOCUMENTS.split(' ').any(|name| top.starts_with(name))
                    && !top.ends_with(".py")
                    && !top.ends_with(".so"));
        // A package named `examples` means to have that folder.
        (is_document || STRAY_NAMES.split(' ').any(|name| name == module))
            && packages.iter().all(|name| name.as_dist_info_name() != module)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decide(path: &str, packages: [&str; 2], prefer: &[&str], recorded: &[&str]) -> Result<Outcome> {
        let claim = |name: &str| Claim { package: name.parse().unwrap(), is_installed: name == "base" };
        let prefer: Vec<_> = prefer.iter().map(|name| name.parse().unwrap()).collect();
        let recorded = recorded.iter().map(|name| (format!("/{path}"), name.parse().unwrap())).collect();
        let rules = Rules { folders: &["usr".into(), "usr/site".into()], prefer: &prefer, recorded: &recorded };
        rules.decide(&[(path.to_owned(), packages.map(claim).to_vec())].into())
    }

    fn loser(outcome: Result<Outcome>) -> String {
        outcome.unwrap().losers[0].1.to_string()
    }

    #[test]
    fn only_what_a_checkout_has_at_its_top_is_a_stray() {
        for path in ["site/build_backend.py", "site/LICENSE", "site/tests/unit/a.py", "site/README.md", "LICENSE.txt"] {
            let outcome = decide(&format!("usr/{path}"), ["b", "a"], &[], &[]).unwrap();
            assert_eq!(outcome.stray[&format!("/usr/{path}")].as_ref(), "a");
            assert_eq!(outcome.warnings.len(), 1);
        }
        for path in [
            "site/cv2/__init__.py",
            "site/cv2/LICENSE",
            "site/six.py",
            "site/license_expression/a.py",
            "site/history.py",
            "bin/test",
        ] {
            let error = decide(&format!("usr/{path}"), ["b", "a"], &[], &[]).unwrap_err();
            assert!(error.to_string().contains(&format!("b and a: /usr/{path}")), "{error}");
        }
        assert!(decide("usr/site/examples/__init__.py", ["examples", "a"], &[], &[]).is_err());
    }

    #[test]
    fn prefer_wins_over_the_lock_and_that_over_the_base() {
        let path = "usr/site/setup.py";
        assert_eq!(loser(decide(path, ["a", "base"], &[], &[])), "a");
        assert_eq!(loser(decide(path, ["a", "base"], &[], &["a"])), "base");
        assert_eq!(loser(decide(path, ["a", "base"], &["base"], &["a"])), "a");
    }
}
