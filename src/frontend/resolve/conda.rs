//! Locks `[conda]`, and the Python that the base lacks.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::Locker;
use crate::execute::Assembly;
use crate::machine::sandbox::{Job, require_runnable};
use crate::oci::image::Platform;
use crate::oci::layer;
use crate::packages::conda::{self, Channel, Contents, Environment, Pin, Plan, Request};
use crate::packages::python::Version;
use crate::report::Problem;
use crate::text;
use crate::text::AbsolutePath;

/// The oldest kernel that mlimg itself runs on.
const LINUX: &str = "5.12";

/// Prints the variables, runs the scripts that are its arguments, and prints them again.
const ACTIVATE: &str = r#"env -0; printf '\0'; for script; do . "$script" >&2 </dev/null; done; env -0"#;

impl Locker<'_> {
    /// `python` is a version that the prefix must have if `needs_python`, or if anything else brings Python.
    pub(super) fn conda(
        &self,
        assembly: &Assembly,
        python: Option<&Version>,
        needs_python: bool,
        earlier: Option<&Plan>,
    ) -> Result<Option<Plan>> {
        let (machine, wishes) = (self.machine, &self.manifest.sections.conda);
        let file = wishes.environment(&self.manifest.folder(), assembly.platform)?;
        if wishes.packages.is_empty() && wishes.file.is_none() && !needs_python {
            return Ok(None);
        }
        let prefix =
            wishes.prefix.clone().map_or_else(|| usual_prefix(assembly, needs_python || file.locked.is_some()), Ok)?;
        let installed = conda::installed_in(machine.store, &assembly.image.layers, &assembly.tree, prefix.as_str())?;
        let virtual_packages = self.virtual_packages(assembly)?;
        let mut request = Request {
            platform: assembly.platform,
            channels: [&wishes.channels, &file.channels, &vec![Channel::forge()]]
                .into_iter()
                .find(|all| !all.is_empty())
                .cloned()
                .unwrap_or_default(),
            specs: [wishes.packages.clone(), file.specs.clone()].concat(),
            constraints: conda::pinned_in(machine.store, &assembly.image.layers, &assembly.tree, prefix.as_str())?,
            virtual_packages: &virtual_packages,
            installed: &installed,
            preferred: earlier
                .iter()
                .flat_map(|plan| &plan.packages)
                .filter(|pin| !self.upgrade.frees(&pin.name))
                .collect(),
        };
        if let Some(version) = python {
            if needs_python { &mut request.specs } else { &mut request.constraints }
                .push(format!("python={version}").parse()?);
        }
        let chosen = match &file.locked {
            Some(_) if !wishes.packages.is_empty() || !installed.is_empty() => bail!(
                Problem::usage("a pixi.lock is a whole environment")
                    .hint("add packages with pixi, not in [conda], and use a `prefix` that the base does not have")
            ),
            Some(locked) => locked
                .iter()
                .map(|(record, channel, file)| (record.clone(), Some((channel.clone(), file.clone()))))
                .collect(),
            None => {
                let takes_defaults =
                    wishes.channels.is_empty() && !file.channels.is_empty() && !file.has_only_its_channels;
                solve(self, &mut request, takes_defaults)?
            }
        };
        let own_python = chosen.iter().map(|(record, _)| record).find(|record| record.name.as_normalized() == "python");
        let site_packages = own_python.map(|record| {
            let (major, minor) = record.version.as_major_minor().unwrap_or_default();
            record.python_site_packages_path.clone().unwrap_or(format!("lib/python{major}.{minor}/site-packages"))
        });
        if own_python.is_some() && !installed.contains_key("python") {
            warn_of_hidden_torch(assembly, &prefix);
        }
        let (mut packages, mut removed) = (Vec::new(), BTreeMap::new());
        for (record, origin) in &chosen {
            if let Some((channel, file)) = origin.clone() {
                let pin = Pin::of(machine, record, channel, file)?;
                removed.extend(installed.get(&pin.name).map(|old| (pin.name.clone(), old.release())));
                packages.push(pin);
            }
        }
        packages.sort_by(|one, other| one.name.cmp(&other.name));
        conda::fetch_all(machine, &packages)?;
        let mut plan = Plan {
            env: first_variables(assembly, &prefix, file),
            prefix,
            site_packages,
            bytecode: self.manifest.sections.pip.bytecode.unwrap_or(true),
            post_link: Vec::new(),
            virtual_packages: virtual_packages.clone(),
            removed,
            linked_folders: BTreeMap::new(),
            packages,
        };
        conda::settle(machine, &mut plan, chosen.into_iter().map(|(record, _)| record).collect())?;
        Ok(Some(plan))
    }

    /// The image's, and never this machine's.
    fn virtual_packages(&self, assembly: &Assembly) -> Result<BTreeMap<String, String>> {
        require_runnable(assembly.platform)?;
        let machine = if assembly.platform == Platform::Arm64 { "aarch64" } else { "x86_64" };
        let folders = [format!("lib/{machine}-linux-gnu"), "lib64".into(), "usr/lib".into()];
        let libc =
            folders.iter().map(|folder| format!("/{folder}/libc.so.6")).find(|path| assembly.tree.find(path).is_some());
        // Run as a program, glibc says its version.
        let said = libc.map(|libc| self.machine.sandbox.output(&assembly.image.layers, &Job::new([libc]))?.text());
        let said = said.transpose()?.unwrap_or_default();
        let version = said.split_once("release version ").and_then(|(_, rest)| rest.split([',', ' ', '\n']).next());
        let Some(glibc) = version.map(|version| version.trim_end_matches('.')) else {
            bail!(
                Problem::failed("conda's packages need glibc, which the base lacks").hint("use a base such as Debian")
            );
        };
        let cuda = self.manifest.sections.conda.cuda.as_ref().map(|version| ("__cuda", version.to_string()));
        let all = [("__glibc", glibc), ("__unix", "0"), ("__linux", LINUX), ("__archspec", &format!("1={machine}"))];
        Ok(all
            .map(|(name, value)| (name, value.to_owned()))
            .into_iter()
            .chain(cuda)
            .map(|(name, value)| (name.into(), value))
            .collect())
    }
}

