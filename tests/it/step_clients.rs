//! Real programs that know of no proxy, or that look at the clock, in a recorded step.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::servers::{Response, Server, give_names, web};
use crate::support::{Project, debs, sha256};

static BASE: LazyLock<PathBuf> = LazyLock::new(|| {
    let (project, folder) = (Project::new(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("clients"));
    let packages = "'sudo', 'curl', 'gnupg', 'dnf', 'git', 'git-lfs', 'default-jre-headless', 'ca-certificates'";
    project.manifest(&DEBIAN.folder, &format!("[apt]\npackages = [{packages}]"));
    project.shell(&format!("rm -rf '{0}'; $MLIMG build app.toml -o 'oci:{0}'", folder.display())).ok();
    folder
});

fn dockerfile(project: &Project, body: &str) {
    project.write("Dockerfile", format!("FROM oci:{}\n{body}", BASE.display()));
}

#[test]
fn sudo_su_java_dirmngr_and_dnf_need_no_variable() {
    need!("gpg", "dpkg-scanpackages", "createrepo_c");
    let project = Project::new();
    debs::deb(&project, "small", "1", "", "true", "");
    debs::publish(&project);
    project.shell("mkdir web; cp key.asc web; echo got >web/file; createrepo_c -q web").ok();
    project
        .shell("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=company -keyout key -out company.crt 2>/dev/null")
        .ok();
    let root = project.path("web");
    let _web = web(&project, move |request| match request.path.starts_with("/pks/") {
        true => Response::file(&root.join("key.asc"), request),
        false => Response::file(&root.join(&request.path[1..]), request),
    });
    let fingerprint =
        project.shell("gpg --homedir gnupg --with-colons --show-keys key.asc | awk -F: '/^fpr/ {print $10}'").ok();
    dockerfile(
        &project,
        &format!(
            r#"RUN useradd -m app && echo 'app ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/app && su - app -c 'curl -fsS https://web.test/file >su'
RUN env -i /usr/bin/keytool -printcrl -file https://web.test/file 2>&1 | head -n1 >/java
RUN export GNUPGHOME=/tmp/g; mkdir -m 700 /tmp/g; gpg --keyserver hkp://web.test:80 --recv-keys {fingerprint} \
    && gpg --fetch-keys https://web.test/key.asc && gpg -k | grep -c tests >/keys; gpgconf --kill all; rm -r /tmp/g
RUN env -i /usr/bin/dnf --releasever 1 --setopt cachedir=/tmp/dnf --repofrompath own,https://web.test makecache && rm -rf /tmp/dnf /var/lib/dnf /root/.rpmdb
COPY company.crt /usr/local/share/ca-certificates/
RUN cat /usr/local/share/ca-certificates/company.crt >>/etc/ssl/certs/ca-certificates.crt && env -i /usr/bin/curl -fsS https://web.test/file >/after
USER app
RUN sudo curl -fsS https://web.test/file -o /sudo"#
        ),
    );
    project.mlimg("build Dockerfile").ok();
    assert_eq!(project.inside("cat /home/app/su /sudo /after /keys"), "got\ngot\ngot\n1");
    // It has fetched the file, which is no list of revoked certificates.
    assert!(project.inside("cat /java").contains("CRLException"), "{}", project.inside("cat /java"));
    let bundle = "/etc/ssl/certs/ca-certificates.crt";
    let of_base = project.mlimg(&format!("run oci:{} -- cat {bundle}", BASE.display())).ok();
    assert_eq!(project.inside(&format!("cat {bundle}")), format!("{of_base}\n{}", project.read("company.crt").trim()));
    assert_eq!(project.inside("find /usr/lib/jvm /etc/java* -name jssecacerts"), "");
}

#[test]
#[ignore = "scripts/long-tests runs it"]
fn a_recording_outlives_its_repositorys_key_and_the_links_of_git_lfs() {
    need!("gpg", "dpkg-scanpackages", "git-lfs");
    let project = Project::new();
    LazyLock::force(&BASE);
    debs::deb(&project, "small", "1", "", "echo deb >deb", "");
    let (oid, repository) = (sha256(b"weights"), Server::folder(project.path("repo")));
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 7\n");
    project.write("pointer", pointer);
    let large_files = Server::start(move |request| {
        let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(10);
        let download = json!({"href": "https://lfs.test/object", "expires_at": soon.to_string()});
        let batch: Value = json!({"objects": [{"oid": oid, "size": 7, "actions": {"download": download}}]});
        match request.path.ends_with("/batch") {
            true => Response::new(200, batch.to_string()).with("Content-Type", "application/vnd.git-lfs+json"),
            false => Response::new(200, "weights"),
        }
    });
    give_names(&project, &[("apt", &repository), ("lfs", &large_files)]);
    let steps = r#"COPY key.asc pointer /
RUN rm -f /etc/apt/sources.list.d/*; echo 'deb [signed-by=/key.asc] https://apt.test ./' >/etc/apt/sources.list \
    && apt-get update -o APT::Update::Error-Mode=any && apt-get install -y small
RUN git init -q /tmp/r && git -C /tmp/r -c lfs.url=https://lfs.test lfs smudge </pointer >/weights && rm -r /tmp/r"#;
    dockerfile(&project, steps);
    let lifetime = std::time::Duration::from_secs(45);
    let key = format!("--quick-generate-key tests ed25519 sign seconds={}", lifetime.as_secs());
    project.shell(&format!("mkdir -m 700 gnupg; gpg --homedir gnupg -q --batch --passphrase '' {key}; gpg --homedir gnupg -a --export >key.asc")).ok();
    let expiry = std::time::Instant::now() + lifetime;
    debs::publish(&project);
    let digest = project.mlimg("build Dockerfile").ok();
    std::thread::sleep(expiry.saturating_duration_since(std::time::Instant::now()).max(lifetime / 8) + lifetime / 20);
    assert_eq!(project.mlimg("build Dockerfile.lock --check --offline").ok(), digest);
    assert_eq!(project.inside("cat /deb /weights"), "deb\nweights");
}
