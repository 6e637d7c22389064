//! A container to run commands in, with no network.

use std::collections::HashMap;
use std::io::{Write, sink};
use std::time::Duration;

use anyhow::{Result, bail};
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::exec::StartExecResults;
use bollard::models::{ContainerCreateBody, DeviceRequest, ExecConfig, HostConfig, ResourcesUlimits};
use bollard::query_parameters::{AttachContainerOptions, RemoveContainerOptions};
use futures_util::StreamExt;

use super::Engine;
use crate::machine::sandbox::Job;
use crate::report::Problem;

/// Its first process ends with its input, which this process holds. So the engine removes the
/// container however mlimg ends, even by SIGKILL.
pub struct Container<'a> {
    engine: &'a Engine,
    id: String,
    input: Option<AttachContainerResults>,
}

impl<'a> Container<'a> {
    /// With the variables, limits, shared memory and tmpfs of `job`. `gpus` has their IDs, or `None` for all.
    pub fn start(engine: &'a Engine, image: &str, job: &Job, gpus: Option<Option<&[String]>>) -> Result<Self> {
        let mut job = job.clone();
        loop {
            let error = match Self::attempt(engine, image, &job, gpus) {
                Ok(container) => return Ok(container),
                Err(error) => format!("{error:#}"),
            };
            if error.contains("rlimit") && !job.limits.is_empty() {
                tracing::warn!("the Docker engine may not raise its own limits, so the container has those");
                job.limits.clear();
            } else if gpus.is_some()
                && ["device driver", "nvidia", "CDI", "GPU vendor"].iter().any(|sign| error.contains(sign))
            {
                bail!(
                    Problem::machine(format!("Docker cannot give a container GPUs: {error}"))
                        .hint("install NVIDIA's container toolkit, or use `--runtime sandbox`, which needs none")
                );
            } else {
                bail!("Docker cannot start the image: {error}");
            }
        }
    }

    fn attempt(engine: &'a Engine, image: &str, job: &Job, gpus: Option<Option<&[String]>>) -> Result<Self> {
        let limit = |(resource, limit): (&crate::machine::sandbox::Resource, &Option<u64>)| {
            let value = Some(limit.map_or(-1, u64::cast_signed));
            ResourcesUlimits { name: Some(resource.name()), soft: value, hard: value }
        };
        let request = |ids: Option<&[String]>| DeviceRequest {
            count: ids.is_none().then_some(-1),
            device_ids: ids.map(<[_]>::to_vec),
            capabilities: Some(vec![vec!["gpu".into()]]),
            ..DeviceRequest::default()
        };
        let host = HostConfig {
            auto_remove: Some(true),
            network_mode: Some("none".into()),
            ulimits: Some(job.limits.iter().map(limit).collect()),
            shm_size: Some(job.shared_memory_size().cast_signed()),
            tmpfs: Some(job.tmpfs.iter().map(|folder| (folder.clone(), "exec,mode=1777".into())).collect()),
            device_requests: gpus.map(|ids| vec![request(ids)]),
            ..HostConfig::default()
        };
        let settings = ContainerCreateBody {
            image: Some(image.into()),
            env: Some(job.environment.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            entrypoint: Some(vec!["/bin/sh".into()]),
            cmd: Some(vec!["-c".into(), "read -r line".into()]),
            // Docker gives it no address without a network, and MPI and NCCL look it up.
            hostname: Some("localhost".into()),
            labels: Some(HashMap::from([("mlimg".into(), "verify".into())])),
            open_stdin: Some(true),
            stdin_once: Some(true),
            attach_stdin: Some(true),
            host_config: Some(host),
            ..ContainerCreateBody::default()
        };
        let Engine { client, runtime } = engine;
        let mut container =
            Self { engine, id: runtime.block_on(client.create_container(None, settings))?.id, input: None };
        let options = AttachContainerOptions { stream: true, stdin: true, ..AttachContainerOptions::default() };
        container.input = Some(runtime.block_on(client.attach_container(&container.id, Some(options)))?);
        runtime.block_on(client.start_container(&container.id, None))?;
        Ok(container)
    }

    /// Returns the exit code, or `None` if the command ran out of time.
    pub fn run(
        &self,
        command: &[String],
        timeout: Duration,
        stdout: &mut impl Write,
        stderr: &mut impl Write,
    ) -> Result<Option<u8>> {
        self.engine.runtime.block_on(async {
            let Ok(code) = tokio::time::timeout(timeout, self.execute(command, stdout, stderr)).await else {
                // All but the first process.
                self.execute(&["/bin/sh", "-c", "kill -9 -1"].map(str::to_owned), &mut sink(), &mut sink()).await?;
                return Ok(None);
            };
            code.map(Some)
        })
    }

    async fn execute(&self, command: &[String], stdout: &mut impl Write, stderr: &mut impl Write) -> Result<u8> {
        let settings = ExecConfig {
            cmd: Some(command.to_vec()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..ExecConfig::default()
        };
        let client = &self.engine.client;
        let id = client.create_exec(&self.id, settings).await?.id;
        if let StartExecResults::Attached { mut output, .. } = client.start_exec(&id, None).await? {
            while let Some(chunk) = output.next().await {
                match chunk? {
                    LogOutput::StdErr { message } => stderr.write_all(&message)?,
                    other => stdout.write_all(&other.into_bytes())?,
                }
            }
        }
        loop {
            let state = client.inspect_exec(&id).await?;
            if state.running != Some(true) {
                return Ok(state.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        let options = RemoveContainerOptions { force: true, v: true, ..RemoveContainerOptions::default() };
        self.engine.runtime.block_on(self.engine.client.remove_container(&self.id, Some(options))).ok();
    }
}
