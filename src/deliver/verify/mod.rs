//! `verify`: checks an image against its own lock, as its user and with no network.

mod entry_point;
mod fleet;
mod libraries;
mod models;
mod on_gpu;
mod packages;
mod programs;
mod recipes;
pub mod render;
mod report;
mod runtime;
mod smoke;

use std::num::NonZeroU8;
use std::time::Duration;

use anyhow::Result;

use crate::deliver::launch::Launch;
use crate::documents::lockfile::{Embedded, Lock};
use crate::documents::manifest::Verify;
use crate::machine::Machine;
use crate::machine::docker::{Container, Engine};
use crate::machine::gpu::facts::Hardware;
use crate::machine::gpu::{Access, Precision, Selection, rules};
use crate::machine::sandbox::Output;
use crate::oci::image::Image;
use crate::packages::python::Inventory;
use crate::platform::store::Digest;
use crate::report::{Finding, Status};
use crate::text;
use entry_point::EntryPoint;
pub use fleet::Fleet;
use report::NoShell;
pub use report::{Check, Checks, Report};
use runtime::{Runtime, With};
use smoke::Smoke;

const TIMEOUT: Duration = Duration::from_secs(600);

/// What to check. The settings here win over the lock's.
#[derive(Default)]
pub struct Request {
    pub gpus: Option<Selection>,
    pub quantization: Option<Precision>,
    pub tensor_parallel: Option<NonZeroU8>,
    pub timeout: Option<Duration>,
}

/// An image in the store.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    /// What to call it if it has no lock.
    pub name: &'a str,
    /// What to call it even if it has one.
    pub project: Option<&'a str>,
    pub digest: Digest,
    pub image: &'a Image,
}

impl Request {
    pub fn in_sandbox(&self, machine: &Machine, subject: Subject) -> Result<Report> {
        let gpus = self.gpus.as_ref().map(|selection| Access::find(&machine.settings, selection)).transpose()?;
        let launch = Launch::of(machine, subject.image)?;
        let runtime = Runtime::sandbox(machine, subject.image, &launch.job, gpus)?;
        self.verify(machine, runtime, launch.embedded.as_ref(), Some(&launch), Some(subject))
    }

    /// An image that the engine did not have is removed from it again.
    pub fn in_docker(&self, machine: &Machine, subject: Subject) -> Result<Report> {
        let (engine, launch) = (Engine::connect()?, Launch::of(machine, subject.image)?);
        let (gpus, job) = (self.gpus.as_ref().map(Selection::outside), runtime::without_network(&launch.job));
        let present = engine.find(machine.store, &subject.digest)?;
        let id = present.clone().map_or_else(|| engine.load(machine.store, &subject.digest, &[]), Ok)?;
        let runtime = Container::start(&engine, &id, &job, gpus.as_ref().map(Selection::devices)).map(Runtime::Docker);
        let report = runtime
            .and_then(|runtime| self.verify(machine, runtime, launch.embedded.as_ref(), Some(&launch), Some(subject)));
        if present.is_none() {
            engine.remove(&id);
        }
        report
    }

    pub fn here(&self, machine: &Machine, lock: Option<&Embedded>, digest: Option<Digest>) -> Result<Report> {
        let runtime = Runtime::Here { gpus: self.gpus.as_ref(), scratch: machine.store.temporary_folder()? };
        Ok(Report { digest, ..self.verify(machine, runtime, lock, None, None)? })
    }

    /// There is no `subject` inside the image, where its start-up has already happened.
    fn verify(
        &self,
        machine: &Machine,
        runtime: Runtime,
        embedded: Option<&Embedded>,
        launch: Option<&Launch>,
        subject: Option<Subject>,
    ) -> Result<Report> {
        let (lock, mut checks) = (embedded.map(|embedded| &embedded.lock), Checks::default());
        let (wishes, image) = (self.wishes(lock), subject.map(|subject| subject.image));
        let (timeout, entry_point) = (self.timeout(&wishes), EntryPoint::default());
        let mut verifier =
            Verifier { machine, runtime, lock, launch, image, wishes, timeout, entry_point, has_shell: true };
        verifier.has_shell = verifier.run(["/bin/sh", "-c", ":"])?.code != Some(127);
        verifier.try_entry_point(&mut checks)?;
        let Hardware { gpus, driver, .. } = verifier.check(&mut checks, self.gpus.is_some())?;
        for key in embedded.iter().flat_map(|embedded| &embedded.unknown) {
            checks.add(&format!("lock: {key}"), || Ok(Finding::not_run("only a newer mlimg can check this")))?;
        }
        let own_name = lock.map_or(subject.map_or("this environment", |subject| subject.name).into(), Lock::name);
        let name = subject.and_then(|subject| subject.project).map_or(own_name, str::to_owned);
        let (digest, ok) = (subject.map(|subject| subject.digest), checks.count(Status::Failed) == 0);
        Ok(Report { name, digest, runtime: verifier.runtime.name(), node: None, gpus, driver, ok, checks })
    }

