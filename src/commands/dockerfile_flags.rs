//! The flags that a Dockerfile is built with: those of the command line, filled in from its lock.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::reach;
use crate::documents::lockfile::dockerfile::Build;
use crate::documents::lockfile::{AnyLock, DockerFlags};
use crate::documents::manifest::Codec;
use crate::frontend::dockerfile::{Dockerfile, Flags, looks_like_a_token};
use crate::inputs::record::STAND_IN_START;
use crate::oci::image::Platform;
use crate::platform::files;
use crate::platform::store::{Digest, Store, key};
use crate::report::Problem;
use crate::text;

/// The flags of one command.
#[derive(Clone, Copy)]
pub enum Wish<'a> {
    /// The lock gives only the default context, and the IDs of the secrets that a replay may do without.
    Given(&'a Flags),
    /// Those of the latest build, but for the arguments and the platform that these have.
    AsBefore(&'a Flags),
}

impl<'a> Wish<'a> {
    pub fn flags(self) -> &'a Flags {
        let (Self::Given(flags) | Self::AsBefore(flags)) = self;
        flags
    }
}

key! {
    /// So that `run`, `push` and `bundle` mean the image that was just built, though that changed no lock.
    struct LatestBuild: "flags" => Earlier { lock: OsString, content: Digest }
}

#[derive(Serialize, Deserialize)]
struct Earlier {
    build: Build,
    /// Those of its arguments' values that are known.
    values: BTreeMap<String, String>,
    #[serde(default)]
    compression: Option<Codec>,
}

impl From<Build> for Earlier {
    fn from(build: Build) -> Self {
        Self { build, values: BTreeMap::new(), compression: None }
    }
}

fn key_of(lock: &Path) -> Result<LatestBuild> {
    Ok(LatestBuild { lock: std::path::absolute(lock)?.into(), content: Digest::of_file(lock)? })
}

/// `lock` is the path of a lock that exists.
pub fn remember(store: &Store, lock: &Path, build: Build, flags: &Flags) -> Result<()> {
    let mut values = flags.arguments.clone();
    values.retain(|name, value| build.arguments.contains(name) && !looks_like_a_token(name, value));
    store.remember(&key_of(lock)?, &Earlier { build, values, compression: flags.compression })
}

/// `stored` is the lock at `path`.
pub fn complete(store: &Store, dockerfile: &Dockerfile, wish: Wish, path: &Path, stored: &AnyLock) -> Result<Flags> {
    let folder = files::folder_of(path);
    let mut flags = wish.flags().clone();
    let is_for_platform = |build: &Build| wish.flags().platform.is_none_or(|platform| build.platform == platform);
    let earlier = match (stored, wish) {
        (AnyLock::Whole(lock), _) => {
            flags.platform.get_or_insert(lock.platform());
            lock.manifest.as_ref().and_then(|stamp| stamp.flags.as_ref()).map(of_version_2)
        }
        (AnyLock::Pins(lock), Wish::Given(_)) => {
            let wanted = flags.as_build(&dockerfile.text, &folder, &lock.salt)?;
            lock.nearest(&wanted).cloned().map(|mut build| {
                let is_like = build.is_like(&wanted);
                build.secrets.retain(|_| is_like);
                Earlier::from(build)
            })
        }
        (AnyLock::Pins(_), Wish::AsBefore(_))
            if let Some(latest) = store.recall(&key_of(path)?).filter(|latest| is_for_platform(&latest.build)) =>
        {
            // This user has named these folders, so they may be anywhere.
            return as_before(flags, latest, dockerfile, |inner| Ok(folder.join(inner)));
        }
        (AnyLock::Pins(lock), Wish::AsBefore(_)) => {
            let fitting = lock.builds.iter().filter(|build| is_for_platform(build));
            let latest = fitting.max_by_key(|build| build.platform == Platform::HOST);
            latest.cloned().map(Earlier::from)
        }
    };
    let Some(earlier) = earlier else { return Ok(flags) };
    let checked = |inner: &Path| reach::context_of_lock(&folder, inner);
    if let Wish::AsBefore(_) = wish {
        return as_before(flags, earlier, dockerfile, checked);
    }
    if flags.context.is_none() {
        flags.context = Some(checked(&earlier.build.context)?);
    }
    flags.secrets.extend(earlier.build.secrets);
    Ok(flags)
}

/// `place` gives the path of a folder that is relative to the lock.
fn as_before(
    given: Flags,
    Earlier { build, mut values, compression }: Earlier,
    dockerfile: &Dockerfile,
    place: impl Fn(&Path) -> Result<std::path::PathBuf>,
) -> Result<Flags> {
    values.extend(given.arguments);
    let missing: Vec<_> = build.arguments.iter().filter(|name| !values.contains_key(*name)).collect();
    if !missing.is_empty() {
        let flags = text::join(missing.iter().map(|name| format!("--build-arg {name}=VALUE")), " ");
        let problem =
            Problem::usage(format!("the lock has no value for the build argument {}", text::join(missing, ", ")));
        bail!(problem.hint(format!("give it again, as in `mlimg build {} {flags}`", dockerfile.path.display())));
    }
    Ok(Flags {
        context: Some(place(&build.context)?),
        platform: given.platform.or(Some(build.platform)),
        target: build.target,
        base: build.base,
        arguments: values,
        images: build.images,
        folders: build.folders.iter().map(|(name, path)| Ok((name.clone(), place(path)?))).collect::<Result<_>>()?,
        secrets: build.secrets.into_iter().chain(given.secrets).collect(),
        compression,
        ..Flags::default()
    })
}

/// Such a lock has the values itself, but for those that it took for secrets.
fn of_version_2(flags: &DockerFlags) -> Earlier {
    let DockerFlags { context, platform, target, base, secrets, arguments: mut values, images, folders, .. } =
        flags.clone();
    let arguments = values.keys().cloned().collect();
    values.retain(|_, value| !value.contains(STAND_IN_START));
    let platform = platform.unwrap_or(Platform::HOST);
    Earlier {
        build: Build { id: String::new(), context, platform, target, base, secrets, arguments, images, folders },
        values,
        compression: None,
    }
}
