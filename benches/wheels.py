"""Real wheels to a registry, and what each kind of change then costs."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness import (
    LONG,
    SENT,
    Timing,
    index,
    median,
    record,
    registry,
    run,
    serve,
    typical,
)
from link import link
from peers import Builder, Mlimg, Wish
from synthetic import Layout, tar, wheel

LINKS = {"loopback": None, "100 MB/s": 100}
COLD = "Empty store to a registry"
WHEEL = "One small package added"
DEB = "One more apt package"
CODE = "A code edit on an empty runner"
PATCH = "A patched base"
SECOND = "A second image on another base"
# One for each run. None of them requires anything.
SMALL = ["iniconfig", "pluggy", "tomli"]
# Of the one pin that changes in a Dockerfile.
VERSIONS = ["iniconfig==2.0.0", "iniconfig==2.1.0"]
CONTROL = "Package: {}\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"


def prepare(pins: str) -> None:
    """The wheels, and what each change adds."""
    Path("requirements.txt").write_text(pins)
    download = "python3 -m pip download --no-deps --python-version=3.11 -d wheels"
    run(f"{download} -r requirements.txt {' '.join(SMALL)}")
    for pin in VERSIONS:
        run(f"{download} {pin}")
    for name in SMALL:
        run(f"rm -rf deb; mkdir -p debs deb/DEBIAN deb/opt; seq 9999 >deb/opt/{name}")
        Path("deb/DEBIAN/control").write_text(CONTROL.format(name))
        run(f"dpkg-deb -b deb debs/{name}.deb")
    run("cd debs; dpkg-scanpackages . >Packages")
    for number in range(6):
        layout = Layout(f"base{number}")
        layout.add(tar([(f"etc/patch{number}", 1 << 20)], noisy=1))
        layout.save()


def push_base(host: str, name: str) -> None:
    run(f"skopeo copy -q --dest-tls-verify=false oci:{name} docker://{host}/{name}")


def cold(tool: Builder, host: str, files: str) -> Timing:
    push_base(host, "base")
    run(f"{tool.forget}; echo first >code; rm -f app.lock second.lock")
    command = tool.command(Wish(host, files))
    if tool.name == "mlimg":
        # The peers have their pins too.
        run(f"mlimg lock app.toml; {tool.forget}")
    return run(command)


def row(
    tool: Builder,
    case: str,
    where: str,
    change: Callable[[int], Wish],
    before: str = ":",
) -> None:
    def once(number: int) -> Timing:
        command = tool.command(change(number))
        run(before)
        SENT.clear()
        return run(command)

    note(f"{case}, {where}", tool, typical(once))
    record(f"{case}, {where}, MB from the index", tool.name, sum(SENT) / 1e6)
    if tool.name == "mlimg":
        sent = json.loads(Path("pushed.json").read_text())["uploaded"]
        record(f"{case}, {where}, MB uploaded", tool.name, sent / 1e6)
    elif case in (WHEEL, DEB, CODE) and not any(
        word in Path("log").read_text().lower() for word in ("using cache", "cached")
    ):
        sys.exit(f"the cache of {tool.name} did not hit: {case}")


def one_more_wheel(tool: Builder, where: str, wish: Wish) -> None:
    row(tool, WHEEL, where, lambda number: replace(wish, wheel=SMALL[number]))


def all_changes(tool: Builder, where: str, wish: Wish) -> None:
    def edited(number: int) -> Wish:
        Path("code").write_text(str(number))
        return replace(wish, uses_cache=True)

    def on_base(number: int, name: str = "app") -> Wish:
        push_base(wish.host, f"base{number}")
        return replace(wish, base=f"base{number}", name=name)

    one_more_wheel(tool, where, wish)
    row(tool, DEB, where, lambda number: replace(wish, deb=SMALL[number]))
    row(tool, PATCH, where, on_base)
    if tool.name == "mlimg":
        # For the peers this is the row above.
        row(tool, SECOND, where, lambda number: on_base(number + 3, "second"))
    run(tool.command(edited(9)))
    row(tool, CODE, where, edited, tool.forget)
    if tool.name == "mlimg":
        stored = kibibytes("store") * 1024 / 1e6
        record(f"{CODE}, {where}, MB stored", tool.name, stored)


def note(case: str, tool: Builder, timing: Timing) -> None:
    record(case, tool.name, timing if tool.name == "mlimg" else timing.seconds)


def first_lock(where: str, files: str) -> None:
    """The base has been read, as uv's Python has been installed."""
    pip = 'pip.requirements = ["requirements.txt"]'
    Path("first.toml").write_text(f'base.image = "oci:base"\n{pip}')
    Path("small.toml").write_text(f'base.image = "oci:base"\npip.packages = {SMALL}')
    fresh = "rm -rf store first.lock small.lock; mlimg lock small.toml"
    SENT.clear()
    record(f"First lock, {where}", "mlimg", median("mlimg lock first.toml", fresh))
    record(f"First lock, {where}, MB from the index", "mlimg", sum(SENT) / 3e6)
    uv = "uv pip compile -q --no-cache --python-version 3.11 requirements.txt"
    timing = median(f"{uv} --index-url {files}/simple")
    record(f"First lock, {where}", "uv", timing.seconds)


