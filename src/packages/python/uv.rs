//! Runs uv as a solver. It sees only the index that mlimg serves it, and builds nothing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Once, OnceLock};

use anyhow::{Context, Result, bail};

use super::{ExtraName, PackageName, Version};
use crate::platform::child;
use crate::platform::store::{Digest, Store};
use crate::report::{Problem, progress::Task};
use crate::text;

/// The version that resolves, so that a lock does not depend on the machine. `pyproject.toml` has it too.
const PINNED: &str = "0.13.15";
/// The oldest that may stand in where that cannot be had.
const OLDEST: [u64; 2] = [0, 9];

/// Requirements, one to a string.
#[derive(Default, Clone)]
pub struct Question {
    pub wanted: Vec<String>,
    pub constraints: Vec<String>,
    pub preferred: BTreeMap<PackageName, Version>,
    pub prereleases: bool,
}

pub enum Answer {
    Versions(BTreeMap<PackageName, Version>),
    /// uv's account of why there are none.
    Conflict(String),
}

pub fn solve(store: &Store, index: &str, question: &Question) -> Result<Answer> {
    let folder = store.temporary_folder()?;
    let preferred: Vec<_> = question.preferred.iter().map(|(name, version)| format!("{name}=={version}")).collect();
    // uv takes the pins in its output file as preferences.
    for (name, lines) in
        [("wanted.in", &question.wanted), ("constraints.in", &question.constraints), ("pins.txt", &preferred)]
    {
        fs_err::write(folder.path().join(name), lines.join("\n"))?;
    }
    // It gets another PATH, by which it must not be looked up.
    let mut command = child::tied(which::which(program(store)?).context("cannot run uv")?);
    command.args(["pip", "compile", "wanted.in", "-c", "constraints.in", "-o", "pins.txt"]);
    command.args([
        "--no-config",
        "--no-cache",
        "--no-build",
        "--no-header",
        "--no-annotate",
        "--quiet",
        "--color",
        "never",
    ]);
    if question.prereleases {
        command.arg("--prerelease=allow");
    }
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UV_")) {
        command.env_remove(name);
    }
    // One request may have mlimg download a whole wheel first.
    command.envs([("UV_DEFAULT_INDEX", index), ("UV_HTTP_TIMEOUT", "3600"), ("UV_NO_WRAP", "1")]);
    command.envs([("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")]);
    // uv starts some Python, though the answer depends on none. The system's starts sooner than a version manager's.
    let mut folders = std::ffi::OsString::from("/usr/bin:");
    folders.push(std::env::var_os("PATH").unwrap_or_default());
    command.env("PATH", folders);
    let output = command.current_dir(folder.path()).stdin(Stdio::null()).output().context("cannot run uv")?;
    let complaint = String::from_utf8_lossy(&output.stderr).replace(index, "the index");
    if let Some((_, reason)) = complaint.split_once("No solution found when resolving dependencies") {
        let reason = reason.find("Because").map_or(reason, |start| &reason[start..]);
        // uv's hints are about its own flags.
        return Ok(Answer::Conflict(reason.split("hint:").next().unwrap_or_default().trim().to_owned()));
    }
    if !output.status.success() {
        bail!("uv failed:\n{}", text::tail(&complaint, 15));
    }
    let pins = fs_err::read_to_string(folder.path().join("pins.txt"))?;
    let pin = |line: &str| {
        let (name, version) = line.split_once("==").with_context(|| format!("cannot understand uv's `{line}`"))?;
        Ok((name.parse()?, version.trim().parse()?))
    };
    Ok(Answer::Versions(pins.lines().filter(|line| !line.trim().is_empty()).map(pin).collect::<Result<_>>()?))
}

