//! `[conda]`, and `python` as a version.

use crate::need;
use crate::support::conda::{PLACEHOLDER, Package, serve};
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::servers::{Response, Server};
use crate::support::wheels::Wheel;
use crate::support::{Project, contains, sha256};

#[test]
fn real_packages_have_the_files_that_micromamba_installs_and_pip_keeps_them() {
    need!("micromamba");
    let project = Project::new();
    project.manifest(&DEBIAN.folder, "[conda]\npackages = ['jq', 'tqdm']\n[pip]\npython = '3.12'\npackages = ['tqdm']");
    project.mlimg("build app.toml --verify --check").exits(0).says(&["conda versions"]);
    let script = "jq -n 1; tqdm --version >/dev/null
        python3 -v -c 'import ssl, tqdm, sys; print(sys.version_info[1])' 2>log; ! grep 'code object from .*[.]py$' log";
    assert_eq!(project.inside(script), "1\n12");
    let lock: toml::Value = toml::from_str(&project.read("app.lock")).unwrap();
    assert!(lock["pip"]["kept"].get("tqdm").is_some() && !lock["conda"]["package"].to_string().contains("://"));
    project.mlimg("inspect --sbom cyclonedx").exits(0).says(&["pkg:conda/jq@"]);
    project.mlimg("inspect --why oniguruma").exits(0).says(&["[conda]", "jq"]);

    let pins = lock["conda"]["package"].as_array().unwrap().iter();
    let specs: Vec<_> =
        pins.map(|pin| ["name", "version", "build"].map(|key| pin[key].as_str().unwrap()).join("=")).collect();
    project.write("compare.py", include_str!("../../benches/compare_prefixes.py"));
    let script = format!(
        "mkdir ours; $MLIMG run -- tar -cC /opt/conda . | tar -xC ours
        micromamba create -qy -p ./theirs --relocate-prefix /opt/conda -c conda-forge {} >&2
        python3 compare.py ours theirs",
        specs.join(" ")
    );
    project.shell(&script).exits(0).says(&[" 0 differ"]);
}

#[test]
fn the_bases_python_is_taken_if_it_has_the_version() {
    let project = Project::new();
    let version = DEBIAN.site.split("python").nth(1).unwrap().split('/').next().unwrap();
    project.manifest(&DEBIAN.folder, &format!("[pip]\npython = '{version}'"));
    project.mlimg("lock app.toml").ok();
    assert!(!project.read("app.lock").contains("conda"));
}

