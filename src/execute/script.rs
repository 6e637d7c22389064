//! Runs the commands of a step or a source build: its log, its results, and what a failure says.

use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::format::Format;
use crate::inputs::record::Secrets;
use crate::machine::Machine;
use crate::machine::sandbox::{Capture, INPUTS, Job, Sandbox};
use crate::oci::layer::Layer;
use crate::packages::python::{Pin, repack};
use crate::platform::files;
use crate::report::{Problem, progress::Task};
use crate::text;

/// What curl, git, pip, apt and the C library say when there is no network.
const NO_NETWORK: &[&str] = &[
    "temporary failure in name resolution",
    "temporary failure resolving",
    "could not resolve",
    "couldn't resolve",
    "unable to resolve host",
    "name or service not known",
    "network is unreachable",
    "failed to establish a new connection",
];

/// In the message of a failure, this comes before the end of the log.
pub const LAST_LINES: &str = "Its last lines:";

#[derive(Default)]
pub struct Script<'a> {
    /// As a message names it, such as `the step wheel`.
    pub title: String,
    /// Its target and its stage, which start each line of its output.
    pub marks: [Option<&'a str>; 2],
    /// The name of its log.
    pub slug: String,
    pub run: String,
    /// Whether the job's own command does the work, and `run` is only for messages.
    pub is_direct: bool,
    /// Files to put in [`INPUTS`], by name.
    pub files: &'a [(&'a str, &'a str)],
    pub wheels: &'a [String],
    pub outputs: &'a [String],
    pub capture: Option<Capture>,
    /// Whether its output is shown without `--verbose`.
    pub is_shown: bool,
    /// What its log and the screen must not show.
    pub secrets: Option<&'a Secrets>,
    /// Words in the log, in lower case, and what to advise for any of them.
    pub known_causes: &'a [(&'a [&'a str], String)],
    /// What to advise when it fails for no known reason.
    pub hint: String,
}

pub struct Results {
    folder: TempDir,
    pub layer: Option<Layer>,
}

impl Results {
    /// A file that the script left in [`INPUTS`]. A link there could lead to any file of the host.
    pub fn open(&self, name: &str) -> Result<File> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(self.folder.path().join(name));
        let file = file.with_context(|| format!("cannot read its {name}"))?;
        ensure!(file.metadata()?.is_file(), "its {name} is not a file");
        Ok(file)
    }

    pub fn wheels(&self, machine: &Machine) -> Result<Vec<Pin>> {
        let paths = files::list(self.folder.path());
        let names = paths.iter().filter_map(|path| path.file_name()?.to_str()).filter(|name| name.ends_with(".whl"));
        names.map(|name| repack(machine.store, name, self.open(name)?)).collect()
    }
}

