//! `mlimg inspect`

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;

use super::{Options, page, print};
use crate::commands::{images, verify};
use crate::deliver::inspect::{self, Overview};
use crate::deliver::publish::sbom;
use crate::documents::installed::Contents;
use crate::machine::Machine;
use crate::platform::files;

const WIDEST_LINE: usize = 90;
const MOST_PACKAGES: usize = 15;

#[derive(clap::Args)]
pub struct Arguments {
    /// A lockfile, a built image's name or digest, a registry reference, or a file form
    /// [default: the image last built from this folder]
    image: Option<String>,
    /// Print the chains of requirements that brought this package in
    #[arg(long, value_name = "NAME", group = "view")]
    why: Option<String>,
    /// Print its SBOM
    #[arg(long, value_enum, value_name = "FORMAT", group = "view")]
    sbom: Option<sbom::Format>,
    /// Also write one page with a size treemap and the latest verify report
    #[arg(long, value_name = "FILE", group = "view")]
    html: Option<PathBuf>,
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let machine = &machine.lazy();
    let (digest, image) = images::find(machine, arguments.image.as_deref())?;
    if let Some(format) = arguments.sbom {
        print(format_args!("{:#}", format.write(&digest, &Contents::of(machine, &image)?)));
    } else if let Some(name) = &arguments.why {
        let chains = inspect::why(&Contents::of(machine, &image)?, name)?;
        match options.json {
            true => print(json!({"chains": chains})),
            false => chains.iter().for_each(|chain| print(chain.join(" -> "))),
        }
    } else {
        let overview = Overview::of(machine, arguments.image.as_deref().unwrap_or("image"), digest, &image)?;
        if let Some(path) = &arguments.html {
            let page = page::render(&overview, verify::latest_report(machine, &digest).as_deref());
            files::write(path, page)?;
            tracing::info!("Wrote {}", path.display());
        }
        options.show(serde_json::to_string(&overview)?, table(&overview));
    }
    Ok(0)
}

fn table(overview: &Overview) -> String {
    let (Overview { name, digest, platform, .. }, bytes) = (overview, |size| HumanBytes(size).to_string());
    let mut lines =
        vec![format!("{name} {digest} {platform}"), format!("{:>5} {:>11} {:>11}  Holds", "Layer", "Size", "Unpacked")];
    for (number, layer) in (1..).zip(&overview.layers) {
        lines.push(format!("{number:>5} {:>11} {:>11}  {}", bytes(layer.size), bytes(layer.unpacked), layer.summary()));
    }
    lines.push(format!("{:>5} {:>11} {:>11}", "All", bytes(overview.size), bytes(overview.unpacked)));
    let weights = &overview.weights;
    lines.extend((!weights.lines.is_empty()).then(|| "\nBy the Dockerfile's lines, unpacked:".into()));
    for line in &weights.lines {
        let text = String::from_iter(line.text.chars().filter(|letter| !letter.is_control()).take(WIDEST_LINE));
        lines.push(format!("{:>5} {:>11}  {text}", line.line, bytes(line.unpacked)));
    }
    lines.extend((!weights.packages.is_empty()).then(|| "\nBy package, unpacked:".into()));
    for package in weights.packages.iter().take(MOST_PACKAGES) {
        lines.push(format!("{:>17}  {}", bytes(package.unpacked), package.name.replace(char::is_control, " ")));
    }
    let left_out = weights.packages.len().saturating_sub(MOST_PACKAGES);
    lines.extend(
        (left_out > 0).then(|| format!("{:>17}  and {left_out} smaller ones, which --json and --html have", "")),
    );
    if let Some(before) = &overview.before {
        lines.push(format!("\n{}.", before.summary()));
        lines.extend(before.changes.iter().map(|change| format!("  {change}")));
    }
    lines.extend((!overview.base.is_empty()).then(|| "\nOf the base's packages:".into()));
    lines.extend(overview.base.iter().map(|change| format!("  {}", inspect::fate(change))));
    lines.push(if overview.waste.is_empty() { "\nNo waste found." } else { "\nWaste, unpacked:" }.into());
    lines.extend(
        overview
            .waste
            .iter()
            .map(|waste| format!("{:>12}  {}", bytes(waste.size), waste.detail.replace(char::is_control, " "))),
    );
    lines.join("\n")
}
