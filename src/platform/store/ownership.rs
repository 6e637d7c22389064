//! Where the store's files are, and which names are its own. The folder that it is given may be in other use.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Digest;
use crate::platform::files;

const TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";
const FOLDERS: [&str; 8] = ["blobs", "partial", "memo", "unpacked", "tools", "logs", "caches", "tmp"];
/// Starts the name of a process's temporary folder.
pub const SCRATCH: &str = ".mlimg-";

/// Makes a store in `folder`, or in a folder of its own inside if that has other files, and says which.
pub fn settle_in(folder: &Path) -> Result<PathBuf> {
    fs_err::create_dir_all(folder)?;
    // Another process must not take a store that is half made for someone's files.
    let turn = fs_err::File::open(folder)?.into_file();
    turn.lock()?;
    let is_store = FOLDERS[..4].iter().all(|name| folder.join(name).is_dir())
        || std::fs::read(folder.join("CACHEDIR.TAG")).is_ok_and(|tag| tag == TAG.as_bytes());
    let root = if is_store || files::list(folder).is_empty() { folder.to_owned() } else { folder.join("mlimg-store") };
    fs_err::create_dir_all(&root)?;
    // Backups skip a folder that is so marked, and so does a `[[copy]]` of a project that holds the store.
    if !root.join("CACHEDIR.TAG").exists() {
        fs_err::write(root.join("CACHEDIR.TAG"), TAG)?;
    }
    for name in FOLDERS {
        // Private: unpacked layers hold set-user-ID programs, and blobs may be licensed.
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(root.join(name))?;
    }
    Ok(fs_err::canonicalize(root)?)
}

/// Whether mlimg would give this name to something in that folder of the store.
pub fn is_own(folder: &str, name: &str) -> bool {
    let is_hash = |text: &str| text.parse::<Digest>().is_ok_and(|digest| digest.hex() == text);
    let (first, rest) = name.split_once('-').unwrap_or((name, ""));
    match folder {
        "blobs" | "partial" => is_hash(name),
        "memo" => is_hash(rest),
        "unpacked" | "tools" => is_hash(first) || (first == "files" && is_hash(rest.trim_end_matches(".sums"))),
        "logs" => name.ends_with(".mlimg.log"),
        "caches" => name.ends_with(".mlimg"),
        _ => name.starts_with(SCRATCH),
    }
}
