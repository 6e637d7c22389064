//! The sandbox's file system: an overlay of the layers, with /proc, /dev and the job's mounts.
//! Paths are relative to the helper's working folder, which keeps the mount options short.

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use super::Job;
use super::copied_root::CopiedRoot;
use super::deletions::forbids_overlays;
use super::system::{fresh_folder, mount_proc, restricted, unshare};
use super::unpack::set_time;
use crate::format::EPOCH;
use crate::report::Problem;
use crate::text;

pub const MERGED: &str = "merged";
pub const UPPER: &str = "upper";
pub const EMPTY: &str = "empty";
pub const BEFORE: &str = "before";
pub const HOSTNAME: &str = "mlimg";

pub fn make_namespace() -> Result<()> {
    unshare(UnshareFlags::NEWNS)
        .and_then(|()| Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?))
        .map_err(|error| restricted(&format!("cannot make a mount namespace: {error}")).into())
}

/// With a place for a `copy`, the layers are copied there, and not laid over each other.
pub fn mount(layers: &[PathBuf], copy: Option<&Path>) -> Result<Option<CopiedRoot>> {
    make_namespace()?;
    // The lowest layer supplies mount points, so that none is made in the upper one.
    for folder in
        [MERGED, UPPER, EMPTY, BEFORE, "work", "points", "points/dev", "points/proc", "points/sys", "points/tmp"]
    {
        fresh_folder(Path::new(folder))?;
    }
    fs_err::set_permissions("points/tmp", std::fs::Permissions::from_mode(0o1777))?;
    [UPPER, "points/tmp"].iter().try_for_each(|folder| set_time(folder.as_ref(), EPOCH))?;
    if let Some(home) = copy {
        let copy = CopiedRoot::bring_up_to_date(home, layers.iter().rev().cloned().chain(["points".into()]).collect())?;
        set_time(&copy.files, EPOCH)?;
        mount::mount_bind(&copy.files, MERGED).context("cannot mount the image's files")?;
        return Ok(Some(copy));
    }
    for (position, layer) in layers.iter().enumerate() {
        // An overlay refuses a folder twice, and only the upper use of a repeated layer shows.
        if !layers[position + 1..].contains(layer) {
            symlink(layer, position.to_string())?;
        }
    }
    // `volatile` spares the unmount a sync of the store's whole file system.
    overlay(MERGED, layers.len(), "points", &format!(",upperdir={UPPER},workdir=work,volatile")).map(|()| None)
}

/// Mounts the layers as they were before the job, and says where.
pub fn mount_before(layer_count: usize) -> Result<&'static str> {
    // A copy has filled that folder itself.
    if forbids_overlays(".".as_ref()) {
        return Ok(BEFORE);
    }
    overlay(BEFORE, layer_count, EMPTY, "").map(|()| BEFORE)
}

fn overlay(target: &str, layer_count: usize, lowest: &str, more: &str) -> Result<()> {
    let links = (0..layer_count).rev().map(|position| position.to_string()).filter(|link| Path::new(link).exists());
    let lower = text::join(links.chain([lowest.to_owned()]), ":");
    // `userxattr` marks opaque folders alike for root and others, and turns redirects off.
    let options = CString::new(format!("userxattr,lowerdir={lower}{more}"))?;
    mount::mount("overlay", target, "overlay", MountFlags::empty(), &*options).map_err(|error| {
        let problem = Problem::machine(format!("cannot mount an overlay in the store: {error}"));
        problem.hint("it needs Linux 5.12 or later, and MLIMG_CACHE_DIR on a local disk, not on NFS").into()
    })
}

pub fn unmount() {
    for target in [MERGED, BEFORE] {
        mount::unmount(target, UnmountFlags::DETACH).ok();
    }
}

