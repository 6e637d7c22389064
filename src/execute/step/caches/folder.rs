//! The folder of one cache in the store, while one step has it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use super::note::Note;
use super::sharers::Mounted;
use crate::execute::options::Network;
use crate::execute::step::setting::Step;
use crate::machine::grants::Reruns;
use crate::machine::sandbox::{Forbidden, Holdings, Removal, Sandbox, Tidying};
use crate::platform::files;
use crate::platform::store::Digest;

const NOTE: &str = "note.json";
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// What becomes of the usual tools' downloads. Each way has a folder of its own.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
pub enum Downloads {
    /// The lock must see every request, and the store answers them.
    Removed,
    /// With no lock they stay, as in Docker. They do not travel.
    KeptHere,
    /// A step needs them, so they count as any other file.
    Needed,
}

pub struct CacheFolder<'l> {
    sandbox: &'l Sandbox<'l>,
    /// The same on every machine.
    pub name: Digest,
    /// What the step sees.
    pub files: PathBuf,
    pub note: Note,
    pub downloads: Downloads,
    target: PathBuf,
    of_compilers: Vec<PathBuf>,
    _turn: File,
}

impl<'l> CacheFolder<'l> {
    pub fn open(step: &'l Step, mounted: &Mounted) -> Result<Self> {
        let machine = step.assembly.machine;
        let downloads = match step.setting.options.network {
            _ if mounted.serves_offline || !step.run.is_recorded() => Downloads::Needed,
            Network::Open => Downloads::KeptHere,
            _ => Downloads::Removed,
        };
        // As in BuildKit, another seed makes another cache.
        let id = mounted.seed.map_or(mounted.id.clone(), |seed| format!("{} {seed}", mounted.id));
        let name = Digest::of_value(&(id, downloads, step.assembly.platform))?;
        let (folder, turn) = claim(step, mounted, name)?;
        let files = folder.join("files");
        if mounted.is_of_manifest && lasts(step) && !files.exists() {
            machine.store.take_over_step_cache(&mounted.id, &files);
        }
        fs_err::create_dir_all(&files)?;
        let variables = step.job()?.environment;
        let of_compilers = ["CCACHE_DIR", "SCCACHE_DIR", "GOCACHE"].iter().filter_map(|name| variables.get(*name));
        Ok(Self {
            sandbox: &machine.sandbox,
            name,
            files,
            note: read_note(&folder),
            downloads,
            target: mounted.targets[0].clone().into(),
            of_compilers: of_compilers.map(PathBuf::from).collect(),
            _turn: turn,
        })
    }

    pub fn save(&self) -> Result<()> {
        files::write(&self.files.with_file_name(NOTE), serde_json::to_vec(&self.note)?)
    }

    /// `secrets` are looked for in the files that have changed since `start`.
    pub fn tidy(&mut self, removal: Removal, secrets: Vec<Forbidden>, start: SystemTime) -> Result<Holdings> {
        // A file's time comes from a coarser clock.
        let since = start.duration_since(SystemTime::UNIX_EPOCH)?.as_secs().cast_signed() - 1;
        let holdings = self.sandbox.tidy_cache(Tidying {
            folder: self.files.clone(),
            target: self.target.clone(),
            of_compilers: self.of_compilers.clone(),
            removal,
            secrets: (secrets, since),
        })?;
        let needs_downloads = self.downloads == Downloads::Needed && !holdings.downloads.is_empty();
        self.note.has_others = holdings.has_others || needs_downloads;
        self.note.has_a_secret |= holdings.has_a_secret;
        Ok(holdings)
    }

    /// Of all but the compilers' caches.
    pub fn empty(&mut self) -> Result<()> {
        let holdings = self.tidy(Removal::AllButCompilers, Vec::new(), SystemTime::now())?;
        let Note { hides_downloads, has_a_secret, shared, .. } = self.note;
        let has_a_secret = has_a_secret && holdings.has_compiled;
        self.note = Note { hides_downloads, has_a_secret, shared, ..Note::default() };
        self.save()
    }
}

/// If not, the build starts with empty caches, and leaves those of other builds alone.
pub fn lasts(step: &Step) -> bool {
    let machine = step.assembly.machine;
    machine.reuses_results && !matches!(machine.grants.reruns, Reruns::All)
}

fn read_note(folder: &Path) -> Note {
    match std::fs::read(folder.join(NOTE)) {
        // Nothing is known of the files then, as after a run that was killed.
        Ok(json) => serde_json::from_slice(&json).unwrap_or(Note { is_in_use: true, ..Note::default() }),
        Err(_) => Note::default(),
    }
}

/// A cache has several folders if steps have had it at the same time. This takes the one that suits the step best.
fn claim(step: &Step, mounted: &Mounted, name: Digest) -> Result<(PathBuf, File)> {
    let machine = step.assembly.machine;
    let folder_of = |number: usize| machine.store.cache_folder(&format!("{}-{number}", name.hex()), lasts(step));
    let try_out = |folder: &Path| {
        fs_err::create_dir_all(folder)?;
        let turn = fs_err::File::open(folder)?.into_file();
        anyhow::Ok(turn.try_lock().is_ok().then(|| (folder.to_owned(), turn)))
    };
    let existing = Vec::from_iter((0..).map(folder_of).take_while(|folder| folder.exists()));
    let has_earlier = |folder: &&PathBuf| mounted.missing_from(&read_note(folder)).next().is_none();
    let is_shared_with_earlier = !mounted.earlier.is_empty();
    let awaited = match existing.iter().filter(|_| is_shared_with_earlier).find(has_earlier) {
        Some(folder) => folder.clone(),
        // Those steps then fill the first, which is where this one looks next.
        None if mounted.is_locked || is_shared_with_earlier || step.only_fills_caches => folder_of(0),
        None => {
            let (own, others): (Vec<_>, Vec<_>) =
                existing.iter().cloned().partition(|folder| read_note(folder).runs.contains_key(&mounted.command));
            let mut all = own.into_iter().chain(others).chain((existing.len()..).map(folder_of));
            return all.find_map(|folder| try_out(&folder).transpose()).expect("there are ever more folders");
        }
    };
    loop {
        if let Some(claimed) = try_out(&awaited)? {
            return Ok(claimed);
        }
        if step.is_stopping() {
            bail!("the build has stopped");
        }
        std::thread::sleep(BETWEEN_TRIES);
    }
}
