//! What mlimg tells its user: errors with their remedies, progress, findings and changes. `cli` prints them.

mod change;
mod finding;
mod problem;
pub mod progress;

pub use change::Change;
pub use finding::{Finding, Status};
pub use problem::Problem;
