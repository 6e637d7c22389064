//! Runs a step's commands in the sandbox, and collects what they made.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::caches::{Addresses, Lease};
use super::intake;
use super::pause;
use super::setting::Step;
use crate::execute::assembly::{Assembly, StepResult};
use crate::execute::clock::Clock;
use crate::execute::script::{Results, Script};
use crate::execute::{head_start, transfers};
use crate::graph::Program;
use crate::inputs::record::{self, Access, Mode, Response, Secrets, Tape};
use crate::machine::sandbox::Forbidden;
use crate::packages::source::{self, Files};

impl Step<'_, '_> {
    pub fn tape<'t>(&'t self, mode: Mode, known: &'t [Response], secrets: &Secrets) -> Tape<'t> {
        Tape::new(self.fetcher(), mode, self.assembly.format, known, secrets.clone())
    }

    /// Runs it with no network, from responses that were recorded for this very step.
    pub fn replay(&self, responses: &[Response], secrets: &Secrets) -> Result<StepResult> {
        self.make_ready()?;
        self.fetcher().ahead(responses).with_context(|| self.title())?;
        self.assembly.machine.store.gather(responses.iter().filter_map(Response::blob))?;
        self.run_from(&self.tape(Mode::Replaying, &self.pins().responses_beside(responses), secrets), secrets)
    }

    /// `tape` answers its requests, if it is a recorded step.
    pub fn run_from(&self, tape: &Tape, secrets: &Secrets) -> Result<StepResult> {
        let machine = self.assembly.machine;
        let mut hidden = Addresses::new();
        loop {
            let scratch = machine.store.temporary_folder()?;
            let folder = self.assembly.unshipped.is_some().then(|| scratch.path().join("files"));
            let caches = Lease::take(self)?;
            let mut forbidden = Vec::new();
            let result = self.run_behind(tape, |access| {
                forbidden = self.forbidden(secrets, access, &caches);
                self.run_once(secrets, access, &caches, folder.clone(), forbidden.clone())
            });
            pause::note_end(self);
            let responses = tape.responses();
            let ended = caches.end(result.is_ok(), &responses, secrets, &hidden);
            let mut result = result?;
            hidden = ended?;
            if hidden.is_empty() {
                let loose = folder.map(|folder| intake::layer_of(self, folder, forbidden, &responses)).transpose()?;
                result.layer = loose.or(result.layer);
                return Ok(result);
            }
            folder.map(|folder| machine.sandbox.remove(folder)).transpose()?;
            tracing::info!("Its caches may have hidden a download from the lock, so {} runs without", self.title());
        }
    }

    fn run_behind(&self, tape: &Tape, run: impl FnOnce(Option<&Access>) -> Result<StepResult>) -> Result<StepResult> {
        if !self.run.is_recorded() {
            return run(None);
        }
        let serve = || record::serve(tape, |access| run(Some(access)));
        let machine = self.assembly.machine;
        let result = if self.precedes_packing() { head_start::inflate_during(machine, tape, serve) } else { serve() };
        tape.verdict(&result).map_or(result, |refusal| Err(refusal.context(format!("{} failed", self.title()))))
    }

    /// What none of its files may hold.
    fn forbidden(&self, secrets: &Secrets, access: Option<&Access>, caches: &Lease) -> Vec<Forbidden> {
        let mut all = secrets.forbidden();
        if caches.has_a_secret() {
            let mut granted = Secrets::default();
            self.assembly.machine.grants.secrets.iter().for_each(|(name, value)| granted.add(name, value.clone()));
            all.extend(granted.forbidden());
        }
        if let Some(access) = access {
            all.push(Forbidden { bytes: access.certificate.mark().into(), what: Forbidden::CERTIFICATE.into() });
        }
        all
    }

    /// With a `folder`, the files that it changes go there, and into no layer.
    fn run_once(
        &self,
        secrets: &Secrets,
        access: Option<&Access>,
        caches: &Lease,
        folder: Option<PathBuf>,
        forbidden: Vec<Forbidden>,
    ) -> Result<StepResult> {
        let Assembly { machine, format, ref image, ref tree, .. } = *self.assembly;
        let mut job = self.job_on_this_machine()?;
        caches.give_to(&mut job)?;
        let mut capture = self.capture(&job);
        capture.folder = folder;
        let mut layers = self.given.tools().layers(image);
        for mount in self.mounts(access) {
            // The layer has only the stand-in of a secret, as it is stored and shared.
            layers.push(transfers::mounted(self.assembly, self.given, &mount)?);
            capture.skip.push(tree.resolve(&mount.to)?.into());
            let target = Path::new(&mount.to);
            if job.caches.iter().all(|cache| cache.target != target)
                && job.caches.iter().any(|cache| target.starts_with(&cache.target))
            {
                job.inside_caches.push(target.to_owned());
            }
            if let Some(value) = mount.text.and_then(|text| secrets.behind(&text)).filter(|_| format.records_unnoticed)
            {
                job.secret_files.push((mount.to.into(), value.to_vec()));
            }
        }
        for value in job.environment.values_mut() {
            *value = secrets.fill(value)?;
        }
        capture.forbidden = forbidden;
        if let Some(access) = access {
            access.give_to(&mut job, format, tree);
            capture.authority = Some(access.certificate.clone());
        }
        let files_of_proxy = Vec::from_iter(access.iter().flat_map(|access| access.files()));
        let too_large =
            "the Hub's client takes a file above 50 GB only through Xet, which is not recorded; use [model] for it";
        let script = Script {
            title: self.title(),
            marks: [self.assembly.machine.target.as_deref(), self.site.stage.as_deref()],
            slug: format!("{}-{}", self.slug(), self.key.short()),
            run: self.run.program.to_string(),
            is_direct: !matches!(self.run.program, Program::Script(_)),
            files: &Vec::from_iter(files_of_proxy.iter().map(|(name, text)| (*name, text.as_str()))),
            wheels: &self.run.wheels,
            outputs: &self.run.outputs,
            capture: self.run.makes_a_layer().then_some(capture),
            is_shown: true,
            secrets: Some(secrets),
            known_causes: &[(&["too large to be downloaded using the regular download method"], too_large.into())],
            hint: "the next build starts from this step".into(),
        };
        self.assembly.clock.map(Clock::wait_until_past).transpose()?;
        let results = script.run(machine, format, &layers, &job)?;
        self.collect(&results, secrets).with_context(|| format!("cannot use what {} made", self.title()))
    }

    fn collect(&self, results: &Results, secrets: &Secrets) -> Result<StepResult> {
        let machine = self.assembly.machine;
        let wheels = results.wheels(machine)?;
        anyhow::ensure!(wheels.is_empty() == self.run.wheels.is_empty(), "its `wheels` match no .whl file");
        let mut outputs = Files::default();
        if !self.run.outputs.is_empty() {
            if let Some(found) = Forbidden::first_in(&secrets.forbidden(), results.open("outputs.tar")?)? {
                bail!(found.refusal("one of its outputs"));
            }
            outputs = source::unpack(machine.store, results.open("outputs.tar")?, "its outputs")?;
        }
        Ok(StepResult { layer: results.layer, wheels, outputs })
    }
}
