//! `--on kubernetes`, on the real cluster that `cluster.rs` has too.

use serde_json::{Value, json};

use crate::need;
use crate::support::images::{self, DEBIAN, OWN_IMAGE};
use crate::support::wheels::Wheel;
use crate::support::{Project, contains, git};

const DOCKERFILE: &str = r#"FROM 127.0.0.1:5000/base
ARG NAME
COPY code /
RUN --mount=type=secret,id=token grep -q made-up /run/secrets/token && echo "first-step-of-$NAME" | tee /name
RUN echo "waiting-in-$NAME"; until wget -qO- "http://web.test/$NAME"; do sleep 1; done
"#;

const SCRIPT: &str = r#"
registry=127.0.0.1:5000
left() { kubectl get jobs,pods,secrets --output name; }
until_there() { for _ in $(seq 900); do if grep -q "$1" "$2"; then return; fi; sleep 0.2; done; cat "$2" >&2; false; }
attempt() { name=$1; shift; code=0; "$@" >$name 2>&1 || code=$?; echo "exit $code" >>$name; }
python3 -m http.server --bind 127.0.0.1 --directory web 8000 >/dev/null 2>&1 &
$MLIMG push oci:own $registry/mlimg --no-attestations
$MLIMG push oci:small $registry/base --no-attestations
# The registry is on the node's loopback address.
echo 'spec: {template: {spec: {hostNetwork: true}}}' >patch.yml
on="--on kubernetes --job-image $registry/mlimg --job-patch patch.yml"

touch bake
attempt bake $MLIMG buildx bake $on --resources memory=1Gi --nodes pool=test --push --metadata-file remote.json &
baking=$!
until_there waiting-in-b bake
until_there 'Built\|Pushed' bake
kubectl get jobs,pods --output json >specs
pod=$(sed -n 's/^Building b .* in the pod //p' bake)
kubectl logs $pod >log
kubectl delete pod $pod
touch web/b
wait $baking
left >left
MLIMG_CACHE_DIR=$PWD/other-store $MLIMG buildx bake --push --set '*.cache-to=' --metadata-file local.json

$MLIMG build app.toml >digest
attempt manifest $MLIMG build app.toml $on --cache $registry/cache --verify --push $registry/app:1 --quiet
sed "s/^imports.*/commands = ['false']/" app.toml >unfit.toml; $MLIMG lock unfit.toml
attempt unfit $MLIMG build unfit.toml $on --cache $registry/cache --verify --push $registry/app:1
$MLIMG diff app.lock $registry/app:1
attempt failing $MLIMG build Failing --no-lock $on --cache $registry/cache
left >>left

rm web/b; touch interrupted
$MLIMG buildx bake b --no-cache $on >interrupted 2>&1 &
until_there waiting-in-b interrupted
kill -KILL $!
for _ in $(seq 60); do [ -n "$(left)" ] || break; sleep 1; done; left >>left

kubectl create secret docker-registry registry-login --docker-server $registry --docker-username a --docker-password b
sed "s/registry.example/$registry/; s|https://git.example|http://127.0.0.1:8000|; s/^spec:/&\n  hostNetwork: true/" pod.yaml | kubectl create -f -
kubectl wait pod/mlimg-build --for 'jsonpath={.status.phase}=Succeeded' --timeout 180s || kubectl logs mlimg-build >&2
$MLIMG run $registry/app -- cat /made >of-pod
"#;

#[test]
#[ignore = "scripts/long-tests runs it"]
fn jobs_give_the_local_digests_go_on_after_a_kill_and_leave_nothing() {
    need!(
        "root",
        "docker-registry",
        "etcd",
        "kube-apiserver",
        "kubelet",
        "kubectl",
        "containerd",
        "ip",
        "/usr/lib/cni/ptp"
    );
    let mut project = Project::new();
    images::busybox(&project).save();
    project.variables.push(("TOKEN", "made-up-0123456789".into()));
    project.write("settings.toml", "mirrors.'http://web.test' = 'http://127.0.0.1:8000'");
    let target = |name| {
        let cache = "type=registry,ref=127.0.0.1:5000/cache,mode=max";
        let tags = [format!("127.0.0.1:5000/{name}")];
        json!({"context": "app", "args": {"NAME": name}, "tags": tags, "cache-to": [cache], "secret": ["id=token,env=TOKEN"]})
    };
    let file = json!({"group": {"default": {"targets": ["a", "b"]}}, "target": {"a": target("a"), "b": target("b")}});
    let files = [("app/Dockerfile", DOCKERFILE), ("app/code", "code"), ("web/a", ""), ("script.sh", SCRIPT)];
    files.into_iter().for_each(|(name, text)| project.write(name, text));
    project.write("docker-bake.json", file.to_string());
    project.write("Failing", "FROM oci:small\nRUN echo the-cause-$((1 + 1)); false");
    project.write("pod.yaml", include_str!("../../examples/kubernetes/pod.yaml"));
    git::commit(&project, "app", r"printf 'FROM 127.0.0.1:5000/base\nRUN echo in-a-pod >/made' >Dockerfile");
    Wheel::new("a", "1").save(&project);
    project.pip(&DEBIAN.folder, "packages = ['a']\n[[copy]]\nfrom = 'app'\nto = '/app'\n[verify]\nimports = ['a']");

    let cluster = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/support/cluster.sh");
    let isolated = "unshare --mount --net --pid --fork --kill-child --mount-proc";
    let setup = format!(
        "mv base small; ln -s '{}' base; ln -s '{}' own; git clone -q --bare git/app web/app.git; git -C web/app.git update-server-info",
        DEBIAN.folder.display(),
        OWN_IMAGE.display()
    );
    project.shell(&format!("{setup}; {isolated} '{cluster}' sh -e script.sh")).ok();

    let bake = project.read("bake");
    contains(&bake, &["was stopped; another goes on", "exit 0"]);
    assert_eq!(bake.matches("| first-step-of-b").count(), 1, "{bake}");
    let json_in = |name| serde_json::from_str::<Value>(&project.read(name)).unwrap();
    assert_eq!(json_in("remote.json"), json_in("local.json"));
    for seen in [bake, project.read("specs"), project.read("log")] {
        assert!(!seen.contains("made-up-0123456789"));
    }
    contains(&project.read("specs"), &["\"memory\": \"1Gi\"", "kubernetes.io/arch"]);
    assert_eq!(project.read("manifest"), project.read("digest") + "exit 0\n");
    contains(&project.read("unfit"), &["FAILED   $ false", "exit 1"]);
    contains(&project.read("failing"), &["the-cause-2", "Failing: line 2", "exit 1"]);
    assert_eq!(project.read("left"), "");
    assert_eq!(project.read("of-pod"), "in-a-pod\n");
}

#[test]
fn a_job_needs_an_image_a_cache_and_a_lock() {
    let project = Project::with_empty_store();
    project.write("Dockerfile", "FROM scratch");
    project.mlimg("build Dockerfile --on kubernetes").exits(2).says(&["--job-image"]);
    let on = "--on kubernetes --job-image registry.test/mlimg";
    project.mlimg(&format!("build Dockerfile {on}")).exits(2).says(&["needs a shared cache"]);
    project.mlimg(&format!("buildx build {on} -o out .")).exits(2).says(&["--cache-to"]);
    project.mlimg(&format!("build Dockerfile {on} --cache 127.0.0.1:1/cache")).exits(2).says(&["mlimg lock"]);
}
