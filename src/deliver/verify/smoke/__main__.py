"""Runs one stage inside the image: `python -m smoke MODULE.FUNCTION OPTIONS`, in a scratch folder.

The outcome is one marked line of JSON, since the libraries print banners of their own.
"""

from __future__ import annotations

import importlib
import json
import sys

from .stage import Failure, Options


def main() -> None:
    module, function = sys.argv[1].split(".")
    options = Options(**json.loads(sys.argv[2]))
    try:
        outcome = {
            "passed": getattr(importlib.import_module(f"smoke.{module}"), function)(
                options
            )
        }
    except Failure as failure:
        outcome = {"failed": str(failure)}
    if outcome != {"passed": None}:
        print(f"\nmlimg-outcome {json.dumps(outcome)}", flush=True)
    sys.exit("failed" in outcome)


if __name__ == "__main__":
    main()
