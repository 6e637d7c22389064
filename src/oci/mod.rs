//! Container images as the OCI specifies them: layers, images and registries.

pub mod image;
pub mod layer;
pub mod registry;
