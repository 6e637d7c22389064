//! `[model.NAME]` as the manifest and the lock have it, and where its files go in the image.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::format::Format;
use crate::packages::source::Patterns;
use crate::platform::store::{Digest, bare_digest};
use crate::text::{AbsolutePath, checked_text, is_default};

/// The Hub's cache in an image that names no other.
pub const CACHE: &str = "/opt/huggingface/hub";

checked_text!(Repo, "a repository of the Hub, such as `org/name`", |text| {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    is_plain && is_inside(text) && text.split('/').count() <= 2 && !text.contains("--")
});
checked_text!(Commit, "a commit of 40 or 64 digits", |text| {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
});
checked_text!(Revision, "a branch, a tag or a commit", is_inside);
checked_text!(RepoPath, "a path that stays inside the model's folder", is_inside);

fn is_inside(path: &str) -> bool {
    let is_name = |part: &str| !matches!(part, "" | "." | "..") && !part.starts_with(".wh.") && part.len() <= 255;
    path.split('/').all(is_name) && !path.contains(char::is_control)
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Model")]
pub struct Wish {
    pub repo: Repo,
    pub rev: Option<Revision>,
    #[serde(default)]
    pub include: Patterns,
    #[serde(default)]
    pub exclude: Patterns,
    pub to: Option<AbsolutePath>,
}

impl Wish {
    pub fn check(&self) -> Result<()> {
        ensure!(self.to.as_ref().is_none_or(|to| !to.as_str().trim_matches('/').is_empty()), "`to` cannot be the root");
        [&self.include, &self.exclude].into_iter().try_for_each(|globs| globs.matcher(Format::NEWEST).map(drop))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub repo: Repo,
    pub rev: Option<Revision>,
    pub commit: Commit,
    #[serde(default, skip_serializing_if = "is_default")]
    pub license: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gated: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub include: Patterns,
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclude: Patterns,
    /// With no link on the way.
    pub to: AbsolutePath,
    /// Whether `to` is the Hub's cache, and not the folder of the files themselves.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache: bool,
    #[serde(rename = "file")]
    pub files: Vec<File>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub path: RepoPath,
    #[serde(serialize_with = "bare_digest")]
    pub sha256: Digest,
    pub size: u64,
}

impl File {
    pub fn is_shard(&self, format: Format) -> bool {
        self.size >= format.own_layer_from
    }
}

impl Pin {
    /// The folder that has all of the model.
    pub fn folder(&self) -> String {
        let to = self.to.as_str().trim_end_matches('/');
        if self.cache { format!("{to}/models--{}", self.repo.as_str().replace('/', "--")) } else { to.to_owned() }
    }

    /// Where a program opens `file`.
    pub fn path_of(&self, file: &File) -> String {
        let snapshot = if self.cache { format!("/snapshots/{}", self.commit) } else { String::new() };
        format!("{}{snapshot}/{}", self.folder(), file.path)
    }

    /// Where a shard's bytes are. In the cache that names no commit, so its layer outlasts a new model card.
    pub fn place_of(&self, shard: &File) -> String {
        if self.cache { format!("{}/blobs/{}", self.folder(), shard.sha256.hex()) } else { self.path_of(shard) }
    }

    /// In the order of their paths, and each place once.
    pub fn shards(&self, format: Format) -> Vec<&File> {
        let mut places = std::collections::BTreeSet::new();
        self.files.iter().filter(|file| file.is_shard(format) && places.insert(self.place_of(file))).collect()
    }

    pub fn size(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.size))
    }
}
