//! Wheels, tars, debs and registry replies that are not what they should be.

use crate::need;
use crate::support::debs::{deb, flat, publish};
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::{Response, Server};
use crate::support::wheels::{Wheel, noise};
use crate::support::{Project, sha256};

/// A tar header, which may say anything.
fn header(kind: tar::EntryType, name: &str, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_cksum();
    header.as_bytes().to_vec()
}

/// Writes a layout whose one layer is `bytes`.
fn base_of(project: &Project, bytes: &[u8]) -> std::path::PathBuf {
    let mut layout = Layout::empty(project).layer(Files::new().file("a", ""));
    std::fs::write(layout.folder.join("blobs/sha256").join(sha256(bytes)), bytes).unwrap();
    layout.manifest["layers"][0]["digest"] = format!("sha256:{}", sha256(bytes)).into();
    layout.manifest["layers"][0]["size"] = bytes.len().into();
    layout.save()
}

#[test]
fn bad_tars_are_refused_as_layers_and_as_sources() {
    use tar::EntryType::{GNULongName, Regular};
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let bomb = [zstd(&header(Regular, "zeros", 1 << 40)), zstd(&vec![0; 64 << 20]).repeat(100)].concat();
    let deep = [header(GNULongName, "x", 10_240), b"a/".repeat(5120), header(Regular, "a", 0)].concat();
    for (bytes, complaint) in [
        (header(Regular, "../../escape", 0), "outside its archive"),
        ([header(Regular, "short", 9999), vec![0; 512]].concat(), "ends in the middle of short"),
        ([header(GNULongName, "x", 1 << 40), vec![b'a'; 2 << 20]].concat(), "more than 1 MiB of headers"),
        (deep, "a path of more than 4096 bytes"),
        (noise(1, 4096), "not a whole tar archive"),
        (bomb, "expands to more than 2 GiB"),
    ] {
        let project = Project::with_empty_store();
        project.manifest(&base_of(&project, &bytes), "[user]\nname = \"me\"");
        project.mlimg("lock app.toml").exits(1).says(&["cannot read the layer", complaint]);
        project.write("web/a.tar", bytes);
        let (server, base) =
            (Server::folder(project.path("web")), Layout::empty(&project).layer(Files::new().file("a", "")));
        project.manifest(&base.save(), &format!("[source.a]\nurl = \"{}/a.tar\"", server.url));
        project.mlimg("lock app.toml").exits(1).says(&["a.tar", complaint]);
        assert!(!project.path("app.lock").exists());
    }
}

#[test]
fn a_link_in_a_layer_does_not_lead_out_of_it() {
    let project = Project::new();
    project.write("outside/kept", "");
    let outside = project.path("outside").display().to_string();
    let base = Layout::debian(&project).layer(Files::new().link("way", &outside).file("way/written", "")).save();
    project.mlimg(&format!("run oci:{} -- true", base.display())).says(&["cannot", "way"]);
    assert_eq!(project.shell("ls outside").ok(), "kept");
}

#[test]
fn bad_wheels_are_refused() {
    let wheel = Wheel::new("a", "1").file("a/one.bin", noise(1, 9000)).file("a/two.bin", noise(2, 9000));
    // Changes the last file's entry in the zip's directory, at an offset from that entry's start.
    let with = |offset: usize, value: &[u8]| {
        let mut bytes = wheel.bytes();
        let start = bytes.windows(9).rposition(|name| name == b"a/two.bin").unwrap() - 46 + offset;
        bytes[start..start + value.len()].copy_from_slice(value);
        bytes
    };
    for (bytes, complaint) in [
        (with(46, b"a/one.bin"), "two different files named a/one.bin"),
        (with(42, &[0; 4]), "two of its entries overlap"),
        (with(24, &5000u32.to_le_bytes()), "more than its stated size"),
        (with(24, &4_000_000_000u32.to_le_bytes()), "expands to more than 2 GiB"),
        (with(16, &[0; 4]), "checksum"),
        (with(46, b"../../bin"), "a path that cannot be installed"),
        (wheel.bytes()[..9000].to_vec(), "not a zip file"),
        (Wheel::new("a", "1").file("x.py", "1").file("a-1.data/purelib/x.py", "2").bytes(), "both would be installed"),
    ] {
        let project = Project::new();
        project.write(&format!("wheels/{}", wheel.file_name()), bytes);
        project.pip(&DEBIAN.folder, "packages = [\"a\"]\nbytecode = false");
        project.mlimg("build app.toml -o oci:out").exits(1).says(&[complaint]);
        assert!(!project.path("out").exists());
    }
}

#[test]
fn a_deb_that_is_cut_short_is_refused() {
    need!("dpkg-scanpackages", "gpg");
    let project = Project::new();
    deb(&project, "cut", "1", "", "mkdir opt; seq 999999 >opt/numbers", "");
    project.shell("truncate --size -5000 $(find repo -name 'cut*.deb')").ok();
    publish(&project);
    let server = Server::folder(project.path("repo"));
    project.manifest(&DEBIAN.folder, &flat(&server, "packages = [\"cut\"]"));
    project.mlimg("build app.toml").exits(1).says(&["cut"]);
}

#[test]
fn bad_registry_replies_are_refused() {
    let manifest = |digest: &str, size: i64| {
        let config = serde_json::json!({"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": size});
        serde_json::json!({"schemaVersion": 2, "config": config, "layers": []}).to_string()
    };
    let other = format!("sha256:{}", sha256(b"{}"));
    for (reply, complaint) in [
        ("<html>Log in to the hotel's network</html>".to_owned(), "not an OCI or Docker 2 manifest"),
        (manifest("sha256:../../../etc/passwd", 2), "not an OCI or Docker 2 manifest"),
        (manifest(&other, -1), "not an OCI or Docker 2 manifest"),
        (manifest(&other, 2), &other[..19]),
        ("[".repeat(100_000), "not an OCI or Docker 2 manifest"),
    ] {
        let (project, server) =
            (Project::with_empty_store(), Server::start(move |_| Response::new(200, reply.clone())));
        project.mlimg(&format!("inspect {}/a", server.host)).exits(1).says(&["cannot get the image", complaint]);
    }
}
