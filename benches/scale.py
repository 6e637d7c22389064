"""How mlimg's time and memory grow, on synthetic inputs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from harness import median, record, run
from synthetic import Layout, Members, tar, wheel

BUILD = "mlimg build scale.toml"


def files(count: int, size: int, folder: str = "data") -> Members:
    return ((f"{folder}/{number // 100}/{number}", size) for number in range(count))


def manifest(base: str, packages: int) -> None:
    names = [f"p{number}" for number in range(packages)]
    pip = f'packages = {names}\nno-index = true\nfind-links = ["made"]'
    Path("scale.toml").write_text(f'[base]\nimage = "oci:{base}"\n[pip]\n{pip}\n')


def with_wheels(packages: int, members: int, size: int, noisy: float = 0.4) -> None:
    run("rm -rf made")
    for number in range(packages):
        wheel(Path("made"), f"p{number}", files(members, size), noisy)
    manifest("base", packages)


def with_layers(layers: int, *kinds: tuple[int, int], noisy: float = 0.4) -> None:
    """Each layer has, for each kind, that many files of that size."""
    with_wheels(1, 1, 1)
    layout = Layout("large")
    for number in range(layers):
        groups = (files(count, size, f"opt/{number}/{size}") for count, size in kinds)
        layout.add(tar((member for group in groups for member in group), noisy))
    layout.save()
    manifest("large", 1)


def growth() -> None:
    """Lock and build, from a store that has only the small base."""
    fresh = "rm -rf store scale.lock; mlimg run oci:base -- true; sync"
    inputs: dict[str, Callable[[int], None]] = {
        "files in a wheel": lambda times: with_wheels(1, 10_000 * times, 5000),
        "base layers": lambda times: with_layers(6 * times, (1000, 5000)),
    }
    for name, make in inputs.items():
        for times in (1, 10):
            make(times)
            record(f"Times {times}", name, median(BUILD, fresh))


def interrupt(name: str, command: str) -> None:
    """From SIGINT to the process group until the last process has gone."""
    gone = "while pgrep -r R,S,D -f '^mlimg '; do sleep 0.01; done"
    record("Ctrl-C", name, run(f"! timeout -s INT 2 {command}; {gone}").seconds - 2)


def measure() -> None:
    growth()
    forget = "rm -rf store scale.lock"
    with_wheels(1, 1, 10**10, noisy=0.02)
    run(forget)
    interrupt("building", BUILD)
    run(forget)
    record("A 10 GB file", "in a wheel", run(BUILD))
    with_layers(1, (1, 10**10), noisy=0.02)
    run(forget)
    record("A 10 GB file", "in a base layer", run(BUILD))

    run(forget)
    # 25 GB in 400,000 files, most of it in large libraries.
    with_layers(60, (6663, 12_000), (4, 84_000_000))
    case = "A base of NGC's size"
    record(case, "inventory", run("mlimg inspect oci:large"))
    interrupt("unpacking", "mlimg run oci:large -- true")
    run("rm -rf store/unpacked store/tmp")
    record(case, "unpacking", run("mlimg run oci:large -- true"))
    record(case, "first lock and build", run(BUILD))
    record(case, "locking again", median("mlimg lock scale.toml --upgrade"))
    record(case, "starting a sandbox", median("mlimg run scale -- true"))
    run(f"{forget} large made")
