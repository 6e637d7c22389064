//! Feeds mlimg's own parsers mutations of valid input. None may panic.
//!
//! As tests they are seeded, and `FUZZ_CASES` and `FUZZ_SEED` make a run longer, and another. `scripts/fuzz` builds them
//! with `--cfg fuzzing`, and libFuzzer then chooses the mutations by coverage. It never returns, so a test has one
//! call of `mutations`.

use std::io::Write;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::documents::{lockfile, manifest};
use crate::format::Format;
use crate::frontend::{buildx, dockerfile, import, resolve};
use crate::oci::image;
use crate::oci::layer::{Compression, Entry, Kind, Layer, LayerWriter, Tree};
use crate::packages::{apt, conda, python, source};
use crate::platform::store::{Digest, Store};
use crate::text;

const PIECES: &[&str] = &[
    "",
    "é",
    "\u{feff}",
    "\0",
    "\n",
    "\\\n",
    " ",
    "/",
    "..",
    ":",
    "@",
    "#",
    "$",
    "${",
    "}",
    "[",
    "]",
    "(",
    "\"",
    "'",
    "=",
    "-",
    ";",
    "%",
    "*",
    "99999999999999999999",
    "&&",
    "<<",
];

/// Replaces a few short stretches of `valid` with an odd piece, a byte, or another stretch of it.
fn seeded(valid: &[u8], parse: &dyn Fn(&[u8])) {
    let setting = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let rng_seed = RngSeed::Fixed(setting("FUZZ_SEED", 1u32).into());
    let config = Config { cases: setting("FUZZ_CASES", 200), rng_seed, failure_persistence: None, ..Config::default() };
    let own = valid.to_vec();
    let piece = prop_oneof![
        select(PIECES).prop_map(|piece| piece.as_bytes().to_vec()),
        any::<u8>().prop_map(|byte| vec![byte]),
        any::<Index>().prop_map(move |start| own.iter().skip(start.index(own.len())).take(12).copied().collect()),
    ];
    let mutated = vec((any::<Index>(), proptest::option::of(0..8usize), piece), 1..5).prop_map(|edits| {
        edits.into_iter().fold(valid.to_vec(), |mut bytes, (start, length, piece)| {
            let start = start.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length.unwrap_or(piece.len())), piece);
            bytes
        })
    });
    let result = TestRunner::new(config).run(&mutated, |bytes| {
        parse(&bytes);
        Ok(())
    });
    if let Err(proptest::test_runner::TestError::Fail(reason, bytes)) = &result {
        panic!("{reason} for {}", bytes.escape_ascii());
    }
    result.unwrap();
}

/// The corpus and libFuzzer's options are in `FUZZ_CORPUS` and `FUZZ_OPTIONS`.
#[cfg(fuzzing)]
fn guided(valid: &[&[u8]], parse: &dyn Fn(&[u8])) {
    use std::ffi::{CString, c_char, c_int};
    type Callback = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *const *const c_char, callback: Callback) -> c_int;
    }
    static mut PARSE: *const &dyn Fn(&[u8]) = std::ptr::null();
    extern "C" fn callback(bytes: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer passes a whole buffer, on the thread that set `PARSE`. A panic aborts, which it reports.
        unsafe { (*PARSE)(std::slice::from_raw_parts(bytes, length)) };
        0
    }
    let (corpus, options) = (std::env::var("FUZZ_CORPUS").unwrap(), std::env::var("FUZZ_OPTIONS").unwrap());
    valid.iter().for_each(|bytes| std::fs::write(Path::new(&corpus).join(Digest::of(bytes).hex()), bytes).unwrap());
    let words: Vec<_> =
        ["fuzz", &corpus].into_iter().chain(options.split_whitespace()).flat_map(CString::new).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: `parse` and the arguments outlive the call.
    unsafe {
        PARSE = (&raw const parse).cast();
        LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), callback);
    }
}

fn mutations(valid: &[&[u8]], parse: impl Fn(&[u8])) {
    #[cfg(fuzzing)]
    guided(valid, &parse);
    valid.iter().for_each(|valid| seeded(valid, &parse));
}

