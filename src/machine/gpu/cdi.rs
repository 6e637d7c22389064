//! GPUs as the Container Device Interface describes them. Its hooks are imitated, never run.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Deserialize;

use super::{Access, Selection};
use crate::machine::sandbox::Mount;
use crate::platform::files;
use crate::report::Problem;
use crate::text;

const KIND: &str = "nvidia.com/gpu";
const REGENERATE: &str = "make it again with `nvidia-ctk cdi generate`, as it must be after a driver upgrade";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    env: Vec<String>,
    device_nodes: Vec<Node>,
    mounts: Vec<Bind>,
    hooks: Vec<Hook>,
    additional_gids: Vec<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    path: PathBuf,
    host_path: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bind {
    host_path: PathBuf,
    container_path: PathBuf,
    #[serde(default)]
    options: Vec<String>,
}

#[derive(Deserialize)]
struct Hook {
    #[serde(default)]
    args: Vec<String>,
}

/// `None` if no folder has a spec for NVIDIA's GPUs. A later folder wins.
pub fn find(folders: &[PathBuf], selection: &Selection) -> Result<Option<Access>> {
    let is_spec = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "json" || extension == "yaml");
    for path in folders.iter().rev().flat_map(|folder| files::list(folder)).filter(is_spec) {
        let Some(content) = text::read(&path).ok().filter(|content| content.contains(KIND)) else { continue };
        let spec: Spec = serde_saphyr::from_str(&content).map_err(|error| {
            Problem::machine(format!("{} is not a CDI spec: {error}", path.display())).hint(REGENERATE)
        })?;
        if spec.kind == KIND {
            return spec.access(&path, selection).map(Some);
        }
    }
    Ok(None)
}

impl Spec {
    fn access(&self, path: &Path, selection: &Selection) -> Result<Access> {
        let mut access = Access { origin: format!("the CDI spec {}", path.display()), ..Access::default() };
        let named = |name: &String| {
            self.devices.iter().find(|device| device.name == *name).ok_or_else(|| {
                let known = text::join(self.devices.iter().map(|device| &device.name), ", ");
                Problem::machine(format!("{} has no GPU {name}, only {known}", path.display()))
            })
        };
        let devices: Vec<_> = match selection {
            Selection::Named(names) => names.iter().map(named).collect::<Result<_, _>>()?,
            _ => {
                access.environment = selection.variables();
                self.devices.iter().collect()
            }
        };
        for edits in [&self.container_edits].into_iter().chain(devices.iter().map(|device| &device.container_edits)) {
            edits.apply(&mut access);
        }
        // A service that is not running has no socket, and CUDA does without.
        access.mounts.retain(|mount| {
            mount.source.exists() || !["/run", "/var/run", "/tmp"].iter().any(|folder| mount.target.starts_with(folder))
        });
        if let Some(gone) = access.mounts.iter().find(|mount| !mount.source.exists()) {
            bail!(
                Problem::machine(format!("{} names {}, which does not exist", path.display(), gone.source.display()))
                    .hint(REGENERATE)
            );
        }
        access.mounts.sort_by(|one, other| one.target.cmp(&other.target));
        access.mounts.dedup_by(|one, other| one.target == other.target);
        Ok(access)
    }
}

impl Edits {
    fn apply(&self, access: &mut Access) {
        access.environment.extend(
            self.env.iter().filter_map(|entry| entry.split_once('=')).map(|(name, value)| (name.into(), value.into())),
        );
        access.groups.extend(&self.additional_gids);
        for node in &self.device_nodes {
            access.device(node.host_path.as_ref().unwrap_or(&node.path).clone(), node.path.clone());
        }
        access.mounts.extend(self.mounts.iter().map(|bind| Mount {
            source: bind.host_path.clone(),
            target: bind.container_path.clone(),
            writable: !bind.options.iter().any(|option| option == "ro"),
        }));
        for hook in &self.hooks {
            let words: Vec<_> = hook
                .args
                .iter()
                .flat_map(|word| word.splitn(if word.starts_with("--") { 2 } else { 1 }, '='))
                .collect();
            let values = |flag: &'static str| words.windows(2).filter(move |pair| pair[0] == flag).map(|pair| pair[1]);
            access.links.extend(
                values("--link")
                    .filter_map(|link| link.split_once("::"))
                    .map(|(target, place)| (target.into(), place.into())),
            );
            access.libraries.extend(values("--folder").map(str::to_owned));
        }
    }
}
