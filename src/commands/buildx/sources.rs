//! Brings a plan's Dockerfile and contexts into folders, wherever they come from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use tempfile::TempDir;

use crate::format::Format;
use crate::frontend::buildx::{Context, DockerfileAt, NamedContext, Plan, boolean};
use crate::frontend::dockerfile;
use crate::machine::Machine;
use crate::oci::layer::decompress;
use crate::packages::source::{Remote, is_archive};
use crate::platform::http::Download;
use crate::platform::{Login, WebUrl};
use crate::report::Problem;

const DOCKERFILE: &str = "Dockerfile";
/// The secret in which docker/build-push-action has the token for its default context.
const GIT_TOKEN: &str = "GIT_AUTH_TOKEN";

pub struct Sources {
    pub dockerfile: PathBuf,
    pub context: PathBuf,
    /// Docker applies `.dockerignore` only to a folder that it is given.
    pub is_from_elsewhere: bool,
    /// The named contexts that are no images.
    pub folders: BTreeMap<String, PathBuf>,
    _scratch: TempDir,
}

struct Gatherer<'g> {
    machine: &'g Machine<'g>,
    plan: &'g Plan,
    scratch: &'g Path,
}

impl Sources {
    /// `input` has what came on standard input.
    pub fn gather(machine: &Machine, plan: &Plan, input: &Path) -> Result<Self> {
        let scratch = machine.store.temporary_folder()?;
        let gatherer = Gatherer { machine, plan, scratch: scratch.path() };
        let (context, only_dockerfile) = match &plan.context {
            Context::Folder(folder) if folder.is_dir() => (folder.clone(), None),
            Context::Folder(other) => bail!(Problem::usage(format!("the context {} is no folder", other.display()))),
            Context::StandardInput => gatherer.of_file(input)?,
            Context::Remote(address) => gatherer.of_address(address)?,
        };
        let is_from_elsewhere = !matches!(plan.context, Context::Folder(_));
        let dockerfile = match (&plan.dockerfile, only_dockerfile) {
            (DockerfileAt::Usual, Some(dockerfile)) => dockerfile,
            (_, Some(_)) => bail!(Problem::usage("the context is a Dockerfile itself, so --file cannot name another")),
            (DockerfileAt::Usual, None) => {
                let usual = [DOCKERFILE, "dockerfile"].map(|name| context.join(name));
                usual.iter().find(|path| path.exists()).unwrap_or(&usual[0]).clone()
            }
            (DockerfileAt::Path(path), None) if is_from_elsewhere => context.join(path),
            (DockerfileAt::Path(path), None) => path.clone(),
            (DockerfileAt::Text(text), None) => gatherer.dockerfile_with(text.as_bytes())?,
            (DockerfileAt::StandardInput, None) => gatherer.dockerfile_with(&fs_err::read(input)?)?,
        };
        if !dockerfile.exists() {
            let shown =
                if is_from_elsewhere { dockerfile.strip_prefix(&context).unwrap_or(&dockerfile) } else { &dockerfile };
            bail!(Problem::usage(format!("there is no {}", shown.display())).hint("name the Dockerfile with --file"));
        }
        // Such as the pipe of `-f <(…)`, which can be read only once.
        let dockerfile =
            if dockerfile.is_file() { dockerfile } else { gatherer.dockerfile_with(&fs_err::read(dockerfile)?)? };

        let mut folders = BTreeMap::new();
        for (name, named) in &plan.contexts {
            let folder = match named {
                NamedContext::Folder(folder) => folder.clone(),
                NamedContext::Remote(address) => match gatherer.of_address(address)? {
                    (folder, None) => folder,
                    (_, Some(_)) => {
                        bail!(Problem::usage(format!("the build context {name} is no archive or repository")))
                    }
                },
                NamedContext::Image(_) | NamedContext::Target(_) => continue,
            };
            folders.insert(name.clone(), folder);
        }
        Ok(Self { dockerfile, context, is_from_elsewhere, folders, _scratch: scratch })
    }
}

/// A context. If all that was given is a Dockerfile, the folder is empty, and that comes with it.
type Gathered = (PathBuf, Option<PathBuf>);

impl Gatherer<'_> {
    fn new_folder(&self) -> Result<PathBuf> {
        Ok(tempfile::tempdir_in(self.scratch)?.keep())
    }

    fn dockerfile_with(&self, text: &[u8]) -> Result<PathBuf> {
        let path = self.new_folder()?.join(DOCKERFILE);
        Ok(fs_err::write(&path, text).map(|()| path)?)
    }

    fn of_file(&self, file: &Path) -> Result<Gathered> {
        let folder = self.new_folder()?;
        let open = || fs_err::File::open(file).map(fs_err::File::into_file);
        if !is_archive(open()?, "") {
            return Ok((folder, Some(self.dockerfile_with(&fs_err::read(file)?)?)));
        }
        let mut archive = tar::Archive::new(decompress(open()?)?);
        archive.set_preserve_permissions(true);
        archive.unpack(&folder).context("cannot unpack the context")?;
        Ok((folder, None))
    }

    fn of_address(&self, address: &str) -> Result<Gathered> {
        let Machine { store, http, .. } = self.machine;
        let keeps_git_folder = self.plan.arguments.get("BUILDKIT_CONTEXT_KEEP_GIT_DIR");
        let keeps_git_folder = keeps_git_folder.is_some_and(|value| boolean(value).unwrap_or(false));
        let Some((mut pin, inner)) = dockerfile::repository_at(address, keeps_git_folder)? else {
            let url: WebUrl = address.parse()?;
            let blob = Download { label: &url.file_name(), digest: None, size: None }.get(http, store, &url)?;
            return self.of_file(&store.checked_path(&blob.digest)?);
        };
        if let Some(Remote::Web(url)) = &pin.git {
            self.lend_token(url)?;
        }
        let files = pin.complete(self.machine, Path::new("."), Format::NEWEST)?;
        let files = inner.map_or(Ok(files.clone()), |inner| files.below(&inner))?;
        Ok((files.checkout(store, "context")?.join("context"), None))
    }

    fn lend_token(&self, url: &WebUrl) -> Result<()> {
        let secrets = &self.plan.grants.secrets;
        let of_host = secrets.get(&format!("{GIT_TOKEN}.{}", url.url().authority()));
        if let Some(token) = of_host.or(secrets.get(GIT_TOKEN)).filter(|token| !token.is_empty()) {
            let password = String::from_utf8(token.clone()).ok().context("git's token is not text")?;
            let login = Login { user: "x-access-token".into(), password: password.trim().to_owned() };
            self.machine.http.mirrored(url)?.remember(login);
        }
        Ok(())
    }
}
