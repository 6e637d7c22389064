//! Applies a patch with `git apply`, to just the files that it touches.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Files;
use super::git_command::{git, run};
use super::local::read_without;
use crate::platform::store::{Digest, Store};

pub fn apply(store: &Store, mut files: Files, patch: &Digest) -> Result<Files> {
    let folder = store.temporary_folder()?;
    let git_apply = |options: &[&str]| {
        let mut command = git(folder.path());
        // Settings such as `apply.whitespace` and `core.autocrlf` would change the result.
        command.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_CONFIG_COUNT", "0")]);
        command.env_remove("GIT_CONFIG_PARAMETERS").env("GIT_ATTR_NOSYSTEM", "1");
        run(command
            .args(["-c", "core.attributesFile=/dev/null", "apply"])
            .args(options)
            .arg(store.checked_path(patch)?))
    };
    // In reverse, a renamed file is listed by its old name.
    let listing = [git_apply(&["--numstat", "-z"])?, git_apply(&["--numstat", "-z", "--reverse"])?].concat();
    let listing = String::from_utf8(listing)?;
    let touched: BTreeSet<_> = listing.split('\0').filter_map(|line| line.splitn(3, '\t').nth(2)).collect();
    let before = Files(touched.iter().filter_map(|path| files.0.remove_entry(*path)).collect());
    before.write(store, folder.path(), "".as_ref())?;
    git_apply(&["--whitespace=nowarn"])?;
    files.0.append(&mut read_without(folder.path(), |_, _, _| Ok(false))?.keep(store)?.0);
    files.checked()
}
