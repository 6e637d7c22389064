//! Answering a registry's challenges with the login that Docker or podman has for it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use docker_credential::DockerCredential;
use http_auth::ChallengeRef;
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{CONTENT_TYPE, HeaderMap, WWW_AUTHENTICATE};
use serde::Deserialize;

use super::logins;
use crate::platform::http::{self, Content, Http};
use crate::platform::{WebUrl, held};
use crate::report::Problem;

#[derive(Clone)]
enum Grant {
    Basic(String, String),
    Bearer { token: String, renew_at: Instant },
}

pub struct Authenticator {
    http: Arc<Http>,
    host: String,
    repository: String,
    /// What its tokens must allow.
    scopes: Vec<String>,
    /// Looked up when a challenge first needs it.
    credential: Mutex<Option<Arc<Option<DockerCredential>>>>,
    grant: Mutex<Option<Grant>>,
}

/// Makes a request anew, with its body, each time that it is to be sent.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub make: &'a dyn Fn(&Client) -> Result<RequestBuilder>,
    pub large_body: Option<&'a dyn Fn() -> Result<Content>>,
}

impl<'a> Request<'a> {
    pub fn new(make: &'a dyn Fn(&Client) -> Result<RequestBuilder>) -> Self {
        Self { make, large_body: None }
    }

    pub fn send_without_login(self, http: &Http, url: &WebUrl) -> Result<Response> {
        self.send(http, url, None)
    }

    fn send(self, http: &Http, url: &WebUrl, grant: Option<&Grant>) -> Result<Response> {
        let with_grant = |client: &Client| {
            let request = (self.make)(client)?;
            Ok(match grant {
                Some(Grant::Basic(user, password)) => request.basic_auth(user, Some(password)),
                Some(Grant::Bearer { token, .. }) => request.bearer_auth(token),
                None => request,
            })
        };
        http.send_once_with(url, with_grant, self.large_body.map(|open| open()).transpose()?)
    }
}

