//! Git LFS objects, fetched through the batch API and checked against their pointers.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use reqwest::StatusCode;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap};
use serde::Deserialize;
use serde_json::json;

use super::Remote;
use super::git_command::{git, run};
use crate::machine::Machine;
use crate::platform::http::{self, Download};
use crate::platform::store::{Blob, PARALLEL_TRANSFERS};
use crate::platform::{Login, WebUrl, parallel};
use crate::report::Problem;

pub const LARGEST_POINTER: u64 = 1024;
const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";

pub struct Pointer {
    pub path: String,
    pub blob: Blob,
    pub is_executable: bool,
}

/// The object, if `content` is a pointer.
pub fn pointed_to(content: &[u8]) -> Option<Blob> {
    let text = std::str::from_utf8(content).ok()?.strip_prefix("version https://git-lfs.github.com/spec/v1")?;
    let field = |key| text.lines().find_map(|line| line.strip_prefix(key));
    Some(Blob { digest: field("oid ")?.parse().ok()?, size: field("size ")?.parse().ok()? })
}

/// An address, and the headers that it takes.
#[derive(Deserialize)]
struct Action {
    href: String,
    #[serde(default)]
    header: BTreeMap<String, String>,
}

impl Action {
    fn headers(&self) -> Result<HeaderMap> {
        self.header.iter().map(|(name, value)| Ok((name.try_into()?, value.try_into()?))).collect()
    }
}

#[derive(Deserialize)]
struct Object {
    oid: String,
    #[serde(default)]
    actions: BTreeMap<String, Action>,
}

/// `stated` is the server that the repository's `.lfsconfig` names.
pub fn fetch(machine: &Machine, remote: &Remote, stated: Option<&str>, pointers: &[Pointer]) -> Result<()> {
    let missing: Vec<_> = pointers.iter().filter(|pointer| !machine.store.has(&pointer.blob)).collect();
    let remote = &if missing.is_empty() { remote.clone() } else { rewritten(machine, remote)? };
    let absent = |pointer: &Pointer| {
        Problem::failed(format!("the LFS object of {} is missing ({})", pointer.path, pointer.blob.digest))
            .hint("have it pushed with `git lfs push --all`, or list only the files that you need in `lfs`")
    };
    if let (Remote::Local(folder), None) = (remote, stated) {
        return missing.iter().try_for_each(|pointer| {
            let hex = pointer.blob.digest.hex();
            let path = format!("lfs/objects/{}/{}/{hex}", &hex[..2], &hex[2..4]);
            let file = [".git", "."].iter().find_map(|inner| std::fs::File::open(folder.join(inner).join(&path)).ok());
            machine.store.put_expected(file.ok_or_else(|| absent(pointer))?, &pointer.blob.digest).map(drop)
        });
    }
    // The addresses in an answer expire, so few are asked for at a time.
    for batch in missing.chunks(2 * PARALLEL_TRANSFERS) {
        let objects = ask(machine, &server(remote, stated)?, batch).context("cannot ask the LFS server")?;
        parallel::map(PARALLEL_TRANSFERS, batch, |pointer| {
            let object = objects.iter().find(|object| object.oid == pointer.blob.digest.hex());
            let action = object.and_then(|object| object.actions.get("download")).ok_or_else(|| absent(pointer))?;
            let (url, granted) = (WebUrl::foreign(&action.href)?, action.headers()?);
            // Its query may be a signature.
            let shown = WebUrl::foreign(&url.url().origin().ascii_serialization())?;
            let download =
                Download { label: &pointer.path, digest: Some(pointer.blob.digest), size: Some(pointer.blob.size) };
            download.run(machine.store, |range| {
                let reply = machine.http.send(&shown, |client| {
                    let request = client.get(url.url().clone()).headers(range.clone());
                    match http::login_for(&url).filter(|_| granted.is_empty()) {
                        Some(login) => request.basic_auth(login.user, Some(login.password)),
                        None => request.headers(granted.clone()),
                    }
                });
                http::successful(reply?, &shown)
            })
        })?;
    }
    Ok(())
}

