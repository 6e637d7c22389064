//! The ground that the rest stands on: the store, HTTP, files, threads, processes and the user's settings.

pub mod child;
pub mod files;
pub mod http;
pub mod parallel;
pub mod settings;
pub mod store;
mod web_url;

pub use child::own_user_name;
pub use parallel::held;
pub use web_url::{Login, WebUrl};
