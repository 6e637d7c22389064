//! Wheels and source archives, made on the spot.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use super::Project;
use super::images::Files;
use super::servers::{Response, Server};

pub struct Wheel {
    name: String,
    version: String,
    headers: String,
    files: Vec<(String, Vec<u8>)>,
    has_hashes: bool,
}

impl Wheel {
    /// With a module of the same name that holds `VERSION`.
    pub fn new(name: &str, version: &str) -> Self {
        let wheel = Self {
            name: name.replace('-', "_"),
            version: version.into(),
            headers: String::new(),
            files: Vec::new(),
            has_hashes: false,
        };
        let module = format!("{}/__init__.py", wheel.name);
        wheel.file(&module, format!("VERSION = '{version}'\n"))
    }

    pub fn header(mut self, line: &str) -> Self {
        self.headers += &format!("{line}\n");
        self
    }

    pub fn requires(self, requirement: &str) -> Self {
        self.header(&format!("Requires-Dist: {requirement}"))
    }

    pub fn file(mut self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.files.retain(|(other, _)| other != path);
        self.files.push((path.into(), content.as_ref().to_vec()));
        self
    }

    /// In its RECORD.
    pub fn with_hashes(self) -> Self {
        Self { has_hashes: true, ..self }
    }

    pub fn file_name(&self) -> String {
        format!("{}-{}-py3-none-any.whl", self.name, self.version)
    }

    /// All its files, as they are in site-packages.
    pub fn contents(&self) -> Vec<(String, Vec<u8>)> {
        let Self { name, version, headers, files, has_hashes } = self;
        let info = |file: &str| format!("{name}-{version}.dist-info/{file}");
        let mut files = files.clone();
        files.push((
            info("METADATA"),
            format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{headers}").into(),
        ));
        files.push((info("WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n".into()));
        let row = |(path, content): &(String, Vec<u8>)| {
            let path = if path.contains(',') { format!("\"{path}\"") } else { path.clone() };
            let hash = has_hashes.then(|| format!("sha256={}", BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(content))));
            format!("{path},{},\n", hash.unwrap_or_default())
        };
        let record: String = files.iter().map(row).chain([info("RECORD") + ",,\n"]).collect();
        files.push((info("RECORD"), record.into()));
        files
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut archive = rawzip::ZipArchiveWriter::new(&mut bytes);
        for (path, content) in self.contents() {
            // The zip writer would clean a path that climbs, so that is put in afterwards.
            let path = path.replace("../", "@@/");
            let (mut entry, config) =
                archive.new_file(path.as_str()).compression_method(rawzip::CompressionMethod::DEFLATE).start().unwrap();
            let mut writer =
                config.wrap(flate2::write::DeflateEncoder::new(&mut entry, flate2::Compression::default()));
            writer.write_all(&content).unwrap();
            let (encoder, descriptor) = writer.finish().unwrap();
            encoder.finish().unwrap();
            entry.finish(descriptor).unwrap();
        }
        archive.finish().unwrap();
        while let Some(place) = bytes.windows(6).position(|window| window == b"@@/@@/") {
            bytes[place..place + 6].copy_from_slice(b"../../");
        }
        bytes
    }

    /// Into `wheels/`.
    pub fn save(&self, project: &Project) {
        self.save_in(project, "wheels");
    }

    pub fn save_in(&self, project: &Project, folder: &str) {
        project.write(&format!("{folder}/{}", self.file_name()), self.bytes());
    }
}

pub fn sdist(project: &Project, folder: &str, stem: &str, files: &[(&str, &str)]) {
    let tar = files.iter().fold(Files::new(), |tar, (path, content)| tar.file(&format!("{stem}/{path}"), content));
    project.write(&format!("{folder}/{stem}.tar.gz"), tar.gzip());
}

/// Bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let next =
        |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
    std::iter::successors(Some(seed), next).map(|state| (state >> 33) as u8).take(length).collect()
}

/// A backend that needs nothing. Its wheel has `module` with the settings that it got, and the headers in `needs`.
const BACKEND: &str = r#"
import zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, version = open("release").read().split()
    info = f"{name}-{version}.dist-info"
    headers = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(f"{folder}/{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", open("module").read() + f"\nSETTINGS = {config_settings}")
        wheel.writestr(f"{info}/METADATA", headers + open("needs").read())
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return wheel.filename.rsplit("/", 1)[1]
"#;

/// Writes a project into `folder`. `rest` goes on from its `[project]`.
pub fn source_tree(project: &Project, folder: &str, name: &str, version: &str, needs: &[&str], rest: &str) {
    let system = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    let extras = needs.iter().filter_map(|need| need.split_once("extra == "));
    let extras = extras.map(|(_, extra)| format!("Provides-Extra: {}\n", extra.trim_matches('\'')));
    let plain: Vec<_> = needs.iter().filter(|need| !need.contains("extra ==")).collect();
    let table = format!("[project]\nname = '{name}'\nversion = '{version}'\ndependencies = {plain:?}");
    let files = [
        ("pyproject.toml", format!("{system}\n{table}\n{rest}")),
        ("backend.py", BACKEND.to_owned()),
        ("release", format!("{name} {version}")),
        ("module", format!("VERSION = '{version}'")),
        ("needs", needs.iter().map(|need| format!("Requires-Dist: {need}\n")).chain(extras).collect()),
    ];
    files.iter().for_each(|(file, content)| project.write(&format!("{folder}/{file}"), content));
}

/// The `VERSION` of each of these modules in the image last built, or `-`.
#[track_caller]
pub fn versions(project: &Project, modules: &str) -> String {
    let one = "python3 -c \"import $m; print($m.VERSION)\" 2>/dev/null || echo -";
    project.inside(&format!("cd /; echo $(for m in {modules}; do {one}; done)"))
}

/// Serves `FOLDER/NAME/` as an index. That of `public` is this machine's default.
pub fn index(project: &mut Project, folder: &str, wheels: &[Wheel]) -> Server {
    for wheel in wheels {
        wheel.save_in(project, &format!("{folder}/{}", wheel.file_name().split('-').next().unwrap()));
    }
    let root = project.path(folder);
    let server = Server::start(move |request| {
        Response::file(&root.join(&request.path[1..]), request).with("Content-Type", "text/html")
    });
    project.variables.extend((folder == "public").then(|| ("UV_DEFAULT_INDEX", server.url.clone())));
    server
}

/// Version 1 of each.
pub fn first(names: &str) -> Vec<Wheel> {
    names.split(' ').map(|name| Wheel::new(name, "1")).collect()
}

/// Locks the project in `code/`.
pub fn uv_lock(project: &Project, options: &str) {
    project.share_uv(".");
    project.shell(&format!("./uv lock --no-cache --python /usr/bin/python3 --project code {options}")).ok();
}