fn texts(valid: &[&str], parse: impl Fn(&str)) {
    mutations(&Vec::from_iter(valid.iter().map(|text| text.as_bytes())), |bytes| {
        parse(&String::from_utf8_lossy(bytes))
    });
}

#[test]
fn requirements_addresses_and_patterns() {
    let valid = [
        "a[b,c]>=1.2,<3 ; python_version >= '3.8' and extra == 'x'",
        "a @ git+https://me:pw@h.test/a.git@v1#subdirectory=b&egg=a",
        "./wheels/a_b-1.0+cu12-1-cp311-abi3-manylinux_2_17_x86_64.whl[gpu]",
        "a (>=1.*,) ; os_name=='posix'",
        "h.test:5000/a/b:1",
        "oci:a/b:tag",
        "git@h.test:a/b.git",
        "https://me:${A}@h.test:1/a%20b?c#d",
        "source:a/b",
        "a:arm64=1:2~3",
        r"$PATH ${X:-${CUDA}/a} ${base.HOME:+b} \$c",
        "a/**/[bc]*\n!a/b?",
    ];
    texts(&valid, |text| {
        text.parse::<python::Requirement>().map(|parsed| parsed.to_string()).ok();
        drop((python::Requirement::declared(text), python::FileName::parse(text), resolve::expand_any(text)));
        drop((text.parse::<image::Location>(), text.parse::<source::Remote>(), text.parse::<source::Place>()));
        drop((text.parse::<apt::Wanted>(), text.parse::<Digest>(), text::redact(text)));
        text.parse::<crate::platform::WebUrl>().map(|url| url.file_name()).ok();
        let Ok(patterns) = serde_json::from_value::<source::Patterns>(text.lines().collect()) else { return };
        for format in [Format::FIRST, Format::NEWEST] {
            patterns.matcher(format).map(|matcher| matcher.matches("a/b", false)).ok();
        }
    });
}

#[test]
fn ignore_files() {
    texts(&["# a\n**/*.env\n!a/[b-d]?/**\n/a/../b\\*\n**.log\n[^x]"], |text| {
        let Ok(rules) = source::Dockerignore::parse(text.lines()) else { return };
        for path in ["a", "a/b", "a/bc/d/e.env"].map(Path::new) {
            std::hint::black_box((rules.leaves_out(path), rules.reaches_into(path)));
        }
    });
}

#[test]
fn conda_files() {
    let hash = "0".repeat(64);
    let pixi = format!(
        "version: 6\nenvironments:\n  default:\n    channels:\n    - url: https://h.test/c/\n    packages:\n      linux-64:
      - conda: https://h.test/c/linux-64/a-1-0.conda\n      - pypi: https://h.test/b-1-py3-none-any.whl\npackages:
- conda: https://h.test/c/linux-64/a-1-0.conda\n  sha256: {hash}\n  depends:\n  - b >=1
- pypi: https://h.test/b-1-py3-none-any.whl\n  name: b\n  version: '1'\n  requires_dist:\n  - c>1 ; extra == 'd'\n"
    );
    let valid = [
        "channels: [a/label/b, nodefaults]\ndependencies:\n- a::b>=1,<2|3.*=c\n- pip:\n  - d\nvariables: {E: f}\n",
        &pixi,
        "https://h.test/c::a (>=1,<2)|3.* b_*[build_number='>1']",
        r#"{"info": {"base_url": "../a"}, "packages": {"a-1-0.tar.bz2": {"name": "a", "version": "1!2.0a", "build": "0",
        "build_number": 0}}, "v3": {"conda": {"a-2-0": {"name": "a", "version": "2", "build": "0", "build_number": 0}}}}"#,
    ];
    let folder = tempfile::tempdir().unwrap();
    texts(&valid, |text| {
        drop((text.parse::<conda::Spec>().map(|spec| spec.to_string()), text.parse::<conda::Channel>()));
        conda::read_any_repodata(text);
        for file in ["environment.yml", "pixi.lock"].map(|name| folder.path().join(name)) {
            std::fs::write(&file, text).unwrap();
            conda::Environment::read(&file, None, "linux-64").ok();
        }
    });
}

