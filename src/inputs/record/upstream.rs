//! Asking the real servers. Mirrors and logins are applied here, where the step and the lock do not see them.

use std::sync::{Mutex, OnceLock};

use anyhow::{Result, bail};
use reqwest::Method;
use reqwest::blocking::Response;
use reqwest::header::{AUTHORIZATION, COOKIE, HeaderMap, LOCATION};
use url::{Host, Url};

use super::patience::Patience;
use super::ssh;
use super::wire::Request;
use crate::machine::Machine;
use crate::packages::python::{configured, uv};
use crate::platform::WebUrl;
use crate::platform::held;
use crate::platform::http::{self, Logins};

const MOST_REDIRECTS: usize = 20;

/// With these the server would send a part of the body, none, or another encoding of it.
const NOT_SENT: &str = "accept-encoding connection content-length expect host if-match if-modified-since if-none-match \
                        if-range keep-alive proxy-authorization proxy-connection range te transfer-encoding upgrade";

#[derive(Clone, Copy, PartialEq)]
pub enum Redirects {
    FollowAll,
    /// One to a new query is followed, as that is a signature which expires. Any other is for the step to follow,
    /// since relative links start at its target.
    KeepPlain,
}

pub struct Reply {
    /// The headers of the first reply, which may be a redirect.
    pub first: HeaderMap,
    pub last: Response,
    pub was_redirected: bool,
}

#[derive(Clone)]
pub struct Outgoing {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Outgoing {
    pub fn of(request: &Request, url: &Url) -> Self {
        let mut headers = request.headers.clone();
        NOT_SENT.split_whitespace().for_each(|name| drop(headers.remove(name)));
        Self { method: request.method.clone(), url: url.clone(), headers, body: request.body.clone() }
    }

    pub fn send(mut self, machine: &Machine, mut redirects: Redirects, patience: &Patience) -> Result<Reply> {
        if ssh::is_for_ssh(&self.url) {
            machine.http.require_network()?;
            let grants = machine.grants.clone();
            let last = patience.wait_for(move || ssh::answer(&self.url, &self.headers, &self.body, &grants))?;
            return Ok(Reply { first: last.headers().clone(), last, was_redirected: false });
        }
        let mut first = None;
        for count in 0..MOST_REDIRECTS {
            let url = WebUrl::foreign(&on_own_index(machine, &self.url)?)?;
            let logins = logins_for(machine, &url)?;
            let http = machine.http.clone();
            let hop = self.clone();
            let reply = patience.wait_for(move || http.relay(&hop.method, &url, &hop.headers, &hop.body, logins))?;
            let first = first.get_or_insert_with(|| reply.headers().clone());
            let location = reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection());
            let next = location.and_then(|location| self.url.join(location.to_str().ok()?).ok());
            let is_plain =
                |next: &Url| next.username().is_empty() && (next.query().is_none() || next.query() == self.url.query());
            let Some(next) = next.filter(|next| redirects == Redirects::FollowAll || !is_plain(next)) else {
                return Ok(Reply { first: first.clone(), last: reply, was_redirected: count > 0 });
            };
            if next.origin() != self.url.origin() {
                [AUTHORIZATION, COOKIE].iter().for_each(|name| drop(self.headers.remove(name)));
            }
            if self.method != Method::HEAD && ![307, 308].contains(&reply.status().as_u16()) {
                (self.method, self.body) = (Method::GET, Vec::new());
            }
            self.url = next;
            redirects = Redirects::FollowAll;
        }
        bail!("it is redirected more than {MOST_REDIRECTS} times")
    }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback() || address.is_unspecified(),
        None => false,
    }
}

fn own_index(machine: &Machine) -> Option<Result<WebUrl>> {
    machine.settings.index.clone().map(Ok).or_else(|| configured::stated_index(machine.store))
}

/// A step is lent the logins of the mirrors, of the default index, and of the hosts that `--login` names.
fn logins_for(machine: &Machine, url: &WebUrl) -> Result<Logins> {
    let is_named = |host: &String| [url.url().host_str().unwrap_or_default(), url.url().authority()].contains(&&**host);
    let is_mirrored = machine.http.mirrored(url)? != *url;
    if is_mirrored || machine.grants.logins.iter().any(is_named) {
        return Ok(Logins::Lent);
    }
    // Finding the default index takes a moment, which only a host with a login is worth.
    let is_index = http::login_for(url).is_some()
        && own_index(machine).transpose()?.is_some_and(|index| index.url().origin() == url.url().origin());
    Ok(if is_index { Logins::Lent } else { Logins::Withheld })
}

/// Whether this machine adds a login of its own to a step's request for `url`.
pub fn is_lent_a_login(machine: &Machine, url: &str) -> Result<bool> {
    let url = WebUrl::foreign(&on_own_index(machine, &url.parse()?)?)?;
    Ok(http::login_for(&machine.http.mirrored(&url)?).is_some() && logins_for(machine, &url)? == Logins::Lent)
}

fn public_and_own_index(machine: &Machine) -> Result<Option<(Url, Url)>> {
    let Some(own) = own_index(machine).transpose()? else { return Ok(None) };
    let public = uv::public_index(machine.store)?;
    Ok(Some((format!("{public}/").parse()?, format!("{}/", own.as_folder()).parse()?)))
}

/// What is asked of the public Python index goes to this machine's, if it names one.
fn on_own_index(machine: &Machine, url: &Url) -> Result<String> {
    static INDEXES: OnceLock<Option<(Url, Url)>> = OnceLock::new();
    // Only uv knows the public one, and a step that asks no index should not need uv.
    if INDEXES.get().is_none() && url.path().starts_with("/simple/") {
        // A client asks for dozens of pages at once.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = held(&TURN);
        if INDEXES.get().is_none() {
            let both = public_and_own_index(machine)?;
            INDEXES.get_or_init(|| both);
        }
    }
    let Some(Some((public, own))) = INDEXES.get() else { return Ok(url.to_string()) };
    // A mirror's pages link to files beside its index.
    let below = |folder: &str| {
        let rest = url.as_str().strip_prefix(public.join(folder).ok()?.as_str())?;
        Some(format!("{}{rest}", own.join(folder).ok()?))
    };
    Ok(below(".").or_else(|| below("..")).unwrap_or_else(|| url.to_string()))
}
