//! `mlimg inspect`

use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::wheels::{Wheel, noise};
use crate::support::{Project, contains};

#[test]
fn layers_waste_and_reasons_are_shown() {
    let (project, large) = (Project::new(), |seed| noise(seed, 2 << 20));
    let files = Files::new().file("usr/local/cuda/lib64/libcublas.so.12.8", large(1)).file("opt/<b>/gone", large(2));
    let files = files.file("opt/one", large(3)).file("opt/two", large(3));
    let files = files.installed(Wheel::new("old", "1")).installed(Wheel::new("kept", "1"));
    let base = Layout::debian(&project).layer(files).layer(Files::new().file("opt/.wh.<b>", "")).save();
    Wheel::new("top", "1").requires("middle").requires("kept").requires("old>=2").save(&project);
    Wheel::new("middle", "1").requires("deep_end").save(&project);
    Wheel::new("deep-end", "1").requires("middle").file("nvidia/cublas/lib/libcublas.so.12", large(4)).save(&project);
    Wheel::new("old", "2").save(&project);
    project.pip(&base, "packages = [\"top\"]\n[verify]\ncommands = [\"echo '<script>'\"]");
    let digest = project.mlimg("build app.toml").ok();

    let waste =
        ["libcublas is installed 2 times", "such as /opt/<b>/gone", "the same content is in /opt/one, /opt/two"];
    project.mlimg("inspect").exits(0).says(&[&digest, "pip kept 1 is kept", "pip old 1 is replaced by 2"]).says(&waste);
    let overview: serde_json::Value = serde_json::from_str(&project.mlimg("inspect --json").ok()).unwrap();
    let below = Layout::read(&DEBIAN.folder).layers().len();
    assert_eq!(overview["layers"][below]["packages"], serde_json::json!(["kept 1", "old 1"]));
    assert_eq!(overview["layers"][below]["parts"]["/opt"], 4 << 20);

    assert_eq!(project.mlimg("inspect --why Deep_End").ok(), "manifest -> top 1 -> middle 1 -> deep-end 1");
    project.mlimg("inspect --why kept").exits(0).says(&["the base"]);
    project.mlimg("inspect --why midle").exits(1).says(&["did you mean `middle`?"]);
    project
        .mlimg(&format!("inspect oci:{} --why libsqlite3-0", DEBIAN.folder.display()))
        .exits(0)
        .says(&["[apt] -> python3", "-> libsqlite3-0"]);
    project.mlimg("inspect --sbom cyclonedx").exits(0).says(&["pkg:pypi/top@1"]);

    project.mlimg("inspect --html page.html").ok();
    contains(&project.read("page.html"), &["has not been verified", "nvidia/cublas", "/opt/&lt;b&gt;"]);
    project.mlimg("verify").ok();
    project.mlimg("inspect --html page.html").ok();
    let page = project.read("page.html");
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("http"));
}

#[test]
fn a_dockerfiles_image_is_explained_by_line_and_package_and_beside_the_one_before() {
    let project = Project::on_busybox();
    let build = |version: &str| {
        let info = format!("/lib/site-packages/a-{version}.dist-info");
        let install =
            format!("mkdir -p {info} && head -c 3000 /dev/zero >{info}/../a.py && echo a.py,, >{info}/RECORD");
        let steps = format!("RUN {install}\n# A comment\nRUN head -c 9000 /dev/zero | tee /gone >/kept\nRUN rm /gone");
        project.dockerfile(&format!("{steps}\nENV V={version}"));
        project.mlimg("build Dockerfile --no-lock").ok()
    };
    let first = build("1");
    build("2");
    let seen: serde_json::Value = serde_json::from_str(&project.mlimg("inspect --json").ok()).unwrap();
    let lines = seen["lines"].as_array().unwrap().iter().map(|line| format!("{}: {}", line["line"], line["unpacked"]));
    assert_eq!(Vec::from_iter(lines), ["2: 3007", "4: 9000", "5: 0"]);
    assert_eq!(seen["packages"], serde_json::json!([{"name": "pip a==2", "unpacked": 3007}]));
    assert_eq!(seen["before"]["digest"], first);
    project.mlimg("inspect --html page").exits(0).says(&["RUN rm /gone", "pip a 1 -> 2", "a node pulls"]);
    crate::support::contains(&project.read("page"), &["tee /gone &gt;/kept", "pip a==2", "What has changed"]);
}