impl Script<'_> {
    pub fn run(&self, machine: &Machine, format: Format, layers: &[Layer], job: &Job) -> Result<Results> {
        let (folder, log) = (machine.store.temporary_folder()?, machine.store.log(&self.slug));
        let list = |globs: &[String]| globs.iter().map(|glob| format!("{glob}\0")).collect::<String>();
        let (wheels, outputs) = (list(self.wheels), list(self.outputs));
        let own = [
            ("run", self.run.as_str()),
            ("wheels", &wheels),
            ("outputs", &outputs),
            ("log", ""),
            ("script.sh", format.step_script),
        ];
        own.iter()
            .chain(self.files)
            .try_for_each(|(name, content)| fs_err::write(folder.path().join(name), content))?;
        std::fs::remove_file(&log).ok();
        let kept_log = fs_err::File::create(&log)?;
        let output = folder.path().join("log");

        // The job's user may not be root.
        for path in files::list(folder.path()).iter().map(PathBuf::as_path).chain([folder.path()]) {
            fs_err::set_permissions(path, Permissions::from_mode(0o777))?;
        }
        let mut job = job.clone().with_inputs(folder.path(), true);
        if !self.is_direct {
            job = job.running(
                ["/bin/bash", &format!("{INPUTS}/script.sh"), INPUTS]
                    .into_iter()
                    .chain(machine.grants.debug_shell.then_some("debug")),
            );
        } else if machine.grants.debug_shell {
            let shell =
                format!(r#""$@" </dev/null >>{INPUTS}/log 2>&1 || {{ code=$?; PS1='(debug) ' sh -i; exit $code; }}"#);
            job.command.splice(..0, ["/bin/sh", "-c", &shell, "sh"].map(str::to_owned));
        }
        job.timeout.take_if(|_| machine.grants.debug_shell);
        let to_log = || File::options().append(true).open(&output).map(Stdio::from);
        let streams = if self.is_direct { Some([Stdio::null(), to_log()?, to_log()?]) } else { Sandbox::silent() };
        machine.sandbox.unpack(layers)?;
        let label = format!("Running {}", self.title);
        // A spinner would draw over the shell.
        let task = if machine.grants.debug_shell {
            tracing::info!("{label}");
            None
        } else {
            Some(Task::start(&label, None))
        };
        let (written, has_ended) = (File::open(&output)?, AtomicBool::new(false));
        let (code, layer) = std::thread::scope(|scope| {
            scope.spawn(|| self.follow(written, kept_log, &has_ended));
            let outcome = machine.sandbox.run(
                layers,
                &job,
                self.capture.clone(),
                streams.filter(|_| !machine.grants.debug_shell),
            );
            has_ended.store(true, Ordering::Release);
            outcome
        })?;
        drop(task);
        if code != Some(0) {
            bail!(self.failure(code, &job, log)?);
        }
        Ok(Results { folder, layer })
    }

    /// Copies what the job writes into `kept`, and shows it.
    fn follow(&self, log: File, mut kept: impl Write, has_ended: &AtomicBool) {
        const LONGEST_LINE: usize = 1 << 16;
        let (mut log, mut line) = (BufReader::new(log), Vec::new());
        loop {
            let is_all_there = has_ended.load(Ordering::Acquire);
            let count = log.by_ref().take(LONGEST_LINE as u64).read_until(b'\n', &mut line).unwrap_or(0);
            if line.ends_with(b"\n") || line.len() >= LONGEST_LINE || (is_all_there && !line.is_empty()) {
                let text = String::from_utf8_lossy(&line);
                let text = self.secrets.map_or_else(|| text.to_string(), |secrets| secrets.hide(&text));
                // On a full disk, the job itself fails with the better message.
                kept.write_all(text.as_bytes()).ok();
                // Of a progress bar, only its last state.
                let text = text.trim_end().rsplit('\r').next().unwrap_or_default();
                let mark = text::join(self.marks.into_iter().flatten().chain(["|"]), " ");
                if self.is_shown {
                    tracing::info!("  {mark} {text}")
                } else {
                    tracing::debug!("  {mark} {text}")
                }
                line.clear();
            } else if is_all_there {
                return;
            } else if count == 0 {
                std::thread::sleep(Duration::from_millis(40));
            }
        }
    }

    fn failure(&self, code: Option<u8>, job: &Job, log: PathBuf) -> Result<Problem> {
        let end = end_of(&log)?;
        let how = code.map_or_else(
            || format!("ran out of time after {} s", job.timeout.unwrap_or_default().as_secs()),
            |code| format!("failed with exit code {code}"),
        );
        let command = if self.is_shown { format!("\nIt ran:\n{}", text::tail(&self.run, 12)) } else { String::new() };
        let message = format!(
            "{} {how}{command}\n{LAST_LINES}\n{}\nIts log is {}",
            self.title,
            text::tail(&end, 20),
            log.display()
        );
        let end = end.to_lowercase();
        let cause = if code.is_none() {
            "raise its `timeout`"
        } else if let Some((_, hint)) =
            self.known_causes.iter().find(|(signs, _)| signs.iter().any(|words| end.contains(words)))
        {
            hint
        } else if job.port.is_some()
            && end.contains("refused")
            && ["127.0.0.1", "localhost"].iter().any(|host| end.contains(host))
        {
            "127.0.0.1 is the step's own; for a server on this machine, name it under [mirrors], or add --network host"
        } else if job.port.is_some() && NO_NETWORK.iter().any(|words| end.contains(words)) {
            "only HTTP and HTTPS are recorded, over IPv4 and through the step's own name server"
        } else if NO_NETWORK.iter().any(|words| end.contains(words)) {
            "it tried to reach the network, which a build never has: give it `network = \"record\"`, or make what it downloads a [source.NAME], or one of its `apt` or `pip` tools"
        } else if code == Some(137) || end.contains("killed signal terminated program") {
            "it was killed, most likely for lack of memory: lower --jobs, which it gets as $MLIMG_JOBS"
        } else {
            &self.hint
        };
        Ok(Problem::failed(message).hint(format!("{cause}\n`mlimg build --debug-shell` opens a shell where it stops")))
    }
}

fn end_of(log: &Path) -> Result<String> {
    let (mut file, mut bytes) = (fs_err::File::open(log)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(1 << 18)))?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
