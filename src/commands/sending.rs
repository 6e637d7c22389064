//! Delivers the layers of a build while it goes on.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use crate::deliver::publish::Push;
use crate::execute::Listeners;
use crate::machine::Machine;
use crate::oci::image::EarlyCopies;

/// Sends each layer that `build` announces to the `pushes`, and copies it into the `layout`, while the next is made.
pub fn while_sending<T>(
    machine: &Machine,
    pushes: &[&Push],
    layout: Option<&Path>,
    build: impl FnOnce(&Listeners) -> Result<T>,
) -> Result<(T, EarlyCopies)> {
    let store = machine.store;
    let is_building = &AtomicBool::new(true);
    std::thread::scope(|scope| {
        let mut listeners = Listeners::default();
        let mut listen = || {
            let (sender, layers) = std::sync::mpsc::channel();
            listeners.0.push(sender);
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
        let built = build(&listeners);
        drop(listeners);
        is_building.store(false, Ordering::Relaxed);

        let built = built.inspect_err(|_| pushes.iter().for_each(|push| push.abandon()))?;
        Ok((built, copier.and_then(|copier| copier.join().ok()).unwrap_or_default()))
    })
}
