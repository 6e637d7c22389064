//! A start of an image as a pod.

use serde_json::{Value, json};

use crate::machine::sandbox::{Job, Resource};

pub const GPU: &str = "nvidia.com/gpu";

/// The remedies for the limits that a pod has no way to say.
pub fn lost_limits(job: &Job) -> impl Iterator<Item = String> {
    let limit = |(resource, limit): (&Resource, &Option<u64>)| {
        let (name, value) = (resource.name(), limit.map_or("infinity".to_owned(), |limit| limit.to_string()));
        format!(
            "a pod cannot set {name}: give each node's container runtime `Limit{}={value}` in its systemd unit",
            name.to_uppercase()
        )
    };
    job.limits.iter().map(limit)
}

pub fn pod_spec(image: &str, job: &Job, gpus: Option<usize>) -> Value {
    let mut volumes = vec![(
        "/dev/shm".to_owned(),
        true,
        json!({"emptyDir": {"medium": "Memory", "sizeLimit": job.shared_memory_size().to_string()}}),
    )];
    volumes.extend(job.tmpfs.iter().map(|folder| (folder.clone(), true, json!({"emptyDir": {"medium": "Memory"}}))));
    volumes.extend(job.mounts.iter().map(|mount| {
        (mount.target.display().to_string(), mount.writable, json!({"hostPath": {"path": mount.source}}))
    }));
    let (mounts, volumes): (Vec<_>, Vec<_>) = volumes
        .into_iter()
        .enumerate()
        .map(|(number, (path, writable, mut volume))| {
            volume["name"] = json!(format!("volume-{number}"));
            (json!({"name": volume["name"], "mountPath": path, "readOnly": !writable}), volume)
        })
        .unzip();
    // Kubernetes would expand `$(NAME)`.
    let literal = |text: &String| text.replace('$', "$$");
    let mut container = json!({"name": "main", "image": image, "volumeMounts": mounts});
    if !job.command.is_empty() {
        container["args"] = job.command.iter().map(literal).collect();
    }
    if !job.environment.is_empty() {
        container["env"] =
            job.environment.iter().map(|(name, value)| json!({"name": name, "value": literal(value)})).collect();
    }
    if let Some(count) = gpus {
        container["resources"] = json!({"limits": {GPU: count}});
    }
    json!({"restartPolicy": "Never", "containers": [container], "volumes": volumes})
}