def kibibytes(path: str) -> int:
    run(f"du -skc {path} | tail -1")
    return int(Path("log").read_text().split()[0])


def first_verify(where: str) -> None:
    run("rm -rf memo store first.lock; mlimg build first.toml; cp -a store/memo memo")
    fresh = "rm -rf store/memo store/unpacked; cp -a memo store/memo"
    record(f"First verify, {where}", "mlimg", median("mlimg verify", fresh))
    ratio = kibibytes("store") / kibibytes("store/unpacked")
    record(f"The store over the unpacked image, {where}", "mlimg", ratio)


def with_tool(
    tool: Builder,
    where: str,
    files: str,
    changes: Callable[[Builder, str, Wish], None] = all_changes,
) -> None:
    timings: list[Timing] = []
    while True:
        with registry() as host:
            timings.append(cold(tool, host, files))
            if len(timings) == 3 or timings[0].seconds >= LONG:
                note(f"{COLD}, {where}", tool, sorted(timings)[len(timings) // 2])
                changes(tool, where, Wish(host, files))
                run(tool.forget)
                return


@contextmanager
def default_index(megabytes: int | None) -> Iterator[str]:
    with link(megabytes):
        files = serve()
        Path("settings.toml").write_text(f'index = "{files}/simple"')
        yield files
        Path("settings.toml").write_text("")


def measure(tools: Sequence[Builder], links: list[str]) -> None:
    index(Path("wheels"))
    for where in links:
        with default_index(LINKS[where]) as files:
            for tool in tools:
                with tool.running():
                    with_tool(tool, where, files)
                if tool.name == "mlimg":
                    first_lock(where, files)
                if tool.name == "mlimg" and where == "loopback":
                    record(
                        "Inflating and hashing", "floor", median("floor wheels").seconds
                    )
                    first_verify(where)


@contextmanager
def synthetic_pins(count: int) -> Iterator[None]:
    """In the place of the real ones, in the requirements and on the index."""
    pins = Path("requirements.txt").read_text()
    run("rm -rf made")
    names = [f"p{number}" for number in range(count)]
    for position, name in enumerate(names):
        # By their sizes, no two packages have the same files.
        sizes = ((str(number), 5000 + position) for number in range(100))
        wheel(Path("made"), name, sizes)
    for name in SMALL:
        for file in Path("wheels").glob(f"{name}-*"):
            shutil.copy(file, "made")
    index(Path("made"))
    Path("requirements.txt").write_text("\n".join(names))
    yield
    Path("requirements.txt").write_text(pins)


def growth() -> None:
    """Every row again, for synthetic packages and for ten times as many."""
    for count in (50, 500):
        with synthetic_pins(count), default_index(None) as files:
            with_tool(Mlimg(), f"{count} packages", files)
            first_lock(f"{count} packages", files)
            first_verify(f"{count} packages")
