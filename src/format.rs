//! Every choice that affects an image's bytes, by format number. A lock names its format, and a released format
//! never changes. `docs/architecture.md` says what else is frozen with it.

use serde::{Deserialize, Deserializer, Serialize};

/// 2000-01-01, the time of the files that mlimg writes outside steps. Zip cannot hold times before 1980.
pub const EPOCH: u64 = 946_684_800;

/// The variables of every command that runs in a build, beside `PATH` and `SOURCE_DATE_EPOCH`.
pub const BUILD_VARIABLES: [(&str, &str); 7] = [
    ("HOME", "/root"),
    ("LC_ALL", "C.UTF-8"),
    ("TZ", "UTC"),
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("PYTHONHASHSEED", "0"),
    ("PYTHONDONTWRITEBYTECODE", "1"),
    ("PERL_HASH_SEED", "0"),
];

/// A field that is newer than format 2 is skipped in [`Format::key`], so that stored results are still found.
#[derive(derive_more::Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(into = "u32")]
pub struct Format {
    pub number: u32,
    /// A wheel or a model's file of this size gets a layer of its own. Smaller wheels share at most `shared_layers`.
    pub own_layer_from: u64,
    pub shared_layers: usize,
    /// A wheel's file of this size keeps its deflate stream. Smaller ones compress better with their neighbours.
    pub spliced_from: u64,
    pub zstd_level: i32,
    /// Globs for the files of dpkg and of steps that stay out of a layer, though their folders do not.
    /// A `*` takes in slashes too.
    pub not_captured: &'static [&'static [&'static str]],
    /// The same for steps under Docker's rules.
    pub not_captured_of_dockerfiles: &'static [&'static str],
    /// Whether `exclude` and `lfs` follow all of .gitignore's rules. Format 1 has no `!`, and takes `a/` for `a`.
    pub has_gitignore_patterns: bool,
    /// Whether a file named as a layer's deletions are, or a broken `.gitmodules`, is an error.
    pub refuses_ambiguity: bool,
    /// Whether a submodule with `update = none` stays empty, as in a clone.
    pub skips_optional_submodules: bool,
    /// Whether what a built wheel requires must be in the image, extras included.
    pub checks_built_wheels: bool,
    /// Whether the image's manifest names its base, and its lock the licences of Python packages.
    pub describes_parts: bool,
    /// Whether a copy takes the files that the links in a snapshot of the Hub's cache lead to.
    pub follows_snapshot_links: bool,
    pub apt_script: &'static str,
    pub step_script: &'static str,
    pub backend_script: &'static str,
    pub bytecode_script: &'static str,
    /// Whether a step's files are newer than all below them. Otherwise every file has the time [`EPOCH`].
    #[debug(skip)]
    pub orders_times: bool,
    /// Whether a package cache is told by its own files, and not by the name of its folder.
    #[debug(skip)]
    pub knows_caches: bool,
    /// Whether a step's `copy` has pipes, gives new folders its mode, and makes nothing if nothing matches.
    #[debug(skip)]
    pub copies_like_buildkit: bool,
    /// Whether a recorded step needs no proxy variable, and gets the real values of its secrets.
    #[debug(skip)]
    pub records_unnoticed: bool,
    /// Whether the image's lock leaves out build arguments, and the stages that are only copied from.
    #[debug(skip)]
    pub describes_image_alone: bool,
    /// Whether the user's own project follows Docker's ignore files, and is built with its git history; and whether
    /// `nodefaults` in its conda file counts.
    #[debug(skip)]
    pub follows_project_files: bool,
    /// Whether a model in the Hub's cache has the list of its files, as newer clients need.
    #[debug(skip)]
    pub lists_model_files: bool,
    /// Whether a step gets a file that git tracks with git's mode, and not with the one on the disk.
    #[debug(skip)]
    pub takes_modes_from_git: bool,
    /// Whether a lock has a hash for each Python requirement, in place of one for all.
    #[debug(skip)]
    pub stamps_each_requirement: bool,
    /// Whether a Dockerfile's context has the locks of the manifests in it.
    #[debug(skip)]
    pub copies_locks_of_manifests: bool,
}

impl Format {
    pub const FIRST: Self = Self {
        number: 1,
        own_layer_from: 8 << 20,
        shared_layers: 8,
        spliced_from: 4 << 10,
        zstd_level: 3,
        not_captured: &[NEVER_CAPTURED, &["root/.cache/*"]],
        not_captured_of_dockerfiles: &[],
        has_gitignore_patterns: false,
        refuses_ambiguity: false,
        skips_optional_submodules: false,
        checks_built_wheels: false,
        describes_parts: false,
        follows_snapshot_links: false,
        apt_script: include_str!("packages/apt/install.sh"),
        step_script: include_str!("execute/script.sh"),
        backend_script: include_str!("packages/python/backend.py"),
        bytecode_script: include_str!("packages/python/compile.py"),
        orders_times: false,
        knows_caches: false,
        copies_like_buildkit: false,
        records_unnoticed: false,
        describes_image_alone: false,
        follows_project_files: false,
        lists_model_files: false,
        takes_modes_from_git: false,
        stamps_each_requirement: false,
        copies_locks_of_manifests: false,
    };

    pub const SECOND: Self = Self {
        number: 2,
        not_captured: &[NEVER_CAPTURED, PACKAGE_CACHES, MADE_PER_MACHINE],
        not_captured_of_dockerfiles: TRACES,
        has_gitignore_patterns: true,
        refuses_ambiguity: true,
        skips_optional_submodules: true,
        checks_built_wheels: true,
        describes_parts: true,
        follows_snapshot_links: true,
        apt_script: concat!(include_str!("packages/apt/install.sh"), include_str!("packages/apt/even_out.sh")),
        ..Self::FIRST
    };

