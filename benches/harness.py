"""Timing commands, and the loopback servers that they talk to."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

RESULTS: dict[str, dict[str, float]] = {}
# The size of each body that the servers have sent.
SENT: list[int] = []
# Ends the name of each result.
SUFFIX: list[str] = []
# Clients have 127.0.0.1, so that a link can tell the two directions apart.
SERVERS = "127.0.0.2"


# What takes so many seconds is run once.
LONG = 30


class Timing(NamedTuple):
    seconds: float
    mebibytes: float


def run(script: str) -> Timing:
    """The memory is the peak of the script's largest process."""
    os.sync()
    command = ["time", "-f", "%M", "-o", "peak", "bash", "-eo", "pipefail", "-c"]
    with open("log", "w") as log:
        started = time.monotonic()
        done = subprocess.run([*command, script], stdout=log, stderr=log, check=False)
        seconds = time.monotonic() - started
    if done.returncode != 0:
        sys.exit(f"failed: {script}\n{Path('log').read_text()[-3000:]}")
    return Timing(seconds, int(Path("peak").read_text()) / 1024)


def median(script: str, before: str = ":") -> Timing:
    """Of three runs, with the highest of their peaks."""
    runs = []
    for _ in range(3):
        run(before)
        runs.append(run(script))
    return Timing(sorted(runs)[1].seconds, max(one.mebibytes for one in runs))


def typical(once: Callable[[int], Timing]) -> Timing:
    """The median of three numbered runs, or the first if that takes long."""
    runs = [once(0)]
    runs += [once(number) for number in (1, 2) if runs[0].seconds < LONG]
    return Timing(
        sorted(runs)[len(runs) // 2].seconds, max(it.mebibytes for it in runs)
    )


def size(layout: str) -> float:
    return sum(blob.stat().st_size for blob in Path(layout).glob("blobs/*/*")) / 1e6


def record(case: str, name: str, value: float | Timing) -> None:
    if isinstance(value, Timing):
        record("Peak memory of mlimg, MiB", f"{case}, {name}", value.mebibytes)
        value = value.seconds
    name += "".join(SUFFIX)
    RESULTS.setdefault(case, {})[name] = round(value, 3)
    print(f"{case}: {name}: {value:.3f}", flush=True)
    Path("results.json").write_text(json.dumps(RESULTS, indent=1))


@contextmanager
def daemon(command: list[str], is_ready: str) -> Iterator[None]:
    with open(f"{command[0]}.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        run(f"for _ in $(seq 300); do {is_ready} && exit; sleep 0.2; done; false")
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def registry() -> Iterator[str]:
    """An empty one."""
    with socket.create_server((SERVERS, 0)) as probe:
        port = probe.getsockname()[1]
    host, folder = f"{SERVERS}:{port}", Path(f"registry-{port}").resolve()
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    settings = {"version": "0.1", "storage": storage, "http": {"addr": host}}
    Path("registry.yml").write_text(json.dumps(settings))
    try:
        with daemon(["docker-registry", "serve", "registry.yml"], f"curl -s {host}"):
            yield host
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Files(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().do_GET()
        size = path.stat().st_size
        start, end = 0, size
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if asked and asked[1]:
            start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
        elif asked:
            start = max(0, size - int(asked[2]))
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.end_headers()
        with open(path, "rb") as file, suppress(ConnectionError):
            SENT.append(self.connection.sendfile(file, start, end - start))

    def end_headers(self) -> None:
        self.send_header("Accept-Ranges", "bytes")
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    # With the default of 5, parallel clients wait whole seconds to connect.
    request_queue_size = 256


def serve() -> str:
    """Serves the working folder until the program ends."""
    server = Server((SERVERS, 0), Files)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{SERVERS}:{server.server_port}"


@contextmanager
def named_server() -> Iterator[str]:
    """The same under a name, as a step's loopback address is its own."""
    url = "http://files.test"
    Path("settings.toml").write_text(f'mirrors."{url}" = "{serve()}"')
    yield url
    Path("settings.toml").write_text("")


def index(wheels: Path) -> None:
    """Lays the wheels out in `simple`, with hashes and metadata as is usual."""
    shutil.rmtree("simple", ignore_errors=True)
    for wheel in wheels.glob("*.whl"):
        folder = Path("simple", wheel.name.split("-")[0].lower().replace("_", "-"))
        folder.mkdir(parents=True, exist_ok=True)
        os.link(wheel, folder / wheel.name)
        with zipfile.ZipFile(wheel) as archive:
            info = min((n for n in archive.namelist() if "/METADATA" in n), key=len)
            (folder / f"{wheel.name}.metadata").write_bytes(archive.read(info))
        link = f"{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
        with open(folder / "index.html", "a") as page:
            page.write(f'<a href="{link}" data-core-metadata="true">{wheel.name}</a>')
