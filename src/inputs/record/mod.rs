//! A step's network: a proxy that records each response while locking, and answers from those in a build.

mod arrival;
mod authority;
mod bodies;
mod clients;
pub mod git;
mod headers;
mod patience;
mod recorder;
mod repeats;
mod response;
mod secrets;
mod server;
pub mod ssh;
mod tape;
#[cfg(test)]
mod tests;
mod tokens;
mod upstream;
mod wire;

pub use bodies::{Fetcher, share};
pub use clients::settings_files;
pub use response::{Asked, Made, Response, ZSTD, is_signature};
pub use secrets::{STAND_IN_START, Secrets, stand_in};
pub use server::{Access, serve};
pub use tape::{Mode, Tape};
pub use upstream::is_lent_a_login;
#[cfg(test)]
pub use {tokens::Service, wire::Request};
