//! Locks if need be, builds, checks, and only then writes, loads and pushes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use indicatif::HumanBytes;
use oci_spec::distribution::Reference;
use serde::Serialize;

use super::locked::Locked;
use super::on_cluster::{Jobs, MOST_JOBS, Shared};
use super::projects::{self, Locking, Wish};
use super::second_build::under_other_conditions;
use super::sending::while_sending;
use super::{bundle, made_from, verify};
use crate::deliver::inspect::differing_files;
use crate::execute::Listeners;
use crate::frontend::dockerfile::Flags;
use crate::machine::docker::Engine;
use crate::oci::image::{self, EarlyCopies, FileForm, Image, names};
use crate::packages::accounts::Replacement;
use crate::platform::parallel;

use crate::machine::Machine;

use crate::deliver::publish::{Push, squashfs};
use crate::deliver::verify::{self as checks, Report, Subject};
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text;

#[derive(Clone, derive_more::Display)]
pub enum Output {
    Image(FileForm),
    #[display("squashfs:{}", _0.display())]
    Squashfs(PathBuf),
}

impl std::str::FromStr for Output {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.strip_prefix("squashfs:") {
            Some(path) if !path.is_empty() => Ok(Self::Squashfs(path.into())),
            _ => text.parse().map(Self::Image).map_err(|error| anyhow!("{error}, and it is not squashfs:FILE")),
        }
    }
}

pub struct Request<'a> {
    pub file: &'a Option<PathBuf>,
    /// One for each platform.
    pub flags: &'a [Flags],
    /// With none, it is built on this machine.
    pub jobs: Option<(&'a Jobs, Shared<'a>)>,
    pub bundle: &'a Option<PathBuf>,
    pub locking: Locking,
    pub user: &'a Option<Replacement>,
    /// They win over the image's own.
    pub labels: &'a BTreeMap<String, String>,
    pub check: bool,
    pub verify: Option<checks::Request>,
    pub output: &'a Option<Output>,
    pub load: bool,
    /// What to load it as, in place of its own name.
    pub names: &'a [String],
    pub push: Option<Push>,
    pub attests: bool,
}

#[derive(Serialize)]
pub struct Built {
    name: String,
    pub digest: Digest,
    layers: usize,
    size: u64,
    verify: Option<Report>,
    uploaded: Option<u64>,
}

impl Built {
    pub fn is_good(&self) -> bool {
        self.verify.as_ref().is_none_or(|report| report.ok)
    }
}

/// The image of one platform.
struct Made {
    locked: Locked,
    /// That of its project, if its own says nothing.
    project: Option<String>,
    image: Image,
    early: EarlyCopies,
    built: Built,
}

