"""Other ways from `requirements.txt` to an image, each with uv and its cache."""

from __future__ import annotations

import subprocess
import time
from pathlib import Path

from harness import run
from synthetic import Layout

UV = "uv pip install -q --no-deps -r requirements.txt"
DOCKERFILE = f"""\
FROM {{base}}
RUN --mount=type=bind,target=/in --mount=type=cache,target=/cache cd /in && \\
    ./{UV} --cache-dir /cache --link-mode copy \\
    --system --break-system-packages --index-url {{index}} {{flags}}
"""


def size(layout: str) -> float:
    return sum(blob.stat().st_size for blob in Path(layout).glob("blobs/*/*")) / 1e6


def pack(folder: str) -> None:
    """One folder of `root`, as the only layer of the layout `peer`."""
    layout, command = Layout("peer"), ["tar", "-C", "root", "-c", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tar:
        assert tar.stdout
        read = tar.stdout.read
        layout.add(iter(lambda: read(1 << 20), b""), level=6)
    layout.save()


def pipeline(index: str, push: str = "", flags: str = "") -> float:
    """uv, which hard-links from its cache, then tar and pigz."""
    run("rm -rf root")
    started = time.monotonic()
    site = "root/usr/local/lib/python3.11/dist-packages"
    where = f"--python 3.11 --target {site} --cache-dir uv-cache --index-url {index}"
    subprocess.run(f"{UV} {where} {flags}", shell=True, check=True)
    pack("usr")
    if push:
        copy = f"skopeo copy -q --dest-tls-verify=false oci:peer docker://{push}"
        subprocess.run(copy, shell=True, check=True)
    return time.monotonic() - started


def write_context(base: str, index: str, flags: str = "") -> None:
    run('mkdir -p context; cp requirements.txt "$(command -v uv)" context')
    text = DOCKERFILE.format(base=base, index=index, flags=flags)
    Path("context/Dockerfile").write_text(text)


def buildkit(tag: str) -> float:
    """To the engine's store, where nothing is compressed yet."""
    return run(f"docker build --network host -t {tag} context").seconds


BUILDAH = "buildah --root $PWD/buildah --runroot $PWD/buildah-run"
BUILDAH += " --storage-driver overlay"


def buildah(destination: str) -> float:
    """Without --layers, so that it commits once, straight to the destination."""
    flags = "--isolation chroot --tls-verify=false --disable-compression=false"
    build = f"{BUILDAH} build {flags} -t {destination} context"
    return run(f"mkdir -p tmp; TMPDIR=$PWD/tmp {build}").seconds