#[test]
fn projects_and_their_locks() {
    let hash = "0".repeat(64);
    let locks = [
        format!(
            "[[package]]\nname = 'a'\nversion = '1'\nsource = {{registry = 'https://h.test/s'}}
wheels = [{{url = 'https://h.test/a-1-py3-none-any.whl', hash = 'sha256:{hash}'}}]
[[package]]\nname = 'b'\nsource = {{git = 'https://h.test/b?tag=v1#00'}}"
        ),
        format!(
            "lock-version = '1.0'\nrequires-python = '>=3'\n[[packages]]\nname = 'a'\nmarker = \"('b' not in extras)\"
wheels = [{{path = 'a-1-py3-none-any.whl', hashes.sha256 = '{hash}'}}]\n[[packages]]\nname = 'c'\nvcs.url = 'git@h.test:c'"
        ),
        "[metadata]\n[[package]]\nname = 'a'\nversion = '1'\npython-versions = '^3.9 || ~2.7'
source = {type = 'git', url = 'https://h.test/a', reference = 'b'}\n[[package]]\nname = 'c'\nversion = '2'
groups = ['main']\nmarkers = {main = 'os_name == \"a\"'}"
            .into(),
        "[project]\nname = 'a'\ndependencies = ['b', 'a[c]']\noptional-dependencies.c = ['d']\n[tool.uv]
override-dependencies = [{package.name = 'b', dependencies = ['e']}]\nsources.b = {git = 'https://h.test/b', tag = 'v'}
[tool.poetry]\ndependencies.python = '^3.9'\ngroup.dev = {include-groups = ['dev'], dependencies.f = '>= 1 <2'}"
            .into(),
    ];
    let folder = tempfile::tempdir().unwrap();
    texts(&locks.each_ref().map(String::as_str), |text| python::project::parse_any(folder.path(), text));
}

#[test]
fn package_records_and_index_pages() {
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 12\n", "0".repeat(64));
    let valid = [
        "Package: a\nStatus: hold ok installed\nArchitecture: all\nSource: b (1)\nVersion: 1\nDescription: a\n b\n\n",
        "Name: a\nRequires-Dist: b ;\n extra == 'c'\nRequires-Python: >=3\n\nText",
        "deb [arch=amd64 signed-by=/a.gpg trusted=yes] http://h.test/debian a main b # c",
        "Types: deb\nURIs: http://h.test/a\nSuites: a b\nComponents: main\nSigned-By:\n .\n a\n",
        "<base href=a><a href='b.whl#sha256=0' data-requires-python='&gt;3' data-yanked>b</a>",
        r#"{"files": [{"filename": "a", "url": "b", "hashes": {"sha256": "0"}, "yanked": "c"}]}"#,
        &pointer,
    ];
    texts(&valid, |text| {
        drop((apt::installed(text, "amd64"), source::pointed_to(text.as_bytes())));
        python::Metadata::parse(text).requirements().for_each(drop);
        apt::parse_any(text);
        python::index::parse_any(text);
    });
}

#[test]
fn manifests_and_locks() {
    texts(&[include_str!("../images/llama2-70b.toml"), include_str!("../tests/fixtures/every-key.lock")], |text| {
        drop((text::parse_toml::<manifest::Sections>("a", text), lockfile::Embedded::parse(text)));
        drop(lockfile::AnyLock::parse("a", text).map(|lock| lock.recorded_blobs()));
        lockfile::Lock::parse("a", text)
            .map(|lock| (lock.to_toml(), crate::documents::order::budget::wheel_layers(&lock, true).is_ok()))
            .ok();
    });
}

#[test]
fn requests_to_the_proxy() {
    let valid: [&[u8]; 5] = [
        b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01h\x04test\0\0\x01\0\x01",
        br#"{"token": "a", "issued_at": "b"}"#,
        br#"{"objects": [{"actions": {"download": {"href": "a", "expires_at": "b", "header": {"c": "d"}}}}]}"#,
        b"POST http://h.test/a HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n2\r\nab\r\n0\r\n\r\n",
        b"GET /a HTTP/1.0\r\nRange: bytes=1-2\r\nContent-Encoding: gzip\r\nContent-Length: 1\r\n\r\na",
    ];
    mutations(&valid, |bytes| {
        crate::machine::sandbox::answer_name_query(bytes);
        for service in [crate::inputs::record::Service::Tokens, crate::inputs::record::Service::LargeFiles] {
            service.without_tokens("a", bytes);
        }
        let answer = |request, _| {
            let range = crate::inputs::record::Request::decode(request).ok().and_then(|request| request.range(9));
            assert!(range.is_none_or(|(first, length)| length == 0 || first + length <= 9));
        };
        drop(crate::platform::http::server::exchange(bytes, &answer));
    });
}

