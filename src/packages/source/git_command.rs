//! Starts git.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::platform::child;
use crate::report::Problem;
use crate::text;

/// git in `folder`, with the user's credentials, and deaf to a repository that mlimg runs in.
pub fn git(folder: &Path) -> Command {
    let mut command = child::tied("git");
    for name in ["DIR", "WORK_TREE", "INDEX_FILE", "OBJECT_DIRECTORY", "COMMON_DIR", "NAMESPACE", "DEFAULT_HASH"] {
        command.env_remove(format!("GIT_{name}"));
    }
    command.current_dir(folder).env("GIT_CEILING_DIRECTORIES", folder.parent().unwrap_or(folder));
    command.env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C").stdin(Stdio::null());
    command
}

/// Standard output, of a command that must succeed.
pub fn run(command: &mut Command) -> Result<Vec<u8>> {
    let output =
        command.output().map_err(|error| Problem::machine(format!("cannot run git: {error}")).hint("install git"))?;
    ensure!(output.status.success(), "git says:\n{}", text::tail(&String::from_utf8_lossy(&output.stderr), 8));
    Ok(output.stdout)
}
