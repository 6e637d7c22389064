//! GPUs with no CDI spec: the device nodes and driver libraries, found by name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use super::{Access, Selection, libraries};
use crate::machine::sandbox::Mount;
use crate::platform::files;
use crate::report::Problem;

/// Graphics libraries, which computing does without.
const UNUSED: &[&str] = &["egl", "gl", "gtk", "wayland", "tls", "rtcore", "vk", "fbc", "present"];

/// `root` is the driver's, if that is not the machine's.
pub fn find(root: Option<&Path>, selection: &Selection) -> Result<Access> {
    let (top, triplet) = (root.unwrap_or(Path::new("/")), format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut nodes = files::list(&top.join("dev"));
    // WSL has only `dxg`.
    nodes.retain(|node| name(node).starts_with("nvidia") || name(node) == "dxg");
    if !nodes.iter().any(|node| ["nvidiactl", "dxg"].contains(&name(node).as_str())) {
        let problem = Problem::machine(format!(
            "this machine has no NVIDIA GPU to use: there is no CDI spec, and no {}",
            top.join("dev/nvidiactl").display()
        ));
        bail!(
            problem.hint("run this on a GPU machine; if this is one, `nvidia-smi` shows whether its driver is loaded")
        );
    }
    let usual = [triplet.as_str(), "usr/lib64", "usr/lib", "usr/local/nvidia/lib64", "usr/lib/wsl/lib"]
        .map(|folder| top.join(folder));
    // Only the driver's own folder has both: a toolkit's `compat` and `stubs` do not.
    let is_drivers =
        |folder: &PathBuf| ["libcuda.so.1", "libnvidia-ml.so.1"].iter().all(|library| folder.join(library).exists());
    let Some(folder) =
        usual.into_iter().chain(root.is_none().then(loader_folders).unwrap_or_default()).find(is_drivers)
    else {
        let problem =
            Problem::machine("this machine has GPU devices, but not the driver's libcuda.so.1 and libnvidia-ml.so.1");
        bail!(problem.hint("install the driver's libraries, or set `driver-root` in mlimg's settings"));
    };

    let mut access = Access {
        origin: format!("the devices, and the driver in {}", folder.display()),
        environment: selection.variables(),
        ..Access::default()
    };
    for node in nodes {
        access.device(node.clone(), Path::new("/dev").join(name(&node)));
    }
    // WSL's libraries load libdxcore and the files of Windows's driver store, by their paths.
    if folder.ends_with("usr/lib/wsl/lib") {
        access.mounts.push(Mount { source: top.join("usr/lib/wsl"), target: "/usr/lib/wsl".into(), writable: false });
        access.libraries.push("/usr/lib/wsl/lib".into());
        access.links.push(("/usr/lib/wsl/lib/nvidia-smi".into(), "/usr/bin/nvidia-smi".into()));
        return Ok(access);
    }
    let is_wanted = |path: &PathBuf| {
        libraries::is_drivers(&name(path))
            && !UNUSED.iter().any(|kind| name(path).starts_with(&format!("libnvidia-{kind}")))
    };
    let real: BTreeSet<_> =
        files::list(&folder).into_iter().filter(is_wanted).filter_map(|path| path.canonicalize().ok()).collect();
    let homes =
        real.first().map(|library| files::folder_of(library)).into_iter().chain([folder.clone(), top.join("usr/lib")]);
    // Some hosts wrap it in a script, whose target the image would lack.
    let is_program = |path: &PathBuf| std::fs::read(path).is_ok_and(|bytes| bytes.starts_with(b"\x7FELF"));
    let tool = homes.flat_map(|home| [home.join("../bin/nvidia-smi"), home.join("nvidia-smi")]).find(is_program);
    let show = |source: PathBuf, folder: &str| Mount {
        target: Path::new("/").join(folder).join(name(&source)),
        source,
        writable: false,
    };
    access
        .mounts
        .extend(real.into_iter().map(|library| show(library, &triplet)).chain(tool.map(|tool| show(tool, "usr/bin"))));
    access.libraries.push(format!("/{triplet}"));
    access.links.push(("libcuda.so.1".into(), format!("/{triplet}/libcuda.so")));
    Ok(access)
}

fn loader_folders() -> Vec<PathBuf> {
    let listing = Command::new("/sbin/ldconfig").arg("-p").output().map(|output| output.stdout).unwrap_or_default();
    let listing = String::from_utf8_lossy(&listing);
    let cached = listing
        .lines()
        .filter(|line| line.contains("libcuda.so.1 (libc6,"))
        .filter_map(|line| line.split(" => ").nth(1));
    let stated = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    cached.map(|path| files::folder_of(Path::new(path))).chain(std::env::split_paths(&stated)).collect()
}
