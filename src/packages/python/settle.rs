//! Fits wheels onto a base: which of the base's files go, and who gets a path that two want.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::clashes::{Claim, Rules};
use super::{Distribution, Fetcher, Inventory, Layout, PackageName, Plan};
use crate::oci::image::Image;
use crate::oci::layer::{Shape, Tree};
use crate::platform::parallel;
use crate::platform::store::PARALLEL_TRANSFERS;
use crate::report::Problem;

pub struct Settled {
    /// The base's files and folders to delete.
    pub deleted: Vec<PathBuf>,
    /// One for each of the plan's wheels.
    pub layouts: Vec<Layout>,
    /// The winners of the stray files that the plan does not have.
    pub stray: BTreeMap<String, PackageName>,
}

/// `tree` is that of `image`, and loses what is deleted.
pub fn settle(fetcher: &Fetcher, image: &Image, tree: &mut Tree, plan: &Plan) -> Result<Settled> {
    let machine = fetcher.indexes.machine;
    // Most builds neither replace nor overlap anything, and then nothing has to run in the base.
    let inventory = || Inventory::of(machine, image, &plan.python.executable);
    let replaced = plan.packages.iter().filter(|pin| pin.replaces.is_some()).map(|pin| &pin.name);
    let leaving: Vec<_> = replaced.chain(plan.removed.keys()).collect();
    let deleted = if leaving.is_empty() { Vec::new() } else { uninstall(tree, &inventory()?, &leaving, plan)? };

    let wheels: Vec<_> = plan.packages.iter().filter(|pin| pin.is_wheel()).collect();
    let mut layouts = parallel::map(PARALLEL_TRANSFERS, &wheels, |pin| {
        Layout::new(pin.name.clone(), pin.sha256, fetcher.outline(pin)?, &plan.python, tree)
            .with_context(|| format!("{} is not a valid wheel", pin.file))
    })?;
    let mut claims = claims(&layouts, tree)?;
    if claims.values().flatten().any(|claim| claim.package.is_none()) {
        let inventory = inventory()?;
        let staying = inventory.visible().into_iter().filter(|(name, _)| !leaving.contains(&name));
        let owners = owners(tree, staying);
        for (path, claims) in &mut claims {
            // A file that no package owns is simply overwritten, as pip would.
            claims.retain_mut(|claim| {
                claim.package = claim.package.take().or_else(|| owners.get(path).cloned());
                claim.package.is_some()
            });
        }
    }
    let known = |contents: Vec<Content>| {
        let claim = |content: Content| Some(Claim { package: content.package?, is_installed: content.is_installed });
        contents.into_iter().filter_map(claim).collect()
    };
    let clashes =
        claims.into_iter().filter(|(_, contents)| differ(contents)).map(|(path, contents)| (path, known(contents)));
    let folders = [&plan.python.purelib, &plan.python.platlib, &plan.python.data].map(|folder| tree.resolve(folder));
    let folders = folders.into_iter().collect::<Result<Vec<_>>>()?;
    let outcome =
        Rules { folders: &folders, prefer: &plan.prefer, recorded: &plan.stray }.decide(&clashes.collect())?;
    outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    for (path, loser) in outcome.losers {
        if let Some(layout) = layouts.iter_mut().find(|layout| layout.name == loser) {
            layout.files.remove(&path);
            layout.yielded.push(path);
        }
    }
    Ok(Settled { deleted, layouts, stray: outcome.stray })
}

struct Content {
    /// `None` for a file of the base whose owner is not known yet.
    package: Option<PackageName>,
    is_installed: bool,
    size_and_crc: (u64, u32),
}

/// The paths for which there is more than one content.
fn claims(layouts: &[Layout], tree: &Tree) -> Result<BTreeMap<String, Vec<Content>>> {
    let mut all = Vec::from_iter(layouts.iter().flat_map(|layout| layout.files.keys().map(move |path| (path, layout))));
    all.sort_by_key(|(path, _)| *path);
    let mut contested = BTreeMap::new();
    let mut later = all.as_slice();
    for wheels in all.chunk_by(|one, next| one.0 == next.0) {
        let (path, first) = wheels[0];
        later = &later[wheels.len()..];
        let mut longer = later.iter().map_while(|(other, layout)| Some((other.strip_prefix(path.as_str())?, layout)));
        let below = longer.find(|(rest, _)| rest.starts_with('/'));
        let in_base = tree.get(path).map(|node| &node.shape);
        if below.is_some() || in_base == Some(&Shape::Folder) {
            let other = below.map_or("the base".to_owned(), |(_, layout)| layout.name.to_string());
            let problem = Problem::failed(format!("{} has a file at /{path}, where {other} has a folder", first.name));
            bail!(problem.hint("leave one of them out"));
        }
        if wheels.len() == 1 && in_base.is_none() {
            continue;
        }
        let claim = |(_, layout): &(_, &Layout)| Content {
            is_installed: false,
            package: Some(layout.name.clone()),
            size_and_crc: layout.files[path].size_and_crc(),
        };
        let mut claims: Vec<_> = wheels.iter().map(claim).collect();
        if let Some(Shape::File { size, crc, .. }) = in_base {
            claims.push(Content { package: None, is_installed: true, size_and_crc: (*size, *crc) });
        }
        if differ(&claims) {
            contested.insert(path.clone(), claims);
        }
    }
    Ok(contested)
}

