//! Where each package's files go, and who gets a path that several have.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use rattler_conda_types::PackageRecord;

use super::solve::name_in;
use super::{Contents, Pin, Plan, archive};
use crate::machine::Machine;
use crate::platform::{files, parallel};
use crate::text;

/// Relative to the prefix.
pub fn place(plan: &Plan, contents: &Contents, path: &str) -> Result<String> {
    let path = match path.split_once('/').filter(|_| contents.is_for_any_python()) {
        Some(("site-packages", rest)) => {
            format!("{}/{rest}", plan.site_packages.as_ref().context("it needs Python, which the prefix lacks")?)
        }
        Some(("python-scripts", rest)) => format!("bin/{rest}"),
        _ => path.to_owned(),
    };
    let linked = |(link, real)| Some(format!("{real}/{}", path.strip_prefix(link as &String)?.strip_prefix('/')?));
    Ok(plan.linked_folders.iter().find_map(linked).unwrap_or(path))
}

/// The path of the launcher for `NAME = MODULE:FUNCTION`.
pub fn launcher(entry_point: &str) -> String {
    format!("bin/{}", entry_point.split('=').next().unwrap_or_default().trim())
}

/// Fills in what only the packages' files and their order tell. `records` are the whole environment's.
pub fn settle(machine: &Machine, plan: &mut Plan, records: Vec<PackageRecord>) -> Result<()> {
    let all = parallel::map(machine.workers, &plan.packages, |pin| Contents::of(machine.store, pin))?;
    let order = PackageRecord::sort_topologically(records);
    for pin in &mut plan.packages {
        let users = order.iter().filter(|record| record.depends.iter().any(|need| name_in(need) == pin.name));
        let users: BTreeSet<_> = users.map(|record| record.name.as_normalized().to_owned()).collect();
        pin.required_by = users.into_iter().collect();
    }
    plan.linked_folders = linked_folders(machine, plan, &all)?;
    plan.bytecode &= all.iter().any(Contents::is_for_any_python);
    let position =
        |record: &PackageRecord| plan.packages.iter().position(|pin| pin.name == record.name.as_normalized());
    let (mut owners, mut clashes) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for position in order.iter().filter_map(position).collect::<Vec<_>>() {
        let (contents, name) = (&all[position], plan.packages[position].name.clone());
        let launchers = contents.entry_points.iter().map(|line| (launcher(line), Some(line)));
        let files = contents.files.iter().filter(|file| file.path_type != "directory");
        for (path, hash) in files.map(|file| (file.path.clone(), file.sha256.as_ref())).chain(launchers) {
            let path = place(plan, contents, &path).with_context(|| format!("cannot install {name}"))?;
            if let Some((loser, other)) = owners.insert(path.clone(), (position, hash))
                && loser != position
            {
                if other != hash {
                    clashes.entry((plan.packages[loser].name.clone(), name.clone())).or_default().push(path.clone());
                }
                plan.packages[loser].yields.push(path);
            }
        }
        let has = |kind| contents.paths().any(|path| path == format!("bin/.{name}-{kind}-link.sh"));
        if has("pre") {
            tracing::warn!("{name} has a pre-link script, which is not run, as in micromamba");
        }
        plan.post_link.extend(has("post").then(|| name.clone()));
    }
    for ((loser, winner), paths) in clashes {
        let paths = text::some_of(&paths, 3);
        tracing::warn!("{loser} and {winner} differ at {paths}; the image gets those of {winner}, installed later");
    }
    Ok(())
}

/// A layer that wrote below another's link would replace that link with a folder.
fn linked_folders(machine: &Machine, plan: &Plan, all: &[Contents]) -> Result<BTreeMap<String, String>> {
    let (mut links, mut folders) = (BTreeMap::<_, (&Pin, _)>::new(), BTreeSet::new());
    for (pin, contents) in plan.packages.iter().zip(all) {
        for file in &contents.files {
            let path = place(plan, contents, &file.path).with_context(|| format!("cannot install {}", pin.name))?;
            folders.extend(path.match_indices('/').map(|(end, _)| path[..end].to_owned()));
            links.extend((file.path_type == "softlink").then_some((path, (pin, &file.path))));
        }
    }
    let mut found = BTreeMap::new();
    for (link, (pin, own)) in links.into_iter().filter(|(link, _)| folders.contains(link)) {
        archive::visit(machine.store, pin, "pkg", |path, entry| {
            if let Some(target) = entry.link_name()?.filter(|_| path == own) {
                found.insert(
                    link.clone(),
                    files::plain(&Path::new(&link).with_file_name(&*target)).display().to_string(),
                );
            }
            Ok(())
        })?;
    }
    Ok(found)
}
