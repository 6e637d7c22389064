//! Removes large folders while the build goes on. That takes seconds, most of them waiting for the disk.

use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use anyhow::Result;

use super::Sandbox;
use super::helper::Work;
use crate::platform::held;

pub struct Ongoing {
    folder: PathBuf,
    thread: JoinHandle<()>,
}

impl Sandbox<'_> {
    /// Its files may belong to subordinate IDs.
    pub fn remove(&self, folder: PathBuf) -> Result<()> {
        if std::fs::remove_dir_all(&folder).is_err() {
            self.order(Work::Remove { folder }, Self::silent())?;
        }
        Ok(())
    }

    /// `folder` is in this process's part of the store, and is gone from its place at once.
    pub fn remove_soon(&self, folder: &Path) -> Result<()> {
        let aside = self.store.temporary_folder()?.keep();
        // With subordinate IDs, only a helper may be allowed to.
        if std::fs::rename(folder, &aside).is_err() {
            return self.remove(folder.to_owned());
        }
        let doomed = aside.clone();
        let thread = std::thread::spawn(move || drop(std::fs::remove_dir_all(doomed)));
        held(&self.removals).push(Ongoing { folder: aside, thread });
        Ok(())
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        for root in std::mem::take(&mut *held(&self.idle_roots)) {
            self.remove(root).ok();
        }
        let removals = std::mem::take(&mut *held(&self.removals));
        for Ongoing { folder, thread } in removals {
            thread.join().ok();
            if folder.exists() {
                // What stays is swept by a later run.
                self.remove(folder).ok();
            }
        }
    }
}
