//! Runs a command in a stack of layers, in fresh namespaces, as root or not.
//!
//! This file is the caller's side. The others run in a helper, which is mlimg started again, so
//! that it has no threads when it enters the namespaces.

mod bytecode;
mod cache_folders;
mod caches;
mod capture;
mod changes;
mod copied_root;
mod deletions;
mod even_out;
mod forbidden;
mod helper;
mod ids;
mod init;
mod intercept;
mod job;
mod lay_out;
mod loose_layers;
mod marshal;
mod names;
mod port;
mod processes;
mod removals;
mod renewed;
mod root;
mod signals;
mod sqlite;
mod system;
mod take_in;
mod terminal;
mod trust;
mod unpack;
mod watch;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use tempfile::NamedTempFile;

use crate::oci::image::Platform;
use crate::oci::layer::{Layer, LayerWriter};
use crate::platform::store::{Digest, Store, folders};
use crate::platform::{child, held, parallel};
use crate::report::{Problem, progress::Task};
use crate::text;
pub use cache_folders::{Holdings, Removal, Tidying, is_only_for_lookups};
pub use caches::Caches;
pub use even_out::checksum_of_keystore;
pub use forbidden::Forbidden;
pub use helper::run_helper_if_asked;
use helper::{Order, Outcome, Work};
use ids::IdMap;
pub use job::{Capture, HostPorts, INPUTS, Identity, Interception, Job, LeftOut, Limit, Mount, Resource};
pub use loose_layers::Stock;
pub use names::NAME_SERVER;
#[cfg(test)]
pub use names::answer as answer_name_query;
pub use port::{PROXY_PORT, Port, destination};
pub use trust::Certificate;

pub struct Sandbox<'a> {
    store: &'a Store,
    ids: IdMap,
    workers: usize,
    /// The layers that this process has unpacked or checked.
    whole: Mutex<BTreeSet<Digest>>,
    /// The helpers that have not been waited for, so that their numbers are still theirs.
    running: Mutex<Vec<Pid>>,
    removals: Mutex<Vec<removals::Ongoing>>,
    /// Where no overlay can be mounted: the copies of images that no job has now.
    idle_roots: Mutex<Vec<PathBuf>>,
    is_allowed: OnceLock<Result<(), Problem>>,
}

pub struct Output {
    /// `None` if the job ran out of time.
    pub code: Option<u8>,
    pub stdout: NamedTempFile,
    pub stderr: String,
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    pub fn text(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs_err::read(self.stdout.path())?).into_owned())
    }

    /// Fails with the last lines of standard error, unless the command succeeded.
    pub fn require(self, what: &str) -> Result<Self> {
        if !self.succeeded() {
            bail!("{what} failed:\n{}", text::tail(&self.stderr, 25));
        }
        Ok(self)
    }
}

/// For work that runs the image's own programs.
pub fn require_runnable(platform: Platform) -> Result<()> {
    let emulator = if platform == Platform::Arm64 { "qemu-aarch64" } else { "qemu-x86_64" };
    if platform != Platform::HOST && !Path::new("/proc/sys/fs/binfmt_misc").join(emulator).exists() {
        let problem = Problem::machine(format!("this machine cannot run {platform} programs"));
        bail!(problem.hint(format!("use a {platform} machine, or register {emulator} with binfmt_misc")));
    }
    Ok(())
}

impl<'a> Sandbox<'a> {
    pub fn new(store: &'a Store, workers: usize) -> Self {
        Self {
            store,
            ids: IdMap::detect(),
            workers,
            whole: Mutex::default(),
            running: Mutex::default(),
            removals: Mutex::default(),
            idle_roots: Mutex::default(),
            is_allowed: OnceLock::new(),
        }
    }

    /// Kills what is running now. Each such job fails.
    pub fn interrupt(&self) {
        for helper in held(&self.running).iter() {
            // It may have ended by itself.
            rustix::process::kill_process(*helper, Signal::KILL).ok();
        }
    }

    /// Work that changes files' owners needs more than one ID.
    pub fn require_many_ids(&self, work: &str) -> Result<()> {
        self.ids.require_many(work)
    }

    /// Whether files can belong to this user.
    pub fn has_ids(&self, user: &Identity) -> bool {
        self.ids.has(user.uid, user.gid)
    }

