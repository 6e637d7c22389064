//! Small tools that every other module may use.

mod change;
pub mod child;
pub mod files;
mod finding;
pub mod parallel;
mod problem;
pub mod progress;
pub mod settings;
pub mod text;
mod text_types;
mod web_url;

pub use change::Change;
pub use finding::{Finding, Status};
pub use problem::Problem;
pub use text_types::{AbsolutePath, Parsed};
pub(crate) use text_types::{checked_text, serde_as_text};
pub use web_url::{Login, WebUrl};

/// For `skip_serializing_if`: leaving defaults out lets a later key join a format unnoticed.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Asks `id`, which also knows the users of a directory service. Empty if it has no answer.
pub fn own_user_name() -> String {
    let output = std::process::Command::new("id").arg("-un").output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned()).unwrap_or_default()
}

/// A thread that panicked ends the program anyway, so a poisoned lock needs no error of its own.
pub fn held<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
