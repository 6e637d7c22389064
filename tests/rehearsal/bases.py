"""Images that stand in for NGC's two bases."""

import json
import re
import shutil
import sys

import tomllib
from common import HERE, WORK, kernels, mlimg, note, run, write

NGC = tomllib.loads((HERE / "ngc.toml").read_text())
PREFIX = "/opt/python"
SITE = "lib/python3.12/site-packages"

COMMON = """
[base]
bootstrap = true

[[copy]]
from = "entrypoint"
to = "/opt/nvidia/nvidia_entrypoint.sh"

[[step]]
name = "accounts"
run = "useradd --create-home --uid 1000 --shell /bin/bash ubuntu"
"""

CUDA = """
[image]
entrypoint = ["/opt/nvidia/nvidia_entrypoint.sh"]
env = { CUDA_VERSION = "13.1.0", NVIDIA_VISIBLE_DEVICES = "all" }

[apt]
packages = ["build-essential", "ca-certificates", "passwd"]
"""

PYTORCH = f"""
[image]
workdir = "/workspace"
entrypoint = ["/opt/nvidia/nvidia_entrypoint.sh"]

[image.env]
PATH = "{PREFIX}/bin:/usr/local/mpi/bin:/usr/local/nvidia/bin:/usr/local/cuda/bin:${{PATH}}:/opt/tensorrt/bin"
LD_LIBRARY_PATH = "{PREFIX}/{SITE}/torch/lib:/usr/local/cuda/compat/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
LIBRARY_PATH = "/usr/local/cuda/lib64/stubs"
BASH_ENV = "/etc/bash.bashrc"
ENV = "/etc/shinit_v2"
_CUDA_COMPAT_PATH = "/usr/local/cuda/compat"
CUDA_CACHE_DISABLE = "1"
CUDA_HOME = "/usr/local/cuda"
CUDA_VERSION = "12.8.0.038"
LC_ALL = "C.UTF-8"
NCCL_NVLS_ENABLE = "0"
NVIDIA_REQUIRE_CUDA = "cuda>=9.0"
NVIDIA_VISIBLE_DEVICES = "all"
PIP_BREAK_SYSTEM_PACKAGES = "1"
PIP_DEFAULT_TIMEOUT = "100"
PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION = "python"
TORCH_CUDA_ARCH_LIST = "7.5 8.0 8.6 9.0 10.0 12.0+PTX"

[apt]
packages = ["build-essential", "ca-certificates", "git", "libopenmpi-dev", "openmpi-bin", "passwd", "procps"]

[[copy]]
from = "../python"
to = "{PREFIX}"

[[step]]
name = "start-up"
run = "echo 'export _CUDA_COMPAT_STATUS=unneeded' >/etc/shinit_v2; sed -i '1i . /etc/shinit_v2' /etc/bash.bashrc"
"""

ENTRY_POINT = """#!/bin/bash
printf '==============\\n== Stand-in ==\\n==============\\n'
[ $# -gt 0 ] || set -- /bin/bash
exec "$@"
"""


def stand_in(site, name, version):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    }
    if name in NGC["modules"]:
        files[f"{NGC['modules'][name]}/__init__.py"] = (
            f"__version__ = {version.split('+')[0]!r}\n"
        )
    files[f"{info}/RECORD"] = "".join(
        f"{path},,\n" for path in [*files, f"{info}/RECORD"]
    )
    for path, text in files.items():
        write(site / path, text)


def relabel(site, name, version):
    """Gives a conda package NGC's version."""
    old = next(site.glob(f"{name}-*-info"))
    text = next(
        path for path in (old / "METADATA", old / "PKG-INFO") if path.exists()
    ).read_text()
    shutil.rmtree(old)
    text = re.sub(r"(?m)^Version: .*", f"Version: {version}", text, count=1)
    text = re.sub(r"(?m)^Requires-Dist: torch\b.*", "Requires-Dist: torch", text)
    info = site / f"{name}-{version}.dist-info"
    write(info / "METADATA", text)
    files = [*(site / name).rglob("*"), info / "METADATA", info / "RECORD"]
    write(
        info / "RECORD",
        "".join(f"{path.relative_to(site)},,\n" for path in files if not path.is_dir()),
    )


