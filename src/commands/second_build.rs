//! `build --check`: a second build, under conditions that differ from the first's.

use std::time::Duration;

use anyhow::Result;
use rustix::fs::Mode;
use rustix::process::umask;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::machine::Machine;

/// Runs `build` with no earlier result, later on the clock, with another umask and one CPU less.
/// Its temporary folders are new ones, as always.
pub fn under_other_conditions<T>(machine: &Machine, build: impl FnOnce(&Machine) -> Result<T>) -> Result<T> {
    let all = sched_getaffinity(None)?;
    let mut fewer = all;
    if let Some(first) = (0..CpuSet::MAX_CPU).find(|cpu| all.is_set(*cpu)).filter(|_| all.count() > 1) {
        fewer.unset(first);
    }
    sched_setaffinity(None, &fewer)?;
    let mask = umask(Mode::from_raw_mode(0o077));
    if mask == Mode::from_raw_mode(0o077) {
        umask(Mode::from_raw_mode(0o002));
    }
    // Zip files count time in steps of two seconds.
    std::thread::sleep(Duration::from_secs(2));
    let workers = if machine.workers > 1 { machine.workers - 1 } else { 2 };
    let result = build(&Machine { reuses_results: false, workers, ..machine.clone() });
    umask(mask);
    sched_setaffinity(None, &all)?;
    result
}
