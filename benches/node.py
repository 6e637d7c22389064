"""What an image costs a node that runs it: a containerd with the default settings."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

from harness import daemon, record, run

CTR = "ctr --address $PWD/containerd.socket"


def layers_of(image: str) -> list[tuple[str, int]]:
    """The digest and the size of each."""
    inspect = ["skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{image}"]
    manifest = json.loads(subprocess.check_output(inspect))
    return [(layer["digest"], layer["size"]) for layer in manifest["layers"]]


def record_update(where: str, name: str, old_image: str, new_image: str) -> None:
    """As shares of the new image. A node unpacks all from the first new layer on."""
    old = layers_of(old_image)
    new = layers_of(new_image)
    whole = sum(size for _, size in new)
    first_new = next(n for n, layer in enumerate(new) if layer not in old[n : n + 1])
    uploaded = sum(size for digest, size in new if (digest, size) not in old)
    unpacked = sum(size for _, size in new[first_new:])
    record(f"One pin, {where}, % uploaded", name, 100 * uploaded / whole)
    record(f"One pin, {where}, % unpacked", name, 100 * unpacked / whole)


def pull_and_start(image: str) -> float:
    start = f"{CTR} run --rm --net-host {image} bench python3 -c pass"
    return run(f"{CTR} images pull --plain-http {image} >/dev/null; {start}").seconds


def pull(where: str, name: str, first: str, update: str | None = None) -> None:
    here = Path.cwd()
    Path("containerd.toml").write_text("version = 2")
    containerd = ["containerd", "--config=containerd.toml", f"--root={here}/node"]
    containerd += [f"--state={here}/node-run", f"--address={here}/containerd.socket"]
    size = sum(size for _, size in layers_of(first))
    record(f"The image, {where}, MB", name, size / 1e6)
    with daemon(containerd, f"{CTR} version"):
        record(f"A first pull and start, {where}", name, pull_and_start(first))
        if update:
            record(f"An update's pull and start, {where}", name, pull_and_start(update))
    run("rm -rf node node-run")
