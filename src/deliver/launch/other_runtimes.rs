//! `mlimg run --print`: the settings that an image cannot carry, for other runtimes.

use serde_json::{Value, json};

use super::Launch;
use crate::machine::gpu::Selection;
use crate::machine::kubernetes;
use crate::machine::sandbox::Job;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Engine {
    Docker,
    Podman,
    Kubernetes,
}

/// One start of an image. `job` has only the variables and the command that the user added.
pub struct Start {
    name: String,
    image: String,
    job: Job,
    gpus: Option<Selection>,
    /// How many GPUs to ask a cluster for, if none are named.
    ranks: usize,
}

impl Start {
    pub fn new(launch: Launch, image: Option<&str>, gpus: Option<Selection>, variables: &[String]) -> Self {
        let stated = variables.iter().filter_map(|text| {
            let pair = text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
            // A bare name may be that of a token, which must not be printed.
            pair.is_none().then(|| tracing::warn!("{text} is left out; pass it on yourself"));
            pair
        });
        let (job, lock) = (Job { environment: stated.collect(), ..launch.job }, launch.embedded.map(|own| own.lock));
        let name = lock.as_ref().map_or("image".to_owned(), |lock| lock.name());
        let ranks = lock.and_then(|lock| lock.verify.gpu?.tensor_parallel).map_or(1, |ranks| ranks.get().into());
        Self { image: image.unwrap_or(&name).to_owned(), name, job, gpus: gpus.map(|gpus| gpus.outside()), ranks }
    }

    pub fn arguments(&self, engine: Engine) -> Vec<String> {
        let (job, is_docker) = (&self.job, engine == Engine::Docker);
        let mut words = [if is_docker { "docker" } else { "podman" }, "run", "--rm", "-it", "--network=host"]
            .map(str::to_owned)
            .to_vec();
        match self.gpus.as_ref().map(Selection::devices) {
            None => {}
            Some(None) if is_docker => words.push("--gpus=all".into()),
            // Docker reads this value as CSV.
            Some(Some(names)) if is_docker => words.push(format!("--gpus=\"device={}\"", names.join(","))),
            Some(names) => words
                .extend(names.unwrap_or(&["all".into()]).iter().map(|name| format!("--device=nvidia.com/gpu={name}"))),
        }
        words.push(format!("--shm-size={}", job.shared_memory_size()));
        words.extend(job.limits.iter().map(|(resource, limit)| {
            format!("--ulimit={}={1}:{1}", resource.name(), limit.map_or(-1, u64::cast_signed))
        }));
        words.extend(job.tmpfs.iter().map(|folder| format!("--tmpfs={folder}:exec,mode=1777")));
        words.extend(job.mounts.iter().map(|mount| {
            format!(
                "--volume={}:{}{}",
                mount.source.display(),
                mount.target.display(),
                if mount.writable { "" } else { ":ro" }
            )
        }));
        words.extend(job.environment.iter().map(|(name, value)| format!("--env={name}={value}")));
        words.into_iter().chain([self.image.to_owned()]).chain(job.command.iter().cloned()).collect()
    }

    /// What a pod has no way to say.
    pub fn lost_in_a_pod(&self) -> Vec<String> {
        let named = self
            .gpus
            .as_ref()
            .and_then(Selection::devices)
            .map(|_| "a pod cannot choose its GPUs, only their number".to_owned());
        kubernetes::lost_limits(&self.job).chain(named).collect()
    }

    pub fn pod(&self) -> Value {
        let gpus = self.gpus.as_ref().map(|gpus| gpus.devices().map_or(self.ranks, <[_]>::len));
        let (name, spec) = (
            self.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"),
            kubernetes::pod_spec(&self.image, &self.job, gpus),
        );
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    }
}
