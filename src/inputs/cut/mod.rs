//! Indexes cut to the entries that a step used, so that a lock can carry them.
//!
//! `cut` turns what steps were answered into [`Recorded`] packages, and [`served`] turns those back into responses.
//! Each kind of index has a file that does both.

mod apt;
pub mod carry;
mod conda;
mod cutter;
mod downloads;
mod facts;
mod loosen;
mod npm;
mod page;
mod python;
mod recorded;
mod refs;
mod rpm;
mod serve;
#[cfg(test)]
mod tests;

pub use cutter::{Run, cut};
pub use downloads::Depth;
pub use facts::Fact;
pub use recorded::{Index, Kind, Package, Recorded};
pub use serve::served;
