//! Asking the real servers. Mirrors and logins are applied here, where the step and the lock do not see them.

use std::sync::OnceLock;

use anyhow::{Result, bail};
use reqwest::Method;
use reqwest::blocking::Response;
use reqwest::header::{AUTHORIZATION, COOKIE, HeaderMap, LOCATION};
use url::Url;

use crate::machine::Machine;
use crate::python::{configured, uv};
use crate::util::WebUrl;

const MOST_REDIRECTS: usize = 20;

pub struct Outgoing {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Outgoing {
    /// A redirect to a new query is followed here, as that is a signature which expires. Any other is returned if
    /// `keeps_redirects`, since relative links start at its target. Also returns the first reply's headers.
    pub fn send(mut self, machine: &Machine, mut keeps_redirects: bool) -> Result<(Response, HeaderMap)> {
        let mut first = None;
        for _ in 0..MOST_REDIRECTS {
            let url = WebUrl::foreign(&on_own_index(machine, &self.url)?)?;
            let reply = machine.http.relay(&self.method, &url, &self.headers, &self.body)?;
            let first = first.get_or_insert_with(|| reply.headers().clone());
            let location = reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection());
            let next = location.and_then(|location| self.url.join(location.to_str().ok()?).ok());
            let is_plain =
                |next: &Url| next.username().is_empty() && (next.query().is_none() || next.query() == self.url.query());
            let Some(next) = next.filter(|next| !keeps_redirects || !is_plain(next)) else {
                return Ok((reply, first.clone()));
            };
            if next.origin() != self.url.origin() {
                [AUTHORIZATION, COOKIE].iter().for_each(|name| drop(self.headers.remove(name)));
            }
            if self.method != Method::HEAD && ![307, 308].contains(&reply.status().as_u16()) {
                (self.method, self.body) = (Method::GET, Vec::new());
            }
            (self.url, keeps_redirects) = (next, false);
        }
        bail!("it is redirected more than {MOST_REDIRECTS} times")
    }
}

/// What is asked of the public Python index goes to this machine's, if it names one.
fn on_own_index(machine: &Machine, url: &Url) -> Result<String> {
    static INDEXES: OnceLock<Option<(Url, Url)>> = OnceLock::new();
    // Only uv knows the public one, and a step that asks no index should not need uv.
    if INDEXES.get().is_none() && url.path().starts_with("/simple/") {
        let own = machine.settings.index.clone().map(Ok).or_else(|| configured::stated_index(machine.store));
        let both = |own: WebUrl| {
            let [public, own] = [&*uv::public_index(machine.store)?, own.as_folder()].map(|url| format!("{url}/"));
            anyhow::Ok((public.parse()?, own.parse()?))
        };
        let both = own.map(|own| both(own?)).transpose()?;
        INDEXES.get_or_init(|| both);
    }
    let Some(Some((public, own))) = INDEXES.get() else { return Ok(url.to_string()) };
    // A mirror's pages link to files beside its index.
    let below = |folder: &str| {
        let rest = url.as_str().strip_prefix(public.join(folder).ok()?.as_str())?;
        Some(format!("{}{rest}", own.join(folder).ok()?))
    };
    Ok(below(".").or_else(|| below("..")).unwrap_or_else(|| url.to_string()))
}
