//! Locked, reproducible container images for machine learning.
//!
//! The public interface is the command line. Imports point down the list of modules in
//! `docs/architecture.md`.

mod accounts;
mod apt;
mod cli;
mod conda;
mod docker;
mod dockerfile;
mod execute;
mod format;
#[cfg(test)]
mod fuzz;
mod gpu;
mod grants;
mod graph;
mod http;
mod image;
mod import;
mod inspect;
mod installed;
mod kubernetes;
mod launch;
mod layer;
mod licence;
mod lockfile;
mod lower;
mod machine;
mod manifest;
mod model;
mod order;
mod publish;
mod python;
mod record;
mod registry;
mod resolve;
mod sandbox;
mod source;
mod store;
mod transfer;
mod util;
mod verify;
mod workflow;

/// The `mlimg` binary's entry point. It re-executes its own process, so it is not for embedding.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    // The sandbox's helper must enter its namespaces before any thread exists.
    sandbox::run_helper_if_asked();
    cli::main()
}
