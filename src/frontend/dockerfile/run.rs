//! `RUN`, with its mounts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::flags::Flags;
use super::scope::Scope;
use super::syntax::Instruction;
use crate::documents::manifest::Network;
use crate::frontend::lower::Action;
use crate::graph::{CacheMount, EmptyLayer, Program, Run, Surroundings};
use crate::inputs::record;
use crate::inputs::record::stand_in;
use crate::inputs::transfer::Transfer;
use crate::machine::sandbox::LeftOut;
use crate::platform::files;

/// The options of one `--mount`, each by the first of its names.
pub type Mount = BTreeMap<&'static str, String>;

const OPTIONS: &str =
    "type from source|src target|dst|destination id env required uid gid mode sharing size rw|readwrite ro|readonly";

/// Where a here-document that starts with `#!` is mounted.
const SCRIPT: &str = "/run/mlimg-script";

impl Scope {
    pub fn mounts_of(&self, at: &Instruction) -> Result<Vec<Mount>> {
        let option = |text: &str| {
            let (name, value) = text.split_once('=').unwrap_or((text, "true"));
            let names = OPTIONS.split(' ').find(|names| names.split('|').any(|known| known.eq_ignore_ascii_case(name)));
            let name =
                names.and_then(|names| names.split('|').next()).with_context(|| format!("a mount has no `{name}`"))?;
            Ok((name, self.expand(at, value)?))
        };
        at.all("mount").map(|flag| flag.replace(['"', '\''], "").split(',').map(option).collect()).collect()
    }

    /// Each mount comes with the context, or with what its `from` names.
    pub fn run(&mut self, at: &Instruction, mounts: Vec<(Mount, Transfer)>, flags: &Flags) -> Result<()> {
        at.allow_flags(&["mount", "network", "security"])?;
        ensure!(at.flag("security").is_none_or(|mode| mode == "sandbox"), "mlimg cannot keep `--security=insecure`");
        let network = match at.flag("network").unwrap_or("default") {
            "default" if flags.has_no_network => None,
            "default" | "host" => Some(Network::Record),
            "none" => None,
            other => bail!("there is no network `{other}`"),
        };
        let (program, script) = self.program(at)?;
        let mut run = Run {
            program,
            surroundings: Surroundings::OfImage,
            user: self.settings.user.clone(),
            workdir: self.settings.workdir.as_ref().map(ToString::to_string),
            variables: self.variables()?,
            secrets: BTreeSet::new(),
            network,
            sources: Vec::new(),
            mounts: Vec::new(),
            has_cache: false,
            caches: Vec::new(),
            wheels: Vec::new(),
            outputs: Vec::new(),
            leaves_out: LeftOut::Traces,
            empty_layer: EmptyLayer::Dropped,
        };
        for (mount, origin) in mounts {
            self.mount(&mut run, &mount, origin, &flags.secrets)?;
        }
        run.mounts.extend(script);
        self.add_step(at, Action::Run(run))
    }

    /// With the mount of its script, if it is one.
    fn program(&self, at: &Instruction) -> Result<(Program, Option<Transfer>)> {
        if let Some(words) = at.json() {
            ensure!(!words.is_empty(), "RUN names no program");
            return Ok((Program::Words(words), None));
        }
        let line = |line| Program::Line { shell: self.settings.shell.clone(), line };
        Ok(match &at.documents[..] {
            [only] if only.opener == at.rest && only.text().starts_with("#!") => {
                let mode = Some("755".parse()?);
                (
                    line(SCRIPT.into()),
                    Some(Transfer { to: SCRIPT.into(), text: Some(only.text()), mode, ..Transfer::default() }),
                )
            }
            [only] if only.opener == at.rest => (line(only.text()), None),
            _ => (line(at.whole()), None),
        })
    }

    /// `given` has the IDs of the secrets.
    fn mount(&self, step: &mut Run, mount: &Mount, origin: Transfer, given: &BTreeSet<String>) -> Result<()> {
        let get = |name| mount.get(name).map(String::as_str);
        let to = || get("target").map(|target| self.absolute(target)).context("a mount needs a `target`");
        let owned = |mode: &str, transfer: Transfer| {
            let owner = Some(format!("{}:{}", get("uid").unwrap_or("0"), get("gid").unwrap_or("0")));
            anyhow::Ok(Transfer { owner, mode: Some(get("mode").unwrap_or(mode).parse()?), ..transfer })
        };
        let files = || {
            anyhow::Ok(Transfer { to: to()?, from: get("source").map(str::to_owned).into_iter().collect(), ..origin })
        };
        match get("type").unwrap_or("bind") {
            "bind" => step.mounts.push(files()?),

            "cache" => {
                let sharing = get("sharing").unwrap_or("shared").to_lowercase();
                ensure!(["shared", "private", "locked"].contains(&&*sharing), "there is no sharing `{sharing}`");
                let empty = owned("755", Transfer { to: to()?, ..Transfer::default() })?;
                let place = format!("/{}", files::plain(Path::new(&empty.to)).display());
                // As in BuildKit, one with another owner or mode is another cache.
                let status = ["uid", "gid", "mode"].map(|name| get(name).unwrap_or_default());
                let mut id = format!("{} {}", get("id").unwrap_or(&place), status.join(":"));
                id.extend(get("from").map(|from| format!(" from {from} {}", get("source").unwrap_or_default())));
                let is_seeded = get("from").is_some();
                step.caches.push(CacheMount { id, to: place.clone(), is_locked: sharing == "locked", is_seeded });
                step.mounts.push(if is_seeded { Transfer { to: place, ..files()? } } else { empty });
            }
            "tmpfs" => step.mounts.push(owned("1777", Transfer { to: to()?, ..Transfer::default() })?),
            "secret" => {
                let id = get("id").or(get("source")).or(get("target").and_then(|target| target.rsplit('/').next()));
                let id = id.context("a secret needs an `id`")?;
                if !given.contains(id) {
                    ensure!(get("required").is_none_or(|required| required == "false"), "it needs `--secret id={id}`");
                    return Ok(());
                }
                step.secrets.insert(id.parse()?);
                step.variables.extend(get("env").map(str::parse).transpose()?.map(|name| (name, stand_in(id))));
                if get("target").is_some() || get("env").is_none() {
                    let to = to().unwrap_or(format!("/run/secrets/{id}"));
                    step.mounts.push(owned("400", Transfer { to, text: Some(stand_in(id)), ..Transfer::default() })?);
                }
            }
            "ssh" => {
                let id = get("id").unwrap_or("default");
                let is_plain = id.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
                ensure!(is_plain, "the `id` of an ssh mount may have only letters, digits, `-`, `_` and `.`");
                // As in BuildKit, git uses the first.
                step.variables.entry("GIT_CONFIG_PARAMETERS".parse()?).or_insert(record::ssh::git_settings(id));
            }
            other => bail!("there is no mount of type `{other}`"),
        }
        Ok(())
    }
}
