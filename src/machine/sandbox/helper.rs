//! The helper process: takes an order from its working folder, and carries it out as root of a
//! new user namespace.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::Mode;
use rustix::process::{self, Pid, PidfdFlags, Rlimit, Signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::cache_folders::Tidying;
use super::copied_root::{CopiedRoot, Touched};
use super::ids::IdMap;
use super::renewed::Renewed;
use super::system::{fork, fresh_folder, unshare, wait_for};
use super::take_in::Intake;
use super::{Capture, Job, capture, init, processes, root, signals, unpack};
use crate::oci::layer::Layer;
use crate::platform::store::folders;
use crate::report::Problem;

pub const ARGUMENT: &str = "__sandbox";
pub const ORDER: &str = "order.json";
pub const OUTCOME: &str = "outcome.json";

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub ids: IdMap,
    pub work: Work,
    /// The job uses the caller's own input and output.
    pub attached: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Work {
    Unpack {
        layer: Layer,
        blob: Option<PathBuf>,
        folder: PathBuf,
        /// Whether its sums are noted, by which damage shows.
        is_kept: bool,
    },
    /// Moves a folder to where nothing is, or removes what is there first.
    Move {
        from: PathBuf,
        to: PathBuf,
        is_kept: bool,
    },
    TakeIn(Intake),
    TidyCache {
        tidying: Tidying,
        /// It gets the folders that are taken out.
        trash: PathBuf,
        /// It gets what the cache has then.
        report: PathBuf,
    },
    /// Ends with code 0 if the folder is whole, and otherwise removes it.
    Check {
        folder: PathBuf,
        reads_all: bool,
    },
    Run {
        layers: Vec<PathBuf>,
        /// Where to copy those, if there can be no overlay.
        copy: Option<PathBuf>,
        job: Box<Job>,
        capture: Option<Box<(Capture, PathBuf)>>,
    },
    Remove {
        folder: PathBuf,
    },
    /// Fails if this process may not make namespaces or mounts.
    TryOut,
}

/// The exit code, or `None` if the job ran out of time.
pub type Outcome = Result<Option<u8>, Problem>;

/// Does not return if this process was started as a helper.
pub fn run_helper_if_asked() {
    if std::env::args_os().nth(1).is_none_or(|argument| argument != ARGUMENT) {
        return;
    }
    let Ok(mut report) = File::options().append(true).open(OUTCOME) else { std::process::exit(2) };
    // A forked child that fails also arrives here, and reports before its parent does.
    let outcome: Outcome = carry_out().map_err(|error| Problem::of(&error));
    let written = serde_json::to_vec(&outcome).is_ok_and(|json| report.write_all(&json).is_ok());
    std::process::exit(i32::from(!written || outcome.is_err()));
}

fn carry_out() -> Result<Option<u8>> {
    let order: Order = serde_json::from_slice(&fs_err::read(ORDER)?)?;
    // It may have secrets.
    fs_err::remove_file(ORDER)?;
    process::umask(Mode::from_raw_mode(0o022));
    if let Work::Run { job, .. } = &order.work {
        // Before the namespace, inside which no hard limit can be raised.
        set_limits(job, order.attached)?;
    }
    order.ids.enter()?;
    let helper = std::process::id();
    fresh_folder(Path::new("area"))?;
    std::env::set_current_dir("area")?;
    let area = std::env::current_dir()?;
    let result = match &order.work {
        Work::Unpack { layer, blob, folder, is_kept } => {
            unpack::unpack(layer, blob.as_deref(), folder).and_then(|()| conclude(folder, *is_kept))
        }
        Work::Move { from, to, is_kept } => replace(to, from).and_then(|()| conclude(to, *is_kept)),
        Work::TakeIn(intake) => intake.run().map(|()| None),
        Work::TidyCache { tidying, trash, report } => tidying
            .run(trash)
            .and_then(|holdings| Ok(fs_err::write(report, serde_json::to_vec(&holdings)?).map(|()| None)?)),
        Work::Check { folder, reads_all } if folders::is_whole(folder, *reads_all) => Ok(Some(0)),
        Work::Check { folder, .. } => Ok(fs_err::rename(folder, "damaged").map(|()| Some(1))?),
        Work::Remove { folder } => Ok(fs_err::remove_dir_all(folder).map(|()| None)?),
        Work::TryOut => root::make_namespace().map(|()| None),
        Work::Run { layers, copy, job, capture } => root::mount(layers, copy.as_deref())
            .and_then(|copy| run(&order, layers.len(), copy, job, capture.as_deref())),
    };
    // Only this namespace's root may be able to. What stays is swept by a later run.
    if std::process::id() == helper {
        root::unmount();
        std::fs::remove_dir_all(area).ok();
    }
    result
}

fn conclude(folder: &Path, is_kept: bool) -> Result<Option<u8>> {
    is_kept.then(|| folders::record(folder)).transpose().map(|_| None)
}

fn replace(folder: &Path, new: &Path) -> Result<()> {
    if folder.exists() {
        fs_err::rename(folder, "replaced")?;
    }
    Ok(fs_err::rename(new, folder)?)
}

fn run(
    order: &Order,
    layer_count: usize,
    copy: Option<CopiedRoot>,
    job: &Job,
    capture: Option<&(Capture, PathBuf)>,
) -> Result<Option<u8>> {
    let renewed = Renewed::give(&job.renewed)?;
    let code = run_to_its_end(order, job)?;
    if let (Some(0), Some((capture, output))) = (code, capture) {
        let touched = copy.map(|copy| copy.compare(root::UPPER.as_ref(), root::BEFORE.as_ref())).transpose()?;
        renewed.take_back()?;
        capture::write(layer_count, capture, output).context("cannot collect the changed files")?;
        touched.map(Touched::remove).transpose()?;
    }
    Ok(code)
}

/// Afterwards none of its processes is left.
fn run_to_its_end(order: &Order, job: &Job) -> Result<Option<u8>> {
    let has_namespace = processes::can_have_a_namespace()?;
    if has_namespace {
        unshare(UnshareFlags::NEWPID)?
    } else {
        processes::adopt_orphans()?
    }
    let (line, own_end) = std::io::pipe()?;
    if order.attached {
        signals::hold();
    }
    let Some(child) = fork()? else {
        drop(own_end);
        let code = init::run(job, &order.ids, order.attached, (!has_namespace).then_some(line))?;
        std::process::exit(code.into());
    };
    if order.attached {
        signals::forward_sent(child.as_raw_pid());
    }
    let is_in_time = job.timeout.map_or(Ok(true), |timeout| ends_within(child, timeout))?;
    if !is_in_time {
        process::kill_process(child, Signal::KILL)?;
    }
    let code = wait_for(child)?;
    if !has_namespace {
        processes::end_all();
    }
    Ok(is_in_time.then_some(code))
}

fn ends_within(child: Pid, timeout: Duration) -> Result<bool> {
    let (handle, deadline) = (process::pidfd_open(child, PidfdFlags::empty())?, Instant::now() + timeout);
    let ready = rustix::io::retry_on_intr(|| {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        rustix::event::poll(&mut [PollFd::new(&handle, PollFlags::IN)], left.as_ref())
    })?;
    Ok(ready > 0)
}

fn set_limits(job: &Job, say_so: bool) -> Result<()> {
    for (resource, limit) in &job.limits {
        let kind = resource.kind();
        let soft = job.soft_limits.get(resource);
        if process::setrlimit(kind, Rlimit { current: *soft.unwrap_or(limit), maximum: *limit }).is_err() {
            let hard = process::getrlimit(kind).maximum;
            let current = soft.copied().flatten().filter(|soft| hard.is_none_or(|hard| *soft < hard)).or(hard);
            process::setrlimit(kind, Rlimit { current, maximum: hard })?;
            if say_so || soft.is_some() {
                let name = resource.name();
                eprintln!(
                    "warning: {name} stays at this machine's hard limit of {}; raise it in /etc/security/limits.conf",
                    hard.unwrap_or(u64::MAX)
                );
            }
        }
    }
    Ok(())
}
