//! What a user asks of conda: specs, an `environment.yml`, or a `pixi.lock`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use rattler_conda_types::{MatchSpec, PackageRecord, ParseStrictness};
use rattler_lock::{LockFile, PypiPackageData, UrlOrPath};
use serde::Deserialize;

use super::Channel;
use crate::packages::python::Link;
use crate::packages::python::index::Listing;
use crate::packages::python::project::Locked;
use crate::platform::store::Digest;
use crate::platform::{WebUrl, files};
use crate::report::Problem;
use crate::text;
use crate::text::serde_as_text;

const MOST_BRACKETS: usize = 32;

/// Such as `numpy>=2` or `nvidia::cuda-nvcc=12.8`.
#[derive(Debug, Clone, derive_more::Display)]
#[display("{}{matcher}", channel.as_ref().map_or(String::new(), |channel| format!("{channel}::")))]
pub struct Spec {
    pub name: String,
    pub channel: Option<Channel>,
    pub(super) matcher: MatchSpec,
}

impl FromStr for Spec {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (channel, rest) =
            text.trim().rsplit_once("::").map_or((None, text), |(channel, rest)| (Some(channel), rest));
        let invalid = || format!("`{}` is not a conda package's name with its versions", text::redact(text));
        // The parser takes a level of the stack for each.
        ensure!(rest.matches('(').count() <= MOST_BRACKETS, "a conda package has more than {MOST_BRACKETS} brackets");
        let matcher = MatchSpec::from_str(rest, ParseStrictness::Lenient).with_context(invalid)?;
        let name = matcher.name.as_exact().filter(|_| matcher.url.is_none() && matcher.channel.is_none());
        let name = name.with_context(invalid)?.as_normalized().to_owned();
        let channel = channel.map(|channel| channel.trim_end_matches("/noarch").trim_end_matches("/linux-64").parse());
        Ok(Self { name, channel: channel.transpose()?, matcher })
    }
}

serde_as_text!(Spec);

/// What a file says for one platform.
#[derive(Default)]
pub struct Environment {
    pub channels: Vec<Channel>,
    /// Whether it lists `nodefaults`.
    pub has_only_its_channels: bool,
    pub specs: Vec<Spec>,
    pub variables: BTreeMap<String, String>,
    /// Lines of a requirements file.
    pub pip: Vec<String>,
    /// A lock's packages, each with its channel and file, in place of `specs`.
    pub locked: Option<Vec<(PackageRecord, Channel, String)>>,
    pub locked_pip: Vec<Locked>,
}

#[derive(Deserialize)]
struct EnvironmentFile {
    channels: Option<Vec<String>>,
    dependencies: Vec<Option<Dependency>>,
    variables: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a package, or `pip:` with a list")]
enum Dependency {
    Conda(String),
    Section(BTreeMap<String, Option<Vec<String>>>),
}

impl Environment {
    /// `name` picks one of a pixi.lock's environments.
    pub fn read(path: &Path, name: Option<&str>, subdir: &str) -> Result<Self> {
        let (origin, content) = (path.to_string_lossy(), text::read(path)?);
        let read = match path.extension().and_then(|ending| ending.to_str()).map(str::to_lowercase).as_deref() {
            Some("lock") => Self::of_pixi(&content, &files::folder_of(path), name.unwrap_or("default"), subdir),
            Some("yml" | "yaml") if name.is_none() => Self::of_conda(text::parse_yaml(&origin, &content)?),
            Some("yml" | "yaml") => bail!(Problem::usage("`environment` in [conda] is for a pixi.lock")),
            _ => bail!(Problem::usage(format!("{origin} is no environment.yml or pixi.lock"))),
        };
        Ok(read.map_err(|error| Problem::usage(format!("{origin}: {error:#}")))?)
    }

    fn of_conda(file: EnvironmentFile) -> Result<Self> {
        let named = file.channels.unwrap_or_default();
        let channels = named.iter().filter(|name| *name != "nodefaults").map(|name| name.parse());
        let (channels, variables) = (channels.collect::<Result<_>>()?, file.variables.unwrap_or_default());
        let has_only_its_channels = named.iter().any(|name| name == "nodefaults");
        let mut all = Self { channels, has_only_its_channels, variables, ..Self::default() };
        for dependency in file.dependencies.into_iter().flatten() {
            match dependency {
                Dependency::Conda(spec) => all.specs.push(spec.parse()?),
                Dependency::Section(mut sections) => {
                    all.pip.extend(sections.remove("pip").flatten().unwrap_or_default());
                    if let Some(other) = sections.keys().next() {
                        bail!("`{other}:` among its dependencies is not understood; list its packages plainly");
                    }
                }
            }
        }
        all.specs.sort_by_key(ToString::to_string);
        Ok(all)
    }

