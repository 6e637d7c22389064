//! Text as people write and read it: files, checked values, sizes and stated licences.

pub mod licence;
mod plain;
mod types;

pub use plain::*;
pub use types::{AbsolutePath, Parsed};
pub(crate) use types::{checked_text, serde_as_text};

/// For `skip_serializing_if`: leaving defaults out lets a later key join a format unnoticed.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
