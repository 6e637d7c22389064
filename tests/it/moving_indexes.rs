//! Real clients, locked against servers that then move on. The lock alone gives the same digest.
//!
//! `scripts/long-tests` runs the tests that are ignored, whose bases take minutes to make.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::need;

use crate::support::images::DEBIAN;
use crate::support::servers::{Response, Server, web};
use crate::support::upstream::{self, APT_SOURCE, Upstream, build_in_a_clone};
use crate::support::wheels::{Wheel, noise};
use crate::support::{Project, contains, git, sha256};

fn with_base(rest: &str) -> Project {
    let project = Project::new();
    project.manifest(&DEBIAN.folder, rest);
    project.mlimg("build app.toml -o oci:base").ok();
    project
}

/// Returns the digest. Each step must repeat by itself, and do with the least of its indexes.
#[track_caller]
fn build(project: &Project, body: &str) -> String {
    project.write("Dockerfile", format!("FROM oci:{}\n{body}", project.path("base").display()));
    let built = project.mlimg("build Dockerfile").exits(0);
    // dnf's history has the times of its transactions, and is carried.
    let is_bad = |line: &&str| {
        line.contains("needs more")
            || (line.contains(" differ") && !line.ends_with("wrote: /var/lib/dnf/history.sqlite"))
    };
    assert_eq!(Vec::from_iter(built.stderr.lines().filter(is_bad)), [""; 0]);
    built.stdout
}

fn conda_packages(project: &Project, version: &str) {
    let list = project.path("channel/noarch/repodata.json");
    let mut all: Value = serde_json::from_slice(&std::fs::read(&list).unwrap_or_default()).unwrap_or_default();
    for (name, depends) in [("c", json!(["d"])), ("d", json!([])), ("unused", json!([]))] {
        let mut record = json!({"name": name, "version": version, "build": "0", "build_number": 0, "depends": depends});
        project.write("c/info/index.json", record.to_string());
        project.write("c/info/files", format!("share/{name}"));
        project.write(&format!("c/share/{name}"), version);
        let file = format!("{name}-{version}-0.tar.bz2");
        project.shell(&format!("mkdir -p channel/noarch; tar -cjf channel/noarch/{file} -C c info share/{name}")).ok();
        let bytes = std::fs::read(project.path("channel/noarch").join(&file)).unwrap();
        record["subdir"] = "noarch".into();
        record["sha256"] = sha256(&bytes).into();
        record["size"] = bytes.len().into();
        all["packages"][file] = record;
    }
    std::fs::write(list, all.to_string()).unwrap();
}

