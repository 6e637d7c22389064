//! Locks the bootstrap and `[apt]`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};

use super::{Locker, Upgrade};
use crate::documents::installed;
use crate::documents::lockfile::{self, Lock};
use crate::documents::manifest::{Base, Repository};
use crate::execute::Assembly;
use crate::machine::gpu;
use crate::machine::sandbox::require_runnable;
use crate::oci::image::Platform;
use crate::packages::apt::{self, Plan, Release, Request, Source, Trust, Wanted};
use crate::packages::python::Link;
use crate::platform::WebUrl;
use crate::platform::store::Digest;
use crate::report::Problem;
use crate::text;

const APT: &str = "/usr/bin/apt-get";

impl Locker<'_> {
    pub(super) fn bootstrap(
        &self,
        suite: Option<String>,
        mirror: Option<&WebUrl>,
        keyring: Option<&Link>,
        previous: Option<&lockfile::Base>,
        platform: Platform,
    ) -> Result<lockfile::Base> {
        // The host's release applies to the first lock only.
        let suite = suite.or_else(|| previous?.suite.clone()).map_or_else(Release::host_suite, Ok)?;
        let earlier = previous.and_then(|previous| previous.bootstrap.as_ref()).filter(|_| !self.upgrade.frees("base"));
        let plan = self.plan(Digest::of_value(&(&suite, mirror, keyring))?, earlier, |keys| {
            require_runnable(platform)?;
            let sources = self.release(&suite, earlier, keys)?.sources(self.machine, platform)?;
            apt::solve_bootstrap(self.machine, platform, sources, self.preferred(earlier))
        })?;
        Ok(lockfile::Base { suite: Some(suite), layers: 1, bootstrap: Some(plan), ..lockfile::Base::default() })
    }

    pub(super) fn apt(&self, assembly: &Assembly, lock: &Lock, earlier: Option<&Plan>) -> Result<Option<Plan>> {
        let (wishes, installed) = (
            &self.manifest.sections.apt,
            installed::debs(self.machine.store, &assembly.tree, assembly.platform.architecture())?,
        );
        let mut wanted: Vec<_> = wishes.packages.iter().cloned().collect();
        if self.manifest.sections.user.as_ref().is_some_and(|user| user.sudo)
            && assembly.tree.find("/usr/bin/sudo").is_none()
        {
            match assembly.tree.find(APT) {
                Some(_) => wanted.push(Wanted { name: "sudo".into(), version: None }),
                // One of them may install it.
                None if !self.manifest.sections.steps.is_empty() => {}
                None => bail!(
                    Problem::failed("the user is to have sudo, but the base has neither sudo nor apt")
                        .hint("install it in a step, or take `sudo` out of [user]")
                ),
            }
        }
        let is_removed = |name: &&String| {
            wishes.remove.iter().any(|glob| glob.matches(name)) && !wanted.iter().any(|wanted| wanted.name == **name)
        };
        let remove: Vec<_> = installed.keys().filter(is_removed).cloned().collect();
        let plan = self.debs(assembly, lock, wanted, remove, true, earlier)?;
        let is_lost = |wanted: &&Wanted| plan.as_ref().is_some_and(|plan| plan.removed.contains_key(&wanted.name));
        if let Some(lost) = wishes.packages.iter().find(is_lost) {
            let problem = Problem::failed(format!("the rest of [apt] would remove {lost}, which is in `packages`"));
            bail!(problem.hint("it conflicts with another package there, or needs one that is in `remove`"));
        }
        plan.iter().try_for_each(refuse_driver)?;
        Ok(plan)
    }

    /// What a step or a source build needs on top of the image's packages.
    pub(super) fn apt_tools(
        &self,
        assembly: &Assembly,
        lock: &Lock,
        wanted: &BTreeSet<Wanted>,
        earlier: Option<&Plan>,
    ) -> Result<Option<Plan>> {
        self.debs(assembly, lock, wanted.iter().cloned().collect(), Vec::new(), false, earlier)
    }

    /// What it takes to make these changes to the packages of `assembly`; `None` if nothing.
    fn debs(
        &self,
        assembly: &Assembly,
        lock: &Lock,
        mut wanted: Vec<Wanted>,
        remove: Vec<String>,
        is_for_image: bool,
        earlier: Option<&Plan>,
    ) -> Result<Option<Plan>> {
        let (wishes, installed) = (
            &self.manifest.sections.apt,
            installed::debs(self.machine.store, &assembly.tree, assembly.platform.architecture())?,
        );

        let (reinstall, upgrade) = (is_for_image && wishes.reinstall, is_for_image && wishes.upgrade);
        // What the base has stays as it is, unless another version is asked for. apt is still told
        // of an exact version, which it would otherwise be free to change.
        let is_met = |wanted: &Wanted| {
            !reinstall
                && installed
                    .get(&wanted.name)
                    .is_some_and(|has| wanted.version.as_ref().is_none_or(|version| *version == has.version))
        };
        let adds_nothing = !upgrade && wanted.iter().all(is_met);
        wanted.retain(|wanted| wanted.version.is_some() || !is_met(wanted));
        if adds_nothing && remove.is_empty() {
            return Ok(None);
        }
        if assembly.tree.find(APT).is_none() {
            bail!(
                Problem::failed("the base has no apt, so [apt] cannot be applied")
                    .hint("take out [apt] and the `apt` tools of steps and builds, or use a Debian or Ubuntu base")
            );
        }
        let platform = lock.platform();
        let stage = lock.base.stage.as_ref().map(|stage| Digest::of_value(&stage.portable())).transpose()?;
        let base = (lock.base.digest.or(stage), lock.base.bootstrap.as_ref().map(Plan::key));
        let question = Digest::of_value(&(base, &wanted, &remove, wishes.base_sources, &wishes.repositories))?;
        let question = if reinstall { Digest::of_value(&(question, reinstall))? } else { question };
        let question = if upgrade { Digest::of_value(&(question, "upgrade"))? } else { question };
        let plan = self.plan(
            // Tools lie on the image's own packages.
            lock.apt.as_ref().map_or(Ok(question), |below| Digest::of_value(&(question, below.key())))?,
            earlier,
            |keys| {
                require_runnable(platform)?;
                self.machine.sandbox.require_many_ids("installing apt packages")?;
                let mut sources = match &lock.base.suite {
                    _ if wishes.base_sources == Some(false) || adds_nothing => Vec::new(),
                    Some(suite) => self.release(suite, earlier, keys)?.sources(self.machine, platform)?,
                    None => apt::base_sources(self.machine, &assembly.tree, platform)?,
                };
                for repository in &wishes.repositories {
                    let trust = repository.key().map_or(Ok(Trust::Unchecked), |key| self.key(key, earlier, keys))?;
                    let Repository { url, suite, components, .. } = repository;
                    let source = Source::new(url.clone(), suite.as_str(), components, trust);
                    // apt refuses one repository with two keys.
                    sources.retain(|other| !other.is_same_place(&source));
                    sources.push(source);
                }
                let (install, remove, preferred) = (wanted.clone(), remove.clone(), self.preferred(earlier));
                let request = Request { platform, sources, install, reinstall, upgrade, remove, preferred };
                apt::solve(self.machine, &assembly.image.layers[..assembly.apt_top], &request)
            },
        )?;
        Ok(Some(plan))
    }

    /// The earlier plan if it answers the same question, else a new one from `solve`, which
    /// notes the keys that it downloads.
    fn plan(
        &self,
        inputs: Digest,
        earlier: Option<&Plan>,
        solve: impl FnOnce(&mut BTreeMap<WebUrl, Digest>) -> Result<Plan>,
    ) -> Result<Plan> {
        let stands = |plan: &&Plan| {
            plan.inputs == Some(inputs)
                && !matches!(self.upgrade, Upgrade::All)
                && !plan.packages.iter().any(|deb| self.upgrade.frees(&deb.name))
        };
        if let Some(plan) = earlier.filter(stands) {
            return Ok(plan.clone());
        }
        let mut keys = BTreeMap::new();
        let plan = solve(&mut keys)?;
        let pins = |plan: &Plan| plan.packages.iter().map(|deb| deb.sha256).collect::<Vec<_>>();
        let snapshot = earlier.filter(|earlier| pins(earlier) == pins(&plan)).unwrap_or(&plan).snapshot.clone();
        Ok(Plan { inputs: Some(inputs), keys, snapshot, ..plan })
    }

    fn preferred(&self, earlier: Option<&Plan>) -> BTreeMap<String, String> {
        let debs = earlier.iter().flat_map(|plan| &plan.packages).filter(|deb| !self.upgrade.frees(&deb.name));
        debs.map(|deb| (deb.name.clone(), deb.version.clone())).collect()
    }

    fn release(&self, suite: &str, earlier: Option<&Plan>, keys: &mut BTreeMap<WebUrl, Digest>) -> Result<Release> {
        let Base::Bootstrap { mirror, keyring, .. } = &self.manifest.sections.base else {
            bail!("the base is no bootstrap")
        };
        let keyring = keyring.as_ref().map(|key| self.key(key, earlier, keys)).transpose()?;
        Ok(Release { suite: suite.to_owned(), mirror: mirror.clone(), keyring })
    }

    fn key(&self, key: &Link, earlier: Option<&Plan>, keys: &mut BTreeMap<WebUrl, Digest>) -> Result<Trust> {
        let bytes = match key.within(&self.manifest.folder()) {
            Link::Path(path) => fs_err::read(path)?,
            Link::Url(url) => {
                let bytes = self.machine.http.bytes(&url)?;
                let pinned =
                    earlier.and_then(|plan| plan.keys.get(&url)).filter(|_| !matches!(self.upgrade, Upgrade::All));
                if pinned.is_some_and(|pinned| *pinned != Digest::of(&bytes)) {
                    let problem = Problem::failed(format!("the key at {url} is not the one that was locked"));
                    bail!(problem.hint("if its owner did change it, run `mlimg lock MANIFEST --upgrade`"));
                }
                keys.insert(url, Digest::of(&bytes));
                bytes
            }
        };
        Trust::keyring(bytes).with_context(|| format!("cannot use the key {key}"))
    }
}

/// A runtime cannot put the host's driver where the image has one, and no other matches the kernel's.
fn refuse_driver(plan: &Plan) -> Result<()> {
    let Some(driver) = plan.packages.iter().find(|deb| gpu::libraries::is_driver_package(&deb.name)) else {
        return Ok(());
    };
    let mut chain = vec![driver];
    while let Some(user) =
        plan.packages.iter().find(|deb| chain[0].required_by.contains(&deb.name) && !chain.contains(deb))
    {
        chain.insert(0, user);
    }
    let chain = text::join(chain.iter().map(|deb| &deb.name), " -> ");
    let problem = Problem::failed(format!(
        "{} is part of the GPU driver, which must come from the host\nrequired by: {chain}",
        driver.name
    ));
    bail!(problem.hint("take the toolkit from NVIDIA's own repository, whose packages do not depend on a driver"))
}
