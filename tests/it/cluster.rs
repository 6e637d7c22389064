//! `verify --runtime kubernetes` on a real API server, etcd, scheduler, Job controller, kubelet and containerd.

use serde_json::{Value, json};

use crate::need;
use crate::support::images::DEBIAN;
use crate::support::{Project, contains, gpu};

/// Beside the kubelet's node there is `ghost`, which is only an object.
const SCRIPT: &str = r#"
image=127.0.0.1:5000/app
verify() { name=$1; shift; code=0; $MLIMG verify --runtime kubernetes "$@" >$name 2>&1 || code=$?; echo "exit $code" >>$name; }
left() { kubectl get jobs,pods --output name; }
$MLIMG build app.toml --push $image >digest
echo '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "ghost", "labels": {"pool": "test", "kubernetes.io/arch": "'$(dpkg --print-architecture)'"}}}' | kubectl create -f -
kubectl create namespace full; kubectl --namespace full create quota none --hard pods=0

verify one $image --json --quiet
verify no-gpu $image --gpu --timeout 30 &
verify quota $image --namespace full --timeout 30 &
verify nobody $image --nodes pool=other &
MLIMG_CONFIG=mirror.toml verify pull 127.0.0.1:1/app --timeout 30 &
wait

kubectl patch node real --subresource status --patch '{"status": {"capacity": {"nvidia.com/gpu": "2"}}}'
kubectl wait node/real --timeout 120s --for 'jsonpath={.status.allocatable.nvidia\.com/gpu}=2'
verify fleet $image --gpu --nodes pool=test --timeout 40 --junit fleet.xml

# A tainted node whose driver is where GKE puts it, checked with only a service account's files, as from a pod.
$MLIMG build gke.toml --push $image:gke
kubectl taint node real pool=gpu:NoSchedule
echo '{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "runc"}' | kubectl create -f -
printf 'spec:\r\n  template:\r\n    spec:\r\n      runtimeClassName: nvidia\r\n      tolerations: [{key: pool, operator: Exists}]\r\n' >patch.yml
(
    setting() { kubectl config view --raw --output "jsonpath={$1}"; }
    account=/var/run/secrets/kubernetes.io/serviceaccount; server=$(setting '.clusters[0].cluster.server'); server=${server#*//}
    mkdir -p $account; setting '.users[0].user.token' >$account/token; printf default >$account/namespace
    openssl s_client -showcerts -connect $server </dev/null 2>/dev/null | sed -n '/BEGIN CERT/,/END CERT/p' >$account/ca.crt
    export KUBECONFIG= HOME=$PWD/nowhere KUBERNETES_SERVICE_HOST=10.99.0.1 KUBERNETES_SERVICE_PORT=${server#*:}
    verify gke $image:gke --gpu --job-patch patch.yml --timeout 60
)
kubectl taint node real pool-
left >left

$MLIMG verify --runtime kubernetes $image --gpu --nodes kubernetes.io/hostname=real &
# `kubectl wait` fails at once while its selector matches nothing.
for _ in $(seq 300); do [ -z "$(kubectl get pods --output name)" ] || break; sleep 0.2; done
kubectl get pods --output json >pods.json; kill -KILL $!
for _ in $(seq 60); do [ -n "$(left)" ] || break; sleep 1; done; left >>left
"#;

#[test]
fn nodes_are_checked_or_explained_and_nothing_is_left() {
    need!(
        "root",
        "docker-registry",
        "etcd",
        "kube-apiserver",
        "kubelet",
        "kubectl",
        "containerd",
        "ip",
        "gcc",
        "/usr/lib/cni/ptp"
    );
    let project = Project::new();
    gpu::driver(&project);
    // With no device plugin, the stand-in driver comes with the image.
    let driver = "[[copy]]\nfrom = \"host/usr/lib64\"\nto = \"/opt/driver\"\n[image.env]\nFAULT = \"no-nodes\"\nLD_LIBRARY_PATH = \"/opt/driver\"";
    let rest = "[user]\nname = \"me\"\n[run]\nshm-size = \"96MiB\"\n[verify]\ncommands = [\"echo \\\"it's\\\" $USER\"]";
    project.manifest(&DEBIAN.folder, &format!("{driver}\n{rest}"));
    project.write(
        "gke.toml",
        "base.image = 'oci:base'\ncopy = [{ from = 'host/usr/lib64', to = '/usr/local/nvidia/lib64' }]",
    );
    project.write("mirror.toml", "[registries]\n\"127.0.0.1:1\" = \"127.0.0.1:5000\"");
    project.write("script.sh", SCRIPT);
    let cluster = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/support/cluster.sh");
    let isolated = "unshare --mount --net --pid --fork --kill-child --mount-proc";
    project.shell(&format!("ln -s '{}' base; {isolated} '{cluster}' sh -e script.sh", DEBIAN.folder.display())).ok();

    let (digest, one) = (project.read("digest"), project.read("one"));
    let report: Value = serde_json::from_str(one.strip_suffix("exit 0\n").expect(&one)).unwrap();
    assert_eq!((&report["digest"], &report["nodes"][0]["node"]), (&digest.trim().into(), &"real".into()));
    contains(&one, &["it's me"]);
    contains(
        &project.read("no-gpu"),
        &["cannot be scheduled", "Insufficient nvidia.com/gpu", "device plugin", "exit 1"],
    );
    contains(&project.read("quota"), &["the pod cannot be made", "exceeded quota", "exit 1"]);
    contains(&project.read("nobody"), &["no node matches", "exit 3"]);
    contains(&project.read("pull"), &["the node cannot pull the image", "--pull-secret", "exit 1"]);
    contains(&project.read("fleet"), &["FAILED   ghost", "passed   real   2 x ", "cannot be scheduled", "exit 1"]);
    contains(&project.read("fleet.xml"), &["app on ghost", "app on real", "GPU: kernel"]);
    contains(&project.read("gke"), &["LD_LIBRARY_PATH = \"/usr/local/nvidia/lib64:"]);
    let pods: Value = serde_json::from_str(&project.read("pods.json")).unwrap();
    let container = &pods["items"][0]["spec"]["containers"][0];
    assert_eq!(container["image"], format!("127.0.0.1:5000/app@{}", digest.trim()));
    assert_eq!(container["resources"]["limits"], json!({"nvidia.com/gpu": "2"}));
    assert_eq!(project.read("left"), "");
}

#[test]
fn a_cluster_needs_a_published_image() {
    let project = Project::new();
    project.mlimg("verify app.lock --runtime kubernetes").exits(2).says(&["registry reference"]);
    project.mlimg("verify --nodes a=b").exits(2).says(&["--runtime kubernetes"]);
}
