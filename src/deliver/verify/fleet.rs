//! The same checks on the nodes of a cluster.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::runtime::Runtime;
use super::{Check, Checks, Report, Request, Subject};
use crate::deliver::launch;
use crate::documents::installed;
use crate::documents::lockfile::Lock;
use crate::machine::Machine;
use crate::machine::kubernetes::{self, Cluster, Node, Pod};
use crate::machine::sandbox::Job;
use crate::platform::parallel;
use crate::platform::store::Digest;
use crate::report::{Finding, Problem};

const NODES_AT_ONCE: usize = 16;

#[derive(Serialize)]
pub struct Fleet {
    pub name: String,
    pub digest: Digest,
    runtime: &'static str,
    pub ok: bool,
    pub nodes: Vec<Report>,
}

impl Request {
    /// The subject's name is its repository, from which the nodes pull it.
    pub fn on_cluster(
        &self,
        machine: &Machine,
        subject: Subject,
        cluster: &Cluster,
        nodes: &[Option<Node>],
    ) -> Result<Fleet> {
        let (Subject { digest, image, .. }, embedded) = (subject, installed::lock_on_top(machine, subject.image)?);
        let lock = embedded.as_ref().map(|embedded| &embedded.lock);
        let (job, name) = (launch::limited(lock, Job::default()), lock.map_or(subject.name.to_owned(), Lock::name));
        let wishes = self.wishes(lock);
        let ranks = wishes.gpu.as_ref().and_then(|gpu| gpu.tensor_parallel).map_or(1, |ranks| usize::from(ranks.get()));
        let check = |node: &Option<Node>| {
            // A node is proven by all of its GPUs.
            let gpus = self.gpus.as_ref().map(|_| node.as_ref().map_or(0, |node| node.gpus).max(ranks));
            let mut spec = kubernetes::pod_spec(&format!("{}@{digest}", subject.name), &job, gpus);
            spec["nodeSelector"] = json!({"kubernetes.io/arch": image.platform().rsplit('/').next()});
            let mut node = node.as_ref().map(|node| node.name.clone());
            let outcome = match Pod::start(cluster, spec, node.as_deref(), self.timeout(&wishes)) {
                // The cluster as a whole refuses.
                Err(error) if Problem::is_the_machines(&error) => {
                    return Err(error);
                }
                pod => pod.and_then(|pod| {
                    node = Some(pod.node.clone());
                    self.verify(machine, Runtime::Kubernetes(pod), embedded.as_ref(), None, Some(subject))
                }),
            };
            let mut report = outcome.unwrap_or_else(|error| unchecked(&name, digest, &error));
            report.node = node.or(Some("any node".into()));
            Ok(report)
        };
        let nodes = parallel::map(NODES_AT_ONCE, nodes, check)?;
        Ok(Fleet { ok: nodes.iter().all(|node| node.ok), name, digest, runtime: "kubernetes", nodes })
    }
}

/// The report of a node on which the checks could not start.
fn unchecked(name: &str, digest: Digest, error: &anyhow::Error) -> Report {
    let checks = Checks(vec![Check { name: "pod".into(), finding: Finding::of_error(error), seconds: 0.0 }]);
    let (node, gpus, driver) = Default::default();
    Report { name: name.into(), digest: Some(digest), runtime: "kubernetes", node, gpus, driver, ok: false, checks }
}
