//! `mlimg images`

use std::time::SystemTime;

use anyhow::Result;
use indicatif::{HumanBytes, HumanDuration};
use serde_json::json;

use super::Options;
use crate::commands::list::{self, Listed};
use crate::machine::Machine;
use crate::text;

pub fn execute(machine: &Machine, options: &Options) -> Result<u8> {
    let images = list::built(machine)?;
    let row = |image: &Listed| {
        let age = SystemTime::now().duration_since(image.time).unwrap_or_default();
        let verified = image.verified.map_or("no", |has_passed| if has_passed { "passed" } else { "FAILED" });
        let (size, age) = (HumanBytes(image.size).to_string(), HumanDuration(age).to_string());
        [image.name.clone(), image.digest.short(), size, age, verified.into(), image.folder.clone().unwrap_or_default()]
    };
    let heads = ["NAME", "DIGEST", "SIZE", "AGE", "VERIFIED", "FOLDER"].map(str::to_owned);
    let rows: Vec<_> = [heads].into_iter().chain(images.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 6]| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}", width(column)));
        text::join(cells, "  ").trim_end().to_owned()
    };
    options.show(json!({"images": images}), text::join(rows.iter().map(line), "\n"));
    Ok(0)
}
