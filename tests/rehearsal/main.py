"""Locks, builds and verifies the NVIDIA manifests against loopback stand-ins for their hosts."""

import argparse
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import bases
import harness
import packages
import repositories
import servers
import tomllib
from common import ACCOUNT, PROJECT, WORK, fresh, mlimg, note, run, write

TOOLS = [
    "docker-registry",
    "dpkg-scanpackages",
    "gcc",
    "git",
    "gpg",
    "micromamba",
    "unshare",
    "zip",
]


def llama2_70b(manifest, registry, options):
    """Returns the start of a lock. No stand-in can have the digest and the commits that the manifest names, so
    the lock pins the stand-ins' own, and `mlimg lock` keeps those as it keeps any earlier pin."""
    image, sources = manifest["base"]["image"], manifest["source"]
    digest, layers = bases.pytorch(image.split("@")[0].replace("nvcr.io", registry))
    packages.cuda_repository(manifest["apt"])
    packages.tensorrt_archive(sources["tensorrt"]["url"])
    packages.cmake_archive(sources["cmake"]["url"])
    version = manifest["step"][0]["provides"][0].split("==")[1]
    commits = {
        "trtllm": repositories.tensorrt_llm(
            sources["trtllm"], options.tensorrt_llm, version
        ),
        "mitten": repositories.mitten(sources["mitten"], options.mitten),
        "inference": repositories.inference(sources["inference"], options.inference),
    }
    note(
        False,
        "the digest of the base, and any commit that is not a clone's: the lock is given the stand-in's",
    )
    lock = 'version = 2\nformat = 2\n[image]\nname = "llama2-70b"\nplatform = "linux/amd64"\n'
    lock += f'[base]\nimage = "{image}"\ndigest = "{digest}"\nlayers = {layers}\n'
    for name, commit in commits.items():
        source = sources[name]
        lock += f'[source.{name}]\ngit = "{source["git"]}"\nrev = "{source["rev"]}"\ncommit = "{commit}"\n'
    return lock


def trtllm_wheel(manifest, registry, _):
    bases.cuda(manifest["base"]["image"].replace("nvcr.io", registry))
    packages.indexes(
        manifest["pip"],
        re.search(r"Version: (3\.\d+)", run("apt-cache", "show", "python3"))[1],
    )


MANIFESTS = {"llama2-70b": llama2_70b, "trtllm-wheel": trtllm_wheel}


def rehearse(name, registry, options):
    folder = fresh(WORK / name)
    shutil.copytree(PROJECT / "images", folder / "images")
    (folder / "lockfiles").mkdir()
    manifest = tomllib.loads((folder / f"images/{name}.toml").read_text())
    if start := MANIFESTS[name](manifest, registry, options):
        write(folder / f"lockfiles/{name}.lock", start)

    def timed(*arguments, store="store"):
        started = time.monotonic()
        output = mlimg(*arguments, store=store, folder=folder)
        print(
            f"{output}\n== mlimg {' '.join(arguments)}: {time.monotonic() - started:.0f} s",
            flush=True,
        )
        return output

    timed("lock", f"images/{name}.toml")
    digest = timed("build", f"{name}.lock")
    timed("verify")
    if name == "llama2-70b" and options.harness:
        harness.rehearse(options.harness, folder)
    if not options.once:
        # For the room: each image is some 10 GB unpacked.
        shutil.rmtree(WORK / "store/unpacked")
        fresh(WORK / "empty-store")
        again = timed("build", f"{name}.lock", store="empty-store")
        shutil.rmtree(WORK / "empty-store")
        if again != digest:
            raise SystemExit(f"{name} gave {digest}, and from an empty store {again}")
    return (
        f"{name}: verified, and built {'once' if options.once else 'twice'} to {digest}"
    )


def folder_path(text):
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def main():
    parser = argparse.ArgumentParser(prog="scripts/rehearse", description=__doc__)
    parser.add_argument("--only", choices=MANIFESTS, help="rehearse one manifest")
    parser.add_argument(
        "--once",
        action="store_true",
        help="leave out the second build, from an empty store",
    )
    for name in ["tensorrt-llm", "mitten", "inference"]:
        parser.add_argument(
            f"--{name}",
            type=folder_path,
            metavar="DIR",
            help="a real clone, or a copy of its files",
        )
    parser.add_argument(
        "--harness",
        type=folder_path,
        metavar="DIR",
        help="v5.0's closed/NVIDIA, to run a copy of",
    )
    options = parser.parse_args()
    if missing := [tool for tool in TOOLS if not shutil.which(tool)] + ["root"] * (
        os.geteuid() != 0
    ):
        parser.error(f"it needs {', '.join(missing)}")
    if options.harness and not (options.mitten and options.inference):
        parser.error("--harness needs --mitten and --inference")

    names = [options.only] if options.only else list(MANIFESTS)
    registry, web = servers.registry(), servers.hosts(fresh(packages.HOSTS))
    texts = "".join((PROJECT / f"images/{name}.toml").read_text() for name in names)
    mirrors = "".join(
        f'"https://{host}" = "{web}/{host}"\n'
        for host in set(re.findall(r'"https://([^/"]+)', texts))
    )
    cdi = json.dumps(str(harness.CDI))
    write(
        WORK / "settings.toml",
        f'cdi = [{cdi}]\n[registries]\n"nvcr.io" = "{registry}"\n[mirrors]\n{mirrors}',
    )
    try:
        results = [rehearse(name, registry, options) for name in names]
    except subprocess.CalledProcessError as error:
        command = " ".join(map(str, error.cmd[:8]))
        raise SystemExit(
            f"{error.stdout or ''}\nThe rehearsal failed at: {command}"
        ) from None
    for kind, parts in ACCOUNT.items():
        print(f"\n{kind}:", *parts, sep="\n  ")
    print("", *results, sep="\n")


main()
