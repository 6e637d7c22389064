//! `COPY` and `ADD`.

use std::path::Path;

use anyhow::Result;
use parse_dockerfile::{Flag, Source as Copied};

use super::dockerfile::Reader;
use super::downloads;
use super::draft::{Copy, Source};
use crate::util::files;

impl Reader<'_> {
    pub(super) fn copy(&mut self, flags: &[Flag], sources: &[Copied], to: &str, is_add: bool) -> Result<()> {
        let known = ["chown", "chmod", "link", "checksum"];
        let odd = flags.iter().find(|flag| !known.contains(&&*flag.name.value)).map(|flag| &self.content[flag.span()]);
        let Some(to) = self.word(to).filter(|_| odd.is_none()) else {
            self.stage.note(format!("the copy is left out, because of `{}`", odd.unwrap_or(to)));
            return Ok(());
        };
        for source in sources {
            let from = if let Copied::Path(path) = source { self.word(&path.value) } else { None };
            match from {
                None => self.stage.note("the copy is left out: it has a here-document, or a variable of the base"),
                Some(address) if is_add && is_repository(&address) => self.add_repository(&address, &to),
                Some(url) if is_add && url.contains("://") => {
                    let (to, hash) =
                        (inside(&to, url.split('?').next().unwrap_or_default()), self.flag(flags, "checksum"));
                    if downloads::download(&mut self.stage, &url, &to, hash).is_none() {
                        self.stage.note(format!("{url} is left out: it is no HTTP address"));
                    }
                }
                Some(glob) => self.copy_local(flags, &glob, &to, is_add)?,
            }
        }
        Ok(())
    }

    /// `URL[#REV[:FOLDER]]`
    fn add_repository(&mut self, address: &str, to: &str) {
        let (url, fragment) = address.split_once('#').unwrap_or((address, ""));
        let (rev, folder) = fragment.split_once(':').unwrap_or((fragment, ""));
        let rev = (!rev.is_empty()).then(|| rev.to_owned());
        let source = Source { git: Some(url.into()), rev, ..Source::default() };
        let copy = downloads::place(&mut self.stage, "repository", source, to);
        if !folder.is_empty() {
            copy.from += &format!("/{}", folder.trim_matches('/'));
        }
    }

    fn copy_local(&mut self, flags: &[Flag], glob: &str, to: &str, is_add: bool) -> Result<()> {
        let context = self.request.context;
        let pattern = Path::new(&glob::Pattern::escape(&context.to_string_lossy())).join(glob.trim_start_matches('/'));
        let plain = context.join(glob.trim_start_matches('/'));
        let found = if plain.exists() {
            vec![plain]
        } else {
            glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
        };
        if found.is_empty() {
            self.stage.note(format!("`{glob}` is left out: {} has no such file; see --context", context.display()));
        }
        for path in found {
            let (from, is_folder) =
                (files::relative_to(&self.request.folder, &path)?.display().to_string(), path.is_dir());
            if is_add && [".tar", ".tgz"].iter().any(|sign| from.contains(sign)) {
                self.stage.note(format!("{from} is copied, not unpacked"));
            }
            let is_workdir = self.stage.absolute(to) == self.stage.absolute(".");
            let to = if is_folder {
                to.to_owned()
            } else {
                inside(&format!("{to}{}", if is_workdir { "/" } else { "" }), &from)
            };
            let in_context = path
                .strip_prefix(context)
                .map_or_else(|_| files::relative_to(context, &path), |inner| Ok(inner.into()))?;
            if !is_folder && self.ignored.leaves_out(&in_context) {
                self.stage.note(format!("{from} is left out, as .dockerignore says"));
                continue;
            }
            let exclude = if is_folder { self.ignored.exclude(&in_context) } else { Vec::new() };
            let (mode, owner) = (self.flag(flags, "chmod"), self.flag(flags, "chown"));
            let (to, line) = (self.stage.absolute(&to), self.stage.line);
            self.stage.draft.copies.push(Copy { from, to, mode, owner, exclude, late: None, pin: None, line });
        }
        Ok(())
    }
}

/// Over HTTP, only `.git` at the end tells a repository from a file.
fn is_repository(address: &str) -> bool {
    let url = address.split('#').next().unwrap_or_default();
    ["git@", "git://", "ssh://"].iter().any(|start| url.starts_with(start))
        || (url.contains(':') && url.ends_with(".git"))
}

/// Where a file lands that is copied to `to`.
fn inside(to: &str, file: &str) -> String {
    if to.ends_with('/') || to == "." {
        format!("{to}/{}", file.rsplit('/').next().unwrap_or_default())
    } else {
        to.to_owned()
    }
}
