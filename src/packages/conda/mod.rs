//! conda packages: what channels offer, choosing among that, and how packages become layers.

mod archive;
mod channel;
mod environment;
mod install;
mod layout;
mod plan;
mod prefix;
mod repodata;
mod solve;

pub use archive::Contents;
pub use channel::Channel;
pub use environment::{Environment, Spec};
pub use install::layer;
pub use layout::settle;
pub use plan::{Pin, Plan, fetch_all};
pub use repodata::each_record;
#[cfg(test)]
pub use repodata::read_any as read_any_repodata;
pub use solve::{Request, installed_in, pinned_in, solve, subdir};
