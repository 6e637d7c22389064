//! Pins a model. The Hub lists the hashes of large files, so only the small ones are downloaded.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use sha1::{Digest as _, Sha1};

use super::checks;
use super::choice::{self, Weights};
use super::hub::{Hub, Listed};
use super::pin::{Commit, File, Pin, Wish};
use crate::format::Format;
use crate::machine::Machine;
use crate::packages::source::Patterns;
use crate::platform::http::{Download, range_header};
use crate::platform::parallel;
use crate::platform::store::{Digest, PARALLEL_TRANSFERS, Store};
use crate::report::Problem;
use crate::text;
use crate::text::{AbsolutePath, is_default};

/// Files outside git's LFS are hashed in memory. The Hub takes none above 10 MiB.
const LARGEST_SMALL_FILE: u64 = 32 << 20;

/// `earlier` keeps its commit if it is of the same `repo` and `rev`.
pub fn lock(machine: &Machine, wish: &Wish, to: AbsolutePath, earlier: Option<&Pin>) -> Result<Pin> {
    let Wish { repo, rev, include, exclude, .. } = wish;
    let (earlier, cache) = (earlier.filter(|pin| (&pin.repo, &pin.rev) == (repo, rev)), wish.to.is_none());
    if let Some(same) = earlier.filter(|pin| (&pin.include, &pin.exclude) == (include, exclude)) {
        return Ok(Pin { to, cache, ..same.clone() });
    }
    let hub = Hub::new(&machine.http, repo)?;
    let wanted = earlier.map(|pin| pin.commit.as_str()).or(rev.as_ref().map(|rev| rev.as_str()));
    let description = hub.describe(wanted.unwrap_or("main"))?;
    let (commit, gated) = (description.sha, !matches!(description.gated, Value::Null | Value::Bool(false)));
    let listing = hub.files(&commit)?;
    let offered: Vec<_> = listing.iter().map(|listed| listed.path.as_str()).collect();
    let chosen = choose(&offered, include, exclude)?;
    checks::no_shard_is_missed(&offered, &chosen)?;
    let excluded = exclude.matcher(Format::NEWEST)?;
    checks::can_be_loaded(
        &Vec::from_iter(offered.iter().copied().filter(|path| !excluded.matches(path, false))),
        &chosen,
    )?;
    let listing: Vec<_> = listing.iter().filter(|it| chosen.binary_search(&it.path.as_str()).is_ok()).collect();
    // Anyone may list a gated model, and read its card.
    if let Some(largest) = listing.iter().max_by_key(|listed| listed.size).filter(|_| gated) {
        hub.file(&commit, &largest.path, &range_header(0, 1)?)?;
    }
    let files = parallel::map(PARALLEL_TRANSFERS, &listing, |listed| {
        let file = pin_file(machine.store, &hub, &commit, listed, &chosen)?;
        if file.path.as_str().ends_with(".safetensors") {
            checks::safetensors(file.size, |end| hub.file(&commit, &file.path, &range_header(0, end)?))
                .with_context(|| format!("{} cannot be read as safetensors", file.path))?;
        }
        Ok(file)
    })?;
    let card = &description.card_data;
    let license = if card["license"] == "other" { &card["license_name"] } else { &card["license"] };
    let license = license.as_array().map_or(std::slice::from_ref(license), Vec::as_slice);
    let license = license.iter().filter_map(Value::as_str).map(str::to_owned).collect();
    let (repo, rev, include, exclude) = (repo.clone(), rev.clone(), include.clone(), exclude.clone());
    let pin = Pin { repo, rev, commit, license, gated, include, exclude, to, cache, files };
    checks::warnings(&pin, &offered).iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(pin)
}

fn choose<'a>(offered: &[&'a str], include: &Patterns, exclude: &Patterns) -> Result<Vec<&'a str>> {
    let (included, excluded) = (include.matcher(Format::NEWEST)?, exclude.matcher(Format::NEWEST)?);
    let mut chosen: Vec<_> = offered.iter().copied().filter(|path| !excluded.matches(path, false)).collect();
    if is_default(include) {
        chosen = choice::one_copy(chosen)?;
    } else {
        chosen.retain(|path| included.matches(path, false));
    }
    if chosen.is_empty() {
        let problem = Problem::usage(format!("none of its files is taken. It has {}", text::some_of(offered, 8)));
        bail!(problem.hint("see to `include` and `exclude`"));
    }
    Ok(chosen)
}

fn pin_file(store: &Store, hub: &Hub, commit: &Commit, listed: &Listed, chosen: &[&str]) -> Result<File> {
    let (path, size) = (listed.path.as_str(), listed.size);
    let stated = listed.lfs.as_ref().map(|large| large.oid.parse::<Digest>()).transpose();
    let stated = stated.with_context(|| format!("the Hub's hash of {path}"))?;
    let is_index = choice::is_index(path) && Weights::of(path).is_some();
    if let Some(sha256) = stated.filter(|_| !is_index) {
        return Ok(File { path: listed.path.clone(), sha256, size });
    }
    ensure!(
        size <= LARGEST_SMALL_FILE,
        "{path} has {size} bytes, which is too much for an index or a file with no hash"
    );
    let download = Download { label: path, digest: stated, size: Some(size) };
    let blob = download.run(store, |headers| hub.file(commit, &listed.path, headers))?;
    let content = store.read(&blob.digest)?;
    let object = [format!("blob {size}\0").as_bytes(), &content].concat();
    let sha1 = || text::hex(&Sha1::digest(&object));
    let is_listed = stated.is_some() || listed.oid == sha1() || listed.oid == Digest::of(&object).hex();
    ensure!(is_listed, "the Hub sent other bytes for {path} than it lists");
    if is_index {
        checks::index_is_served(path, &content, chosen)?;
    }
    Ok(File { path: listed.path.clone(), sha256: blob.digest, size })
}
