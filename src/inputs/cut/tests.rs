//! Cutting, from responses that are made up.

use super::{Depth, Recorded, Run, carry, cut, served};
use crate::inputs::record::{Asked, Response};
use crate::platform::store::{Digest, Store};

fn with_store(test: impl FnOnce(&Store)) {
    let folder = tempfile::tempdir().unwrap();
    test(&Store::open(folder.path()).unwrap());
}

fn got(store: &Store, path: &str, body: &str) -> Response {
    let mut response = Response::empty(Asked::get(&format!("http://h.test/{path}")), 200);
    response.set_body(store.put(body.as_bytes()).unwrap());
    response.headers.extend(path.ends_with('/').then(|| ("content-type".into(), "text/html".into())));
    response
}

/// Each run is on the one before.
fn cut_all(store: &Store, runs: &[&[Response]], paths: &[String], depth: Depth) -> Vec<Recorded> {
    let shown = Recorded::default();
    let run = |position: usize| Run {
        below: position.checked_sub(1),
        command: "",
        shown: &shown,
        responses: Some(runs[position]),
        paths,
        depth,
    };
    cut(store, &Vec::from_iter((0..runs.len()).map(run)), &Recorded::default()).unwrap()
}

fn versions(recorded: &Recorded) -> Vec<String> {
    recorded.packages.iter().map(|package| format!("{} {}", package.name, package.version)).collect()
}

fn python(store: &Store, name: &str, fetched: &[u32]) -> Vec<Response> {
    let file = |version| format!("{name}-{version}-py3-none-any.whl");
    let links: String = (1..=4).map(|it| format!("<a href='/{}' data-requires-python='&gt;=3'>", file(it))).collect();
    let files = fetched.iter().map(|version| got(store, &file(*version), &file(*version)));
    files.chain([got(store, &format!("simple/{name}/"), &links)]).collect()
}

#[test]
fn a_rejected_candidate_is_kept_only_on_the_second_try_and_a_cut_page_cuts_to_itself() {
    with_store(|store| {
        let responses = python(store, "a", &[2, 3]);
        let installed = ["site/a-2.dist-info".to_owned()];
        let one = |responses: &[Response], depth| cut_all(store, &[responses], &installed, depth).remove(0);
        let least = one(&responses, Depth::Taken);
        assert_eq!((versions(&least), least.responses.len()), (vec!["a 2".to_owned()], 0));
        assert_eq!(versions(&one(&responses, Depth::LookedAt)), ["a 2", "a 3"]);
        assert_eq!(one(&responses, Depth::Whole).responses.len(), 1);
        assert_eq!(one(&served(&least), Depth::Taken), least);
    });
}

#[test]
fn a_deb_is_pinned_with_the_step_that_fetched_its_list() {
    with_store(|store| {
        let stanza = |name| {
            format!(
                "Package: {name}\nVersion: 1:1\nDepends: x,\n y\nFilename: pool/{name}+_1_all.deb\nDescription: long\n\n"
            )
        };
        let list = stanza("a") + &stanza("b");
        let hash = Digest::of(&list).hex();
        let release = format!("Origin: Debian\nValid-Until: soon\nSHA256:\n {hash} 1 main/binary-all/Packages.xz\n");
        let by_hash = format!("dists/s/main/binary-all/by-hash/SHA256/{hash}");
        let update = [got(store, "dists/s/Release", &release), got(store, &by_hash, &list)];
        let found = cut_all(store, &[&update, &[got(store, "pool/b%2b_1_all.deb", "b")]], &[], Depth::Taken);
        assert_eq!((versions(&found[0]), &found[1]), (vec!["b 1:1".to_owned()], &Recorded::default()));
        assert!(found[0].responses.is_empty() && found[0].packages[0].lasts());
        let pages: String = served(&found[0]).iter().filter_map(Response::page).collect();
        assert!(pages.contains("Depends: x, y\nFilename: pool/b+_1_all.deb\n"), "{pages}");
        assert!(!pages.contains("Valid-Until") && !pages.contains("long"), "{pages}");
    });
}

#[test]
fn only_a_package_whose_pin_does_not_fit_is_let_go() {
    with_store(|store| {
        let of = |version| {
            let responses = ["a", "b", "c"].map(|name| python(store, name, &[version])).concat();
            cut_all(store, &[&responses], &[], Depth::Taken).remove(0)
        };
        let (earlier, newest) = (of(1), of(4));
        let output = "Collecting c>=1\nERROR: Could not find a version that satisfies the requirement B[x]>=2 (from versions: 1)";
        assert_eq!(Vec::from_iter(earlier.complained_of(output)), ["b"]);
        assert_eq!(versions(&earlier.without_names(|name| name == "b")), ["a 1", "c 1"]);
        assert_eq!(versions(&newest.held_back(&earlier, |name| name == "b").unwrap()), ["a 1", "b 4", "c 1"]);
        assert!(newest.held_back(&earlier, |_| true).is_none());
    });
}

#[test]
fn a_token_that_only_an_index_has_stays_out() {
    with_store(|store| {
        let npm = |name: &str, tarball: &str| {
            let versions = serde_json::json!({"1": {"dist": {"tarball": tarball}}});
            let document = serde_json::json!({"name": name, "dist-tags": {"latest": "1"}, "versions": versions});
            let mut response = got(store, name, &document.to_string());
            response.headers.insert("content-type".into(), "application/json".into());
            response
        };
        let responses = [
            npm("a", "http://h.test/a/-/a-1.tgz"),
            npm("b", "http://h.test/madeUp/b/-/b-1.tgz"),
            got(store, "noarch/repodata.json", r#"{"packages.conda": {"c-1-0.conda": {"url": "/t/madeUp"}}}"#),
            got(store, "noarch/c-1-0.conda", "c"),
        ];
        let found = cut_all(store, &[&responses], &[], Depth::Taken).remove(0);
        assert_eq!(versions(&found), ["c 1-0", "a 1"]);
        assert!(!format!("{found:?}").contains("madeUp"));
    });
}

#[test]
fn nothing_that_grants_access_is_public() {
    let is_public = |path, content: &str| carry::is_public(path, content.as_bytes(), &["an-argument".into()]);
    assert!(is_public("install.sh", "curl https://me:${TOKEN}@h.test/a?token=$TOKEN_OF_THE_USER"));
    assert!(is_public("fetch.py", "https://me:{token}@h.test https://me:%s@h.test"));
    assert!(is_public("repo.key", "BEGIN PGP PUBLIC KEY BLOCK"));
    let private = [
        "BEGIN EC PRIVATE KEY",
        "https://me:pw@h.test",
        "https://me:p%40w@h.test",
        "https://me:pa$$w@h.test",
        "file:///wheels,https://me:pw@h.test",
        "https://me:%24pw%25@h.test",
        "DATABASE_URL=postgresql+psycopg://me:pw@db/app",
        "href=http://h.test/?a=1&amp;sig=0123456789abcdef",
        "an-argument",
    ];
    assert!(!private.iter().any(|content| is_public("file", content)));
    assert!(
        !["etc/shadow", "a/tls.key", "ssh_host_rsa_key", "root/.netrc", "https://h.test/.pgpass?v=1"]
            .iter()
            .any(|path| is_public(path, ""))
    );
}
