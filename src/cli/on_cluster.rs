//! The flags that send a build to a cluster.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::commands::on_cluster::Jobs;
use crate::machine::kubernetes::Cluster;
use crate::report::Problem;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Place {
    Kubernetes,
}

#[derive(clap::Args)]
#[command(next_help_heading = "On a cluster")]
pub struct OnCluster {
    /// Build each platform and target in a Job, on the cluster that kubectl reaches
    #[arg(long, value_name = "PLACE", requires = "job_image")]
    on: Option<Place>,
    /// mlimg's own image, as images/mlimg.toml gives it
    #[arg(long, value_name = "REF", requires = "on")]
    job_image: Option<String>,
    /// What each Job gets, such as cpu=8,memory=32Gi,nvidia.com/gpu=1
    #[arg(long, value_name = "NAME=AMOUNT", value_delimiter = ',', requires = "on")]
    resources: Vec<String>,
    /// The labels that a Job's node must have
    #[arg(long, value_name = "LABEL=VALUE", value_delimiter = ',', requires = "on")]
    nodes: Vec<String>,
    /// [default: the context's]
    #[arg(long, requires = "on")]
    namespace: Option<String>,
    /// One of kubectl's contexts [default: its current one]
    #[arg(long, value_name = "NAME", requires = "on")]
    kube_context: Option<String>,
    /// A secret in the namespace to pull images with
    #[arg(long, value_name = "NAME", requires = "on")]
    pull_secret: Option<String>,
    /// A strategic merge patch for each Job, such as one with tolerations
    #[arg(long, value_name = "FILE", requires = "on")]
    job_patch: Option<String>,
}

fn pairs(flag: &str, texts: &[String]) -> Result<BTreeMap<String, String>> {
    let pair = |text: &String| match text.split_once('=') {
        Some((name, value)) if !name.ends_with('!') && !value.starts_with('=') => {
            Ok((name.to_owned(), value.to_owned()))
        }
        _ => Err(Problem::usage(format!("`{text}` of {flag} is not NAME=VALUE")).into()),
    };
    texts.iter().map(pair).collect()
}

impl OnCluster {
    pub fn jobs(&self) -> Result<Option<Jobs>> {
        let Some(image) = self.on.and(self.job_image.clone()) else { return Ok(None) };
        let cluster = Cluster {
            nodes: None,
            namespace: self.namespace.clone(),
            context: self.kube_context.clone(),
            pull_secret: self.pull_secret.clone(),
            job_patch: self.job_patch.clone(),
        };
        let (resources, node_labels) = (pairs("--resources", &self.resources)?, pairs("--nodes", &self.nodes)?);
        Ok(Some(Jobs { cluster, image, resources, node_labels }))
    }
}
