//! The time that the next step's files get. It is later than all that the image has, and depends on nothing else.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use crate::format::EPOCH;
use crate::oci::image::Image;
use crate::oci::layer::Tree;
use crate::report::Problem;

/// Zip files, and so wheels, count time in steps of two seconds.
const TICK: u64 = 2;
const DAY: u64 = 24 * 60 * 60;
/// In 2038. Where a base does not say when it was made, only later times are taken for mistakes.
const LATEST: u64 = 1 << 31;
const LONGEST_WAIT: Duration = Duration::from_mins(5);

#[derive(Clone, Copy)]
pub struct Clock(u64);

impl Clock {
    pub fn above(base: &Image, files: &Tree) -> Self {
        // A file from long after its image was made has a wrong time, which must not move every other.
        let limit = base.created().filter(|created| *created > EPOCH).map_or(LATEST, |created| created + DAY);
        Self(files.newest_before(limit).max(EPOCH) + TICK)
    }

    pub fn time(self) -> u64 {
        self.0
    }

    /// Moves past the times of a new layer's files.
    pub fn pass(&mut self, times: impl Iterator<Item = u64>) {
        self.0 = times.filter(|time| *time < LATEST).map(|time| time + TICK).fold(self.0, u64::max);
    }

    /// What a step writes has the real time while it runs, and that too must be later than the image's files.
    pub fn wait_until_past(self) -> Result<()> {
        let moment = SystemTime::UNIX_EPOCH + Duration::from_secs(self.0) + Duration::from_millis(1050);
        let ahead = moment.duration_since(SystemTime::now()).unwrap_or_default();
        if ahead > LONGEST_WAIT {
            let time = jiff::Timestamp::from_second(self.0.cast_signed())?;
            let problem = Problem::machine(format!("the image has a file from {time}, which is still to come"));
            bail!(problem.hint("set this machine's clock, or use a base whose files have their real times"));
        }
        std::thread::sleep(ahead);
        Ok(())
    }
}
