//! Debian packages and signed repositories, made with Debian's own tools.

use super::Project;
use super::servers::Server;

/// Builds into `repo/`. `fill` is a script that runs in the package's root.
pub fn deb(project: &Project, name: &str, version: &str, fields: &str, fill: &str, postinst: &str) {
    let root = format!("debs/{name}-{version}");
    let control = format!(
        "Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: Tests\n{fields}Description: test\n"
    );
    project.write(&format!("{root}/DEBIAN/control"), control);
    project.write(&format!("{root}/DEBIAN/postinst"), format!("#!/bin/sh\nset -e\n{postinst}\n"));
    let script = format!(
        "umask 022; mkdir -p repo; chmod 755 {root} {root}/DEBIAN {root}/DEBIAN/postinst
        (cd {root}; mkdir -p usr/share/{name}; touch usr/share/{name}/{version}; {fill})
        dpkg-deb --root-owner-group --build {root} repo/{name}_{version}_all.deb"
    );
    project.shell(&script).ok();
}

/// Indexes `repo/` both as a flat repository and as the suite `test`, signed by `key.asc`, with any `$ORIGIN`.
pub fn publish(project: &Project) {
    let script = r#"export GNUPGHOME="$PWD/gnupg"
        if [ ! -d gnupg ]; then
            mkdir -m 700 gnupg; gpg -q --batch --passphrase '' --quick-generate-key tests ed25519 sign never
            gpg --armor --export >key.asc
        fi
        cd repo; index=main/binary-$(dpkg --print-architecture); mkdir -p dists/test/$index
        dpkg-scanpackages --multiversion . | tee Packages >dists/test/$index/Packages
        sign() {
            printf "${ORIGIN:+Origin: $ORIGIN\n}"'Suite: test\nComponents: main\nDate: %s\nSHA256:\n %s %s %s\n' "$(date -Ru)" \
                "$(sha256sum <Packages | cut -c-64)" "$(wc -c <Packages)" "$1" | gpg --clearsign
        }
        sign Packages >InRelease; sign $index/Packages >dists/test/InRelease
        gpgconf --kill all"#;
    project.shell(script).ok();
}

/// An `[apt]` with `rest`, whose only source is the published `repo/` at `server`.
pub fn flat(server: &Server, rest: &str) -> String {
    format!(
        "[apt]\nbase-sources = false\n{rest}\n[[apt.repository]]\nurl = \"{}\"\nsuite = \"./\"\nkey = \"key.asc\"\n",
        server.url
    )
}
