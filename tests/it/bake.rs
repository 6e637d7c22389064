//! `bake --print` beside the real buildx's, for each rule of bake files and Compose files.

use serde_json::Value;

use crate::support::{MLIMG, Project, has};

const BUILDX: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/docker-tools/bin/docker-buildx");

/// Each of the `calls` is a line of the shell, in which `bake` is first one program and then the other.
fn compare(files: &[(&str, &str)], calls: &[&str]) {
    if !has(&[BUILDX, "ssh-keygen"]) {
        return;
    }
    let project = Project::with_empty_store();
    files.iter().for_each(|(name, text)| project.write(name, text));
    // buildx opens keys and secrets even to print them.
    project.shell("ssh-keygen -qt ed25519 -N '' -f key; touch a.txt secret.txt").ok();
    let has_a_matrix = files.iter().any(|(_, text)| text.contains("matrix"));
    for call in calls {
        let with = |program: &str| project.shell(&call.replace("bake ", &format!("{program} bake --print ")));
        let (real, own) = (with(BUILDX), with(&format!("{MLIMG} buildx")));
        if call.ends_with("# fails") {
            assert_ne!(real.code, 0, "buildx takes {call}");
            own.exits(2);
            continue;
        }
        let [real, own] = [real, own].map(|it| comparable(&it.ok(), has_a_matrix));
        project.write("real.out", real);
        project.write("own.out", own);
        assert_eq!(project.shell("diff -U8 real.out own.out").stdout, "", "{call}");
    }
}

