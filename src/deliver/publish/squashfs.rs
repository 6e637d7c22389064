//! An image as one squashfs file. mksquashfs writes it from a tar of the merged layers, so nothing is unpacked.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tar::{Builder, EntryType, Header};

use super::enroot;
use crate::format::EPOCH;
use crate::machine::Machine;
use crate::oci::image::Image;
use crate::oci::layer::is_portable_xattr;
use crate::oci::layer::{Node, Shape, TarEntry, Tree, each_listed};
use crate::platform::{child, files};
use crate::report::{Problem, progress::Task};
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

fn header(kind: EntryType, mode: u32, size: u64, time: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(time);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// The paths of each entry that still shows, by its origin.
type Showing = BTreeMap<(u32, u32), Vec<String>>;

fn sort_out(node: &Node, path: &str, folders: &mut BTreeMap<String, u32>, others: &mut Showing) {
    for (name, child) in &node.children {
        let path = format!("{path}{name}");
        if child.shape == Shape::Folder {
            sort_out(child, &format!("{path}/"), folders, others);
            folders.insert(path, child.mode);
        } else {
            others.entry(child.origin).or_default().push(path);
        }
    }
}

/// All folders come first. The rest is in the layers' order, so that each is read once.
fn merge(machine: &Machine, image: &Image, origin: &str, mut tree: Tree, output: impl Write) -> Result<()> {
    let added = enroot::files(image, origin)?.map(|(path, mode, text)| anyhow::Ok((tree.place(path)?, mode, text)));
    let added = added.into_iter().collect::<Result<Vec<_>>>()?;
    added.iter().for_each(|(path, ..)| tree.remove(path));
    let (mut tar, mut folders, mut showing) = (Builder::new(output), BTreeMap::new(), Showing::new());
    tree.get("").into_iter().for_each(|root| sort_out(root, "", &mut folders, &mut showing));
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
    let task = Task::start("Writing the squashfs", Some(image.layers.iter().map(|layer| layer.blob.size).sum()));
    for (number, layer) in (0..).zip(&image.layers) {
        let mut position = 0;
        each_listed(layer, task.watch(machine.store.open_blob(&layer.blob.digest)?), |listed, entry| {
            position += 1;
            let Some(paths) = showing.remove(&(number, position - 1)) else { return Ok(()) };
            // A listing has names as text, and the entry as they are.
            let own = crate::oci::layer::clean_path(&entry.path()?)?;
            let paths = paths.into_iter().map(|path| if path == listed { own.clone() } else { path.into() });
            append(&mut tar, &paths.collect::<Vec<_>>(), entry).with_context(|| format!("cannot add /{listed}"))
        })?;
    }
    Ok(tar.into_inner()?.flush()?)
}

/// Files keep their times, on which a base's bytecode depends.
fn append(tar: &mut Builder<impl Write>, paths: &[PathBuf], entry: &mut TarEntry) -> Result<()> {
    let (kind, mode, time) =
        (entry.header().entry_type(), entry.header().mode()? & 0o7777, entry.header().mtime().unwrap_or(0));
    let Some((first, others)) = paths.split_first() else { return Ok(()) };
    match kind {
        EntryType::Symlink => {
            let target = entry.link_name()?.unwrap_or_default();
            tar.append_link(&mut header(kind, mode, 0, time), first, target)?;
        }
        EntryType::Fifo => tar.append_data(&mut header(kind, mode, 0, time), first, io::empty())?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let records = entry.pax_extensions()?.into_iter().flatten().flatten();
            let records = records.filter_map(|record| Some((record.key().ok()?, record.value_bytes())));
            tar.append_pax_extensions(
                records.filter(|(key, _)| key.strip_prefix("SCHILY.xattr.").is_some_and(is_portable_xattr)),
            )?;
            let size = entry.size();
            tar.append_data(&mut header(EntryType::Regular, mode, size, time), first, entry.take(size))?;
        }
        // The runtimes bring their own devices.
        _ => return Ok(()),
    }
    others.iter().try_for_each(|path| Ok(tar.append_link(&mut header(EntryType::Link, mode, 0, time), path, first)?))
}
