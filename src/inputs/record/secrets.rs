//! A step's secrets, and the stand-ins that take their places in the lock, in logs and in a replay.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::machine::sandbox::Forbidden;
use crate::platform::Login;
use crate::platform::store::Digest;

pub const STAND_IN_START: &str = "mlimg-secret-";
/// Hiding a shorter one would only garble other text.
const SHORTEST_HIDDEN: usize = 4;
/// A shorter one would be found in all kinds of file. The replay finds its stand-in instead.
const SHORTEST_SEARCHED: usize = 8;
/// Linux starts no program that has a longer one.
const LONGEST_VARIABLE: usize = 127 << 10;

pub fn stand_in(name: &str) -> String {
    format!("{STAND_IN_START}{name}-stand-in")
}

#[derive(Clone, Default)]
pub struct Secrets {
    /// By name. Each may be a whole file.
    values: BTreeMap<String, Vec<u8>>,
    /// Texts with their stand-ins, the longest first.
    hidden: Vec<(String, String)>,
}

/// What a step may take out of a file or a URL, and use alone.
fn parts_of(value: &str) -> impl Iterator<Item = String> {
    let lines = value.lines().map(str::trim).filter(|line| line.len() >= 16);
    let words = value.split(|letter: char| !letter.is_ascii_alphanumeric() && !"-_+".contains(letter));
    let is_like_a_token = |word: &&str| word.len() >= 20 || (word.len() >= 8 && word.contains(char::is_numeric));
    let logins = value.split_whitespace().filter_map(Login::in_url).map(|login| login.secret().to_owned());
    lines.chain(words.filter(is_like_a_token)).map(str::to_owned).chain(logins)
}

impl Secrets {
    /// For a run that is given no real one.
    pub fn stand_ins<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        Self { values: names.map(|name| (name.to_owned(), stand_in(name).into())).collect(), hidden: Vec::new() }
    }

    pub fn add(&mut self, name: &str, value: Vec<u8>) {
        let text = String::from_utf8_lossy(&value);
        let whole = text.trim();
        let spellings = [whole.to_owned(), utf8_percent_encode(whole, NON_ALPHANUMERIC).to_string()];
        self.hidden.extend(spellings.map(|spelling| (spelling, stand_in(name))));
        // By their places, which a new token in the same file keeps.
        self.hidden.extend(parts_of(whole).zip(1..).map(|(part, place)| (part, stand_in(&format!("{name}-{place}")))));
        self.sort();
        self.values.insert(name.to_owned(), value);
    }

    /// For a token that only a URL shows, and that a redirect may repeat.
    pub fn add_token_of_path(&mut self, token: &str, mask: String) {
        if self.hide(token) == token {
            self.hidden.push((token.to_owned(), mask));
            self.sort();
        }
    }

    fn sort(&mut self) {
        self.hidden.retain(|(text, _)| text.len() >= SHORTEST_HIDDEN);
        self.hidden.sort_by_key(|(text, _)| (std::cmp::Reverse(text.len()), text.clone()));
        self.hidden.dedup_by(|one, other| one.0 == other.0);
    }

    pub fn any_is_in(&self, text: &str) -> bool {
        self.hidden.iter().any(|(secret, mask)| mask.starts_with(STAND_IN_START) && text.contains(secret))
    }

    /// A variable's value, with the secrets in the places of their stand-ins.
    pub fn fill(&self, text: &str) -> Result<String> {
        let mut filled = text.to_owned();
        for (name, value) in self.values.iter().filter(|(name, _)| text.contains(&stand_in(name))) {
            let value = str::from_utf8(value).ok().filter(|value| !value.contains('\0'));
            let value = value.with_context(|| format!("the secret {name} is no text, so no variable can hold it"))?;
            ensure!(
                value.len() <= LONGEST_VARIABLE,
                "the secret {name} has more than the {} KiB that a variable can hold; mount it as a file",
                LONGEST_VARIABLE >> 10
            );
            // Within a longer text, the stand-in of a URL is that of its password.
            let password = Login::in_url(value).filter(|_| text != stand_in(name));
            filled = filled.replace(&stand_in(name), password.as_ref().map_or(value, Login::secret));
        }
        Ok(filled)
    }

    /// The value for which `text` stands.
    pub fn behind(&self, text: &str) -> Option<&[u8]> {
        self.values.iter().find(|(name, _)| stand_in(name) == text).map(|(_, value)| value.as_slice())
    }

    pub fn hide(&self, text: &str) -> String {
        self.hidden.iter().fold(text.to_owned(), |text, (secret, stand_in)| text.replace(secret, stand_in))
    }

    pub fn reveal(&self, text: &str) -> String {
        self.hidden.iter().rfold(text.to_owned(), |text, (secret, stand_in)| text.replace(stand_in, secret))
    }

    /// What no layer may hold.
    pub fn forbidden(&self) -> Vec<Forbidden> {
        let mut all = Vec::new();
        for (name, value) in &self.values {
            let whole = value.trim_ascii();
            let password = str::from_utf8(whole).ok().and_then(Login::in_url).map(|login| login.secret().into());
            for bytes in password.into_iter().chain([whole.to_vec()]) {
                if bytes.len() >= SHORTEST_SEARCHED {
                    all.push(Forbidden { bytes, what: format!("the secret {name}") });
                }
            }
        }
        all
    }

    /// For the key of a result that depends on them.
    pub fn digest(&self) -> Result<Digest> {
        Digest::of_value(&self.values)
    }
}

#[test]
fn a_token_is_hidden_alone_and_as_part_of_a_file() {
    let mut secrets = Secrets::default();
    secrets.add("A", b"made/up\n".to_vec());
    secrets.add("B", b"[global]\nindex-url = https://h.test/madeUp1234/simple\n".to_vec());
    let hidden = secrets.hide("made/up made%2Fup https://h.test/madeUp1234/simple/a");
    assert!(!hidden.contains("made") && hidden.ends_with("/simple/a"), "{hidden}");
    assert_eq!(secrets.reveal(&hidden), "made/up made/up https://h.test/madeUp1234/simple/a");
}
