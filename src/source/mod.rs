//! Trees of files from git, archives and local folders, pinned by hash.

mod archive;
mod checkout;
mod files;
mod git;
mod git_command;
mod lfs;
mod local;
mod patch;
mod pin;
mod place;
mod remote;

pub use archive::{unpack, unpack_stored};
pub use files::{Files, Item};
pub use local::{Patterns, read_local};
pub use pin::{Patch, Pin, Sources};
pub use place::{Name, Place};
pub use remote::{GitLink, Remote};
