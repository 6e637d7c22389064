//! What a manifest names of this machine, in its stages too. A lock may use no more than that.

use std::path::PathBuf;

use anyhow::Result;

use super::{Manifest, PipInputs};
use crate::packages::python::Project;
use crate::packages::source::{Place, Remote};
use crate::platform::store::Store;

impl Manifest {
    fn with_stages(&self) -> Vec<&Self> {
        let stages = self.stages.values().chain(self.base.as_deref());
        [self].into_iter().chain(stages.flat_map(Self::with_stages)).collect()
    }

    /// The variables that its steps take as secrets.
    pub fn secret_names(&self) -> impl Iterator<Item = String> {
        let steps = self.with_stages().into_iter().flat_map(|manifest| &manifest.sections.steps);
        steps.flat_map(|step| &step.secrets).map(ToString::to_string)
    }

    /// Its copies, sources, patches, contexts and local projects.
    pub fn named_paths(&self, store: &Store) -> Result<Vec<PathBuf>> {
        let mut all = Vec::new();
        for manifest in self.with_stages() {
            let mut own = Vec::new();
            for copy in &manifest.sections.copies {
                own.extend(if let Some(Place::Local(path)) = &copy.from { Some(path) } else { None });
            }
            for pin in manifest.sources.values() {
                own.extend(if let Some(Remote::Local(path)) = &pin.git { Some(path) } else { None });
                own.extend(pin.path.iter().chain(pin.patches.iter().flat_map(|patch| &patch.path)));
            }
            let transfers = manifest.sections.steps.iter().flat_map(|step| step.copy.iter().chain(&step.mounts));
            own.extend(transfers.flat_map(|transfer| &transfer.context));
            all.extend(own.into_iter().map(|path| manifest.folder().join(path)));
            all.extend(manifest.local_projects(store)?);
        }
        Ok(all)
    }

    fn local_projects(&self, store: &Store) -> Result<Vec<PathBuf>> {
        let mut inputs = PipInputs::read(&self.sections.pip, &self.path, &|_, _| Ok(None))?;
        // Reading a uv.lock runs uv, and its local packages are found through the project's own sources.
        if inputs.project.lock.as_ref().is_some_and(|lock| !lock.ends_with("uv.lock")) {
            inputs.project.read_lock(store)?;
        }
        if let Some(file) = &self.sections.conda.file {
            let environment = self.sections.conda.environment(&self.folder(), crate::oci::image::Platform::HOST);
            environment
                .iter()
                .try_for_each(|environment| inputs.add_environment(&self.folder().join(file), environment))?;
        }
        inputs.follow();
        let local = inputs.lines_mut().filter_map(|line| match line.requirement.project.clone()? {
            Project::Folder(folder) => Some(folder),
            Project::Git(ref link) if let Remote::Local(path) = &link.remote => Some(self.folder().join(path)),
            _ => None,
        });
        Ok(local.collect())
    }
}
