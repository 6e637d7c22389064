//! The files of a repository, a download or a folder.

use std::path::Path;

use anyhow::Result;

use crate::graph::operation::Source;
use crate::inputs::record::{self, Response};
use crate::machine::Machine;
use crate::packages::source::Sources;

/// `folder` is where local paths start.
pub fn fetch(machine: &Machine, folder: &Path, source: &Source) -> Result<Sources> {
    // Its server may have moved on, so a download travels in the shared cache as a step's do.
    let download = Response::of_source(&source.pin);
    record::share(machine.store, download.as_slice())?;
    machine.store.gather(download.iter().filter_map(Response::blob))?;
    let mut sources = Sources::default();
    sources.add(machine, &source.name, source.pin.clone(), folder, source.format)?;
    record::share(machine.store, download.as_slice()).map(|()| sources)
}
