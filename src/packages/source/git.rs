//! Reads one commit, with its submodules, out of git's object store. No file is checked out, so no
//! filter, attribute or setting of the user's can change a byte.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::files::{File, Files, Item, Packer, name_of};
use super::git_command::{git, run};
use super::git_folder::{GitFolder, GitRef, Tracked};
use super::lfs::{self, Pointer};
use super::{Patterns, Remote};
use crate::format::Format;
use crate::machine::Machine;
use crate::platform::store::Blob;
use crate::report::{Problem, progress::Task};
use crate::text;

/// A submodule that leads back to its parent would otherwise never end.
const DEEPEST: usize = 10;

pub struct Checkout {
    pub files: Files,
    pub commit: String,
    /// Each path's commit.
    pub submodules: BTreeMap<String, String>,
    pub lfs_objects: BTreeMap<String, Blob>,
}

pub struct Request<'a> {
    pub remote: &'a Remote,
    pub rev: &'a str,
    pub with_submodules: bool,
    pub keeps_git_folder: bool,
    /// For that folder. It must lead to the commit of `rev`.
    pub git_ref: Option<&'a GitRef>,
    /// Which LFS files to fetch; all, if `None`. The others stay pointers.
    pub lfs: Option<&'a Patterns>,
    pub format: Format,
}

pub fn checkout(machine: &Machine, request: &Request) -> Result<Checkout> {
    let mut packer = Packer::new(machine.store)?;
    let wanted = request.lfs.map(|patterns| patterns.matcher(request.format)).transpose()?;
    let (mut commits, mut lfs_objects, mut pointed) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    let mut todo = vec![(String::new(), request.remote.clone(), request.rev.to_owned(), 0, ".git".to_owned())];
    while let Some((prefix, remote, rev, depth, git_place)) = todo.pop() {
        let mut read = || {
            ensure!(depth <= DEEPEST, "submodules are nested more than {DEEPEST} deep");
            let git_ref = request.git_ref.filter(|_| depth == 0);
            let repository = Repository::fetch(machine, &remote, git_ref.map_or(&rev, |git_ref| &git_ref.object))?;
            let is_another = git_ref.is_some() && rev.len() == 40 && is_hash(&rev) && rev != repository.commit;
            ensure!(!is_another, "its name leads to the commit {}", repository.commit);
            let mut checked_out = Vec::new();
            let Contents { mut pointers, submodules } = repository.read(&prefix, &mut packer)?;
            pointed.extend(pointers.iter().map(|pointer| pointer.path.clone()));
            pointers.retain(|pointer| wanted.as_ref().is_none_or(|wanted| wanted.matches(&pointer.path, false)));
            let settings = |file, is_needed: bool| match repository.settings(file) {
                Err(_) if !is_needed || !request.format.refuses_ambiguity => Ok(BTreeMap::new()),
                result => result.with_context(|| format!("its {file} is broken")),
            };
            let server = settings(".lfsconfig", !pointers.is_empty())?.remove("lfs.url");
            lfs::fetch(machine, &remote, server.as_deref(), &pointers)?;
            for Pointer { path, blob, is_executable } in pointers {
                packer.files.0.insert(path.clone(), Item::File(File::stored(blob, is_executable)));
                lfs_objects.insert(path, blob);
            }
            let modules = settings(".gitmodules", request.with_submodules)?;
            for (path, commit) in submodules.into_iter().filter(|_| request.with_submodules) {
                let keys = modules.iter().filter(|(_, value)| value.trim_end_matches('/') == path);
                let mut sections = keys.filter_map(|(key, _)| key.strip_suffix(".path"));
                let setting = |section: &str, key: &str| modules.get(&format!("{section}.{key}"));
                let is_optional = |section: &str| setting(section, "update").is_some_and(|how| how == "none");
                // git too leaves a folder empty that `.gitmodules` does not name.
                if let Some((section, url)) = sections.find_map(|section| Some((section, setting(section, "url")?)))
                    && !(request.format.skips_optional_submodules && is_optional(section))
                {
                    let name = section.strip_prefix("submodule.").unwrap_or(section);
                    let own_place = format!("{git_place}/modules/{name}");
                    todo.push((format!("{prefix}{path}/"), remote.submodule(url)?, commit, depth + 1, own_place));
                    checked_out.push((name.to_owned(), remote.submodule(url)?));
                }
            }
            if request.keeps_git_folder {
                ensure!(name_of(Path::new(&git_place))? == git_place, "a submodule's name is no plain path");
                let folder = GitFolder {
                    place: &git_place,
                    work_tree: &prefix,
                    remote: &remote,
                    commit: &repository.commit,
                    git_ref,
                    submodules: &checked_out,
                };
                repository.write_git_folder(&folder, &mut packer)?;
            }
            commits.insert(prefix.trim_end_matches('/').to_owned(), repository.commit);
            Ok(())
        };
        let part = if prefix.is_empty() { String::new() } else { format!(", the submodule {prefix}") };
        read().with_context(|| format!("cannot get {rev} of {remote}{part}"))?;
    }
    if let Some(pattern) = request.lfs.and_then(|wanted| wanted.unused(request.format, &pointed)) {
        let problem = Problem::failed(format!("`{pattern}` in `lfs` matches no LFS file of {}", request.remote));
        bail!(problem.hint(format!("it has {}: {}", pointed.len(), text::some_of(&pointed, 5))));
    }
    let commit = commits.remove("").unwrap_or_default();
    Ok(Checkout { files: packer.finish()?, commit, submodules: commits, lfs_objects })
}

