//! Whether the files of an image have changed since it was built from this folder.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::locked::{Locked, WholeLock};
use super::projects::{self, Locking, Wish};
use crate::format::Format;
use crate::frontend::dockerfile::{Dockerfile, Flags};
use crate::inputs::transfer::Transfer;
use crate::machine::Machine;
use crate::oci::image::Platform;
use crate::platform::store::{Digest, key};
use crate::report::Problem;

key! {
    struct InputsOf: "inputs" => Inputs { image: Digest, folder: String }
}

#[derive(Serialize, Deserialize)]
enum Inputs {
    Manifest { file: PathBuf, platform: Option<Platform>, state: Digest },
    Dockerfile { file: PathBuf, text: Digest, folder: PathBuf, copies: Vec<Transfer> },
}

fn key(image: Digest) -> Result<InputsOf> {
    Ok(InputsOf { image, folder: std::env::current_dir()?.to_string_lossy().into_owned() })
}

fn state_of(whole: &WholeLock) -> Result<Digest> {
    let mut lock = whole.lock.clone();
    lock.pin_local_files(&whole.folder)?;
    Digest::of_value(&lock.portable())
}

/// `named` is the file that the user has named.
pub fn note(machine: &Machine, image: Digest, locked: &Locked, named: &Path, flags: &Flags) -> Result<()> {
    let inputs = match locked {
        Locked::Whole(whole) => {
            Inputs::Manifest { file: named.into(), platform: flags.platform, state: state_of(whole)? }
        }
        Locked::Dockerfile(pinned) => Inputs::Dockerfile {
            file: pinned.dockerfile.path.clone(),
            text: Digest::of(&pinned.dockerfile.text),
            folder: pinned.folder.clone(),
            copies: pinned.evaluated.clone().local_transfers().map(|(_, transfer)| transfer.clone()).collect(),
        },
    };
    // A path that is not UTF-8 cannot be noted, and a build must not fail for the sake of a later hint.
    if serde_json::to_vec(&inputs).is_err() {
        return Ok(());
    }
    machine.store.remember(&key(image)?, &inputs)
}

/// The file to build again, if that would give another image. What cannot be told is no reason.
pub fn to_build_again(machine: &Machine, image: Digest) -> Option<PathBuf> {
    match machine.store.recall(&key(image).ok()?)? {
        Inputs::Manifest { file, platform, state } => {
            let flags = Flags { platform, ..Flags::default() };
            let has_changed = match projects::find(machine, &file, Locking::Never, Wish::AsBefore(&flags)) {
                Ok(Locked::Whole(whole)) => state_of(&whole).ok()? != state,
                Ok(Locked::Dockerfile(_)) => true,
                Err(error) => Problem::of(&error).is_stale,
            };
            has_changed.then_some(file)
        }
        Inputs::Dockerfile { file, text, folder, copies } => {
            let has_changed = |copy: &Transfer| {
                let mut now = Transfer { pack: None, ..copy.clone() };
                now.complete(&folder, Format::NEWEST).is_err() || now.pack != copy.pack
            };
            (Digest::of(Dockerfile::read(&file).ok()?.text) != text || copies.iter().any(has_changed)).then_some(file)
        }
    }
}
