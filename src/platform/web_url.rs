//! URLs that cannot leak a password, because parsing takes it out.

use std::str::FromStr;
use std::sync::Mutex;

use anyhow::{Result, anyhow, ensure};
use percent_encoding::percent_decode_str;
use url::Url;

use super::held;
use crate::text::{self, serde_as_text};

/// An HTTP or HTTPS URL without a login, so it is safe in a lock or a log.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub struct WebUrl(Url);

#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
}

impl Login {
    /// The one that `text` has, if that is a URL.
    pub fn in_url(text: &str) -> Option<Self> {
        let url = Url::parse(text).ok().filter(|url| !url.username().is_empty() || url.password().is_some())?;
        Some(Self { user: decode(url.username()), password: decode(url.password().unwrap_or_default()) })
    }

    /// A token may stand where the user's name does.
    pub fn secret(&self) -> &str {
        if self.password.is_empty() { &self.user } else { &self.password }
    }
}

/// The logins that were taken out of URLs, kept for this process's requests.
static LOGINS: Mutex<Vec<(Url, Login)>> = Mutex::new(Vec::new());

impl WebUrl {
    pub fn url(&self) -> &Url {
        &self.0
    }

    /// `path` below this URL, whether or not it ends in a slash.
    pub fn below(&self, path: &str) -> Result<Self> {
        format!("{}/{}", self.as_folder(), path.trim_start_matches("./")).parse()
    }

    pub fn as_folder(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    /// The last part of the path, decoded.
    pub fn file_name(&self) -> String {
        decode(self.0.path().rsplit('/').next().unwrap_or_default())
    }

    /// Lets later requests to this host use `login`.
    pub fn remember(&self, login: Login) {
        held(&LOGINS).push((self.0.clone(), login));
    }

    /// The login given for this scheme, host and port; of several, the one with the nearest path.
    pub fn login(&self) -> Option<Login> {
        let shared = |url: &Url| url.path().bytes().zip(self.0.path().bytes()).take_while(|(a, b)| a == b).count();
        let logins = held(&LOGINS);
        let known = logins.iter().filter(|(url, _)| url.origin() == self.0.origin());
        known.max_by_key(|(url, _)| shared(url)).map(|(_, login)| login.clone())
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// For what the user wrote: `${NAME}` in the login is a variable of the environment.
impl FromStr for WebUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, |name| std::env::var(name).ok())
    }
}

impl WebUrl {
    /// For a URL from a server or an image, which must not be able to read the environment.
    pub fn foreign(text: &str) -> Result<Self> {
        Self::parse(text, |_| None)
    }

    fn parse(text: &str, variable: fn(&str) -> Option<String>) -> Result<Self> {
        let shown = || text::redact(text);
        let mut url = Url::parse(text).map_err(|error| anyhow!("`{}` is not a URL: {error}", shown()))?;
        ensure!(matches!(url.scheme(), "http" | "https"), "`{}` is not an http or https URL", shown());
        if !url.username().is_empty() || url.password().is_some() {
            let part = |text| text::expand(&decode(text), variable);
            let login = Login { user: part(url.username()), password: part(url.password().unwrap_or_default()) };
            url.set_username("").and_then(|()| url.set_password(None)).map_err(|()| anyhow!("a URL has no host"))?;
            Self(url.clone()).remember(login);
        }
        Ok(Self(url))
    }
}

serde_as_text!(WebUrl);
