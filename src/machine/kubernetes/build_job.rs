//! A Job in which mlimg itself builds. Kubernetes places it, and starts it again if its pod is lost.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::job::{Job, state_of, text};
use super::pod::GPU;
use crate::oci::image::Platform;
use crate::platform::child;
use crate::report::Problem;

/// Where the pod has the files of its Secret.
pub const GIVEN: &str = "/run/mlimg";
/// What the pod writes here is in its status afterwards, up to 4 KiB.
pub const RESULT: &str = "/dev/termination-log";
const STORE: &str = "/store";

/// After this the cluster itself ends the Job, should this machine be lost.
const LIFETIME: u64 = 48 * 3600;
/// It covers a queue, and a node that is still to be started.
const LONGEST_WAIT: Duration = Duration::from_hours(1);
/// How often a pod may be killed. An eviction does not count.
const MOST_RESTARTS: u32 = 3;

pub struct BuildJob<'a> {
    /// mlimg's own.
    pub image: &'a str,
    pub platform: Platform,
    /// Such as `cpu` and `nvidia.com/gpu`.
    pub resources: &'a BTreeMap<String, String>,
    /// The labels that its node must have.
    pub node_labels: &'a BTreeMap<String, String>,
    pub arguments: &'a [&'a str],
    /// For [`GIVEN`], by name.
    pub files: BTreeMap<&'static str, Vec<u8>>,
    pub variables: BTreeMap<&'static str, String>,
    /// Starts each line of its log.
    pub mark: &'a str,
}

impl BuildJob<'_> {
    /// Returns what the pod wrote to [`RESULT`].
    pub fn run(&self, cluster: &Cluster) -> Result<String> {
        let job = self.start(cluster)?;
        let mut past = Vec::new();
        loop {
            let pod = job.wait_for_pod(&["running", "terminated"], &past, false, LONGEST_WAIT)?;
            let name = text(&pod["metadata"]["name"]);
            tracing::info!("Building {} on the node {}, in the pod {name}", self.mark, text(&pod["spec"]["nodeName"]));
            let end = self.follow(&job, name)?;
            let message = text(&end["message"]);
            match end["exitCode"].as_u64() {
                Some(0..=3) if message.starts_with('{') => return Ok(message.to_owned()),
                Some(0..128) => bail!(
                    Problem::failed(format!("the pod {name} ended with no result. {message}"))
                        .hint("--job-image must be an image of this version of mlimg")
                ),
                _ if end["reason"] == "OOMKilled" => {
                    bail!(
                        Problem::failed(format!("the pod {name} ran out of memory"))
                            .hint("ask for more with --resources")
                    )
                }
                _ => past.push(name.to_owned()),
            }
            self.require_another_try(&job)?;
            tracing::warn!("the pod {name} was stopped; another goes on from its last finished step");
        }
    }

    fn start<'c>(&self, cluster: &'c Cluster) -> Result<Job<'c>> {
        let mut job = Job::new(cluster, "build", "job,secret")?;
        let rules = json!([
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2, 3]}},
        ]);
        let spec = json!({"backoffLimit": MOST_RESTARTS, "activeDeadlineSeconds": LIFETIME, "podFailurePolicy": {"rules": rules}});
        let pod = self.pod(&job.name);
        let made = job.create(spec, pod)?;

        // With the Job as its owner, it ends with that even if this machine is lost.
        let mut metadata = job.metadata();
        metadata["ownerReferences"] =
            json!([{"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": made["metadata"]["uid"]}]);
        let data: Value = self.files.iter().map(|(name, content)| (*name, BASE64_STANDARD.encode(content))).collect();
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true, "data": data});
        cluster.ask(&["create", "--filename=-"], &secret.to_string())?;
        Ok(job)
    }

    fn pod(&self, secret: &str) -> Value {
        let variables =
            self.variables.iter().map(|(name, value)| (*name, value.as_str())).chain([("MLIMG_CACHE_DIR", STORE)]);
        let container = json!({
            "name": "main",
            "image": self.image,
            "command": ["mlimg"],
            "args": self.arguments,
            "env": variables.map(|(name, value)| json!({"name": name, "value": value})).collect::<Value>(),
            "resources": {"limits": self.resources},
            "securityContext": {"seccompProfile": {"type": "Unconfined"}, "appArmorProfile": {"type": "Unconfined"}},
            "volumeMounts": [{"name": "store", "mountPath": STORE}, {"name": "given", "mountPath": GIVEN}],
        });
        let mut labels = json!(self.node_labels);
        labels["kubernetes.io/arch"] = self.platform.architecture().into();
        json!({
            "restartPolicy": "Never",
            // Each finished step is in the shared cache already.
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [{"name": "store", "emptyDir": {}}, {"name": "given", "secret": {"secretName": secret}}],
            "nodeSelector": labels,
            "tolerations": Vec::from_iter(self.resources.contains_key(GPU).then(|| json!({"key": GPU, "operator": "Exists"}))),
        })
    }

    /// Shows the log of the pod `name`, and returns how its container ended. That is null if the pod has gone.
    fn follow(&self, job: &Job, name: &str) -> Result<Value> {
        let mut shown = String::new();
        loop {
            let mut command = job.cluster.kubectl();
            child::tie(&mut command, rustix::process::Signal::KILL);
            command.args(["logs", "--follow", "--timestamps", "--container=main", name]);
            let mut logs = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
            // A stream that has broken off starts again from its first line.
            let known = shown.clone();
            for line in
                logs.stdout.take().into_iter().flat_map(|log| BufReader::new(log).split(b'\n')).map_while(Result::ok)
            {
                let line = String::from_utf8_lossy(&line);
                if let Some((time, said)) = line.split_once(' ').filter(|(time, _)| **time > *known) {
                    tracing::info!("{} | {said}", self.mark);
                    shown = time.to_owned();
                }
            }
            logs.wait()?;
            let Some(pod) = job.pods()?.into_iter().find(|pod| pod["metadata"]["name"] == name) else {
                return Ok(Value::Null);
            };
            let end = &state_of(&pod)["terminated"];
            if end.is_object() || pod["status"]["phase"] == "Failed" {
                return Ok(end.clone());
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    /// Until the Job has a new pod, which it makes after a pause.
    fn require_another_try(&self, job: &Job) -> Result<()> {
        loop {
            let status = &job.cluster.ask(&["get", "job", &job.name], "")?["status"];
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            if let Some(failure) = conditions.find(|condition| text(&condition["type"]).starts_with("Fail")) {
                bail!(Problem::failed(format!("the Job {} has failed: {}", job.name, text(&failure["message"]))));
            }
            if job
                .pods()?
                .iter()
                .any(|pod| pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["phase"] != "Failed")
            {
                return Ok(());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}
