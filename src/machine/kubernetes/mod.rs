//! Jobs on a Kubernetes cluster, which check an image or build one.

mod build_job;
mod cluster;
mod job;
mod pod;
mod waiting_pod;

pub use build_job::{BuildJob, GIVEN, RESULT};
pub use cluster::{Cluster, Node};
pub use pod::{lost_limits, pod_spec};
pub use waiting_pod::Pod;
