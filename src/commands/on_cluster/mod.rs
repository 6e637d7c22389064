//! `--on kubernetes`: a build in a Job. Its inputs and its image travel through the repository of the shared cache.

mod given;
pub mod in_pod;
mod order;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use oci_spec::distribution::Reference;

use super::bundle::{self, Extent};
use super::locked::Locked;
use crate::machine::Machine;
use crate::machine::kubernetes::{BuildJob, Cluster};
use crate::oci::image::Location;
use crate::oci::registry::{Artifact, Destination};
use crate::packages::accounts::Replacement;
use crate::platform::store::Digest;
use crate::report::Problem;
use order::{Order, Outcome};

/// So many Jobs run at once.
pub const MOST_JOBS: usize = 16;

pub struct Jobs {
    pub cluster: Cluster,
    pub image: String,
    pub resources: BTreeMap<String, String>,
    pub node_labels: BTreeMap<String, String>,
}

/// The shared caches of a build.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub read: &'a [Reference],
    pub written: &'a [Reference],
}

impl<'a> Shared<'a> {
    /// Where a Job finds its inputs, and leaves its image.
    pub fn repository(&self) -> Result<&'a Reference> {
        let problem = Problem::usage("--on kubernetes needs a shared cache, through which your files travel");
        let hint = "name a private repository: --cache REF, or for buildx --cache-to type=registry,ref=REF,mode=max";
        Ok(self.written.first().ok_or(problem.hint(hint))?)
    }
}

impl Jobs {
    /// Afterwards the store has the image, but for the layers, which it gets if they are read.
    pub fn build(
        &self,
        machine: &Machine,
        locked: &Locked,
        user: Option<&Replacement>,
        shared: Shared,
    ) -> Result<Digest> {
        if !machine.grants.ssh.is_empty() {
            let hint = "build it here once with the same shared cache, and then leave out --ssh";
            bail!(Problem::usage("a Job cannot use this machine's SSH keys").hint(hint));
        }
        let repository = shared.repository()?;
        let table = bundle::inputs_of(machine, locked, Extent::OnlyHere)?;
        let mut parts = vec![("application/json", machine.store.put(serde_json::to_vec(&table)?.as_slice())?)];
        parts.extend(table.blobs.iter().map(|blob| ("application/octet-stream", *blob)));
        let artifact = Artifact { kind: "application/vnd.mlimg.inputs.v1", parts, annotations: BTreeMap::new() };
        let inputs =
            Destination::new(&machine.http, &machine.settings, repository).send_artifact(machine.store, &artifact)?;

        let mut grants = (*machine.grants).clone();
        if let Locked::Whole(whole) = locked {
            let value_of = |name: &String| Some((name.clone(), machine.grants.secret(name, &whole.secret_variables)?));
            grants.secrets.extend(whole.secret_variables.iter().filter_map(value_of));
        }
        let order = Order {
            version: order::VERSION.into(),
            inputs,
            // With that, a second pod finds the steps of the first.
            cache_from: shared.written.iter().chain(shared.read).cloned().collect(),
            cache_to: shared.written.to_vec(),
            user: user.cloned(),
            grants,
        };
        let registries = order.cache_from.iter().chain(&table.images_elsewhere);
        let (mut files, variables) = given::of_machine(machine, registries)?;
        files.insert(order::FILE, serde_json::to_vec(&order)?);

        let platform = locked.platform();
        let mark = &format!("{} {platform}", machine.target.clone().unwrap_or_else(|| locked.name()));
        let Self { image, resources, node_labels, .. } = self;
        let job = BuildJob { image, platform, resources, node_labels, arguments: &["job"], files, variables, mark };
        let digest =
            serde_json::from_str::<Outcome>(&job.run(&self.cluster)?).context("the pod's result is broken")??;
        let pushed = repository.clone_with_digest(digest.to_string());
        Ok(machine.lazy().locate(&Location::Name(pushed.whole(), pushed), platform, Path::new("."))?.0)
    }
}