#[test]
fn bake_and_compose_files() {
    let hcl = r#"variable "TAG" { default = "1.2" }
function "name" {
  params = [x]
  result = format("%s-%03d", substr(upper(x), 0, 2), 7 % 4)
}
group "default" { targets = ["app"] }
target "base" { args = { A = TAG == "" ? null : "${element(split(".", TAG), 3)}" } }
target "app" {
  name = "app-${it}"
  matrix = { it = [for n in range(1, 3) : "v${n}"] }
  inherits = ["base"]
  tags = ["r.test/a:${name(it)}", regex_replace("a.b", "\\.", "-")]
  output = ["type=image,push=true"]
  ulimits = ["nofile=1:2"]
}"#;
    let json = r#"{"variable": {"A": {"default": 1}}, "target": {"default": {"tags": ["a:${A + 1}"]}}}"#;
    let compose = "x-b: &b {context: ., args: [A=1, B]}\nservices:\n  a:\n    image: ${I:-a}:${T+b}$$\n    \
                   build: {<<: *b, shm_size: 2gb, secrets: [s], x-bake: {platforms: [arm64]}}\nsecrets: {s: {file: f}}\n";
    texts(&[hcl, json, compose], |text| {
        for name in ["docker-bake.hcl", "docker-bake.json", "compose.yaml"] {
            let file = buildx::BakeFile { name: name.into(), text: text.into() };
            let selection = buildx::Definition::read(&[file], &Default::default()).and_then(|it| it.select(&[], &[]));
            for (name, target) in selection.iter().flat_map(|selection| &selection.targets) {
                buildx::Plan::of_bake(name, target).ok();
            }
        }
    });
}

#[test]
fn requirements_files_and_dockerfiles() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("input");
    let import = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        if let Ok(draft) = import::draft(Some(&file), folder.path(), None) {
            draft.to_toml().unwrap().parse::<toml::Table>().unwrap();
        }
        let text = String::from_utf8_lossy(bytes).into_owned();
        drop(resolve::with_base_values(&text, &image::Image::empty(image::Platform::HOST)));
        let input = dockerfile::Dockerfile { path: file.clone(), text, ignore: None };
        let mut any_image = |_: &_, platform| Ok(dockerfile::BaseImage::scratch(platform));
        let evaluated = dockerfile::evaluate(&input, &Default::default(), folder.path(), &mut any_image);
        for text in evaluated.and_then(|it| dockerfile::manifests(&it, &file)).unwrap_or_default().values() {
            text.parse::<toml::Table>().unwrap();
        }
    };
    let hash = "0".repeat(64);
    let requirements =
        format!("-i https://h.test/${{A}}\n--no-binary :all:\na==1 \\\n --hash=sha256:{hash} # b\n-f 'c d'\n");
    let dockerfile = r#"ARG A=1
FROM a:${A:-b} AS c
FROM c
ENV B="$A x" C=${D:+y}
RUN apt-get install -y a=1 && pip install -Ui https://h.test/s 'b>1' && git clone -b v https://h.test/r.git && cd r
RUN curl -o f https://h.test/f; useradd -u 5 me; a | b >c
RUN python3 <<END
a
END
RUN --mount=type=cache,target=/${A%.*} --mount=from=c,dst=${B//x/y} ["a"]
HEALTHCHECK --interval=1s CMD a
ONBUILD ADD https://h.test/a.git#b:c /
EXPOSE 1-3/udp
COPY --chown=me input ./
USER me
CMD ["a"]
"#;
    mutations(&[requirements.as_bytes(), dockerfile.as_bytes()], import);
}

