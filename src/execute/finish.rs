//! What is done to the whole image at the end: zstd, and the run-time settings.

use std::collections::BTreeMap;

use anyhow::Result;

use serde_json::{Value, json};

use super::assembly::{Assembly, cached_layer};
use crate::documents::manifest::{Healthcheck, ImageSettings, Probe};
use crate::graph::operation::Finish;
use crate::oci::image::Image;
use crate::oci::layer::{Compression, Layer, to_zstd};
use crate::packages::accounts::User;
use crate::platform::parallel;
use crate::platform::store::key;

key! {
    struct InZstd: "zstd" => Layer { layer: Layer }
}

pub fn run(assembly: &mut Assembly, finish: &Finish) -> Result<()> {
    let Assembly { machine, format, ref mut image, .. } = *assembly;
    // From the gzip layers, so that every cached result serves both kinds of image.
    if let Some(first) = finish.zstd_from {
        let own = image.layers.split_off(first.min(image.layers.len()));
        let compress = |layer: &Layer| {
            // Weights hardly compress, and their layers are to keep their digests.
            if layer.compression == Compression::None {
                return Ok(*layer);
            }
            cached_layer(machine, format, &InZstd { layer: *layer }, || {
                to_zstd(machine.store, layer, format.zstd_level)
            })
        };
        image.layers.extend(parallel::map(machine.workers, &own, compress)?);
    }
    image.annotations.clone_from(&finish.annotations);
    if let Some(variables) = &finish.variables {
        image.set_variables(variables.clone());
    }
    configure(image, &finish.settings, assembly.state.user.as_ref());
    Ok(())
}

fn configure(image: &mut Image, settings: &ImageSettings, user: Option<&User>) {
    if !settings.on_build.is_empty() || !settings.triggered.is_empty() {
        image.set("OnBuild", settings.on_build.as_slice());
    }
    settings.user.iter().for_each(|user| image.set("User", user.as_str()));
    settings.shell.iter().for_each(|shell| image.set("Shell", shell.as_slice()));
    settings.stop_signal.iter().for_each(|signal| image.set("StopSignal", signal.as_str()));
    settings.healthcheck.iter().for_each(|check| image.set("Healthcheck", healthcheck(check)));
    if settings.volumes.as_ref().is_some_and(|volumes| volumes.is_empty()) {
        image.set("Volumes", Value::Null);
    }
    if let Some(user) = user {
        // A number lets Kubernetes see that it is not root; with no GID, the groups are looked up.
        image.set("User", user.uid.to_string());
        // torch asks for the user's name, which fails under a UID that has none unless USER is set.
        let mut variables = BTreeMap::from([("USER".to_owned(), user.name.to_string())]);
        if image.environment().contains_key("HOME") {
            variables.insert("HOME".into(), user.home.to_string());
        }
        variables.retain(|name, _| !settings.env.keys().any(|stated| stated.as_str() == name));
        image.set_variables(variables);
    }
    if let Some(workdir) = &settings.workdir {
        image.set("WorkingDir", workdir.as_str());
    }
    if let Some(entrypoint) = &settings.entrypoint {
        // As in a Dockerfile, the base's arguments go with its entry point.
        image.set("Entrypoint", entrypoint.as_slice());
        image.set("Cmd", Value::Null);
    }
    if let Some(cmd) = &settings.cmd {
        image.set("Cmd", cmd.as_slice());
    }
    let labels = settings.labels.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    let ports = settings.ports.iter().map(|port| (port.0.clone(), json!({}))).collect();
    let volumes = settings.volumes.iter().flatten().map(|path| (path.clone(), json!({}))).collect();
    for (key, mut added) in [("Labels", labels), ("Volumes", volumes), ("ExposedPorts", ports)] {
        if !serde_json::Map::is_empty(&added) {
            let mut all: serde_json::Map<_, _> = image.setting(key);
            all.append(&mut added);
            image.set(key, all);
        }
    }
}

fn healthcheck(check: &Healthcheck) -> Value {
    let mut config = json!({"Test": match &check.command {
        Probe::Words(words) if words.is_empty() => json!(["NONE"]),
        Probe::Words(words) => ["CMD"].into_iter().chain(words.iter().map(String::as_str)).collect(),
        Probe::Line(line) => json!(["CMD-SHELL", line]),
    }});
    let times = [
        ("Interval", check.interval),
        ("Timeout", check.timeout),
        ("StartPeriod", check.start_period),
        ("StartInterval", check.start_interval),
    ];
    for (key, time) in times {
        time.into_iter().for_each(|time| config[key] = json!(time.0.as_nanos()));
    }
    check.retries.into_iter().for_each(|count| config["Retries"] = count.into());
    config
}
