//! Says, of two builds of one lock, which layers and files differ, and who wrote them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;

use super::files::{compare, texts};
use crate::machine::Machine;
use crate::oci::image::Image;
use crate::oci::layer::Layer;
use crate::text;

const MOST_FILES: usize = 25;

pub fn differing_files(machine: &Machine, first: &Image, second: &Image) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    let pairs = first.layers.iter().zip(&second.layers).zip(first.origins()).enumerate();
    for (position, ((one, other), origin)) in pairs.filter(|(_, ((one, other), _))| one != other) {
        lines.push(format!("layer {}, {}:", position + 1, origin.trim_start_matches("mlimg: ")));
        let (changes, owners) = (compare(machine, &[*one], &[*other])?, owners(machine, one)?);
        for change in changes.iter().take(MOST_FILES) {
            // What a maintainer script makes is in no list, but its folder often is.
            let listed = Path::new(&change.path).ancestors().find_map(|path| owners.get(path.to_str()?));
            let owner =
                listed.filter(|names| names.len() <= 2).map(|names| format!(", of {}", text::join(names, " or ")));
            lines.push(format!("  {} ({}{})", change.path, change.kinds.join(", "), owner.unwrap_or_default()));
            lines.extend(change.text.iter().take(4).map(|line| format!("      {line}")));
        }
        lines.extend((changes.len() > MOST_FILES).then(|| format!("  and {} more", changes.len() - MOST_FILES)));
    }
    Ok(lines)
}

/// For each path, the Debian and Python packages in `layer` that list it.
fn owners(machine: &Machine, layer: &Layer) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let is_list = |path: &str| {
        path.ends_with(".dist-info/RECORD") || (path.starts_with("/var/lib/dpkg/info/") && path.ends_with(".list"))
    };
    let mut owners = BTreeMap::<_, BTreeSet<_>>::new();
    for (list, content) in texts(machine.store, layer, is_list)? {
        let Some((folder, name)) = list.trim_end_matches("/RECORD").rsplit_once('/') else { continue };
        let (is_debs, name) = (name.ends_with(".list"), name.trim_end_matches(".list").trim_end_matches(".dist-info"));
        for line in content.lines() {
            let path = if is_debs {
                line.to_owned()
            } else {
                format!("{folder}/{}", line.split(',').next().unwrap_or_default())
            };
            owners.entry(path).or_default().insert(name.to_owned());
        }
    }
    Ok(owners)
}