    fn wishes(&self, lock: Option<&Lock>) -> Verify {
        let mut wishes = lock.map(|lock| lock.verify.clone()).unwrap_or_default();
        if self.gpus.is_some() {
            let gpu = wishes.gpu.get_or_insert_default();
            (gpu.quantization, gpu.tensor_parallel) =
                (self.quantization.or(gpu.quantization), self.tensor_parallel.or(gpu.tensor_parallel));
        } else {
            wishes.quantization = self.quantization.or(wishes.quantization);
        }
        wishes
    }

    fn timeout(&self, wishes: &Verify) -> Duration {
        self.timeout.or(wishes.timeout.map(|timeout| timeout.0)).unwrap_or(TIMEOUT)
    }
}

struct Verifier<'a> {
    machine: &'a Machine<'a>,
    runtime: Runtime<'a>,
    lock: Option<&'a Lock>,
    launch: Option<&'a Launch>,
    image: Option<&'a Image>,
    wishes: Verify,
    timeout: Duration,
    entry_point: EntryPoint,
    has_shell: bool,
}

impl Verifier<'_> {
    fn try_entry_point(&mut self, checks: &mut Checks) -> Result<()> {
        let words = self.image.map(Image::entry_point).unwrap_or_default();
        let run = |command: &[String], patience| self.runtime.run(self.machine, command, With::Nothing, patience);
        if !words.is_empty() {
            checks.add("entry point", || {
                if self.has_shell { self.entry_point.adopt(&words, run) } else { Err(NoShell.into()) }
            })?;
        }
        Ok(())
    }

    fn check(&self, checks: &mut Checks, uses_gpus: bool) -> Result<Hardware> {
        let look = |on_gpu| Smoke::install(self, on_gpu).and_then(|smoke| Ok((smoke.facts()?, smoke)));
        // First, so that a machine with no GPU says so at once.
        let gpu = uses_gpus.then(|| look(true));
        let facts = gpu.iter().flatten().map(|(facts, _)| facts).next();
        facts.iter().try_for_each(|facts| on_gpu::require_gpus(facts))?;
        let hardware = facts.map(|facts| facts.hardware.clone()).unwrap_or_default();

        self.plain(checks)?;
        let targets = self.wishes.gpu.as_ref().map(|gpu| &gpu.architectures).filter(|targets| !targets.is_empty());
        match (targets.is_some() || self.wishes.quantization.is_some()).then(|| look(false)) {
            Some(Ok((facts, mut smoke))) => {
                targets.iter().try_for_each(|targets| {
                    checks.add("architectures", || Ok(rules::code(&facts, targets, true))).map(drop)
                })?;
                if let Some(precision) = self.wishes.quantization {
                    smoke.precision = precision;
                    recipes::on_cpu(checks, &smoke, &facts)?;
                }
            }
            Some(Err(error)) => drop(checks.add("Python", || Err(error))?),
            None => {}
        }
        match gpu {
            Some(Ok((facts, smoke))) => self.on_gpu(checks, smoke, &facts)?,
            Some(Err(error)) => drop(checks.add("GPU", || Err(error))?),
            None => self.without_gpu(checks)?,
        }
        Ok(hardware)
    }

    fn plain(&self, checks: &mut Checks) -> Result<()> {
        checks.add("user", || self.user())?;
        let mut inventory = None;
        if let Some(lock) = self.lock.filter(|lock| lock.base.bootstrap.is_some() || lock.apt.is_some()) {
            checks.add("apt versions", || self.apt_versions(lock))?;
        }
        if let Some(plan) = self.lock.and_then(|lock| lock.conda.as_ref()) {
            checks.add("conda versions", || self.conda_versions(plan))?;
        }
        if self.lock.is_some_and(|lock| lock.pip.is_none() && lock.steps.iter().any(|step| step.makes_a_layer()))
            && let Ok(asked) = Inventory::ask("python3", |command| self.run(command))
        {
            checks.add("Python requirements", || self.requirements_after_steps(inventory.insert(asked)))?;
        }
        if let Some(plan) = self.lock.and_then(|lock| lock.pip.as_ref()) {
            checks.add("Python versions", || {
                let asked = Inventory::ask(self.python(), |command| self.run(command))?;
                Ok(packages::python_versions(plan, self.lock.map_or(&[], |lock| &lock.steps), inventory.insert(asked)))
            })?;
            let unknown = || Finding::not_run("the interpreter did not answer");
            checks.add("Python requirements", || {
                Ok(inventory.as_ref().map_or_else(unknown, |found| packages::requirements(plan, found)))
            })?;
        }
        if let Some(plan) = self.lock.and_then(|lock| lock.pip.as_ref()).filter(|plan| !plan.packages.is_empty()) {
            checks.add("python3", || self.python_on_path(plan))?;
        }
        if let Some(image) = self.image {
            let entry_point = image.entry_point();
            let cmd: Vec<String> = image.setting("Cmd");
            if !entry_point.is_empty() || !cmd.is_empty() {
                checks.add("command", || self.command(&entry_point, &cmd))?;
            }
            checks.add("scripts on PATH", || self.scripts(image))?;
        }
        checks.add("shared libraries", || self.libraries(inventory.as_ref()))?;
        checks.add("driver libraries", || self.driver_libraries())?;
        for (name, pin) in self.lock.into_iter().flat_map(Lock::all_models) {
            checks.add(&format!("model {name}"), || self.model(pin))?;
        }
        for module in &self.wishes.imports {
            checks.add(&format!("import {module}"), || self.import(With::Nothing, module.as_str()))?;
        }
        for command in &self.wishes.commands {
            checks.add(&format!("$ {command}"), || report::finding(&self.run(["/bin/sh", "-c", command])?))?;
        }
        Ok(())
    }

    fn run(&self, command: impl IntoIterator<Item = impl Into<String>>) -> Result<Output> {
        self.run_with(With::Nothing, command)
    }

    fn run_with(&self, with: With, command: impl IntoIterator<Item = impl Into<String>>) -> Result<Output> {
        // NGC images choose between the host's libcuda and their own when bash starts.
        let needs_bash = with == With::ScratchAndGpus
            && self.image.is_some_and(|image| image.environment().contains_key("BASH_ENV"));
        let bash = ["/bin/bash", "-c", r#"exec "$@""#, "bash"].into_iter().filter(|_| needs_bash).map(str::to_owned);
        let command: Vec<_> = bash.chain(command.into_iter().map(Into::into)).collect();
        if !self.has_shell && command.iter().take(2).any(|word| word == "/bin/sh" || word == "env") {
            return Err(NoShell.into());
        }
        self.entry_point.run(&command, |command| self.runtime.run(self.machine, command, with, self.timeout))
    }

    fn python(&self) -> &str {
        self.lock.and_then(|lock| lock.pip.as_ref()).map_or("python3", |plan| &plan.python.executable)
    }

    fn user(&self) -> Result<Finding> {
        const IN_SHELL: &str = r#"{ id -un || :; } && : >"$HOME/.mlimg-verify" && rm "$HOME/.mlimg-verify""#;
        const IN_PYTHON: &str = "import os, pwd, tempfile
print(pwd.getpwuid(os.getuid()).pw_name); tempfile.TemporaryFile(dir=os.environ['HOME'])";
        let by_python = !self.has_shell && self.lock.is_some_and(|lock| lock.pip.is_some());
        let output =
            self.run(if by_python { [self.python(), "-c", IN_PYTHON] } else { ["/bin/sh", "-c", IN_SHELL] })?;
        if !output.succeeded() {
            return report::finding(&output);
        }
        let name = output.text()?.trim().to_owned();
        // From inside, the user is whoever the container was started as.
        let Some((user, launch)) = self.lock.and_then(|lock| lock.user.as_ref()).zip(self.launch) else {
            return Ok(Finding::passed(format!("{name} can write to its home")));
        };
        // Without subordinate IDs every file seems to be the user's, so the layer is asked too.
        let owner = launch.tree.get(user.home.as_str()).map(|home| home.uid);
        Ok(if name != user.name.as_str() || owner.is_some_and(|owner| owner != user.uid) {
            Finding::failed(format!(
                "UID {} is `{name}`, and should be `{}` and own {}",
                user.uid, user.name, user.home
            ))
        } else {
            Finding::passed(format!("{name} ({}) can write to {}", user.uid, user.home))
        })
    }

    fn import(&self, with: With, module: &str) -> Result<Finding> {
        let output = self.run_with(with, [self.python(), "-c", "import sys; __import__(sys.argv[1])", module])?;
        let finding = report::finding(&output)?;
        Ok(match packages::missing_module_hint(self.lock, &text::tail(&output.stderr, 1)) {
            _ if output.succeeded() => Finding { detail: String::new(), ..finding },
            Some(hint) => finding.hint(hint),
            None => finding,
        })
    }
}