fn differ(claims: &[Content]) -> bool {
    claims.windows(2).any(|pair| pair[0].size_and_crc != pair[1].size_and_crc)
}

/// The real paths of a distribution's files, those in its folders included.
fn real_files(tree: &Tree, distribution: &Distribution) -> Vec<String> {
    let mut todo: Vec<_> = distribution.files.iter().filter_map(|path| tree.place(path).ok()).collect();
    // Some RECORDs list a shared folder, such as site-packages itself.
    todo.retain(|path| !Path::new(&distribution.site).starts_with(format!("/{path}")));
    let mut files = Vec::new();
    while let Some(path) = todo.pop() {
        match tree.get(&path) {
            Some(node) if !node.children.is_empty() => {
                todo.extend(node.children.keys().map(|name| format!("{path}/{name}")))
            }
            Some(_) => files.push(path),
            None => {}
        }
    }
    files
}

fn owners<'a>(
    tree: &Tree,
    distributions: impl Iterator<Item = (PackageName, &'a Distribution)>,
) -> HashMap<String, PackageName> {
    distributions
        .flat_map(|(name, distribution)| {
            real_files(tree, distribution).into_iter().map(move |path| (path, name.clone()))
        })
        .collect()
}

/// Takes the `leaving` packages out of `tree`, and returns the topmost paths that went.
fn uninstall(tree: &mut Tree, inventory: &Inventory, leaving: &[&PackageName], plan: &Plan) -> Result<Vec<PathBuf>> {
    let scheme = &plan.python;
    let folders =
        [&scheme.purelib, &scheme.platlib, &scheme.scripts, &scheme.headers].map(|folder| tree.resolve(folder));
    let folders = folders.into_iter().collect::<Result<Vec<_>>>()?;
    let position = |folder: &str| inventory.path.iter().position(|entry| entry[1..] == *folder.trim_start_matches('/'));
    // Where the install folder does not exist yet, Python will put it before the system's.
    let own_position = position(&folders[0]);
    let shared = owners(tree, inventory.visible().into_iter().filter(|(name, _)| !leaving.contains(&name)));

    let mut files = BTreeSet::new();
    for name in leaving {
        for distribution in inventory.all.iter().filter(|distribution| distribution.is_named(name)) {
            let is_own = folders.contains(&distribution.site[1..].to_owned());
            let will_be_hidden =
                !is_own && !plan.removed.contains_key(*name) && own_position < position(&distribution.site);
            match (distribution.belongs_to_apt(), will_be_hidden) {
                (_, true) => {}
                (false, false) => {
                    files.extend(real_files(tree, distribution).into_iter().filter(|path| !shared.contains_key(path)))
                }
                (true, false) => bail!(
                    Problem::failed(format!("the base's {name} belongs to apt, so pip's list cannot take it out"))
                        .hint("name its Debian package in `remove` in [apt]")
                ),
            }
        }
    }
    let bytecode: Vec<_> = files.iter().flat_map(|path| bytecode_of(tree, path)).collect();
    let mut gone = BTreeSet::new();
    for path in files.into_iter().chain(bytecode) {
        // A folder left empty would still import, as a namespace package.
        for path in Path::new(&path).ancestors() {
            let is_needed = folders.iter().any(|folder| Path::new(folder).starts_with(path));
            if is_needed || tree.get(&path.to_string_lossy()).is_none_or(|node| !node.children.is_empty()) {
                break;
            }
            tree.remove(&path.to_string_lossy());
            gone.insert(path.to_owned());
        }
    }
    Ok(gone.iter().filter(|path| path.parent().is_none_or(|parent| !gone.contains(parent))).cloned().collect())
}

fn bytecode_of(tree: &Tree, source: &str) -> Vec<String> {
    let Some((folder, stem)) = source.strip_suffix(".py").and_then(|path| path.rsplit_once('/')) else {
        return Vec::new();
    };
    let (cache, prefix) = (format!("{folder}/__pycache__"), format!("{stem}."));
    let names = tree.get(&cache).into_iter().flat_map(|node| node.children.keys());
    names.filter(|name| name.starts_with(&prefix)).map(|name| format!("{cache}/{name}")).collect()
}
