//! What each ecosystem's files and tools mean, and how they become layers.

pub mod accounts;
pub mod apt;
pub mod conda;
pub mod model;
pub mod owners;
pub mod python;
pub mod source;
