"""A step that downloads 2 GB, while it is recorded and while it is replayed."""

from __future__ import annotations

from pathlib import Path

from harness import named_server, record, run
from synthetic import content

CASE = "A step that downloads 2 GB"
FETCH = "import urllib.request as r; r.urlretrieve('{url}/large', '/large')"


def measure() -> None:
    with open("large", "wb") as file:
        file.writelines(content(2 * 10**9, noisy=1))
    run("rm -rf store Dockerfile.lock")
    with named_server() as url:
        fetch = FETCH.format(url=url)
        Path("Dockerfile").write_text(f'FROM oci:base\nRUN python3 -c "{fetch}"\n')
        record(CASE, "locking, which records and replays", run("mlimg lock Dockerfile"))
    run("rm -rf large store/memo/step-*")
    record(CASE, "replaying", run("mlimg build Dockerfile.lock --offline"))
    run("rm -rf store")
