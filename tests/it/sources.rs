//! `[source.*]`: git with submodules, LFS and patches, and archives.

use crate::need;
use crate::support::git::{commit, serve};
use crate::support::images::{DEBIAN, Files};
use crate::support::servers::Server;
use crate::support::wheels::Wheel;
use crate::support::{Project, contains, sha256};

fn copying(project: &Project, source: &str) {
    project.manifest(
        &DEBIAN.folder,
        &format!("[source.code]\n{source}\n[[copy]]\nfrom = \"source:code\"\nto = \"/code\""),
    );
}

#[test]
fn a_branch_is_pinned_with_its_submodules_and_lfs_objects_whatever_git_is_set_to() {
    need!("git", "git-lfs");
    let mut project = Project::new();
    let inner = commit(&project, "inner.git", "echo deep >file");
    let middle = commit(&project, "middle.git", &format!("submodule inner ../inner.git {inner}"));
    commit(&project, "inner.git", "echo later >file");
    let first = commit(
        &project,
        "top.git",
        &format!(
            "git lfs track '*.a'; mkdir x86 arm; echo $PWD >x86/lib.a; echo arm >arm/lib.a; printf 'one\\n' >text; ln -s text link
            echo 'text export-ignore' >>.gitattributes; echo : >tool; chmod +x tool; submodule third/middle ../middle.git {middle}"
        ),
    );
    let server = serve(&project, None);
    project.write("gitconfig", "[core]\nautocrlf = true\nsymlinks = false\nfileMode = false");
    project.variables.push(("GIT_CONFIG_GLOBAL", project.path("gitconfig").display().to_string()));
    copying(&project, &format!("git = \"{}/top.git\"\nrev = \"main\"\nlfs = [\"x86/*\"]", server.url));
    project.mlimg("build app.toml").exits(0).says(&[&format!("+ source code {first}")]);
    let object = sha256(project.read("git/top.git/x86/lib.a").as_bytes());
    contains(&project.read("app.lock"), &[&first, &format!("\"third/middle/inner\" = \"{inner}\""), &middle, &object]);
    let seen = project.inside("cd /code; ./tool; cat third/middle/inner/file; wc -c <text; readlink link; sha256sum x86/*; head -c7 arm/*; ls -d .git || true");
    assert_eq!(seen, format!("deep\n4\ntext\n{object}  x86/lib.a\nversion"));

    let second = commit(&project, "top.git", "echo two >text");
    project.write("app.toml", project.read("app.toml") + "\n[user]\nname = \"me\"");
    assert!(!project.mlimg("lock app.toml").ok().contains("source"));
    project.mlimg("lock app.toml --upgrade code").exits(0).says(&[&format!("~ source code {first} -> {second}")]);
}

#[test]
fn a_missing_object_a_bad_patch_or_an_unknown_revision_fails_the_lock() {
    need!("git", "git-lfs");
    let project = Project::new();
    commit(&project, "a.git", "git lfs track '*.so'; echo $PWD >big.so; echo old >file");
    project.shell("rm -r git/a.git/.git/lfs/objects").ok();
    let server = serve(&project, None);
    let fails = |rest: &str, parts: &[&str]| {
        copying(&project, &format!("git = \"{}/a.git\"\n{rest}", server.url));
        project.mlimg("lock app.toml").exits(1).says(parts);
        assert!(!project.path("app.lock").exists());
    };
    fails("", &["the LFS object of big.so is missing"]);
    fails("rev = \"nowhere\"", &["nowhere"]);
    project.write("fix.patch", "--- a/file\n+++ b/file\n@@ -1 +1 @@\n-other\n+new\n");
    fails("lfs = []\npatches = [\"fix.patch\"]", &["fix.patch does not apply"]);

    project.write("fix.patch", "--- a/file\r\n+++ b/file\r\n@@ -1 +1 @@\r\n-old\r\n+new\r\n");
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside("cat /code/file"), "new");
    project.write("fix.patch", "--- a/file\n+++ b/file\n@@ -1 +1 @@\n-old\n+newer\n");
    project.mlimg("build app.lock").exits(2).says(&["stale"]);
}

#[test]
fn a_private_repository_takes_gits_credentials_and_keeps_them_out_of_the_lock() {
    need!("git", "git-lfs");
    let mut project = Project::new();
    commit(&project, "a.git", "git lfs track '*.so'; echo $PWD >big.so");
    let server = serve(&project, Some("s3cret"));
    copying(&project, &format!("git = \"{}/a.git\"", server.url));
    project.mlimg("lock app.toml").exits(1).says(&["a.git"]);
    project.write("gitconfig", "[credential]\nhelper = \"!f() { echo username=me; echo password=s3cret; }; f\"");
    project.variables.push(("GIT_CONFIG_GLOBAL", project.path("gitconfig").display().to_string()));
    let locked = project.mlimg("lock app.toml --verbose").exits(0);
    assert!(!(locked.stderr + &project.read("app.lock")).contains("s3cret"));

    project.variables = vec![("TOKEN", "s3cret".into())];
    commit(&project, "a.git", "echo $PWD again >big.so");
    copying(&project, &format!("git = \"http://me:${{TOKEN}}@{}/a.git\"", server.host));
    let locked = project.mlimg("lock app.toml --upgrade --verbose").exits(0).says(&["~ source code"]);
    assert!(!(locked.stderr + &project.read("app.lock")).contains("s3cret"));
}

