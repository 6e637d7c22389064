//! Version 1's writer, frozen: an image of format 1 holds its lock in exactly these keys, in this order.

use anyhow::Result;
use serde::{Serialize, Serializer};
use toml::Value;

/// The keys of a table, by its path. Any other table has the user's own keys, sorted, which a path has as `*`.
fn keys(table: &str) -> Option<&'static str> {
    Some(match table {
        "" => "version format manifest image base apt source copy pip build step user run verify",
        ".manifest" => "path fingerprint",
        ".image" => "name platform max-layers compression workdir entrypoint cmd ports env labels",
        ".base" => "image digest suite layers bootstrap",
        ".apt" | ".base.bootstrap" | ".build.apt" | ".step.apt" => "inputs snapshot order removed keys package",
        ".apt.package" | ".base.bootstrap.package" | ".build.apt.package" | ".step.apt.package" => {
            "name version from file sha256 size replaces required-by"
        }
        ".source.*" => {
            "git rev commit lfs no-submodules url sha256 size unpack strip path exclude tree submodules lfs-objects patch"
        }
        ".source.*.patch" => "path sha256",
        ".copy" => "from link to mode owner exclude late pin tree",
        ".pip" => "bytecode prefer tolerated overridden undated python kept removed package",
        ".pip.python" => "executable version cache-tag purelib platlib scripts data headers",
        ".pip.package" | ".build.pip" | ".step.pip" => {
            "name version file sha256 size index find-links url path source replaces late required-by"
        }
        ".build" => "package sha256 env apt pip",
        ".step" => "name sources workdir run timeout disk cache wheels provides outputs env apt pip",
        ".user" => "name uid gid home shell groups sudo if-taken action base-account",
        ".run" => "shm-size ulimits tmpfs",
        ".verify" => "imports commands quantization timeout gpu",
        ".verify.gpu" => "quantization engine tensor-parallel driver architectures imports commands",
        _ => return None,
    })
}

/// A value with the path of its table.
struct Frozen<'a>(&'a Value, String);

impl Serialize for Frozen<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(value, path) = self;
        match (value, keys(path)) {
            (Value::Array(items), _) => serializer.collect_seq(items.iter().map(|item| Self(item, path.clone()))),
            (Value::Table(table), Some(keys)) => serializer.collect_map(
                keys.split(' ').filter_map(|key| Some((key, Self(table.get(key)?, format!("{path}.{key}"))))),
            ),
            (Value::Table(table), None) => {
                serializer.collect_map(table.iter().map(|(key, item)| (key, Self(item, format!("{path}.*")))))
            }
            _ => value.serialize(serializer),
        }
    }
}

pub fn write(lock: &Value) -> Result<String> {
    Ok(toml::to_string_pretty(&Frozen(lock, String::new()))?)
}

pub fn holds(lock: &Value) -> bool {
    Value::try_from(Frozen(lock, String::new())).is_ok_and(|written| written == *lock)
}
