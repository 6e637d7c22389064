//! An image as one squashfs file. mksquashfs writes it from a tar of the merged layers, so nothing is unpacked.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tar::{Builder, EntryType};

use super::enroot;
use super::flat::{Sorted, header};
use crate::format::EPOCH;
use crate::machine::Machine;
use crate::oci::image::Image;
use crate::oci::layer::Tree;
use crate::platform::{child, files};
use crate::report::Problem;
use crate::text;

/// The default level of 15 takes ten times as long, and gains little on libraries and weights.
const OPTIONS: &str = "-tar -noappend -all-root -root-mode 755 -comp zstd -Xcompression-level 3 -noI -mem 128M \
    -exit-on-error -quiet -no-progress";

pub fn program() -> Result<PathBuf> {
    which::which("mksquashfs").map_err(|_| {
        Problem::machine("a squashfs is written by mksquashfs, which is not here")
            .hint("install squashfs-tools 4.5.1 or later")
            .into()
    })
}

/// `origin` names the image in a comment.
pub fn write(machine: &Machine, image: &Image, origin: &str, path: &Path) -> Result<()> {
    let (store, time) = (machine.store, EPOCH.to_string());
    store.gather(image.layers.iter().map(|layer| layer.blob))?;
    let tree = Tree::of(store, &image.layers, machine.workers)?;
    files::write_atomically(path, |file| {
        let said = store.temporary_file()?;
        let mut command = child::tied(program()?);
        command.args(["-", &format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())]);
        command.args(OPTIONS.split_whitespace()).args(["-mkfs-time", &time]);
        command.env_remove("SOURCE_DATE_EPOCH").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(said.reopen()?);
        let mut writer = command.spawn()?;
        let input = BufWriter::with_capacity(1 << 17, writer.stdin.take().context("mksquashfs has no input")?);
        let (merged, status) = (merge(machine, image, origin, tree, input), writer.wait()?);
        let is_cut_off = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
        };
        if !status.success() && merged.as_ref().err().is_none_or(is_cut_off) {
            let said = fs_err::read(said.path())?;
            let first = text::join(String::from_utf8_lossy(&said).lines().take(3), "\n");
            bail!(
                Problem::machine(format!("mksquashfs failed ({status}):\n{first}"))
                    .hint("it must be 4.5.1 or later, with zstd")
            );
        }
        merged.and_then(|()| set_time_of_root(file))
    })
}

/// mksquashfs 4.5 gives it the present time, whatever `-root-time` says. `-noI` leaves it open to be set here.
fn set_time_of_root(file: &File) -> Result<()> {
    const BLOCK: u64 = 8192;
    let field = |offset| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, offset).map(|()| u64::from_le_bytes(bytes))
    };
    let (root, inodes) = (field(32)?, field(64)?);
    for (byte, place) in u32::try_from(EPOCH)?.to_le_bytes().into_iter().zip((root & 0xFFFF) + 8..) {
        // Each block of inodes starts with its length, in two bytes.
        file.write_all_at(&[byte], inodes + (root >> 16) + place + 2 * (1 + place / BLOCK))?;
    }
    Ok(())
}

/// All folders come first. The rest is in the layers' order, so that each is read once.
fn merge(machine: &Machine, image: &Image, origin: &str, mut tree: Tree, output: impl Write) -> Result<()> {
    let added = enroot::files(image, origin)?.map(|(path, mode, text)| anyhow::Ok((tree.place(path)?, mode, text)));
    let added = added.into_iter().collect::<Result<Vec<_>>>()?;
    added.iter().for_each(|(path, ..)| tree.remove(path));
    let mut tar = Builder::new(output);
    let sorted = Sorted::of(&tree);
    let mut folders = BTreeMap::from_iter(sorted.folders.iter().map(|(path, node)| (path.clone(), node.mode)));
    // It cannot be written to, so what is mounted or entered must be there.
    let volumes: BTreeMap<String, serde_json::Value> = image.setting("Volumes");
    let workdir: String = image.setting("WorkingDir");
    let needed = ["dev", "proc", "sys", "tmp", "etc", ".singularity.d/env", &workdir];
    for folder in needed.into_iter().chain(volumes.keys().map(String::as_str)) {
        for path in Path::new(&tree.resolve(folder)?).ancestors().filter_map(Path::to_str) {
            if tree.get(path).is_none() {
                folders.insert(path.to_owned(), if path == "tmp" { 0o1777 } else { 0o755 });
            }
        }
    }
    for (path, mode) in folders {
        tar.append_data(&mut header(EntryType::Directory, mode, 0, EPOCH), path, io::empty())?;
    }
    for (path, mode, text) in added {
        tar.append_data(&mut header(EntryType::Regular, mode, text.len() as u64, EPOCH), path, text.as_bytes())?;
    }
    sorted.append_others(machine, &image.layers, Path::new(""), &mut tar)?;
    Ok(tar.into_inner()?.flush()?)
}
