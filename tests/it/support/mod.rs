//! A project folder to run mlimg in.

pub mod conda;
pub mod debs;
pub mod git;
pub mod gpu;
pub mod hub;
pub mod images;
pub mod servers;
pub mod upstream;
pub mod wheels;

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

pub const MLIMG: &str = env!("CARGO_BIN_EXE_mlimg");

/// podman with its storage in the project, and the options with which it also runs inside a container.
pub const PODMAN: &str = "podman --root \"$PWD/podman\" --runroot \"$PWD/podman-run\" --storage-driver vfs";
pub const PODMAN_RUN: &str =
    "--runtime runc --cgroup-manager cgroupfs --ulimit nofile=1024:1024 --ulimit nproc=1024:1024";

/// Kept between runs for its downloads. What an earlier binary worked out is forgotten.
static STORE: LazyLock<PathBuf> = LazyLock::new(|| {
    let store = Path::new(env!("CARGO_TARGET_TMPDIR")).join("store");
    fs::remove_dir_all(store.join("memo")).ok();
    fs::remove_dir_all(store.join("unpacked")).ok();
    store
});

/// Ends the test, loudly, if the machine lacks one of these programs, or `root`. In CI it fails.
#[macro_export]
macro_rules! need {
    ($($tool:literal),+) => {
        if !$crate::support::has(&[$($tool),+]) {
            return;
        }
    };
}

pub fn has(tools: &[&str]) -> bool {
    let is_there = |tool: &str| match tool {
        "root" => rustix::process::geteuid().is_root(),
        "docker" => Command::new("docker").arg("info").output().is_ok_and(|output| output.status.success()),
        _ => which::which(tool).is_ok(),
    };
    let Some(missing) = tools.iter().find(|tool| !is_there(tool)) else { return true };
    assert!(std::env::var("CI").as_deref() != Ok("true"), "this test needs {missing}");
    // Straight to the stream, which the test runner does not capture.
    let notice = format!("NOT RUN: {} needs {missing}\n", std::thread::current().name().unwrap());
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
    false
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        contains(&format!("{}\n{}", self.stdout, self.stderr), parts);
        self
    }

    /// Standard output, of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout
    }
}

#[track_caller]
pub fn contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

pub struct Project {
    folder: tempfile::TempDir,
    store: PathBuf,
    pub variables: Vec<(&'static str, String)>,
}

impl Project {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("mlimg-test-").tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let project = Self { folder, store: STORE.clone(), variables: Vec::new() };
        project.write("settings.toml", "");
        project.write("docker/config.json", "{}");
        project
    }

    pub fn with_empty_store() -> Self {
        let mut project = Self::new();
        project.empty_the_store();
        project
    }

    /// With an empty store, and the small base in `base/`.
    pub fn on_busybox() -> Self {
        let project = Self::with_empty_store();
        images::busybox(&project).save();
        project
    }

    /// Writes a Dockerfile on the base in `base/`.
    pub fn dockerfile(&self, body: &str) {
        self.write("Dockerfile", format!("FROM oci:base\n{body}"));
    }

    pub fn empty_the_store(&mut self) {
        self.store = self.path("store");
        fs::remove_dir_all(&self.store).ok();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes `app.toml`, on the base in the layout `base`.
    pub fn manifest(&self, base: &Path, rest: &str) {
        self.write("app.toml", format!("[base]\nimage = \"oci:{}\"\n{rest}", base.display()));
    }

    /// The same, with a `[pip]` that takes its files from `wheels/` alone.
    pub fn pip(&self, base: &Path, rest: &str) {
        fs::create_dir_all(self.path("wheels")).unwrap();
        self.manifest(base, &format!("[pip]\nno-index = true\nfind-links = [\"wheels\"]\n{rest}"));
    }

    /// Makes `app.lock` say that it is of the first release. It stays fresh only if `[pip]` lists no requirement.
    pub fn downgrade_to_version_1(&self) {
        let newer = r"/^\[+manifest\.(parts|requirement)\]/,/^$/d; /^allowed = /d";
        self.shell(&format!(r"sed -i -E 's/^(version|format) = 3$/\1 = 1/; {newer}' app.lock")).ok();
    }

    /// Puts uv into `folder`, where a user who cannot install it finds it beside mlimg.
    pub fn share_uv(&self, folder: &str) {
        static UV: LazyLock<PathBuf> = LazyLock::new(|| {
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("uv-0.13.15");
            if !folder.exists() {
                Outcome::of(
                    Command::new("python3").args(["-m", "pip", "install", "uv==0.13.15", "--target"]).arg(&folder),
                )
                .ok();
            }
            folder.join("bin/uv")
        });
        fs::copy(&*UV, self.path(folder).join("uv")).unwrap();
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path()).env("MLIMG", MLIMG).env("MLIMG_CACHE_DIR", &self.store);
        command.env("MLIMG_CONFIG", self.path("settings.toml")).env("DOCKER_CONFIG", self.path("docker"));
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn mlimg(&self, arguments: &str) -> Outcome {
        Outcome::of(self.command(MLIMG).args(shlex::split(arguments).unwrap()))
    }

    /// Runs on the host, with the binary in `$MLIMG`.
    pub fn shell(&self, script: &str) -> Outcome {
        Outcome::of(self.command("sh").args(["-ec", script]))
    }

    /// The output of a script in the image last built.
    #[track_caller]
    pub fn inside(&self, script: &str) -> String {
        Outcome::of(self.command(MLIMG).args(["run", "--", "sh", "-ec", script])).ok()
    }

    /// Runs on the host as `nobody`, in the folder `own`, with a store of its own there. The
    /// subordinate IDs exist only in a private mount namespace.
    pub fn as_ordinary_user(&self, has_subordinate_ids: bool, script: &str) -> Outcome {
        self.write("subids", if has_subordinate_ids { "nobody:300000:65536\n" } else { "" });
        let setup = r#"mkdir -p own; [ -e own/mlimg ] || cp "$MLIMG" own/mlimg; chown 65534:65534 own
            mount --bind subids /etc/subuid; mount --bind subids /etc/subgid; cd own
            export HOME="$PWD" MLIMG="$PWD/mlimg" MLIMG_CACHE_DIR="$PWD/store"
            exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec "$0""#;
        Outcome::of(self.command("unshare").args(["--mount", "sh", "-ec", setup, script]))
    }
}
