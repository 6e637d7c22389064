//! How a finished image's commands are started, for `run` and `verify` alike.

pub mod other_runtimes;

use anyhow::{Context, Result};

use crate::documents::lockfile::{Embedded, Lock};
use crate::documents::{installed, order};
use crate::machine::Machine;
use crate::machine::gpu::{Access, Selection};
use crate::machine::sandbox::{Job, require_runnable};
use crate::oci::image::Image;
use crate::oci::layer::Tree;
use crate::packages::accounts::Accounts;

const SHELL: &[&str] = &["/bin/sh", "-c", "[ -x /bin/bash ] && exec /bin/bash || exec /bin/sh"];

pub struct Launch {
    /// The image's own lock, if mlimg built it.
    pub embedded: Option<Embedded>,
    /// With the image's user, variables and working folder, the lock's `[run]`, and no command.
    pub job: Job,
    /// The files of as many layers as it took to find the accounts.
    pub tree: Tree,
}

impl Launch {
    pub fn of(machine: &Machine, image: &Image) -> Result<Self> {
        // An image of mlimg's has its lock on top, and with a user also its accounts.
        let mut tree = installed::last_layer(machine, image)?;
        let mut embedded = installed::lock_in(machine.store, &tree)?;
        let on_top = embedded.as_ref().map(|embedded| &embedded.lock);
        if on_top.is_none_or(|lock| lock.user.is_none()) {
            tree = installed::tree_without(machine, image, on_top, &on_top.map(order::parts).unwrap_or_default())?;
            embedded = installed::lock_in(machine.store, &tree)?;
        }
        let lock = embedded.as_ref().map(|embedded| &embedded.lock);
        lock.iter().try_for_each(|lock| require_runnable(lock.platform()))?;
        let user = Accounts::read(machine.store, &tree)?.identity(&image.setting::<String>("User"))?;
        let mut environment = image.environment();
        environment.entry("HOME".into()).or_insert_with(|| user.home.clone());

        let job = Job {
            environment,
            workdir: Some(image.setting::<String>("WorkingDir")).filter(|workdir| !workdir.is_empty()),
            user: Some(user),
            like_a_container: true,
            ..Job::default()
        };
        Ok(Self { job: limited(lock, job), embedded, tree })
    }

    /// Runs the job's command on this terminal. Each of `variables` is `NAME=VALUE`, or a name to pass on.
    pub fn run(self, machine: &Machine, image: &Image, gpus: Option<Selection>, variables: &[String]) -> Result<u8> {
        let entrypoint = image.entry_point();
        let command = match self.job.command.as_slice() {
            // An entry point may be a program of its own, which would take a shell for its arguments.
            [] if !entrypoint.is_empty() => image.setting("Cmd"),
            [] => SHELL.iter().map(|word| (*word).to_owned()).collect(),
            given => given.to_vec(),
        };
        let mut job = self.job.running([entrypoint, command].concat());
        if let Some(gpus) = &gpus {
            job = Access::find(&machine.settings, gpus)?.give_to(job);
        }
        let variable = |text: &str| match text.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((text.to_owned(), std::env::var(text).ok()?)),
        };
        let variables = ["TERM"].into_iter().chain(variables.iter().map(String::as_str)).filter_map(variable);
        machine
            .sandbox
            .run(&image.layers, &job.with_variables(variables), None, None)?
            .0
            .context("the command ran out of time")
    }
}

/// `job` with the lock's `[run]`.
pub fn limited(lock: Option<&Lock>, job: Job) -> Job {
    let run = lock.map(|lock| lock.run.clone()).unwrap_or_default();
    Job {
        limits: run.ulimits.iter().map(|(resource, amount)| (*resource, amount.0)).collect(),
        tmpfs: run.tmpfs.iter().map(ToString::to_string).collect(),
        // Runtimes cannot say that there is no limit, but no machine has this much.
        shared_memory: run.shm_size.map(|amount| amount.0.unwrap_or(1 << 50)),
        ..job
    }
}
