//! `mlimg init`

use crate::need;
use crate::support::images::{DEBIAN, Files};
use crate::support::servers::Server;
use crate::support::wheels::Wheel;
use crate::support::{Project, contains, git};

fn manifest(project: &Project) -> toml::Value {
    toml::from_str(&project.read("app.toml")).unwrap()
}

fn value(text: &str) -> toml::Value {
    text.parse().unwrap()
}

#[test]
fn a_user_with_no_subordinate_ids_goes_from_requirements_to_a_verified_image() {
    need!("root");
    let project = Project::new();
    Wheel::new("a", "1").save_in(&project, "own/wheels");
    project.write("own/requirements.txt", "--no-index\r\n-f wheels\r\nA\r\n");
    project.shell(&format!("cp -r '{}' own/base; chmod -R a+rX own", DEBIAN.folder.display())).ok();
    project.share_uv("own");
    let script = "$MLIMG init --from requirements.txt --base oci:base; $MLIMG build app.toml --verify; $MLIMG run -- python3 -c 'import a'";
    project.as_ordinary_user(false, script).exits(0).says(&["0 failed"]);
    let written = project.read("own/app.toml");
    project.mlimg("init own/app.toml").exits(2).says(&["exists already"]);
    assert_eq!(project.read("own/app.toml"), written);
}

#[test]
fn an_empty_manifest_locks_at_once() {
    let project = Project::new();
    project.mlimg(&format!("init --base oci:{}", DEBIAN.folder.display())).ok();
    project.mlimg("lock app.toml").exits(0).says(&["ml"]);
    project.write("Pipfile.lock", "{}");
    project.mlimg("init other.toml --from Pipfile.lock").exits(2).says(&["cannot be imported"]);
    project.mlimg("init requirements.txt").exits(2).says(&["--from"]);
}

#[test]
fn a_uv_project_keeps_its_locked_versions() {
    let project = Project::new();
    Wheel::new("a", "1").requires("b").requires("c; sys_platform == 'win32'").save(&project);
    ["b", "c", "tool"].iter().for_each(|name| Wheel::new(name, "1").save(&project));
    project.write(
        "pyproject.toml",
        "[project]\nname = 'p'\nversion = '1'\ndependencies = ['a']\n[dependency-groups]\ndev = ['tool']",
    );
    project.share_uv(".");
    project.shell("./uv lock --no-cache --no-index --find-links wheels").ok();
    Wheel::new("b", "2").save(&project);
    project.mlimg(&format!("init --from pyproject.toml --base oci:{}", DEBIAN.folder.display())).ok();
    project.write("app.toml", project.read("app.toml").replace("\n[pip]\n", "\n[pip]\nno-index = true\n"));
    project.mlimg("build app.toml").ok();
    project.inside("test -f /app/uv.lock");
    assert_eq!(project.inside("python3 -c 'import a, b; print(b.VERSION)'; ! python3 -c 'import c'"), "1");
}

#[test]
fn a_dockerfile_becomes_an_image_that_does_the_same() {
    need!("git");
    let project = Project::new();
    let first = git::commit(&project, "tool", "echo one >version");
    git::commit(&project, "tool", "echo two >version");
    project.write("web/data.tar.gz", Files::new().file("data", "fetched").gzip());
    let (web, repositories) = (Server::folder(project.path("web")), git::serve(&project, None));
    ["a", "b"].iter().for_each(|name| Wheel::new(name, "1").save(&project));
    project.write("requirements.txt", "a");
    project.write("app/main.py", "import a, b, os; print(os.environ['GREETING'], os.getuid(), os.getcwd())");
    project.write("app/secret", "");
    project.write(".dockerignore", "app/secret");
    let dockerfile = format!(
        r#"ARG BASE
FROM ${{BASE}} AS first
ARG REV
ENV GREETING="hello there" PATH=/opt/bin:$PATH
FROM first
WORKDIR /opt
COPY requirements.txt .
COPY wheels /wheels
RUN pip install --no-cache-dir --no-index -f /wheels -r requirements.txt 'b>=1' \
    # A comment inside.
    && git clone {}/tool && cd tool && git checkout $REV && cp version ../seen
RUN wget -q {}/data.tar.gz -P /tmp && tar xf /tmp/data.tar.gz && rm /tmp/data.tar.gz
RUN <<EOF
echo "$REV" >rev
EOF
RUN useradd -m -u 1234 me
COPY --chown=me:me app /app
USER me
ENTRYPOINT ["python3"]
CMD ["/app/main.py"]
"#,
        repositories.url, web.url
    );
    project.write("Dockerfile", dockerfile.replace('\n', "\r\n"));
    project.mlimg("init --from Dockerfile").exits(2).says(&["line 2", "--build-arg"]);
    let arguments = format!("--build-arg BASE=oci:{} --build-arg REV={first}", DEBIAN.folder.display());
    assert_eq!(project.mlimg(&format!("init --from Dockerfile -q {arguments}")).exits(0).stderr, "");
    project.mlimg("build app.toml --verify").ok();
    assert_eq!(project.mlimg("run").ok(), "hello there 1234 /opt");
    let look = "import os; os.system('cat seen rev data; echo; stat -c %U:%n /app/*')";
    assert_eq!(project.mlimg(&format!("run -- -c \"{look}\"")).ok(), format!("one\n{first}\nfetched\nme:/app/main.py"));
}

