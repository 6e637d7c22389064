//! The layers of one build's tools, which stay out of the image.

use std::collections::BTreeMap;

use crate::documents::manifest::Variable;
use crate::machine::sandbox::Job;
use crate::oci::image::Image;
use crate::oci::layer::Layer;
use crate::packages::python::Scheme;

pub struct ToolLayers {
    /// With its place among the image's layers: on the dpkg database that it was resolved against.
    pub apt: Option<(usize, Layer)>,
    pub pip: Option<(Scheme, Layer)>,
}

impl ToolLayers {
    pub fn key(&self) -> impl serde::Serialize + use<> {
        (self.apt.map(|(_, layer)| layer.blob), self.pip.as_ref().map(|(_, layer)| layer.blob))
    }

    pub fn layers(&self, image: &Image) -> Vec<Layer> {
        let mut layers = image.layers.clone();
        self.apt.iter().for_each(|(position, layer)| layers.insert(*position, *layer));
        layers.extend(self.pip.iter().map(|(_, layer)| layer));
        layers
    }

    /// The image's variables, then those of a build's fixed ones that it `takes`, then `env`, with the tools first on the paths.
    pub fn job(&self, image: &Image, env: &BTreeMap<Variable, String>, takes: impl Fn(&str) -> bool) -> Job {
        let mut job = Job::new([""]);
        job.environment.retain(|name, _| name != "PATH" && takes(name));
        let own = env.iter().map(|(name, value)| (name.to_string(), value.clone()));
        job.environment = image.environment().into_iter().chain(job.environment).chain(own).collect();
        if let Some((scheme, _)) = &self.pip {
            for (name, first) in [("PATH", &scheme.scripts), ("PYTHONPATH", &scheme.purelib)] {
                job.environment
                    .entry(name.into())
                    .and_modify(|rest| *rest = format!("{first}:{rest}"))
                    .or_insert(first.clone());
            }
        }
        job
    }
}
