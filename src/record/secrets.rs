//! A step sees only a stand-in for each secret, which the proxy exchanges in what it sends on. So no secret can reach
//! a layer or a log, and a replay needs none.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::store::Digest;
use crate::util::{Problem, held};

pub const STAND_IN_START: &str = "mlimg-secret-";
/// The keys under which a server hands out a token of its own.
const TOKENS: [&str; 5] = ["token", "access_token", "accessToken", "id_token", "refresh_token"];

pub fn stand_in(name: &str) -> String {
    format!("{STAND_IN_START}{name}-stand-in")
}

#[derive(Default)]
pub struct Secrets {
    /// By name. One that was not given is missed only if a request carries it.
    values: Mutex<BTreeMap<String, Option<String>>>,
}

impl Secrets {
    pub fn new(given: BTreeMap<String, Option<String>>) -> Self {
        // In a URL, only the password gets a stand-in.
        let secret = |value: String| {
            let url = crate::util::Login::in_url(value.trim());
            url.map_or(value.trim().to_owned(), |login| login.secret().to_owned())
        };
        let values = given.into_iter().map(|(name, value)| (name, value.map(secret))).collect();
        Self { values: Mutex::new(values) }
    }

    pub fn reveal(&self, text: &str) -> Result<String> {
        let mut text = text.to_owned();
        for (name, value) in held(&self.values).iter() {
            if text.contains(&stand_in(name)) {
                let Some(value) = value else {
                    let hint =
                        format!("for a manifest, set {name}; for a Dockerfile, give its --secret or --build-arg");
                    bail!(Problem::usage(format!("it needs the secret {name}")).hint(hint));
                };
                text = text.replace(&stand_in(name), value);
            }
        }
        Ok(text)
    }

    pub fn reveal_in_header(&self, value: &str) -> Result<String> {
        let login = value.strip_prefix("Basic ").and_then(|login| String::from_utf8(STANDARD.decode(login).ok()?).ok());
        match login {
            Some(login) => Ok(format!("Basic {}", STANDARD.encode(self.reveal(&login)?))),
            None => self.reveal(value),
        }
    }

    pub fn hide(&self, text: &str) -> String {
        let values = held(&self.values);
        // A shorter one would be found in all kinds of text.
        let long = values.iter().filter_map(|(name, value)| Some((name, value.as_ref().filter(|it| it.len() >= 8)?)));
        long.fold(text.to_owned(), |text, (name, value)| text.replace(value, &stand_in(name)))
    }

    /// From now on, a token in this reply from `url` is a secret too.
    pub fn learn_from(&self, url: &str, reply: &str) {
        let Ok(json) = serde_json::from_str::<Value>(reply) else { return };
        for key in TOKENS {
            if let Some(token) = json[key].as_str().filter(|token| token.len() >= 16) {
                held(&self.values).insert(format!("{key}-{}", Digest::of(url).short()), Some(token.to_owned()));
            }
        }
    }
}
