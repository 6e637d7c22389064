//! Models from the Hugging Face Hub: pinning their files, and making layers of them.

mod checks;
mod choice;
mod hub;
mod lock;
mod pin;
mod shards;

pub use lock::lock;
pub use pin::{CACHE, File, Pin, Wish};
pub use shards::{Shards, fetch_small_files};