fn small_channel(project: &Project) {
    Package::new("lib", "1", &["__glibc >=2.17"])
        .file("lib/data", &format!("{PLACEHOLDER}/lib\0end"))
        .file("lib/only-in-1/file", "")
        .file("shared", "of lib")
        .link("lib64", "lib")
        .save(project);
    Package::new("tool", "1", &["lib"])
        .file("etc/tool", &format!("home={PLACEHOLDER}"))
        .file("lib64/through", "a link")
        .file("shared", "of tool")
        .file("bin/.tool-post-link.sh", "echo $PKG_NAME $PKG_VERSION >$PREFIX/linked")
        .file("etc/conda/activate.d/tool.sh", "export TOOL_HOME=$CONDA_PREFIX/tool")
        .file("etc/conda/env_vars.d/tool.json", r#"{"TOOL_MODE": "fast"}"#)
        .save(project);
}

#[test]
fn prefixes_links_scripts_and_activation_come_out_as_in_conda_also_from_a_bundle() {
    let mut project = Project::new();
    small_channel(&project);
    let _channel = serve(&project);
    project.manifest(&DEBIAN.folder, "[conda]\npackages = ['tool']\n[image.env]\nPATH = '/first:$PATH'");
    let digest = project.mlimg("build app.toml --verify").says(&["lib and tool differ at shared"]).ok();
    let script = "cd /opt/conda; for f in etc/tool shared lib/through linked; do echo $(cat $f); done
        tr -s '\\0' @ <lib/data";
    assert_eq!(project.inside(script), "home=/opt/conda\nof tool\na link\ntool 1\n/opt/conda/lib@end");
    contains(&project.inside("echo $TOOL_HOME $TOOL_MODE $PATH"), &["/opt/conda/tool fast /first:/opt/conda/bin:"]);
    project.mlimg("bundle app.lock -o bundle.tar").ok();
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle bundle.tar").ok(), digest);
}

#[test]
fn pins_stay_until_they_are_upgraded_and_a_bases_prefix_is_added_to() {
    let project = Project::new();
    small_channel(&project);
    let _channel = serve(&project);
    project.manifest(&DEBIAN.folder, "[conda]\npackages = ['lib']\nprefix = '/env'");
    project.mlimg("build app.toml -o oci:first").ok();
    Package::new("lib", "2", &[]).file("lib/data", "second").save(&project);
    Package::new("other", "1", &[]).file("other", "").save(&project);
    project.manifest(&DEBIAN.folder, "[conda]\npackages = ['lib', 'other']\nprefix = '/env'");
    assert_eq!(project.mlimg("lock app.toml").ok(), "+ conda other 1-0");
    project.mlimg("outdated app.toml").exits(1).says(&["~ conda lib 1-0 -> 2-0"]);

    project.write("next.toml", "base.image = 'oci:first'\nconda.packages = ['other']");
    assert!(!project.mlimg("lock next.toml").ok().contains("conda lib"));
    project.write("next.toml", "base.image = 'oci:first'\nconda.packages = ['lib>=2']");
    project.mlimg("build next.toml --verify").exits(0).says(&["2-0 (the base has 1-0)"]);
    let listing = project.inside("cd /env; echo * lib/* conda-meta/*.json");
    assert_eq!(listing, "conda-meta lib lib/data conda-meta/lib-2-0.json");
}

#[test]
fn the_solver_is_told_of_the_images_machine_and_failures_name_their_cause() {
    let project = Project::new();
    Package::new("gpu", "1", &["__cuda >=12"]).save(&project);
    Package::new("future", "1", &["__glibc >=9"]).save(&project);
    Package::new("online", "1", &[]).file("bin/.online-post-link.sh", "false").save(&project);
    Package::new("deleter", "1", &[]).file("a/.wh.b", "").save(&project);
    let _channel = serve(&project);
    for (package, said) in [
        ("gpu", "`cuda` in [conda]"),
        ("future", "newer glibc"),
        ("online", "script of online"),
        ("deleter", ".wh.b"),
        ("absent", "absent"),
    ] {
        project.manifest(&DEBIAN.folder, &format!("[conda]\npackages = ['{package}']"));
        project.mlimg("lock app.toml").exits(1).says(&[said]);
    }
    project.manifest(&DEBIAN.folder, "[conda]\npackages = ['gpu']\ncuda = '12.8'");
    project.mlimg("lock app.toml").ok();
}

#[test]
fn an_environment_file_is_followed_however_it_is_saved_and_a_condarc_says_where() {
    let mut project = Project::new();
    small_channel(&project);
    let server = Server::folder(project.path(""));
    project.write("condarc", format!("channel_alias: {}\r\n", server.url));
    project.variables.push(("CONDARC", project.path("condarc").display().to_string()));
    Wheel::new("a", "1").save(&project);
    let file = "name: e\nchannels:\n  - channel\n  - nodefaults\ndependencies:\n  - lib=1
  - pip:\n    - --no-index\n    - -f wheels\n    - a\nvariables:\n  LEVEL: 3\n";
    project.write("environment.yml", file);
    project.mlimg(&format!("init --from environment.yml --base oci:{}", DEBIAN.folder.display())).ok();
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside("python3 -c 'import a'; echo $LEVEL $(cat /opt/conda/shared)"), "3 of lib");
    project.write("environment.yml", format!("\u{feff}# Saved again.\r\n{}", file.replace('\n', "\r\n\r\n")));
    project.mlimg("lock app.toml --check").ok();
    project.write("environment.yml", file.replace("- a", "- a>0"));
    project.mlimg("lock app.toml --check").exits(1);
    project.write("environment.yml", "dependencies: [lib");
    project.mlimg("lock app.toml").exits(2).says(&["environment.yml"]);
}

#[test]
fn a_pixi_lock_is_installed_as_it_stands() {
    let project = Project::new();
    small_channel(&project);
    Package::new("lib", "2", &[]).save(&project);
    let (channel, file) = (serve(&project).url, "linux-64/lib-1-0.tar.bz2");
    let hash = sha256(&std::fs::read(project.path("channel").join(file)).unwrap());
    let lock = format!(
        "version: 6\nenvironments:\n  train:\n    channels:\n    - url: {channel}/\n    packages:\n      linux-64:
      - conda: {channel}/{file}\npackages:\n- conda: {channel}/{file}\n  sha256: {hash}\n"
    );
    project.write("pixi.lock", &lock);
    project.manifest(&DEBIAN.folder, "[conda]\nfile = 'pixi.lock'");
    project.mlimg("lock app.toml").exits(2).says(&["one of train"]);
    project.manifest(&DEBIAN.folder, "[conda]\nfile = 'pixi.lock'\nenvironment = 'train'");
    project.mlimg("build app.toml --verify").exits(0).says(&["conda lib 1-0"]);
    let first = project.read("app.lock");
    project.write("pixi.lock", format!("\u{feff}{}", lock.replace('\n', "\r\n\r\n")));
    project.shell("rm app.lock; $MLIMG lock app.toml").ok();
    assert_eq!(project.read("app.lock"), first);
}

