//! What pip accepts in requirements and indexes, and what it would let through.

use crate::support::images::DEBIAN;
use crate::support::servers::Server;
use crate::support::wheels::{Wheel, source_tree, versions};
use crate::support::{Outcome, Project};

fn from_requirements(project: &Project, lines: &str) -> Outcome {
    project.write("requirements.txt", lines);
    project.pip(&DEBIAN.folder, "requirements = ['requirements.txt']");
    project.mlimg("build app.toml --verify")
}

/// Packs the tree `STEM`, with a PKG-INFO that promises these headers.
fn pack(project: &Project, stem: &str, headers: &str) {
    project.write(&format!("{stem}/PKG-INFO"), format!("Metadata-Version: 2.2\n{headers}\n"));
    project.shell(&format!("mkdir -p wheels; tar czf wheels/{stem}.tar.gz {stem}")).ok();
}

#[test]
fn archives_and_lists_by_url_folders_and_config_settings() {
    let project = Project::new();
    for name in ["a", "b", "d", "e"] {
        source_tree(&project, &format!("{name}-1"), name, "1", &[], "");
    }
    pack(&project, "e-1", "Name: e\nVersion: 1");
    Wheel::new("c", "1").save(&project);
    project.shell("mkdir web; tar czf web/main.tar.gz a-1; tar czf web/v1.tar.gz b-1").ok();
    project.write("web/first.txt", "\u{feff}-r second.txt\r\n");
    project.write("web/second.txt", "c\n-r first.txt");
    let web = Server::folder(project.path("web")).url;
    let remote = format!("{web}/main.tar.gz\nb @ {web}/v1.tar.gz\n-r {web}/first.txt");
    from_requirements(&project, &format!("{remote}\n-e ./d-1\ne --config-settings=k=1 -Ck=2 -C j=3")).ok();
    assert_eq!(versions(&project, "a b c d e"), "1 1 1 1 1");
    assert_eq!(project.inside("python3 -c 'import e; print(e.SETTINGS)'"), "{'j': '3', 'k': ['1', '2']}");
    for (line, said) in [("./d-1", "local files"), ("-i http://${HOME}@h.invalid", "variables")] {
        project.write("web/other.txt", line);
        from_requirements(&project, &format!("-r {web}/other.txt")).exits(2).says(&[said]);
    }
}

#[test]
fn local_indexes_local_pages_and_a_base_href() {
    let project = Project::new();
    let link = |name: &str, folder: &str| format!("<a href='{folder}{name}-1-py3-none-any.whl'>x</a>");
    ["a", "b", "c"].iter().for_each(|name| Wheel::new(name, "1").save_in(&project, "files"));
    let web = Server::folder(project.path("")).url;
    project.write("simple/a/index.html", link("a", "../../files/"));
    project.write("links.html", link("b", "files/"));
    project.write("pages/more.html", format!("<base href='{web}/files/'>{}", link("c", "")));
    let places = format!("index = 'simple'\nfind-links = ['links.html', '{web}/pages/more.html']");
    project.manifest(&DEBIAN.folder, &format!("[pip]\n{places}\npackages = ['a', 'b', 'c']"));
    project.mlimg("build app.toml").ok();
    assert_eq!(versions(&project, "a b c"), "1 1 1");
}

#[test]
fn local_versions_and_broken_newest_releases() {
    let project = Project::new();
    project.write("files/a-1+cu12-py3-none-any.whl", Wheel::new("a", "1").bytes());
    project.write("files/b-1-py3-none-any.whl", Wheel::new("b", "1+cpu").bytes());
    Wheel::new("c", "1").requires("b==1+cpu").save(&project);
    Wheel::new("c", "2").requires("b (>=1 <2 !)").save(&project);
    source_tree(&project, "d-1", "d", "1+cpu", &[], "");
    pack(&project, "d-1", "Name: d\nVersion: 1");
    source_tree(&project, "d-2", "d", "1", &[], "");
    pack(&project, "d-2", "Name: d\nVersion: 1");
    let lines = "files/a-1+cu12-py3-none-any.whl\nfiles/b-1-py3-none-any.whl\nc\nd";
    let said = ["c-2-py3-none-any.whl is passed over", "d-2.tar.gz is passed over"];
    from_requirements(&project, lines).exits(0).says(&said);
    assert_eq!(versions(&project, "a b c d"), "1 1+cpu 1 1+cpu");
}

#[test]
fn exclude_and_an_override_for_other_machines_leave_a_dependency_out() {
    let project = Project::new();
    Wheel::new("a", "1").requires("vision-gui").requires("b").save(&project);
    Wheel::new("vision-gui", "1").requires("c").save(&project);
    ["b", "c"].iter().for_each(|name| Wheel::new(name, "1").save(&project));
    project.pip(&DEBIAN.folder, "packages = ['a']\nexclude = ['vision-*']\noverride = [\"b; os_name == 'never'\"]");
    project.mlimg("build app.toml --verify").ok();
    assert_eq!(versions(&project, "a b c vision_gui"), "1 - - -");
}

#[test]
fn what_a_built_wheel_an_extra_or_a_step_needs_is_checked() {
    let project = Project::new();
    source_tree(&project, "a-1", "a", "1", &["absentee"], "");
    pack(&project, "a-1", "Name: a\nVersion: 1");
    from_requirements(&project, "a").exits(1).says(&["a needs absentee"]);

    let step = |run| format!("[source.code]\npath = 'code'\n[[step]]\nname = 'a'\nsources = ['code']\nrun = {run:?}");
    let builds = step("python3 -c 'import backend; backend.build_wheel(\".\")'") + "\nwheels = ['*.whl']";
    Wheel::new("b", "1").header("Provides-Extra: fast").requires("absentee; extra == 'fast'").save(&project);
    for (needs, asked) in [("absentee; extra == 'fast'", "a[fast]"), ("b[fast]", "b")] {
        source_tree(&project, "code", "a", "1", &[needs], "");
        project.pip(&DEBIAN.folder, &format!("packages = ['{asked}']\n{builds}\nprovides = ['a==1']"));
        project.mlimg("build app.toml").exits(1).says(&["needs absentee"]);
    }
    source_tree(&project, "code", "a", "1", &["absentee"], "");
    project.manifest(&DEBIAN.folder, &step("pip install -q --break-system-packages --no-index --no-deps ."));
    project.mlimg("build app.toml --verify").exits(1).says(&["a needs absentee"]);
}

#[test]
fn a_setup_py_that_imports_torch_gets_the_images_and_a_failure_gives_the_lines_to_add() {
    let project = Project::new();
    ["torch", "ninja", "packaging", "psutil", "numpy"].iter().for_each(|name| Wheel::new(name, "1").save(&project));
    Wheel::new("torch", "2").save(&project);
    let setup = "import os, setuptools\nimport torch\nassert os.getenv('EXT_FORCE_BUILD') == 'TRUE'
open('ext.py', 'w').write('VERSION = %r' % (torch.VERSION + '/' + os.environ['TORCH_CUDA_ARCH_LIST']))
setuptools.setup(name='ext', version='1', py_modules=['ext'], install_requires=['torch'])";
    project.write("ext/setup.py", setup);
    project.pip(&DEBIAN.folder, "packages = ['./ext', 'torch==1']\n[verify.gpu]\narchitectures = ['90']");
    project.mlimg("build app.toml").ok();
    assert_eq!(versions(&project, "ext"), "1/9.0");
    project.write("ext/setup.py", "__import__('torch')");
    project.mlimg("build app.toml").exits(1).says(&["[pip.build.", "from-image = [\"torch\"]"]);
}
