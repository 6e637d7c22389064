//! The places where checks run.

use std::fs::Permissions;
use std::io::{Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{self, Pid, Signal};
use tempfile::{NamedTempFile, TempDir};

use crate::machine::Machine;
use crate::machine::docker::Container;
use crate::machine::gpu::{Access, Selection};
use crate::machine::kubernetes::Pod;
use crate::machine::sandbox::{INPUTS, Job, Output};
use crate::oci::image::Image;
use crate::platform::child;

pub enum Runtime<'a> {
    Sandbox {
        image: &'a Image,
        job: Box<Job>,
        gpus: Option<Access>,
        scratch: TempDir,
    },
    Docker(Container<'a>),
    Kubernetes(Pod<'a>),
    /// This process's own environment.
    Here {
        gpus: Option<&'a Selection>,
        scratch: TempDir,
    },
}

/// What a command gets beyond the image, in a runtime that can keep the rest from it.
#[derive(Clone, Copy, PartialEq)]
pub enum With {
    Nothing,
    Scratch,
    ScratchAndGpus,
}

impl<'a> Runtime<'a> {
    pub fn sandbox(machine: &Machine, image: &'a Image, job: &Job, gpus: Option<Access>) -> Result<Self> {
        machine.sandbox.unpack(&image.layers)?;
        let scratch = machine.store.temporary_folder()?;
        fs_err::set_permissions(scratch.path(), Permissions::from_mode(0o777))?;
        Ok(Self::Sandbox { image, job: Box::new(without_network(job)), gpus, scratch })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Sandbox { .. } => "sandbox",
            Self::Docker(_) => "docker",
            Self::Kubernetes(_) => "kubernetes",
            Self::Here { .. } => "here",
        }
    }

    /// A folder that lasts from one command to the next. It may not exist yet.
    pub fn scratch(&self) -> String {
        match self {
            Self::Sandbox { .. } => INPUTS.into(),
            Self::Docker(_) | Self::Kubernetes(_) => "/tmp/mlimg-verify".into(),
            Self::Here { scratch, .. } => scratch.path().to_string_lossy().into_owned(),
        }
    }

    pub fn run(&self, machine: &Machine, command: &[String], with: With, timeout: Duration) -> Result<Output> {
        let (mut stdout, mut stderr) = (machine.store.temporary_file()?, machine.store.temporary_file()?);
        let code = match self {
            Self::Sandbox { image, job, gpus, scratch } => {
                let mut job = Job { timeout: Some(timeout), ..job.running(command) };
                if with != With::Nothing {
                    job = job.with_inputs(scratch.path(), true);
                }
                if let Some(gpus) = gpus.as_ref().filter(|_| with == With::ScratchAndGpus) {
                    job = gpus.give_to(job);
                }
                return machine.sandbox.output(&image.layers, &job);
            }
            Self::Docker(container) => container.run(command, timeout, &mut stdout, &mut stderr)?,
            Self::Kubernetes(pod) => {
                let mut script = machine.store.temporary_file()?.into_file();
                writeln!(script, "exec {} </dev/null", shlex::try_join(command.iter().map(String::as_str))?)?;
                script.rewind()?;
                run_here(pod.shell().stdin(script), [&stdout, &stderr], timeout)?
            }
            Self::Here { gpus, .. } => {
                let mut process = Command::new("env");
                process.args(command).envs(gpus.iter().flat_map(|gpus| gpus.variables()));
                run_here(process.stdin(Stdio::null()), [&stdout, &stderr], timeout)?
            }
        };
        let stderr = String::from_utf8_lossy(&fs_err::read(stderr.path())?).into_owned();
        // Remedies go by the command's last line, and kubectl adds one.
        let kubectls = format!("command terminated with exit code {}\n", code.unwrap_or(0));
        Ok(Output { code, stdout, stderr: stderr.strip_suffix(&kubectls).unwrap_or(&stderr).to_owned() })
    }
}

/// `job` for a place with only a loopback device. Open MPI leaves that out by default, so that spawning a worker
/// fails and mpi4py's pool then waits for ever.
pub fn without_network(job: &Job) -> Job {
    // It refuses to have both lists, so an image's own list of exclusions is cut down instead.
    let excludes = job.environment.contains_key("OMPI_MCA_btl_tcp_if_exclude");
    let (list, devices) = if excludes { ("exclude", "sppp") } else { ("include", "lo") };
    job.clone().with_variables([(format!("OMPI_MCA_btl_tcp_if_{list}"), devices.into())])
}

fn run_here(command: &mut Command, [stdout, stderr]: [&NamedTempFile; 2], timeout: Duration) -> Result<Option<u8>> {
    command.stdout(stdout.as_file().try_clone()?).stderr(stderr.as_file().try_clone()?);
    // Not KILL, so that a launcher such as mpirun can end its ranks.
    child::tie(command, Signal::TERM);
    let (mut child, deadline) = (command.process_group(0).spawn()?, Instant::now() + timeout);
    while child.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    let status = child.try_wait()?;
    process::kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
    child.wait()?;
    Ok(status
        .map(|status| status.code().or(status.signal().map(|signal| 128 + signal)).map_or(u8::MAX, |code| code as u8)))
}