type Chosen = Vec<(rattler_conda_types::PackageRecord, Option<(Channel, String)>)>;

/// Each package, with its channel and file unless it is the base's.
fn solve(locker: &Locker, request: &mut Request, takes_defaults: bool) -> Result<Chosen> {
    // Another would not see what the base has installed for this one.
    if let Some((major, minor)) = request.installed.get("python").and_then(|it| it.record.version.as_major_minor()) {
        request.constraints.push(format!("python={major}.{minor}").parse()?);
    }
    let members = |channels: &[Channel]| {
        let all = channels.iter().map(|channel| channel.members(&locker.machine.settings));
        anyhow::Ok(all.collect::<Result<Vec<_>>>()?.concat())
    };
    request.channels = members(&request.channels)?;
    let records = conda::solve(locker.machine, request).or_else(|error| {
        // conda searches these after a file's own. They are large, so they are only read when those will not do.
        let mut more = if takes_defaults { members(&Channel::configured()?)? } else { Vec::new() };
        more.retain(|channel| !request.channels.contains(channel));
        if more.is_empty() {
            return Err(error);
        }
        request.channels.extend(more);
        conda::solve(locker.machine, request)
    })?;
    let builds = records.iter().map(|record| &record.package_record).filter(|it| it.build.to_string().contains("cpu"));
    let for_cpu: Vec<_> = builds
        .map(|record| record.name.as_normalized())
        .filter(|name| ["pytorch", "jaxlib", "tensorflow"].contains(name))
        .collect();
    if !for_cpu.is_empty() && !request.virtual_packages.contains_key("__cuda") {
        tracing::warn!("{} is a build for the CPU; for a GPU, set `cuda` in [conda]", text::join(for_cpu, " and "));
    }
    let chosen = records.into_iter().map(|record| {
        let origin =
            record.channel.as_ref().map(|channel| anyhow::Ok((channel.parse()?, record.identifier.to_file_name())));
        Ok((record.package_record, origin.transpose()?))
    });
    chosen.collect()
}

