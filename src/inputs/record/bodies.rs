//! Getting the bodies of recorded responses into the store again.

use anyhow::{Result, ensure};
use reqwest::Method;
use reqwest::header::ACCEPT;

use super::patience::Patience;
use super::response::{Asked, Response};
use super::upstream::{Outgoing, Redirects};
use crate::machine::Machine;
use crate::platform::http::{Download, successful};
use crate::platform::store::key;
use crate::platform::store::{Blob, PARALLEL_TRANSFERS, Store};
use crate::platform::{WebUrl, parallel};
use crate::report::Problem;

key! {
    /// The shared cache takes the blobs that a result names.
    struct Bodies<'a>: "responses" => Vec<Blob> { blobs: &'a [Blob] }
}

fn blobs_of(responses: &[Response]) -> Vec<Blob> {
    responses.iter().filter_map(Response::blob).collect()
}

/// Takes them from the shared cache if that has them all, and offers them there if the store has.
pub fn share(store: &Store, responses: &[Response]) -> Result<()> {
    let blobs = blobs_of(responses);
    let is_stored = || blobs.iter().all(|blob| store.has(blob));
    if blobs.is_empty() || !store.shares_results() {
        return Ok(());
    }
    let found = store.look_up(&Bodies { blobs: &blobs }, |known| *known == blobs && is_stored())?;
    if found.is_none() && is_stored() {
        store.keep(&Bodies { blobs: &blobs }, blobs.clone())?;
    }
    Ok(())
}

/// Before a step: gets each body that can be asked for by what the lock has of its request.
pub fn fetch_ahead(machine: &Machine, responses: &[Response]) -> Result<()> {
    share(machine.store, responses)?;
    let open: Vec<_> = responses.iter().filter(|response| !response.request.has_hidden_parts()).collect();
    parallel::map(PARALLEL_TRANSFERS, &open, |response| fetch(machine, response, &response.request.url))?;
    share(machine.store, responses)
}

/// For a bundle: gets them all, and lists them.
pub fn fetch_all(machine: &Machine, responses: &[Response]) -> Result<Vec<Blob>> {
    fetch_ahead(machine, responses)?;
    let hidden = responses.iter().filter(|response| response.request.has_hidden_parts());
    hidden.into_iter().try_for_each(|response| fetch(machine, response, &response.request.url))?;
    Ok(blobs_of(responses).into_iter().filter(|blob| machine.store.has(blob)).collect())
}

/// Asks `url` for a body that the store lacks. No secret is sent for this, as the lock may be anyone's.
pub fn fetch(machine: &Machine, response: &Response, url: &str) -> Result<()> {
    let Some(blob) = response.blob().filter(|blob| !machine.store.has(blob)) else { return Ok(()) };
    let Asked { method, accept, .. } = &response.request;
    let download = || {
        ensure!(method == "GET", "only a GET is sent again");
        let url = WebUrl::foreign(url)?;
        let download = Download { label: &url.file_name(), digest: Some(blob.digest), size: Some(blob.size) };
        download.run(machine.store, |headers| {
            let mut headers = headers.clone();
            headers.insert(ACCEPT, accept.as_deref().unwrap_or("*/*").try_into()?);
            let outgoing = Outgoing { method: Method::GET, url: url.url().clone(), headers, body: Vec::new() };
            let redirects = if response.is_success() { Redirects::FollowAll } else { Redirects::KeepPlain };
            let reply = outgoing.send(machine, redirects, &Patience::default())?.last;
            if response.is_success() { successful(reply, &url) } else { Ok(reply) }
        })
    };
    match download() {
        Ok(_) => Ok(()),
        // An error's page often has the request's ID. If the step needed its text, the pinned result shows that.
        Err(_) if !response.is_success() => Ok(()),
        Err(error) => {
            let problem =
                Problem::failed(format!("the recorded response to {} cannot be had: {error:#}", response.request));
            let hint = "build from a bundle or with the shared cache, or record anew with `mlimg lock --upgrade`; \
                        if it needs this machine's login, pass --login HOST";
            Err(problem.hint(hint).into())
        }
    }
}
