//! A stand-in for the Hub, for what its mirrors do not show: redirects, pages, gates and faults.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use sha1::{Digest, Sha1};

use super::servers::{Request, Response, Server};
use super::{Project, sha256};

/// The size from which a file gets a layer of its own.
pub const SHARD: usize = 8 << 20;

/// The one repository, `org/tiny`.
#[derive(Default)]
pub struct Repository {
    /// Each with its SHA-256, as it is listed.
    files: BTreeMap<String, (Vec<u8>, String)>,
    /// The one that it is gated by.
    pub token: Option<&'static str>,
    /// Whole downloads of large files break off after so many bytes, and are then refused.
    pub cut_after: Option<usize>,
}

pub fn safetensors(seed: u8, size: usize) -> Vec<u8> {
    let header = json!({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![seed; size]].concat()
}

impl Repository {
    pub fn put(&mut self, path: &str, content: impl Into<Vec<u8>>) {
        let content = content.into();
        let hash = sha256(&content);
        self.files.insert(path.into(), (content, hash));
    }

    pub fn remove(&mut self, path: &str) {
        self.files.remove(path).unwrap();
    }

    /// Changes the file's last byte, and not what is listed of it.
    pub fn corrupt(&mut self, path: &str) {
        *self.files.get_mut(path).unwrap().0.last_mut().unwrap() ^= 1;
    }

    pub fn commit(&self) -> String {
        sha256(format!("{:?}", Vec::from_iter(self.files.values().map(|(_, hash)| hash))).as_bytes())[..40].into()
    }

    /// Two files to a page.
    fn page(&self, request: &Request) -> Response {
        let number = request.path.split_once("&cursor=").map_or(0, |(_, number)| number.parse().unwrap());
        let describe = |(path, (content, hash)): (&String, &(Vec<u8>, String))| {
            if content.len() >= SHARD {
                return json!({"type": "file", "path": path, "size": content.len(), "oid": "0", "lfs": {"oid": hash}});
            }
            let id = Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat());
            let id: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
            json!({"type": "file", "path": path, "size": content.len(), "oid": id})
        };
        let files = self.files.iter().skip(2 * number).take(2).map(describe);
        let page = Vec::from_iter(files.chain([json!({"type": "directory", "path": "folder", "oid": "0"})]));
        let reply = Response::new(200, json!(page).to_string());
        let next = format!(
            "<http://{}{}&cursor={}>; rel=\"next\"",
            request.header("host"),
            request.path.split('&').next().unwrap(),
            number + 1
        );
        if 2 * number + 2 < self.files.len() { reply.with("Link", next) } else { reply }
    }

    fn answer(&self, request: &Request, storage: &str) -> Response {
        let refuse = |status, code| Response::new(status, "").with("X-Error-Code", code);
        if let Some(revision) = request.path.strip_prefix("/api/models/org/tiny/revision/") {
            let gated = self.token.map_or(json!(false), |_| json!("manual"));
            let description = json!({"sha": self.commit(), "gated": gated, "cardData": {"license": "apache-2.0"}});
            let is_known = ["main", "refs/pr/1", &self.commit()].contains(&revision);
            return if is_known {
                Response::new(200, description.to_string())
            } else {
                refuse(404, "RevisionNotFound")
            };
        }
        if request.path.starts_with("/api/models/org/tiny/tree/") {
            return self.page(request);
        }
        let Some(rest) = request.path.strip_prefix("/org/tiny/resolve/") else { return refuse(401, "RepoNotFound") };
        match self.files.get(&rest[41..]) {
            _ if self.token.is_some_and(|token| request.header("authorization") != format!("Bearer {token}")) => {
                refuse(401, "GatedRepo")
            }
            Some((content, hash)) if content.len() >= SHARD => {
                Response::new(302, "").with("Location", format!("{storage}/first/{hash}?Signature=madeUpSignature"))
            }
            Some((content, _)) => Response::ranged(content, request),
            None => refuse(404, "EntryNotFound"),
        }
    }

    fn stored(&self, request: &Request) -> Response {
        if let Some(rest) = request.path.strip_prefix("/first/") {
            return Response::new(307, "").with("Location", format!("/{rest}"));
        }
        let (content, _) = self.files.values().find(|(_, hash)| request.path[1..].starts_with(hash)).unwrap();
        match self.cut_after {
            Some(_) if !request.header("range").is_empty() => Response::new(403, ""),
            cut_after => Response { cut_after, ..Response::ranged(content, request) },
        }
    }
}

pub struct Hub {
    /// Another host, to which large files redirect.
    pub storage: Server,
    repository: Arc<Mutex<Repository>>,
}

impl Hub {
    /// With two shards, their index, a config and a second copy of the weights. `project` uses it.
    pub fn start(project: &mut Project) -> Self {
        let mut repository = Repository::default();
        let shards = [1, 2].map(|number| format!("model-0000{number}-of-00002.safetensors"));
        shards.iter().zip(1..).for_each(|(name, seed)| repository.put(name, safetensors(seed, SHARD)));
        let index = json!({"weight_map": {"a": shards[0], "b": shards[1]}});
        repository.put("model.safetensors.index.json", index.to_string());
        ["config.json", "sub folder/a#b.txt", "pytorch_model.bin"].iter().for_each(|name| repository.put(name, "{}"));
        let repository = Arc::new(Mutex::new(repository));
        let (one, two) = (repository.clone(), repository.clone());
        let storage = Server::start(move |request| one.lock().unwrap().stored(request));
        let url = storage.url.clone();
        let api = Server::start(move |request| two.lock().unwrap().answer(request, &url));
        project.variables.extend([("HF_ENDPOINT", api.url.clone()), ("HF_TOKEN", String::new())]);
        project.variables.push(("HF_TOKEN_PATH", project.path("token").display().to_string()));
        Self { storage, repository }
    }

    pub fn repository(&self) -> MutexGuard<'_, Repository> {
        self.repository.lock().unwrap()
    }

    /// The `Range` of each request for a large file since the last call.
    pub fn ranges(&self) -> Vec<String> {
        let requests = self.storage.requests().into_iter().filter(|request| !request.path.starts_with("/first/"));
        requests.map(|request| request.header("range").to_owned()).collect()
    }
}
