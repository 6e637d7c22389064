"""Prints a line about the interpreter, then the files that compile.py's output depends on.

Those are the interpreter, its libraries, and the modules that compiling loads or may
load. It is started as compile.py is, and imports what that does.
"""

from __future__ import annotations

import _imp  # noqa: F401
import os
import sys

try:
    # The parser loads it for a name that is not ASCII.
    __import__("unicodedata")
except ImportError:
    pass

paths = {os.path.realpath(sys.executable)}
with open("/proc/self/maps", "rb") as maps:
    paths |= {os.fsdecode(line.split()[-1]) for line in maps if b" /" in line}
for module in list(sys.modules.values()):
    paths |= {getattr(module, name, None) or "" for name in ("__file__", "__cached__")}
# A source may name any encoding.
for folder in sys.modules["encodings"].__path__:
    if os.path.isdir(folder):
        paths |= {f"{folder}/{name}" for name in os.listdir(folder)}
print(ascii((sys.version, sys.getfilesystemencoding(), sorted(sys.modules))))
for path in sorted(filter(os.path.isfile, paths)):
    print(path)
