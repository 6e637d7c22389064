"""Measures mlimg beside its peers, and writes results.json and chart.svg.

Run it as root on an idle machine with 70 GB of free disk. It takes over two
hours on two cores, most of that for the peers.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import chart
import container
import cuda
import dockerfiles
import models
import prefix
import recording
import scale
import stages
import wheels
from harness import RESULTS, SUFFIX, run
from peers import Buildah, BuildKit, Mlimg

REPOSITORY = Path(__file__).resolve().parent.parent
TOOLS = ["buildah", "curl", "docker", "dockerd", "docker-registry", "openssl"]
TOOLS += ["containerd", "ctr", "runc"]
TOOLS += ["micromamba", "pigz", "skopeo", "tc", "time", "uv", "dpkg-scanpackages"]
UV = "0.13.15"
BASE = """\
base = { bootstrap = true, suite = "bookworm" }
apt = { packages = ["python3", "python3-pip"] }
"""


def compiled(*target: str) -> str:
    build = ["cargo", "build", "--release", "--locked", "--message-format=json"]
    output = subprocess.check_output([*build, *target], cwd=REPOSITORY)
    messages = [json.loads(line) for line in output.splitlines()]
    named = (each for each in messages if each.get("executable"))
    return str(next(m["executable"] for m in named if m["target"]["name"] == target[1]))


def with_release(binary: Path, tools: Path, measure: Callable[[], None]) -> None:
    """Directly after the same part, so that the machine is in the same state."""
    shutil.copy(binary, tools / "mlimg")
    SUFFIX.append(", earlier release")
    measure()
    SUFFIX.clear()
    shutil.copy(tools / "current", tools / "mlimg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", type=Path, help="pins for CPython 3.11")
    parser.add_argument("--work", type=Path, default=REPOSITORY / "target/bench")
    parts = ["mlimg", "buildah", "BuildKit", *wheels.LINKS]
    parts += [*dockerfiles.INSTALLERS, "cuda", "dockerfile-growth", "container"]
    parts += ["growth", "conda", "models", "recording", "stages", "scale"]
    parser.add_argument(
        "--skip", nargs="*", choices=parts, help="and keep the earlier results of those"
    )
    parser.add_argument("--earlier", type=Path, help="a release, to measure as well")
    arguments = parser.parse_args()
    earlier = arguments.earlier and arguments.earlier.resolve()
    pins, skipped = arguments.requirements.read_text(), arguments.skip or []
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        sys.exit(f"install {', '.join(missing)} first")

    # With another uv, each lock would first try to install this one, in vain.
    if UV not in subprocess.check_output(["uv", "--version"], text=True).split():
        sys.exit(f"put uv {UV} first on the PATH")

    tools = (arguments.work / "bin").resolve()
    tools.mkdir(parents=True, exist_ok=True)
    shutil.copy(compiled("--bin", "mlimg"), tools / "current")
    shutil.copy(tools / "current", tools / "mlimg")
    shutil.copy(compiled("--bench", "floor"), tools / "floor")
    os.chdir(arguments.work)
    # mlimg finds uv there too, when its store is empty and the link leads nowhere else.
    shutil.copy(shutil.which("uv") or "uv", tools)
    os.environ["PATH"] = f"{tools}:{os.environ['PATH']}"
    os.environ.update(MLIMG_CACHE_DIR="store", MLIMG_CONFIG="settings.toml")
    if skipped and Path("results.json").exists():
        RESULTS.update(json.loads(Path("results.json").read_text()))
    Path("settings.toml").write_text("")
    Path("base.toml").write_text(BASE)
    run("[ -d base ] || mlimg build base.toml -o oci:base; rm -rf store")

    wheels.prepare(pins)
    builders = [it for it in (Mlimg(), Buildah(), BuildKit()) if it.name not in skipped]
    installers = [name for name in dockerfiles.INSTALLERS if name not in skipped]
    dockerfiles.measure(builders, installers)
    if "cuda" not in skipped:
        cuda.measure(builders)
    if "dockerfile-growth" not in skipped:
        dockerfiles.growth()
    if "container" not in skipped:
        container.measure()
    links = [name for name in wheels.LINKS if name not in skipped]
    if builders and links:
        wheels.measure(builders, links)
        if earlier:
            with_release(earlier, tools, lambda: wheels.measure([Mlimg()], links))
        rows = [wheels.COLD, wheels.PATCH, wheels.CODE, wheels.WHEEL]
        cases = {row: RESULTS[f"{row}, {links[0]}"] for row in rows}
        Path("chart.svg").write_text(chart.draw(cases))
    others = {
        "growth": wheels.growth,
        "conda": prefix.measure,
        "models": models.measure,
        "recording": recording.measure,
        "scale": scale.measure,
    }
    for name, measure in others.items():
        if name not in skipped:
            measure()
            if earlier:
                with_release(earlier, tools, measure)
    # No release can build so many stages.
    if "stages" not in skipped:
        stages.measure()


main()
