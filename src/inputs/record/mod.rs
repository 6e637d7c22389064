//! A step's network: a proxy that records each response while locking, and answers from those in a build.

mod arrival;
mod authority;
mod bodies;
mod clients;
mod patience;
mod recorder;
mod response;
mod secrets;
mod server;
mod tape;
#[cfg(test)]
mod tests;
mod tokens;
mod upstream;
mod wire;

pub use bodies::{fetch_ahead, fetch_all, share};
pub use clients::settings_files;
pub use response::{Asked, Response};
pub use secrets::{STAND_IN_START, Secrets, stand_in};
pub use server::{Access, serve};
pub use tape::{Mode, Tape};
#[cfg(test)]
pub use {tokens::Service, wire::Request};
