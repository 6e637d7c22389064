//! What each command does, as a sequence of jobs: when a lock is fresh, what a name means, and what may be
//! published after which check.

mod attempts;
pub mod build;
pub mod buildx;
pub mod bundle;
pub mod cache;
mod dockerfile_flags;
mod dockerfiles;
pub mod doctor;
pub mod images;
pub mod init;
pub mod list;
pub mod locked;
pub mod made_from;
mod manifests;
pub mod on_cluster;
mod project_name;
pub mod projects;
pub mod push;
mod reach;
mod recording;
mod second_build;
mod sending;
pub mod verify;