struct Repository {
    folder: TempDir,
    commit: String,
}

#[derive(Default)]
struct Contents {
    pointers: Vec<Pointer>,
    /// Paths and commits.
    submodules: Vec<(String, String)>,
}

fn is_hash(rev: &str) -> bool {
    rev.len() >= 7 && rev.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// git in `folder`, with this machine's login for `remote`; and the address to give it.
fn git_for(machine: &Machine, remote: &Remote, folder: &Path) -> Result<(Command, String)> {
    let mut command = git(folder);
    let address = match remote {
        Remote::Local(path) => return Ok((command, fs_err::canonicalize(path)?.to_string_lossy().into_owned())),
        Remote::Other(address) => address.clone(),
        Remote::Web(url) => {
            let url = machine.http.mirrored(url)?;
            if let Some(login) = url.login() {
                // Through the environment, which other users cannot read. The user's helpers are
                // left out, as they would store it.
                let origin = url.url().origin().ascii_serialization();
                let helper = r#"!f() { printf 'username=%s\npassword=%s\n' "$MLIMG_USER" "$MLIMG_PASSWORD"; }; f"#;
                command.args(["-c", "credential.helper=", "-c", &format!("credential.{origin}.helper={helper}")]);
                command.env("MLIMG_USER", &login.user).env("MLIMG_PASSWORD", &login.password);
            }
            url.to_string()
        }
    };
    machine.http.require_network()?;
    Ok((command, address))
}

/// `None` if `name` is no branch or tag there, as a commit is not.
pub fn find_ref(machine: &Machine, remote: &Remote, name: &str) -> Result<Option<GitRef>> {
    let (mut command, address) = git_for(machine, remote, machine.store.neutral_folder())?;
    let listing = run(command.args(["ls-remote", "--symref", "--", &address, name]));
    let listing = listing.with_context(|| format!("cannot get {name} of {remote}"))?;
    Ok(GitRef::listed(&String::from_utf8_lossy(&listing), name))
}

impl Repository {
    fn fetch(machine: &Machine, remote: &Remote, rev: &str) -> Result<Self> {
        ensure!(!rev.starts_with(['-', '+']) && !rev.contains([':', '*']), "`{rev}` is no commit, tag or branch");
        let folder = machine.store.temporary_folder()?;
        // Before anything is said of fetching.
        git_for(machine, remote, folder.path())?;
        let _task = Task::start(&format!("Fetching {remote}"), None);
        run(git(folder.path()).args(["init", "--quiet", "--bare", "--template=", "--object-format=sha1"]))?;
        let fetch = |options: &[&str], refs: &[&str]| {
            let (mut command, address) = git_for(machine, remote, folder.path())?;
            command.args(["--git-dir=.", "-c", "gc.auto=0", "-c", "maintenance.auto=false"]);
            command.args(["fetch", "--quiet", "--no-tags", "--no-recurse-submodules"]).args(options);
            run(command.args(["--", &address]).args(refs))
        };
        let commit_of = |name: &str| {
            let found = run(git(folder.path()).args([
                "--git-dir=.",
                "rev-parse",
                "--verify",
                "--quiet",
                &format!("{name}^{{commit}}"),
            ]));
            anyhow::Ok(String::from_utf8(found?)?.trim().to_owned())
        };
        let commit = match fetch(&["--depth=1"], &[rev]) {
            Ok(_) => commit_of("FETCH_HEAD")?,
            Err(error) if error.is::<Problem>() => return Err(error),
            Err(error) => {
                // A short hash, or a server that gives out only whole branches, takes the history.
                let (said, everything) =
                    (error.to_string(), ["HEAD", "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]);
                let may_help = is_hash(rev) || said.contains("does not support shallow");
                let name = if rev == "HEAD" { "FETCH_HEAD" } else { rev };
                may_help.then(|| fetch(&[], &everything).and_then(|_| commit_of(name)).ok()).flatten().ok_or_else(|| {
                    Problem::failed(said).hint("check the address and `rev`. A private repository must work with `git ls-remote`, without a prompt")
                })?
            }
        };
        Ok(Self { folder, commit })
    }

    fn git(&self) -> Command {
        let mut command = git(self.folder.path());
        command.arg("--git-dir=.");
        command
    }

    /// The keys of a file in git's configuration format; none if the commit lacks it.
    fn settings(&self, file: &str) -> Result<BTreeMap<String, String>> {
        if run(self.git().args(["ls-tree", &self.commit, file]))?.is_empty() {
            return Ok(BTreeMap::new());
        }
        let blob = format!("{}:{file}", self.commit);
        let listing = run(self.git().args(["config", "--no-includes", "--null", "--list", "--blob", &blob]))?;
        Ok(String::from_utf8_lossy(&listing)
            .split('\0')
            .filter_map(|pair| pair.split_once('\n'))
            .map(|(key, value)| (key.into(), value.into()))
            .collect())
    }

    fn listing(&self) -> Result<String> {
        let listing = run(self.git().args(["ls-tree", "-r", "-z", "--full-tree", &self.commit]))?;
        String::from_utf8(listing).context("a file's name is not UTF-8")
    }

    fn write_git_folder(&self, folder: &GitFolder, packer: &mut Packer) -> Result<()> {
        let top = folder.git_ref.map_or(&self.commit, |git_ref| &git_ref.object);
        let mut listing = self.git();
        listing.args(["rev-list", "--objects", "--no-object-names", "--no-walk", top, "--"]);
        let mut names = tempfile::tempfile()?;
        run(listing.stdout(names.try_clone()?))?;
        names.rewind()?;
        let mut reader = self.git().args(["cat-file", "--batch"]).stdin(names).stdout(Stdio::piped()).spawn()?;
        let objects = BufReader::with_capacity(1 << 17, reader.stdout.take().context("git has no pipes")?);
        folder.write(&tracked_in(&self.listing()?)?, objects, packer)?;
        ensure!(reader.wait()?.success(), "git cannot read the commit's objects");
        Ok(())
    }

    fn read(&self, prefix: &str, packer: &mut Packer) -> Result<Contents> {
        let listing = self.listing()?;
        let mut reader =
            self.git().args(["cat-file", "--batch"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut ask, answers) = reader.stdin.take().zip(reader.stdout.take()).context("git has no pipes")?;
        let (mut answers, mut contents) = (BufReader::with_capacity(1 << 17, answers), Contents::default());
        for Tracked { mode, object: id, path: own_path } in tracked_in(&listing)? {
            let (path, is_executable) = (format!("{prefix}{}", name_of(Path::new(own_path))?), mode == "100755");
            if mode == "160000" {
                contents.submodules.push((own_path.to_owned(), id.to_owned()));
                packer.files.0.insert(path, Item::Folder);
                continue;
            }
            ask.write_all(format!("{id}\n").as_bytes())?;
            let mut header = String::new();
            answers.read_line(&mut header)?;
            let size = header.trim().rsplit(' ').next().and_then(|size| size.parse().ok());
            let mut content = (&mut answers).take(size.with_context(|| format!("git does not have {path}"))?);
            let mut start = Vec::new();
            (&mut content).take(lfs::LARGEST_POINTER).read_to_end(&mut start)?;
            if mode == "120000" {
                content.read_to_end(&mut start)?;
                packer.files.0.insert(path, Item::Link(String::from_utf8(start)?));
            } else {
                packer.file(&path, is_executable, start.as_slice().chain(content))?;
                contents.pointers.extend(lfs::pointed_to(&start).map(|blob| Pointer { path, blob, is_executable }));
            }
            answers.read_exact(&mut [0])?;
        }
        drop(ask);
        reader.wait()?;
        Ok(contents)
    }
}

fn tracked_in(listing: &str) -> Result<Vec<Tracked<'_>>> {
    let lines = listing.split('\0').filter_map(|line| line.split_once('\t'));
    lines
        .map(|(facts, path)| match facts.split(' ').collect::<Vec<_>>()[..] {
            [mode, _, object] => Ok(Tracked { mode, object, path }),
            _ => bail!("cannot understand git's `{facts}`"),
        })
        .collect()
}
