//! Has the image's own apt check the signatures and choose the packages.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use percent_encoding::percent_decode_str;
use reqwest::header::HeaderMap;

use super::deb::{self, NEEDS};
use super::fetch::{config_value, download, host_config};
use super::plan::{Action, Deb, Plan, Step, Wanted};
use super::sources::{SNAPSHOT, Source, Trust, truth};
use crate::machine::Machine;
use crate::machine::sandbox::{INPUTS, Job};
use crate::oci::image::Platform;
use crate::oci::layer::Layer;
use crate::platform::http::loopback::{self, Reply};
use crate::platform::store::PARALLEL_TRANSFERS;
use crate::platform::{WebUrl, parallel};
use crate::report::{Problem, progress::Task};
use crate::text;

pub struct Request {
    pub platform: Platform,
    pub sources: Vec<Source>,
    pub install: Vec<Wanted>,
    /// Whether those of `install` that are there already are installed again.
    pub reinstall: bool,
    /// Whether all that is installed gets its updates.
    pub upgrade: bool,
    pub remove: Vec<String>,
    /// Earlier pins, kept where they still can be.
    pub preferred: BTreeMap<String, String>,
}

/// Also downloads what was chosen.
pub fn solve(machine: &Machine, layers: &[Layer], request: &Request) -> Result<Plan> {
    let mut urls: Vec<_> = request.sources.iter().map(|source| &source.url).collect();
    urls.sort();
    urls.dedup();
    let (answer, addresses) = ask_apt(machine, layers, request, &urls)?;
    let mut plan = Plan::default();
    let mut replaced = BTreeMap::new();
    for line in answer.lines() {
        let words: Vec<_> = line.split(' ').collect();
        let base_version = words.get(2).and_then(|word| word.strip_prefix('[')?.strip_suffix(']')).map(str::to_owned);
        let (action, package) = match words[..] {
            ["Inst", name, ..] => (Action::Unpack, name.to_owned()),
            ["Conf", name, ..] => (Action::Configure, name.to_owned()),
            ["Remv" | "Purg", name, ..] => (Action::Remove, name.to_owned()),
            _ => continue,
        };
        match action {
            Action::Unpack => replaced.extend(base_version.map(|version| (package.clone(), version))),
            Action::Remove => plan.removed.extend([(package.clone(), base_version.unwrap_or_default())]),
            Action::Configure => {}
        }
        plan.order.push(Step { action, package });
    }
    // The install ends by configuring whatever is left.
    while plan.order.pop_if(|step| step.action == Action::Configure).is_some() {}

    let mut chosen = Vec::new();
    for line in answer.lines().filter(|line| line.starts_with('\'')) {
        let (deb, url) = parse_download(line, &addresses, &urls, request).with_context(|| {
            format!(
                "apt offers a file with no SHA-256, or from an unknown source: {}",
                line.split(' ').nth(1).unwrap_or(line)
            )
        })?;
        chosen.push((Deb { replaces: replaced.remove(&deb.name), ..deb }, url));
    }
    chosen.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    parallel::map(PARALLEL_TRANSFERS, &chosen, |(deb, url)| download(machine, deb, url))?;
    plan.packages = chosen.into_iter().map(|(deb, _)| deb).collect();
    // apt sometimes removes a package only to install it again later.
    plan.removed.retain(|name, _| !plan.packages.iter().any(|deb| deb.name == *name));
    explain(machine, &mut plan.packages)?;
    plan.snapshot = Some(super::plan::now_as_snapshot());
    Ok(plan)
}

/// Returns apt's output, and the address under which it saw each of `urls`.
fn ask_apt(machine: &Machine, layers: &[Layer], request: &Request, urls: &[&WebUrl]) -> Result<(String, Vec<String>)> {
    let _task = Task::start("Resolving apt packages", None);
    let relay = |path: &str| {
        let (position, rest) = path.split_once('/').context("apt asked for an unknown path")?;
        let url = urls.get(position.parse::<usize>()?).context("apt asked for an unknown source")?;
        let response = machine.http.get(&url.below(rest)?, &HeaderMap::new())?;
        let (status, length) = (response.status().as_u16(), response.content_length());
        Ok(Reply { status, length, content_type: "application/octet-stream", body: Box::new(response) })
    };
    let ((output, addresses), relay_error) = loopback::serve(relay, |server| {
        let inputs = machine.store.temporary_folder()?;
        let (proxy, path) = server.rsplit_once('/').context("the relay has no path")?;
        // With the relay as its proxy apt sees each source's own host, which the base's preferences may name.
        let address = |url: &&WebUrl| {
            let host = request.sources.iter().find(|source| source.url == **url).map_or("", |source| &source.host);
            format!("http://{host}/{path}/{}", urls.binary_search(url).unwrap_or_default())
        };
        write_inputs(inputs.path(), request, proxy, |url| address(&url))?;
        let fixed = ["sh", "-c", include_str!("solve.sh"), INPUTS].map(str::to_owned).into_iter();
        let action = if request.upgrade { &["upgrade", "--with-new-pkgs"][..] } else { &["install"] };
        let wishes =
            request.install.iter().map(Wanted::to_string).chain(request.remove.iter().map(|name| format!("{name}-")));
        let job = Job {
            network: true,
            ..Job::new(
                fixed
                    .chain(action.iter().map(|word| (*word).to_owned()))
                    .chain(request.reinstall.then(|| "--reinstall".into()))
                    .chain(wishes),
            )
            .with_inputs(inputs.path(), false)
        };
        Ok((machine.sandbox.output(layers, &job)?, urls.iter().map(address).collect::<Vec<_>>()))
    })?;
    if output.succeeded() {
        return Ok((output.text()?, addresses));
    }
    if let Some(error) = relay_error {
        return Err(error.context("cannot read an apt repository"));
    }
    let mut message = output.stderr;
    for (address, url) in addresses.iter().zip(urls).rev() {
        message = message.replace(address, url.as_folder());
    }
    let is_chatter = |line: &&str| {
        ["Get:", "Ign:", "Hit:", "Reading ", "Building ", "Fetched "].iter().any(|start| line.starts_with(start))
    };
    let message = text::tail(&text::join(message.lines().filter(|line| !is_chatter(line)), "\n"), 25);
    bail!(
        Problem::failed(format!("apt cannot do what [apt] asks:\n{message}"))
            .hint("check the names and versions, and each repository's address and key; `base-sources = false` leaves out the base's. \
                If the base's release has ended, set its archive's new place, such as old-releases, under [archives] in mlimg's settings")
    )
}

