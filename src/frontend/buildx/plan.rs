//! What mlimg does for a target. All that it cannot honour is refused here, before anything is built.

use std::collections::BTreeMap;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use oci_spec::distribution::Reference;

use super::entry::{Entry, boolean};
use super::output::{Annotations, Destination, Output};
use super::target::{Table, Target};
use crate::machine::grants::{Grants, Host, Reruns, Secret, ssh_keys};
use crate::machine::sandbox::{Limit, Resource};
use crate::oci::image::{FileForm, Location, Platform};
use crate::report::Problem;
use crate::text;

pub enum Context {
    Folder(PathBuf),
    /// A git repository, or the address of an archive or a Dockerfile.
    Remote(String),
    /// An archive or a Dockerfile.
    StandardInput,
}

pub enum DockerfileAt {
    Usual,
    /// It starts at the working folder, unless the context is no folder here. It then starts at that.
    Path(PathBuf),
    Text(String),
    StandardInput,
}

pub enum NamedContext {
    Image(Location),
    /// The image of another target.
    Target(String),
    Folder(PathBuf),
    Remote(String),
}

pub struct Plan {
    pub name: String,
    pub context: Context,
    pub dockerfile: DockerfileAt,
    pub contexts: BTreeMap<String, NamedContext>,
    pub stage: Option<String>,
    pub arguments: Table,
    pub labels: Table,
    /// With none, it is this machine's.
    pub platforms: Vec<Platform>,
    pub outputs: Vec<Output>,
    pub cache_from: Vec<Reference>,
    pub cache_to: Vec<Reference>,
    pub has_sbom: bool,
    pub has_provenance: bool,
    /// Whether a base comes from its registry even if Docker's engine has an image of that name.
    pub pulls: bool,
    pub has_no_network: bool,
    pub grants: Grants,
}

fn is_remote(place: &str) -> bool {
    ["http://", "https://", "git://", "ssh://", "git@"].iter().any(|start| place.starts_with(start))
}

fn local(place: &str) -> PathBuf {
    Some(place.trim_start_matches("cwd://")).filter(|path| !path.is_empty()).unwrap_or(".").into()
}

impl Plan {
    /// For `build`, whose `--file` starts at the working folder.
    pub fn of_flags(target: &Target) -> Result<Self> {
        Ok(Self::new(String::new(), target).map_err(|error| Problem { exit_code: 2, ..Problem::of(&error) })?)
    }

    /// For `bake`, whose `dockerfile` starts at the context.
    pub fn of_bake(name: &str, target: &Target) -> Result<Self> {
        let plan = Self::new(name.to_owned(), target).with_context(|| format!("the target {name}"));
        let mut plan = plan.map_err(|error| Problem { exit_code: 2, ..Problem::of(&error) })?;
        let starts_here = target.dockerfile.as_ref().is_some_and(|path| path.starts_with("cwd://"));
        match (&plan.context, &mut plan.dockerfile) {
            (Context::StandardInput, _) | (_, DockerfileAt::StandardInput) => {
                bail!(Problem::usage(format!("the target {name} cannot read standard input")));
            }
            (_, DockerfileAt::Path(path)) if starts_here => *path = std::path::absolute(&*path)?,
            (Context::Folder(folder), DockerfileAt::Path(path)) => *path = folder.join(&*path),
            _ => {}
        }
        Ok(plan)
    }

    /// The other targets whose images it needs.
    pub fn links(&self) -> impl Iterator<Item = &str> {
        self.contexts.values().filter_map(|context| match context {
            NamedContext::Target(name) => Some(name.as_str()),
            _ => None,
        })
    }

