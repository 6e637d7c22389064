//! Delivers the layers of a build while it goes on.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use super::locked::Locked;
use crate::deliver::publish::Push;
use crate::execute::Listeners;
use crate::machine::Machine;
use crate::oci::image::EarlyCopies;
use crate::packages::accounts::Replacement;
use crate::platform::store::Digest;

/// Builds, and sends each layer to the `pushes` and copies it into the `layout` while the next is made.
pub fn while_sending(
    machine: &Machine,
    locked: &Locked,
    user: Option<&Replacement>,
    pushes: &[&Push],
    layout: Option<&Path>,
) -> Result<(Digest, EarlyCopies)> {
    let store = machine.store;
    let is_building = &AtomicBool::new(true);
    std::thread::scope(|scope| {
        let mut listeners = Listeners::default();
        let mut listen = || {
            let (sender, layers) = std::sync::mpsc::channel();
            listeners.0.extend(locked.has_final_layers().then_some(sender));
            layers
        };
        for push in pushes {
            let layers = listen();
            scope.spawn(move || push.send_early(store, layers));
        }
        let copier = layout.map(|folder| {
            let layers = listen();
            scope.spawn(move || EarlyCopies::make(store, folder, layers, is_building))
        });
        let digest = locked.build(machine, user, listeners);
        is_building.store(false, Ordering::Relaxed);

        let digest = digest.inspect_err(|_| pushes.iter().for_each(|push| push.abandon()))?;
        Ok((digest, copier.and_then(|copier| copier.join().ok()).unwrap_or_default()))
    })
}
