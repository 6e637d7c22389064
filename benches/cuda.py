"""Edits to a project that compiles CUDA code with ccache, each on an empty runner."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import record, registry, run
from peers import Builder, Mlimg
from wheels import note, push_base

KERNELS = 50
BASE = """\
base = { bootstrap = true, suite = "bookworm" }
apt = { packages = ["ccache", "g++", "make"] }
conda = { packages = ["cuda-nvcc-impl", "cuda-cudart-static", "cuda-version=12.9"] }
"""
# Without its last two flags, nvcc writes its process's number into each object.
MAKEFILE = """\
kernels.so: $(patsubst %.cu,%.o,$(sort $(wildcard *.cu)))
\tg++ -shared -o $@ $^
%.o: %.cu
\tccache nvcc -c $< -o $@ -arch=sm_90 -Xcompiler -fPIC \\
\t\t--objdir-as-tempdir --frandom-seed=$<
"""
DOCKERFILE = """\
FROM {host}/cuda
WORKDIR /src
COPY src .
RUN --mount=type=cache,target=/root/.cache/ccache \\
    CCACHE_STATSLOG=/tmp/outcomes make -s -j2 && \\
    echo "compiled: $(grep -c ^cache_miss /tmp/outcomes)" && rm /tmp/outcomes
"""


def write_kernel(number: int, factor: int) -> None:
    body = f"values[threadIdx.x] *= {factor};"
    kernel = f"__global__ void scale{number}(float *values) {{ {body} }}\n"
    Path(f"kernels/src/scale{number}.cu").write_text(kernel)


def write_project(host: str) -> None:
    run("rm -rf kernels; mkdir -p kernels/src; echo 'VERSION = 1' >kernels/src/app.py")
    Path("kernels/Dockerfile").write_text(DOCKERFILE.format(host=host))
    Path("kernels/src/Makefile").write_text(MAKEFILE)
    for number in range(KERNELS):
        write_kernel(number, 2)


def on_an_empty_runner(tool: Builder, host: str, case: str) -> None:
    run(tool.forget)
    timing = run(tool.build_and_push("kernels", f"{host}/kernels", uses_cache=True))
    log = Path("log").read_text()
    note(case, tool, timing)
    compiled = sum(int(count) for count in re.findall(r"compiled: (\d+)", log))
    record(f"{case}, files compiled", tool.name, compiled)


def require_the_digest_of_no_cache(case: str) -> None:
    """The store still has the image that was made with the cache."""
    run("mlimg build kernels --locked >with-cache; rm -rf store")
    timing = run("mlimg build kernels --locked >without-cache")
    record(case, "mlimg with no cache", timing)
    if Path("with-cache").read_text() != Path("without-cache").read_text():
        sys.exit(f"the cache has changed the digest: {case}")


def with_tool(tool: Builder) -> None:
    edits: dict[str, Callable[[], object]] = {
        "An edit of Python": lambda: run("echo 'VERSION = 2' >kernels/src/app.py"),
        "An edit of one kernel": lambda: write_kernel(7, 3),
    }
    with registry() as host:
        push_base(host, "cuda")
        write_project(host)
        on_an_empty_runner(tool, host, f"{KERNELS} kernels")
        for case, edit in edits.items():
            edit()
            on_an_empty_runner(tool, host, case)
            if isinstance(tool, Mlimg):
                require_the_digest_of_no_cache(case)
        run(tool.forget)


def measure(tools: Sequence[Builder]) -> None:
    Path("cuda.toml").write_text(BASE)
    run("[ -d cuda ] || mlimg build cuda.toml -o oci:cuda")
    for tool in tools:
        with tool.running():
            with_tool(tool)