#[test]
fn what_a_dockerfile_says_is_carried_over_or_listed_by_line() {
    let project = Project::new();
    let dockerfile = r#"FROM golang AS builder
FROM nvcr.io/nvidia/pytorch:25.01-py3
ARG HF_TOKEN=s3cret JOBS=4
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -yq --no-install-recommends \
      git ccache=4.7 \
 && curl -fsSL https://get.example/install | sh \
 && rm -rf /var/lib/apt/lists/*
RUN python3 -m pip install -U torch==2.5 --index-url https://cuda.example/whl && pip3 install torch==2.6 --no-deps
COPY --from=builder /go/bin/x /bin/
COPY absent /a
VOLUME /data
RUN --mount=type=secret,id=a true
ENV OLD style value
EXPOSE 8000 53/udp
CMD serve --port $PORT
"#;
    project.write("Dockerfile", dockerfile);
    let notes = [
        "line 1: this stage is left out",
        "line 3: HF_TOKEN looks like a secret",
        "line 6: `curl` is left in a step",
        "line 8: pip's --no-deps",
        "line 9: the copy is left out, because of `--from=builder`",
        "line 10: `absent` is left out",
        "line 11: VOLUME is left out",
        "line 12: `--mount=type=secret,id=a` is left out",
        "on lines 4, 7",
    ];
    project.mlimg("init --from Dockerfile").exits(0).says(&notes).says(&["Wrote app.toml"]);
    contains(&project.read("app.toml"), &notes);
    let found = manifest(&project);
    assert_eq!(found["apt"], value("{packages = ['git', 'ccache=4.7']}"));
    assert_eq!(found["pip"]["packages"], value("['torch==2.6']"));
    let step =
        "{name = 'line-4', workdir = '/', run = 'curl -fsSL https://get.example/install | sh', env = {JOBS = '4'}}";
    assert_eq!(found["step"][0], value(step));
    let image =
        "{cmd = ['/bin/sh', '-c', 'serve --port $PORT'], ports = ['8000', '53/udp'], env = {OLD = 'style value'}}";
    assert_eq!(found["image"], value(image));
}

#[test]
fn add_tells_a_repository_from_a_file_on_a_host_with_git_in_its_name() {
    let project = Project::new();
    let dockerfile = "FROM debian
ADD https://raw.github.example/a/main/tool.py /opt/
ADD https://code.example/a.git#v1:docs /docs
ADD git@code.example:team/b /b
";
    project.write("Dockerfile", dockerfile);
    project.mlimg("init --from Dockerfile").exits(0);
    let found = manifest(&project);
    assert_eq!(found["source"]["tool"], value("{url = 'https://raw.github.example/a/main/tool.py', unpack = false}"));
    assert_eq!(found["source"]["repository"], value("{git = 'https://code.example/a.git', rev = 'v1'}"));
    assert_eq!(found["source"]["repository-2"], value("{git = 'git@code.example:team/b'}"));
    assert_eq!(found["copy"][0], value("{from = 'source:tool', to = '/opt/tool.py', late = true}"));
    assert_eq!(found["copy"][1], value("{from = 'source:repository/docs', to = '/docs', late = true}"));
}
