//! Fetches locked Python packages, or only the outlines of wheels.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};

use super::index::{Indexes, Listing};
use super::{Link, Outline, Pin};
use crate::machine::Machine;
use crate::packages::source::{Place, Sources};
use crate::platform::http::Download;
use crate::platform::store::{Digest, PARALLEL_TRANSFERS};
use crate::platform::{WebUrl, held, parallel};
use crate::report::Problem;

pub struct Fetcher<'a> {
    pub indexes: Indexes<'a>,
    sources: Arc<Sources>,
    /// The lock's.
    folder: &'a Path,
    located: Mutex<HashMap<Digest, WebUrl>>,
}

fn remedy(pin: &Pin) -> String {
    format!("to take what is there now, run `mlimg lock MANIFEST --upgrade {}`", pin.name)
}

impl<'a> Fetcher<'a> {
    pub fn new(machine: &'a Machine<'a>, sources: Arc<Sources>, folder: &'a Path) -> Self {
        Self { indexes: Indexes::new(machine), sources, folder, located: Mutex::default() }
    }

    /// Brings the files into the store.
    pub fn all<'p>(&self, pins: impl Iterator<Item = &'p Pin>) -> Result<()> {
        let mut pins: Vec<_> = pins.collect();
        // The largest first, so that no worker is left with one at the end.
        pins.sort_by_key(|pin| (std::cmp::Reverse(pin.size), pin.sha256));
        pins.dedup_by_key(|pin| pin.sha256);
        parallel::map(PARALLEL_TRANSFERS, &pins, |pin| self.file(pin)).map(drop)
    }

    pub fn outline(&self, pin: &Pin) -> Result<Outline> {
        let (machine, invalid) = (self.indexes.machine, || format!("{} is not a valid wheel", pin.file));
        if let Some(known) = Outline::known(machine.store, &pin.sha256).with_context(invalid)? {
            return Ok(known);
        }
        if pin.source.is_none() && pin.path.is_none() && !machine.store.has(&pin.blob()) {
            let url = self.locate(pin).with_context(|| format!("cannot get {} {}", pin.name, pin.version))?;
            if let Some(outline) = Outline::by_ranges(machine, &url, pin.sha256, Some(pin.size))? {
                return Ok(outline);
            }
        }
        self.file(pin)?;
        Outline::stored(machine.store, &pin.sha256).with_context(invalid)
    }

    fn file(&self, pin: &Pin) -> Result<()> {
        let Machine { store, http, .. } = self.indexes.machine;
        if pin.file.is_empty() || store.has(&pin.blob()) {
            return Ok(());
        }
        let fetch = || {
            if let Some(Place::Source(name, path)) = &pin.source {
                let file =
                    self.sources.get(name)?.1.file(path).with_context(|| format!("the source {name} has no {path}"))?;
                return store.put_expected(file.open(store)?, &pin.sha256);
            }
            if let Some(path) = &pin.path {
                let file = fs_err::File::open(self.folder.join(path))?;
                return store.put_expected(file, &pin.sha256).map_err(|error| {
                    Problem::failed(format!("{} has changed: {error}", path.display())).hint(remedy(pin)).into()
                });
            }
            Download { label: &pin.file, digest: Some(pin.sha256), size: Some(pin.size) }.get(
                http,
                store,
                &self.locate(pin)?,
            )
        };
        fetch().map(drop).with_context(|| format!("cannot get {} {}", pin.name, pin.version))
    }

    fn locate(&self, pin: &Pin) -> Result<WebUrl> {
        self.indexes.machine.http.require_network()?;
        if let Some(url) = pin.url.as_ref().or(held(&self.located).get(&pin.sha256)) {
            return Ok(url.clone());
        }
        let listing = match (&pin.index, &pin.find_links) {
            (Some(index), _) => Listing::Index(index.clone()),
            (_, Some(page)) => Listing::Links(Link::Url(page.clone())),
            _ => Listing::Default,
        };
        let found = self.indexes.files(&listing, &pin.name)?.into_iter().find(|file| file.file_name == pin.file);
        match found.map(|file| file.link) {
            Some(Link::Url(url)) => Ok(held(&self.located).entry(pin.sha256).or_insert(url).clone()),
            _ => bail!(Problem::failed(format!("{listing} no longer offers {}", pin.file)).hint(remedy(pin))),
        }
    }
}