    fn new(name: String, target: &Target) -> Result<Self> {
        refuse_what_mlimg_lacks(target)?;
        let context = match target.context.as_deref().unwrap_or(".") {
            "-" => Context::StandardInput,
            place if is_remote(place) => Context::Remote(place.to_owned()),
            place => Context::Folder(local(place)),
        };
        let dockerfile = match (&target.dockerfile_inline, target.dockerfile.as_deref().unwrap_or_default()) {
            (Some(text), _) if !text.is_empty() => DockerfileAt::Text(text.clone()),
            (_, "") => DockerfileAt::Usual,
            (_, "-") if matches!(context, Context::StandardInput) => bail!("only one thing can come on standard input"),
            (_, "-") => DockerfileAt::StandardInput,
            (_, place) if is_remote(place) => bail!("mlimg cannot take --file from an address; download it first"),
            (_, place) => DockerfileAt::Path(local(place)),
        };
        let contexts = target.contexts.iter().map(|(name, place)| {
            Ok((name.to_lowercase(), named_context(place).with_context(|| format!("the build context {name}"))?))
        });
        let platforms = platforms_of(target)?;
        let outputs = outputs_of(target, platforms.len())?;
        let has_sbom = is_attested(target, "sbom", &outputs)?.unwrap_or(false);
        let has_no_default =
            std::env::var("BUILDX_NO_DEFAULT_ATTESTATIONS").is_ok_and(|it| boolean(&it).unwrap_or(false));
        let has_provenance = is_attested(target, "provenance", &outputs)?.unwrap_or(!has_no_default);
        let network = target.network.as_deref().unwrap_or_default();
        ensure!(["", "default", "host", "none"].contains(&network), "mlimg cannot honour --network {network}");
        Ok(Self {
            name,
            context,
            dockerfile,
            contexts: contexts.collect::<Result<_>>()?,
            stage: target.target.clone().filter(|stage| !stage.is_empty()),
            arguments: target.args.clone(),
            labels: target.labels.clone(),
            platforms,
            outputs,
            cache_from: caches(&target.cache_from, "--cache-from")?,
            cache_to: caches(target.cache_to.as_deref().unwrap_or_default(), "--cache-to")?,
            has_sbom,
            has_provenance,
            pulls: target.pull == Some(true),
            has_no_network: network == "none",
            grants: Grants { host_network: network == "host", ..grants_of(target)? },
        })
    }
}

fn refuse_what_mlimg_lacks(target: &Target) -> Result<()> {
    if let Some(call) = target.call.as_deref().filter(|call| !["", "build"].contains(call)) {
        bail!("mlimg only builds, and cannot honour --call {call}");
    }
    for (name, value) in [("policy", &target.policy), ("resources", &target.resources)] {
        let is_empty = |value: &serde_json::Value| value.as_array().is_some_and(Vec::is_empty);
        ensure!(value.as_ref().is_none_or(is_empty), "mlimg cannot honour `{name}`");
    }
    Ok(())
}

fn named_context(place: &str) -> Result<NamedContext> {
    if let Some(image) = place.strip_prefix("docker-image://") {
        return Ok(NamedContext::Image(image.parse()?));
    }
    if let Some(layout) = place.strip_prefix("oci-layout://") {
        // A digest decides, whatever the tag.
        let (tagged, digest) = layout.split_once('@').map_or((layout, None), |(tagged, digest)| (tagged, Some(digest)));
        let (folder, tag) = tagged.split_once(':').map_or((tagged, None), |(folder, tag)| (folder, Some(tag)));
        let form = FileForm::Layout { folder: std::path::absolute(folder)?, tag: digest.or(tag).map(str::to_owned) };
        return Ok(NamedContext::Image(Location::File(form)));
    }
    Ok(match place.strip_prefix("target:") {
        Some(target) => NamedContext::Target(target.to_owned()),
        None if is_remote(place) => NamedContext::Remote(place.to_owned()),
        None if local(place).is_dir() => NamedContext::Folder(local(place)),
        None => bail!("there is no folder {place}"),
    })
}

fn platforms_of(target: &Target) -> Result<Vec<Platform>> {
    let mut platforms = Vec::new();
    for name in target.platforms.iter().flatten().flat_map(|names| names.split(',')).map(str::trim) {
        let platform = if name == "local" { Platform::HOST } else { Platform::spelled(name)? };
        platforms.extend((!platforms.contains(&platform)).then_some(platform));
    }
    Ok(platforms)
}

fn outputs_of(target: &Target, count_of_platforms: usize) -> Result<Vec<Output>> {
    let usual = [Entry::of([("type", "image")])];
    let tags = target.tags.as_deref().unwrap_or_default();
    let annotations = Annotations::parse(&target.annotations, "manifest")?;
    let output = |entry: &Entry| {
        let output = Output::parse(entry, tags, &annotations)?;
        let holds_one = matches!(output.destination, Destination::Engine | Destination::DockerArchive(_));
        ensure!(!holds_one || count_of_platforms <= 1, "it takes one platform; push the image, or use `type=oci`");
        Ok(output)
    };
    let entries = target.output.as_deref().filter(|entries| !entries.is_empty()).unwrap_or(&usual);
    entries.iter().map(|entry| output(entry).with_context(|| format!("the output `{}`", entry.kind()))).collect()
}

