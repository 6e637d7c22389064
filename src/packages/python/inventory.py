"""Prints, as JSON, what this interpreter is and every distribution that it sees."""

from __future__ import annotations

import csv
import json
import os
import platform
import re
import sys
import sysconfig
from importlib import metadata
from site import getsitepackages


def listed_files(
    distribution: metadata.Distribution, info: str, site: str
) -> list[str] | None:
    """What uninstalling would delete, or None if nothing records that."""
    record = distribution.read_text("RECORD")
    if record is not None:
        rows = csv.reader(record.splitlines())
        return [os.path.join(site, row[0]) for row in rows if row]
    installed = distribution.read_text("installed-files.txt")
    if installed is not None:
        return [os.path.join(info, line) for line in installed.splitlines() if line]
    return None


def guessed_files(
    distribution: metadata.Distribution, name: str, site: str
) -> list[str]:
    """For an egg-info that lists no files: the modules that it says it has."""
    modules = (distribution.read_text("top_level.txt") or "").split()
    shared = (distribution.read_text("namespace_packages.txt") or "").split()
    return [
        os.path.join(site, module + ending)
        for module in modules or [name.replace("-", "_")]
        if module not in shared
        for ending in ("", ".py")
    ]


def describe(distribution: metadata.Distribution) -> dict[str, object]:
    headers = distribution.metadata
    name = re.sub(r"[-_.]+", "-", headers["Name"]).lower()
    info = str(vars(distribution)["_path"]).rstrip("/")
    site = os.path.dirname(info)
    files = listed_files(distribution, info, site)
    if site.endswith(".egg"):
        files, site = [site], os.path.dirname(site)
    elif files is None:
        files = guessed_files(distribution, name, site)
    if info.endswith(".egg-info") or ".egg/" in info:
        files += [
            os.path.join(sysconfig.get_path("scripts"), entry.name)
            for entry in distribution.entry_points
            if entry.group == "console_scripts"
        ]
    return {
        "name": name,
        "version": headers["Version"] or "0",
        "metadata": {
            "requires": distribution.requires or [],
            "extras": headers.get_all("Provides-Extra") or [],
        },
        "site": os.path.realpath(site),
        "files": [os.path.normpath(path) for path in [*files, info]],
    }


def distributions() -> list[dict[str, object]]:
    found = []
    for folder in sys.path:
        here = []
        for distribution in metadata.distributions(path=[folder]):
            try:
                here.append(describe(distribution))
            except (KeyError, TypeError, ValueError, OSError) as error:
                print(f"skipped metadata in {folder}: {error!r}", file=sys.stderr)
        # A folder's own order differs between file systems.
        found += sorted(here, key=lambda entry: str(entry["files"]))
    return found


def install_paths() -> dict[str, str]:
    """Before Python 3.10, Debian's sysconfig names a folder that it never imports from."""
    paths, searched = sysconfig.get_paths(), getsitepackages()
    if paths["purelib"] in searched + sys.path or not searched:
        return paths
    paths.update(purelib=searched[0], platlib=searched[0])
    if searched[0].startswith("/usr/local/"):
        headers = "/usr/local/include/python" + sysconfig.get_python_version()
        paths.update(scripts="/usr/local/bin", data="/usr/local", include=headers)
    return paths


def main() -> None:
    sys.path[:] = [folder for folder in sys.path if folder]
    paths = install_paths()
    short_version = sysconfig.get_python_version()
    version = platform.python_version().rstrip("+")
    in_venv = sys.prefix != sys.base_prefix
    venv_headers = os.path.join(sys.prefix, "include/site/python" + short_version)
    glibc = os.confstr("CS_GNU_LIBC_VERSION") or "glibc 2.0"
    report = {
        "scheme": {
            "executable": sys.executable,
            "version": version,
            "cache-tag": sys.implementation.cache_tag,
            "purelib": paths["purelib"],
            "platlib": paths["platlib"],
            "scripts": paths["scripts"],
            "data": paths["data"],
            "headers": venv_headers if in_venv else paths["include"],
        },
        "abi": {
            "minor": sys.version_info.minor,
            "flags": sys.abiflags,
            "machine": platform.machine(),
            "glibc_minor": int(glibc.split(".")[1]),
        },
        "markers": {
            "implementation_name": sys.implementation.name,
            "implementation_version": version,
            "os_name": os.name,
            "platform_machine": platform.machine(),
            "platform_python_implementation": platform.python_implementation(),
            # These two describe the kernel, which is not the image's.
            "platform_release": "",
            "platform_version": "",
            "platform_system": platform.system(),
            "python_full_version": version,
            "python_version": short_version,
            "sys_platform": sys.platform,
        },
        "path": [os.path.realpath(folder) for folder in sys.path],
        "all": distributions(),
    }
    # On a line of its own, as a .pth file may have printed something.
    print("\n" + json.dumps(report))


main()
