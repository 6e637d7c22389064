//! The layer of a `[[copy]]`.

use anyhow::{Context, Result, bail};

use super::assembly::{Assembly, cached_layer};
use super::clock::Clock;
use super::given::Given;
use super::transfers::files_of;
use crate::documents::manifest::Copy;
use crate::graph::Role;
use crate::inputs::transfer::{Chosen, Destination, Manner, Times};
use crate::oci::layer::{Layer, Tree};
use crate::packages::accounts::Accounts;
use crate::packages::source::{Files, Item, Place};
use crate::platform::store::{Digest, Store, key};
use crate::report::Problem;
use crate::text;

key! {
    /// With the name of a single file.
    struct CopiedFiles: "copied" => (Files, String) { tree: Digest }
}
key! {
    /// Nothing else of the image below counts, so the layer fits any base.
    struct LayerOfEntries: "copy" => Layer { headers_and_contents: Vec<(Digest, Option<Digest>)> }
}

pub fn add(assembly: &mut Assembly, given: &Given, copy: &Copy) -> Result<()> {
    let failed = || format!("cannot copy to {}", copy.to);
    let (files, name) = gather(assembly, given, copy).with_context(failed)?;
    let excluded = copy.exclude.matcher(assembly.format)?;
    let files = files.retain(|path, item| !excluded.matches(path, matches!(item, Item::Folder)));
    let layer = layer(assembly, copy, &files, &name).with_context(failed)?;
    assembly.push(layer, &given.node.site.label)?;
    tell_of_links(&assembly.tree, copy, &files);
    Ok(())
}

/// Fails if the local files or the source that it takes are not there.
pub fn check_copied(assembly: &Assembly, copy: &Copy) -> Result<()> {
    gather_at_hand(assembly, copy).map(drop).with_context(|| format!("cannot copy to {}", copy.to))
}

/// Lets a copy of these local files be built without them.
pub fn keep_copied(store: &Store, files: Files, name: &str) -> Result<()> {
    store.remember(&CopiedFiles { tree: Copy::hash(&files, name)? }, &(files.keep(store)?, name.to_owned()))
}

/// The files, and the name of a single one.
fn gather(assembly: &Assembly, given: &Given, copy: &Copy) -> Result<(Files, String)> {
    let files = match &copy.from {
        Some(Place::Source(name, path)) if given.is_image(name) => files_of(given.named(name)?.image()?, path)?,
        Some(Place::Step(step, path)) => {
            let report = given.get(&Role::Step)?.image()?.state.steps.last();
            report.with_context(|| format!("the step {step} has no outputs"))?.result.outputs.below(path)?
        }
        _ => return gather_at_hand(assembly, copy),
    };
    Ok((files, copy.file_name()))
}

/// The same for files that need nothing to be built.
fn gather_at_hand(assembly: &Assembly, copy: &Copy) -> Result<(Files, String)> {
    if let Some(Place::Source(source, path)) = &copy.from {
        let first = assembly.sources.get(source)?.1.0.keys().next().cloned().unwrap_or_default();
        return Ok((assembly.sources.below(source, path)?, if path.is_empty() { first } else { copy.file_name() }));
    }
    if let Some(target) = &copy.link {
        return Ok((Files::single(Item::Link(target.clone())), copy.file_name()));
    }
    if let Some(kept) = copy.tree.and_then(|tree| recall(assembly.machine.store, tree)) {
        return Ok(kept);
    }
    match copy.local_files(assembly.folder, assembly.format)? {
        Some((files, digest)) if copy.tree == Some(digest) => Ok((files, copy.file_name())),
        _ => bail!(Problem::usage("its files are not the ones that were locked").hint("run `mlimg lock` again")),
    }
}

fn recall(store: &Store, tree: Digest) -> Option<(Files, String)> {
    let is_usable =
        |(files, name): &(Files, String)| Copy::hash(files, name).ok() == Some(tree) && files.is_stored(store);
    store.recall(&CopiedFiles { tree }).filter(is_usable)
}

fn layer(assembly: &Assembly, copy: &Copy, files: &Files, name: &str) -> Result<Layer> {
    let Assembly { machine, format, ref tree, .. } = *assembly;
    let user = assembly.state.user.as_ref().filter(|_| copy.belongs_to_user());
    let owner = match (&copy.owner, user) {
        (None, _) => None,
        (_, Some(user)) => Some((user.uid, user.gid)),
        (Some(owner), _) => {
            let identity = Accounts::read(machine.store, tree)?.identity(owner.as_str())?;
            Some((identity.uid, identity.gid))
        }
    };
    let destination = Destination {
        tree,
        to: copy.to.as_str(),
        owner,
        mode_of_new_folders: None,
        times: assembly.clock.map(Clock::time).map_or(Times::Fixed, Times::WhereReplacing),
        manner: Manner::Beside { home: user.map(|user| user.home.as_str()), is_link: copy.link.is_some() },
    };
    let placed = destination.place(Chosen::of_files(files, name, copy.mode.map(|mode| mode.0)))?;
    let key = LayerOfEntries { headers_and_contents: placed.hashes() };
    cached_layer(machine, format, &key, || placed.write(machine.store, copy.to.as_str()))
}

/// Of those that lead out of the copied folder: they are followed, or may lead nowhere in the image.
fn tell_of_links(tree: &Tree, copy: &Copy, files: &Files) {
    let is_dangling = |path: &str, target: &str| {
        let climbs = target.split('/').take_while(|part| *part == "..").count() > path.matches('/').count();
        climbs && !path.is_empty() && tree.find(&format!("{}/{path}", copy.to)).is_none()
    };
    let mut followed = Vec::new();
    let mut dangling = Vec::new();
    for (path, item) in &files.0 {
        match item {
            Item::File(file) if file.is_behind_a_link() => followed.push(path),
            Item::Link(target) if is_dangling(path, target) => dangling.push(path),
            _ => {}
        }
    }
    if !followed.is_empty() {
        tracing::info!("{} gets the files that these link to: {}", copy.to, text::some_of(&followed, 5));
    }
    if !dangling.is_empty() {
        let links = text::some_of(&dangling, 5);
        tracing::warn!("in {}, these links lead out of the copied folder, and so far to nothing: {links}", copy.to);
    }
}
