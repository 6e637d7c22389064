"""Real wheels to an image: mlimg, its peers and the floor."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

import peers
from harness import Timing, daemon, index, median, record, registry, run
from peers import size

LAYOUT = "Wheels in the store to a layout"
BYTECODE = "The same with bytecode"
COLD = "Empty store, index to registry"
PIN = "One small pin changed, pushed"
PIPELINE = "uv, tar and pigz"
FORGET = "rm -rf layout store/memo/{wheels,image,bytecode}-*"
# The pin that changes. Nothing requires more than this version.
OLDER = "idna==3.10"


def manifest(name: str, base: str, bytecode: bool) -> None:
    pip = f'requirements = ["requirements.txt"]\nbytecode = {json.dumps(bytecode)}'
    Path(f"{name}.toml").write_text(f'[base]\nimage = "{base}"\n[pip]\n{pip}\n')
    run(f"rm -f {name}.lock; mlimg lock {name}.toml")


def cold() -> Timing:
    with registry() as host:
        run("rm -rf empty")
        timing = run(f"MLIMG_CACHE_DIR=empty mlimg build app.lock --push {host}/app")
    run("rm -rf empty")
    return timing


def use(name: str, image: str) -> None:
    """What the image costs its user."""
    run("docker system prune -af")
    record("docker pull", name, run(f"docker pull {image}").seconds)
    start = f"docker run --rm --network none -u 1000 {image} python3 -c 'import torch'"
    record("First import torch", name, run(start).seconds)
    run("docker system prune -af")


def own(host: str, pins: str, changed: str) -> None:
    record(LAYOUT, "floor", median("floor wheels").seconds)
    record(BYTECODE, "mlimg", median("mlimg build full.lock -o oci:layout", FORGET))
    record("Image, MB", "mlimg, with bytecode", size("layout"))
    record(LAYOUT, "mlimg", median("mlimg build app.lock -o oci:layout", FORGET))
    record("Image, MB", "mlimg", size("layout"))
    record("Nothing changed", "mlimg", median("mlimg build app.lock -o oci:layout"))
    record("Locking again", "mlimg", median("mlimg lock app.toml --upgrade"))
    record(COLD, "mlimg", sorted(cold() for _ in range(3))[1])
    push = f"mlimg build app.toml --push {host}/app --json -q >pushed.json"
    run(push)
    Path("requirements.txt").write_text(changed)
    record(PIN, "mlimg", run(push))
    pushed = json.loads(Path("pushed.json").read_text())
    record("Uploaded after that, %", "mlimg", 100 * pushed["uploaded"] / pushed["size"])
    Path("requirements.txt").write_text(pins)


def with_buildah(host: str, url: str, pins: str, changed: str) -> None:
    peers.write_context(f"{host}/base", url)
    with registry() as empty:
        record(COLD, "buildah", peers.buildah(f"docker://{empty}/app"))
    record(LAYOUT, "buildah", peers.buildah("oci:peer"))
    record("Image, MB", "buildah", size("peer"))
    run("rm -rf peer")
    peers.write_context(f"{host}/base", url, "--compile-bytecode")
    record(BYTECODE, "buildah", peers.buildah("oci:peer"))
    Path("requirements.txt").write_text(changed)
    peers.write_context(f"{host}/base", url)
    record(PIN, "buildah", peers.buildah(f"docker://{host}/app:buildah"))
    Path("requirements.txt").write_text(pins)
    run(f"{peers.BUILDAH} rmi -af; rm -rf tmp peer")


def with_pigz(url: str) -> None:
    with registry() as empty:
        record(COLD, PIPELINE, peers.pipeline(url, f"{empty}/app"))
    record(BYTECODE, PIPELINE, peers.pipeline(url, flags="--compile-bytecode"))
    record(LAYOUT, PIPELINE, peers.pipeline(url))
    record("Image, MB", PIPELINE, size("peer"))
    run("rm -rf root peer uv-cache")


def with_docker(host: str, url: str) -> None:
    """On an engine of its own, as this removes all images."""
    here = Path.cwd()
    os.environ["DOCKER_HOST"] = socket = f"unix://{here}/docker.socket"
    os.environ["DOCKER_BUILDKIT"] = "1"
    Path("docker.json").write_text("{}")
    engine = ["dockerd", "--host", socket, "--storage-driver=overlay2"]
    engine += [f"--data-root={here}/docker", f"--exec-root={here}/docker-run"]
    engine += [f"--pidfile={here}/pid", "--bridge=none", "--iptables=false"]
    with daemon([*engine, "--config-file=docker.json"], "docker info"):
        use("mlimg", f"{host}/app")
        run(f"mlimg build full.lock --push {host}/app:full")
        use("mlimg, with bytecode", f"{host}/app:full")
        # The first build fills the cache mount.
        peers.write_context(f"{host}/base", url)
        peers.buildkit("first")
        run("echo >>context/requirements.txt")
        tag = f"{host}/buildkit"
        seconds = peers.buildkit(tag) + run(f"docker push {tag}").seconds
        record(LAYOUT, "BuildKit", seconds)
        use("BuildKit", tag)


def measure(pins: str, skipped: list[str]) -> None:
    changed = re.sub(r"(?m)^idna==.*", OLDER, pins)
    Path("requirements.txt").write_text(pins)
    download = "python3 -m pip download --no-deps --python-version=3.11 -d wheels"
    run(f"{download} -r requirements.txt; {download} {OLDER}")
    url = index(Path("wheels"))
    Path("settings.toml").write_text(f'index = "{url}"')
    with registry() as host:
        run(f"mlimg push oci:base {host}/base")
        manifest("app", f"{host}/base", bytecode=False)
        manifest("full", f"{host}/base", bytecode=True)
        own(host, pins, changed)
        if "docker" not in skipped:
            with_docker(host, url)
        run("rm -rf layout store")
        if "buildah" not in skipped:
            with_buildah(host, url, pins, changed)
        if "pigz" not in skipped:
            with_pigz(url)
