//! A build as a graph of operations, and the scheduler that runs it. Both front ends give such a graph.
//!
//! Nothing here touches a file or the network. An [`Executor`] does that.

mod in_flight;
mod nodes;
pub mod operation;
mod run;
mod schedule;
mod site;
#[cfg(test)]
mod tests;

pub use in_flight::InFlight;
pub use nodes::{Graph, Inputs, Node, NodeId, Role, key_of};
pub use operation::Operation;
pub use run::{CacheMount, EmptyLayer, Program, Run, STEP_CACHE, Surroundings};
pub use schedule::{Executor, Scheduler};
pub use site::{FirstRun, Pins, Recording, Site};
