//! What this machine can do.

use std::process::Command;

use anyhow::{Result, bail};
use indicatif::HumanBytes;

use crate::docker::Engine;
use crate::gpu::{Access, Selection};
use crate::machine::Machine;
use crate::sandbox::Resource;
use crate::util::{Finding, Problem, text};
use crate::verify::{Check, Checks};

/// The checks, and whether the sandbox works, which alone is needed for everything.
pub fn examine(machine: &Machine) -> (Checks, bool) {
    let (sandbox, store) = (&machine.sandbox, machine.store);
    let memlock = rustix::process::getrlimit(Resource::Memlock.kind()).maximum;
    let looks: [(&str, &dyn Fn() -> Result<String>); 9] = [
        ("sandbox", &|| sandbox.try_out().map(|()| "namespaces and overlays work".into())),
        ("apt and layer steps", &|| sandbox.require_many_ids("such work").map(|()| "files can have any owner".into())),
        ("store", &|| Ok(format!("{} free in {}", HumanBytes(store.free_space()?), store.folder("").display()))),
        ("Python, to lock [pip]", &|| said("python3", &["--version"], "install python3 with pip, or uv")),
        ("git, for git sources", &|| said("git", &["--version"], "install git")),
        ("Docker", &|| Ok(format!("engine {}", Engine::connect()?.version()?))),
        ("GPU access", &|| Ok(format!("through {}", Access::find(&machine.settings, &Selection::new(&[])?)?.origin))),
        ("GPUs and driver", &|| {
            said(
                "nvidia-smi",
                &["--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"],
                "it comes with the driver",
            )
        }),
        ("memlock", &|| match memlock {
            None => Ok("the hard limit is unlimited".into()),
            Some(bytes) => bail!(
                Problem::machine(format!("the hard limit is {}, and RDMA needs far more", HumanBytes(bytes)))
                    .hint("raise it in /etc/security/limits.conf")
            ),
        }),
    ];
    let check = |(name, look): (&str, &dyn Fn() -> Result<String>)| {
        let started = std::time::Instant::now();
        let finding = look().map_or_else(|error| Finding::of_error(&error), Finding::passed);
        Check { name: name.into(), finding, seconds: started.elapsed().as_secs_f64() }
    };
    let checks = Checks(looks.map(check).into());
    let ok = checks.0[0].finding.has_passed();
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
