//! The packages of bases that are not Debian's, and the options of a Debian base's sources.

use serde_json::Value;

use crate::need;
use crate::support::images::{Files, Layout};
use crate::support::servers::Server;
use crate::support::{Project, debs, has};

/// Debian's cannot write SUSE's kind of database.
const RPM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/rpm/bin");

fn package_urls(project: &Project, files: Files) -> Vec<String> {
    let image = Layout::empty(project).layer(files).save();
    let sbom = project.mlimg(&format!("inspect oci:{} --sbom cyclonedx", image.display())).ok();
    let sbom: Value = serde_json::from_str(&sbom).unwrap();
    sbom["components"].as_array().unwrap().iter().filter_map(|it| Some(it["purl"].as_str()?.to_owned())).collect()
}

/// Berkeley DB's own tool writes the headers into a table of the kind that rpm can now only read.
const TO_BERKELEY: &str = r#"python3 - <<'END' | db_load berkeley/Packages
import sqlite3
print("VERSION=3\nformat=bytevalue\ntype=hash\nHEADER=END\n 00000000\n 01000000")
for number, header in sqlite3.connect("sqlite/rpmdb.sqlite").execute("SELECT * FROM Packages"):
    print(f" {number.to_bytes(4, 'little').hex()}\n {header.hex()}")
print("DATA=END")
END"#;

#[test]
fn an_sbom_has_the_packages_of_each_of_rpms_databases() {
    if !has(&[&format!("{RPM}/rpmbuild"), "db_load"]) {
        return;
    }
    let project = Project::new();
    let spec = "Name: tool\nEpoch: 2\nVersion: 1.5\nRelease: 3.el9\nSummary: a\nLicense: MIT\nBuildArch: noarch\n%description\n";
    project.write("tool.spec", format!("{spec}{}\n%files\n", "A text that takes several pages. ".repeat(400)));
    let install = r#"rpmbuild --quiet -bb -D "_topdir $PWD/top" tool.spec; mkdir berkeley
        for kind in sqlite ndb; do rpm -i --nodeps --justdb --dbpath "$PWD/$kind" -D "_db_backend $kind" top/RPMS/*/*.rpm; done"#;
    project.shell(&format!("(PATH={RPM}:$PATH; {install})\n{TO_BERKELEY}")).ok();
    for (folder, name) in [("sqlite", "rpmdb.sqlite"), ("ndb", "Packages.db"), ("berkeley", "Packages")] {
        let database = std::fs::read(project.path(folder).join(name)).unwrap();
        let files = Files::new().file("etc/os-release", "ID=\"rocky\"\nVERSION_ID=\"9.4\"\n");
        let expected =
            "pkg:rpm/rocky/tool@1.5-3.el9?arch=noarch&distro=rocky-9.4&epoch=2&upstream=tool-1.5-3.el9.src.rpm";
        assert_eq!(
            package_urls(&project, files.file(&format!("var/lib/rpm/{name}"), database)),
            [expected],
            "{folder}"
        );
    }
}

#[test]
fn an_sbom_has_the_packages_of_apk() {
    let database = "C:Q1a=\nP:musl\nV:1.2.5-r0\nA:x86_64\nL:MIT\no:musl\nF:lib\n\nP:libcrypto3\nV:3.3.2-r0\nA:x86_64\no:openssl\n\n";
    let files =
        Files::new().file("etc/os-release", "ID=alpine\nVERSION_ID=3.20.3\n").file("lib/apk/db/installed", database);
    let expected = [
        "pkg:apk/alpine/libcrypto3@3.3.2-r0?arch=x86_64&distro=alpine-3.20.3&upstream=openssl",
        "pkg:apk/alpine/musl@1.2.5-r0?arch=x86_64&distro=alpine-3.20.3&upstream=musl",
    ];
    assert_eq!(package_urls(&Project::new(), files), expected);
}

#[test]
fn the_options_of_a_bases_apt_sources_count() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    debs::deb(&project, "small", "1", "", "true", "");
    debs::publish(&project);
    project.shell("rm repo/InRelease; mv repo $(dpkg --print-architecture)").ok();
    let url = Server::folder(project.path("")).url;
    let lock = |line: &str| {
        let off = "Types: deb\nURIs: http://localhost:1\nSuites: a\nComponents: b\nEnabled: false\n";
        let files = Files::new().file("etc/apt/sources.list", line).file("etc/apt/sources.list.d/off.sources", off);
        project.manifest(&Layout::debian(&project).layer(files).save(), "[apt]\npackages = ['small']");
        project.mlimg("lock app.toml --upgrade")
    };
    lock(&format!("deb [trusted=true check-valid-until=no] {url}/$(ARCH) /")).exits(0).says(&["apt small 1"]);
    lock(&format!("deb [trusted=yes snapshot=20250101T000000Z] {url}/$(ARCH) /")).exits(1).says(&["snapshot 2025"]);
}
