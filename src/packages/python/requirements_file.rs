//! Requirements files, as pip reads them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Link, PackageName, Requirement};
use crate::platform::http::Http;
use crate::platform::store::Digest;
use crate::platform::{WebUrl, files};
use crate::report::Problem;
use crate::text;

/// A requirement that the user wrote.
#[derive(Debug, Clone)]
pub struct Line {
    pub requirement: Requirement,
    /// If there are any, only files with one of these will do.
    pub hashes: Vec<Digest>,
    /// The file's name, for the lock to say who required it.
    pub origin: String,
}

impl Line {
    /// The origin of the lines in the manifest itself.
    pub const MANIFEST: &str = "manifest";

    pub fn new(requirement: Requirement, origin: &str) -> Self {
        Self { requirement, hashes: Vec::new(), origin: origin.to_owned() }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Requirements {
    pub wanted: Vec<Line>,
    pub constraints: Vec<Line>,
    pub index: Option<Link>,
    pub extra_indexes: Vec<Link>,
    pub find_links: Vec<Link>,
    pub no_index: bool,
    pub prereleases: bool,
    /// From `--only-binary` (true) and `--no-binary`: a name or `:all:`. The last match counts.
    pub binary: Vec<(bool, String)>,
    /// For each package's build backend.
    pub config_settings: BTreeMap<PackageName, BTreeMap<String, Vec<String>>>,
    /// The included files that are not fetched yet, and whether each has constraints.
    pub remote: Vec<(WebUrl, bool)>,
    /// The files that were read, in the same way.
    pub read: BTreeSet<(PathBuf, bool)>,
}

impl Requirements {
    /// Whether `name` must come as a wheel, or must not; `None` if it may be either.
    pub fn must_be_wheel(&self, name: &PackageName) -> Option<bool> {
        let rule = self.binary.iter().rfind(|(_, entry)| entry == ":all:" || entry.parse().as_ref() == Ok(name));
        rule.map(|(only, _)| *only)
    }

    pub fn read(&mut self, path: &Path, as_constraints: bool) -> Result<()> {
        self.include(path, &text::read(path)?, as_constraints, &mut Vec::new())
    }

    /// For requirements that are only a part of the file at `path`.
    pub fn read_text(&mut self, path: &Path, content: &str) -> Result<()> {
        self.include(path, content, false, &mut Vec::new())
    }

    fn include(
        &mut self,
        path: &Path,
        content: &str,
        as_constraints: bool,
        including: &mut Vec<PathBuf>,
    ) -> Result<()> {
        let real = path.canonicalize()?;
        if including.contains(&real) {
            bail!(Problem::usage(format!("{} includes itself", path.display())));
        }
        if !self.read.insert((real.clone(), as_constraints)) && !including.is_empty() {
            return Ok(());
        }
        including.push(real);
        for (offset, line) in logical_lines(content) {
            let line = text::expand(&line, |name| std::env::var(name).ok());
            let at_line = |error: anyhow::Error| {
                Problem::usage(text::point_at(&path.to_string_lossy(), content, offset, &format!("{error:#}")))
            };
            for (nested, are_constraints) in self.take(&line, path, as_constraints).map_err(at_line)? {
                match nested.parse::<Link>().map_err(at_line)?.within(&files::folder_of(path)) {
                    Link::Url(url) => self.remote.push((url, are_constraints)),
                    Link::Path(nested) => text::read(&nested)
                        .and_then(|content| self.include(&nested, &content, are_constraints, including))
                        .with_context(|| format!("in {}", path.display()))?,
                }
            }
        }
        including.pop();
        Ok(())
    }

    /// Such a file is someone else's, so it may name nothing of this machine.
    pub fn fetch_remote(&mut self, http: &Http) -> Result<()> {
        const MOST_FILES: usize = 100;
        let mut seen = BTreeSet::new();
        while let Some((url, as_constraints)) = self.remote.pop() {
            if !seen.insert((url.clone(), as_constraints)) {
                continue;
            }
            ensure!(seen.len() <= MOST_FILES, "the requirements include more than {MOST_FILES} files by URL");
            let content = text::decode(&url.to_string(), &http.bytes(&url)?)?;
            for (offset, line) in logical_lines(&content) {
                let mut take = || {
                    ensure!(!line.replace("%24", "$").contains('$'), "a file from a URL cannot use variables");
                    let before = self.local_places();
                    for (nested, are_constraints) in self.take(&line, url.file_name().as_ref(), as_constraints)? {
                        self.remote.push((WebUrl::foreign(url.url().join(&nested)?.as_str())?, are_constraints));
                    }
                    ensure!(before == self.local_places(), "a file from a URL cannot name local files");
                    Ok(())
                };
                take().map_err(|error| {
                    Problem::usage(text::point_at(&url.to_string(), &content, offset, &format!("{error:#}")))
                })?;
            }
        }
        Ok(())
    }

    fn local_places(&self) -> Vec<String> {
        let links = self.find_links.iter().chain(&self.index).chain(&self.extra_indexes);
        let is_local = |it: &&Requirement| {
            it.local_path().is_some() || it.project.iter().any(|at| at.to_string().starts_with("git+file"))
        };
        let lines = self.wanted.iter().chain(&self.constraints).map(|line| &line.requirement).filter(is_local);
        links
            .filter(|link| matches!(link, Link::Path(_)))
            .map(Link::to_string)
            .chain(lines.map(Requirement::to_string))
            .collect()
    }

    /// Returns the files that the line includes.
    fn take(&mut self, line: &str, path: &Path, as_constraints: bool) -> Result<Vec<(String, bool)>> {
        let folder = files::folder_of(path);
        // An image holds a copy of the code, so an editable install is an ordinary one.
        let editable =
            ["--editable=", "--editable", "-e"].iter().find_map(|option| line.strip_prefix(option)).map(str::trim);
        let editable = editable
            .map(|place| place.replace(['"', '\''], ""))
            .map(|place| if place.contains(['/', ':']) { place } else { format!("./{place}") });
        let line = editable.as_deref().unwrap_or(line);
        let start = if line.starts_with('-') {
            Some(0)
        } else {
            [" --", " -C"].iter().filter_map(|sign| line.find(sign)).min()
        };
        let (requirement, options) = line.split_at(start.unwrap_or(line.len()));
        // Backslashes are Windows paths here, not escapes.
        let mut words = shlex::split(&options.replace('\\', "/")).context("a quote is not closed")?.into_iter();
        let (mut hashes, mut nested, mut settings) = (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        while let Some(word) = words.next() {
            let (option, attached) = match word.split_once('=') {
                Some((option, value)) if word.starts_with("--") => (option, Some(value)),
                _ if word.starts_with("--") => (word.as_str(), None),
                _ => word.split_at_checked(2).map_or((word.as_str(), None), |(option, value)| (option, Some(value))),
            };
            let attached = attached.filter(|value| !value.is_empty()).map(str::to_owned);
            let mut value =
                || attached.clone().or_else(|| words.next()).ok_or_else(|| anyhow!("{option} needs a value"));
            match option {
                "-r" | "--requirement" => nested.push((value()?, false)),
                "-c" | "--constraint" => nested.push((value()?, true)),
                "-i" | "--index-url" => self.index = Some(value()?.parse::<Link>()?.within(&folder)),
                "--extra-index-url" => self.extra_indexes.push(value()?.parse::<Link>()?.within(&folder)),
                "-f" | "--find-links" => self.find_links.push(value()?.parse::<Link>()?.within(&folder)),
                "--no-index" => self.no_index = true,
                "--pre" => self.prereleases = true,
                "--only-binary" | "--no-binary" => {
                    let only = option == "--only-binary";
                    for entry in value()?.split(',') {
                        self.binary.retain(|(kind, _)| entry != ":none:" || *kind != only);
                        self.binary.push((only, entry.to_owned()));
                    }
                }
                "--hash" => hashes.push(value()?.parse()?),
                "--trusted-host" => {
                    tracing::warn!("--trusted-host {} is ignored: certificates are always checked", value()?)
                }
                "--use-feature" => drop(value()?),
                "--require-hashes" | "--prefer-binary" => {}
                "-C" | "--config-settings" => {
                    let pair = value()?;
                    let (key, value) = pair.split_once('=').with_context(|| format!("`{pair}` is not KEY=VALUE"))?;
                    settings.entry(key.to_owned()).or_default().push(value.to_owned());
                }
                _ => bail!("`{option}` is not an option that mlimg knows"),
            }
        }
        if !requirement.is_empty() {
            let requirement = requirement.parse::<Requirement>()?.within(&folder);
            if !settings.is_empty() {
                self.config_settings.insert(requirement.name.clone(), settings);
            }
            let origin = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if as_constraints { &mut self.constraints } else { &mut self.wanted }.push(Line {
                requirement,
                hashes,
                origin,
            });
        }
        Ok(nested)
    }
}

/// Lines with continuations joined and comments gone, each with the offset at which it starts.
pub fn logical_lines(content: &str) -> Vec<(usize, String)> {
    let (mut lines, mut offset, mut continues) = (Vec::<(usize, String)>::new(), 0, false);
    for raw in content.split('\n') {
        let line = format!(" {}", raw.replace(['\t', '\u{a0}'], " "));
        let line = line.split(" #").next().unwrap_or_default().trim_end();
        let body = line.strip_suffix('\\');
        match lines.last_mut().filter(|_| continues) {
            Some((_, start)) => start.push_str(body.unwrap_or(line).get(1..).unwrap_or_default()),
            None => lines.push((offset, body.unwrap_or(line).to_owned())),
        }
        continues = body.is_some();
        offset += raw.len() + 1;
    }
    lines
        .into_iter()
        .map(|(offset, line)| (offset, line.trim().to_owned()))
        .filter(|(_, line)| !line.is_empty())
        .collect()
}
