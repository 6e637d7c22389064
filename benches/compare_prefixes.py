"""Prints the paths that differ between two conda prefixes, apart from the documented differences."""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path


def describe(path: Path) -> object:
    if path.is_symlink():
        return os.readlink(path)
    may_differ = path.parent.name == "conda-meta" or path.name == "loaders.cache"
    data = b"" if may_differ else path.read_bytes()
    is_launcher = path.parent.name == "bin" and b"sys.exit(" in data and len(data) < 400
    return os.access(path, os.X_OK), is_launcher or hashlib.sha256(data).digest()


def read(root: Path) -> dict[Path, object]:
    paths = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
    kept = (p for p in paths if p.suffix != ".pyc" and p.name != ".messages.txt")
    return {path.relative_to(root): describe(path) for path in kept}


ours, theirs = (read(Path(root)) for root in sys.argv[1:])
different = sorted(p for p in {*ours, *theirs} if ours.get(p) != theirs.get(p))
print(*different, f"Of {len(theirs)} files, {len(different)} differ", sep="\n")
sys.exit(bool(different) or not theirs)
