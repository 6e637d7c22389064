//! A channel's name, which is the lock's, and its address, which is the machine's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rattler_conda_types::ChannelConfig;
use serde::Deserialize;

use crate::platform::WebUrl;
use crate::platform::settings::Settings;
use crate::text;
use crate::text::serde_as_text;

/// A name, such as `conda-forge` or `nvidia/label/cuda-12.8.0`, or the URL of a channel that has none.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub struct Channel(String);

/// What a lock calls `defaults`.
const MAIN: &str = "main";

fn public_alias() -> String {
    ChannelConfig::default_with_root_dir("/".into()).channel_alias.as_str().trim_end_matches('/').to_owned()
}

impl FromStr for Channel {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_end_matches('/');
        if text.contains("://") {
            let url: WebUrl = text.parse()?;
            ensure!(
                !url.url().path().starts_with("/t/") && text::token_in_path(text).is_none(),
                "a channel's URL has a token; name the channel, and put its URL under [channels] in mlimg's settings"
            );
            let name = url.as_folder().strip_prefix(&format!("{}/", public_alias()));
            return Ok(Self(name.unwrap_or(url.as_folder()).to_owned()));
        }
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(text.split('/').all(is_word), "`{text}` is not a channel's name or URL");
        Ok(Self(if matches!(text, "defaults" | "pkgs/main") { MAIN } else { text }.to_owned()))
    }
}

serde_as_text!(Channel);

impl Channel {
    pub fn forge() -> Self {
        Self("conda-forge".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn address(&self, settings: &Settings) -> Result<WebUrl> {
        if self.0.contains("://") {
            return WebUrl::foreign(&self.0);
        }
        if let Some(url) = settings.channels.get(&self.0) {
            return Ok(url.clone());
        }
        let files = Condarc::all()?;
        let own = files.iter().find_map(|file| {
            let mirror = file.mirrored_channels.as_ref().and_then(|all| all.get(&self.0)?.first().cloned());
            mirror.or_else(|| file.main().filter(|_| self.0 == MAIN).cloned()).or_else(|| {
                let parent = file.custom_channels.as_ref()?.get(self.0.split('/').next()?)?;
                Some(format!("{}/{self}", parent.trim_end_matches('/')))
            })
        });
        let alias = files.iter().find_map(|file| file.channel_alias.clone()).unwrap_or_else(public_alias);
        let address = own.unwrap_or(self.0.clone());
        let address = with_variables(&address);
        if address.contains("://") {
            address
        } else {
            format!("{}/{address}", with_variables(&alias).trim_end_matches('/'))
        }
        .parse()
    }

    /// Those that this machine's conda searches after a file's own, or else conda-forge.
    pub fn configured() -> Result<Vec<Self>> {
        let named = Condarc::all()?.into_iter().find_map(|file| file.channels).unwrap_or_default();
        let named = named.iter().filter(|name| *name != "nodefaults").map(|name| with_variables(name).parse());
        let all = named.collect::<Result<Vec<_>>>().context("cannot use `channels` in this machine's .condarc")?;
        Ok(if all.is_empty() { vec![Self::forge()] } else { all })
    }

    /// The channels that it stands for on this machine, which is most often itself alone.
    pub fn members(&self, settings: &Settings) -> Result<Vec<Self>> {
        let files = if settings.channels.contains_key(&self.0) { Vec::new() } else { Condarc::all()? };
        let Some((file, members)) = files.iter().find_map(|file| Some((file, file.members(&self.0)?))) else {
            return Ok(vec![self.clone()]);
        };
        let member =
            |text: &String| if file.main() == Some(text) { MAIN.parse() } else { with_variables(text).parse() };
        members.iter().map(member).collect()
    }
}

/// conda fills in both `$NAME` and `${NAME}`.
fn with_variables(address: &str) -> String {
    let mut parts = address.split('$');
    let mut braced = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let end = part.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(part.len());
        braced += &if end == 0 { format!("${part}") } else { format!("${{{}}}{}", &part[..end], &part[end..]) };
    }
    // A login's own variables are left to the URL's parser, which escapes their values.
    let (login, rest) = braced.split_at(braced.rfind('@').unwrap_or(0));
    format!("{login}{}", text::expand(rest, |name| std::env::var(name).ok()))
}

#[derive(Deserialize)]
struct Condarc {
    channels: Option<Vec<String>>,
    default_channels: Option<Vec<String>>,
    custom_multichannels: Option<BTreeMap<String, Vec<String>>>,
    channel_alias: Option<String>,
    custom_channels: Option<BTreeMap<String, String>>,
    mirrored_channels: Option<BTreeMap<String, Vec<String>>>,
}

impl Condarc {
    fn members(&self, channel: &str) -> Option<&Vec<String>> {
        let named = |name| self.custom_multichannels.as_ref()?.get(name);
        if channel == MAIN { named("defaults").or(self.default_channels.as_ref()) } else { named(channel) }
    }

    /// The one of the default channels that a lock calls `main`, so that it has no mirror's address.
    fn main(&self) -> Option<&String> {
        let defaults = self.members(MAIN)?;
        defaults.iter().find(|address| address.trim_end_matches('/').ends_with(MAIN)).or(defaults.first())
    }
    /// The one that wins comes first.
    fn all() -> Result<Vec<Self>> {
        let home = std::env::home_dir().unwrap_or_default();
        let folders = [std::env::var_os("CONDA_PREFIX").map(PathBuf::from), Some(home.clone())].into_iter().flatten();
        let folders =
            folders.chain([".conda", ".config/conda", "/var/lib/conda", "/etc/conda"].map(|to| home.join(to)));
        let usual = folders.flat_map(|folder| [".condarc", "condarc", ".mambarc"].map(|name| folder.join(name)));
        let read = |path: PathBuf| text::parse_yaml::<Option<Self>>(&path.to_string_lossy(), &text::read(&path)?);
        let paths = std::env::var_os("CONDARC").map(PathBuf::from).into_iter().chain(usual);
        paths.filter(|path| path.is_file()).map(read).filter_map(Result::transpose).collect()
    }
}

#[test]
fn a_public_address_becomes_a_name_and_no_secret_stays() {
    let parse = |text: &str| text.parse::<Channel>().map(|channel| channel.0).ok();
    assert_eq!(parse(&format!("{}/conda-forge/", public_alias())).unwrap(), "conda-forge");
    assert_eq!(parse("https://me:pw@h.test/own/").unwrap(), "https://h.test/own");
    assert_eq!(parse("https://h.test/conda/t/tk-123/own"), None);
    assert_eq!([parse("https://h.test/t/secret/own"), parse("../up"), parse("")], [None, None, None]);
}
