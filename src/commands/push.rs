//! Opening a push, and pushing images that exist.

use anyhow::{Result, bail};
use oci_spec::distribution::Reference;

use super::{images, verify};
use crate::deliver::publish::Push;
use crate::deliver::verify::Subject;
use crate::machine::Machine;
use crate::oci::registry::Caches;
use crate::platform::store::Digest;
use crate::report::Problem;

/// Opens the cache, and a push to `references` and the further tags.
pub fn start(
    machine: &Machine,
    references: &[Reference],
    tags: &[String],
    cache: Option<&Reference>,
) -> Result<Option<Push>> {
    let cache = Vec::from_iter(cache.cloned());
    machine.store.share_results(Caches::open(&machine.http, &machine.settings, &cache, &cache));

    let tagged = |tag: &String| {
        let first = &references[0];
        let text = format!("{}/{}:{tag}", first.registry(), first.repository());
        text.parse()
            .ok()
            .filter(|reference: &Reference| reference.tag() == Some(tag))
            .ok_or_else(|| Problem::usage(format!("`{tag}` is not a tag")))
    };
    let all = [references.to_vec(), tags.iter().map(tagged).collect::<Result<_, _>>()?].concat();
    (!all.is_empty()).then(|| Push::to(machine, &all)).transpose()
}

pub fn existing(machine: &Machine, push: &Push, names: &[String], verifies: bool, attests: bool) -> Result<Digest> {
    let images = names.iter().map(|name| images::find(machine, Some(name))).collect::<Result<Vec<_>>>()?;
    for (name, (digest, image)) in names.iter().zip(&images).filter(|_| verifies) {
        let subject = Subject { name, project: None, digest: *digest, image };
        if !verify::before_publishing(machine, &Default::default(), subject)?.ok {
            bail!("{name} failed its checks, so nothing was pushed");
        }
    }
    push.finish(machine, &images, attests)
}
