//! The files that are laid over the image while a step runs.

use anyhow::Result;

use super::setting::Step;
use crate::execute::assembly::Assembly;
use crate::execute::transfers;
use crate::inputs::record::{self, Access};
use crate::inputs::transfer::Transfer;
use crate::machine::grants::Host;
use crate::oci::layer::Tree;

impl Step<'_, '_> {
    /// The step's own, and those that a container or the proxy would give it.
    pub fn mounts(&self, access: Option<&Access>) -> Vec<Transfer> {
        let Assembly { format, ref tree, .. } = *self.assembly;
        let file = |to: String, text: String| Transfer { to, text: Some(text), ..Transfer::default() };
        let mut all = Vec::new();
        for name in self.run.sources.iter().filter(|name| self.given.is_image(name)) {
            all.push(Transfer { source: Some(name.clone()), to: format!("/src/{name}"), ..Transfer::default() });
        }
        if (self.is_as_in_a_container() || self.run.is_recorded()) && tree.find("etc").is_some() {
            let mut hosts = String::from("127.0.0.1 localhost mlimg\n::1 localhost\n");
            for (name, host) in &self.assembly.machine.grants.hosts {
                // Any name that is not here leads to the proxy.
                if let Host::At(address) = host {
                    hosts += &format!("{address} {name}\n");
                }
            }
            all.push(file("/etc/hosts".into(), hosts));
        }
        if let Some(access) = access {
            all.extend(record::settings_files(format, access, tree).into_iter().map(|(path, text)| file(path, text)));
            if record::ssh::needs_keyscan(&self.run.program.to_string(), tree) {
                let script = file(record::ssh::KEYSCAN_PLACE.into(), record::ssh::KEYSCAN_SCRIPT.into());
                all.push(Transfer { mode: "755".parse().ok(), ..script });
            }
        }
        all.extend(self.run.mounts.iter().cloned());
        all
    }

    /// The image's files, with the step's own mounts.
    pub fn tree_with_mounts(&self) -> Result<Tree> {
        let layers = self.run.mounts.iter().map(|mount| transfers::mounted(self.assembly, self.given, mount));
        let mut tree = self.assembly.tree.clone();
        tree.add_layers(self.assembly.machine.store, &layers.collect::<Result<Vec<_>>>()?, 1).map(|()| tree)
    }
}
