//! Checks, with the image's own loader, that the added ELF files find their shared libraries.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyhow::Result;

use super::Verifier;
use super::runtime::{Runtime, With};
use crate::machine::gpu::libraries::{OwnBuilds, is_drivers};
use crate::oci::layer::{Layer, Tree};
use crate::packages::python::Inventory;
use crate::report::Finding;
use crate::text;

const ONLY_IN_SANDBOX: &str = "it runs only in the sandbox";
/// Lists the driver's libraries that the loader would find.
const DRIVERS: &str = r#"IFS=:
{ for folder in $LD_LIBRARY_PATH /usr/lib /usr/lib64 /usr/lib/*-linux-gnu; do
    printf '%s\n' "$folder/libcuda.so.1" "$folder/libnvidia-ml.so.1"
  done
  /sbin/ldconfig -p | sed -nE 's/^.(libcuda|libnvidia-ml)[.]so[.]1 .* => //p'
} | while read -r file; do [ ! -s "$file" ] || echo "$file"; done"#;

/// Prints each file's name on a line, and below it, indented, what the loader says.
const LDD: &str = r#"command -v ldd >/dev/null || exit 9
while IFS= read -r file; do printf '%s\n' "$file"; ldd $0 "$file" 2>&1 </dev/null | sed 's/^/ /'; done <"$1""#;

impl Verifier<'_> {
    pub(super) fn driver_libraries(&self) -> Result<Finding> {
        // Other runtimes may have put the host's there already.
        if !matches!(self.runtime, Runtime::Sandbox { .. }) {
            return Ok(Finding::not_run(ONLY_IN_SANDBOX));
        }
        let listing = self.run(["/bin/sh", "-c", DRIVERS])?.require("listing them")?.text()?;
        let (compat, baked): (BTreeSet<_>, BTreeSet<_>) = listing.lines().partition(|path| path.contains("/compat/"));
        let hides = |path| {
            format!("{path} is on the library path, where it can hide a newer driver of the host's (CUDA error 803)")
        };
        let faults = baked.iter().map(|path| format!("the image has {path}, which must come from the host"));
        Ok(Finding::unless(faults.collect(), "the image leaves them to the host".into())
            .warning(compat.iter().map(hides))
            .hint("remove its package with `remove` in [apt], or take its folder off LD_LIBRARY_PATH"))
    }

    /// What `ldd` says of each of `files`, with `variables` set. `None` if the image has no ldd.
    fn ldd(&self, scratch: &Path, option: &str, variables: &[String], files: &[&String]) -> Result<Option<String>> {
        fs_err::write(scratch.join("elf"), text::join(files, "\n") + "\n")?;
        fs_err::set_permissions(scratch.join("elf"), std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        let command = ["/bin/sh", "-c", LDD, option, &format!("{}/elf", self.runtime.scratch())].map(str::to_owned);
        let output = self.run_with(With::Scratch, [&["env".into()], variables, &command].concat())?;
        (output.code != Some(9)).then(|| output.require("ldd")?.text()).transpose()
    }

    /// Files that need symbols of torch's which the image's torch lacks.
    fn built_for_another_torch(
        &self,
        scratch: &Path,
        inventory: Option<&Inventory>,
        listing: &str,
    ) -> Result<Vec<String>> {
        let Some(torch) = inventory
            .and_then(|inventory| Some(format!("{}/torch/", inventory.visible().get(&"torch".parse().ok()?)?.site)))
        else {
            return Ok(Vec::new());
        };
        let users =
            by_file(listing, |line| Some(line).filter(|line| line.contains("libtorch") || line.contains("libc10")));
        let users: Vec<_> = users.into_keys().filter(|file| !file.starts_with(&torch)).map(str::to_owned).collect();
        if users.is_empty() {
            return Ok(Vec::new());
        }
        let own =
            self.launch.and_then(|launch| launch.job.environment.get("LD_LIBRARY_PATH")).map(|rest| format!(":{rest}"));
        let path = format!("LD_LIBRARY_PATH={torch}lib{}", own.unwrap_or_default());
        let listing = self.ldd(scratch, "-r", &[path], &users.iter().collect::<Vec<_>>())?.unwrap_or_default();
        let is_torchs = |symbol: &&str| {
            ["3c10", "2at", "5torch"]
                .iter()
                .any(|space| symbol.trim_start_matches("_ZN").trim_start_matches('K').starts_with(space))
        };
        let undefined = by_file(&listing, |line| {
            line.split_once("undefined symbol: ")?.1.split_whitespace().next().filter(is_torchs)
        });
        let fault = |(file, symbols): (_, BTreeSet<_>)| {
            format!("{file} was built for another torch: it needs {}", text::some_of(&Vec::from_iter(symbols), 1))
        };
        // Some packages ship one library for each release of torch, and load the one that fits.
        let works_beside = |file: &str, other: &String| {
            Path::new(other).parent() == Path::new(file).parent() && !undefined.contains_key(other.as_str())
        };
        let is_spare = |file: &str| !is_extension(file) && users.iter().any(|other| works_beside(file, other));
        Ok(undefined.clone().into_iter().filter(|(file, _)| !is_spare(file)).map(fault).collect())
    }

    pub(super) fn libraries(&self, inventory: Option<&Inventory>) -> Result<Finding> {
        let Runtime::Sandbox { image, scratch, .. } = &self.runtime else {
            return Ok(Finding::not_run(ONLY_IN_SANDBOX));
        };
        let Some(lock) = self.lock else { return Ok(Finding::not_run("the image has no lock to say what was added")) };
        let (base, added) = image.layers.split_at(lock.base.layers.min(image.layers.len()));
        let files = self.elf_files(added);
        if files.is_empty() {
            return Ok(Finding::passed("no ELF files were added"));
        }
        let Some(listing) = self.ldd(scratch.path(), "--", &[], &files.iter().collect::<Vec<_>>())? else {
            return Ok(Finding::not_run("the image has no ldd"));
        };

        // Packages such as torch load each other's libraries by path, before the loader looks.
        let in_python = |file: &str| {
            inventory.is_some_and(|inventory| inventory.path.iter().any(|site| Path::new(file).starts_with(site)))
        };
        let of_packages =
            inventory.iter().flat_map(|inventory| &inventory.all).flat_map(|distribution| &distribution.files);
        let shipped: BTreeSet<_> =
            files.iter().filter(|file| in_python(file)).chain(of_packages).map(|file| base_name(file)).collect();
        let mut missing = unresolved(&listing);
        for (file, needs) in &mut missing {
            needs.retain(|need| !(is_drivers(need) || in_python(file) && shipped.contains(need)));
        }
        missing.retain(|_, needs| !needs.is_empty());

        let started = if missing.is_empty() { BTreeSet::new() } else { self.started_files(image)? };
        let (mut faults, mut warnings) = (Vec::new(), Vec::new());
        for (file, needs) in &missing {
            // A conda package has what it needs for its main use, and may leave the rest, such as Tk's X11, to the system.
            let in_conda = lock.conda.as_ref().filter(|_| !file.contains("/site-packages/"));
            let in_conda = in_conda.and_then(|plan| Some((plan, file.strip_prefix(plan.prefix.as_str())?)));
            let is_needed = match inventory.and_then(|inventory| top_package(inventory, file)) {
                _ if started.contains(*file) => true,
                _ if let Some((plan, inner)) = in_conda => {
                    plan.packages.iter().any(|pin| inner == format!("/bin/{}", pin.name))
                }
                Some((folder, package)) if is_extension(file) => {
                    // One of several extension modules is optional if its package imports without it.
                    let works = |other: &String| {
                        other.starts_with(&folder) && is_extension(other) && !missing.contains_key(other.as_str())
                    };
                    !files.iter().any(works) || !self.import(With::Nothing, &package)?.has_passed()
                }
                Some(_) => false,
                None => is_on_a_search_path(file),
            };
            if is_needed { &mut faults } else { &mut warnings }
                .push(format!("{file} needs {}", text::join(needs, ", ")));
        }
        let hint = if faults.is_empty() {
            "build it from source against the image's torch, with `from-image` in [pip.build.NAME]"
        } else {
            "add the Debian packages that have these libraries to [apt]"
        };
        faults.append(&mut self.built_for_another_torch(scratch.path(), inventory, &listing)?);
        let tree = Tree::of(self.machine.store, base, self.machine.workers)?;
        let shadows = OwnBuilds::of(&tree).shadowed_by(files.iter().map(String::as_str));
        let optional = warnings.into_iter().map(|warning| format!("optional: {warning}"));
        Ok(Finding::unless(faults, format!("{} ELF files", files.len())).warning(shadows).warning(optional).hint(hint))
    }

    fn elf_files(&self, layers: &[Layer]) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        for layer in layers {
            let folder = self.machine.sandbox.folder_of(layer);
            for entry in
                walkdir::WalkDir::new(&folder).into_iter().flatten().filter(|entry| entry.file_type().is_file())
            {
                // The magic number, and the type of an executable or a shared object.
                let mut start = [0; 18];
                let is_read =
                    std::fs::File::open(entry.path()).and_then(|mut file| file.read_exact(&mut start)).is_ok();
                if is_read && start.starts_with(b"\x7FELF") && matches!(start[16], 2 | 3) {
                    found.extend(entry.path().strip_prefix(&folder).map(|path| format!("/{}", path.display())));
                }
            }
        }
        found
    }
}

/// For each file, what `pick` finds in the lines below it.
fn by_file<'a>(listing: &'a str, pick: impl Fn(&'a str) -> Option<&'a str>) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
    let (mut found, mut file) = (BTreeMap::<_, BTreeSet<_>>::new(), "");
    for line in listing.lines() {
        if !line.starts_with(' ') {
            file = line;
        } else if let Some(part) = pick(line) {
            found.entry(file).or_default().insert(part);
        }
    }
    found
}

/// For each file, the libraries, and the symbol versions, that the loader did not find.
fn unresolved(listing: &str) -> BTreeMap<&str, BTreeSet<&str>> {
    by_file(listing, |line| {
        let version = || line.split_once(": version `")?.1.split_once("' not found").map(|(version, _)| version);
        line.trim().strip_suffix(" => not found").or_else(version)
    })
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_extension(file: &str) -> bool {
    let name = base_name(file);
    name.ends_with(".so") && (name.contains(".cpython-") || name.contains(".abi3.") || !name.starts_with("lib"))
}

/// The path and the name of the top-level Python package that holds `file`.
fn top_package(inventory: &Inventory, file: &str) -> Option<(String, String)> {
    let (site, rest) = inventory
        .path
        .iter()
        .filter_map(|site| Some((site, file.strip_prefix(site)?.strip_prefix('/')?)))
        .max_by_key(|(site, _)| site.len())?;
    let top = rest.split_inclusive('/').next()?;
    Some((format!("{site}/{top}"), top.split(['/', '.']).next()?.to_owned()))
}

/// Programs and libraries that anything may use, as against a package's private plug-ins.
fn is_on_a_search_path(file: &str) -> bool {
    let folder = file.rsplit('/').nth(1).unwrap_or_default();
    ["bin", "sbin", "lib", "lib64"].contains(&folder) || folder.ends_with("-linux-gnu")
}
