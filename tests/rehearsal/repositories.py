"""The git repositories that llama2-70b.toml names, from real clones where there are any."""

import hashlib
import shutil
import subprocess

from common import HERE, PROJECT, fresh, kernels, note, run, shell, write
from packages import HOSTS, place, published_requirements

COMMIT = (
    "GIT_AUTHOR_DATE=2000-01-01T00:00Z GIT_COMMITTER_DATE=2000-01-01T00:00Z "
    "git -c user.name=rehearsal -c user.email=rehearsal@example.invalid commit -qm stand-in"
)


def has_commit(clone, source):
    ask = ["git", "-C", clone, "cat-file", "-e", f"{source['rev']}^{{commit}}"]
    return subprocess.run(ask, check=False, stderr=subprocess.DEVNULL).returncode == 0


def take(clone, source, paths, folder):
    """Copies `paths` from the pinned commit, or else as the folder has them. Returns which it was."""
    if has_commit(clone, source):
        packed = subprocess.check_output(
            ["git", "-C", clone, "archive", source["rev"], *paths]
        )
        subprocess.run(["tar", "-x", "-C", folder], input=packed, check=True)
        return "at the pinned commit"
    run(
        "cp",
        "-r",
        "--parents",
        *[path for path in paths if (clone / path).exists()],
        folder,
        cwd=clone,
    )
    shutil.rmtree(folder / ".git", ignore_errors=True)
    return f"as {clone} has it"


def commit(folder, before=":"):
    return shell(
        f"git init -q; git add -Af 2>/dev/null; {before}; {COMMIT}; git rev-parse HEAD",
        folder,
    )


def whole(source, clone, what, stand_in):
    """Returns the commit to lock."""
    folder = fresh(place(source["git"]))
    if clone and has_commit(clone, source):
        run("git", "init", "-q", "--bare", folder)
        run(
            "git",
            "-C",
            folder,
            "fetch",
            "-q",
            "--depth=1",
            clone,
            f"{source['rev']}:refs/heads/pinned",
        )
        note(True, f"{what}, at the pinned commit")
        return source["rev"]
    if clone:
        note(True, f"{what}, {take(clone, source, ['.'], folder)}")
    else:
        note(False, what)
        for path, text in stand_in.items():
            write(folder / path, text)
    return commit(folder)


def setup(name, version, rest):
    return (
        f"from setuptools import *\nsetup(name={name!r}, version={version!r}, {rest})\n"
    )


def mitten(source, clone):
    needs = "packages=find_namespace_packages(), install_requires=['numpy>=1.22.0,<1.24.0', 'opencv-python']"
    files = {
        "setup.py": setup("nvmitten", "0.2.0", needs),
        "nvmitten/system/system.py": "import cv2\n",
    }
    return whole(source, clone, "mitten", files)


def inference(source, clone):
    files = {
        "loadgen/setup.py": setup(
            "mlcommons_loadgen", "5.0", "py_modules=['mlperf_loadgen']"
        ),
        "loadgen/mlperf_loadgen.py": "",
        "loadgen/mlperf.conf": "",
        "compliance/nvidia/README.md": "",
        "language/llama2-70b/evaluate-accuracy.py": "",
        "tools/submission/submission_checker.py": "",
    }
    return whole(source, clone, "mlcommons/inference with LoadGen", files)


def tensorrt_llm(source, clone, version):
    """Its C++ needs TensorRT and hours, so the build is always a stand-in."""
    folder = fresh(place(source["git"]))
    write(folder / "requirements.txt", "\n".join(published_requirements(version)))
    write(folder / "examples/quantization/quantize.py", "")
    origin = clone and take(
        clone, source, ["requirements.txt", "examples/quantization"], folder
    )
    note(
        True,
        f"TensorRT-LLM's requirements, {origin or 'as its release states them'}, and all that they bring in",
    )
    note(False, "TensorRT-LLM's package and its build script")

    shutil.copytree(HERE / "stand_ins/tensorrt_llm", folder / "tensorrt_llm")
    kernels(folder / "tensorrt_llm/libs/libtensorrt_llm.so")
    write(
        folder / "scripts/build_wheel.py",
        (PROJECT / "tests/it/stand_ins/build_wheel.py").read_text(),
    )
    write(folder / "requirements-dev.txt", "-r requirements.txt\npytest-xdist\n")
    lines = "[line.split('#')[0] for line in open('requirements.txt') if not line.startswith('-')]"
    parts = f"packages=find_packages(), package_data={{'': ['libs/*']}}, install_requires={lines}"
    write(folder / "setup.py", setup("tensorrt_llm", version, parts))

    prebuilt = bytes(4096)
    oid = hashlib.sha256(prebuilt).hexdigest()
    write(HOSTS / "lfs" / oid, prebuilt)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(prebuilt)}\n"
    write(folder / "cpp/x86_64-linux-gnu/libexecutor.a", pointer)
    write(fresh(folder.parent / "cutlass.git") / "README", "")
    cutlass = commit(folder.parent / "cutlass.git")
    write(
        folder / ".gitmodules",
        '[submodule "cutlass"]\n\tpath = 3rdparty/cutlass\n\turl = ../cutlass.git\n',
    )
    return commit(
        folder, f"git update-index --add --cacheinfo 160000,{cutlass},3rdparty/cutlass"
    )
