//! Version 2, frozen: an image of format 2 holds its lock in exactly these keys, in this order.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::oci::image::Platform;
use crate::text::is_default;

/// The command line that a Dockerfile was locked with. Its folders are relative to the lock.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DockerFlags {
    pub context: PathBuf,
    pub platform: Option<Platform>,
    pub target: Option<String>,
    pub base: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub arguments: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub images: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub folders: BTreeMap<String, PathBuf>,
    #[serde(skip_serializing_if = "is_default")]
    triggers: BTreeMap<String, Vec<String>>,
}

/// The keys of a table, by its path. Any other table has the user's own keys, sorted, which a path has as `*`.
pub fn keys(table: &str) -> Option<&'static str> {
    Some(match table {
        "" => "version format manifest image base apt conda source stage copy pip build step model user run verify",
        ".manifest" => "path fingerprint flags",
        ".manifest.flags" => "context platform target base secrets arguments images folders triggers",
        ".image" => {
            "name rules platform max-layers compression workdir user entrypoint cmd shell stop-signal volumes \
             on-build triggered ports healthcheck env labels"
        }
        ".image.healthcheck" => "command interval timeout start-period start-interval retries",
        ".base" => "image digest suite layers scratch built bootstrap stage",
        ".conda" => "prefix site-packages bytecode post-link virtual removed linked-folders env package",
        ".conda.package" => "name version build channel subdir file sha256 size license yields required-by",
        ".source.*" => {
            "git rev commit lfs no-submodules url sha256 size unpack strip path exclude own-code tree submodules \
             lfs-objects patch"
        }
        ".pip" => "bytecode prefer tolerated overridden excluded extras undated python kept removed stray package",
        ".pip.package" | ".build.pip" | ".step.pip" => {
            "name version file sha256 size index find-links url path source replaces late required-by license"
        }
        ".build" => "package sha256 own-code env config-settings apt pip",
        ".build.own-code" => "source version replaces required-by",
        ".step" => {
            "name sources workdir user shell run command network secrets timeout disk cache wheels provides outputs \
             env apt pip copy mount kept response"
        }
        ".step.copy" | ".step.mount" => "context ignore source text from to exclude owner mode unpack parents pack",
        ".step.kept" => "blob diff_id compression is_own",
        ".step.kept.blob" => "digest size",
        ".step.response" => "status sha256 size request headers",
        ".step.response.request" => "url method accept git-protocol login body",
        ".model.*" => "repo rev commit license gated include exclude to cache file",
        ".model.*.file" => "path sha256 size",
        _ => return super::v1::keys(table),
    })
}