    /// Where `layer` is unpacked, once something has run in it. Owners differ with the map.
    pub fn folder_of(&self, layer: &Layer) -> PathBuf {
        self.store.entry("unpacked", &format!("{}-{}", layer.blob.digest.hex(), self.ids.key()))
    }

    /// Unpacks those of `layers` that are missing or damaged.
    pub fn unpack(&self, layers: &[Layer]) -> Result<()> {
        let mut unseen: Vec<_> =
            layers.iter().filter(|layer| !held(&self.whole).contains(&layer.blob.digest)).collect();
        unseen.sort_by_key(|layer| (std::cmp::Reverse(layer.blob.size), layer.blob.digest));
        unseen.dedup();
        let missing = || unseen.iter().filter(|layer| !self.folder_of(layer).exists()).map(|layer| layer.blob);
        let size = missing().map(|blob| blob.size).sum();
        if size > 0 {
            // Before gigabytes are fetched.
            let attempt = || self.order(Work::TryOut, Self::silent()).map(drop).map_err(|error| Problem::of(&error));
            self.is_allowed.get_or_init(attempt).clone()?;
        }
        self.store.require_room(size, "unpacking the image")?;
        self.store.gather(missing())?;
        let task = if size > 0 { Task::start("Unpacking layers", Some(size)) } else { Task::silent() };
        parallel::map(self.workers, &unseen, |layer| {
            let (folder, digest) = (self.folder_of(layer), layer.blob.digest);
            // Another process may be at it, and waiting is quicker than doing it twice.
            let _turn = folders::lock(&folder)?;
            if !self.keep_if_whole(&folder, false)? {
                self.unpack_one(layer, folder).with_context(|| format!("cannot unpack the layer {digest}"))?;
                task.advance(layer.blob.size);
            }
            Ok(held(&self.whole).insert(digest))
        })?;
        Ok(())
    }

    fn unpack_one(&self, layer: &Layer, folder: PathBuf) -> Result<()> {
        if layer.is_loose() {
            return self.unpack_loose(layer, folder, true);
        }
        let blob = Some(self.store.checked_path(&layer.blob.digest)?);
        self.order(Work::Unpack { layer: *layer, blob, folder, is_kept: true }, Self::silent()).map(drop)
    }

    pub fn tidy_cache(&self, tidying: Tidying) -> Result<Holdings> {
        let report = self.store.temporary_file()?;
        let trash = self.store.temporary_folder()?;
        let work = Work::TidyCache { tidying, trash: trash.path().to_owned(), report: report.path().to_owned() };
        self.order(work, Self::silent())?;
        self.remove_soon(trash.path())?;
        Ok(serde_json::from_slice(&fs_err::read(report.path())?)?)
    }

    /// For an unpacked layer, whose lock the caller has.
    pub fn keep_if_whole(&self, folder: &Path, reads_all: bool) -> Result<bool> {
        let work = Work::Check { folder: folder.to_owned(), reads_all };
        Ok(folder.exists() && self.order(work, Self::silent())? == Some(0))
    }

    /// Whether a layer of this name was unpacked with the IDs that this user has now.
    pub fn has_ids_of(&self, name: &str) -> bool {
        name.ends_with(&self.ids.key())
    }

    /// Removes what killed runs left in the store. It may belong to subordinate IDs.
    pub fn sweep(&self) -> Result<()> {
        self.store.abandoned()?.into_iter().try_for_each(|folder| self.remove(folder))
    }

    /// Whether each job needs a copy of its image, as the store's file system allows no overlay.
    pub fn copies_images(&self) -> bool {
        deletions::forbids_overlays(&self.store.folder(""))
    }

    /// Whether namespaces and an overlay can be made at all.
    pub fn try_out(&self) -> Result<()> {
        self.output(&[], &Job::new(["/nothing"])).map(drop)
    }

    pub fn output(&self, layers: &[Layer], job: &Job) -> Result<Output> {
        Ok(self.collect(layers, job, Stdio::null(), None)?.0)
    }

