"""Stands in for trtllm-build, which the harness runs as a module. It makes no engine."""

import sys

if __name__ == "__main__":
    print("stand-in trtllm-build", *sys.argv[1:])
