//! A step's cache mounts. They last from one build to the next, and must not change what the step gives.
//!
//! Three things could, and each has its remedy:
//! - a cache may hide a download from the lock. The usual tools' downloads are removed after each run, and a step that
//!   does not ask again for what it once put there runs again without that (`Lease::end`);
//! - a step may need what an earlier one has put there, though that one did not run. It then does (`Lease::take`);
//! - make may take an old object for newer than its source (`times.rs`).

mod folder;
mod note;
mod sharers;
mod times;
mod travel;

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Result, bail};

use super::setting::Step;
use crate::execute::options::Network;
use crate::inputs::record::{Response, Secrets};
use crate::machine::sandbox::{Job, Mount, Removal};
use crate::platform::store::Digest;
use folder::{CacheFolder, Downloads};
use note::{Note, PastRun};
pub use sharers::key_with_sharers;
use sharers::{Mounted, Sharer};

/// Another build may empty a cache between its filling and its use.
const MOST_FILLINGS: usize = 20;

/// The caches of one run, which no other uses meanwhile.
pub struct Lease<'l, 's, 'a> {
    step: &'l Step<'s, 'a>,
    caches: Vec<(Mounted, CacheFolder<'l>)>,
    start: SystemTime,
}

/// The addresses of some downloads, each as a hash.
pub type Addresses = BTreeSet<String>;

fn addresses_of<'r>(responses: impl IntoIterator<Item = &'r Response>) -> Addresses {
    let is_download = |it: &&Response| it.is_success() && !it.request.is_head() && it.page().is_none();
    responses.into_iter().filter(is_download).map(|response| Digest::of(&response.request.url).short()).collect()
}

impl<'l, 's, 'a> Lease<'l, 's, 'a> {
    pub fn take(step: &'l Step<'s, 'a>) -> Result<Self> {
        for _ in 0..MOST_FILLINGS {
            let mut lease = Self::open(step)?;
            let Some(sharer) = lease.first_missing() else { return lease.begin().map(|()| lease) };
            drop(lease);
            tracing::info!("An earlier step runs again, as {} may need what that puts into its cache", step.title());
            step.setting.progress.run_again(sharer.node)?;
        }
        bail!("other builds keep emptying the caches of {}", step.title())
    }

    fn open(step: &'l Step<'s, 'a>) -> Result<Self> {
        let mut caches = Vec::<(Mounted, CacheFolder)>::new();
        // In the order of their IDs, so that two steps never wait for each other.
        for mounted in Mounted::all_of(step)? {
            let mut folder = CacheFolder::open(step, &mounted)?;
            travel::fetch(step, &mounted, &mut folder)?;
            if must_start_anew(step, &mounted, &folder)? {
                folder.empty()?;
            }
            caches.push((mounted, folder));
        }
        Ok(Self { step, caches, start: SystemTime::now() })
    }

    fn first_missing(&self) -> Option<Sharer> {
        let missing = self.caches.iter().flat_map(|(mounted, folder)| mounted.missing_from(&folder.note));
        missing.min_by_key(|sharer| sharer.node).cloned()
    }

    fn begin(&mut self) -> Result<()> {
        for (mounted, folder) in &mut self.caches {
            if mounted.is_of_manifest {
                times::outdate(&folder.files);
            } else if folder.note.has_others {
                let is_known = folder.note.runs.contains_key(&mounted.command);
                times::note_files(self.step, &mut folder.note, is_known)?;
            }
            folder.note.is_in_use = true;
            folder.save()?;
        }
        Ok(())
    }

    /// For a step that has given other files than it should. Returns whether its caches may have been the cause.
    pub fn empty_all(step: &'l Step<'s, 'a>) -> Result<bool> {
        let mut lease = Self::open(step)?;
        lease.caches.retain(|(_, folder)| folder.note.has_others);
        lease.caches.iter_mut().try_for_each(|(_, folder)| folder.empty())?;
        Ok(!lease.caches.is_empty())
    }

    /// Whether an earlier step has left a secret in one of them.
    pub fn has_a_secret(&self) -> bool {
        self.caches.iter().any(|(_, folder)| folder.note.has_a_secret)
    }

