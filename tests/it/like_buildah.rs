//! The same Dockerfiles built by mlimg and by buildah, whose images must have the same files and config.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::panic::AssertUnwindSafe;
use std::path::Path;

use serde_json::Value;

use crate::support::images::{Layout, busybox};
use crate::support::servers::Server;
use crate::support::wheels::noise;
use crate::support::{Project, has};

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/buildah/bin/buildah");

const HELPERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/podman5/lib/podman");

struct Pair(Project);

impl Pair {
    fn new() -> Option<Self> {
        let project = has(&[PROGRAM, "root", "busybox"]).then(Project::with_empty_store)?;
        busybox(&project).save();
        project.write("policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
        // It insists on netavark, though isolation by chroot never runs that.
        project.write(
            "containers.conf",
            "[network]\nnetwork_backend = 'netavark'\n[engine]\nhelper_binaries_dir = ['HELPERS']"
                .replace("HELPERS", HELPERS),
        );
        let script = "mkdir -p context/dir/inner context/dir/empty context/other; cd context; echo a >a.txt; echo b >b.txt
            echo tool >dir/tool; chmod 750 dir/tool; echo c >dir/inner/c.log; echo d >dir/inner/d.txt; chmod 700 dir/inner
            ln -s tool dir/link; echo o >other/o.txt; echo s >other/s.env; echo k >other/keep.env; chown 7:7 b.txt
            tar -czf data.tar.gz --owner 5 --group 6 dir; printf '**/*.env\n!other/keep.env\n' >.dockerignore";
        project.shell(script).ok();
        Some(Self(project))
    }

    fn buildah(&self, arguments: &str) -> crate::support::Outcome {
        let storage = r#"--root "$PWD/buildah" --runroot "$PWD/buildah-run" --storage-driver vfs"#;
        let (command, rest) = arguments.split_once(' ').unwrap();
        let policy = if ["build", "from"].contains(&command) { "--signature-policy policy.json" } else { "" };
        // It keeps cache mounts in TMPDIR.
        let variables = r#"TMPDIR="$PWD" CONTAINERS_CONF="$PWD/containers.conf""#;
        self.0.shell(&format!("{variables} '{PROGRAM}' {storage} {command} {policy} {rest}"))
    }

    /// A line for each file and setting. buildah unpacks both images.
    fn describe(&self, image: &str, config: &Value) -> BTreeMap<String, String> {
        let root = self.buildah(&format!("mount {}", self.buildah(&format!("from -q {image}")).ok())).ok();
        let mut all = BTreeMap::new();
        for entry in walkdir::WalkDir::new(&root).min_depth(1).into_iter().map(Result::unwrap) {
            let (path, status) = (entry.path().strip_prefix(&root).unwrap(), entry.path().symlink_metadata().unwrap());
            let content = match entry.file_type() {
                kind if kind.is_symlink() => format!("-> {:?}", entry.path().read_link().unwrap()),
                kind if kind.is_file() && status.len() < 9999 => {
                    String::from_utf8_lossy(&std::fs::read(entry.path()).unwrap()).into()
                }
                _ => String::new(),
            };
            if !Path::new("usr/share/mlimg/lock.toml").starts_with(path) {
                all.insert(
                    format!("/{}", path.display()),
                    format!("{:o} {}:{} {content}", status.mode(), status.uid(), status.gid()),
                );
            }
        }
        for key in "Env Cmd Entrypoint User WorkingDir Labels ExposedPorts Volumes StopSignal Healthcheck Shell OnBuild"
            .split(' ')
        {
            let mut value = config[key].clone();
            value
                .as_array_mut()
                .into_iter()
                .filter(|_| key == "Env")
                .for_each(|pairs| pairs.sort_by_key(Value::to_string));
            value.sort_all_objects();
            all.extend(
                (!["null", "[]", "{}", "\"\""].contains(&&*value.to_string())).then(|| (key.into(), value.to_string())),
            );
        }
        all
    }

    /// Returns whether the Dockerfile builds, on which they must agree too.
    fn compare(&self, body: &str, flags: &str) -> bool {
        let text = format!("{}\n", body.replace("BASE_IMAGE", &format!("oci:{}", self.0.path("base").display())));
        self.0.write("Dockerfile", &text);
        self.buildah("rm -a").ok();
        self.buildah("rmi -af").ok();
        let ours =
            self.0.shell(&format!("rm -rf out Dockerfile.lock; $MLIMG build -f Dockerfile context {flags} -o oci:out"));
        let options =
            "-q --isolation chroot --format docker --identity-label=false --ulimit nofile=1024 --ulimit nproc=4096";
        let theirs = self.buildah(&format!("build {options} {flags} -f Dockerfile -t theirs context"));
        assert_eq!(ours.code == 0, theirs.code == 0, "\n{text}\nmlimg: {}\nbuildah: {}", ours.stderr, theirs.stderr);
        if ours.code == 0 {
            let seen: Value = serde_json::from_str(&self.buildah("inspect --type image theirs").ok()).unwrap();
            let theirs = self.describe("theirs", &seen["Docker"]["config"]);
            let ours = self.describe("oci:out", &Layout::read(&self.0.path("out")).config["config"]);
            let keys = std::collections::BTreeSet::from_iter(ours.keys().chain(theirs.keys()));
            let differing = keys.into_iter().filter(|key| ours.get(*key) != theirs.get(*key));
            let lines = Vec::from_iter(
                differing.map(|key| format!("{key}\n  mlimg:   {:?}\n  buildah: {:?}", ours.get(key), theirs.get(key))),
            );
            assert!(lines.is_empty(), "\n{text}\n{}", lines.join("\n"));
        }

        ours.code == 0
    }
}

macro_rules! same {
    ($($name:ident: $flags:literal $body:literal)+) => {$(
        #[test]
        fn $name() {
            Pair::new().into_iter().for_each(|pair| assert!(pair.compare($body, $flags)));
        }
    )+};
}

same! {
    order_and_variables: "" r#"FROM BASE_IMAGE
RUN echo made >/a.txt; ls / >/tmp/before; echo "[$MODE]" >/tmp/mode
COPY a.txt /
ENV MODE=one PATH=/opt/bin:$PATH LIBPATH=$LIBPATH:/lib
ENV MODE=two OLD=$MODE QUOTED="a  b" SINGLE='$MODE' ESCAPED=\$MODE FALLBACK=${NONE:-x}${OF_BASE:+y}
ENV FIRST=${NONE:+a}$NONE SECOND=${NONE:-b}
ENV FIRST=${FIRST:-empty} SECOND=${SECOND:-empty}
ENV LEGACY some words
RUN cat /a.txt >/after; \
# A comment.

    env | grep -E '^(MODE|OLD|QUOTED|SINGLE|ESCAPED|FALLBACK|LEGACY|PATH|LIBPATH)=' | sort >>/after
LABEL a="b c" mode=$MODE"#

    arguments_have_scopes: "--build-arg GIVEN=yes --build-arg LOSES=given" r#"ARG FROM=BASE_IMAGE
ARG GLOBAL=g HIDDEN=h
FROM $FROM AS first
RUN echo "[$GLOBAL$GIVEN]" >/early
ARG GLOBAL
ARG GIVEN=no
ARG OWN=$GLOBAL-own
ARG TARGETARCH
ARG LOSES
ENV LOSES=env
RUN echo $GLOBAL $GIVEN $OWN $LOSES $TARGETARCH "[$HIDDEN]" >/late"#

    arguments_of_any_name: "--build-arg MODEL_KEY=v2 --build-arg HF_TOKEN=hf_madeUp0123456789madeUp --build-arg INDEX=https://me:pw@h.test/a" r#"FROM BASE_IMAGE
ARG MODEL_KEY=v1 PASSWORD=sesame-1234 HF_TOKEN INDEX SECRET_AUTH=""
RUN echo "$MODEL_KEY $PASSWORD $HF_TOKEN $INDEX [$SECRET_AUTH]" | sha256sum >/hash; echo $PASSWORD >/plain
COPY a.txt /models/$MODEL_KEY
ENV API_KEY=$PASSWORD
LABEL key=$MODEL_KEY"#

    times_across_steps: "" r#"FROM BASE_IMAGE AS tools
RUN echo 1 >/first; sleep 1
RUN echo 2 >/second
FROM BASE_IMAGE
RUN echo one >/in; cp /in /out; echo old >/stale; touch -d '2001-02-03 04:05:06' /dated; sleep 1
RUN echo two >/in; sleep 1
RUN touch /stale
COPY --from=tools /first /second /copied/
RUN for pair in 'in out' 'out in' 'stale in' 'out bin/busybox' 'dated out' 'copied/second copied/first'; do \
    set -- $pair; if [ /$1 -nt /$2 ]; then echo $1 is newer than $2; fi; done >/order; stat -c %Y /dated >>/order"#

    special_files: "" r#"FROM BASE_IMAGE AS maker
RUN mkdir -p /t/sticky; cd /t; mkfifo -m 640 pipe; echo a >file; ln file hard; ln -s absent dangling; chmod 1777 sticky; \
    echo b >setuid; chmod 6755 setuid; truncate -s 5000 holes; touch empty
FROM maker
COPY --from=maker /t /copied
RUN rm /t/file; mkfifo /t/file; stat -c '%n %F' /t/* >/kinds; stat -c '%n %F %h' /copied/pipe /copied/file >>/kinds"#

    shells_and_documents: "" r#"FROM BASE_IMAGE
RUN false; false | true
RUN ["touch", "/$no shell"]
ENV WHO=me
RUN <<EOF
echo "$WHO" >/lone
EOF
RUN cat <<ONE >/one && cat <<-'TWO' >/two
$WHO
ONE
	$WHO
	TWO
COPY <<'EOF' /literal
$WHO "quoted"
EOF
CMD serve $PORT
SHELL ["/bin/env", "FROM_SHELL=1", "/bin/sh", "-c"]
RUN echo $FROM_SHELL >/shell"#

    users_and_folders: "" r#"FROM BASE_IMAGE
RUN mkdir -m 777 /out
WORKDIR /srv
WORKDIR sub
RUN pwd >/out/pwd
USER app
RUN echo $(id -u) $(id -G) $HOME >/out/named
WORKDIR $OF_BASE
USER app:extra
RUN id -G >/out/group
USER 77:88
RUN id >/out/number
COPY a.txt ."#

    copies: "" r#"FROM BASE_IMAGE
COPY dir /whole
COPY a.txt b.txt /two/
COPY *.txt other /glob/
COPY b.txt /renamed
COPY --chown=app:extra dir/inner /owned/new/
COPY --chmod=640 dir/inner /owned/
RUN mkdir /unpacked
COPY --chown=12 a.txt /numbered
COPY --exclude=**/*.log dir /less
COPY --parents dir/inner/d.txt /parents/
COPY ["a.txt", "/with space/"]
COPY dir/tool /bin
COPY . /all
ADD --chmod=700 data.tar.gz /unpacked
COPY data.tar.gz /packed/"#

    stages_and_targets: "--target wanted" r#"FROM BASE_IMAGE AS builder
RUN mkdir -p /out/sub && echo built >/out/tool && chown -R app /out/sub && chmod 4711 /out/tool && touch /junk
FROM builder AS more
RUN ln -s tool /out/link
FROM scratch AS files
COPY a.txt /a
FROM BASE_IMAGE AS unused
RUN false
FROM BASE_IMAGE AS wanted
COPY --from=more /out /opt/
COPY --from=0 --chown=app:app /out/t* /own/
COPY --from=files /a /a
COPY --from=BASE_IMAGE /etc/passwd /passwd
FROM wanted
RUN false"#

    mounts: "" r#"FROM BASE_IMAGE AS tools
RUN mkdir /t; echo t >/t/t
FROM BASE_IMAGE
RUN mkdir /in /cache /scratch /t; echo hidden >/cache/old
RUN --mount=type=bind,source=dir,target=/in,rw --mount=type=cache,target=/cache,uid=1000 --mount=type=tmpfs,target=/scratch \
    --mount=from=tools,source=/t,target=/t ls /in /cache /t >/seen; stat -c %u /cache >>/seen; touch /in/x /cache/x /scratch/x
RUN --mount=type=secret,id=absent test ! -e /run/secrets/absent"#

    settings: "" r#"FROM BASE_IMAGE AS parent
CMD ["parent"]
ONBUILD RUN echo triggered >/triggered
ONBUILD COPY a.txt /
FROM parent
ENTRYPOINT ["run"]
EXPOSE 80 53/udp
VOLUME /tmp
STOPSIGNAL SIGINT
HEALTHCHECK --interval=1m30s --retries=2 CMD curl -f localhost
ONBUILD ENV LATER=1"#

    another_escape: "" "# escape=`\nfrom BASE_IMAGE\nENV A=dir `\n B=1\nrun env | grep ^[AB]= | sort `\n >/a"
}

#[test]
fn downloads() {
    let Some(pair) = Pair::new() else { return };
    let web = Server::folder(pair.0.path("context"));
    let lines = "FROM BASE_IMAGE\nADD URL/a.txt /a\nADD URL/data.tar.gz /folder/\nRUN wget -q -O /b URL/b.txt";
    assert!(pair.compare(&lines.replace("URL", &web.url), "--network host"));
}

/// What is in angle brackets is replaced by one of its choices.
const LINES: &[&str] = &[
    "ENV ‹A|B|C›=‹1|two|$A|${B:-none}|x${C:+$C}y|\"a b\"|$OF_BASE›",
    "ENV A=$B B=$A",
    "ARG ‹P|Q|API_TOKEN›=‹3|$A|${Q}z›",
    "LABEL ‹k|l›=\"‹v|$A|$P›\"",
    "WORKDIR ‹/w|/w/x|y|/tmp/z|$OF_BASE›",
    "USER ‹root|app|app:extra|root|33:44›",
    "RUN echo \"$A,$B,$C,$P,$Q,$API_TOKEN,$(pwd),$(id -u):$(id -g)\" >/tmp/seen-‹1|2|3|4|5|6›-$(id -u)",
    "RUN ls -A . /w >/tmp/listed-$(id -u) 2>&1; true",
    "RUN ‹rm -rf|chmod -R g+w|chown -R app|mkdir -p› ‹/w/x|/d|inner|/w/a.txt› || true",
    "RUN ‹ln -s /tmp|ln /etc/passwd|mv /d|touch› ‹/w/made|/e› || true",
    "‹COPY|ADD› ‹|--chown=app:app |--chown=5:6 |--chmod=751 ›‹a.txt|dir|dir/inner|*.txt|other|data.tar.gz› ‹./|/d/|/w/x/|sub/|/tmp/›",
    "COPY ‹a.txt|b.txt|dir/tool› ‹/f|g|/tmp›",
    "COPY --from=first ‹/etc/group|/tmp|/home› ‹/from/|./›",
    "‹CMD|ENTRYPOINT› ‹[\"a\", \"$A\"]|b $A|[]›",
    "EXPOSE ‹80|81/udp›",
    "STOPSIGNAL ‹SIGINT|9›",
];

#[test]
fn random_sequences() {
    let Some(pair) = Pair::new() else { return };
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (count, first) = (number("DOCKERFILES", 4), number("DOCKERFILE_SEED", 1));
    let builds = |seed: u64| {
        let mut bytes = noise(seed, 1024).into_iter().map(usize::from);
        let mut text = String::from("FROM BASE_IMAGE AS first\n");
        for position in 0..14 {
            let mut line = if position == 4 {
                "FROM ‹first|BASE_IMAGE›\nARG P Q API_TOKEN"
            } else {
                LINES[bytes.next().unwrap() % LINES.len()]
            }
            .to_owned();
            while let Some((before, (choices, after))) =
                line.split_once('‹').and_then(|(before, rest)| Some((before, rest.split_once('›')?)))
            {
                let choices: Vec<_> = choices.split('|').collect();
                line = [before, choices[bytes.next().unwrap() % choices.len()], after].concat();
            }
            // buildah does not apply --chown to an archive's members.
            if line.starts_with("ADD --chown") {
                line = line.replace("data.tar.gz", "dir");
            }
            // Nor --chmod to the folders that it creates.
            if line.contains("--chmod") {
                line = format!("{} /tmp/", line.rsplit_once(' ').unwrap().0);
            }
            // buildah hands a later stage the default of an ARG with its variables unexpanded.
            let is_for_later = line.contains("--from") || line.starts_with("ARG") && line.contains('$');
            text.extend((position >= 4 || !is_for_later).then_some(line + "\n"));
        }
        // A long run shows every difference, and not only its first.
        std::panic::catch_unwind(AssertUnwindSafe(|| pair.compare(&text, ""))).ok()
    };
    let outcomes = Vec::from_iter((first * 1000..first * 1000 + count).map(builds));
    let [built, differing] = [Some(true), None].map(|kind| outcomes.iter().filter(|it| **it == kind).count());
    assert_eq!(differing, 0, "of {count}");
    println!("{built} of {count} built alike, and both refused the others");
    assert!(built as u64 * 2 > count);
}
