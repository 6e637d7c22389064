//! Locked, reproducible container images for machine learning.
//!
//! The public interface is the command line. Imports point down the list of folders in
//! `docs/architecture.md`.

mod cli;
mod commands;
mod deliver;
#[cfg(test)]
mod dice;
mod documents;
mod execute;
mod format;
mod frontend;
#[cfg(test)]
mod fuzz;
mod graph;
mod inputs;
mod machine;
mod oci;
mod packages;
mod platform;
mod report;
mod text;

/// The `mlimg` binary's entry point. It re-executes its own process, so it is not for embedding.
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    // The sandbox's helper must enter its namespaces before any thread exists.
    machine::sandbox::run_helper_if_asked();
    cli::main()
}