#[test]
fn curl_git_apt_pip_uv_micromamba_and_npm() {
    need!("git", "gpg", "dpkg-scanpackages", "micromamba");
    let mut project = with_base("[apt]\npackages = ['curl', 'wget', 'git', 'npm', 'python3-venv']");
    let _upstream = Upstream::start(&project);
    let release = |project: &Project, version: &str| {
        git::commit(project, "tool", &format!("seq 500 >long; echo {version} | tee -a long >version"));
        project.shell(&format!("git -C git/tool -c user.name=t -c user.email=t@example.com tag -am a v{version}")).ok();
        upstream::wheels(project, "a b", version);
        upstream::debs(project, "small unused", version);
        conda_packages(project, version);
        upstream::npm(project, "m", &format!("{version}.0.0"), &json!({}));
        upstream::npm(project, "n", &format!("{version}.0.0"), &json!({"m": "*"}));
        project.write("web/script", version);
    };
    git::commit(&project, "tool", "seq 500 >long");
    release(&project, "1");
    project.write("web/large", noise(1, 3 << 20));
    project.share_uv("web");
    project.shell(r#"cp "$(command -v micromamba)" web"#).ok();
    let digest = build(
        &project,
        &format!(
            r#"WORKDIR /w
RUN curl -fsSO https://web.test/large && curl -fsSr 1-4 https://web.test/large >part && wget -q https://web.test/uv https://web.test/micromamba https://web.test/script
RUN git clone https://git.test/tool && git -c protocol.version=0 clone --depth 1 https://git.test/tool shallow
COPY key.asc /
RUN {APT_SOURCE}; apt-get update
RUN apt-get install -y small && apt-get purge -y unused
RUN python3 -m venv env && env/bin/pip install -i https://web.test/simple a && env/bin/python -c 'import a, json.tool'
RUN chmod +x uv micromamba && ./uv pip install -p env --compile-bytecode -i https://web.test/simple b
RUN ./micromamba create -yp /w/conda --override-channels -c https://conda.test c
RUN npm install --registry https://web.test/npm/ n"#
        ),
    );
    let look = "env/bin/python -c 'import a, b'; git -C tool fsck; git -C tool status -s; git -C shallow describe
        cat script tool/version /small conda/share/c; ls node_modules; wc -c <part";
    assert_eq!(project.inside(look), "v1\n11\n1\n1m\nn\n4");
    assert_eq!(project.mlimg("inspect --why small").ok(), "the apt lists of the step 5-run -> small 1");

    release(&project, "2");
    // The server now packs the same objects otherwise, and has another tag for the locked commit.
    project.shell("cd git/tool; git -c user.name=t -c user.email=t@example.com tag -am a later v1^{}; git -c pack.compression=1 repack -qadF --depth=0").ok();
    project.shell("rm -r web/simple repo/dists channel/*/repodata.json web/npm/*/all.json").ok();
    assert_eq!(build_in_a_clone(&mut project, "key.asc").ok(), digest);
}

#[test]
fn a_new_deb_moves_no_other_and_one_that_has_left_its_pool_comes_from_the_snapshot() {
    need!("gpg", "dpkg-scanpackages");
    let mut project = Project::new();
    project.variables.push(("ORIGIN", "Debian".into()));
    let _upstream = Upstream::start(&project);
    let install = |names: &str| {
        let steps = format!("COPY key.asc /\nRUN {APT_SOURCE}; apt-get update\nRUN apt-get install -y {names}");
        project.write("Dockerfile", format!("FROM oci:{}\n{steps}", DEBIAN.folder.display()));
    };
    upstream::debs(&project, "one two three", "1");
    install("one two");
    project.mlimg("lock Dockerfile").ok();
    upstream::debs(&project, "one two three", "2");
    install("one two three");
    assert_eq!(project.mlimg("lock Dockerfile").ok(), "+ apt three 2");
    assert_eq!(project.mlimg("lock Dockerfile --upgrade two").ok(), "~ apt two 1 -> 2");
    let digest = project.mlimg("build Dockerfile --locked").ok();
    assert_eq!(project.inside("cat /one /two /three"), "1\n2\n2");

    project.shell("mkdir snapshot; mv repo/one_1_all.deb snapshot").ok();
    let root = project.path("snapshot");
    let snapshot =
        Server::start(move |request| Response::file(&root.join(request.path.rsplit('/').next().unwrap()), request));
    project
        .write("settings.toml", format!("{}[snapshots]\ndebian = '{}'", project.read("settings.toml"), snapshot.url));
    assert_eq!(build_in_a_clone(&mut project, "key.asc").ok(), digest);
    assert_eq!(snapshot.requests().len(), 1);
}

/// Only the proxy's own release files may do without a good signature.
fn a_forged_list_is_refused(project: &Project, steps: &str) {
    project.shell("mkdir -p web; cp -r repo web/forged; sed -i 's/^Components: main/& other/' web/forged/dists/test/InRelease").ok();
    let source = "echo 'deb [signed-by=/key.asc] https://web.test/forged test main' >>/etc/apt/sources.list";
    project.write("more", source);
    let dockerfile = project.read("Dockerfile").replace(steps, &format!("COPY more /\n{steps}"));
    project.write("Dockerfile", dockerfile);
    let refused = project.mlimg("lock Dockerfile").exits(1);
    contains(&refused.stderr, &["https://web.test/forged test InRelease", "not signed"]);
}

fn with_apt(mut project: Project) {
    let _upstream = Upstream::start(&project);
    upstream::debs(&project, "small", "1");
    let steps = format!("RUN {APT_SOURCE}; [ ! -f /more ] || . /more; apt-get update && apt-get install -y small");
    let digest = build(&project, &format!("COPY key.asc /\n{steps}"));
    upstream::debs(&project, "small", "2");
    assert_eq!(build_in_a_clone(&mut project, "key.asc").ok(), digest);
    a_forged_list_is_refused(&project, &steps);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn apt_2_with_gpgv() {
    with_apt(with_base(""));
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn apt_3_with_sqv() {
    let project = Project::new();
    project.write("app.toml", "base = { bootstrap = true, suite = 'trixie' }");
    project.mlimg("build app.toml -o oci:base").ok();
    contains(&project.inside("apt --version; ls /usr/bin/sqv; test ! -e /usr/bin/gpgv"), &["apt 3."]);
    with_apt(project);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn dnf() {
    const RPM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/rpm/bin");
    const GPG: &str = "export GNUPGHOME=$PWD/gnupg; trap 'gpgconf --kill all' EXIT";
    need!("createrepo_c", "gpg");
    let mut project = with_base("[apt]\npackages = ['dnf', 'rpm', 'ca-certificates']");
    let _upstream = Upstream::start(&project);
    let release = |project: &Project, version: &str| {
        for (name, more) in [("tool", "Requires: part\n"), ("part", ""), ("unused", "")] {
            let head = format!(
                "Name: {name}\nVersion: {version}\nRelease: 1\nSummary: a\nLicense: MIT\nBuildArch: noarch\n{more}"
            );
            let body = format!(
                "%description\n%install\nmkdir -p %{{buildroot}}/opt; echo {version} >%{{buildroot}}/opt/{name}\n%files\n/opt/{name}\n"
            );
            project.write("a.spec", head + &body);

            project
                .shell(&format!(
                    r#"PATH={RPM}:$PATH rpmbuild --quiet -bb -D "_topdir $PWD/top" -D '%_rpmformat 4' a.spec"#
                ))
                .ok();
        }
        let sign = format!(
            r#"{RPM}/rpmsign --addsign -D "__gpg $(command -v gpg)" -D "_gpg_name rpm@example.test" top/RPMS/*/*.rpm"#
        );
        project.shell(&format!("{GPG}; {sign}; mv top/RPMS/*/*.rpm web/rpm; createrepo_c -q web/rpm")).ok();
    };
    let key = "gpg --batch --passphrase '' --quick-gen-key rpm@example.test rsa2048 sign; gpg -a --export >web/rpm/key";
    project.shell(&format!("{GPG}; mkdir -p web/rpm; mkdir -m 700 gnupg; {key}")).ok();
    release(&project, "1");
    let install =
        "RUN dnf install -y --releasever 1 --repofrompath own,https://web.test/rpm --setopt own.gpgcheck=1 tool";
    project.write("Unsigned", format!("FROM oci:base\n{install}"));
    project.mlimg("build Unsigned --no-lock").exits(1).says(&["do not have any GPG public keys"]);
    let digest = build(&project, &format!("{install} --setopt own.gpgkey=https://web.test/rpm/key"));
    project.mlimg("bundle Dockerfile.lock -o app.bundle").ok();
    let count = "python3 -c 'import rpm; print(len(list(rpm.ts().dbMatch())))'";
    assert_eq!(project.inside(&format!("cat /opt/tool /opt/part; {count}")), "1\n1\n3", "the key counts as a package");
    release(&project, "2");
    assert_eq!(build_in_a_clone(&mut project, "").ok(), digest);
    project.empty_the_store();
    assert_eq!(project.mlimg("build --bundle app.bundle --offline").ok(), digest);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn conda() {
    let mut project = with_base("[conda]\npackages = ['conda']");
    let _upstream = Upstream::start(&project);
    conda_packages(&project, "1");
    let digest = build(&project, "RUN conda create -yp /env --override-channels -c https://conda.test c");
    conda_packages(&project, "2");
    assert_eq!(build_in_a_clone(&mut project, "").ok(), digest);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn poetry_and_a_candidate_that_pip_rejects() {
    let mut project = with_base("[apt]\npackages = ['python3-venv']\n[pip]\npackages = ['poetry']");
    let upstream = Upstream::start(&project);
    upstream::wheels(&project, "a b", "1");
    upstream::wheel(&project, &Wheel::new("b", "2").requires("a>=9"));
    let source = "[[tool.poetry.source]]\nname = 'own'\nurl = 'https://web.test/simple'";
    let keys =
        format!("[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = '^3.9'\na = '*'\n{source}");
    project.write("pyproject.toml", keys);
    let steps = "WORKDIR /app\nCOPY pyproject.toml .\nRUN POETRY_VIRTUALENVS_IN_PROJECT=1 poetry install\n\
                 RUN python3 -m venv /env && /env/bin/pip install -i https://web.test/simple b";
    let digest = build(&project, steps);
    upstream::wheels(&project, "a b", "3");
    upstream.web.requests();
    assert_eq!(build_in_a_clone(&mut project, "pyproject.toml").ok(), digest);
    let mut asked: Vec<_> = upstream.web.requests().into_iter().map(|request| request.path).collect();
    asked.sort();
    assert_eq!(asked, ["/files/a-1-py3-none-any.whl", "/files/b-1-py3-none-any.whl"]);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn the_hubs_client() {
    let mut project = with_base("[pip]\npackages = ['huggingface-hub']");
    let head = Arc::new(AtomicUsize::new(1));
    let shared = head.clone();
    let _hub = web(&project, move |request| {
        let named = (1..=2).find(|number: &usize| request.path.contains(&number.to_string().repeat(40)));
        let number = named.unwrap_or(shared.load(Ordering::Relaxed));
        let (commit, weights) = (number.to_string().repeat(40), noise(number as u64, 1 << 20));
        let file =
            json!({"type": "file", "path": "weights", "rfilename": "weights", "size": weights.len(), "oid": "0"});
        let reply = match request.path.split('/').nth(5) {
            _ if !request.path.starts_with("/api/") => Response::new(200, &*weights).with("ETag", sha256(&weights)),
            Some("tree") => Response::new(200, json!([file]).to_string()),
            _ => Response::new(200, json!({"id": "org/tiny", "sha": commit, "siblings": [file]}).to_string()),
        };
        reply.with("X-Repo-Commit", commit)
    });
    let one_file = "python3 -c \"import huggingface_hub as hub; hub.hf_hub_download('org/tiny', 'weights')\"";
    let digest = build(
        &project,
        &format!("ENV HF_ENDPOINT=https://web.test\nRUN hf download org/tiny --local-dir /model\nRUN {one_file}"),
    );
    head.store(2, Ordering::Relaxed);
    assert_eq!(build_in_a_clone(&mut project, "").ok(), digest);
    project.mlimg("lock Dockerfile --upgrade tiny").exits(0).says(&["~ model org/tiny 111111111111 -> 222222222222"]);
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn the_machines_id_and_javas_trust_store_repeat() {
    let project = with_base("");
    project.shell("cp /etc/apt/sources.list.d/debian.sources .").ok();
    build(
        &project,
        "COPY debian.sources /etc/apt/sources.list.d/\nRUN apt-get update && apt-get install -y --no-install-recommends dbus systemd default-jre-headless && rm -rf /var/lib/apt/lists/*",
    );
    contains(&project.inside("dbus-uuidgen --get; keytool -list -cacerts -storepass changeit"), &["trustedCertEntry"]);
}