/// `None` if the target does not say.
fn is_attested(target: &Target, kind: &str, outputs: &[Output]) -> Result<Option<bool>> {
    if let Some(other) = target.attest.iter().find(|entry| !["sbom", "provenance"].contains(&entry.kind())) {
        bail!("mlimg has no attestation `{}`", other.kind());
    }
    let Some(entry) = target.attest.iter().rfind(|entry| entry.kind() == kind) else { return Ok(None) };
    let is_wanted = entry.get("disabled").is_none();
    ensure!(!is_wanted || entry.get("generator").is_none(), "mlimg writes its own SBOMs, and runs no `generator`");
    let is_a_file = |output: &Output| {
        use Destination::{Folder, Layout, OciArchive, Tar};
        matches!(output.destination, Folder { .. } | Layout(_) | OciArchive(_) | Tar { .. })
    };
    ensure!(
        !(is_wanted && outputs.iter().any(is_a_file)),
        "mlimg attaches `{kind}` only to an image in a registry; leave out --{kind} or --attest for this output"
    );
    Ok(Some(is_wanted))
}

/// A cache changes no result, so one that mlimg lacks is only skipped.
fn caches(entries: &[Entry], flag: &str) -> Result<Vec<Reference>> {
    let mut references = Vec::new();
    for entry in entries {
        if entry.kind() != "registry" {
            tracing::warn!("{flag} type={} is skipped, as mlimg's cache is in a registry", entry.kind());
        } else if flag == "--cache-to" && entry.get("mode") != Some("max") {
            tracing::warn!("{flag} is skipped without mode=max, as mlimg's cache has the files of every stage");
        } else {
            let name = entry.get("ref").with_context(|| format!("{flag} needs a `ref`"))?;
            references.push(name.parse().ok().with_context(|| format!("`{name}` of {flag} is not an image's name"))?);
        }
    }
    Ok(references)
}

fn grants_of(target: &Target) -> Result<Grants> {
    let mut grants = Grants::default();
    for entry in &target.secret {
        let id = entry.get("id").unwrap_or_default();
        let secret = match (entry.get("src"), entry.get("env")) {
            // A fork's pull request has none of a repository's secrets.
            (_, Some(name)) if std::env::var_os(name).is_none() => Secret::Empty,
            (_, Some(name)) => Secret::Variable(name),
            (None, None) if std::env::var_os(id).is_some() => Secret::Variable(id),
            (file, None) => Secret::File(Path::new(file.unwrap_or(id))),
        };
        grants.secrets.insert(id.to_owned(), secret.read(id)?);
    }
    let keys_of =
        |entry: &Entry| ssh_keys(entry.get("id").unwrap_or("default"), entry.get("paths").unwrap_or_default());
    grants.ssh = target.ssh.iter().map(keys_of).collect::<Result<_>>()?;
    for (name, address) in &target.extra_hosts {
        let stated = address.split(',').next().unwrap_or_default().trim_matches(['[', ']']);
        let host = if stated == "host-gateway" { Ok(Host::ThisMachine) } else { stated.parse().map(Host::At) };
        ensure!(url::Host::parse(name).is_ok(), "`{name}` of --add-host is no host's name");
        grants
            .hosts
            .insert(name.to_lowercase(), host.ok().with_context(|| format!("--add-host gives {name} no address"))?);
    }
    for limit in &target.ulimits {
        let (resource, limits) = ulimit(limit).with_context(|| format!("mlimg cannot honour --ulimit {limit}"))?;
        grants.limits.insert(resource, limits);
    }
    if let Some(size) = &target.shm_size {
        let bytes = text::size(size).with_context(|| format!("`{size}` of --shm-size is no size"))?;
        grants.shared_memory = Some(bytes).filter(|bytes| *bytes > 0);
    }
    grants.reruns = match (target.no_cache, &target.no_cache_filter) {
        (Some(true), _) => Reruns::All,
        (_, stages) => Reruns::OfStages(stages.iter().flat_map(|it| it.split(',')).map(str::to_lowercase).collect()),
    };
    Ok(grants)
}

/// `NAME=SOFT[:HARD]`
fn ulimit(text: &str) -> Option<(Resource, (Limit, Limit))> {
    let (name, values) = text.split_once('=')?;
    let (soft, hard) = values.split_once(':').unwrap_or((values, values));
    let limit = |text: &str| if text == "-1" { Some(None) } else { text.parse().ok().map(Some) };
    Some((serde_json::from_value(name.into()).ok()?, (limit(soft)?, limit(hard)?)))
}
