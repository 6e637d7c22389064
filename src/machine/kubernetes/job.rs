//! A Job, which is deleted however mlimg ends.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::pod::GPU;
use crate::report::Problem;

/// How long an obstacle is given to go away by itself.
const PATIENCE: Duration = Duration::from_secs(60);
const JANITOR: &str = r#"read -r _; kubectl "$@" --ignore-not-found --cascade=foreground --timeout=60s >/dev/null"#;

pub struct Job<'a> {
    pub cluster: &'a Cluster,
    pub name: String,
    exists: bool,
    /// Deletes it when its input closes.
    janitor: Child,
}

impl<'a> Job<'a> {
    /// Takes a name. `kinds` are those of the objects that will have it, such as `job,secret`.
    pub fn new(cluster: &'a Cluster, purpose: &str, kinds: &str) -> Result<Self> {
        let name = format!("mlimg-{purpose}-{:012x}", RandomState::new().hash_one(purpose) >> 16);
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR, "sh"]).args(cluster.flags()).args(["delete", kinds, &name]);
        let janitor =
            janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?;
        Ok(Self { cluster, name, exists: false, janitor })
    }

    pub fn metadata(&self) -> Value {
        json!({"name": self.name, "labels": {"app.kubernetes.io/managed-by": "mlimg"}})
    }

    /// `spec` is the Job's, without its template. `pod` is that of a pod with one container. Returns what was made.
    pub fn create(&mut self, mut spec: Value, mut pod: Value) -> Result<Value> {
        pod["automountServiceAccountToken"] = false.into();
        pod["imagePullSecrets"] = self.cluster.pull_secret.iter().map(|name| json!({"name": name})).collect();
        spec["ttlSecondsAfterFinished"] = 600.into();
        spec["template"] = json!({"metadata": {"labels": self.metadata()["labels"]}, "spec": pod});
        let document = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": self.metadata(), "spec": spec});
        let made = self.cluster.ask(&["create", "--filename=-"], &self.cluster.patched(document)?.to_string())?;
        self.exists = true;
        Ok(made)
    }

    pub fn pods(&self) -> Result<Vec<Value>> {
        self.cluster.list("pods", &format!("--selector=job-name={}", self.name))
    }

    /// Until the container of a pod has one of the `states`. The pods that are named in `past` do not count.
    pub fn wait_for_pod(&self, states: &[&str], past: &[String], is_pinned: bool, timeout: Duration) -> Result<Value> {
        let (started, mut blocked_since) = (Instant::now(), None);
        loop {
            let is_new = |pod: &Value| past.iter().all(|name| pod["metadata"]["name"] != **name);
            let pod = self.pods()?.into_iter().rfind(is_new).unwrap_or_default();
            if states.iter().any(|state| state_of(&pod)[state].is_object()) {
                return Ok(pod);
            }
            let obstacle = obstacle(&pod)
                .map_or_else(|| self.warning(pod["metadata"]["name"].as_str().unwrap_or(&self.name)), Some);
            match &obstacle {
                Some(problem) if blocked_since.is_none() => {
                    tracing::warn!("waiting, as {problem}");
                    blocked_since = Some(Instant::now());
                }
                Some(_) => {}
                None => blocked_since = None,
            }
            // A pod that may go anywhere can be in a queue for GPUs, or wait for a new node.
            let is_queued = !is_pinned && pod.is_object() && pod["spec"]["nodeName"].is_null();
            let is_stuck = !is_queued && blocked_since.is_some_and(|since| since.elapsed() > PATIENCE);
            if is_stuck || pod["status"]["phase"] == "Failed" || started.elapsed() > timeout {
                bail!(obstacle.unwrap_or_else(|| {
                    Problem::failed(format!("the pod did not start in {} s", timeout.as_secs())).hint(
                        "if the node is still pulling the image, raise --timeout; else see that the node is ready",
                    )
                }));
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    /// Only events tell of a quota, an admission rule or a broken network.
    fn warning(&self, name: &str) -> Option<Problem> {
        let filter = format!("--field-selector=type=Warning,involvedObject.name={name}");
        let mut events = self.cluster.list("events", &filter).ok()?.into_iter();
        let event = events.rfind(|event| text(&event["reason"]).starts_with("FailedCreate"))?;
        let problem = Problem::failed(format!("the pod cannot be made: {}", text(&event["message"])));
        Some(problem.hint("see the namespace's quotas and admission rules, or use another --namespace"))
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if !self.janitor.wait().is_ok_and(|status| status.success()) && self.exists {
            let name = &self.name;
            tracing::warn!("the Job {name} may be left; see `kubectl get jobs -l app.kubernetes.io/managed-by=mlimg`");
        }
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// That of its container.
pub fn state_of(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]["state"]
}

/// Why a pod is not running, where its status tells.
fn obstacle(pod: &Value) -> Option<Problem> {
    let (status, problem) =
        (&pod["status"], |what: &str, why: &Value| Problem::failed(format!("{what}: {}", text(why))));
    let state = state_of(pod);
    if let Some(condition) =
        status["conditions"].as_array().into_iter().flatten().find(|it| it["reason"] == "Unschedulable")
    {
        let reason = text(&condition["message"]).split(". ").next().unwrap_or_default();
        let hint = if reason.contains(GPU) {
            "the GPUs are in use, or too few, or NVIDIA's device plugin does not run there; see `kubectl describe node`"
        } else {
            "see the node's taints, architecture and state with `kubectl describe node`; --job-patch adds tolerations"
        };
        return Some(problem("the pod cannot be scheduled", &reason.into()).hint(hint));
    }
    match text(&state["waiting"]["reason"]) {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "RegistryUnavailable" => Some(
            problem("the node cannot pull the image", &state["waiting"]["message"])
                .hint("it must reach the registry by this name; for a private one, give --pull-secret"),
        ),
        reason if reason.ends_with("Error") => {
            Some(problem("the container cannot start", &state["waiting"]["message"]))
        }
        _ if status["phase"] == "Failed" => {
            let why = [&status["message"], &state["terminated"]["message"], &state["terminated"]["reason"]]
                .into_iter()
                .find(|why| why.is_string());
            Some(
                problem("the pod ended at once", why.unwrap_or(&Value::Null)).hint("the image needs /bin/sh and sleep"),
            )
        }
        _ => None,
    }
}
