"""Makes bytecode that depends only on the interpreter and on the files, in their order.

What marshal writes depends on the strings that the process has interned so far, so each
wheel gets a process of its own. This must run with only python3-minimal.

`pack` reads a path and a source at a time, and answers each with bytecode, which is
empty if the source does not compile. Each of these has its length before it.
`redo` reads NUL-separated paths of existing bytecode files and makes them again.
"""

from __future__ import annotations

import _imp
import gc
import marshal
import os
import sys

# The import system's own module, which is loaded even where importlib is not installed.
MAGIC: bytes = sys.modules["_frozen_importlib_external"].MAGIC_NUMBER
CHECKED_HASH = b"\3\0\0\0"


def compiled(source: bytes, path: str, optimize: int) -> bytes:
    try:
        code = compile(source, path, "exec", dont_inherit=True, optimize=optimize)
        data = marshal.dumps(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # The last two are how the parser refuses what is nested too deeply.
        return b""
    key = int.from_bytes(MAGIC, "little")
    return MAGIC + CHECKED_HASH + _imp.source_hash(key, source) + data


def read_item() -> bytes:
    return sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(4), "little"))


def pack() -> None:
    for path in iter(read_item, b""):
        data = compiled(read_item(), path.decode(), 0)
        sys.stdout.buffer.write(len(data).to_bytes(4, "little") + data)


def redo() -> None:
    for target in sorted(os.fsdecode(sys.stdin.buffer.read()).split("\0")):
        folder, _, name = target.rpartition("/__pycache__/")
        stem, tag, ending = name.partition(f".{sys.implementation.cache_tag}.")
        path = f"{folder}/{stem}.py"
        if folder and tag and os.path.isfile(path):
            optimize = {"opt-1.pyc": 1, "opt-2.pyc": 2}.get(ending, 0)
            with open(path, "rb") as source:
                data = compiled(source.read(), path, optimize)
            if data:
                with open(target, "wb") as output:
                    output.write(data)


gc.disable()
{"pack": pack, "redo": redo}[sys.argv[1]]()
