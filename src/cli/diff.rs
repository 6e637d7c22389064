//! `mlimg diff`

use anyhow::Result;

use super::{Options, print};
use crate::commands::images;
use crate::deliver::inspect;
use crate::machine::Machine;

#[derive(clap::Args)]
pub struct Arguments {
    /// Lockfiles, built images' names or digests, registry references, or file forms
    #[arg(num_args = 2, required = true, value_name = "IMAGE")]
    images: Vec<String>,
}

pub fn execute(machine: &Machine, arguments: &Arguments, options: &Options) -> Result<u8> {
    let machine = &machine.lazy();
    let [first, second] =
        [0, 1].map(|position| images::find(machine, arguments.images.get(position).map(String::as_str)));
    let difference = inspect::diff(machine, &first?.1, &second?.1)?;
    let differs = !(difference.packages.is_empty() && difference.config.is_empty() && difference.files.is_empty());
    if options.json {
        print(serde_json::to_string(&difference)?);
        return Ok(u8::from(differs));
    }
    difference.packages.iter().chain(&difference.config).for_each(print);
    for file in &difference.files {
        let path = file.path.escape_debug();
        print(match file.kinds.as_slice() {
            ["first-only"] => format!("- {path}"),
            ["second-only"] => format!("+ {path}"),
            kinds => format!("~ {path} ({})", kinds.join(", ")),
        });
        file.text.iter().for_each(|line| print(format_args!("    {line}")));
    }
    Ok(u8::from(differs))
}
