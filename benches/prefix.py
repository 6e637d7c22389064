"""Real conda packages to an image: mlimg, and micromamba with tar and pigz."""

from __future__ import annotations

import subprocess
import time
from pathlib import Path

import tomllib
from harness import median, record, run, size
from synthetic import Layout

CASE = "Conda packages in the store to a layout"
MANIFEST = """\
base = { image = "oci:base" }
conda = { packages = ["python=3.12", "numpy", "ffmpeg", "faiss-cpu"] }
"""
FORGET = "rm -rf layout store/memo/{conda,image}-*"
CREATE = "micromamba create -qy -p ./root/opt/conda --relocate-prefix /opt/conda"


def peer() -> float:
    """From exact URLs and its unpacked cache, so it neither solves nor unpacks."""
    run("rm -rf root peer")
    started = time.monotonic()
    run(f"{CREATE} --offline -f explicit.txt")
    layout, command = Layout("peer"), ["tar", "-C", "root", "-c", "opt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tar:
        assert tar.stdout
        read = tar.stdout.read
        layout.add(iter(lambda: read(1 << 20), b""), level=6)
    layout.save()
    return time.monotonic() - started


def measure() -> None:
    Path("conda.toml").write_text(MANIFEST)
    run("mlimg build conda.toml --check --verify")
    record(CASE, "mlimg", median("mlimg build conda.lock -o oci:layout", FORGET))
    record("Conda image, MB", "mlimg", size("layout"))

    pins = tomllib.loads(Path("conda.lock").read_text())["conda"]["package"]
    specs = " ".join("{name}={version}={build}".format(**pin) for pin in pins)
    run(f"rm -rf root; {CREATE} -c conda-forge {specs}")
    run("micromamba env export -p ./root/opt/conda --explicit >explicit.txt")
    record(CASE, "micromamba, tar and pigz", sorted(peer() for _ in range(3))[1])
    record("Conda image, MB", "micromamba", size("peer"))

    # Link scripts need the prefix at its real path.
    create = "micromamba create -qy -p /opt/conda --offline -f explicit.txt"
    run("rm -rf root; mkdir -p root/opt")
    run(f"unshare -m sh -ec 'mount --bind root/opt /opt; {create}'")
    compare = Path(__file__).with_name("compare_prefixes.py")
    run("rm -rf ours; mkdir ours; mlimg run -- tar -cC /opt/conda . | tar -xC ours")
    run(f"python3 '{compare}' ours root/opt/conda")
    print(Path("log").read_text().strip())
    run("rm -rf ours root peer layout")