    fn of_pixi(content: &str, folder: &Path, name: &str, subdir: &str) -> Result<Self> {
        // Its reader copies an anchor's value for each alias, without limit.
        let marked = |sign| {
            let words = content.split(|letter: char| letter.is_whitespace() || "[]{},:".contains(letter));
            words.filter_map(move |word| word.strip_prefix(sign)).filter(|name| !name.is_empty())
        };
        let anchors: BTreeSet<_> = marked('&').collect();
        ensure!(
            !marked('*').any(|name| anchors.contains(name)),
            "it has YAML aliases, which pixi never writes; run `pixi lock`"
        );
        let file = LockFile::from_str_with_base_directory(content, Some(&std::path::absolute(folder)?))?;
        let Some(environment) = file.environment(name) else {
            let names = text::join(file.environments().map(|(name, _)| name), ", ");
            bail!("it has no environment `{name}`; set `environment` in [conda] to one of {names}");
        };
        let platforms: Vec<_> = environment.platforms().filter(|it| it.subdir().as_str() == subdir).collect();
        let [platform] = platforms[..] else {
            bail!("it has {} platforms for {subdir}, not one; change them in pixi's manifest", platforms.len());
        };
        let mut locked = Vec::new();
        for package in environment.conda_packages(platform).into_iter().flatten() {
            let place = package.location().as_url().filter(|_| package.as_binary().is_some()).map(url::Url::as_str);
            let parts = place.map(|url| url.rsplitn(3, '/').collect::<Vec<_>>()).unwrap_or_default();
            let ([file, subdir, channel], Some(binary)) = (&parts[..], package.as_binary()) else {
                bail!("{} is built from source, which mlimg does for Python packages only", package.location());
            };
            let record = PackageRecord { subdir: (*subdir).to_owned(), ..binary.package_record.clone() };
            locked.push((record, channel.parse()?, percent_encoding::percent_decode_str(file).decode_utf8()?.into()));
        }
        let indexes = environment.pypi_indexes().map(|all| all.indexes.clone()).unwrap_or_default();
        let pip = environment.pypi_packages(platform).into_iter().flatten();
        let locked_pip = pip.map(|package| Self::python_package(package, folder, &indexes)).collect::<Result<_>>()?;
        Ok(Self { locked: Some(locked), locked_pip, ..Self::default() })
    }

    fn python_package(package: &PypiPackageData, folder: &Path, indexes: &[url::Url]) -> Result<Locked> {
        let name = package.name();
        let (url, file) = match (&**package.location(), package.as_wheel()) {
            (UrlOrPath::Url(url), Some(file)) if url.scheme().starts_with("http") => (url, file),
            (UrlOrPath::Url(url), _) => return Locked::at(name.as_ref(), &git_link(url), folder),
            (UrlOrPath::Path(path), _) => return Locked::at(name.as_ref(), path.as_str(), folder),
        };
        let hash = file.hash.as_ref().and_then(|hash| hash.sha256()).map(|hash| Digest::from_bytes((*hash).into()));
        let indexes =
            file.index_url.iter().chain(indexes).map(|index| WebUrl::foreign(index.as_str()).map(Listing::Index));
        let link = Link::Url(WebUrl::foreign(url.as_str())?);
        Ok(Locked {
            version: Some(file.version.clone()),
            files: [(link.file_name(), hash)].into(),
            fallbacks: indexes.chain([Ok(Listing::File(link))]).collect::<Result<_>>()?,
            ..Locked::named(name.as_ref())?
        })
    }
}

/// From pixi's `git+URL?rev=R&subdirectory=S#COMMIT` to pip's form. `direct+` marks a file that no index has.
fn git_link(url: &url::Url) -> String {
    let Some(commit) = url.fragment().filter(|_| url.scheme().starts_with("git+")) else {
        return url.as_str().trim_start_matches("direct+").to_owned();
    };
    let inner = url.query_pairs().find(|(key, _)| key == "subdirectory").map(|(_, to)| format!("#subdirectory={to}"));
    format!("{}@{commit}{}", &url[..url::Position::AfterPath], inner.unwrap_or_default())
}
