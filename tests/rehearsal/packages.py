"""What NVIDIA's and PyTorch's hosts would serve: debs, archives and wheels."""

import email
import json
import re
import shutil
import sys
import tarfile
import urllib.parse
import urllib.request
import zipfile

from common import HERE, WORK, fresh, library, note, run, shell, write
from pip._internal.models.index import PyPI

HOSTS = WORK / "hosts"


def place(url):
    return HOSTS / url.removeprefix("https://")


def download(requirement, python):
    """A real wheel from the default index, kept between runs."""
    folder = WORK / "downloads" / f"{requirement}-{python}"
    if not any(folder.glob("*.whl")):
        flags = [
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
            "--python-version",
            python,
            "--dest",
            folder,
        ]
        run(sys.executable, "-m", "pip", "download", *flags, requirement)
    return next(folder.glob("*.whl"))


def published_requirements(version):
    """TensorRT-LLM's, from the stub that the default index has in place of its wheel."""
    stub = WORK / "downloads" / f"tensorrt_llm-{version}.tar.gz"
    if not stub.exists():
        page = f"{PyPI.simple_url}/tensorrt-llm/"
        request = urllib.request.Request(
            page, headers={"Accept": "application/vnd.pypi.simple.v1+json"}
        )
        files = json.load(urllib.request.urlopen(request))["files"]
        url = next(file["url"] for file in files if file["filename"] == stub.name)
        write(stub, urllib.request.urlopen(urllib.parse.urljoin(page, url)).read())
    with tarfile.open(stub) as archive:
        metadata = email.message_from_binary_file(
            archive.extractfile(f"tensorrt_llm-{version}/PKG-INFO")
        )
    return [
        line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line
    ]


def stand_in_wheel(folder, name, version, requires=(), tag="py3-none-any"):
    info, source = f"{name}-{version}.dist-info", HERE / "stand_ins"
    files = {
        str(path.relative_to(source)): path.read_text()
        for path in (source / name).rglob("*.py")
    }
    needs = "".join(f"Requires-Dist: {line}\n" for line in requires)
    files[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
    )
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    files[f"{info}/RECORD"] = "".join(
        f"{path},,\n" for path in [*files, f"{info}/RECORD"]
    )
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, text in sorted(files.items()):
            wheel.writestr(zipfile.ZipInfo(path), text)


def cuda_repository(apt):
    (repository,) = apt["repository"]
    folder = fresh(place(repository["url"]))
    for name, version in (
        wanted.split("=") for wanted in apt["packages"] if "=" in wanted
    ):
        root = fresh(WORK / "scratch")
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: none\nDescription: stand-in\n"
        write(root / "DEBIAN/control", control)
        if "nvrtc" in name:
            write(root / "usr/local/cuda/lib64/libnvrtc_static.a", "")
        shell(
            f"find . -exec touch -d 2000-01-01 {{}} +; SOURCE_DATE_EPOCH=946684800 dpkg-deb -b . '{folder}'",
            root,
        )
    sign = f"""export GNUPGHOME=$(mktemp -d); trap 'gpgconf --kill all; rm -rf "$GNUPGHOME"' EXIT
        gpg -q --batch --passphrase '' --quick-generate-key stand-in ed25519 sign never 2>/dev/null
        gpg --armor --export >{place(repository["key"]).name}
        dpkg-scanpackages . >Packages 2>/dev/null
        printf 'Date: %s\\nSHA256:\\n %s %s Packages\\n' "$(date -Ru)" "$(sha256sum <Packages | cut -c-64)" \\
            "$(wc -c <Packages)" | gpg --clearsign >InRelease"""
    shell(sign, folder)
    note(
        False,
        "NVIDIA's apt repository: empty packages of the pinned names and versions",
    )


def archive(root, url):
    place(url).parent.mkdir(parents=True, exist_ok=True)
    run("tar", "-czf", place(url), "-C", root.parent, root.name)


def tensorrt_archive(url):
    root = fresh(WORK / "scratch")
    library(root / "lib/libnvinfer.so")
    for path in [
        "lib/libnvinfer_static.a",
        "data/README",
        "doc/README",
        "samples/README",
        "include/NvInfer.h",
    ]:
        write(root / path, "")
    for python in ["cp311", "cp312"]:
        stand_in_wheel(
            root / "python", "tensorrt", "10.8.0.43", tag=f"{python}-none-linux_x86_64"
        )
    archive(root, url)
    note(False, "TensorRT's archive")


def cmake_archive(url):
    scratch = fresh(WORK / "scratch")
    zipfile.ZipFile(
        download("cmake==" + re.search(r"/v([\d.]+)/", url)[1], "3.12")
    ).extractall(scratch)
    root = scratch / "cmake/data"
    for program in (root / "bin").iterdir():
        program.chmod(0o755)
    library(scratch / "missing.so", "int missing;", "-Wl,-soname,libxcb-missing.so.1")
    library(
        root / "bin/cmake-gui",
        "int unused;",
        "-Wl,--no-as-needed",
        scratch / "missing.so",
    )
    archive(root, url)
    note(True, "CMake, from its wheel, with a cmake-gui that lacks a library")


def indexes(pip, python):
    """The two that trtllm-wheel.toml names."""
    nvidia, pytorch = (place(index["url"]) for index in pip["extra-index"])
    versions = dict(wanted.split("==") for wanted in pip["packages"] if "==" in wanted)
    requires = published_requirements(versions["tensorrt-llm"])
    stand_in_wheel(
        fresh(nvidia / "tensorrt-llm"),
        "tensorrt_llm",
        versions["tensorrt-llm"],
        requires,
    )
    tensorrt = re.search(r"(?m)^tensorrt ?~=([\d.]+)", "\n".join(requires))[1]
    stand_in_wheel(fresh(nvidia / "tensorrt"), "tensorrt", tensorrt)
    note(
        True,
        f"the requirements of TensorRT-LLM {versions['tensorrt-llm']}, and all that they bring in",
    )
    note(False, "the code of the TensorRT-LLM and TensorRT wheels")

    major, minor, patch = versions["torch"].split(".")
    shutil.copy(
        download(f"torchvision==0.{int(minor) + 15}.{patch}", python),
        fresh(pytorch / "torchvision"),
    )
    torch = shutil.copy(
        download(f"torch=={major}.{minor}.{patch}", python), fresh(pytorch / "torch")
    )
    # NCCL's wheels for CUDA 12 and 13 have the same files, and TensorRT-LLM asks for the second.
    name = f"torch-{versions['torch']}.dist-info/METADATA"
    metadata = re.sub(
        rb"nvidia-nccl-cu12[^;]*",
        b"nvidia-nccl-cu13",
        zipfile.ZipFile(torch).read(name),
    )
    write(fresh(WORK / "scratch") / name, metadata)
    run("touch", "-d", "2000-01-01", name, cwd=WORK / "scratch")
    run("zip", "-qX", torch, name, cwd=WORK / "scratch")
    note(
        False,
        "torch for CUDA 13: the default index's build for CUDA 12, made to ask for CUDA 13's NCCL",
    )