/// The environment that is first on the base's PATH, unless a `new` one is needed.
fn usual_prefix(assembly: &Assembly, new: bool) -> Result<AbsolutePath> {
    let path = assembly.image.environment().remove("PATH").unwrap_or_default();
    let is_prefix = |folder: &&str| assembly.tree.find(&format!("{folder}/conda-meta")).is_some();
    let present = path.split(':').filter_map(|entry| entry.trim_end_matches('/').strip_suffix("/bin")).find(is_prefix);
    let usual = if new && is_prefix(&"/opt/conda") { "/opt/conda/envs/mlimg" } else { "/opt/conda" };
    present.filter(|prefix| !new && !prefix.is_empty()).unwrap_or(usual).parse()
}

fn warn_of_hidden_torch(assembly: &Assembly, prefix: &AbsolutePath) {
    let sites = crate::documents::installed::distributions(&assembly.tree);
    if let Some(((_, version), site)) = sites.iter().find(|((name, _), _)| name.as_ref() == "torch") {
        tracing::warn!("the Python in {prefix} does not see the base's torch {version}, which is in {site}");
    }
}

fn first_variables(assembly: &Assembly, prefix: &AbsolutePath, file: Environment) -> BTreeMap<String, String> {
    let (path, bin) = (assembly.image.environment().remove("PATH").unwrap_or_default(), format!("{prefix}/bin"));
    let path = if path.split(':').any(|entry| entry == bin) { path } else { format!("{bin}:{path}") };
    file.variables.into_iter().chain([("PATH".into(), path), ("CONDA_PREFIX".into(), prefix.to_string())]).collect()
}

/// Adds what the packages' activation sets, since a container runs no such script. `assembly` has the packages.
pub(super) fn activate(assembly: &Assembly, plan: &mut Plan) -> Result<()> {
    let (store, prefix) = (assembly.machine.store, assembly.tree.resolve(plan.prefix.as_str())?);
    let mut own = std::collections::BTreeSet::new();
    for pin in &plan.packages {
        let contents = Contents::of(store, pin)?;
        own.extend(
            contents.paths().filter(|path| path.starts_with("etc/conda/")).map(|path| format!("{prefix}/{path}")),
        );
    }
    let named =
        |folder: &'static str, ending| own.iter().filter(move |path| path.contains(folder) && path.ends_with(ending));
    let mut tables = BTreeMap::<_, BTreeMap<String, String>>::new();
    layer::read_files(
        store,
        &assembly.image.layers,
        named("/env_vars.d/", ".json").cloned().collect(),
        |path, content| {
            tables.insert(path.to_owned(), serde_json::from_reader(content)?);
            Ok(())
        },
    )?;
    plan.env = tables.into_values().flatten().chain(plan.env.clone()).collect();
    let scripts: Vec<_> = named("/activate.d/", ".sh").map(|path| format!("/{path}")).collect();
    if !scripts.is_empty() {
        let shell = if assembly.tree.find("/bin/bash").is_some() { "/bin/bash" } else { "/bin/sh" };
        let job = Job::new([shell, "-c", ACTIVATE, "activate"].map(str::to_owned).into_iter().chain(scripts));
        let mut job = job.with_variables(assembly.image.environment()).with_variables(plan.env.clone());
        job.environment.remove("BASH_ENV");
        let said =
            assembly.machine.sandbox.output(&assembly.image.layers, &job)?.require("conda's activation")?.text()?;
        let Some((before, after)) = said.split_once("\0\0").filter(|(_, after)| !after.is_empty()) else {
            bail!("one of conda's activation scripts ends the shell");
        };
        let set = after.split('\0').filter(|pair| before.split('\0').all(|old| old != *pair));
        // These serve the shell, or deactivating.
        let is_wanted = |name: &str| !["_", "PWD", "OLDPWD", "SHLVL"].contains(&name) && !name.contains("BACKUP");
        let set = set.filter_map(|pair| pair.split_once('=')).filter(|(name, _)| is_wanted(name));
        plan.env.extend(set.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }

    Ok(())
}
