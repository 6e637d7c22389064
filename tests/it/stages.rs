//! Images as sources and as bases, and the keys that came with them, in manifests that are written by hand.

use serde_json::json;

use crate::need;
use crate::support::Project;
use crate::support::images::{DEBIAN, Layout};
use crate::support::servers::Registry;
use crate::support::wheels::Wheel;

#[test]
fn a_stage_gives_files_or_a_base_and_travels_in_the_bundle() {
    need!("docker-registry");
    let mut project = Project::with_empty_store();
    let base = format!("base.image = 'oci:{}'", DEBIAN.folder.display());
    Wheel::new("a", "1").save(&project);
    project.write("parts/input", "one");
    project.write(
        "parts/lower.toml",
        format!("{base}\npip = {{ no-index = true, find-links = ['../wheels'], packages = ['a'] }}"),
    );
    let step = "step = [{ name = 'make', run = 'mkdir /out; cp /in /out/made; touch /private' }]";
    project.write("parts/builder.toml", format!("{base}\ncopy = [{{ from = 'input', to = '/in' }}]\n{step}"));
    let manifest = format!(
        r#"base.manifest = "parts/lower.toml"
        source.builder.manifest = "parts/builder.toml"
        source.plain.image = "oci:{}"
        copy = [{{ from = "source:builder/out", to = "/folder" }}, {{ from = "source:plain/etc/passwd", to = "/opt/" }}]
        step = [{{ name = "use", sources = ["builder"], user = "nobody", run = "id -un >/dev/shm/who; cat out/made /dev/shm/who; test $(id -u) != 0" }},
                {{ name = "take", copy = {{ source = "builder", from = ["out/*"], to = "/file", mode = "600" }} }}]"#,
        DEBIAN.folder.display()
    );
    project.write("app.toml", manifest);
    let registry = Registry::start(&project, None);
    let built = project
        .mlimg(&format!("build app.toml --verify --push {}/app -o oci:out", registry.host))
        .exits(0)
        .says(&["| onenobody"]);
    assert_eq!(
        project.inside("python3 -c 'import a'; test -f /opt/passwd -a ! -e /private; cat /folder/made /file"),
        "oneone"
    );
    let leaked = "for blob in $(find registry out -type f -size -9k); do tar -tzf $blob 2>/dev/null || :; done | grep -c private || :";
    assert_eq!(project.shell(leaked).ok(), "0");

    project.mlimg("bundle app.lock -o app.bundle").ok();
    project.write("parts/input", "two");
    project.mlimg("build app.lock").exits(2).says(&["stale"]);
    project.mlimg("lock app.toml").exits(0).says(&["builder//in"]);
    project.shell("rm -r parts wheels").ok();
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle app.bundle").ok(), built.stdout);
}

#[test]
fn a_stage_of_itself_is_refused() {
    let project = Project::new();
    project.write("app.toml", "base.manifest = 'other.toml'");
    project.write("other.toml", "base.image = 'scratch'\nsource.a.manifest = 'app.toml'");
    project.mlimg("lock app.toml").exits(2).says(&["is a stage of itself"]);
}

#[test]
fn the_health_check_signal_and_volumes_are_set_inherited_and_cleared() {
    let project = Project::new();
    let config = |name: &str, text: &str| {
        project.write(&format!("{name}.toml"), text);
        project.mlimg(&format!("build {name}.toml -o oci:{name}")).ok();
        let config = &Layout::read(&project.path(name)).config["config"];
        json!([config["Healthcheck"], config["StopSignal"], config["Volumes"]])
    };
    let set =
        "[image]\nhealthcheck = { command = ['true'], interval = '30s' }\nstop-signal = 'SIGINT'\nvolumes = ['/a']";
    let expected = json!([{"Test": ["CMD", "true"], "Interval": 30_000_000_000_u64}, "SIGINT", {"/a": {}}]);
    assert_eq!(config("one", &format!("base.image = 'scratch'\n{set}")), expected);
    assert_eq!(config("two", "base.image = 'oci:one'"), expected);
    let cleared = "base.image = 'oci:one'\nimage = { healthcheck.command = [], stop-signal = '', volumes = [] }";
    assert_eq!(config("three", cleared), json!([{"Test": ["NONE"]}, "", null]));
}
