//! What each command does, as a sequence of jobs: when a lock is fresh, what a name means, and what may be
//! published after which check.

pub mod build;
pub mod cache;
pub mod dockerfiles;
pub mod doctor;
pub mod images;
pub mod list;
pub mod locks;
pub mod push;
mod reach;
pub mod verify;