    pub fn give_to(&self, job: &mut Job) -> Result<()> {
        for (mounted, folder) in &self.caches {
            for target in &mounted.targets {
                let mount = Mount { source: folder.files.clone(), target: target.into(), writable: true };
                job.seeded_caches.extend(mounted.seed.map(|_| target.into()));
                if mounted.is_of_manifest { job.mounts.push(mount) } else { job.caches.push(mount) }
            }
        }
        job.renewed = times::renewed(self.step, self.caches.iter().map(|(_, folder)| &folder.note.seen))?;
        Ok(())
    }

    /// After a run that got these `responses`. `suspects` are what this returned for the run before.
    ///
    /// Returns the downloads that the caches may have hidden. It has then emptied those, and the step must run again.
    pub fn end(
        mut self,
        has_succeeded: bool,
        responses: &[Response],
        secrets: &Secrets,
        suspects: &Addresses,
    ) -> Result<Addresses> {
        let step = self.step;
        let asked = addresses_of(responses);

        let mut all_hidden = Addresses::new();
        for (mounted, folder) in &mut self.caches {
            let mut hidden = Addresses::new();
            if has_succeeded && answers_to_a_lock(step) && folder.note.has_others {
                hidden = &mounted.downloads_of_others(&folder.note) - &asked;
            }
            if !hidden.is_empty() {
                all_hidden.extend(hidden);
                folder.empty()?;
                continue;
            }
            let removal = if folder.downloads == Downloads::Removed { Removal::Downloads } else { Removal::Nothing };
            let holdings = folder.tidy(removal, secrets.forbidden(), self.start)?;
            let filling = has_succeeded.then_some(mounted.filling);
            note_run(step, mounted, &mut folder.note, filling, &asked)?;
            folder.note.hides_downloads |= folder.note.has_others && !suspects.is_disjoint(&asked);
            travel::send(step, mounted, folder, holdings)?;
            folder.save()?;
        }
        Ok(all_hidden)
    }
}

/// `note` says already what the cache has after this run.
fn note_run(step: &Step, mounted: &Mounted, note: &mut Note, filling: Option<Digest>, asked: &Addresses) -> Result<()> {
    let mut downloads = note.runs.remove(&mounted.command).map(|run| run.downloads).unwrap_or_default();
    if let Network::Proving { .. } = step.setting.options.network {
        // Only these will be asked for from now on.
        downloads = &downloads & &addresses_of(&step.pins().own.responses);
    }
    downloads.extend(asked.iter().cloned());
    note.runs.insert(mounted.command, PastRun { filling, base: sharers::base_of(step)?, downloads });
    for (command, run) in &mut note.runs {
        if !note.has_others {
            run.downloads.clear();
        } else if *command != mounted.command && !mounted.of_this_build.contains(command) {
            // This run may have replaced what a step of another Dockerfile had put there.
            run.filling = None;
        }
    }
    if !note.has_others {
        note.seen.clear();
    } else if note.seen.is_empty() && !mounted.is_of_manifest {
        times::note_files(step, note, false)?;
    }
    note.ended = note.ended.max(SystemTime::now().duration_since(SystemTime::UNIX_EPOCH)?.as_secs());
    note.is_in_use = false;
    Ok(())
}

/// Whether this run must ask for all that it needs. A proof runs from what a run that did has asked for.
fn answers_to_a_lock(step: &Step) -> bool {
    !matches!(step.setting.options.network, Network::Open | Network::Proving { .. }) && !step.only_fills_caches
}

fn must_start_anew(step: &Step, mounted: &Mounted, folder: &CacheFolder) -> Result<bool> {
    let note = &folder.note;
    // Nobody knows what a run that was killed has downloaded.
    let was_killed = note.is_in_use && step.run.is_recorded();
    // make does not look at its compiler.
    let base = sharers::base_of(step)?;
    let has_other_base = note.runs.get(&mounted.command).is_some_and(|run| run.base != base);
    let would_hide = note.hides_downloads && answers_to_a_lock(step) && !mounted.downloads_of_others(note).is_empty();
    Ok(was_killed || (note.has_others && (has_other_base || would_hide)))
}