/// Where git's `url.*.insteadOf` sends `remote`, as git-lfs follows that too. A mirror of mlimg's comes first.
fn rewritten(machine: &Machine, remote: &Remote) -> Result<Remote> {
    if matches!(remote, Remote::Local(_)) || matches!(remote, Remote::Web(url) if machine.http.mirrored(url)? != *url) {
        return Ok(remote.clone());
    }
    let address = run(git(machine.store.neutral_folder()).args(["ls-remote", "--get-url", "--", &remote.to_string()]))?;
    String::from_utf8(address)?.trim().parse()
}

fn server(remote: &Remote, stated: Option<&str>) -> Result<Action> {
    let at = |href: String| Action { href, header: BTreeMap::new() };
    let beside = |repository: &str| at(format!("{}.git/info/lfs", repository.trim_end_matches(".git")));
    Ok(match (stated, remote, remote.ssh()) {
        (Some(url), ..) => at(url.to_owned()),
        (_, Remote::Web(url), _) => beside(url.as_folder()),
        (_, _, Some((host, port, path))) => grant_over_ssh(&host, port, &path).unwrap_or_else(|| {
            beside(&format!("https://{}/{}", host.rsplit('@').next().unwrap_or(&host), path.trim_matches('/')))
        }),
        _ => bail!(Problem::failed(format!("{remote} has no LFS server")).hint("use its HTTPS or SSH address")),
    })
}

fn grant_over_ssh(host: &str, port: Option<u16>, path: &str) -> Option<Action> {
    let mut command = Command::new("sh");
    command.args(["-c", r#"eval "${GIT_SSH_COMMAND:-ssh}" '"$@"'"#, "ssh"]).args(port.map(|port| format!("-p{port}")));
    command.args(["--", host, &format!("git-lfs-authenticate {} download", shlex::try_quote(path).ok()?)]);
    serde_json::from_slice(&command.stdin(Stdio::null()).output().ok()?.stdout).ok()
}

fn ask(machine: &Machine, server: &Action, pointers: &[&Pointer]) -> Result<Vec<Object>> {
    #[derive(Deserialize)]
    struct Answer {
        objects: Vec<Object>,
    }
    let objects: Vec<_> =
        pointers.iter().map(|pointer| json!({"oid": pointer.blob.digest.hex(), "size": pointer.blob.size})).collect();
    let question = json!({"operation": "download", "transfers": ["basic"], "objects": objects}).to_string();
    let url =
        machine.http.mirrored(&WebUrl::foreign(&format!("{}/objects/batch", server.href.trim_end_matches('/')))?)?;
    let granted = server.headers()?;
    let post = |login: Option<Login>| {
        machine.http.send(&url, |client| {
            let request = client.post(url.url().clone()).header(ACCEPT, MEDIA_TYPE).header(CONTENT_TYPE, MEDIA_TYPE);
            match &login {
                Some(login) => request.basic_auth(&login.user, Some(&login.password)),
                None => request.headers(granted.clone()),
            }
            .body(question.clone())
        })
    };
    let mut reply = post(http::login_for(&url).filter(|_| granted.is_empty()))?;
    if reply.status() == StatusCode::UNAUTHORIZED
        && let Some(login) = git_credential(machine.store.neutral_folder(), &url)
    {
        url.remember(login.clone());
        reply = post(Some(login))?;
    }
    Ok(serde_json::from_slice::<Answer>(&http::body(http::successful(reply, &url)?)?)?.objects)
}

/// From the user's credential helpers.
fn git_credential(folder: &Path, url: &WebUrl) -> Option<Login> {
    let mut command = git(folder);
    command.args(["credential", "fill"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    writeln!(child.stdin.take()?, "url={}\n", url.as_folder().split("/info/lfs").next()?).ok()?;
    let answer = String::from_utf8(child.wait_with_output().ok()?.stdout).ok()?;
    let field = |key| answer.lines().find_map(|line| line.strip_prefix(key)).map(str::to_owned);
    Some(Login { user: field("username=")?, password: field("password=")? })
}
