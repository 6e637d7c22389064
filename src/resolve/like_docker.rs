//! Under Docker's rules, fills in what a manifest takes from its base.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::image::Image;
use crate::lockfile::Step;
use crate::manifest::base_values::{self, SHELL, START, WORKDIR};
use crate::manifest::{Base, ImageSettings, Manifest};
use crate::util::{Problem, files};

/// The base is not as the manifest assumes.
#[derive(Debug, derive_more::Display)]
#[display("the base {base} has these ONBUILD lines: {triggers:?}")]
pub struct BaseFacts {
    pub base: String,
    pub triggers: Vec<String>,
    /// Its variables that win over a build argument which a stage inherits.
    pub shadowing: BTreeSet<String>,
}

impl std::error::Error for BaseFacts {}

pub fn require_assumptions(manifest: &Manifest, base: &Image) -> Result<()> {
    let triggers: Vec<String> = base.setting("OnBuild");
    let shadowing: BTreeSet<_> =
        base.environment().into_keys().filter(|name| manifest.inherited.contains(name)).collect();
    if triggers != manifest.sections.image.triggered || !shadowing.is_empty() {
        let name = match &manifest.sections.base {
            Base::Image(location) => location.to_string(),
            Base::Scratch => "scratch".into(),
            _ => "manifest".into(),
        };
        let hint = "make them the first steps and list them as `triggered` in [image], or build the Dockerfile itself";
        let problem = Problem::usage("the steps do not do what the base asks for").hint(hint);
        bail!(anyhow::Error::new(BaseFacts { base: name, triggers, shadowing }).context(problem));
    }
    Ok(())
}

fn fill<'a>(texts: impl Iterator<Item = &'a mut String>, base: &Image) -> Result<()> {
    texts.into_iter().try_for_each(|text| base_values::fill(text, base).map(|filled| *text = filled))
}

/// One that starts with a variable was taken to be absolute.
fn path(text: &str, base: &Image) -> Result<String> {
    let filled = base_values::fill(text, base)?;
    let is_known = filled.starts_with('/') || !text.starts_with(START) || text.starts_with(WORKDIR);
    ensure!(is_known, "`{text}` comes to `{filled}` on this base; start it with `/` or `./`");
    let plain = format!("/{}", files::plain(filled.as_ref()).display());
    Ok(if filled.ends_with('/') && plain != "/" { plain + "/" } else { plain })
}

pub fn fill_image(settings: &mut ImageSettings, base: &Image) -> Result<()> {
    fill(settings.env.values_mut().chain(settings.labels.values_mut()).chain(&mut settings.user), base)?;
    for volumes in &mut settings.volumes.iter_mut() {
        *volumes = volumes.iter().map(|volume| base_values::fill(volume, base)).collect::<Result<_>>()?;
    }
    settings.workdir = settings.workdir.as_ref().map(|folder| path(folder.as_str(), base)?.parse()).transpose()?;
    for command in [&mut settings.entrypoint, &mut settings.cmd].into_iter().flatten() {
        if command.first().is_some_and(|first| first == SHELL) {
            command.splice(..1, base_values::shell_of(base));
        }
    }
    Ok(())
}

pub fn fill_step(step: &mut Step, base: &Image) -> Result<()> {
    let name = step.name.clone();
    let mut all = || {
        fill(step.env.values_mut().chain(&mut step.user), base)?;
        step.workdir = step
            .workdir
            .as_ref()
            .map(|folder| if folder.starts_with(START) { path(folder, base) } else { base_values::fill(folder, base) })
            .transpose()?;
        step.transfers().try_for_each(|transfer| {
            transfer.to = path(&transfer.to, base)?;
            fill(transfer.from.iter_mut().chain(&mut transfer.text).chain(&mut transfer.owner), base)
        })
    };
    all().with_context(|| format!("the step {name}"))
}