    pub const NEWEST: Self = Self {
        number: 3,
        not_captured: &[NEVER_CAPTURED, OTHER_CACHES, MADE_PER_MACHINE],
        orders_times: true,
        knows_caches: true,
        copies_like_buildkit: true,
        records_unnoticed: true,
        describes_image_alone: true,
        follows_project_files: true,
        lists_model_files: true,
        takes_modes_from_git: true,
        stamps_each_requirement: true,
        copies_locks_of_manifests: true,
        ..Self::SECOND
    };

    pub fn numbered(number: u32) -> Option<Self> {
        [Self::FIRST, Self::SECOND, Self::NEWEST].into_iter().find(|format| format.number == number)
    }

    /// For cache keys. It has the scripts and the lists, so that an edit to one finds no earlier result.
    pub fn key(&self) -> String {
        if self.number <= Self::SECOND.number {
            // Released stores have their results under this very text.
            return format!("{self:?} {BUILD_VARIABLES:?} {CACHES_OF_ANY_USER:?}");
        }
        let scripts = [self.apt_script, self.step_script, self.backend_script, self.bytecode_script];
        let left_out = [self.not_captured, &[self.not_captured_of_dockerfiles]].concat();
        serde_json::json!({"number": self.number, "scripts": scripts, "left-out": left_out, "variables": BUILD_VARIABLES}).to_string()
    }
}

impl Default for Format {
    fn default() -> Self {
        Self::NEWEST
    }
}

impl<'de> Deserialize<'de> for Format {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::numbered(u32::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("there is no such format"))
    }
}

impl From<Format> for u32 {
    fn from(format: Format) -> Self {
        format.number
    }
}

const NEVER_CAPTURED: &[&str] = &[
    // Logs and temporary files.
    "var/log/*",
    "tmp/*",
    "var/tmp/*",
    "run/*",
    // Caches that hold times or inode numbers, and are made again when needed.
    "var/cache/apt/*",
    "var/cache/fontconfig/*",
    "var/cache/ldconfig/aux-cache",
    "var/cache/man/*",
    "var/lib/systemd/catalog/database",
    // Backups and locks.
    "etc/passwd-",
    "etc/group-",
    "etc/shadow-",
    "etc/gshadow-",
    "etc/subuid-",
    "etc/subgid-",
    "etc/.pwd.lock",
    "etc/xml/*.old",
    "etc/sgml/*.old",
    "var/cache/debconf/*-old",
    "var/lib/dpkg/*-old",
    "var/lib/sgml-base/*.old",
    "var/lib/ucf/hashfile.[0-9]",
    "var/lib/ucf/registry.[0-9]",
    // Secrets and identities that each machine must make for itself.
    "etc/ssh/ssh_host_*",
    "etc/ssl/certs/ssl-cert-snakeoil.*",
    "etc/ssl/private/ssl-cert-snakeoil.*",
    "var/lib/dbus/machine-id",
    "var/lib/systemd/random-seed",
];

/// The rest of /root/.cache stays, as libraries keep models and data there.
const PACKAGE_CACHES: &[&str] = &[
    "root/.cache/ccache/*",
    "root/.cache/conda/*",
    "root/.cache/fontconfig/*",
    "root/.cache/go-build/*",
    "root/.cache/pdm/*",
    "root/.cache/pip/*",
    "root/.cache/pip-tools/*",
    "root/.cache/pipenv/*",
    "root/.cache/pypoetry/artifacts/*",
    "root/.cache/pypoetry/cache/*",
    "root/.cache/rattler/*",
    "root/.cache/sccache/*",
    "root/.cache/uv/*",
    "root/.cache/yarn/*",
    "root/.npm/_cacache/*",
    "root/.npm/_logs/*",
];

/// Those of [`PACKAGE_CACHES`] that `sandbox/caches.rs` does not know.
const OTHER_CACHES: &[&str] = &[
    "root/.cache/ccache/*",
    "root/.cache/fontconfig/*",
    "root/.cache/go-build/*",
    "root/.cache/pdm/*",
    "root/.cache/pip-tools/*",
    "root/.cache/pipenv/*",
    "root/.cache/rattler/*",
    "root/.cache/sccache/*",
    "root/.cache/yarn/*",
];

const MADE_PER_MACHINE: &[&str] = &[
    "etc/chrony/chrony.keys",
    "etc/dropbear/dropbear_*_host_key*",
    "etc/munge/munge.key",
    "etc/nvme/hostid",
    "etc/nvme/hostnqn",
];

/// What package managers write that holds a time or an inode number, and that nothing needs.
const TRACES: &[&str] = &[
    "var/cache/apt/*.bin",
    "var/cache/fontconfig/*",
    "var/cache/ldconfig/aux-cache",
    "var/cache/man/*",
    "var/lib/systemd/catalog/database",
    "var/log/alternatives.log",
    "var/log/apk.log",
    "var/log/apt/*",
    "var/log/dnf*.log",
    "var/log/dpkg.log",
    "var/log/fontconfig.log",
    "var/log/hawkey.log",
];

/// What a recorded step, or one under Docker's rules, also leaves out in format 2.
pub const CACHES_OF_ANY_USER: &[&str] = &[
    "*/.cache/conda/*",
    "*/.cache/pip/*",
    "*/.cache/pypoetry/artifacts/*",
    "*/.cache/pypoetry/cache/*",
    "*/.cache/uv/*",
    "*/.npm/_cacache/*",
    "*/.npm/_logs/*",
    "*/pkgs/cache/*",
    "*.dist-info/uv_cache.json",
    "tmp/node-compile-cache",
];
