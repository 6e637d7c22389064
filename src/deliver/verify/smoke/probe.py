"""What the image holds and what it sees of the machine. No package is imported."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
import resource
import shutil
import struct
from collections import Counter
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

from .driver import Driver
from .stage import Failure, Options

# Each module, and the library that has its kernels.
PACKAGES = {
    "torch": "lib/libtorch_cuda.so",
    "tensorrt_llm": "libs/libtensorrt_llm.so",
    "tensorrt": None,
    "modelopt": None,
    "transformers": None,
}
FATBIN_MAGIC = 0xBA55ED50
# By two bits of an entry's flags, as nvcc 12.9 sets them for sm_100a and sm_100f.
SUFFIXES = {1: "a", 2: "f"}


def folder_of(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).parent if spec and spec.origin else None


def version_of(module: str) -> str:
    for name in (module, f"nvidia-{module}", f"{module}-cu12", f"{module}-cu13"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return ""


def read(file: BinaryIO, offset: int, layout: str) -> tuple[int, ...]:
    file.seek(offset)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def kernel_section(file: BinaryIO) -> range:
    table, entry_size, count, names_index = read(file, 40, "<Q10xHHH")
    sections = [
        read(file, table + index * entry_size, "<I20xQQ") for index in range(count)
    ]
    for name, start, size in sections:
        file.seek(sections[names_index][1] + name)
        if file.read(11) == b".nv_fatbin\0":
            return range(start, start + size)
    return range(0)


def compiled_for(library: Path) -> dict[str, list[str]] | None:
    """The architectures of the machine code and of the PTX in a library's fat binaries."""
    found: dict[int, Counter[str]] = {1: Counter(), 2: Counter()}
    with suppress(OSError, struct.error, IndexError), library.open("rb") as file:
        section = kernel_section(file)
        position = section.start
        while position + 16 <= section.stop:
            magic, header, size = read(file, position, "<I2xHQ")
            if magic != FATBIN_MAGIC:
                position += 8
                continue
            entry, position = position + header, position + max(header, 16) + size
            while entry < position:
                kind, entry_header, entry_size, number, flags = read(
                    file, entry, "<H2xIQ12xI8xQ"
                )
                suffix = SUFFIXES.get(flags >> 20 & 3, "") if entry_header >= 48 else ""
                found.get(kind, Counter())[f"{number}{suffix}"] += 1
                entry += max(entry_header, 32) + entry_size
    # Prebuilt parts bring a few kernels for architectures that the rest was not compiled for.
    least = max((found[1] | found[2]).values(), default=0) / 10
    ptx, machine = (
        sorted(key for key, count in found[kind].items() if count >= least)
        for kind in (1, 2)
    )
    return {"ptx": ptx, "machine": machine} if least else None


def cuda_version() -> str | None:
    """The newest CUDA that the image says it has."""
    stated, torch = [os.environ.get("CUDA_VERSION", "")], folder_of("torch")
    if torch and (torch / "version.py").exists():
        stated += re.findall(
            r"^cuda\b.*= *['\"](.*)['\"]",
            (torch / "version.py").read_text(),
            re.MULTILINE,
        )
    versions = [
        (int(major), int(minor))
        for text in stated
        for major, minor in re.findall(r"^(\d+)\.(\d+)", text)
    ]
    return ".".join(map(str, max(versions))) if versions else None


def driver_release() -> str | None:
    with suppress(OSError):
        management, release = (
            ctypes.CDLL("libnvidia-ml.so.1"),
            ctypes.create_string_buffer(80),
        )
        if not (
            management.nvmlInit_v2()
            or management.nvmlSystemGetDriverVersion(release, len(release))
        ):
            return release.value.decode()
    return None


def hardware() -> dict[str, object]:
    try:
        driver = Driver()
    except OSError as error:
        # GKE mounts the driver there, and leaves the search path to the image.
        unseen = Path("/usr/local/nvidia/lib64")
        is_there = (unseen / "libcuda.so.1").exists()
        return {"error": str(error), "unseen": str(unseen) if is_there else None}
    found: dict[str, object] = {"driver": driver_release()}
    found["library"] = next(
        iter(re.findall(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())),
        None,
    )
    try:
        version = driver.number("cuDriverGetVersion")
        found["cuda"] = f"{version // 1000}.{version % 1000 // 10}"
        found["gpus"] = [driver.describe(device) for device in driver.devices()]
    except Failure as failure:
        found["error"] = str(failure)
    return found


def facts(options: Options) -> dict[str, object]:
    folders = {module: folder for module in PACKAGES if (folder := folder_of(module))}
    code = {
        module: compiled_for(folder / path)
        for module, folder in folders.items()
        if (path := PACKAGES[module])
    }
    memlock, shared = (
        resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        os.statvfs("/dev/shm"),
    )
    return {
        "packages": {module: version_of(module) for module in folders},
        "builds-engines": shutil.which("trtllm-build") is not None,
        "code": code,
        "cuda": cuda_version(),
        "memlock": None if memlock == resource.RLIM_INFINITY else memlock,
        "shared-memory": shared.f_blocks * shared.f_frsize or None,
        "hardware": hardware() if options.device == "cuda" else {},
    }
