"""How a Dockerfile's time and its lock's size grow with the number of its stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from harness import median, named_server, record, run

# The earlier stages that each stage copies from.
SHAPES: dict[str, Callable[[int], Iterable[int]]] = {
    "the one before": lambda number: range(number)[-1:],
    "all before": range,
}
FETCH = "import urllib.request as r; r.urlretrieve('{url}/small?{number}', '/{number}')"


def stage(number: int, sources: Iterable[int], url: str) -> str:
    fetch = FETCH.format(url=url, number=number)
    lines = [f"FROM oci:base AS s{number}"]
    lines += [f"COPY --from=s{other} /{other} /" for other in sources]
    lines.append(f'RUN python3 -c "{fetch}"')
    return "\n".join(lines) + "\n"


def measure() -> None:
    with named_server() as url:
        measure_with(url)


def measure_with(url: str) -> None:
    Path("small").write_text("A small download.")
    fresh = "rm -rf store Dockerfile.lock; mlimg run oci:base -- true"
    for shape, sources in SHAPES.items():
        for count in (10, 100):
            stages = (stage(number, sources(number), url) for number in range(count))
            Path("Dockerfile").write_text("".join(stages))
            case = f"{count} stages that each copy from {shape}"
            record(case, "lock and build", median("mlimg build Dockerfile", fresh))
            record(case, "lock, kB", Path("Dockerfile.lock").stat().st_size / 1e3)
    run("rm -rf store small")
