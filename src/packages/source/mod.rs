//! Trees of files from git, archives and local folders, pinned by hash.

mod archive;
mod checkout;
mod dockerignore;
mod files;
mod git;
pub mod git_command;
mod git_folder;
mod history;
mod lfs;
mod local;
mod patch;
mod patterns;
mod pin;
mod place;
mod project;
mod remote;
mod tracked;

pub use archive::{is_archive, unpack, unpack_stored};
pub use dockerignore::{Dockerignore, pattern};
pub use files::{File, Files, Item};
#[cfg(test)]
pub use lfs::pointed_to;
pub use local::{follow_snapshot_links, is_lock, is_lock_of_manifest, read_local};
pub use patterns::{Matcher, Patterns};
pub use pin::{Patch, Pin, Sources};
pub use place::{Name, Place};
pub use project::{read_project, read_unignored};
pub use remote::{GitLink, Remote};

pub use tracked::Tracked;
