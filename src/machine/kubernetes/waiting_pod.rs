//! A pod that waits, while the checks are run in it.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::job::{Job, text};
use super::pod::GPU;

/// After this the cluster itself ends the Job, should this machine be lost.
const LIFETIME: u64 = 6 * 3600;

pub struct Pod<'a> {
    job: Job<'a>,
    name: String,
    pub node: String,
}

impl<'a> Pod<'a> {
    /// `spec` is a pod's, with one container.
    pub fn start(cluster: &'a Cluster, mut spec: Value, node: Option<&str>, timeout: Duration) -> Result<Self> {
        spec["containers"][0]["command"] = json!(["/bin/sh", "-c", format!("trap exit TERM; sleep {LIFETIME} & wait")]);
        spec["tolerations"] = json!([{"key": GPU, "operator": "Exists"}]);
        if let Some(node) = node {
            // Through the scheduler, unlike `nodeName`, so that it says what stands in the way.
            let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
            spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        }
        let mut job = Job::new(cluster, "verify", "job")?;
        job.create(json!({"backoffLimit": 0, "activeDeadlineSeconds": LIFETIME}), spec)?;
        let pod = job.wait_for_pod(&["running"], &[], node.is_some(), timeout)?;
        Ok(Self { job, name: text(&pod["metadata"]["name"]).into(), node: text(&pod["spec"]["nodeName"]).into() })
    }

    /// Runs the shell script on its input. A command in the request's address may be too long for a proxy.
    pub fn shell(&self) -> Command {
        let mut command = self.job.cluster.kubectl();
        command.args(["exec", "--stdin", "--container=main", &self.name, "--", "/bin/sh"]);
        command
    }
}
