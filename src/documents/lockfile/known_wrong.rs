//! The old locks whose images are known to be wrong. Every other old lock builds its old digest.

use super::Lock;
use crate::inputs::record::{STAND_IN_START, stand_in};

impl Lock {
    /// Why its image would be wrong, if it would.
    pub fn known_fault(&self) -> Option<String> {
        if self.format.records_unnoticed {
            return None;
        }
        let stages = self.with_stages();
        if let Some(flags) = self.manifest.as_ref().and_then(|stamp| stamp.flags.as_ref()) {
            let is_mounted_secret = |value: &str| flags.secrets.iter().any(|id| stand_in(id) == value);
            let mut variables = stages.iter().flat_map(|stage| &stage.steps).flat_map(|step| &step.env);
            if let Some((name, _)) =
                variables.find(|(_, value)| value.contains(STAND_IN_START) && !is_mounted_secret(value))
            {
                return Some(format!("gives steps a stand-in for the build argument {name}"));
            }
        }
        let has_unpinned_files = |lock: &&Self| {
            lock.copies.iter().any(|copy| copy.pin == Some(false)) || lock.sources.values().any(|pin| pin.own_code)
        };
        // Its own such files lie above its steps, but those of its stages lie below.
        let exposed = stages.iter().filter(|lock| lock.with_stages()[1..].iter().any(has_unpinned_files));
        let kept = exposed.flat_map(|lock| &lock.steps).find(|step| step.kept.is_some())?;
        Some(format!("keeps a layer for the step {}, whatever has become of the files that it read", kept.name))
    }
}
