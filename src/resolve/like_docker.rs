//! Under Docker's rules, fills in what a manifest takes from its base.

use anyhow::{Context, Result, bail, ensure};

use crate::image::Image;
use crate::lockfile::Step;
use crate::manifest::base_values::{self, SHELL, START, WORKDIR};
use crate::manifest::{Base, ImageSettings};
use crate::util::{Problem, files};

/// The base has other `ONBUILD` lines than the manifest was written for.
#[derive(Debug, derive_more::Display)]
#[display("the base {base} has these ONBUILD lines: {lines:?}")]
pub struct Triggers {
    pub base: String,
    pub lines: Vec<String>,
}

impl std::error::Error for Triggers {}

pub fn require_triggers(settings: &ImageSettings, base: &Image, named: &Base) -> Result<()> {
    let lines: Vec<String> = base.setting("OnBuild");
    if lines != settings.triggered {
        let name = if let Base::Image(location) = named { location.to_string() } else { "manifest".into() };
        let hint = "make them the first steps and list them as `triggered` in [image], or build the Dockerfile itself";
        let problem = Problem::usage("the steps do not do what the base asks for").hint(hint);
        bail!(anyhow::Error::new(Triggers { base: name, lines }).context(problem));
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
