//! The replies of token services, which are kept without their tokens. Only the protocol tells which those are.

use reqwest::Method;
use serde_json::Value;
use url::Url;

use super::secrets::stand_in;
use super::wire::Request;
use crate::platform::store::Digest;

/// The keys under which registries and OAuth hand out a token.
const KEYS: [&str; 4] = ["token", "access_token", "id_token", "refresh_token"];

/// Each with the name of its stand-in.
type Tokens = Vec<(String, String)>;

#[derive(Clone, Copy)]
pub enum Service {
    /// The realm that a `WWW-Authenticate: Bearer` named, or an OAuth endpoint.
    Tokens,
    /// Git LFS, which answers with addresses and logins that expire.
    LargeFiles,
}

/// The token service that a `WWW-Authenticate` header leads to.
pub fn realm_in(header: &str) -> Option<Url> {
    let challenges = http_auth::parse_challenges(header).ok()?;
    let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let (_, realm) = bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case("realm"))?;
    realm.to_unescaped().parse().ok()
}

impl Service {
    /// `realms` are those that this run has been sent to.
    pub fn asked_by(request: &Request, url: &Url, realms: &[Url]) -> Option<Self> {
        let is_post = request.method == Method::POST;
        let is_realm = |realm: &Url| realm[..url::Position::AfterPath] == url[..url::Position::AfterPath];
        let is_oauth = is_post && url::form_urlencoded::parse(&request.body).any(|(name, _)| name == "grant_type");
        if is_oauth || realms.iter().any(is_realm) {
            return Some(Self::Tokens);
        }
        (is_post && url.path().ends_with("/objects/batch")).then_some(Self::LargeFiles)
    }

    /// The reply as it is kept, and the tokens that it had, by the names of their stand-ins. `None` if it has none.
    pub fn without_tokens(self, asked: &str, reply: &[u8]) -> Option<(Vec<u8>, Tokens)> {
        let original: Value = serde_json::from_slice(reply).ok()?;
        let mut kept = original.clone();
        let mut tokens = Vec::new();
        let mut take = |value: &mut Value| {
            let name = format!("token-{}-{}", Digest::of(asked).short(), tokens.len());
            if let Value::String(token) = value {
                tokens.push((name.clone(), std::mem::replace(token, stand_in(&name))));
            }
        };
        match self {
            Self::Tokens => {
                let all = kept.as_object_mut()?;
                // A replay would take the token for expired.
                all.remove("issued_at");
                all.iter_mut().filter(|(key, _)| KEYS.contains(&key.as_str())).for_each(|(_, value)| take(value));
            }
            Self::LargeFiles => {
                let objects = kept.get_mut("objects")?.as_array_mut()?.iter_mut();
                let actions = objects.filter_map(|object| object.get_mut("actions")?.as_object_mut());
                for action in actions.flat_map(|actions| actions.values_mut()).filter_map(Value::as_object_mut) {
                    action.retain(|key, _| !key.starts_with("expires_"));
                    let headers = action.get_mut("header").and_then(Value::as_object_mut).into_iter().flatten();
                    let logins = headers.filter(|(name, _)| name.eq_ignore_ascii_case("authorization"));
                    logins.for_each(|(_, value)| take(value));
                }
            }
        }
        (kept != original).then(|| (kept.to_string().into(), tokens))
    }
}