impl Request<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Built> {
        let names = self.names_in_docker()?;
        if let Some(Output::Squashfs(_)) = self.output {
            squashfs::program()?;
        }
        if self.flags.len() > 1 && (self.push.is_none() || self.load || self.output.is_some()) {
            bail!(Problem::usage("several platforms make one index, which only --push can take"));
        }
        self.jobs.iter().try_for_each(|(_, shared)| shared.repository().map(drop))?;
        let engine = self.load.then(Engine::connect).transpose()?;
        // Two platforms of a Dockerfile have one lock, so they write it in turn.
        let at_once = if self.jobs.is_some() { MOST_JOBS } else { 1 };
        let mut all = parallel::map(at_once, self.flags, |flags| self.make(machine, flags))?;
        if let Some(failed) = all.iter().position(|made| !made.built.is_good()) {
            return Ok(all.swap_remove(failed).built);
        }
        self.keep(machine, &all[0], engine, names)?;
        let images = Vec::from_iter(all.iter().map(|made| (made.built.digest, made.image.clone())));
        let mut built = all.swap_remove(0).built;
        if let Some(push) = &self.push {
            built.digest = push.finish(machine, &images, self.attests)?;
            built.uploaded = Some(push.uploaded());
        }
        Ok(built)
    }

    fn make(&self, machine: &Machine, flags: &Flags) -> Result<Made> {
        let store = machine.store;
        let layout = match self.output {
            Some(Output::Image(FileForm::Layout { folder, .. })) => Some(folder.as_path()),
            _ => None,
        };
        let lock_and_build = |listeners: &Listeners| {
            let locked = self.locked(machine, flags, listeners)?;
            let digest = match self.jobs {
                Some((jobs, shared)) => jobs.build(machine, &locked, self.user.as_ref(), shared)?,
                None => locked.build(machine, self.user.as_ref(), listeners)?,
            };
            Ok((locked, digest))
        };
        let ((locked, unlabelled), early) =
            while_sending(machine, &Vec::from_iter(&self.push), layout, lock_and_build)?;
        // A bundle is of no folder.
        let project = locked.name_of_project().filter(|_| self.file.is_some() || self.bundle.is_none());
        let name = project.clone().unwrap_or(locked.name());
        if self.check {
            self.build_again(machine, &locked, unlabelled, &Image::read(store, &unlabelled)?)?;
        }
        let digest = Image::with_more(store, unlabelled, self.labels, &BTreeMap::new())?;
        let image = Image::read(store, &digest)?;
        // Also if its checks fail, so that `run` and `verify` can look into that.
        names::set_latest(store, &digest)?;
        self.file.iter().try_for_each(|file| made_from::note(machine, digest, &locked, file, flags))?;
        let layers = image.layers.len();
        let size = image.layers.iter().map(|layer| layer.blob.size).sum();
        tracing::info!("Built {name}: {layers} layers, {}", HumanBytes(size));
        let subject = Subject { name: &name, project: project.as_deref(), digest, image: &image };
        let verify = self.verify.as_ref().map(|request| self.checked(machine, request, subject)).transpose()?;
        Ok(Made { locked, project, image, early, built: Built { name, digest, layers, size, verify, uploaded: None } })
    }

    fn checked(&self, machine: &Machine, request: &checks::Request, subject: Subject) -> Result<Report> {
        let Some((jobs, shared)) = self.jobs else { return verify::before_publishing(machine, request, subject) };
        let repository = shared.repository()?;
        // With its labels, it is another image than the Job has left there.
        let push = Push::to(machine, std::slice::from_ref(repository))?;
        push.send_image(machine.store, &machine.store.read(&subject.digest)?)?;
        let name = &format!("{}/{}", repository.registry(), repository.repository());
        verify::on_a_node(machine, request, Subject { name, ..subject }, &jobs.cluster)
    }

    /// Names it, writes it and loads it. `names` are those that it is to have in Docker.
    fn keep(&self, machine: &Machine, made: &Made, engine: Option<Engine>, names: Vec<String>) -> Result<()> {
        let Made { locked, project, image, early, built: Built { name, digest, .. } } = made;
        let (store, own_name) = (machine.store, locked.name());
        names::give(store, &own_name, project.clone(), locked.folder(), *digest)?;
        if let Some(destination) = self.output {
            match destination {
                Output::Image(form) => image::export(store, digest, &own_name, form, early)?,
                Output::Squashfs(path) => squashfs::write(machine, image, &format!("{own_name}@{digest}"), path)?,
            }
            tracing::info!("Wrote {destination}");
        }
        if let Some(engine) = engine {
            let of_manifest = matches!(locked, Locked::Whole(_)).then_some(&own_name).filter(|own| *own != name);
            let usual = [name].into_iter().chain(of_manifest).map(|name| format!("{name}:latest"));
            engine.load_as(store, digest, &if names.is_empty() { usual.collect() } else { names })?;
        }
        Ok(())
    }

    fn locked(&self, machine: &Machine, flags: &Flags, listeners: &Listeners) -> Result<Locked> {
        let wish = Wish::Given(flags);
        match (self.file, self.bundle.as_ref().map(|path| bundle::import(machine, path)).transpose()?) {
            (None, Some(bundled)) => bundled.into_locked(machine, flags),
            (Some(file), Some(_)) => projects::find(machine, file, Locking::Never, wish),
            (file, None) => {
                projects::find_for(listeners, machine, &file.clone().unwrap_or_default(), self.locking, wish)
            }
        }
    }

    /// Fails unless that gives `digest` too.
    fn build_again(&self, machine: &Machine, locked: &Locked, digest: Digest, image: &Image) -> Result<()> {
        let build = |machine: &Machine| locked.build(machine, self.user.as_ref(), &Listeners::default());
        let again = under_other_conditions(machine, build)?;
        if again != digest {
            let files = differing_files(machine, image, &Image::read(machine.store, &again)?)?;
            let files = text::tail(&files.join("\n"), usize::MAX);
            let problem =
                Problem::failed(format!("a second build gave {again}, not {digest}. These files differ:\n{files}"));
            bail!(problem.hint("a step, a source build or a maintainer script writes a time or random bytes: have a step fix or delete those files"));
        }
        tracing::info!("A second build gave the same digest");
        Ok(())
    }

    /// Each with its tag.
    fn names_in_docker(&self) -> Result<Vec<String>> {
        if !self.load && !self.names.is_empty() {
            bail!(Problem::usage("--tag needs --push or --load"));
        }
        let with_tag = |name: &String| match name.parse::<Reference>() {
            Ok(reference) if reference.digest().is_none() => {
                Ok(if name.rsplit('/').next().is_some_and(|last| last.contains(':')) {
                    name.clone()
                } else {
                    format!("{name}:latest")
                })
            }
            _ => bail!(
                Problem::usage(format!("`{name}` is not an image's name"))
                    .hint("write NAME[:TAG], with NAME in lower case")
            ),
        };
        self.names.iter().map(with_tag).collect()
    }
}
