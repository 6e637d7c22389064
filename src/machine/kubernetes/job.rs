//! A Job whose one pod waits, while the checks are run in it.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{Cluster, GPU};
use crate::report::Problem;

/// After this the cluster itself ends a Job, should this machine be lost.
const LIFETIME: u64 = 6 * 3600;
/// How long an obstacle is given to go away by itself.
const PATIENCE: Duration = Duration::from_secs(60);
const JANITOR: &str = r#"read -r _; kubectl "$@" --ignore-not-found --cascade=foreground --timeout=60s >/dev/null"#;

pub struct Pod<'a> {
    cluster: &'a Cluster,
    name: String,
    pub node: String,
    /// Deletes the Job when its input closes, which happens however mlimg ends.
    janitor: Child,
}

impl<'a> Pod<'a> {
    /// `spec` is a pod's, with one container.
    pub fn start(cluster: &'a Cluster, mut spec: Value, node: Option<&str>, timeout: Duration) -> Result<Self> {
        let job = format!("mlimg-verify-{:012x}", RandomState::new().hash_one(node) >> 16);
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR, "sh"]).args(cluster.flags()).args(["delete", "job", &job]);
        let janitor =
            janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?;
        let mut pod = Self { cluster, name: String::new(), node: String::new(), janitor };

        spec["containers"][0]["command"] = json!(["/bin/sh", "-c", format!("trap exit TERM; sleep {LIFETIME} & wait")]);
        spec["automountServiceAccountToken"] = false.into();
        spec["tolerations"] = json!([{"key": GPU, "operator": "Exists"}]);
        spec["imagePullSecrets"] = cluster.pull_secret.iter().map(|name| json!({"name": name})).collect();
        if let Some(node) = node {
            // Through the scheduler, unlike `nodeName`, so that it says what stands in the way.
            let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
            spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        }
        let labels = json!({"app.kubernetes.io/managed-by": "mlimg"});
        let template = json!({"metadata": {"labels": labels}, "spec": spec});
        let spec = json!({"backoffLimit": 0, "activeDeadlineSeconds": LIFETIME, "ttlSecondsAfterFinished": 600, "template": template});
        let document =
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": job, "labels": labels}, "spec": spec});
        cluster.ask(&["create", "--filename=-"], &cluster.patched(document)?.to_string())?;
        pod.wait(&job, node.is_some(), timeout)?;
        Ok(pod)
    }

    fn wait(&mut self, job: &str, is_pinned: bool, timeout: Duration) -> Result<()> {
        let (started, mut blocked_since) = (Instant::now(), None);
        loop {
            let pod = self.cluster.list("pods", &format!("--selector=job-name={job}"))?.pop().unwrap_or_default();
            if pod["status"]["containerStatuses"][0]["state"]["running"].is_object() {
                (self.name, self.node) = (text(&pod["metadata"]["name"]).into(), text(&pod["spec"]["nodeName"]).into());
                return Ok(());
            }
            let obstacle =
                obstacle(&pod).map_or_else(|| self.warning(pod["metadata"]["name"].as_str().unwrap_or(job)), Some);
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

    /// Runs the shell script on its input. A command in the request's address may be too long for a proxy.
    pub fn shell(&self) -> Command {
        let mut command = self.cluster.kubectl();
        command.args(["exec", "--stdin", "--container=main", &self.name, "--", "/bin/sh"]);
        command
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        if !self.janitor.wait().is_ok_and(|status| status.success()) && !self.name.is_empty() {
            tracing::warn!(
                "the pod {} may be left; see `kubectl get jobs -l app.kubernetes.io/managed-by=mlimg`",
                self.name
            );
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Why a pod is not running, where its status tells.
fn obstacle(pod: &Value) -> Option<Problem> {
    let (status, problem) =
        (&pod["status"], |what: &str, why: &Value| Problem::failed(format!("{what}: {}", text(why))));
    let state = &status["containerStatuses"][0]["state"];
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
