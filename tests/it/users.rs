//! The image's user.

use crate::support::images::{DEBIAN, Layout, ngc_like};
use crate::support::wheels::Wheel;
use crate::support::{Project, contains};

#[test]
fn each_rule_for_a_taken_uid_does_what_it_says() {
    let project = Project::new();
    let base = ngc_like(&project).save();
    for (user, expected) in [
        ("name = \"dev\"\nuid = 1\nif-taken = \"reuse\"", "uid=1(daemon) gid=1(daemon) groups=1(daemon) /home/daemon"),
        (
            "name = \"dev\"\ngroups = [\"video\", \"new\"]",
            "uid=1000(dev) gid=1000(dev) groups=1000(dev),44(video),990(render),999(new) /home/dev",
        ),
        (
            "name = \"dev\"\nif-taken = \"reuse\"",
            "uid=1000(ubuntu) gid=1000(ubuntu) groups=1000(ubuntu),990(render) /home/ubuntu",
        ),
        (
            "name = \"ubuntu\"\nuid = 1001",
            "uid=1001(ubuntu) gid=1001(ubuntu1001) groups=1001(ubuntu1001),990(render) /home/ubuntu",
        ),
        (
            "name = \"dev\"\nuid = 2000\ngid = 100\nhome = \"/data/my home\"",
            "uid=2000(dev) gid=100(users) groups=100(users) /data/my home",
        ),
    ] {
        project.manifest(&base, &format!("[user]\n{user}"));
        project.mlimg("build app.toml --verify").ok();
        assert_eq!(project.inside("echo \"$(id) $HOME\""), expected);
    }
    for (user, code, complaint) in [
        ("name = \"dev\"\nif-taken = \"fail\"", 1, "clashes with the base's `ubuntu`"),
        ("name = \"dev\"\nuid = 33", 1, "a system account"),
        ("name = \"a:b\"", 2, "app.toml:4"),
        ("name = \"dev\"\nuid = 4294967295", 2, "too large"),
    ] {
        project.manifest(&base, &format!("[user]\n{user}"));
        project.mlimg("lock app.toml").exits(code).says(&[complaint]);
    }
}

#[test]
fn large_uids_round_trip_in_a_small_layer() {
    crate::need!("tar");
    let project = Project::new();
    for uid in [65_536, 159_080, 2_097_151, 2_097_152, 1_553_201_121] {
        project.manifest(&DEBIAN.folder, &format!("[user]\nname = \"first.last\"\nuid = {uid}"));
        project.mlimg("build app.toml --verify -o oci:out").exits(0).says(&["rootless"]);
        let seen = project.inside("stat -c %u:%g ~; env -u USER python3 -c 'import getpass; print(getpass.getuser())'");
        assert_eq!(seen, format!("{uid}:{uid}\nfirst.last"));
        let built = Layout::read(&project.path("out"));
        let layer = built.blob(built.layers().last().unwrap());
        assert!(layer.len() < 20_000);
        project.write("last.tgz", layer);
        contains(&project.shell("tar --numeric-owner -tvf last.tgz home/first.last").ok(), &[&format!("{uid}/{uid}")]);
        // A runtime may start the image under yet another UID, which has no name.
        contains(&built.config["config"]["Env"].to_string(), &["USER=first.last"]);
    }
}

#[test]
fn another_user_changes_only_the_last_layer() {
    let project = Project::new();
    Wheel::new("a", "1").save(&project);
    project.pip(&DEBIAN.folder, "packages = [\"a\"]\n[user]\nname = \"dev\"\n[image]\nworkdir = \"/work\"");
    project.mlimg("build app.toml -o oci:locked").ok();
    let (lock, locked) = (project.read("app.lock"), Layout::read(&project.path("locked")));
    for (user, uid) in [("other:5000:5001", "5000".to_owned()), ("host", project.shell("id -u").ok())] {
        project.mlimg(&format!("build app.lock --verify --user {user} -o oci:out")).ok();
        assert_eq!(project.inside("touch /work/x; id -u"), uid);
        let built = Layout::read(&project.path("out"));
        let ((last, below), (locked_last, locked_below)) =
            (built.layers().split_last().unwrap(), locked.layers().split_last().unwrap());
        assert!(below == locked_below && last != locked_last);
    }
    assert_eq!(project.read("app.lock"), lock);
}