/// buildx takes the keys of a matrix in a random order.
fn comparable(printed: &str, has_a_matrix: bool) -> String {
    let mut printed: Value = serde_json::from_str(printed).unwrap();
    let groups = printed.get_mut("group").and_then(Value::as_object_mut).filter(|_| has_a_matrix);
    for group in groups.into_iter().flat_map(|groups| groups.values_mut()) {
        group["targets"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    }
    format!("{printed:#}")
}

fn compare_hcl(text: &str, calls: &[&str]) {
    compare(&[("docker-bake.hcl", text)], calls);
}

#[test]
fn variables_take_their_values_and_types_as_in_buildx() {
    let file = r#"
        variable "TAG" { default = "latest" }
        variable "EMPTY" {}
        variable "NOTHING" { default = null }
        variable "JOBS" { default = 4 }
        variable "PUSH" { default = false }
        variable "IMAGE" { default = "${registry}/app:${TAG}" }
        variable "ARCHES" {
          type = list(string)
          default = ["amd64"]
        }
        variable "LABELS" {
          type = map(string)
          default = { a = "1" }
        }
        variable "CHECKED" {
          default = "ok"
          validation {
            condition = CHECKED != "bad"
            error_message = "it is bad"
          }
        }
        registry = "example.test"
        target "default" {
          tags = [IMAGE, EMPTY]
          platforms = [for arch in ARCHES : "linux/${arch}"]
          labels = LABELS
          args = { JOBS = JOBS * 2, PUSH = PUSH, NOTHING = NOTHING, HALF = JOBS / 8, LOCAL = BAKE_LOCAL_PLATFORM }
          output = [PUSH ? "type=registry" : "type=docker"]
        }"#;
    let calls = [
        "bake ",
        "TAG=1 JOBS=3 PUSH=1 NOTHING=x EMPTY=other bake ",
        "ARCHES=amd64,arm64 LABELS=b:2,c:3 bake ",
        r#"ARCHES_JSON='["arm64"]' bake "#,
        "TAG=1 bake --var TAG=2",
        "registry=other bake ",
        "JOBS=many bake # fails",
        "CHECKED=bad bake # fails",
    ];
    compare_hcl(file, &calls);
}

#[test]
fn expressions_and_functions_give_what_buildxs_do() {
    let expressions = r#"
        twice("a")
        join(",", all("x", "y", "z"))
        "%{ if 1 < 2 }yes%{ else }no%{ endif }-%{ for n in [1, 2] }${n}.%{ endfor }"
        "$${HOME} \"quoted\" \u00e9"
        1 + 2 * 3 - 8 / 4 % 3
        !true || 2 >= 2 && "a" != "b"
        "1" == 1
        true ? 1 : "a"
        { a = { b = [5, 6] } }.a.b[1]
        join(",", [{ n = "a" }, { n = "b" }][*].n)
        jsonencode({ for k, v in { b = 2, a = 1 } : upper(k) => v if v > 0 })
        max([1, 5, 2]...)
        try({ a = 1 }.b, "other")
        can({ a = 1 }.a)
        and(notequal("", "a"), or(equal(1, 2), not(lessthan(2, 1))))
        add(floor(1.5), multiply(ceil(1.5), absolute(negate(modulo(7, 4)))))
        format("%s-%d-%v-%q-%%", "a", 1, true, "b")
        join(",", formatlist("%s:%s", ["a", "b"], "c"))
        "${lower("Ab")}${strlen("é")}${chomp("a\n")}${trimspace(" a ")}${trim("-a-", "-")}"
        "${trimprefix("v1", "v")}${trimsuffix("a.b", ".b")}${replace("a/b/c", "/", "-")}"
        "${substr("abcdef", 1, 3)}${substr("abcdef", -2, -1)}${sanitize("a/b.c")}${basename("a/b")}"
        jsonencode([regex("(\\d+)\\.(\\d+)", "v1.22"), regexall("a.", "abac"), regex_replace("a1", "(\\d)", "<$1>")])
        formatdate("YYYY-MM-DD'T'hh:mm:ssZ EEE MMM", "2020-03-04T15:06:07Z")
        "${base64encode("a")}${base64decode("Yg==")}${sha1("a")}${sha256("a")}"
        jsonencode([concat([1], [2]), compact(["a", ""]), flatten([[1], [[2]]]), distinct(["b", "a", "b"])])
        jsonencode([sort(["b", "a"]), reverselist([1, 2]), slice([1, 2, 3], 1, 2), element([1, 2], 3), range(3)])
        jsonencode([coalesce(null, "a"), coalescelist([], [1]), contains([1], 1), indexof(["a", "b"], "b")])
        jsonencode([keys({ b = 1, a = 2 }), values({ b = 1, a = 2 }), lookup({ a = 1 }, "b", 3), length([1])])
        jsonencode([merge({ a = 1 }, { a = 2, b = 3 }), zipmap(["a"], [1]), split(",", "a,b"), jsondecode("[1]")])"#;
    let arguments = expressions.trim().lines().enumerate().map(|(number, text)| format!("A{number} = {text}\n"));
    let functions = r#"
        function "twice" {
          params = [text]
          result = "${text}${text}"
        }
        function "all" {
          params = [first]
          variadic_params = rest
          result = concat([twice(first)], rest)
        }"#;
    let inline = "dockerfile-inline = <<-END\n    FROM a\n      RUN ${twice(1)} $${B}\n    END\n";
    let file = format!("{functions}\ntarget \"default\" {{\n{inline}args = {{\n{}}}\n}}", String::from_iter(arguments));
    compare_hcl(&file, &["bake "]);
}

const FAMILY: &str = r#"
    target "_common" {
      dockerfile = "docker/Dockerfile"
      args = { A = "common", B = "common" }
      labels = { team = "ml" }
      annotations = ["index,manifest:a=1"]
      tags = ["common"]
      platforms = ["linux/amd64"]
      cache-from = ["type=registry,ref=example.test/cache", ""]
      cache-to = [{ type = "registry", ref = "example.test/cache", mode = "max" }]
      secret = ["id=a,src=a.txt", { id = "b", env = "B" }]
      attest = ["type=sbom", "type=provenance,mode=max"]
      ulimits = ["nofile=1024:2048"]
    }
    target "_other" {
      args = { B = "other" }
      no-cache-filter = ["one"]
      ssh = ["default=key", { id = "other", paths = ["key", "key"] }]
    }
    target "base" {
      context = "base"
      network = "host"
      output = ["type=image,name=base"]
    }
    target "app" {
      description = "The app"
      inherits = ["_common", "_other"]
      args = { A = null, C = target.base.context }
      contexts = { base = "target:base", tools = "docker-image://example.test/tools" }
      annotations = ["b=2"]
      tags = ["app:1", "app:1", "app:2"]
      cache-from = ["example.test/other"]
      secret = ["id=a,env=A"]
      attest = ["type=sbom,disabled=true"]
      extra-hosts = { "db.test" = "10.0.0.1" }
      target = "last"
      shm-size = "2g"
      pull = true
    }
    target "files" { output = ["out", "type=tar,dest=out.tar"] }
    group "more" {
      description = "More"
      targets = ["files", "default"]
    }
    group "default" { targets = ["app"] }"#;

#[test]
fn targets_inherit_link_and_group_as_in_buildx() {
    let calls = ["bake ", "bake more", "bake app base", "bake '_*'", "bake missing # fails"];
    compare_hcl(FAMILY, &calls);
}

#[test]
fn flags_change_targets_as_in_buildx() {
    let calls = [
        "bake --push more base",
        "bake --load more base",
        "bake --no-cache --pull=false --sbom=true --provenance=false",
        "bake --set '*.platform=linux/arm64' --set app.tags=a --set app.tags=b --set _common.labels.new=1",
        "bake --set app.tags+=c --set app.cache-from=type=gha --set app.cache-to= --set app.annotations=c=3",
        "D=4 bake --set app.args.D --set app.args.E --set app.args.B=x=y --set app.contexts.tools=tools",
        "bake --set app.target=other --set app.dockerfile=F --set app.context=c --set app.output=type=cacheonly",
        "bake --set app.secrets=id=c,env=C --set app.push=true",
        "bake --set nobody.tags=a # fails",
        "bake --set app.colour=red # fails",
    ];
    compare_hcl(FAMILY, &calls);
}

#[test]
fn a_matrix_gives_the_targets_that_buildx_gives() {
    let file = r#"
        target "app" {
          name = "app-${kind.name}-${replace(cuda, ".", "-")}"
          matrix = {
            kind = [{ name = "train", stage = "a" }, { name = "serve", stage = "b" }]
            cuda = ["12.8", "13.0"]
          }
          target = kind.stage
          args = { CUDA = cuda }
        }
        target "one" { inherits = ["app-serve-13-0"] }"#;
    compare_hcl(file, &["bake app", "bake one 'app-train-*'", "bake # fails"]);
}

#[test]
fn several_files_add_up_as_in_buildx() {
    let first = r#"
        variable "TAG" { default = "first" }
        variable "OWN" { default = "first" }
        group "default" { targets = ["app"] }
        target "app" {
          tags = ["app:${TAG}"]
          args = { OWN = OWN, A = "first" }
        }"#;
    let second = r#"
        variable "TAG" { default = "second" }
        group "default" { targets = ["more"] }
        target "more" { inherits = ["app"] }
        target "app" { args = { A = "second-${OWN}" } }"#;
    let json = r#"{
        "variable": {"OWN": {"default": "json"}},
        "function": {"loud": {"params": ["text"], "result": "${upper(text)}"}},
        "target": {"app": {"labels": {"a": "${loud(TAG)} $${B}"}, "output": [{"type": "docker"}]}}}"#;
    let with_other_line_ends = first.replace('\n', "\r\n");
    let files = [
        ("docker-bake.hcl", first),
        ("docker-bake.override.hcl", second),
        ("versions.json", json),
        ("values.hcl", "TAG = \"stated\""),
        ("windows.hcl", &with_other_line_ends),
    ];
    let calls = [
        "bake ",
        "bake -f docker-bake.override.hcl -f docker-bake.hcl",
        "bake -f docker-bake.hcl -f versions.json",
        "bake -f docker-bake.hcl -f values.hcl",
        "TAG=outside bake -f docker-bake.hcl -f values.hcl",
        "bake -f windows.hcl",
        "bake -f docker-bake.hcl -f - <versions.json",
        "bake -f docker-bake.override.hcl # fails",
    ];
    compare(&files, &calls);
}

