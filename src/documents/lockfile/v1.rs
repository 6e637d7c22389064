//! Version 1, frozen: an image of format 1 holds its lock in exactly these keys, in this order.

/// The keys of a table, by its path. Any other table has the user's own keys, sorted, which a path has as `*`.
pub fn keys(table: &str) -> Option<&'static str> {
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
