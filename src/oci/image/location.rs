//! The ways to say where an image is.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, anyhow, bail, ensure};
use oci_spec::distribution::Reference;

use crate::platform::store::Digest;
use crate::text::serde_as_text;

#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
pub enum Location {
    File(FileForm),
    /// In the Docker engine.
    #[display("docker-daemon:{_0}")]
    Daemon(String),
    /// An image in the store.
    Digest(Digest),
    /// A registry reference, or the name of a built image, as it was written.
    #[display("{_0}")]
    Name(String, Reference),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileForm {
    Layout { folder: PathBuf, tag: Option<String> },
    OciArchive(PathBuf),
    DockerArchive(PathBuf),
}

impl Location {
    /// For one whose path, if it has any, starts at `folder`.
    pub fn within(&self, folder: &Path) -> Self {
        match self {
            Self::File(form) => Self::File(form.at(folder.join(form.path()))),
            other => other.clone(),
        }
    }

    /// Whether it holds only its latest image, so that an earlier one cannot be had from there.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::File(_) | Self::Daemon(_))
    }
}

impl FileForm {
    pub fn path(&self) -> &Path {
        let (Self::Layout { folder: path, .. } | Self::OciArchive(path) | Self::DockerArchive(path)) = self;
        path
    }

    pub fn at(&self, path: PathBuf) -> Self {
        match self {
            Self::Layout { tag, .. } => Self::Layout { folder: path, tag: tag.clone() },
            Self::OciArchive(_) => Self::OciArchive(path),
            Self::DockerArchive(_) => Self::DockerArchive(path),
        }
    }
}

impl FromStr for FileForm {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let form = match text.split_once(':') {
            Some(("oci", rest)) => match rest.split_once(':') {
                Some((folder, tag)) => Self::Layout { folder: folder.into(), tag: Some(tag.into()) },
                None => Self::Layout { folder: rest.into(), tag: None },
            },
            Some(("oci-archive", file)) => Self::OciArchive(file.into()),
            Some(("docker-archive", file)) => Self::DockerArchive(file.into()),
            _ => bail!("`{text}` is not oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE"),
        };
        ensure!(form.path() != Path::new("") && !text.ends_with(':'), "`{text}` lacks a path or a tag");
        Ok(form)
    }
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(':') {
            Some(("oci" | "oci-archive" | "docker-archive", _)) => Self::File(text.parse()?),
            Some(("sha256", _)) => Self::Digest(text.parse()?),
            Some(("docker-daemon", name)) => {
                name.parse::<Reference>().map_err(|error| anyhow!("`{name}` is not an image's name: {error}"))?;
                Self::Daemon(name.to_owned())
            }
            _ => {
                let name = text.strip_prefix("docker://").unwrap_or(text);
                let reference = name.parse().map_err(|error| anyhow!("`{text}` is not an image reference: {error}"))?;
                Self::Name(name.to_owned(), reference)
            }
        })
    }
}

impl fmt::Display for FileForm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path().display();
        match self {
            Self::Layout { tag: Some(tag), .. } => write!(formatter, "oci:{path}:{tag}"),
            Self::Layout { tag: None, .. } => write!(formatter, "oci:{path}"),
            Self::OciArchive(_) => write!(formatter, "oci-archive:{path}"),
            Self::DockerArchive(_) => write!(formatter, "docker-archive:{path}"),
        }
    }
}

serde_as_text!(Location);
