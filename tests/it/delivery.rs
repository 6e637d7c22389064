//! What clusters and scanners get: a squashfs, SBOMs and the base's annotations.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::need;
use crate::support::images::{DEBIAN, Files, Layout, busybox};
use crate::support::servers::Registry;
use crate::support::wheels::Wheel;
use crate::support::{Project, contains};

#[test]
fn a_squashfs_has_the_images_files_and_settings_and_apptainer_runs_it() {
    need!("busybox", "mksquashfs", "apptainer");
    let project = Project::new();
    let lower = Files::new().file("d/gone", "1").file("d/kept", "2").file("o/hidden", "3").file("etc/fstab", "old");
    let upper =
        Files::new().file("d/.wh.gone", "").file("o/.wh..wh..opq", "").file("o/new", "4").link("d/link", "kept");
    busybox(&project).layer(lower).layer(upper).save();
    let long = "n".repeat(200);
    let manifest = format!(
        r#"base.image = 'oci:base'
[image]
workdir = '/w o'
entrypoint = ['sh', '-c', 'echo "$PWD|$MODE|$0|$*"', "it's"]
cmd = ['$HOME', 'a b']
volumes = ['/my data']
labels.a = "one\nexit 7"
env = {{ MODE = 'very "fast"', LINES = "a\nb", NVIDIA_VISIBLE_DEVICES = 'void' }}
[[step]]
name = 'links'
shell = ['sh', '-ec']
run = 'mkdir /h; cd /h; echo one >a; ln a b; ln a {long}; ln -s {long} s; mkfifo pipe; chmod 4711 a'
[[step]]
name = 'replace'
command = ['sh', '-c', 'rm /h/a; echo two >/h/a']"#
    );
    project.write("app.toml", manifest);
    project.mlimg("build app.toml -o squashfs:one.sqsh").exits(0).says(&["LINES: enroot will not have it"]);
    project
        .shell("sleep 1; SOURCE_DATE_EPOCH=5 $MLIMG build app.lock -j1 -o squashfs:two.sqsh; cmp one.sqsh two.sqsh")
        .ok();
    project.shell("unsquashfs -q -d tree one.sqsh; test tree/h/b -ef tree/h/nn*").ok();

    let list = "cd $0; for it in $(find bin d h home o usr ! -name lock.toml | sort); do stat -c '%n %A' $it; readlink $it; [ -d $it ] || stat -c %Y $it; [ ! -f $it ] || [ -L $it ] || md5sum $it; done";
    project.write("list", list);
    let seen = project.shell(r#" busybox sh -c "$(cat list)" tree"#).ok();
    project.write("plain.toml", "base.image = 'app'\nimage.entrypoint = []");
    assert_eq!(seen, project.shell(r#"$MLIMG build plain.toml >&2; $MLIMG run -- sh -c "$(cat list)" /"#).ok());
    contains(
        &project.read("tree/etc/environment"),
        &["MODE=very \"fast\"\n", "DEVICES=void\n", "CAPABILITIES=compute,utility\n"],
    );
    assert!(project.read("tree/etc/fstab").starts_with("${ENROOT_ROOTFS}/my\\040data /my\\040data none "));

    // As root it asks for every capability, which a container may not have.
    let run = "APPTAINER_TMPDIR=$PWD unshare --map-root-user apptainer -s run --unsquash --containall one.sqsh";
    assert_eq!(project.shell(run).ok(), "/w o|very \"fast\"|it's|$HOME a b");
    assert_eq!(project.shell(&format!("{run} other")).ok(), "/w o|very \"fast\"|it's|other");
    project.shell("PATH=/absent $MLIMG build app.lock -o squashfs:a").exits(3).says(&["squashfs-tools"]);
}

#[test]
fn trivy_reads_the_release_and_every_source_package() {
    need!("trivy");
    let project = Project::new();
    Wheel::new("a", "1").header("License-Expression: MIT OR 0BSD").save(&project);
    Wheel::new("b", "1").header("License: Our own, really").save(&project);
    project.pip(&DEBIAN.folder, "packages = ['a', 'b']");
    project.mlimg("build app.toml").ok();
    let sources = project.inside(r"dpkg-query -Wf '${Package} ${source:Package} ${source:Version}\n'");
    let release = project.inside(". /etc/os-release; echo $ID $VERSION_ID");
    for format in ["spdx", "cyclonedx"] {
        let scan = "trivy -q --cache-dir trivy sbom --scanners license --list-all-pkgs -f json";
        let report =
            project.shell(&format!("$MLIMG inspect --sbom {format} >{format}.json; {scan} {format}.json")).ok();
        let report: Value = serde_json::from_str(&report).unwrap();
        let (system, text) = (&report["Metadata"]["OS"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        assert_eq!(format!("{} {}", text(&system["Family"]), text(&system["Name"])), release);
        let results = report["Results"].as_array().unwrap().iter();
        let packages = results.flat_map(|result| result["Packages"].as_array().into_iter().flatten());
        let packages: BTreeMap<_, _> = packages.map(|package| (text(&package["Name"]), package)).collect();
        for line in sources.lines() {
            let it = packages[line.split(' ').next().unwrap()];
            let epoch = it["SrcEpoch"].as_u64().map(|epoch| format!("{epoch}:")).unwrap_or_default();
            let release = it["SrcRelease"].as_str().map(|release| format!("-{release}")).unwrap_or_default();
            let [name, source, version] = ["Name", "SrcName", "SrcVersion"].map(|key| text(&it[key]));
            assert_eq!(format!("{name} {source} {epoch}{version}{release}"), line, "{format}");
        }
        assert_eq!(packages["a"]["Licenses"], json!(["MIT OR 0BSD"]));
        contains(&packages["pip"]["Licenses"].to_string(), &["MIT"]);
        contains(&packages["dpkg"]["Licenses"].to_string(), &["GPL-2"]);
        contains(&project.read(&format!("{format}.json")), &["Our own, really"]);
    }
    // These libraries are the formats' own, and carry their schemas.
    let check = "from cyclonedx.schema import SchemaVersion as V
from cyclonedx.validation.json import JsonStrictValidator
from spdx_tools.spdx.parser.parse_anything import parse_file
from spdx_tools.spdx.validation.document_validator import validate_full_spdx_document as validate
print(JsonStrictValidator(V.V1_6).validate_str(open('cyclonedx.json').read()), validate(parse_file('spdx.json')))";
    project.write("check.py", check);
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/bin/python");
    assert_eq!(project.shell(&format!("'{python}' check.py")).ok(), "None []");
}

#[test]
fn only_a_registrys_base_is_named_in_annotations() {
    need!("busybox", "docker-registry", "skopeo");
    let project = Project::new();
    let registry = Registry::start(&project, None);
    busybox(&project).save();
    registry.push(&project, "library/small:1", "");
    project.write("settings.toml", format!("registries.'docker.io' = '{}'", registry.host));
    let annotations = |name: &str, base: &str| {
        project.write(&format!("{name}.toml"), format!("base.image = '{base}'"));
        project.mlimg(&format!("build {name}.toml -o oci:{name}")).ok();
        Layout::read(&project.path(name)).manifest["annotations"].take()
    };
    let named = annotations("first", "small:1");
    assert_eq!(named["org.opencontainers.image.base.name"], "docker.io/library/small:1");
    contains(&project.read("first.lock"), &[named["org.opencontainers.image.base.digest"].as_str().unwrap()]);
    assert!(annotations("second", "first").is_null() && annotations("third", "oci:base").is_null());
}