pub fn is_refusal(status: StatusCode) -> bool {
    matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

impl Authenticator {
    /// `actions` are `pull` or `pull,push`. The token may also pull from `other`.
    pub fn new(http: &Arc<Http>, host: &str, repository: &str, actions: &str, other: Option<&str>) -> Self {
        let scopes = [(repository, actions)]
            .into_iter()
            .chain(other.map(|other| (other, "pull")))
            .map(|(name, actions)| format!("repository:{name}:{actions}"))
            .collect();
        let (http, host, repository) = (http.clone(), host.to_owned(), repository.to_owned());
        Self { http, host, repository, scopes, credential: Mutex::new(None), grant: Mutex::new(None) }
    }

    /// Sends `request` once, but for challenges. reqwest drops the login when a redirect leaves the host.
    pub fn send(&self, url: &WebUrl, request: Request) -> Result<Response> {
        let used = held(&self.credential).clone();
        let result = self.send_with_grant(url, request);
        // The token service's refusal arrives as a problem.
        let is_refused = result.as_ref().map_or_else(|error| error.is::<Problem>(), |reply| is_refusal(reply.status()));
        let Some(used) = used.filter(|_| is_refused) else { return result };
        // A helper's login may last only an hour, which a build can outlast.
        *held(&self.credential) = None;
        if self.credential() == used {
            return result;
        }
        *held(&self.grant) = None;
        self.send_with_grant(url, request)
    }

    fn send_with_grant(&self, url: &WebUrl, request: Request) -> Result<Response> {
        let send = |grant: Option<&Grant>| request.send(&self.http, url, grant);
        let current = || held(&self.grant);
        let is_fresh = |grant: &Grant| !matches!(grant, Grant::Bearer { renew_at, .. } if *renew_at < Instant::now());
        // A challenge from where a redirect led is not the registry's, and gets no credentials.
        let is_own_challenge =
            |reply: &Response| reply.status() == StatusCode::UNAUTHORIZED && reply.url().origin() == url.url().origin();
        let challenge = || {
            let root: WebUrl = url.url().join("/v2/")?.as_str().parse()?;
            self.http.send(&root, |client| client.get(root.url().clone()))
        };
        let (stale, mut grant) = {
            let known = current().clone();
            (known.as_ref().is_some_and(|grant| !is_fresh(grant)), known.filter(is_fresh))
        };
        // Renewed beforehand, so that a large body is not sent only to be refused.
        if stale {
            let asked = challenge()?;
            grant = if is_own_challenge(&asked) { self.answer(url, asked.headers())? } else { None };
            current().clone_from(&grant);
        }
        let mut response = send(grant.as_ref())?;
        if response.status() == StatusCode::UNAUTHORIZED && grant.is_some() {
            // Shown an expired token, nvcr.io names a realm that refuses, so ask without one.
            response = Some(challenge()?).filter(is_own_challenge).map_or_else(|| send(None), Ok)?;
        }
        if !is_own_challenge(&response) {
            return Ok(response);
        }
        let Some(grant) = self.answer(url, response.headers())? else { return Ok(response) };
        *current() = Some(grant.clone());
        send(Some(&grant))
    }

    pub fn refusal(&self, response: Response) -> Problem {
        let (Self { host, repository, .. }, status, reasons) = (self, response.status(), http::reasons(response));
        let who = if self.credential().is_some() { "with your login" } else { "without a login" };
        let nvidia = if host == "nvcr.io" { " with the user `$oauthtoken` and an NGC API key" } else { "" };
        let what = if self.scopes[0].ends_with("push") { "a push" } else { "access" };
        Problem::failed(format!("{host} refused {what} to {repository} {who} ({status}){reasons}"))
            .hint(format!("check the image's name, and run `docker login {host}`{nvidia}"))
    }

    fn credential(&self) -> Arc<Option<DockerCredential>> {
        held(&self.credential).get_or_insert_with(|| Arc::new(logins::find(&self.host, &self.repository))).clone()
    }

    fn answer(&self, registry: &WebUrl, headers: &HeaderMap) -> Result<Option<Grant>> {
        let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let challenges: Vec<_> = values.flat_map(|value| http_auth::ChallengeParser::new(value).flatten()).collect();
        if let Some(bearer) = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer")) {
            return self.token(registry, bearer).map(Some);
        }
        Ok(match &*self.credential() {
            Some(DockerCredential::UsernamePassword(user, password)) => {
                Some(Grant::Basic(user.clone(), password.clone()))
            }
            _ => None,
        })
    }

    fn token(&self, registry: &WebUrl, challenge: &ChallengeRef) -> Result<Grant> {
        #[derive(Deserialize)]
        struct Token {
            token: Option<String>,
            access_token: Option<String>,
            expires_in: Option<u32>,
        }
        let parameter = |name: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = WebUrl::foreign(&parameter("realm").context("the registry's challenge names no realm")?)?;
        if registry.url().scheme() == "https" && realm.url().scheme() != "https" && self.credential().is_some() {
            let problem =
                Problem::failed(format!("{} asks for your login at {realm}, which is not encrypted", self.host));
            bail!(problem.hint("the registry's token realm must be an https address; nothing was sent"));
        }
        let mut query: Vec<_> = self.scopes.iter().map(|scope| ("scope", scope.clone())).collect();
        query.extend(parameter("service").map(|service| ("service", service)));
        let mut with_query = realm.url().clone();
        with_query.query_pairs_mut().extend_pairs(&query);
        let response = self.http.send(&realm, |client| match &*self.credential() {
            Some(DockerCredential::IdentityToken(token)) => {
                let mut form = url::form_urlencoded::Serializer::new(String::new());
                form.extend_pairs(&query);
                form.extend_pairs([("grant_type", "refresh_token"), ("client_id", "mlimg"), ("refresh_token", token)]);
                let request = client.post(realm.url().clone());
                request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form.finish())
            }
            Some(DockerCredential::UsernamePassword(user, password)) => {
                client.get(with_query.clone()).basic_auth(user, Some(password))
            }
            None => client.get(with_query.clone()),
        })?;
        if is_refusal(response.status()) {
            bail!(self.refusal(response));
        }
        let reply: Option<Token> = serde_json::from_slice(&http::body(http::successful(response, &realm)?)?).ok();
        let grant = reply.and_then(|reply| {
            let lifetime = Duration::from_secs(reply.expires_in.unwrap_or(60).into());
            Some(Grant::Bearer {
                token: reply.token.or(reply.access_token)?,
                renew_at: Instant::now() + lifetime * 3 / 4,
            })
        });
        grant.with_context(|| format!("{realm} sent no token"))
    }
}
