//! SLSA 1 provenance: every input that a lock names.

use serde_json::{Value, json};

use super::sbom::{purl, purl_of_model};
use crate::documents::lockfile::Lock;
use crate::platform::store::Digest;

pub const MEDIA_TYPE: &str = "application/vnd.in-toto+json";

fn inputs(lock: &Lock, system: &str) -> Vec<Value> {
    let mut inputs = Vec::new();
    let mut add = |name: String, uri: Option<String>, kind: &str, hash: Option<String>| {
        let mut input = json!({"name": name, "digest": {kind: hash}});
        uri.into_iter().for_each(|uri| input["uri"] = uri.into());
        inputs.extend(hash.map(|_| input));
    };
    let (hex, base) = (|digest: Option<Digest>| digest.map(|digest| digest.hex()), &lock.base);
    add("base".into(), base.image.as_ref().map(|name| format!("docker://{name}")), "sha256", hex(base.digest));
    let wheels = lock.pip.as_ref().map_or(&[][..], |plan| &plan.packages);
    let own = [("bootstrap".to_owned(), base.bootstrap.as_ref(), &[][..]), ("image".into(), lock.apt.as_ref(), wheels)];
    let tools = lock.tools().map(|(user, debs, pins)| (format!("tools of {user}"), debs, pins));
    for (user, debs, pins) in own.into_iter().chain(tools) {
        for deb in debs.iter().flat_map(|plan| &plan.packages) {
            let uri = purl(&format!("deb/{system}"), &deb.name, &deb.version, &[]);
            add(format!("{user}: {}", deb.name), Some(uri), "sha256", Some(deb.sha256.hex()));
        }
        // One with no file is a folder of a source.
        for pin in pins.iter().filter(|pin| !pin.file.is_empty()) {
            let uri = purl("pypi", pin.name.as_ref(), &pin.version.to_string(), &[("file_name", &pin.file)]);
            add(format!("{user}: {}", pin.name), Some(uri), "sha256", Some(pin.sha256.hex()));
        }
    }
    for pin in lock.conda.iter().flat_map(|plan| &plan.packages) {
        let uri = purl("conda", &pin.name, &pin.version, &[("build", &pin.build), ("channel", pin.channel.as_str())]);
        add(format!("image: {}", pin.name), Some(uri), "sha256", Some(pin.sha256.hex()));
    }
    for (name, pin) in &lock.sources {
        let (name, url) = (format!("source:{name}"), pin.url.as_ref());
        add(name.clone(), pin.git.as_ref().map(|remote| format!("git+{remote}")), "gitCommit", pin.commit.clone());
        add(name.clone(), url.map(ToString::to_string), "sha256", hex(url.and(pin.sha256)));
        pin.submodules.iter().for_each(|(path, id)| add(format!("{name}/{path}"), None, "gitCommit", Some(id.clone())));
        pin.lfs_objects.iter().for_each(|(path, id)| add(format!("{name}/{path}"), None, "sha256", Some(id.hex())));
        pin.patches.iter().for_each(|patch| add(format!("patch of {name}"), None, "sha256", Some(patch.sha256.hex())));
        add(format!("files of {name}"), None, "mlimgTree", hex(pin.tree));
    }
    lock.copies.iter().for_each(|copy| add(format!("copy to {}", copy.to), None, "mlimgTree", hex(copy.tree)));
    for (name, pin) in &lock.models {
        let uri = purl_of_model(pin);
        add(format!("model {name}"), Some(uri), "gitCommit", Some(pin.commit.to_string()));
        pin.files
            .iter()
            .for_each(|it| add(format!("model {name}: {}", it.path), None, "sha256", Some(it.sha256.hex())));
    }
    for step in &lock.steps {
        let name = format!("step {}", step.name);
        step.responses.iter().for_each(|it| add(name.clone(), Some(it.request.url.clone()), "sha256", hex(it.sha256)));
        step.copy
            .iter()
            .chain(&step.mounts)
            .for_each(|it| add(format!("{name}: {}", it.to), None, "sha256", hex(it.pack)));
    }
    inputs
}

/// `lock` is the image's own. `system` is the distribution's ID.
pub fn statement(digest: &Digest, lock: &Lock, system: &str) -> Value {
    let inputs: Vec<_> = lock.with_stages().into_iter().flat_map(|lock| inputs(lock, system)).collect();
    json!({
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": lock.name(), "digest": {"sha256": digest.hex()}}],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {"buildType": "urn:mlimg:build:v1", "externalParameters": {"lock": lock}, "resolvedDependencies": inputs},
            "runDetails": {"builder": {"id": "urn:mlimg"}},
        },
    })
}
