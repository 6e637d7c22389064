//! What this machine can do.

use std::process::Command;

use anyhow::{Result, bail};
use indicatif::HumanBytes;

use crate::deliver::verify::{Check, Checks};
use crate::machine::Machine;
use crate::machine::docker::Engine;
use crate::machine::gpu::{Access, Selection};
use crate::machine::sandbox::Resource;
use crate::platform::store::Store;
use crate::report::{Finding, Problem, Status};
use crate::text;

/// A name, what needs it, and the check.
type Look<'a> = (&'a str, &'a str, &'a dyn Fn() -> Result<String>);

/// The checks, and whether the sandbox works, which alone is needed for everything.
pub fn examine(machine: &Machine) -> (Checks, bool) {
    let (sandbox, store) = (&machine.sandbox, machine.store);
    let memlock = rustix::process::getrlimit(Resource::Memlock.kind()).maximum;
    let python = || {
        let pip = said("python3", &["-c", "import pip, sys; print('Python', sys.version.split()[0], 'with pip')"], "");
        pip.or_else(|_| said("uv", &["--version"], "install `python3-pip`, or uv"))
    };
    let query = ["--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"];
    let how_it_works = match sandbox.copies_images() {
        true => "namespaces work; each image is copied, which a volume for the store would spare",
        false => "namespaces and overlays work",
    };
    // All but the first two may be missing on a machine that is fine for its work.
    let looks: [Look; 10] = [
        ("sandbox", "", &|| sandbox.try_out().map(|()| how_it_works.into())),
        ("store", "", &|| {
            Ok(format!("{} in {}", Store::space_in_words(store.free_space()?), store.folder("").display()))
        }),
        ("apt and layer steps", "[apt], `bootstrap` and steps that make a layer", &|| {
            sandbox.require_many_ids("such work").map(|()| "files can have any owner".into())
        }),
        ("Python, to lock [pip]", "locking [pip]", &python),
        ("git, for git sources", "git sources and patches", &|| said("git", &["--version"], "install git")),
        ("gpgv", "`bootstrap`", &|| {
            Ok(said("gpgv", &["--version"], "install the `gpgv` package")?.lines().take(1).collect())
        }),
        ("Docker", "--load and --runtime docker", &|| Ok(format!("engine {}", Engine::connect()?.version()?))),
        ("GPU access", "--gpu", &|| {
            Ok(format!("through {}", Access::find(&machine.settings, &Selection::new(&[])?)?.origin))
        }),
        ("GPUs and driver", "--gpu", &|| said("nvidia-smi", &query, "on a GPU machine, install NVIDIA's driver")),
        ("memlock", "RDMA between GPUs, and a [run] that asks for more", &|| match memlock {
            None => Ok("the hard limit is unlimited".into()),
            Some(bytes) => {
                bail!(Problem::machine(format!("the hard limit is {}", HumanBytes(bytes))).hint(
                    "on a GPU machine, add `* - memlock unlimited` to /etc/security/limits.conf and log in again"
                ))
            }
        }),
    ];
    let check = |(name, needs, look): Look| {
        let started = std::time::Instant::now();
        let mut finding = look().map_or_else(|error| Finding::of_error(&error), Finding::passed);
        if !finding.has_passed() && !needs.is_empty() {
            (finding.status, finding.detail) = (Status::NotRun, format!("needed only for {needs}: {}", finding.detail));
        }
        Check { name: name.into(), finding, seconds: started.elapsed().as_secs_f64() }
    };
    let checks = Checks(looks.map(check).into());
    let ok = checks.count(Status::Failed) == 0;
    (checks, ok)
}

fn said(program: &str, arguments: &[&str], hint: &str) -> Result<String> {
    let output = Command::new(program)
        .args(arguments)
        .output()
        .map_err(|_| Problem::machine(format!("there is no {program}")).hint(hint))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
    if !output.status.success() {
        bail!("{program} failed:\n{}", text::tail(&text, 4));
    }
    Ok(text)
}
