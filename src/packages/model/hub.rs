//! The Hub's API.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use reqwest::blocking::Response;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, LINK, LOCATION};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::pin::{Commit, Repo, RepoPath};
use crate::platform::WebUrl;
use crate::platform::http::{self, Http};
use crate::report::Problem;
use crate::text;

const PUBLIC: &str = "https://huggingface.co";
const MOST_FILES: usize = 100_000;

/// One repository.
#[derive(Clone)]
pub struct Hub {
    http: Arc<Http>,
    address: WebUrl,
    token: Option<HeaderValue>,
    repo: Repo,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub sha: Commit,
    /// `false`, or how access is granted.
    #[serde(default)]
    pub gated: Value,
    #[serde(default)]
    pub card_data: Value,
}

#[derive(Deserialize)]
pub struct Listed {
    #[serde(rename = "type")]
    kind: String,
    pub path: RepoPath,
    #[serde(default)]
    pub size: u64,
    /// git's name for it.
    #[serde(default)]
    pub oid: String,
    pub lfs: Option<Large>,
}

#[derive(Deserialize)]
pub struct Large {
    /// Its SHA-256.
    pub oid: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// From where the Hub's own client takes it.
fn token() -> Result<Option<HeaderValue>> {
    let cache = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = || variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache()?.join("huggingface")));
    let file = variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")));
    let token = match variable("HF_TOKEN") {
        None => file.filter(|file| file.is_file()).map(|file| text::read(&file)).transpose()?,
        given => given,
    };
    let header = |token: String| {
        let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| Problem::usage("the Hub's token is not one line of text").hint("set HF_TOKEN to the token"))?;
        value.set_sensitive(true);
        Ok(value)
    };
    token.filter(|token| !token.trim().is_empty()).map(header).transpose()
}

impl Hub {
    pub fn new(http: &Arc<Http>, repo: &Repo) -> Result<Self> {
        let address = variable("HF_ENDPOINT").as_deref().unwrap_or(PUBLIC).parse();
        let address = address.map_err(|error| Problem::usage(format!("HF_ENDPOINT: {error}")))?;
        Ok(Self { http: http.clone(), address, token: token()?, repo: repo.clone() })
    }

    fn url<'a>(&'a self, before: &[&'a str], after: impl IntoIterator<Item = &'a str>) -> Result<WebUrl> {
        let mut url = self.address.url().clone();
        let parts = before.iter().copied().chain(self.repo.as_str().split('/')).chain(after);
        url.path_segments_mut().ok().context("the Hub's address has no path")?.pop_if_empty().extend(parts);
        WebUrl::foreign(url.as_str())
    }

    pub fn describe(&self, revision: &str) -> Result<Description> {
        let reply = self.get(&self.url(&["api", "models"], ["revision", revision])?, &HeaderMap::new())?;
        serde_json::from_slice(&http::body(reply)?).context("the Hub's answer does not describe a model")
    }

    /// Sorted by path.
    pub fn files(&self, commit: &Commit) -> Result<Vec<Listed>> {
        let first = self.url(&["api", "models"], ["tree", commit.as_str()])?;
        let (mut next, mut all) = (Some(WebUrl::foreign(&format!("{first}?recursive=true"))?), Vec::new());
        while let Some(url) = next {
            let reply = self.get(&url, &HeaderMap::new())?;
            let links = reply.headers().get_all(LINK).iter().flat_map(HeaderValue::to_str).flat_map(|it| it.split('<'));
            let link = links.filter_map(|link| link.split_once('>')).find(|(_, rest)| rest.contains("rel=\"next\""));
            next = link.map(|(target, _)| WebUrl::foreign(url.url().join(target)?.as_str())).transpose()?;
            let page: Vec<Listed> = serde_json::from_slice(&http::body(reply)?).context("its list of files")?;
            next.take_if(|_| page.is_empty());
            all.extend(page);
            ensure!(all.len() <= MOST_FILES, "it has more than {MOST_FILES} files");
        }
        all.retain(|listed| listed.kind == "file");
        all.sort_by(|a, b| a.path.cmp(&b.path));
        all.dedup_by(|a, b| a.path == b.path);
        Ok(all)
    }

    pub fn file(&self, commit: &Commit, path: &RepoPath, headers: &HeaderMap) -> Result<Response> {
        self.get(&self.url(&[], ["resolve", commit.as_str()].into_iter().chain(path.as_str().split('/')))?, headers)
    }

    /// Redirects are followed here, so that the token goes to the Hub alone and no signed URL into a message.
    fn get(&self, first: &WebUrl, headers: &HeaderMap) -> Result<Response> {
        let mut url = first.clone();
        for _ in 0..10 {
            let (mut headers, is_hub) = (headers.clone(), url.url().origin() == self.address.url().origin());
            headers.extend(self.token.clone().filter(|_| is_hub).map(|token| (AUTHORIZATION, token)));
            let reply = self.http.relay(&Method::GET, &url, &headers, &[], http::Logins::Lent)?;
            match reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection()) {
                Some(target) => url = WebUrl::foreign(url.url().join(target.to_str()?)?.as_str())?,
                None if reply.status().is_success() => return Ok(reply),
                None if is_hub => bail!(self.refusal(first, &reply)),
                None => bail!("{first} leads to {}, which answered {}", url.url().authority(), reply.status()),
            }
        }
        bail!("{first} redirects more than 10 times")
    }

    fn refusal(&self, url: &WebUrl, reply: &Response) -> Problem {
        let (repo, status) = (&self.repo, reply.status());
        let with_token = |remedy: &str| match self.token {
            Some(_) => format!("{remedy}, and see that the token in use may read it"),
            None => format!("{remedy}, and set HF_TOKEN to a token that may read it"),
        };
        let answered = Problem::failed(format!("{url} answered {status}"));
        match reply.headers().get("x-error-code").map(HeaderValue::as_bytes) {
            Some(b"GatedRepo") => Problem::failed(format!("{repo} is gated, and the Hub refuses its files"))
                .hint(with_token("accept its terms on the Hub")),
            Some(b"RevisionNotFound") => Problem::failed(format!("{repo} has no revision `{}`", url.file_name()))
                .hint("set `rev` to one of its branches, tags or commits"),
            Some(b"EntryNotFound") => answered.hint("the file has gone from the Hub; run `mlimg lock --upgrade`"),
            _ if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN, StatusCode::NOT_FOUND].contains(&status) => {
                answered.hint(with_token("check `repo` and `rev`. If it is private or gated, get access on the Hub"))
            }
            _ if status == StatusCode::TOO_MANY_REQUESTS => {
                answered.hint("try again in five minutes; with a token in HF_TOKEN, the Hub allows more requests")
            }
            _ => answered,
        }
    }
}