/// What the `uv.lock` of the project in `folder` has for it, as lines of requirements.
pub fn export(store: &Store, folder: &Path, extras: &[ExtraName], groups: &[ExtraName]) -> Result<String> {
    let mut command = child::tied(program(store)?);
    command.args(["export", "--frozen", "--offline", "--no-cache", "--no-hashes", "--no-annotate", "--no-header"]);
    command
        .args(extras.iter().map(|name| format!("--extra={name}")))
        .args(groups.iter().map(|name| format!("--group={name}")));
    command
        .args(["--no-default-groups", "--no-config", "--no-emit-project", "--project"])
        .arg(fs_err::canonicalize(folder)?);
    let output = command.current_dir(store.neutral_folder()).stdin(Stdio::null()).output().context("cannot run uv")?;
    if !output.status.success() {
        let said = text::tail(&String::from_utf8_lossy(&output.stderr), 5);
        bail!(
            Problem::usage(format!("uv cannot read the uv.lock in {}:\n{said}", folder.display()))
                .hint("run `uv lock`")
        );
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// The index in uv's configuration, or its built-in one.
pub fn default_index(store: &Store) -> Result<String> {
    index_of(store, child::tied(program(store)?))
}

/// Its built-in one.
pub fn public_index(store: &Store) -> Result<String> {
    let mut command = child::tied(program(store)?);
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).arg("--no-config");
    index_of(store, command)
}

fn index_of(store: &Store, mut command: std::process::Command) -> Result<String> {
    command.args(["pip", "compile", "-", "--emit-index-url", "--offline", "--no-header", "--no-cache"]);
    let output = command.current_dir(store.neutral_folder()).stdin(Stdio::null()).output().context("cannot run uv")?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let index = listing.lines().find_map(|line| line.strip_prefix("--index-url ")).ok_or_else(|| {
        Problem::machine(format!(
            "uv names no default index:\n{}",
            text::tail(&String::from_utf8_lossy(&output.stderr), 5)
        ))
        .hint("uv needs a Python on this machine; or set `index` in mlimg's settings")
    })?;
    Ok(index.to_owned())
}

static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// Makes `program` the uv of this process.
pub fn choose(program: &Path) {
    PROGRAM.get_or_init(|| program.to_owned());
}

fn program(store: &Store) -> Result<PathBuf> {
    static SAID: Once = Once::new();
    let found = PROGRAM.get().cloned().map_or_else(|| find(store), Ok)?;
    SAID.call_once(|| {
        tracing::debug!(
            "using uv {}, at {}",
            version_of(store, &found).map_or("of no version".into(), |version| version.to_string()),
            found.display()
        )
    });
    Ok(PROGRAM.get_or_init(|| found).clone())
}

fn find(store: &Store) -> Result<PathBuf> {
    // mlimg's wheel depends on uv's, which pipx and uvx keep off PATH.
    let places = std::env::current_exe().map(|own| own.with_file_name("uv")).into_iter().chain(["uv".into()]);
    let present: Vec<_> = places.filter_map(|uv| Some((version_of(store, &uv)?, uv))).collect();
    if let Some((_, uv)) = present.iter().find(|(version, _)| version.to_string() == PINNED) {
        return Ok(uv.clone());
    }
    let other = present.iter().find(|(version, _)| *version >= Version::new(OLDEST));
    let install = |folder: &Path| install(store, other.map(|(_, uv)| uv.as_path()), &folder.join("uv"));
    match (store.folder_for("tools", &Digest::of(PINNED), install), other) {
        (Ok(folder), _) => Ok(folder.join("uv")),
        (Err(_), Some((version, uv))) => {
            tracing::warn!(
                "uv {PINNED} cannot be installed, so uv {version} resolves, and may choose other versions; `uv` in mlimg's settings accepts that"
            );
            Ok(uv.clone())
        }
        (Err(error), None) => Err(error),
    }
}

/// A version manager's shim may pick another uv in another folder, so this asks in the store.
fn version_of(store: &Store, uv: &Path) -> Option<Version> {
    let output = Command::new(uv).arg("--version").current_dir(store.neutral_folder()).output().ok()?;
    String::from_utf8(output.stdout).ok()?.split_whitespace().nth(1)?.parse().ok()
}

/// By pip, or else by the `other` uv.
fn install(store: &Store, other: Option<&Path>, destination: &Path) -> Result<()> {
    // Where the first release put it.
    if std::fs::copy(store.folder("tools").join(format!("uv-{PINNED}")), destination).is_ok() {
        return Ok(());
    }
    let _task = Task::start(&format!("Installing uv {PINNED} into the store"), None);
    let (folder, mut reason) = (store.temporary_folder()?, String::new());
    let by_pip = (Path::new("python3"), &["-m", "pip", "install", "--no-user"][..]);
    for (program, start) in [by_pip].into_iter().chain(other.map(|uv| (uv, &["pip", "install"][..]))) {
        let mut command = child::tied(program);
        command.args(start).args(["--quiet", "--no-deps", "--only-binary=:all:", &format!("uv=={PINNED}"), "--target"]);
        let output = command.arg(folder.path()).current_dir(store.neutral_folder()).stdin(Stdio::null()).output();
        if std::fs::rename(folder.path().join("bin/uv"), destination).is_ok() {
            return Ok(());
        }
        reason += &output
            .map_or_else(|error| error.to_string(), |output| String::from_utf8_lossy(&output.stderr).into_owned());
    }
    let problem = Problem::machine(format!("uv is needed, and pip could not install it:\n{}", text::tail(&reason, 5)));
    bail!(problem.hint(format!("install `python3-pip`, or put uv {PINNED} on PATH")))
}