#[test]
fn the_machines_channels_and_their_groups_count_as_in_conda() {
    let mut project = Project::new();
    Package::new("tool", "1", &["lib"]).save(&project);
    project.shell("mv channel own").ok();
    Package::new("lib", "1", &[]).save(&project);
    project.shell("mkdir pkgs; mv channel pkgs/main").ok();
    let url = Server::folder(project.path("")).url;
    let settings = format!(
        "channels: [defaults]\ndefault_channels: ['{url}/$PART/main']\ncustom_multichannels: {{team: ['{url}/own']}}"
    );
    project.write("condarc", settings);
    project.variables.extend([("CONDARC", project.path("condarc").display().to_string()), ("PART", "pkgs".into())]);
    project.manifest(&DEBIAN.folder, "[conda]\nfile = 'environment.yml'");
    project.write("environment.yml", "channels: [team, nodefaults]\ndependencies: [tool]");
    project.mlimg("lock app.toml").exits(1).says(&["lib"]);
    project.write("environment.yml", "channels: [team]\ndependencies: [tool]");
    project.mlimg("lock app.toml").exits(0).says(&["conda lib 1-0", "conda tool 1-0"]);
    contains(&project.read("app.lock"), &["channel = \"main\""]);
    project.write("environment.yml", "channels: [team, nodefaults]\ndependencies: [tool]");
    project.mlimg("lock app.toml --check").exits(1);
}

#[test]
fn a_channel_may_keep_its_files_elsewhere_and_a_bases_pins_hold() {
    let project = Project::with_empty_store();
    ["1", "2"].iter().for_each(|version| Package::new("lib", version, &[]).file("data", version).save(&project));
    let listed: serde_json::Value = serde_json::from_str(&project.read("channel/linux-64/repodata.json")).unwrap();
    let by_stem =
        listed["packages"].as_object().unwrap().iter().map(|(file, it)| (file.replace(".tar.bz2", ""), it.clone()));
    let moved =
        serde_json::json!({"info": {"base_url": "../files/"}, "v3": {"tar.bz2": serde_json::Map::from_iter(by_stem)}});
    project.shell("mv channel/linux-64 channel/files").ok();
    project.write("channel/linux-64/repodata.json", moved.to_string());
    let _channel = serve(&project);
    let base =
        Layout::debian(&project).layer(Files::new().file("opt/conda/conda-meta/pinned", "# Why.\nlib 1.*\n")).save();
    project.manifest(&base, "[conda]\npackages = ['lib']");
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside("cat /opt/conda/data"), "1");
}

#[test]
fn a_token_in_a_channels_path_is_in_no_lock_or_message() {
    let project = Project::new();
    project.manifest(
        &DEBIAN.folder,
        "[conda]\npackages = ['lib']\nchannels = ['http://localhost:1/conda/t/tk-123madeUp/own']",
    );
    let refused = project.mlimg("lock app.toml").exits(2).says(&["has a token"]);
    let server = Server::start(|_| Response::new(403, ""));
    project.write("settings.toml", format!("[channels]\nown = '{}/conda/t/tk-123madeUp/own'", server.url));
    project.manifest(&DEBIAN.folder, "[conda]\npackages = ['lib']\nchannels = ['own']");
    let said = refused.stderr + &project.mlimg("lock app.toml --verbose").exits(1).says(&["403"]).stderr;
    assert!(!said.contains("madeUp"), "{said}");
}

#[test]
fn aliases_and_deep_brackets_are_refused() {
    let project = Project::new();
    let brackets = format!("dependencies: ['a {}1{}']", "(".repeat(50_000), ")".repeat(50_000));
    let aliases = "version: 6\nx: &x a\npackages:\n- *x\n".to_owned();
    for (file, content, cause) in [("environment.yml", brackets, "brackets"), ("pixi.lock", aliases, "aliases")] {
        project.write(file, content);
        project.manifest(&DEBIAN.folder, &format!("[conda]\nfile = '{file}'"));
        project.mlimg("lock app.toml").exits(2).says(&[cause]);
    }
}