fn write_inputs(folder: &Path, request: &Request, proxy: &str, address: impl Fn(&WebUrl) -> String) -> Result<()> {
    let mut sources = String::new();
    for (position, source) in request.sources.iter().enumerate() {
        writeln!(sources, "Types: deb\nURIs: {}\nSuites: {}", address(&source.url), source.suite)?;
        if !source.components.is_empty() {
            writeln!(sources, "Components: {}", source.components.join(" "))?;
        }
        for (field, value) in &source.options {
            if *field != SNAPSHOT {
                writeln!(sources, "{field}: {value}")?;
            } else if truth(value).is_none() {
                bail!(
                    Problem::failed(format!("the base holds {} to the snapshot {value}", source.url))
                        .hint("set `base-sources = false` in [apt], and add that snapshot's address as a repository")
                );
            }
        }
        match &source.trust {
            Trust::Stated(None) => {}
            Trust::Stated(Some(keys)) => writeln!(sources, "Signed-By: {}", keys.replace('\n', "\n "))?,
            Trust::Unchecked => writeln!(sources, "Trusted: yes")?,
            Trust::Keyring(keyring) => {
                // apt wants one name for the key of a suite that is listed twice.
                let is_same = |other: &Source| matches!(&other.trust, Trust::Keyring(bytes) if bytes == keyring);
                let name = format!("{}.gpg", request.sources.iter().position(is_same).unwrap_or(position));
                fs_err::write(folder.join(&name), keyring)?;
                writeln!(sources, "Signed-By: {INPUTS}/{name}")?;
            }
        }
        sources.push('\n');
    }
    fs_err::create_dir(folder.join("sources"))?;
    fs_err::write(folder.join("sources/all.sources"), sources)?;

    let pins = request
        .preferred
        .iter()
        .map(|(name, version)| format!("Package: {name}\nPin: version {version}\nPin-Priority: 991\n"));
    fs_err::write(folder.join("preferences"), text::join(pins, "\n"))?;

    let mut config = include_str!("solve.conf").to_owned();
    let architecture = request.platform.architecture();
    writeln!(config, "Dir::Etc::SourceParts \"{INPUTS}/sources\";\nAPT::Architecture \"{architecture}\";")?;
    writeln!(config, "Acquire::http::Proxy \"{proxy}\";")?;
    // A machine whose mirror lags, or whose clock is off, says so in its own apt's settings.
    for key in ["Acquire::Check-Valid-Until", "Acquire::Check-Date"] {
        if let Some(value) = config_value(host_config(), key) {
            writeln!(config, "{key} \"{value}\";")?;
        }
    }
    Ok(fs_err::write(folder.join("apt.conf"), config)?)
}

/// Reads `'URL' NAME_VERSION_ARCHITECTURE.deb SIZE SHA256:HASH`.
fn parse_download<'a>(
    line: &str,
    addresses: &[String],
    urls: &[&'a WebUrl],
    request: &Request,
) -> Option<(Deb, &'a WebUrl)> {
    let [address, saved_as, size, hash] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    let below = |(source, url): (&String, &&'a WebUrl)| {
        Some((address.trim_matches('\'').strip_prefix(source)?.strip_prefix('/')?, *url))
    };
    let (file, url) = addresses.iter().zip(urls).find_map(below)?;
    let [name, version, architecture] = saved_as.rsplit_once('.')?.0.split('_').collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_native = architecture == "all" || architecture == request.platform.architecture();
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let deb = Deb {
        name: if is_native { decode(name) } else { format!("{}:{architecture}", decode(name)) },
        version: decode(version),
        from: request.sources.iter().find(|source| source.url == *url)?.archive(),
        file: decode(file.trim_start_matches("./")),
        sha256: hash.strip_prefix("SHA256:")?.parse().ok()?,
        size: size.parse().ok()?,
        replaces: None,
        required_by: Vec::new(),
    };
    Some((deb, url))
}

/// Fills in who required each package.
fn explain(machine: &Machine, packages: &mut [Deb]) -> Result<()> {
    let controls = parallel::map(machine.workers, packages, |deb| {
        deb::control(machine.store, &deb.sha256).with_context(|| format!("cannot read {}", deb.file))
    })?;
    let needs: Vec<_> = controls.iter().map(|control| deb::relations(control, NEEDS).concat()).collect();
    let names: Vec<_> = packages.iter().map(|deb| deb.name.clone()).collect();
    for (deb, control) in packages.iter_mut().zip(&controls) {
        let provided = deb::relations(control, &["Package", "Provides"]).concat();
        let users = names.iter().zip(&needs).filter(|(_, needs)| needs.iter().any(|name| provided.contains(name)));
        deb.required_by = users.map(|(name, _)| name.clone()).collect();
    }
    Ok(())
}
