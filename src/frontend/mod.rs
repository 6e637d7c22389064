//! From what a user wrote to a graph. A manifest is resolved into a lock, which is lowered. A Dockerfile is
//! evaluated, and lowered with its lock's pins.

pub mod buildx;
pub mod dockerfile;
pub mod import;
pub mod lower;
pub mod resolve;
