//! Bad manifests, locks and command lines.

use crate::support::Project;
use crate::support::images::DEBIAN;
use crate::support::wheels::Wheel;

#[test]
fn errors_point_at_the_line() {
    let project = Project::new();
    for (rest, parts) in [
        ("[pip]\npakages = []", &["app.toml:4:1", "unknown key `pakages`", "did you mean `packages`?"][..]),
        ("[pip]\npackages = [\n  \"ok\",\n  \"bad >>= 1\",\n]", &["app.toml:6:3", "is not a requirement"]),
        ("[apt]\npackages = [\"a; rm -rf /\"]", &["app.toml:4", "not an apt package"]),
        ("[run]\nshm-size = \"lots\"", &["app.toml:4", "not a size"]),
        (
            "[[apt.repository]]\nurl = \"http://a.example\"\nsuite = \"./\"",
            &["app.toml:3", "`key` or `trusted = true`"],
        ),
        ("[pip]\nindex = \"https://me:s3cret@a.example:port/\"", &["app.toml:4", "https://***@a.example"]),
        ("[pip]\nrequirements = [\"absent.txt\"]", &["absent.txt"]),
        ("image = \"debian\"", &["either `image`, `manifest`, or `bootstrap = true`"]),
        ("[[step]]\nrun = \"make\"", &["app.toml:3", "missing key `name`"]),
        ("[[step]]\nname = \"a\"\nrun = \"make\"\nsources = [\"gone\"]", &["the step a", "no [source.gone]"]),
        ("[[step]]\nname = \"a\"\nrun = \"make\"\ntimeout = \"soon\"", &["app.toml:6", "not a time limit"]),
        ("[source.a]\ngit = \"a\"\nstrip = 1", &["app.toml:3", "go with `url`"]),
        ("[[copy]]\nfrom = \"app.toml\"\nto = \"/a\"\nmode = 644", &["app.toml:6", "octal"]),
        ("[[copy]]\nfrom = \"absent\"\nto = \"/a\"", &["the copy to /a", "absent"]),
        ("[[copy]]\nfrom = \"app.toml\"\nto = \"/a\"\nowner = \"me\"\n[user]\nname = \"me\"", &["`late = true`"]),
        (
            "[[copy]]\nfrom = \"step:a/b\"\nto = \"/a\"\n[[step]]\nname = \"a\"\nrun = \"\"",
            &["not among the `outputs`"],
        ),
        ("[user", &["app.toml:3"]),
    ] {
        project.write("app.toml", format!("[base]\nbootstrap = true\n{rest}"));
        let outcome = project.mlimg("lock app.toml").exits(2).says(parts);
        assert!(!outcome.stderr.contains("s3cret"));
    }
}

#[test]
fn a_lock_from_the_future_or_a_merge_is_refused_and_kept() {
    let project = Project::new();
    project.write("app.toml", "[base]\nbootstrap = true");
    for (lock, complaint) in
        [("version = 3\nformat = 1\nnew-key = 1", "use a newer mlimg"), ("<<<<<<< HEAD\nversion = 1", "app.lock:1")]
    {
        project.write("app.lock", lock);
        project.mlimg("build app.lock").exits(2).says(&[complaint]);
        project.mlimg("lock app.toml").exits(2).says(&[complaint]);
        assert_eq!(project.read("app.lock"), lock);
    }
}

#[test]
fn errors_are_json_when_asked() {
    let project = Project::new();
    let error: serde_json::Value = serde_json::from_str(&project.mlimg("verify --json").exits(2).stdout).unwrap();
    assert_eq!((&error["error"], &error["exit-code"]), (&"no image has been built from this folder".into(), &2.into()));
    let error: serde_json::Value = serde_json::from_str(&project.mlimg("--json build --zz").exits(2).stdout).unwrap();
    assert!(error["error"].as_str().unwrap().contains("--zz"));
}

#[test]
fn the_way_files_are_saved_and_named_does_not_change_the_image() {
    let project = Project::new();
    let build = |folder: &str, name: &str, save: fn(&str) -> String| {
        Wheel::new("a-b", "1").save_in(&project, &format!("{folder}/wheels"));
        project.write(&format!("{folder}/wanted.txt"), save(&format!("# why\n{name}==1\n")));
        let pip = "requirements = ['wanted.txt']\nno-index = true\nfind-links = ['wheels']";
        let step = "name = 'a'\nrun = '''\necho one >/a\necho two >>/a\n'''";
        let manifest = format!("[base]\nimage = 'oci:{}'\n[pip]\n{pip}\n[[step]]\n{step}\n", DEBIAN.folder.display());
        project.write(&format!("{folder}/app.toml"), save(&manifest));
        project.mlimg(&format!("lock '{folder}/app.toml'")).ok();
        project.write(&format!("{folder}/app.lock"), save(&project.read(&format!("{folder}/app.lock"))));
        project.mlimg(&format!("build '{folder}/app.lock'")).ok()
    };
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(build("clean", "a-b", str::to_owned), build("Mes données [2]", "A_B", windows));
}

#[test]
fn completions_know_the_flags() {
    Project::new().mlimg("completions bash").exits(0).says(&["--tensor-parallel", "kubernetes"]);
}
