//! The indexes that this machine's pip and uv are set up to use.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use super::uv;
use crate::platform::store::Store;
use crate::platform::{Login, WebUrl};
use crate::text;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// uv lets an index be named, as in `name=URL`.
fn name_and_address(text: &str) -> (&str, &str) {
    text.split_once('=').filter(|(name, _)| !name.contains(':')).unwrap_or(("", text))
}

pub fn default_index(store: &Store) -> Result<WebUrl> {
    stated_index(store).unwrap_or_else(|| parse_index(&uv::default_index(store)?))
}

/// The default one, as far as that can be told without running uv.
pub fn stated_index(store: &Store) -> Option<Result<WebUrl>> {
    let stated = ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"].into_iter().find_map(variable);
    let of_uv = || uv_indexes().into_iter().find(|index| index.default).map(|index| index.url);
    stated.or_else(|| pip_setting(store, "index-url")).or_else(of_uv).map(|address| parse_index(&address))
}

fn parse_index(address: &str) -> Result<WebUrl> {
    name_and_address(address).1.parse().context("this machine's default Python index cannot be used")
}

/// Those that pip or uv would search beside the default one.
pub fn extra_indexes(store: &Store) -> Vec<WebUrl> {
    let lists =
        ["UV_INDEX", "UV_EXTRA_INDEX_URL"].map(variable).into_iter().chain([pip_setting(store, "extra-index-url")]);
    let lists = lists.flatten().collect::<Vec<_>>().join(" ").replace("\\n", " ");
    let of_uv = uv_indexes().into_iter().filter(|index| !index.default && !index.explicit).map(|index| index.url);
    let addresses = lists.split_whitespace().map(|word| name_and_address(word).1.to_owned()).chain(of_uv);
    addresses.filter_map(|address| address.parse().ok()).collect()
}

/// uv takes a named index's login from `UV_INDEX_NAME_USERNAME` and `UV_INDEX_NAME_PASSWORD`.
pub fn remember_logins() {
    let listed = ["UV_DEFAULT_INDEX", "UV_INDEX"].into_iter().filter_map(variable).collect::<Vec<_>>().join(" ");
    let in_files = uv_indexes();
    let named = in_files.iter().map(|index| (&*index.name, &*index.url));
    for (name, address) in listed.split_whitespace().map(name_and_address).chain(named) {
        let name = name.to_uppercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let [user, password] = ["USERNAME", "PASSWORD"].map(|part| variable(&format!("UV_INDEX_{name}_{part}")));
        if let Some(url) = address.parse::<WebUrl>().ok().filter(|_| user.is_some() || password.is_some()) {
            url.remember(Login { user: user.unwrap_or_default(), password: password.unwrap_or_default() });
        }
    }
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct UvIndex {
    name: String,
    url: String,
    default: bool,
    explicit: bool,
}

/// Those in the user's and the system's uv.toml. A broken one is for uv to report.
fn uv_indexes() -> Vec<UvIndex> {
    let own = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".config")));
    let usual = || {
        own.iter().map(PathBuf::as_path).chain([Path::new("/etc")]).map(|folder| folder.join("uv/uv.toml")).collect()
    };
    let files: Vec<PathBuf> = variable("UV_CONFIG_FILE").map_or_else(usual, |file| vec![file.into()]);
    let read = |file: &PathBuf| {
        text::read(file).ok()?.parse::<toml::Table>().ok()?.remove("index")?.try_into::<Vec<UvIndex>>().ok()
    };
    files.iter().filter_map(read).flatten().collect()
}

/// From pip's files and variables. `python3 -m` would run a pip.py in the project's folder.
fn pip_setting(store: &Store, key: &str) -> Option<String> {
    static LISTING: OnceLock<String> = OnceLock::new();
    let listing = LISTING.get_or_init(|| {
        let output =
            Command::new("python3").args(["-m", "pip", "config", "list"]).current_dir(store.neutral_folder()).output();
        output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
    });
    let values =
        listing.lines().filter_map(|line| line.split_once(&format!(".{key}="))).filter(|(_, value)| *value != "''");
    // A variable wins over every file, and is listed first.
    Some(values.max_by_key(|(section, _)| *section == ":env:")?.1.trim_matches('\'').to_owned())
}