def make_egg(site, name, version):
    stem = f"{name.replace('-', '_')}-{version}"
    info, egg = site / f"{stem}.dist-info", site / f"{stem}-py3.12.egg"
    tops = {
        re.split("[/,]", line)[0] for line in (info / "RECORD").read_text().splitlines()
    }
    write(egg / "EGG-INFO/PKG-INFO", (info / "METADATA").read_bytes())
    for top in tops - {"..", "bin", "__pycache__", info.name}:
        (site / top).rename(egg / top)
    shutil.rmtree(info)
    return f"./{egg.name}\n"


def python_prefix():
    """Debian has no Python 3.12, so this is conda-forge's, filled from NGC's list. It is kept between runs."""
    prefix, stamp, wanted = (
        WORK / "python",
        WORK / "python.done",
        (HERE / "ngc.toml").read_text(),
    )
    site = prefix / SITE
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(prefix, ignore_errors=True)
    specs = [
        "python=3.12",
        "pip",
        "pytorch=2.6.0=cpu_generic*",
        "torchvision=*=cpu*",
        "numpy<2",
    ]
    create = [
        "micromamba",
        "create",
        "--quiet",
        "--yes",
        "--always-copy",
        "--channel",
        "conda-forge",
    ]
    run(*create, "--prefix", prefix, "--relocate-prefix", PREFIX, *specs)
    # conda's own linker cannot find Debian's Open MPI.
    shutil.rmtree(prefix / "compiler_compat", ignore_errors=True)
    if not (WORK / "uv").exists():
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--target",
            WORK / "uv",
            "uv",
        )
    # Scripts and compiled packages take their paths from the interpreter, so it runs from its place in the image.
    script = f'mount -t tmpfs tmpfs /opt; mkdir {PREFIX}; mount --bind "$0" {PREFIX}; exec "$@"'
    install = [
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--reinstall",
        "--link-mode=copy",
    ]
    pins = [f"{name}=={version}" for name, version in NGC["index"].items()]
    uv = ["unshare", "--mount", "sh", "-ec", script, prefix, WORK / "uv/bin/uv"]
    run(*uv, *install, "--python", f"{PREFIX}/bin/python3", *pins)
    for name, version in NGC["metadata"].items():
        stand_in(site, name, version)
    for name, version in NGC["conda"].items():
        relabel(site, name, version)
    versions = {**NGC["index"], **NGC["metadata"]}
    write(
        site / "easy-install.pth",
        "".join(make_egg(site, name, versions[name]) for name in NGC["eggs"]),
    )
    kernels(site / "torch/lib/libtorch_cuda.so")
    stamp.write_text(wanted)


def push(name, manifest, reference):
    """Returns the image's digest and its number of layers."""
    folder = WORK / name
    write(folder / "base.toml", manifest + COMMON)
    write(folder / "entrypoint", ENTRY_POINT, 0o755)
    flags = ["--push", reference, "--no-attestations", "--json"]
    built = json.loads(
        mlimg("build", "base.toml", *flags, store="base-store", folder=folder)
    )
    return built["digest"], built["layers"]


def pytorch(reference):
    python_prefix()
    note(
        True,
        f"{len(NGC['index'])} of the PyTorch base's Python packages, all but nvtx at NGC's versions",
    )
    note(
        False,
        "the base's torch and torchvision: conda-forge's CPU builds, under NGC's versions",
    )
    note(
        False,
        f"{len(NGC['metadata'])} more of its packages, such as RAPIDS: metadata with no requirements",
    )
    note(
        False,
        "its system: Debian with conda-forge's Python 3.12, and NGC's variables, eggs, account and start-up",
    )
    return push("pytorch-base", PYTORCH, reference)


def cuda(reference):
    note(
        False,
        "the CUDA base: Debian with a compiler and no CUDA, so its Python is Debian's",
    )
    return push("cuda-base", CUDA, reference)
