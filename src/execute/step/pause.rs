//! Two runs within one second would agree on a time that they write down, and so pass for a step that repeats.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use super::setting::Step;
use crate::platform::held;

/// The clock that programs read may be a tick behind.
const TICK: Duration = Duration::from_millis(20);

/// By title, as a step has other keys in the passes of a lock.
static ENDS: Mutex<BTreeMap<String, SystemTime>> = Mutex::new(BTreeMap::new());

pub fn note_end(step: &Step) {
    held(&ENDS).insert(step.title(), SystemTime::now());
}

/// Until the second is over in which `step` last ended.
pub fn before_running_again(step: &Step) {
    let Some(end) = held(&ENDS).get(&step.title()).copied() else { return };
    let second = end.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let next = SystemTime::UNIX_EPOCH + Duration::from_secs(second + 1) + TICK;
    std::thread::sleep(next.duration_since(SystemTime::now()).unwrap_or_default());
}
