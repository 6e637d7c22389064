//! A Kubernetes cluster, through the user's kubectl, which knows every way to log in.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::pod::GPU;
use crate::report::Problem;
use crate::text;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "With --runtime kubernetes")]
pub struct Cluster {
    /// Check each node that this label selector matches [default: one node of the scheduler's choice]
    #[arg(long, value_name = "SELECTOR")]
    pub nodes: Option<String>,
    /// [default: the context's]
    #[arg(long)]
    pub namespace: Option<String>,
    /// One of kubectl's contexts [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// A secret in the namespace to pull the image with
    #[arg(long, value_name = "NAME")]
    pub pull_secret: Option<String>,
    /// A strategic merge patch for the Job, such as one with a runtimeClassName or tolerations
    #[arg(long, value_name = "FILE")]
    pub job_patch: Option<String>,
}

pub struct Node {
    pub name: String,
    pub gpus: usize,
    pub is_arm: bool,
}

impl Cluster {
    pub fn is_configured(&self) -> bool {
        [&self.nodes, &self.namespace, &self.context, &self.pull_secret, &self.job_patch]
            .iter()
            .any(|flag| flag.is_some())
    }

    pub(super) fn flags(&self) -> impl Iterator<Item = String> {
        let flags = [("namespace", &self.namespace), ("context", &self.context)];
        flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)))
    }

    pub(super) fn kubectl(&self) -> Command {
        let mut command = Command::new("kubectl");
        command.args(self.flags());
        command
    }

    pub(super) fn ask(&self, arguments: &[&str], input: &str) -> Result<Value> {
        let mut command = self.kubectl();
        command.args(arguments).arg("--output=json");
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(|error| {
                Problem::machine(format!("cannot run kubectl: {error}"))
                    .hint("install it, and see that `kubectl get pods` works")
            })?;
        // If it does not read, what it says tells why.
        child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        // Not `--request-timeout`, with which kubectl in a pod forgets where its cluster is.
        let (process, (sender, ended)) = (Pid::from_child(&child), std::sync::mpsc::channel());
        std::thread::spawn(move || sender.send(child.wait_with_output()));
        let Ok(output) = ended.recv_timeout(Duration::from_secs(60)) else {
            rustix::process::kill_process(process, Signal::KILL).ok();
            bail!(Problem::machine("kubectl got no answer in a minute").hint("see that `kubectl get pods` works"));
        };
        let output = output?;
        if !output.status.success() {
            let said = text::tail(&String::from_utf8_lossy(&output.stderr), 1);
            let problem = Problem::machine(format!("`kubectl {}` failed: {}", arguments[..2].join(" "), said.trim()));
            bail!(problem.hint("check KUBECONFIG, --context and --namespace; you need rights to jobs, pods and events; for a build to secrets and pods/log; for `verify` to pods/exec, and with --nodes to nodes"));
        }
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// `job` with the user's patch.
    pub(super) fn patched(&self, job: Value) -> Result<Value> {
        let Some(file) = &self.job_patch else { return Ok(job) };
        let patch = format!("--patch={}", text::read(file.as_ref())?);
        self.ask(&["patch", "--local", "--filename=-", &patch], &job.to_string()).map_err(|error| {
            Problem::usage(format!("{error:#}"))
                .hint(format!("{file} must be a strategic merge patch for a Job"))
                .into()
        })
    }

    /// The items of a list.
    pub(super) fn list(&self, kind: &str, filter: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.ask(&["get", kind, filter], "")?["items"].take())?)
    }

    /// Those that the selector matches; with no selector, one that is left open.
    pub fn nodes(&self) -> Result<Vec<Option<Node>>> {
        let Some(selector) = &self.nodes else { return Ok(vec![None]) };
        let nodes = self.list("nodes", &format!("--selector={selector}"))?;
        if nodes.is_empty() {
            bail!(
                Problem::machine(format!("no node matches `{selector}`")).hint("see `kubectl get nodes --show-labels`")
            );
        }
        let node = |node: &Value| Node {
            name: node["metadata"]["name"].as_str().unwrap_or_default().into(),
            gpus: node["status"]["allocatable"][GPU].as_str().and_then(|count| count.parse().ok()).unwrap_or(0),
            is_arm: node["metadata"]["labels"]["kubernetes.io/arch"] == "arm64",
        };
        Ok(nodes.iter().map(node).map(Some).collect())
    }
}
