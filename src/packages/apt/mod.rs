//! Debian packages. The image's own apt chooses them, at lock time; the real dpkg installs them.

mod bootstrap;
mod deb;
mod fetch;
mod install;
mod plan;
mod release;
mod solve;
mod sources;
mod status;

pub use bootstrap::{bootstrap, solve_bootstrap};
pub use fetch::{InSnapshot, fetch, fetch_from_snapshot};
pub use install::install;
pub use plan::{Plan, PlanKey, Role, Wanted, now_as_snapshot};
pub use release::{Release, archives_of_machine, base_sources};
pub use solve::{Request, solve};
#[cfg(test)]
pub use sources::parse_any;
pub use sources::{Source, Trust};
pub use status::{Installed, installed};