    /// Runs `job` on `input`. If it succeeds, it also returns a layer of what was to be captured.
    pub fn collect(
        &self,
        layers: &[Layer],
        job: &Job,
        input: Stdio,
        capture: Option<Capture>,
    ) -> Result<(Output, Option<Layer>)> {
        let (stdout, stderr) = (self.store.temporary_file()?, self.store.temporary_file()?);
        // The image's user may open these again as /dev/stdout and /dev/stderr.
        let open = |file: &NamedTempFile| {
            fs_err::set_permissions(file, std::fs::Permissions::from_mode(0o666))?;
            File::options().append(true).open(file).map(Stdio::from)
        };
        let (code, layer) = self.run(layers, job, capture, Some([input, open(&stdout)?, open(&stderr)?]))?;
        let stderr = String::from_utf8_lossy(&fs_err::read(stderr.path())?).into_owned();
        if !stderr.is_empty() {
            tracing::debug!("{}", stderr.trim_end());
        }
        Ok((Output { code, stdout, stderr }, layer))
    }

    /// With no `streams`, the job is attached to this process's own. Returns its exit code, which is `None` if it
    /// ran out of time, and after a success what was to be captured.
    pub fn run(
        &self,
        layers: &[Layer],
        job: &Job,
        capture: Option<Capture>,
        streams: Option<[Stdio; 3]>,
    ) -> Result<(Option<u8>, Option<Layer>)> {
        self.unpack(layers)?;
        let (results, captures) = (self.store.temporary_folder()?, capture.is_some());
        let makes_a_layer = capture.as_ref().is_some_and(|capture| capture.folder.is_none());
        let layers = layers.iter().map(|layer| self.folder_of(layer)).chain(job.overlays.iter().cloned()).collect();
        let capture = capture.map(|capture| (capture, results.path().to_owned()));
        let idle_or_new = || {
            anyhow::Ok(
                held(&self.idle_roots).pop().map_or_else(|| self.store.temporary_folder().map(|it| it.keep()), Ok)?,
            )
        };
        let copy = self.copies_images().then(idle_or_new).transpose()?;
        let work = Work::Run { layers, copy: copy.clone(), job: Box::new(job.clone()), capture: capture.map(Box::new) };
        let code = self.order(work, streams);
        held(&self.idle_roots).extend(copy);
        let code = code?;
        if !captures || code != Some(0) {
            return Ok((code, None));
        }
        fs_err::read_to_string(results.path().join(capture::NOTES))?.lines().for_each(|note| tracing::info!("{note}"));
        let entries = fs_err::File::open(results.path().join(capture::ENTRIES))?;
        Ok((code, makes_a_layer.then(|| LayerWriter::of_tar(self.store, entries, self.workers)).transpose()?))
    }

    /// For a job that says nothing, or keeps its own log.
    pub fn silent() -> Option<[Stdio; 3]> {
        Some([Stdio::null(), Stdio::null(), Stdio::inherit()])
    }

    /// Starts a helper and waits for it.
    fn order(&self, work: Work, streams: Option<[Stdio; 3]>) -> Result<Option<u8>> {
        let (scratch, attached) = (self.store.temporary_folder()?, streams.is_none());
        let order = Order { ids: self.ids.clone(), work, attached };
        fs_err::write(scratch.path().join(helper::ORDER), serde_json::to_vec(&order)?)?;
        let mut command = child::tied("/proc/self/exe");
        command.arg0("mlimg").arg(helper::ARGUMENT).current_dir(scratch.path());
        let outcome = File::create_new(scratch.path().join(helper::OUTCOME))?;
        if let Some([input, output, errors]) = streams {
            command.stdin(input).stdout(output).stderr(errors);
        }
        let mut child = command.spawn().context("cannot start the sandbox")?;
        if attached {
            signals::forward_sent(child.id().cast_signed());
        }
        let helper = Pid::from_child(&child);
        held(&self.running).push(helper);
        let has_ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let waited = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(helper), has_ended));
        held(&self.running).retain(|other| *other != helper);
        waited?;
        let status = child.wait()?;
        if attached {
            signals::stop_forwarding();
        }
        // The first report wins: it comes from the innermost process that failed.
        match serde_json::Deserializer::from_reader(outcome).into_iter::<Outcome>().next() {
            Some(Ok(Ok(code))) => Ok(code),
            Some(Ok(Err(problem))) => bail!(problem),
            _ => bail!("the sandbox stopped unexpectedly ({status})"),
        }
    }
}