#[test]
fn compose_files_give_the_targets_that_buildx_gives() {
    let compose = r#"
x-shared: &shared
  context: .
  dockerfile: docker/Dockerfile
services:
  db:
    image: postgres
  plain.one:
    build: plain
  web:
    image: example.test/web:${TAG:-latest}
    environment: [OF_SERVICE=here]
    build:
      <<: *shared
      target: serve
      args: [A=$FROM_FILE, "B=$$HOME", OF_SERVICE, OUTSIDE, "C=${MISSING-none}${FROM_FILE:+set}"]
      labels: {team: ml, answer: no}
      additional_contexts: {one: "service:plain.one", tools: "docker-image://tools"}
      cache_from: [example.test/cache]
      cache_to: ["type=registry,ref=example.test/cache"]
      extra_hosts: ["db.test=10.0.0.1"]
      platforms: [linux/amd64]
      secrets: [token, file]
      ulimits: {nofile: {soft: 1, hard: 2}}
      network: none
      x-bake:
        platforms: linux/arm64
        output: type=docker
        pull: true
secrets:
  token: {environment: TOKEN}
  file: {file: ./secret.txt}
"#;
    let later = "services:\n  web:\n    build:\n      args: {A: later}\n      tags: [other]\n";
    let files = [
        ("compose.yaml", compose),
        ("later.yaml", later),
        (".env", "# A comment\nFROM_FILE='a b'\nTAG=file\n"),
        ("docker-bake.hcl", "target \"web\" { target = \"of-bake\" }"),
    ];
    let calls = [
        "bake ",
        "TAG=1 OUTSIDE=out bake -f compose.yaml web",
        "bake -f compose.yaml -f later.yaml",
        "bake -f - <compose.yaml",
    ];
    compare(&files, &calls);
}
