//! The layer that every image ends with: its user, its working folder and its own lock.

use std::collections::BTreeMap;

use anyhow::Result;

use super::assembly::Assembly;
use crate::documents::lockfile::{EMBEDDED, Masks};
use crate::graph::operation::{Describe, Downloads};
use crate::inputs::record::Response;
use crate::oci::layer::{Entry, Kind, LayerWriter};
use crate::packages::accounts;

pub fn add(assembly: &mut Assembly, description: &Describe, label: &str) -> Result<()> {
    let store = assembly.machine.store;
    let tree = &assembly.tree;
    let mut lock = description.lock.clone();
    if let Downloads::AsSeen { hidden } = &description.downloads {
        for step in &mut lock.steps {
            let report = assembly.state.steps.iter().find(|report| report.step == step.name.as_str());
            let files = report.iter().flat_map(|report| &report.recording.responses).filter(|it| it.page().is_none());
            step.responses = files.map(|response| Response { made: None, ..response.clone() }).collect();
        }
        Masks::new(hidden, None).hide_in_description(&mut lock)?;
    }
    lock.name_own_wheels(assembly.state.packages.as_ref().map_or(&[], |plan| &plan.packages));
    lock.user.clone_from(&assembly.state.user);
    let embedded = lock.to_toml()?.into_bytes();
    let mut files =
        vec![(Entry::new(tree.place(EMBEDDED)?, Kind::File { size: embedded.len() as u64 }, 0o644), embedded)];
    if let Some(workdir) = &assembly.state.new_workdir {
        let (uid, gid) = lock.user.as_ref().map_or((0, 0), |user| (user.uid, user.gid));
        files.push((Entry::new(tree.resolve(workdir.as_str())?, Kind::Folder, 0o755).owned_by(uid, gid), Vec::new()));
    }
    if let Some(user) = &lock.user {
        files.append(&mut accounts::entries(store, tree, user)?);
    }
    let mut entries: BTreeMap<_, _> = files.into_iter().map(|file| (file.0.path.clone(), file)).collect();
    tree.add_parents(&mut entries, |folder| (folder, Vec::new()))?;
    let mut writer = LayerWriter::new(store)?;
    entries.values().try_for_each(|(entry, content)| writer.append(entry, content.as_slice()))?;
    assembly.image.push(writer.finish()?, label);
    assembly.state.tree_is_behind = true;
    // A stage that is copied from may have this layer's files.
    assembly.state.files.extend(assembly.image.layers.last().map(|layer| layer.blob.digest));
    Ok(())
}
