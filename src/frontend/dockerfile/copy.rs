//! `COPY` and `ADD`.

use anyhow::{Context, Result, bail, ensure};

use super::scope::Scope;
use super::stage::Source;
use super::syntax::Instruction;
use crate::inputs::transfer::Transfer;
use crate::packages::source::Pin;
use crate::platform::WebUrl;

impl Scope {
    /// `origin` has the context, or what `--from` names.
    pub fn copy(&mut self, at: &Instruction, origin: Transfer) -> Result<()> {
        let is_add = at.keyword == "ADD";
        let own_flags = if is_add { ["checksum", "unpack", "keep-git-dir"].as_slice() } else { &["from", "parents"] };
        at.allow_flags(&[&["chown", "chmod", "link", "exclude"], own_flags].concat())?;
        let switch = |name| {
            at.flag(name)
                .map(|value| value.to_lowercase().parse::<bool>())
                .transpose()
                .with_context(|| format!("--{name}"))
        };

        let mut words = at.json().unwrap_or_else(|| at.words());
        let to = words
            .pop()
            .filter(|_| !words.is_empty())
            .with_context(|| format!("{} takes a source and a destination", at.keyword))?;
        let common = Transfer {
            to: self.absolute(&self.expand(at, &to)?),
            owner: at.flag("chown").map(|owner| self.expand(at, owner)).transpose()?.filter(|owner| !owner.is_empty()),
            mode: at.flag("chmod").map(|mode| self.expand(at, mode)?.parse()).transpose()?,
            exclude: at.all("exclude").map(|glob| self.expand(at, glob)).collect::<Result<_>>()?,
            parents: switch("parents")?.unwrap_or(false),
            ..Transfer::default()
        };
        let Transfer { context, ignore, source, .. } = origin;
        let unpack = switch("unpack")?;
        let mut files = Transfer { context, ignore, source, unpack: unpack.unwrap_or(is_add), ..common.clone() };
        let mut others = Vec::new();
        let mut documents = at.documents.iter().peekable();
        for word in &words {
            if let Some(document) = documents.next_if(|document| document.opener == *word) {
                let text = if document.expands() { self.expand_document(&document.text())? } else { document.text() };
                others.push(Transfer { text: Some(text), from: vec![document.name.clone()], ..common.clone() });
                continue;
            }
            let path = self.expand(at, word)?;
            if !path.contains("://") && !path.starts_with("git@") {
                files.from.push(path);
            } else if is_add {
                others.push(self.download(
                    at,
                    &path,
                    switch("keep-git-dir")? == Some(true),
                    Transfer { unpack: unpack.unwrap_or(false), ..common.clone() },
                )?);
            } else {
                bail!("COPY takes no URL; use ADD");
            }
        }
        ensure!(
            at.flag("checksum").is_none() || (files.from.is_empty() && others.len() == 1),
            "--checksum goes with one URL"
        );
        Some(files)
            .filter(|files| !files.from.is_empty())
            .into_iter()
            .chain(others)
            .try_for_each(|copy| self.add_copy(at, copy))
    }

    fn download(
        &mut self,
        at: &Instruction,
        address: &str,
        keeps_git_folder: bool,
        mut copy: Transfer,
    ) -> Result<Transfer> {
        let checksum = at.flag("checksum").map(|hash| self.expand(at, hash)).transpose()?;
        if let Some((mut pin, folder)) = repository_at(address, keeps_git_folder)? {
            pin.rev = checksum.or(pin.rev);
            copy.source = Some(self.add_source("repository", Source::Download(pin.into()))?);
            copy.from.extend(folder);
        } else {
            let url = address.split('#').next().unwrap_or_default();
            let sha256 = checksum.map(|hash| hash.parse()).transpose().context("--checksum")?;
            let pin = Pin { url: Some(WebUrl::foreign(url)?), sha256, unpack: Some(false), ..Pin::default() };
            copy.source = Some(self.add_source("download", Source::Download(pin.into()))?);
            copy.from = vec!["*".into()];
            copy.mode = match copy.mode {
                // Spelled otherwise, so that it reaches new folders as any stated mode does.
                Some(mode) if mode.as_str() == "600" => Some("0600".parse()?),
                None if !copy.unpack => Some("600".parse()?),
                stated => stated,
            };
        }
        Ok(copy)
    }
}

/// With the folder that is wanted of it. `None` if `address` is that of a file.
pub fn repository_at(address: &str, keeps_git_folder: bool) -> Result<Option<(Pin, Option<String>)>> {
    let (url, fragment) = address.split_once('#').unwrap_or((address, ""));
    let (place, query) = url.split_once('?').unwrap_or((url, ""));
    // Over HTTP, only `.git` at the end of the path tells a repository from a file.
    if url.starts_with("http") && !place.ends_with(".git") {
        return Ok(None);
    }
    let wish = GitWish::parse(query, fragment)?;
    // As in BuildKit, a folder of a repository comes without it.
    let keeps_git_folder = (keeps_git_folder || wish.keeps_git_folder) && wish.folder.is_none();
    let name = wish.rev.clone().or(wish.commit.clone()).unwrap_or("HEAD".into());
    let pin = Pin {
        git: Some(place.parse()?),
        rev: wish.commit.or(wish.rev),
        no_submodules: wish.skips_submodules,
        git_folder: keeps_git_folder.then_some(name),
        ..Pin::default()
    };
    Ok(Some((pin, wish.folder)))
}

/// What follows the address of a repository: `?tag=v1&subdir=docs`, or `#v1:docs`.
#[derive(Default)]
struct GitWish {
    rev: Option<String>,
    commit: Option<String>,
    folder: Option<String>,
    skips_submodules: bool,
    keeps_git_folder: bool,
}

impl GitWish {
    fn parse(query: &str, fragment: &str) -> Result<Self> {
        let (rev, folder) = fragment.split_once(':').unwrap_or((fragment, ""));
        let stated = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        let mut wish = Self { rev: stated(rev), folder: stated(folder), ..Self::default() };
        for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let is_off = ["false", "0"].contains(&value.to_lowercase().as_str());
            let (place, value) = match &*key {
                "ref" => (&mut wish.rev, value.into_owned()),
                "tag" => (&mut wish.rev, format!("refs/tags/{}", value.trim_start_matches("refs/tags/"))),
                "branch" => (&mut wish.rev, format!("refs/heads/{}", value.trim_start_matches("refs/heads/"))),
                "checksum" | "commit" => (&mut wish.commit, value.into_owned()),
                "subdir" => (&mut wish.folder, value.into_owned()),
                "submodules" => {
                    wish.skips_submodules = is_off;
                    continue;
                }
                // These say how to fetch, or set times, and leave the files alone.
                "fetch-by-commit" | "mtime" => continue,
                "keep-git-dir" => {
                    wish.keeps_git_folder = !is_off;
                    continue;
                }
                other => bail!("mlimg cannot keep `{other}` in the address of a repository"),
            };
            ensure!(*place.get_or_insert(value.clone()) == value, "`{key}` conflicts with the rest of the address");
        }
        Ok(wish)
    }
}
