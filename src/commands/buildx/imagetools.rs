//! `imagetools`: one index of images that are in registries already, such as those of an Arm and an x86 runner.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use oci_spec::distribution::Reference;
use serde_json::{Value, json};

use crate::deliver::publish::Push;
use crate::machine::Machine;
use crate::oci::image::{self, INDEX_TYPE, Origin};
use crate::oci::registry::Repository;
use crate::platform::store::Digest;
use crate::report::Problem;

const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";

pub struct Request<'a> {
    /// References, or digests in the repository of the first tag.
    pub sources: &'a [String],
    pub tags: &'a [Reference],
    /// Whether what the first tag names now is a source too.
    pub appends: bool,
    /// Whether a single image gets an index too.
    pub prefers_index: bool,
    pub annotations: &'a BTreeMap<String, String>,
    pub is_dry_run: bool,
}

/// A manifest or an index in its registry. Layers are fetched only if a push can neither find nor mount them.
pub struct Source<'a> {
    machine: &'a Machine<'a>,
    repository: Repository<'a>,
    pub content: Vec<u8>,
}

impl<'a> Source<'a> {
    pub fn open(machine: &'a Machine<'a>, reference: &Reference) -> Result<Self> {
        // A mirror may be behind, and these were pushed a moment ago.
        let repository = Repository::new(machine.store, &machine.http, &BTreeMap::new(), reference, true);
        let read = || {
            let digest = repository.current()?;
            if reference.digest().is_some() {
                repository.fetch_manifest(&digest)?;
            }
            machine.store.read(&digest)
        };
        let content = read().with_context(|| format!("cannot get the image {reference}"))?;
        Ok(Self { machine, repository, content })
    }

    fn listed(&self) -> Result<Option<Vec<Value>>> {
        Ok(serde_json::from_slice::<Value>(&self.content)?["manifests"].as_array().cloned())
    }

    /// As an index lists its images.
    pub fn entries(&self) -> Result<Vec<Value>> {
        if let Some(listed) = self.listed()? {
            return Ok(listed);
        }
        let config = image::blobs_of(&self.content)?[0];
        self.repository.fetch_blob(&config)?;
        let config: Value = serde_json::from_slice(&self.machine.store.read(&config.digest)?)?;
        let stated =
            ["architecture", "os", "variant"].into_iter().filter_map(|key| Some((key, config.get(key)?.clone())));
        let mut entry = image::describe_manifest(&self.content)?;
        entry["platform"] = stated.collect();
        Ok(vec![entry])
    }

    /// The manifests of its images, with their blobs at hand.
    fn manifests(&self) -> Result<Vec<Vec<u8>>> {
        let fetch = |entry: &Value| {
            let digest: Digest = serde_json::from_value(entry["digest"].clone())?;
            self.repository.fetch_manifest(&digest)?;
            self.machine.store.read(&digest)
        };
        let manifests = match self.listed()? {
            Some(listed) => listed.iter().map(fetch).collect::<Result<_>>()?,
            None => vec![self.content.clone()],
        };
        for manifest in &manifests {
            let blobs = image::blobs_of(manifest).context("mlimg cannot copy an index within an index")?;
            blobs.iter().try_for_each(|blob| self.repository.fetch_blob(blob))?;
        }
        Ok(manifests)
    }
}

impl Request<'_> {
    /// Returns what the tags then name.
    pub fn run(&self, machine: &Machine) -> Result<Vec<u8>> {
        if self.tags.is_empty() && (!self.is_dry_run || self.appends) {
            bail!(Problem::usage("name the new image with --tag"));
        }
        let named = self.sources.iter().map(|name| self.reference_of(name)).collect::<Result<Vec<_>>>()?;
        let references = self.tags.first().filter(|_| self.appends).into_iter().chain(&named);
        let sources = references.map(|reference| Source::open(machine, reference)).collect::<Result<Vec<_>>>()?;
        let top = match &sources[..] {
            [only] if self.annotations.is_empty() && (only.listed()?.is_some() || !self.prefers_index) => {
                only.content.clone()
            }
            _ => self.index_of(&sources)?,
        };
        if !self.is_dry_run {
            let push = Push::to(machine, self.tags)?;
            for source in &sources {
                source.manifests()?.iter().try_for_each(|manifest| push.send_image(machine.store, manifest))?;
            }
            push.move_tags(&top)?;
        }
        Ok(top)
    }

    fn reference_of(&self, name: &str) -> Result<Reference> {
        match (name.parse::<Digest>(), self.tags.first()) {
            (Ok(digest), Some(tag)) => Ok(tag.clone_with_digest(digest.to_string())),
            (Ok(_), None) => bail!(Problem::usage("a digest alone needs a --tag, which names its repository")),
            (Err(_), _) => Ok(name.parse().map_err(|_| Problem::usage(format!("`{name}` is not an image's name")))?),
        }
    }

    fn index_of(&self, sources: &[Source]) -> Result<Vec<u8>> {
        let mut entries = Vec::<Value>::new();
        for source in sources {
            for entry in source.entries()? {
                if entries.iter().all(|other| other["digest"] != entry["digest"]) {
                    entries.push(entry);
                }
            }
        }
        let is_dockers =
            self.annotations.is_empty() && entries.iter().all(|entry| entry["mediaType"] == DOCKER_MANIFEST);
        let kind = if is_dockers { DOCKER_LIST } else { INDEX_TYPE };
        let mut index = json!({"schemaVersion": 2, "mediaType": kind, "manifests": entries});
        if !self.annotations.is_empty() {
            index["annotations"] = json!(self.annotations);
        }
        image::sorted_json(&index)
    }
}
