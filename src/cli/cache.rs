//! `mlimg cache`

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;

use super::Options;
use crate::commands::cache::{self, Pruning};
use crate::machine::Machine;
use crate::platform::store::{PARTS, Store};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show where the store is, and what takes its space
    Info,
    /// Remove what is old, but for the latest image of each name, the results of steps, and recorded responses
    Prune {
        /// Keep what was stored in so many days
        #[arg(long, value_name = "DAYS", default_value = "7")]
        keep_days: u16,
        /// Also remove the responses of locks that have since been changed, moved or deleted
        #[arg(long, conflicts_with = "all")]
        recordings: bool,
        /// Remove everything
        #[arg(long, conflicts_with = "keep_days")]
        all: bool,
    },
    /// Read all that the store holds, and remove what is damaged; exit 1 if anything was
    Check,
}

pub fn execute(machine: &Machine, action: &Action, options: &Options) -> Result<u8> {
    let store = machine.store;
    match *action {
        Action::Info => {
            let (root, free, sizes) =
                (store.folder(""), store.free_space()?, PARTS.map(|(part, holds)| (part, holds, store.size_of(part))));
            let rows: String = sizes
                .iter()
                .map(|(_, holds, size)| format!("\n{:>12}  {holds}", HumanBytes(*size).to_string()))
                .collect();
            let parts: BTreeMap<_, _> = sizes.iter().map(|(part, _, size)| (part, size)).collect();
            options.show(
                json!({"path": root.to_string_lossy(), "free": free, "parts": parts}),
                format!("{}, with {}{rows}", root.display(), Store::space_in_words(free)),
            );
        }
        Action::Prune { keep_days, recordings, all } => {
            let pruning = match (all, recordings) {
                (true, _) => Pruning::Everything,
                (_, true) => Pruning::WithRecordings(keep_days),
                _ => Pruning::Routine(keep_days),
            };
            let removed = cache::prune(machine, pruning)?;
            options.show(json!({"removed": removed}), format!("Removed {}", HumanBytes(removed)));
        }
        Action::Check => {
            let (blobs, others) = cache::check(machine)?;
            let others: Vec<_> = others.iter().map(|path| path.display().to_string()).collect();
            let all: Vec<_> = blobs.iter().map(ToString::to_string).chain(others.clone()).collect();
            let lines: String = all.iter().map(|name| format!("removed {name}\n")).collect();
            options.show(json!({"damaged": blobs, "damaged-paths": others}), format!("{lines}Damaged: {}", all.len()));
            return Ok(u8::from(!all.is_empty()));
        }
    }
    Ok(0)
}
