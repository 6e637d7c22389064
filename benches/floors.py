"""Two parts of a Dockerfile's first build that no builder can leave out.

The image's files are known only when the step has ended, so the two add up.
"""

from __future__ import annotations

import re
from pathlib import Path

import node
from harness import record, registry, run
from peers import Builder

AT_ONCE = 4


def step(case: str, peer: Builder, tag: str) -> None:
    """The one `RUN` of `plain`, in the peer's sandbox and by its own clock."""
    dockerfile = Path("plain/Dockerfile")
    text = dockerfile.read_text()
    # It then fails, so that nothing is captured.
    timed = r"\1 date +clock=%s.%N && \2 && date +clock=%s.%N && false"
    dockerfile.write_text(re.sub(r"(RUN(?: --\S+)+) (.*)", timed, text))
    run(f"({peer.build_and_push('plain', tag)}) || true")
    start, end = re.findall(r"clock=([0-9.]+)", Path("log").read_text())
    record(case, f"the step alone, in {peer.name}", float(end) - float(start))
    dockerfile.write_text(text)
    run(peer.forget)


def upload(case: str, image: str, base: str) -> None:
    """The finished layers in mlimg's store, with curl, to an empty registry."""
    layers = set(node.layers_of(image)) - set(node.layers_of(base))
    largest_first = sorted(layers, key=lambda layer: -layer[1])
    hashes = [digest.removeprefix("sha256:") for digest, _ in largest_first]
    with registry() as host:
        start = f"curl -fsS -X POST -w '%header{{location}}' {host}/v2/a/blobs/uploads/"
        send = f'curl -fsS -T store/blobs/$1 "$({start})&digest=sha256:$1"'
        Path("upload.sh").write_text(send)
        each = f"xargs -n 1 -P {AT_ONCE} sh upload.sh"
        record(
            case, "the upload alone", run(f"echo {' '.join(hashes)} | {each}").seconds
        )