/// Makes the overlay this process's root. The caller has its own mount namespace.
pub fn enter(job: &Job, shares_processes: bool) -> Result<()> {
    // Sources are opened now and attached later, so that targets resolve inside the image.
    let mut binds = Vec::new();
    for device in ["null", "zero", "full", "random", "urandom", "tty"] {
        let path = Path::new("/dev").join(device);
        binds.push((detach(&path, true)?, path));
    }
    let mut files = Vec::new();
    if job.like_a_container {
        binds.push((detach(Path::new("/sys"), false)?, "/sys".into()));
        let hosts = std::fs::read_to_string("/etc/hosts").ok().filter(|_| job.network).unwrap_or_default();
        files.push(("/etc/hosts", format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n{hosts}")));
        if job.network {
            files.extend(std::fs::read_to_string("/etc/resolv.conf").map(|text| ("/etc/resolv.conf", text)));
        }
    }
    for wanted in &job.mounts {
        binds.push((detach(&wanted.source, wanted.writable)?, wanted.target.clone()));
    }

    let caches = job.caches.iter().map(|cache| Ok((detach(&cache.source, true)?, &*cache.target)));
    let caches = caches.collect::<Result<Vec<_>>>()?;

    std::env::set_current_dir(MERGED)?;
    let mounted = if shares_processes { mount::mount_bind_recursive("/proc", "proc") } else { mount_proc("proc") };
    mounted.map_err(|error| restricted(&format!("cannot mount /proc: {error}")))?;
    rustix::process::pivot_root(".", ".").context("cannot change the root folder")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;

    // When root runs mlimg, these would otherwise reach the host's kernel settings.
    for path in ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"]
        .map(Path::new)
        .into_iter()
        .filter(|path| path.exists())
    {
        binds.push((detach(path, false)?, path.into()));
    }
    mount_dev(job.shared_memory_size())?;
    for folder in &job.tmpfs {
        fs_err::create_dir_all(folder)?;
        mount::mount("tmpfs", folder, "tmpfs", MountFlags::NOSUID, c"mode=1777")
            .with_context(|| format!("cannot mount {folder}"))?;
    }
    for (path, content) in files {
        fs_err::create_dir_all("/etc")?;
        // It may be a link to a file of a service that does not run here.
        std::fs::remove_file(path).ok();
        fs_err::write(path, content)?;
    }
    for (source, target) in binds {
        attach(&source, &target).with_context(|| format!("cannot mount {}", target.display()))?;
    }
    for (cache, target) in caches.iter().filter(|(_, target)| job.seeded_caches.iter().any(|seeded| seeded == target)) {
        let folder = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(cache));
        seed(folder.as_ref(), target).with_context(|| format!("cannot fill the cache at {}", target.display()))?;
    }
    mount_caches(caches, &job.inside_caches)?;
    for (path, content) in &job.secret_files {
        show_secret(path, content).with_context(|| format!("cannot mount a secret at {}", path.display()))?;
    }
    Ok(())
}

/// Copies what `cache` lacks of the files in `source`.
fn seed(cache: &Path, source: &Path) -> Result<()> {
    for entry in walkdir::WalkDir::new(source).min_depth(1) {
        let entry = entry?;
        let (path, status) = (cache.join(entry.path().strip_prefix(source)?), fs_err::symlink_metadata(entry.path())?);
        if path.symlink_metadata().is_ok() {
            continue;
        }
        if status.is_symlink() {
            std::os::unix::fs::symlink(fs_err::read_link(entry.path())?, &path)?;
        } else if status.is_dir() {
            fs_err::create_dir(&path)?;
            fs_err::set_permissions(&path, status.permissions())?;
        } else if status.is_file() {
            fs_err::copy(entry.path(), &path)?;
            std::fs::File::open(&path)?.set_modified(status.modified()?)?;
        } else {
            continue;
        }
        std::os::unix::fs::lchown(&path, Some(status.uid()), Some(status.gid()))?;
    }
    Ok(())
}

fn mount_caches<'a>(mut mounts: Vec<(OwnedFd, &'a Path)>, inside: &'a [PathBuf]) -> Result<()> {
    for path in inside {
        mounts.push((detach(path, true)?, path));
    }
    mounts.sort_by_key(|(_, target)| *target);
    let hidden = mounts.iter().map(|(_, target)| fs_err::metadata(target)).collect::<Result<Vec<_>, _>>()?;
    for ((source, target), hidden) in mounts.iter().zip(hidden) {
        attach(source, target).with_context(|| format!("cannot mount {}", target.display()))?;
        if !inside.iter().any(|path| path == target) {
            std::os::unix::fs::chown(target, Some(hidden.uid()), Some(hidden.gid()))?;
            fs_err::set_permissions(target, hidden.permissions())?;
        }
    }
    Ok(())
}

/// It has the owner and mode of the file that it hides, and is on no disk.
fn show_secret(path: &Path, content: &[u8]) -> Result<()> {
    let hidden = path.metadata()?;
    let file = tempfile::NamedTempFile::new_in("/dev")?;
    fs_err::write(file.path(), content)?;
    std::os::unix::fs::chown(file.path(), Some(hidden.uid()), Some(hidden.gid()))?;
    fs_err::set_permissions(file.path(), hidden.permissions())?;
    attach(&detach(file.path(), false)?, path)
}

fn mount_dev(shared_memory: u64) -> Result<()> {
    let shm = format!("mode=1777,size={shared_memory}");
    for (kind, target, options) in [
        ("tmpfs", "/dev", "mode=755"),
        ("tmpfs", "/dev/shm", &shm),
        ("devpts", "/dev/pts", "newinstance,ptmxmode=0666,mode=0620"),
    ] {
        fs_err::create_dir_all(target)?;
        mount::mount(kind, target, kind, MountFlags::NOSUID, &*CString::new(options)?)
            .with_context(|| format!("cannot mount {target}"))?;
    }
    for (name, target) in [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "/proc/self/fd/0"),
        ("stdout", "/proc/self/fd/1"),
        ("stderr", "/proc/self/fd/2"),
    ] {
        symlink(target, Path::new("/dev").join(name))?;
    }
    Ok(())
}

/// A copy of the mounts at `path` that is attached nowhere yet.
fn detach(path: &Path, writable: bool) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = mount::open_tree(CWD, path, flags).with_context(|| format!("cannot mount {}", path.display()))?;
    if !writable {
        let change = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
        let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
        // SAFETY: the descriptor is open, and the pointers are valid for the sizes given.
        let status = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                tree.as_raw_fd(),
                c"".as_ptr(),
                flags,
                &raw const change,
                size_of_val(&change),
            )
        };
        if status != 0 {
            let error = std::io::Error::last_os_error();
            anyhow::bail!(restricted(&format!("cannot make {} read-only: {error}", path.display())));
        }
    }
    Ok(tree)
}

fn attach(source: &OwnedFd, target: &Path) -> Result<()> {
    if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(source)?.st_mode).is_dir() {
        fs_err::create_dir_all(target)?;
    } else if !target.exists() {
        fs_err::create_dir_all(target.parent().unwrap_or(target))?;
        fs_err::File::create(target)?;
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(source, "", CWD, target, flags)?)
}
