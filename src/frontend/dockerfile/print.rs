//! For `init`: the stages of a Dockerfile as manifests.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use toml::{Table, Value};

use super::stage::{Evaluated, Source, Stage};
use crate::documents::manifest::{BASE_VALUE, ImageSettings, Rules};
use crate::frontend::lower::keys_of;
use crate::oci::image::Location;
use crate::packages::source;
use crate::report::Problem;

/// The text of the target's, which is to be at `path`, and beside it one for each stage that gives that files.
pub fn manifests(evaluated: &Evaluated, path: &Path) -> Result<BTreeMap<PathBuf, String>> {
    let stem = path.file_stem().unwrap_or_default().display();
    let file_of = |stage: &Stage| format!("{stem}.{}.toml", stage.name);
    let target = evaluated.stages.len() - 1;
    let mut all = BTreeMap::new();
    let mut needed = BTreeSet::from([target]);
    while let Some(position) = needed.pop_last() {
        let stage = &evaluated.stages[position];
        let mut sources = BTreeMap::new();
        for (name, source) in &stage.sources {
            let keys = match source {
                Source::Download(wish) if wish.git_folder.is_some() => bail!(not_in_a_manifest("`--keep-git-dir`")),
                Source::Download(wish) => keys_of_download(wish),
                Source::Stage(other) if is_image_alone(&evaluated.stages[*other]) => {
                    table([("image", Some(base_of(&evaluated.stages[*other]).into()))])
                }
                Source::Stage(other) => {
                    needed.insert(*other);
                    table([("manifest", Some(file_of(&evaluated.stages[*other]).into()))])
                }
            };
            sources.insert(name, keys);
        }
        let ImageSettings { platform, triggered, .. } = stage.settings.clone();
        // Of a stage that only gives files, the other settings do not matter.
        let least = ImageSettings { platform, triggered, ..ImageSettings::default() };
        let settings = if position == target { stage.settings.clone() } else { least };
        let mut parts = vec![
            format!("[base]\nimage = {}\n", Value::from(base_of(stage))),
            section("image", &ImageSettings { rules: Some(Rules::Docker), ..settings })?,
        ];
        parts.extend((!sources.is_empty()).then(|| section("source", &sources)).transpose()?);
        for step in evaluated.all_steps_of(stage) {
            let keys = section("step", &[keys_of(&step.name, &step.action)])?;
            parts.push(format!("# From line {}.\n{keys}", step.line));
        }
        let text = parts.join("\n");
        if text.contains(BASE_VALUE) {
            bail!(not_in_a_manifest(&format!("`{BASE_VALUE}`")));
        }
        all.insert(if position == target { path.to_owned() } else { path.with_file_name(file_of(stage)) }, text);
    }
    Ok(all)
}

fn not_in_a_manifest(what: &str) -> Problem {
    Problem::usage(format!("the Dockerfile has {what}, which a manifest cannot say"))
        .hint("build the Dockerfile itself")
}

fn is_image_alone(stage: &Stage) -> bool {
    stage.parent.is_none() && stage.steps.is_empty() && stage.settings.platform.is_none()
}

/// A manifest that has values of its base is right only for that very image.
fn base_of(stage: &Stage) -> String {
    match &stage.base.pinned {
        None => "scratch".into(),
        Some((Location::Name(name, reference), digest))
            if stage.has_values_of_base && !stage.base.built && reference.digest().is_none() =>
        {
            format!("{name}@{digest}")
        }
        Some((location, _)) => location.to_string(),
    }
}

fn keys_of_download(wish: &source::Pin) -> Table {
    let text = |value: Option<String>| value.map(Value::from);
    table([
        ("git", text(wish.git.as_ref().map(ToString::to_string))),
        ("rev", text(wish.rev.clone())),
        ("submodules", wish.no_submodules.then_some(false.into())),
        ("url", text(wish.url.as_ref().map(ToString::to_string))),
        ("sha256", text(wish.sha256.map(|digest| digest.to_string()))),
        ("unpack", wish.unpack.map(Value::from)),
    ])
}

fn table<const N: usize>(keys: [(&str, Option<Value>); N]) -> Table {
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn section(name: &str, content: &impl serde::Serialize) -> Result<String> {
    Ok(toml::to_string(&BTreeMap::from([(name, content)]))?)
}
