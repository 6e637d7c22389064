//! Where results are written, and input at the limits.

use crate::need;
use crate::support::Project;
use crate::support::images::{DEBIAN, Files, Layout};
use crate::support::wheels::Wheel;

fn tiny(rest: &str) -> Project {
    let project = Project::with_empty_store();
    project.manifest(&Layout::empty(&project).layer(Files::new().file("a", "")).save(), rest);
    project
}

#[test]
fn links_and_pipes_are_written_through() {
    let script = "$MLIMG build app.toml -o oci-archive:plain.tar
        mkdir real; ln -s real/a.tar link.tar; $MLIMG build app.lock -o oci-archive:link.tar
        test -L link.tar; cmp real/a.tar plain.tar
        mkfifo pipe; cat pipe >piped.tar & $MLIMG build app.lock -o oci-archive:pipe; wait; test -p pipe; cmp piped.tar plain.tar
        $MLIMG bundle app.lock -o plain.bundle; $MLIMG bundle app.lock -o /dev/stdout >out.bundle; cmp out.bundle plain.bundle";
    tiny("").shell(script).ok();
}

#[test]
fn a_result_that_cannot_be_written_is_an_error() {
    tiny("").shell("$MLIMG build app.toml >/dev/full").exits(1).says(&["cannot write the result"]);
}

#[test]
fn a_layer_may_have_more_wheels_than_there_are_descriptors() {
    let project = Project::new();
    (0..70).for_each(|number| Wheel::new(&format!("p{number}"), "1").save(&project));
    project.pip(&DEBIAN.folder, "wheels = ['wheels/*.whl']\n[image]\nmax-layers = 5");
    project.shell("$MLIMG lock app.toml; ulimit -n 64; $MLIMG build app.lock --jobs 2").ok();
}

#[test]
fn odd_input_is_no_crash() {
    let project = tiny("");
    let script = r#"name=$(printf 'caf\351'); mkdir $name; cp app.toml $name; $MLIMG lock $name/app.toml --json
        $MLIMG bundle $name/app.lock -o $name/a --json; $MLIMG init $name/b.toml --json
        $MLIMG build $name/app.lock; cd $name; $MLIMG build app.lock"#;
    project.shell(script).ok();
    let marker = format!("{}os_name == 'posix'{}", "(".repeat(50_000), ")".repeat(50_000));
    project.pip(&DEBIAN.folder, &format!("packages = [\"a; {marker}\"]"));
    project.mlimg("lock app.toml").exits(2).says(&["brackets"]);
}

#[test]
fn a_layer_of_zeros_that_mlimg_wrote_is_read_anywhere() {
    let mut project =
        tiny("[[copy]]\nfrom = 'disk'\nto = '/'\nlate = true\npin = false\n[image]\ncompression = 'zstd'");
    project.shell("truncate -s 2200M disk; $MLIMG build app.toml -o oci:out").ok();
    project.empty_the_store();
    project.mlimg("inspect oci:out").exits(0).says(&["copy /"]);
}

#[test]
fn a_deb_that_expands_without_end_is_refused_before_dpkg_runs() {
    need!("root", "zstd", "ar", "dpkg-scanpackages");
    let project = Project::new();
    let make = "printf 'Package: bomb\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' >control
        echo 2.0 >debian-binary; tar -czf control.tar.gz ./control; truncate -s 2200M zeros; tar -c ./zeros | zstd -q -1 >data.tar.zst
        mkdir web; ar rc web/bomb_1_all.deb debian-binary control.tar.gz data.tar.zst; cd web; dpkg-scanpackages . >Packages";
    project.shell(make).ok();
    let server = crate::support::servers::Server::folder(project.path("web"));
    let repository = format!("repository = [{{ url = '{}', suite = './', trusted = true }}]", server.url);
    project.manifest(&DEBIAN.folder, &format!("[apt]\npackages = ['bomb']\nbase-sources = false\n{repository}"));
    project.mlimg("lock app.toml").exits(1).says(&["cannot install bomb", "expands to more than"]);
}
