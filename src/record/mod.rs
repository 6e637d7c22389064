//! A step's network: a proxy that records each response while locking, and answers from those in a build.

mod authority;
mod clients;
mod response;
mod secrets;
mod server;
mod tape;
mod upstream;
mod wire;

pub use clients::{APT_FOLDER, apt_settings};
pub use response::Response;
pub use secrets::{STAND_IN_START, stand_in};
pub use server::{Access, serve};
pub use tape::{Tape, fetch_all};
#[cfg(test)]
pub use wire::Request;
