//! A Python project's own files: what it requires, where that comes from, and what its lock chose.

mod followed;
mod locked;
mod locks;
mod poetry;
mod pyproject;
mod scoped;

pub use followed::Followed;
pub use locked::Locked;
pub use pyproject::{Pyproject, meaning_of_folder};
