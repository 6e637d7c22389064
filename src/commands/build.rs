//! Locks if need be, builds, checks, and only then writes, loads and pushes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, bail};
use indicatif::HumanBytes;
use oci_spec::distribution::Reference;
use serde::Serialize;

use super::locked::Locked;
use super::projects::{self, Locking, Wish};
use super::second_build::under_other_conditions;
use super::{bundle, verify};
use crate::deliver::inspect::differing_files;
use crate::execute::Listeners;
use crate::frontend::dockerfile::Flags;
use crate::machine::docker::Engine;
use crate::oci::image::{self, EarlyCopies, FileForm, Image, names};
use crate::packages::accounts::Replacement;

use crate::machine::Machine;

use crate::deliver::publish::{Push, squashfs};
use crate::deliver::verify::{Report, Subject};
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
    pub flags: &'a Flags,
    pub bundle: &'a Option<PathBuf>,
    pub locking: Locking,
    pub user: &'a Option<Replacement>,
    /// They win over the image's own.
    pub labels: &'a BTreeMap<String, String>,
    pub check: bool,
    pub verify: bool,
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

impl Request<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Built> {
        let names = self.names_in_docker()?;
        if let Some(Output::Squashfs(_)) = self.output {
            squashfs::program()?;
        }
        let store = machine.store;
        let engine = self.load.then(Engine::connect).transpose()?;
        let locked = self.locked(machine)?;
        let own_name = locked.name();
        // A bundle is of no folder.
        let project = locked.name_of_project().filter(|_| self.file.is_some() || self.bundle.is_none());
        let name = project.clone().unwrap_or(own_name.clone());
        let layout = match self.output {
            Some(Output::Image(FileForm::Layout { folder, .. })) => Some(folder.as_path()),
            _ => None,
        };
        let (digest, early) = while_sending(machine, &locked, self.user.as_ref(), &Vec::from_iter(&self.push), layout)?;
        if self.check {
            self.build_again(machine, &locked, digest, &Image::read(store, &digest)?)?;
        }
        let digest = Image::with_more(store, digest, self.labels, &BTreeMap::new())?;
        let image = Image::read(store, &digest)?;
        // Also if its checks fail, so that `run` and `verify` can look into that.
        names::set_latest(store, &digest)?;
        let layers = image.layers.len();
        let size = image.layers.iter().map(|layer| layer.blob.size).sum();
        tracing::info!("Built {name}: {layers} layers, {}", HumanBytes(size));
        let subject = Subject { name: &name, digest, image: &image };
        let report = self.verify.then(|| verify::before_publishing(machine, subject)).transpose()?;
        if report.as_ref().is_none_or(|report| report.ok) {
            names::give(store, &own_name, project, locked.folder(), digest)?;
            if let Some(destination) = self.output {
                match destination {
                    Output::Image(form) => image::export(store, &digest, &own_name, form, &early)?,
                    Output::Squashfs(path) => squashfs::write(machine, &image, &format!("{own_name}@{digest}"), path)?,
                }
                tracing::info!("Wrote {destination}");
            }
            if let Some(engine) = engine {
                let of_manifest = matches!(locked, Locked::Whole(_)).then_some(&own_name).filter(|own| **own != name);
                let usual = [&name].into_iter().chain(of_manifest).map(|name| format!("{name}:latest"));
                let names = if names.is_empty() { usual.collect() } else { names };
                engine.load_as(store, &digest, &names)?;
            }
            if let Some(push) = &self.push {
                push.finish(machine, &[(digest, image)], self.attests)?;
            }
        }
        Ok(Built { name, digest, layers, size, verify: report, uploaded: self.push.as_ref().map(Push::uploaded) })
    }

    fn locked(&self, machine: &Machine) -> Result<Locked> {
        let wish = Wish::Given(self.flags);
        match (self.file, self.bundle.as_ref().map(|path| bundle::import(machine, path)).transpose()?) {
            (None, Some(bundled)) => bundled.into_locked(machine, self.flags),
            (Some(file), Some(_)) => projects::find(machine, file, Locking::Never, wish),
            (file, None) => projects::find(machine, &file.clone().unwrap_or_default(), self.locking, wish),
        }
    }

    /// Fails unless that gives `digest` too.
    fn build_again(&self, machine: &Machine, locked: &Locked, digest: Digest, image: &Image) -> Result<()> {
        let build = |machine: &Machine| locked.build(machine, self.user.as_ref(), Listeners::default());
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

/// Builds, and sends each layer to the `pushes` and copies it into the `layout` while the next is made.
pub fn while_sending(
    machine: &Machine,
    locked: &Locked,
    user: Option<&Replacement>,
    pushes: &[&Push],
    layout: Option<&Path>,
) -> Result<(Digest, EarlyCopies)> {
    let store = machine.store;
    let is_building = &AtomicBool::new(true);
    std::thread::scope(|scope| {
        let mut listeners = Listeners::default();
        let mut listen = || {
            let (sender, layers) = std::sync::mpsc::channel();
            listeners.0.extend(locked.has_final_layers().then_some(sender));
            layers
        };
        for push in pushes {
            let layers = listen();
            scope.spawn(move || push.send_early(store, layers));
        }
        let copier = layout.map(|folder| {
            let layers = listen();
            scope.spawn(move || EarlyCopies::make(store, folder, layers, is_building))
        });
        let digest = locked.build(machine, user, listeners);
        is_building.store(false, Ordering::Relaxed);

        let digest = digest.inspect_err(|_| pushes.iter().for_each(|push| push.abandon()))?;
        Ok((digest, copier.and_then(|copier| copier.join().ok()).unwrap_or_default()))
    })
}
