//! git over SSH. An SSH connection never repeats, so it cannot be recorded. The step's git is told to ask a made-up
//! host by HTTP, and this machine's own `ssh` answers for that. So no key or agent is ever in the sandbox.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::net::ToSocketAddrs;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use reqwest::blocking::Response;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap};
use url::Url;

use super::git::protocol::{self, FLUSH};

use crate::machine::grants::Grants;
use crate::oci::layer::Tree;
use crate::packages::source::Remote;
use crate::platform::{child, http};
use crate::text;

const HOST: &str = "ssh.invalid";
/// `keyscan.sh` asks for this.
const KEYSCAN: &str = "/keyscan";

/// Where a step finds `keyscan.sh` before the real program.
pub const KEYSCAN_PLACE: &str = "/usr/local/bin/ssh-keyscan";

pub const KEYSCAN_SCRIPT: &str = include_str!("keyscan.sh");

/// The real program could only fail. But a command that asks whether that is installed must get the true answer.
pub fn needs_keyscan(command: &str, tree: &Tree) -> bool {
    let asks = ["-v", "which", "type", "hash"].iter().any(|word| command.contains(&format!("{word} ssh-keyscan")));
    command.contains("ssh-keyscan") && (!asks || tree.find("usr/bin/ssh-keyscan").is_some())
}

pub(super) fn is_for_ssh(url: &Url) -> bool {
    url.host_str() == Some(HOST)
}

/// A value of `GIT_CONFIG_PARAMETERS` for a step that mounts the agent with this ID. A clone keeps the real address.
pub fn git_settings(id: &str) -> String {
    format!("'url.http://{HOST}/{id}/ssh/.insteadOf=ssh://' 'url.http://{HOST}/{id}/scp/git@.insteadOf=git@'")
}

pub(super) fn answer(url: &Url, headers: &HeaderMap, body: &[u8], grants: &Grants) -> Result<Response> {
    if url.path() == KEYSCAN {
        return reply("text/plain", keys_of_hosts(url, grants)?);
    }
    let repository = protocol::repository_of(url.as_str()).context("over SSH a step can only fetch with git")?;
    let place = percent_encoding::percent_decode_str(repository).decode_utf8()?;
    let [_scheme, _, _host, id, form, address] = place.splitn(6, '/').collect::<Vec<_>>()[..] else {
        bail!("it names no repository");
    };
    let remote: Remote = if form == "ssh" { format!("ssh://{address}") } else { address.to_owned() }.parse()?;
    let keys = grants.ssh.get(id).with_context(|| format!("{remote} needs `--ssh {id}`"))?;
    let version = headers.get("git-protocol").and_then(|value| value.to_str().ok()).unwrap_or_default();
    let output = upload_pack(&remote, keys, version, body).with_context(|| format!("cannot read {remote}"))?;
    let kind = if body.is_empty() { "advertisement" } else { "result" };
    reply(&format!("application/x-git-upload-pack-{kind}"), output)
}

