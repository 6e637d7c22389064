//! The modes that git has for the files of a work tree. They are the same in every clone, whatever its umask.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::git_command::{git, run};
use super::history::Repository;

#[derive(Default)]
pub struct Tracked {
    /// The files, and the folders that lead to them. Each says whether the index has it as a program.
    paths: HashMap<PathBuf, bool>,
    /// Whether git takes the file system's word for that.
    trusts_modes: bool,
}

impl Tracked {
    /// `folder` has no links. Outside a work tree, nothing is tracked.
    pub fn below(folder: &Path) -> Result<Self> {
        let Some(Repository { top, place }) = Repository::around(folder) else { return Ok(Self::default()) };
        // CI often checks out as one user and builds as another. With no monitor, these commands run no program of the
        // repository's.
        let ask = |arguments: &[&str]| {
            let mut command = git(&top);
            command.args(["-c", "safe.directory=*", "-c", "core.fsmonitor=", "--literal-pathspecs"]).args(arguments);
            command
        };
        let failed = || format!("cannot ask git for the modes of the files in {}", folder.display());
        let mut listing = ask(&["ls-files", "-z", "--stage", "--recurse-submodules", "--"]);
        let listed = run(listing.arg(Path::new(".").join(&place))).with_context(failed)?;
        let setting = run(&mut ask(&["config", "--type=bool", "--default=true", "core.fileMode"]));
        let trusts_modes = setting.with_context(failed)?.starts_with(b"true");

        let mut paths = HashMap::new();
        for record in listed.split(|byte| *byte == 0) {
            let Some(tab) = record.iter().position(|byte| *byte == b'\t') else { continue };
            let Ok(path) = Path::new(OsStr::from_bytes(&record[tab + 1..])).strip_prefix(&place) else { continue };
            paths.extend(path.ancestors().skip(1).map(|folder| (folder.to_owned(), true)));
            paths.insert(path.to_owned(), record.starts_with(b"100755"));
        }
        Ok(Self { paths, trusts_modes })
    }

    /// The mode of a file or folder that has `on_disk`.
    pub fn mode_of(&self, path: &Path, on_disk: u32) -> u32 {
        let Some(is_program_in_index) = self.paths.get(path) else { return on_disk };
        let is_program = if self.trusts_modes { on_disk & 0o100 != 0 } else { *is_program_in_index };
        if is_program { 0o755 } else { 0o644 }
    }
}
