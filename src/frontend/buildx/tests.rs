//! What the real buildx cannot be asked: the refusals and the limits. `tests/it/bake.rs` compares the rest with it.

use super::*;

fn error_of(name: &str, text: &str) -> String {
    let file = BakeFile { name: name.into(), text: text.into() };
    let selection = Definition::read(&[file], &Default::default()).and_then(|definition| definition.select(&[], &[]));
    let plans = selection.and_then(|it| it.targets.iter().try_for_each(|(name, it)| Plan::of_bake(name, it).map(drop)));
    let error = plans.expect_err(text);
    assert_eq!(crate::report::Problem::of(&error).exit_code, 2);
    format!("{error:#}")
}

#[test]
fn what_mlimg_cannot_honour_is_refused_by_its_name() {
    let cases = [
        ("ssh = ['default=missing']", "--ssh default"),
        ("call = 'check'", "--call check"),
        ("network = 'backend'", "--network backend"),
        ("platforms = ['linux/s390x']", "linux/s390x"),
        ("ulimits = ['rtprio=1']", "rtprio"),
        ("attest = ['type=sbom,generator=x']", "generator"),
        ("annotations = ['manifest-descriptor:a=b']", "manifest-descriptor"),
        ("output = ['type=image,compression=estargz']", "estargz"),
        ("output = ['type=image,oci-mediatypes=false']", "media types"),
        ("output = ['type=local,dest=x,mode=delete']", "`mode`"),
        ("output = ['type=registry']", "--tag"),
        ("output = ['type=docker']\nplatforms = ['amd64', 'arm64']", "one platform"),
        ("output = ['out']\nattest = ['type=sbom']", "registry"),
        ("tags = ['Upper']", "lower case"),
        ("tags = [cidrhost('10.0.0.0/8', 1)]", "cidrhost"),
        ("contexts = { a = 'target:default' }", "its own image"),
        ("inherits = ['missing']", "`missing`"),
        ("args { A = 1 }", "args = {"),
    ];
    for (body, cause) in cases {
        let error = error_of("docker-bake.hcl", &format!("target \"default\" {{\n{}\n}}", body.replace('\'', "\"")));
        assert!(error.contains(cause), "{body}: {error}");
    }
    assert!(error_of("compose.yaml", "services: {a: {extends: b}}").contains("docker compose build"));
    assert!(error_of("compose.yaml", "services: {a: {build: '${A:?set it}'}}").contains("A is needed: set it"));
}

#[test]
fn a_file_that_would_never_end_is_refused() {
    let target = "\ntarget \"default\" { tags = [f(1)] }";
    let function = |result: &str| format!("function \"f\" {{\nparams = [x]\nresult = {result}\n}}{target}");
    let doubling = String::from_iter((1..60).map(|n| format!("v{n} = \"${{v{0}}}${{v{0}}}\"\n", n - 1)));
    let cases = [
        (function("f(x)"), "calls itself"),
        (format!("a = b\nb = a\n{}", function("a")), "depends on itself"),
        (format!("v0 = \"text\"\n{doubling}{}", function("v59")), "MiB"),
        (function(&"[".repeat(100_000)), "open brackets"),
    ];
    // Unoptimised, each level takes more of the stack than a test's thread has.
    let check = move || {
        for (text, cause) in cases {
            assert!(error_of("docker-bake.hcl", &text).contains(cause), "{cause}");
        }
    };
    std::thread::Builder::new().stack_size(8 << 20).spawn(check).unwrap().join().unwrap();
}
