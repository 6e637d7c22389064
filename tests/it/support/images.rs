//! Base images, and a reader of built ones that shares no code with mlimg.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::{Value, json};
use tar::EntryType;

use super::wheels::Wheel;
use super::{Project, sha256};

/// A layer's entries.
pub struct Files(tar::Builder<Vec<u8>>);

impl Files {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    fn header(kind: EntryType, mode: u32, owner: u64, size: usize) -> tar::Header {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mtime(1_700_000_000);
        header.set_size(size as u64);
        header
    }

    pub fn of(tar: tar::Builder<Vec<u8>>) -> Self {
        Self(tar)
    }

    pub fn file(mut self, path: &str, content: impl AsRef<[u8]>) -> Self {
        let content = content.as_ref();
        self.0.append_data(&mut Self::header(EntryType::Regular, 0o644, 0, content.len()), path, content).unwrap();
        self
    }

    pub fn folder(mut self, path: &str, mode: u32, owner: u64) -> Self {
        self.0.append_data(&mut Self::header(EntryType::Directory, mode, owner, 0), path, &[][..]).unwrap();
        self
    }

    pub fn link(mut self, path: &str, target: &str) -> Self {
        self.0.append_link(&mut Self::header(EntryType::Symlink, 0o777, 0, 0), path, target).unwrap();
        self
    }

    /// As pip would have installed it.
    pub fn installed(self, wheel: Wheel) -> Self {
        let place = |path: &str| match path.strip_prefix("../../../") {
            Some(rest) => format!("usr/local/{rest}"),
            None => format!("{}/{path}", DEBIAN.site),
        };
        wheel.contents().iter().fold(self, |files, (path, content)| files.file(&place(path), content))
    }

    pub fn gzip(self) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&self.0.into_inner().unwrap()).unwrap();
        encoder.finish().unwrap()
    }
}

/// An OCI layout with one image.
pub struct Layout {
    pub folder: PathBuf,
    pub manifest: Value,
    pub config: Value,
}

pub struct Seen {
    pub kind: EntryType,
    pub mode: u32,
    pub uid: u64,
    pub content: Vec<u8>,
}

impl Layout {
    pub fn read(folder: &Path) -> Self {
        let mut layout = Self { folder: folder.into(), manifest: Value::Null, config: Value::Null };
        let index: Value = serde_json::from_slice(&fs::read(folder.join("index.json")).unwrap()).unwrap();
        layout.manifest = serde_json::from_slice(&layout.blob(&index["manifests"][0])).unwrap();
        layout.config = serde_json::from_slice(&layout.blob(&layout.manifest["config"])).unwrap();
        layout
    }