/// The store is emptied now and then, or a long run would fill the disk.
fn in_a_store(valid: &[u8], parse: impl Fn(&Store, &[u8])) {
    let (folder, count) = (tempfile::tempdir().unwrap(), std::cell::Cell::new(0));
    let store = Store::open(folder.path()).unwrap();
    mutations(&[valid], |bytes| {
        parse(&store, bytes);
        if count.replace(count.get() + 1) % 200 == 0 {
            let aside = store.set_aside(std::time::SystemTime::now(), &Default::default()).unwrap();
            std::fs::remove_dir_all(aside).unwrap();
        }
    });
}

#[test]
fn layers() {
    let entries = [
        ("etc/passwd", Kind::File { size: 512 }),
        ("a", Kind::Symlink("../etc".into())),
        (&"b/".repeat(60), Kind::HardLink("a".into())),
    ];
    let mut tar: Vec<_> = entries.into_iter().flat_map(|(path, kind)| Entry::new(path, kind, 0o644).header()).collect();
    tar.splice(512..512, format!("{:<512}", "me:x:1:1::/home/me:/bin/sh\n").bytes());
    in_a_store(&tar, |store, bytes| {
        // With right checksums, or nothing would get past them.
        let mut bytes = bytes.to_vec();
        for block in bytes.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..262] == *b"ustar") {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            *block = *header.as_bytes();
        }
        let (blob, mut tree) = (store.put(bytes.as_slice()).unwrap(), Tree::default());
        tree.add_layers(
            store,
            &[Layer { blob, diff_id: blob.digest, compression: Compression::None, is_own: false }],
            1,
        )
        .ok();
        tree.read(store, "a/passwd").ok();
        source::unpack(store, store.open_blob(&blob.digest).unwrap(), "a").ok();
        tree.read(store, "etc/passwd").ok();
        crate::packages::accounts::Accounts::read(store, &tree).and_then(|accounts| accounts.identity("me:1")).ok();
    });
}

#[test]
fn wheels() {
    let mut zip = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut zip);
    let members = [
        ("a-1.dist-info/METADATA", "Name: a\nVersion: 1\n"),
        ("a-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"),
        ("a-1.dist-info/RECORD", "a/b.py,sha256=0,1\n"),
        ("a-1.dist-info/entry_points.txt", "[console_scripts]\na = a.b:c.d [e]\n"),
        ("a-1.data/scripts/b", "#!python\n"),
        ("a/b.py", &include_str!("fuzz.rs")[..600]),
    ];
    for (name, content) in members {
        let (mut entry, config) =
            archive.new_file(name).compression_method(rawzip::CompressionMethod::DEFLATE).start().unwrap();
        let mut writer = config.wrap(flate2::write::DeflateEncoder::new(&mut entry, flate2::Compression::default()));
        writer.write_all(content.as_bytes()).unwrap();
        let (encoder, descriptor) = writer.finish().unwrap();
        encoder.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    let lock = lockfile::Lock::parse("a", include_str!("../tests/fixtures/every-key.lock")).unwrap();
    let scheme = lock.pip.unwrap().python;
    in_a_store(&zip, |store, bytes| {
        let digest = store.put(bytes).unwrap().digest;
        // The CRCs would keep a mutation of these from their parser.
        python::launchers(&String::from_utf8_lossy(bytes), &scheme).ok();
        source::unpack(store, store.open_blob(&digest).unwrap(), "a").ok();
        let Ok(wheel) = python::Wheel::open(store, &digest) else { return };
        let layout = python::Outline::stored(store, &digest)
            .and_then(|it| python::Layout::new("a".parse().unwrap(), digest, it, &scheme, &Tree::default()));
        layout.and_then(|layout| layout.record([].into_iter())).ok();
        for member in wheel.members.values() {
            let entry = Entry::new(Path::new("a"), Kind::File { size: member.size }, 0o644);
            wheel.raw(member).and_then(|raw| LayerWriter::new(store)?.append_deflated(&entry, raw, member.crc)).ok();
        }
    });
}

#[test]
fn what_fuzzing_has_found() {
    for text in ["a ; extra == 'x' an\u{e9}d extra == 'y'", "a-", "a[b_]>=1"] {
        assert!(text.parse::<python::Requirement>().is_err(), "{text}");
    }
}
