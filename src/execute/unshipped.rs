//! The loose layers of a Dockerfile's steps, which wait for the end of the build to become the image's.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::inputs::record::Response;
use crate::oci::image::Image;
use crate::oci::layer::{Layer, Tree};
use crate::packages::owners::Owner;
use crate::packages::python::FileName;
use crate::platform::store::Digest;

#[derive(Clone)]
pub struct Unshipped {
    pub base: Arc<Image>,
    pub tree_of_base: Tree,
    pub steps: Vec<LooseStep>,
    /// Those that its steps, and the stages that they read, have downloaded.
    pub wheels: Wheels,
}

#[derive(Clone)]
pub struct LooseStep {
    pub layer: Layer,
    pub label: String,
    pub made_by: MadeBy,
}

#[derive(Clone, Copy, PartialEq)]
pub enum MadeBy {
    /// It has the project's own files, which change most often.
    CopyFromContext,
    Other,
}

/// Downloads by their hashes, each with the package that its name states.
#[derive(Clone, Default)]
pub struct Wheels(pub BTreeMap<Digest, Arc<(Owner, Response)>>);

impl Wheels {
    /// Only those that any build of the lock can fetch again, as the image's bytes depend on these.
    pub fn among<'r>(responses: impl IntoIterator<Item = &'r Response>) -> Self {
        let wheel = |response: &Response| {
            let address = url::Url::parse(&response.request.url).ok()?;
            let name =
                percent_encoding::percent_decode_str(address.path_segments()?.next_back()?).decode_utf8().ok()?;
            let file = FileName::parse(&name).filter(FileName::is_wheel)?;
            Some((response.sha256?, Arc::new((Owner::of_wheel(&file.name, &file.version), response.clone()))))
        };
        let is_plain =
            |it: &&Response| it.status == 200 && it.request.method == "GET" && !it.request.has_hidden_parts();
        Self(responses.into_iter().filter(is_plain).filter_map(wheel).collect())
    }

    pub fn join(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    pub fn responses(&self) -> impl Iterator<Item = &Response> {
        self.0.values().map(|wheel| &wheel.1)
    }

    pub fn of_owners(&self, is_wanted: impl Fn(&Owner) -> bool) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(_, wheel)| is_wanted(&wheel.0))
                .map(|(hash, wheel)| (*hash, wheel.clone()))
                .collect(),
        )
    }
}
