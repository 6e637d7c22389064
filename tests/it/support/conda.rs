//! A conda channel with packages that are made on the spot.

use serde_json::{Value, json};

use super::images::Files;
use super::servers::Server;
use super::{Project, sha256};

pub const PLACEHOLDER: &str = "/a/long/folder/in/which/the/package/was/built";

pub struct Package {
    index: Value,
    paths: Vec<Value>,
    files: Files,
}

impl Package {
    pub fn new(name: &str, version: &str, depends: &[&str]) -> Self {
        let mut index = json!({"name": name, "version": version, "build": "0", "build_number": 0, "depends": depends});
        (index["subdir"], index["license"]) = ("linux-64".into(), "MIT".into());
        Self { index, paths: Vec::new(), files: Files::new() }
    }

    pub fn file(mut self, path: &str, content: &str) -> Self {
        let mut entry = json!({"_path": path, "path_type": "hardlink", "sha256": sha256(content.as_bytes())});
        if content.contains(PLACEHOLDER) {
            entry["prefix_placeholder"] = PLACEHOLDER.into();
            entry["file_mode"] = if content.contains('\0') { "binary" } else { "text" }.into();
        }
        self.paths.push(entry);
        Self { files: self.files.file(path, content), ..self }
    }

    pub fn link(mut self, path: &str, target: &str) -> Self {
        self.paths.push(json!({"_path": path, "path_type": "softlink"}));
        Self { files: self.files.link(path, target), ..self }
    }

    /// Into the channel in `channel/`.
    pub fn save(mut self, project: &Project) {
        let paths = json!({"paths_version": 1, "paths": self.paths}).to_string();
        // mlimg tells a tar's compression by its first bytes.
        let bytes = self.files.file("info/index.json", self.index.to_string()).file("info/paths.json", paths).gzip();
        let [name, version] = ["name", "version"].map(|key| self.index[key].as_str().unwrap());
        let file = format!("{name}-{version}-0.tar.bz2");
        (self.index["sha256"], self.index["size"]) = (sha256(&bytes).into(), bytes.len().into());
        project.write(&format!("channel/linux-64/{file}"), bytes);
        let listed = std::fs::read(project.path("channel/linux-64/repodata.json")).unwrap_or(b"{}".into());
        let mut repodata: Value = serde_json::from_slice(&listed).unwrap();
        repodata["packages"][file] = self.index;
        project.write("channel/linux-64/repodata.json", repodata.to_string());
    }
}

/// Serves `channel/` in place of conda-forge.
pub fn serve(project: &Project) -> Server {
    let server = Server::folder(project.path("channel"));
    project.write("settings.toml", format!("[channels]\nconda-forge = '{}'", server.url));
    server
}
