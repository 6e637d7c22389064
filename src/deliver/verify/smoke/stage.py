"""What every stage shares. A stage takes `Options`, and returns what it saw or raises."""

from __future__ import annotations

import json
import sys
from typing import NamedTuple


class Options(NamedTuple):
    device: str
    # `fp8` or `int8`.
    precision: str
    ranks: int


class Failure(Exception):
    """A wrong result, which needs no traceback."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def command(stage: str, options: Options) -> list[str]:
    return [sys.executable, "-m", "smoke", stage, json.dumps(options._asdict())]