/// What git's HTTP server would send for `request`, which is empty if only the list is wanted.
fn upload_pack(remote: &Remote, keys: &[PathBuf], version: &str, request: &[u8]) -> Result<File> {
    let (host, port, path) = remote.ssh().context("it is no SSH address")?;
    let mut command = child::tied("sh");
    command.args([
        "-c",
        r#"eval "exec ${GIT_SSH_COMMAND:-ssh}" '"$@"'"#,
        "ssh",
        "-oBatchMode=yes",
        "-oSendEnv=GIT_PROTOCOL",
    ]);
    for key in keys {
        if fs_err::metadata(key)?.file_type().is_socket() {
            command.env("SSH_AUTH_SOCK", key);
        } else {
            command.args(["-oIdentitiesOnly=yes", "-i"]).arg(key);
        }
    }

    command.env("GIT_PROTOCOL", version).args(port.map(|port| format!("-p{port}")));
    // Hosts that parse this themselves want the path in single quotes, as git sends it.
    let path = path.strip_prefix("/~").map_or(path.clone(), |rest| format!("~{rest}")).replace('\'', r"'\''");
    command.args(["--", &host, &format!("git-upload-pack '{path}'")]);

    let is_fetch = !request.is_empty();
    let mut input = tempfile::tempfile()?;
    input.write_all(if is_fetch { request } else { FLUSH })?;
    input.rewind()?;
    let (mut all, said) = output_of(command.stdin(input))?;

    // Each connection starts with the list that HTTP has as a request of its own.
    let mut listing = Vec::new();
    while listing.last().is_none_or(|line| line != FLUSH) {
        let hint = "this machine's ssh must reach it without a prompt, so its host must be in known_hosts here";
        listing.push(protocol::read_line(&mut all).with_context(|| format!("{said}; {hint}"))?);
    }
    if is_fetch {
        return Ok(all);
    }
    let mut output = tempfile::tempfile()?;
    output.write_all(b"001e# service=git-upload-pack\n0000")?;
    output.write_all(&listing.concat())?;
    output.rewind()?;
    Ok(output)
}

/// With what it said. Its exit code is of no use, as git's server fails when a client has no more to ask.
fn output_of(command: &mut Command) -> Result<(File, String)> {
    let mut output = tempfile::tempfile()?;
    let ended = command.stdout(output.try_clone()?).output().context("cannot run OpenSSH's client")?;
    output.rewind()?;
    Ok((output, text::tail(String::from_utf8_lossy(&ended.stderr).trim(), 3)))
}

/// Runs `ssh-keyscan` with the words in the query, if they are only hosts and harmless options.
fn keys_of_hosts(url: &Url, grants: &Grants) -> Result<File> {
    let words = Vec::from_iter(url.query().unwrap_or_default().split('+').filter(|word| !word.is_empty()));
    let mut rest = words.iter();
    while let Some(word) = rest.next() {
        match *word {
            "-4" | "-6" | "-H" | "-q" => {}
            "-p" | "-t" | "-T" => drop(rest.next()),
            option if option.starts_with('-') => bail!("mlimg's ssh-keyscan has no option {option}"),
            hosts => hosts.split(',').try_for_each(|host| require_within_reach(host, grants))?,
        }
    }
    let (keys, said) = output_of(child::tied("ssh-keyscan").args(words).stdin(Stdio::null()))?;
    // The keys come in any order, and the comments name the server's version.
    let keys = std::io::read_to_string(keys)?;
    let mut lines = Vec::from_iter(keys.split_inclusive('\n').filter(|line| !line.starts_with('#')));
    ensure!(!lines.is_empty(), "ssh-keyscan got no key. {said}");
    lines.sort_unstable();
    let mut output = tempfile::tempfile()?;
    output.write_all(lines.concat().as_bytes())?;
    output.rewind()?;
    Ok(output)
}

fn require_within_reach(host: &str, grants: &Grants) -> Result<()> {
    for address in (host, 0).to_socket_addrs().with_context(|| format!("cannot find {host}"))? {
        let address = address.ip().to_canonical();
        http::require_not_link_local(address)?;
        let is_this_machine = address.is_loopback() || address.is_unspecified();
        ensure!(grants.host_network || !is_this_machine, "{host} is this machine, which takes --network host");
    }
    Ok(())
}

/// With the rest of `file` as its body.
fn reply(kind: &str, mut file: File) -> Result<Response> {
    let length = file.metadata()?.len() - file.stream_position()?;
    let pieces = std::iter::from_fn(move || {
        let mut piece = Vec::new();
        let count = (&file).take(1 << 18).read_to_end(&mut piece);
        count.map(|count| (count > 0).then(|| hyper::body::Frame::data(bytes::Bytes::from(piece)))).transpose()
    });
    let body = reqwest::Body::wrap(http_body_util::StreamBody::new(futures_util::stream::iter(pieces)));
    Ok(hyper::Response::builder().header(CONTENT_TYPE, kind).header(CONTENT_LENGTH, length).body(body)?.into())
}
