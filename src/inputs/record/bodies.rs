//! Getting the bodies of recorded responses into the store again.

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap};

use super::git::{self, Tags};
use super::patience::Patience;
use super::response::{Made, Response};
use super::upstream::{Outgoing, Redirects};
use crate::machine::Machine;
use crate::oci::layer::Layer;
use crate::packages::apt;
use crate::platform::http::{Download, successful};
use crate::platform::store::key;
use crate::platform::store::{Blob, PARALLEL_TRANSFERS, Store};
use crate::platform::{WebUrl, parallel};
use crate::report::Problem;
use crate::text;

key! {
    /// The shared cache takes the blobs that a result names.
    struct Bodies<'a>: "responses" => Vec<Blob> { blobs: &'a [Blob] }
}

fn blobs_of(responses: &[Response]) -> Vec<Blob> {
    responses.iter().filter_map(Response::blob).collect()
}

/// Takes them from the shared cache if that has them, and offers them there if the store has.
pub fn share(store: &Store, responses: &[Response]) -> Result<()> {
    if !store.shares_results() {
        return Ok(());
    }
    share_together(store, &blobs_of(responses))?;
    // What nobody else keeps must still be found once a merge or an upgrade has changed the others.
    let fleeting = responses.iter().filter(|response| response.is_success() && !response.lasts());
    let fleeting = Vec::from_iter(fleeting.filter_map(Response::blob));
    parallel::map(PARALLEL_TRANSFERS, &fleeting, |blob| share_together(store, &[*blob])).map(drop)
}

fn share_together(store: &Store, blobs: &[Blob]) -> Result<()> {
    let is_stored = || blobs.iter().all(|blob| store.has(blob));
    if blobs.is_empty() {
        return Ok(());
    }
    let found = store.look_up(&Bodies { blobs }, |known| known == blobs && is_stored())?;
    if found.is_none() && is_stored() {
        store.keep(&Bodies { blobs }, blobs.to_vec())?;
    }
    Ok(())
}

/// No secret is sent for a body, as the lock may be anyone's.
#[derive(Clone, Copy)]
pub struct Fetcher<'a> {
    pub machine: &'a Machine<'a>,
    /// Those of the image, whose apt may know its distribution's snapshot service.
    pub layers: &'a [Layer],
}

impl Fetcher<'_> {
    /// Before a step: gets each body that can be asked for by what the lock has of its request, or names those that
    /// are gone. One that the shared cache has stays there until it is read.
    pub fn ahead(&self, responses: &[Response]) -> Result<()> {
        let store = self.machine.store;
        share(store, responses)?;
        let open = responses.iter().filter(|response| !response.request.has_hidden_parts());
        // The step sends the body of its request again.
        let open = open.filter(|response| response.request.body.is_none_or(|body| store.find(&body).is_some()));
        let failures = parallel::map(PARALLEL_TRANSFERS, &Vec::from_iter(open), |response| {
            Ok(self.one(response, &response.request.url).err().map(|error| (&response.request.url, error)))
        })?;
        let mut failures = failures.into_iter().flatten();
        let Some((_, first)) = failures.next() else { return share(store, responses) };
        let mut problem = Problem::of(&first);
        let others = Vec::from_iter(failures.map(|(url, _)| url));
        if !others.is_empty() {
            problem.message += &format!("\nNor can these: {}", text::some_of(&others, 20));
        }
        Err(problem.into())
    }

    /// For a bundle: gets them all, and lists them.
    pub fn all(&self, responses: &[Response]) -> Result<Vec<Blob>> {
        self.ahead(responses)?;
        responses.iter().try_for_each(|response| self.one(response, &response.request.url))?;
        Ok(blobs_of(responses).into_iter().filter(|blob| self.machine.store.has(blob)).collect())
    }

    /// Asks `url` for a body that the store lacks.
    pub fn one(&self, response: &Response, url: &str) -> Result<()> {
        let Some(blob) = response.blob().filter(|blob| !self.machine.store.has(blob)) else { return Ok(()) };
        match self.download(response, url, blob) {
            Ok(()) => Ok(()),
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

    fn download(&self, response: &Response, url: &str, blob: Blob) -> Result<()> {
        if response.is_pack() {
            return self.pack(response, url, blob);
        }
        ensure!(response.request.method == "GET", "only a GET is sent again");
        if let Some(lasting) = response.address_by_commit(url)
            && self.get(response, &lasting, blob).is_ok()
        {
            return Ok(());
        }
        match (self.get(response, url, blob), &response.made) {
            (Err(error), Some(Made::File { snapshot: Some(place), .. })) => {
                apt::fetch_from_snapshot(self.machine, self.layers, place, blob).context(format!("{error:#}"))
            }
            (result, _) => result,
        }
    }

    fn get(&self, response: &Response, url: &str, blob: Blob) -> Result<()> {
        let url = WebUrl::foreign(url)?;
        let download = Download { label: &url.file_name(), digest: Some(blob.digest), size: Some(blob.size) };
        let request = |headers: &HeaderMap| {
            let mut headers = headers.clone();
            headers.insert(ACCEPT, response.request.accept.as_deref().unwrap_or("*/*").try_into()?);
            let outgoing = Outgoing { method: Method::GET, url: url.url().clone(), headers, body: Vec::new() };
            let redirects = if response.is_success() { Redirects::FollowAll } else { Redirects::KeepPlain };
            let reply = outgoing.send(self.machine, redirects, &Patience::default())?.last;
            if response.is_success() { successful(reply, &url) } else { Ok(reply) }
        };
        download.run(self.machine.store, request).map(drop)
    }

    /// The request names commits, so it has the same answer after their branches have moved.
    fn pack(&self, response: &Response, url: &str, blob: Blob) -> Result<()> {
        let store = self.machine.store;
        let url = WebUrl::foreign(url)?;
        let request = response.request.body.filter(|body| store.find(body).is_some());
        let request = store.read(&request.context("git's request is not at hand")?)?;
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, "application/x-git-upload-pack-request".try_into()?);
        headers.insert(ACCEPT, "application/x-git-upload-pack-result".try_into()?);
        if let Some(version) = &response.request.git_protocol {
            headers.insert("git-protocol", version.try_into()?);
        }
        let body = git::protocol::without_thin_pack(&request);
        let outgoing = Outgoing { method: Method::POST, url: url.url().clone(), headers, body };
        let reply = successful(outgoing.send(self.machine, Redirects::FollowAll, &Patience::default())?.last, &url)?;
        let tags = Tags::Only(response.headers.get(git::ADDED_TAGS).map_or("", String::as_str));
        let rewritten = git::rewrite(store, &request, reply, tags)?;
        let commit = response.commit().unwrap_or_default();
        ensure!(rewritten.is_some_and(|pack| pack.blob == blob), "its server no longer has the commit {commit}");
        Ok(())
    }
}
