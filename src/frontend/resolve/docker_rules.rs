//! For a manifest with `rules = "docker"`: fills in what it takes from its base.

use anyhow::{Context, Result, bail, ensure};

use super::variables::with_base_values;
use crate::documents::lockfile::Step;
use crate::documents::manifest::{BASE_VALUE, ImageSettings};
use crate::oci::image::Image;
use crate::platform::files;
use crate::report::Problem;

const WORKDIR: &str = "${base.WorkingDir}";
/// As the first word of a command, it stands for all the words of the base's shell.
const SHELL: &str = "${base.Shell}";

pub fn require_triggers(settings: &ImageSettings, base: &Image) -> Result<()> {
    let triggers: Vec<String> = base.setting("OnBuild");
    if triggers != settings.triggered {
        let message =
            format!("the steps do not do what the base asks for, which has these ONBUILD lines: {triggers:?}");
        let hint = "make them the first steps and list them as `triggered` in [image], or build the Dockerfile itself";
        bail!(Problem::usage(message).hint(hint));
    }
    Ok(())
}

fn fill<'a>(texts: impl Iterator<Item = &'a mut String>, base: &Image) -> Result<()> {
    texts.into_iter().try_for_each(|text| with_base_values(text, base).map(|filled| *text = filled))
}

/// One that starts with a variable is taken to be absolute.
fn path(text: &str, base: &Image) -> Result<String> {
    let filled = with_base_values(text, base)?;
    let is_known = filled.starts_with('/') || !text.starts_with(BASE_VALUE) || text.starts_with(WORKDIR);
    ensure!(is_known, "`{text}` comes to `{filled}` on this base; start it with `/` or `./`");
    let plain = format!("/{}", files::plain(filled.as_ref()).display());
    Ok(if filled.ends_with('/') && plain != "/" { plain + "/" } else { plain })
}

pub fn fill_image(settings: &mut ImageSettings, base: &Image) -> Result<()> {
    fill(settings.env.values_mut().chain(settings.labels.values_mut()).chain(&mut settings.user), base)?;
    if let Some(volumes) = &mut settings.volumes {
        *volumes = volumes.iter().map(|volume| with_base_values(volume, base)).collect::<Result<_>>()?;
    }
    settings.workdir = settings.workdir.as_ref().map(|folder| path(folder.as_str(), base)?.parse()).transpose()?;
    for command in [&mut settings.entrypoint, &mut settings.cmd].into_iter().flatten() {
        if command.first().is_some_and(|first| first == SHELL) {
            command.splice(..1, base.shell());
        }
    }
    Ok(())
}

pub fn fill_step(step: &mut Step, base: &Image) -> Result<()> {
    let name = step.name.clone();
    let mut all = || {
        fill(step.env.values_mut().chain(&mut step.user), base)?;
        if let Some(folder) = &mut step.workdir {
            *folder =
                if folder.starts_with(BASE_VALUE) { path(folder, base)? } else { with_base_values(folder, base)? };
        }
        step.transfers().try_for_each(|transfer| {
            transfer.to = path(&transfer.to, base)?;
            fill(transfer.from.iter_mut().chain(&mut transfer.text).chain(&mut transfer.owner), base)
        })
    };
    all().with_context(|| format!("the step {name}"))
}
