"""What the parts of the rehearsal share."""

import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parent.parent
WORK = Path(os.environ.get("REHEARSAL_DIR", PROJECT / "target/rehearsal"))
ACCOUNT = {"Real": [], "Stand-in": []}


def note(is_real, what):
    ACCOUNT["Real" if is_real else "Stand-in"].append(what)


def run(*command, **options):
    words = [str(word) for word in command]
    return subprocess.check_output(words, text=True, **options).strip()


def shell(script, folder):
    return run("bash", "-euo", "pipefail", "-c", script, cwd=folder)


def mlimg(*arguments, store, folder):
    variables = {
        "MLIMG_CACHE_DIR": str(WORK / store),
        "MLIMG_CONFIG": str(WORK / "settings.toml"),
    }
    return run(
        os.environ["MLIMG"], *arguments, cwd=folder, env={**os.environ, **variables}
    )


def write(path, content, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(mode)


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def library(path, source="int unused;", *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    run(
        "gcc",
        "-shared",
        "-fPIC",
        "-o",
        path,
        "-xc",
        "-",
        "-xnone",
        *flags,
        input=source,
    )


def kernels(path):
    """A library with what look like kernels for Hopper."""
    header = "0xBA55ED50, 16 << 16, 32, 0, 2, 32, 0, 0, 0, 0, 0, 90"
    library(
        path,
        f'__attribute__((section(".nv_fatbin"))) unsigned fatbin[] = {{{header}}};',
    )