    /// An image with no layers, as `base/` in the project.
    pub fn empty(project: &Project) -> Self {
        project.write("base/oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
        fs::create_dir_all(project.path("base/blobs/sha256")).unwrap();
        let config =
            json!({"os": "linux", "architecture": "amd64", "config": {}, "rootfs": {"type": "layers", "diff_ids": []}});
        let manifest =
            json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "layers": []});
        Self { folder: project.path("base"), manifest, config }
    }

    /// A copy of the real Debian, as `base/` in the project.
    pub fn debian(project: &Project) -> Self {
        project.shell(&format!("rm -rf base; cp -r '{}' base", DEBIAN.folder.display())).ok();
        let mut layout = Self::read(&project.path("base"));
        layout.config["history"].take();
        layout
    }

    pub fn blob(&self, descriptor: &Value) -> Vec<u8> {
        let hex = &descriptor["digest"].as_str().unwrap()["sha256:".len()..];
        let bytes = fs::read(self.folder.join("blobs/sha256").join(hex)).unwrap();
        assert_eq!(sha256(&bytes), hex);
        bytes
    }

    fn put(&self, kind: &str, bytes: &[u8]) -> Value {
        let path = self.folder.join("blobs/sha256").join(sha256(bytes));
        if !path.exists() {
            fs::write(path, bytes).unwrap();
        }
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len()})
    }

    pub fn layer(self, files: Files) -> Self {
        self.compressed_layer("gzip", files.gzip())
    }

    pub fn zstd_layer(self, files: Files) -> Self {
        self.compressed_layer("zstd", zstd::encode_all(files.0.into_inner().unwrap().as_slice(), 3).unwrap())
    }

    fn compressed_layer(mut self, compression: &str, bytes: Vec<u8>) -> Self {
        let descriptor = self.put(&format!("layer.v1.tar+{compression}"), &bytes);
        let diff_id = format!("sha256:{}", sha256(&self.tar(&descriptor)));
        self.manifest["layers"].as_array_mut().unwrap().push(descriptor);
        self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(diff_id.into());
        self
    }

    pub fn save(mut self) -> PathBuf {
        self.manifest["config"] = self.put("config.v1+json", self.config.to_string().as_bytes());
        let entry = self.put("manifest.v1+json", self.manifest.to_string().as_bytes());
        fs::write(self.folder.join("index.json"), json!({"schemaVersion": 2, "manifests": [entry]}).to_string())
            .unwrap();
        self.folder
    }

    pub fn layers(&self) -> &[Value] {
        self.manifest["layers"].as_array().unwrap()
    }

    fn tar(&self, descriptor: &Value) -> Vec<u8> {
        let (blob, mut tar) = (self.blob(descriptor), Vec::new());
        if descriptor["mediaType"].as_str().unwrap().ends_with("zstd") {
            return zstd::decode_all(blob.as_slice()).unwrap();
        }
        flate2::read::GzDecoder::new(blob.as_slice()).read_to_end(&mut tar).unwrap();
        tar
    }

    /// A layer's entries, counting from the top, where 0 is the last layer.
    pub fn entries(&self, from_top: usize) -> BTreeMap<String, Seen> {
        let position = self.layers().len() - 1 - from_top;
        let tar = self.tar(&self.layers()[position]);
        assert_eq!(self.config["rootfs"]["diff_ids"][position], format!("sha256:{}", sha256(&tar)));
        let mut seen = BTreeMap::new();
        for mut entry in tar::Archive::new(tar.as_slice()).entries().unwrap().map(Result::unwrap) {
            let (header, mut content) = (entry.header().clone(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            let path = entry.path().unwrap().to_string_lossy().trim_end_matches('/').to_owned();
            seen.insert(
                path,
                Seen { kind: header.entry_type(), mode: header.mode().unwrap(), uid: header.uid().unwrap(), content },
            );
        }
        seen
    }
}

pub struct Debian {
    pub folder: PathBuf,
    /// pip's install folder, without the first slash.
    pub site: String,
    pub passwd: String,
    pub group: String,
}

/// This machine's release, bootstrapped by mlimg, with Python, pip and an apt-owned blinker.
pub static DEBIAN: LazyLock<Debian> = LazyLock::new(|| {
    let (project, folder) = (Project::new(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("debian"));
    fs::remove_dir_all(&folder).ok();
    project.write(
        "test-base.toml",
        "[base]\nbootstrap = true\n[apt]\npackages = [\"python3\", \"python3-pip\", \"python3-blinker\"]",
    );
    project.mlimg(&format!("build test-base.toml -o 'oci:{}'", folder.display())).ok();
    let site = project.inside("python3 -c 'import sysconfig; print(sysconfig.get_path(\"purelib\")[1:])'");
    Debian { folder, site, passwd: project.inside("cat /etc/passwd"), group: project.inside("cat /etc/group") }
});

/// The same with a C compiler and Python's headers.
pub static COMPILER: LazyLock<PathBuf> = LazyLock::new(|| {
    let (project, folder) = (Project::new(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("compiler"));
    fs::remove_dir_all(&folder).ok();
    project.manifest(&DEBIAN.folder, "[apt]\npackages = [\"gcc\", \"libc6-dev\", \"python3-dev\"]");
    project.mlimg(&format!("build app.toml -o 'oci:{}'", folder.display())).ok();
    folder
});

pub const NV_TORCH: &str = "2.6.0a0+ecf3bae40a.nv25.1";

/// Debian with the traits of NGC's PyTorch images.
pub fn ngc_like(project: &Project) -> Layout {
    Layout::debian(project).layer(ngc_traits())
}

pub fn ngc_traits() -> Files {
    let site = &DEBIAN.site;
    let egg = format!("{site}/nvfuser-0.2.23a0+6627725-py3.11.egg");
    Files::new()
        .file("etc/passwd", format!("{}\nubuntu:x:1000:1000:Ubuntu:/home/ubuntu:/bin/bash\n", DEBIAN.passwd))
        .file("etc/group", format!("{}\nubuntu:x:1000:\nrender:x:990:ubuntu\n", DEBIAN.group))
        .folder("home/ubuntu", 0o750, 1000)
        .installed(Wheel::new("torch", NV_TORCH).requires("numpy<2").requires("never-installed"))
        .installed(Wheel::new("numpy", "1.26.4"))
        .installed(
            Wheel::new("fsspec", "2024.10.0").file("fsspec/only_in_base/x.py", "").file("../../../bin/fsspec-tool", ""),
        )
        .file(&format!("{site}/fsspec/__pycache__/__init__.cpython-311.opt-1.pyc"), "")
        .installed(Wheel::new("dask", "2024.9.0").requires("fsspec>=2024.9"))
        .file(&format!("{egg}/EGG-INFO/PKG-INFO"), "Name: nvfuser\nVersion: 0.2.23a0+6627725\n")
        .file(&format!("{egg}/nvfuser/__init__.py"), "")
        .file(
            &format!("{site}/looseversion-1.3.0-py3.11.egg/EGG-INFO/PKG-INFO"),
            "Name: looseversion\nVersion: 1.3.0\n",
        )
        .file(&format!("{site}/looseversion-1.3.0-py3.11.egg/looseversion/__init__.py"), "VERSION = 'egg'")
        .file(
            &format!("{site}/easy-install.pth"),
            "./nvfuser-0.2.23a0+6627725-py3.11.egg\n./looseversion-1.3.0-py3.11.egg\n",
        )
}

/// `images/mlimg.toml` with the binary under test, as a layout.
pub static OWN_IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    let (project, folder) = (Project::new(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("own-image"));
    project.write("images/mlimg.toml", include_str!("../../../images/mlimg.toml"));
    project.shell("mkdir -p target/release; strip -o target/release/mlimg $MLIMG").ok();
    fs::remove_dir_all(&folder).ok();
    project.mlimg(&format!("build images/mlimg.toml --verify -o 'oci:{}'", folder.display())).ok();
    folder
});

/// A small base with the machine's static busybox, and the account `app`.
pub fn busybox(project: &Project) -> Layout {
    let script = r#"mkdir root; cd root; mkdir -p usr/bin etc dev proc sys run home/app; mkdir -m 1777 tmp; ln -s usr/bin bin
        cp "$(command -v busybox)" usr/bin; for name in $(busybox --list | grep -vx busybox); do ln -s busybox "usr/bin/$name"; done
        printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n' >etc/passwd
        printf 'root:x:0:\napp:x:1001:\nextra:x:50:app\n' >etc/group; touch etc/hosts etc/hostname etc/resolv.conf"#;
    project.shell(script).ok();
    let mut tar = tar::Builder::new(Vec::new());
    tar.follow_symlinks(false);
    tar.append_dir_all(".", project.path("root")).unwrap();
    fs::remove_dir_all(project.path("root")).unwrap();
    let mut layout = Layout::empty(project).layer(Files::of(tar));
    layout.config["config"] = json!({"Env": ["PATH=/bin", "OF_BASE=/of/base"], "Cmd": ["sh"]});
    layout
}
