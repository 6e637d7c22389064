"""One plain Dockerfile through each builder, with the manifest beside it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import floors
import node
import wheels
from harness import Timing, index, record, registry, run, typical
from peers import Builder, Mlimg
from wheels import note, push_base

OLD_PIN, NEW_PIN = wheels.VERSIONS
MOUNTS = "--mount=type=cache,target=/cache --mount=type=bind,src=uv,target=/uv"
INSTALLERS = {
    "uv": "/uv pip install --system --link-mode copy --compile-bytecode",
    "pip": "pip install",
}
OPTIONS = "-q --break-system-packages --cache-dir /cache --no-deps"
# A step's loopback address is its own, so mlimg reaches the index by a name.
NAMED_INDEX = "http://files.test"


def write_context(host: str, files: str, installer: str, pin: str) -> None:
    server = files.removeprefix("http://")
    source = f"--index-url {files}/simple --trusted-host {server}"
    install = f"{INSTALLERS[installer]} {OPTIONS} {source} -r /requirements.txt"
    lines = [f"FROM {host}/base", "COPY requirements.txt /"]
    lines += [f"RUN {MOUNTS} {install}", "COPY code /app/"]
    run('mkdir -p plain; cp -pu "$(command -v uv)" plain; echo first >plain/code')
    pins = Path("requirements.txt").read_text()
    Path("plain/requirements.txt").write_text(f"{pins}\n{pin}\n")
    Path("plain/Dockerfile").write_text("\n".join(lines))


def added_by_hand(tool: Builder, host: str, files: str, number: int) -> Timing:
    """A peer's quickest way to one more package: a line after the large one."""
    write_context(host, files, "uv", OLD_PIN)
    name = wheels.SMALL[1:][number % 2]
    # uv would compile all that is installed again.
    install = f"/uv pip install --system {OPTIONS} --index-url {files}/simple {name}"
    folder = f"/usr/local/lib/python3.11/dist-packages/{name}"
    line = f"RUN {MOUNTS} {install} && python3 -m compileall -q {folder} #{number}"
    dockerfile = Path("plain/Dockerfile")
    dockerfile.write_text(
        dockerfile.read_text().replace("COPY code", f"{line}\nCOPY code")
    )
    return run(tool.build_and_push("plain", f"{host}/plain:more"))


def with_peer(tool: Builder, files: str, installer: str, where: str) -> None:
    with registry() as host:
        push_base(host, "base")
        old = f"{host}/plain:old"
        new = f"{host}/plain:new"
        run(f"{tool.forget}; rm -rf plain")
        write_context(host, files, installer, OLD_PIN)
        case = f"A Dockerfile with {installer}, {where}"
        if tool.name == "buildah":
            floors.step(case, tool, old)
        note(case, tool, run(tool.build_and_push("plain", old)))
        if installer == "uv":
            timing = typical(lambda number: added_by_hand(tool, host, files, number))
            note(f"{wheels.WHEEL}, {where}", tool, timing)
            write_context(host, files, installer, NEW_PIN)
            note(f"One pin, {where}", tool, run(tool.build_and_push("plain", new)))
            node.record_update(where, tool.name, old, new)
        run(tool.forget)
        # Both peers make one gzip layer of the same files.
        if installer == "uv" and tool.name == "buildah":
            node.pull(where, tool.name, old, new)


def with_lock(installer: str, where: str) -> None:
    """It leaves the context with its first lock in `first`."""
    with registry() as host:
        push_base(host, "base")
        old = f"{host}/plain:old"
        new = f"{host}/plain:new"
        zstd = f"{host}/plain:zstd"
        run("rm -rf store plain first")
        write_context(host, NAMED_INDEX, installer, OLD_PIN)
        case = f"A Dockerfile with {installer}, {where}"
        record(case, "mlimg, writing the lock", run(f"mlimg build plain --push {old}"))
        floors.upload(case, old, f"{host}/base")
        run("cp -a plain first")
        if installer == "uv":
            write_context(host, NAMED_INDEX, installer, NEW_PIN)
            timing = run(f"mlimg build plain --push {new}")
            record(f"One pin, {where}", "mlimg, writing the lock", timing)
            node.record_update(where, "mlimg", old, new)
            timing = run(f"mlimg build plain --compression zstd --push {zstd}")
            record(f"The same image in zstd, {where}", "mlimg", timing)
            run("rm -rf store")
            node.pull(where, "mlimg", old, new)
            node.pull(where, "mlimg, zstd", zstd)
        for flag in ("--locked", "--no-lock"):
            on_an_empty_store(host, installer, where, flag)


def on_an_empty_store(host: str, installer: str, where: str, flag: str) -> None:
    """`host` has the base that the Dockerfile names."""
    with registry() as empty:
        push_base(empty, "base")
        run("rm -rf store")
        timing = run(f"mlimg build first {flag} --push {empty}/plain")
        record(f"A Dockerfile with {installer}, {where}", f"mlimg {flag}", timing)
        if installer == "uv" and flag == "--no-lock":
            write_context(host, NAMED_INDEX, installer, NEW_PIN)
            timing = run(f"mlimg build plain {flag} --push {empty}/plain")
            record(f"One pin, {where}", f"mlimg {flag}", timing)
        run("rm -rf store")


def name_the_index(files: str) -> None:
    with open("settings.toml", "a") as settings:
        settings.write(f'\nmirrors."{NAMED_INDEX}" = "{files}"')


def measure(tools: Sequence[Builder], installers: list[str]) -> None:
    where = "beside a plain Dockerfile"
    index(Path("wheels"))
    with wheels.default_index(None) as files:
        name_the_index(files)
        for installer in installers:
            for tool in tools:
                with tool.running():
                    if isinstance(tool, Mlimg):
                        with_lock(installer, where)
                    else:
                        with_peer(tool, files, installer, where)
                if isinstance(tool, Mlimg) and installer == "uv":
                    wheels.with_tool(tool, where, files, wheels.one_more_wheel)


def growth() -> None:
    for count in (50, 500):
        with wheels.synthetic_pins(count), wheels.default_index(None) as files:
            name_the_index(files)
            with_lock("uv", f"{count} packages")
