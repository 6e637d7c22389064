//! What describes an image: its manifest, its lock, the order of its parts, and the lists of packages inside it.

pub mod installed;
pub mod lockfile;
pub mod manifest;
pub mod order;
pub mod sizes;
