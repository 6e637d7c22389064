"""Runs one hook of the build backend of the project in the working folder, inside the sandbox.

Arguments: `requires`, `metadata` or `wheel`; a folder for the result; the folder of the build
requirements; the backend's name; and its folders within the project. The first two hooks write
a file of their own name.
"""

from __future__ import annotations

import importlib
import json
import os
import site
import sys
import zipfile
from pathlib import Path
from typing import Any

# As in pip, a key that is given once has a string, and any other a list.
LISTS = json.loads(os.environ.pop("MLIMG_CONFIG_SETTINGS", "{}"))
SETTINGS = {key: given[0] if len(given) == 1 else given for key, given in LISTS.items()}
OPTIONS = {"config_settings": SETTINGS} if SETTINGS else {}


def metadata(backend: Any) -> bytes:
    folder = "/tmp/metadata"
    os.mkdir(folder)
    if hasattr(backend, "prepare_metadata_for_build_wheel"):
        return Path(
            folder,
            backend.prepare_metadata_for_build_wheel(folder, **OPTIONS),
            "METADATA",
        ).read_bytes()
    with zipfile.ZipFile(Path(folder, backend.build_wheel(folder, **OPTIONS))) as wheel:
        return wheel.read(
            min(
                (name for name in wheel.namelist() if name.endswith("-info/METADATA")),
                key=len,
            )
        )


def main() -> None:
    hook, results, tools, name, *own_folders = sys.argv[1:]
    site.addsitedir(tools)
    sys.path[:1] = [os.path.abspath(folder) for folder in own_folders]
    module, _, attributes = name.partition(":")
    backend = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        backend = getattr(backend, attribute)

    if hook == "requires":
        ask: Any = getattr(backend, "get_requires_for_build_wheel", lambda **_: [])
        Path(results, hook).write_text("\n".join(ask(**OPTIONS)), "utf-8")
    elif hook == "metadata":
        Path(results, hook).write_bytes(metadata(backend))
    else:
        backend.build_wheel(results, **OPTIONS)


if __name__ == "__main__":
    main()