#[test]
fn every_kind_of_archive_gives_the_same_tree() {
    need!("bzip2", "xz", "zstd");
    let project = Project::new();
    project.write("top/bin/tool", "#!/bin/sh\necho ran");
    let pack = "chmod +x top/bin/tool; mkdir web; for kind in gz xz zst bz2; do tar -caf web/a.tar.$kind top; done";
    project.shell(&format!("{pack}; python3 -m zipfile -c web/a.zip top")).ok();
    let server = Server::folder(project.path("web"));
    let mut trees = std::collections::BTreeSet::new();
    for kind in ["tar.gz", "tar.xz", "tar.zst", "tar.bz2", "zip"] {
        copying(&project, &format!("url = \"{}/a.{kind}\"\nstrip = 1", server.url));
        project.mlimg("build app.toml").ok();
        assert_eq!(project.inside("/code/bin/tool"), "ran");
        trees.extend(project.read("app.lock").lines().filter(|line| line.starts_with("tree")).map(str::to_owned));
    }
    assert_eq!(trees.len(), 1);

    copying(&project, &format!("url = \"{}/a.zip\"\nunpack = false", server.url));
    project.mlimg("build app.toml").ok();
    assert_eq!(project.inside("head -c2 /code"), "PK");
    copying(&project, &format!("url = \"{}/a.zip\"\nsha256 = \"{}\"", server.url, sha256(b"other")));
    project.mlimg("lock app.toml").exits(1).says(&["a.zip", &sha256(b"other")]);
}

#[test]
fn no_entry_of_an_archive_lands_outside_its_folder() {
    let project = Project::new();
    let server = Server::folder(project.path("web"));
    project.write("web/link.tar.gz", Files::new().link("out", "/etc").file("out/passwd", "").gzip());
    let climbing =
        "import tarfile; t = tarfile.open('web/climb.tar', 'w'); t.addfile(tarfile.TarInfo('a/../../x')); t.close()";
    project.shell(&format!("python3 -c \"{climbing}\"")).ok();
    for (file, words) in [("link.tar.gz", "which is not a folder"), ("climb.tar", "points outside its archive")] {
        copying(&project, &format!("url = \"{}/{file}\"", server.url));
        project.mlimg("lock app.toml").exits(1).says(&[words]);
    }
}

#[test]
fn requirements_and_wheels_are_read_out_of_sources() {
    let mut project = Project::new();
    let [inner, direct] = ["inner", "direct"].map(|name| Wheel::new(name, "1"));
    let archive = Files::new()
        .file("deps/all.txt", "-r more.txt\n../dist/inner-1-py3-none-any.whl")
        .file("deps/more.txt", "listed")
        .file("deps/limits.txt", "listed<2")
        .file(&format!("dist/{}", inner.file_name()), inner.bytes())
        .file(&format!("python/{}", direct.file_name()), direct.bytes());
    project.write("web/a.tar.gz", archive.gzip());
    let server = Server::folder(project.path("web"));
    ["1", "2"].iter().for_each(|version| Wheel::new("listed", version).save(&project));
    let manifest = |wheels: &str| {
        let files = "requirements = [\"source:a/deps/all.txt\"]\nconstraints = [\"source:a/deps/limits.txt\"]";
        format!("{files}\nwheels = [\"{wheels}\"]\n[source.a]\nurl = \"{}/a.tar.gz\"", server.url)
    };
    project.pip(&DEBIAN.folder, &manifest("source:a/python/other-*.whl"));
    project.mlimg("lock app.toml").exits(2).says(&["no file matches `source:a/python/other-*.whl`"]);
    project.pip(&DEBIAN.folder, &manifest("source:a/python/direct-*.whl"));
    project.mlimg("lock app.toml").ok();
    contains(&project.read("app.lock"), &["source = \"source:a/dist/inner-1-py3-none-any.whl\""]);
    project.empty_the_store();
    project.mlimg("build app.lock").ok();
    assert_eq!(project.inside("python3 -c 'import inner, direct, listed; print(listed.VERSION)'"), "1");
}

#[test]
fn lfs_follows_gits_rewrites_and_an_optional_submodule_stays_empty() {
    need!("git", "git-lfs");
    let mut project = Project::new();
    let script = "git lfs track '*.so'; echo $PWD >big.so; submodule private ../absent.git 1111111111111111111111111111111111111111
        git config -f .gitmodules submodule.private.update none";
    commit(&project, "a.git", script);
    let server = serve(&project, None);
    project.write("gitconfig", format!("[url \"{}/\"]\ninsteadOf = https://git.invalid/", server.url));
    project.variables.push(("GIT_CONFIG_GLOBAL", project.path("gitconfig").display().to_string()));
    copying(&project, "git = \"https://git.invalid/a.git\"");
    project.mlimg("lock app.toml").ok();
    crate::support::contains(&project.read("app.lock"), &["git = \"https://git.invalid/a.git\"", "\"big.so\" = "]);
}
