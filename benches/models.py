"""10 GB of shards from a loopback Hub."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from harness import SENT, median, record, run, serve
from synthetic import content

CASE = "A model of 10 GB"
COMMIT, SHARDS, SIZE = "1" * 40, 5, 2 * 10**9
FILES = Path("org/large/resolve", COMMIT)


def write(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def shard(number: int) -> dict[str, object]:
    tensor = {"dtype": "U8", "shape": [SIZE], "data_offsets": [0, SIZE]}
    header = json.dumps({f"w{number}": tensor}).encode()
    path = FILES / f"model-{number:05}-of-{SHARDS:05}.safetensors"
    with open(path, "w+b") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(content(SIZE, noisy=1))
        size = file.tell()
        file.seek(0)
        lfs = {"oid": hashlib.file_digest(file, "sha256").hexdigest()}
    return {"type": "file", "path": path.name, "size": size, "lfs": lfs}


def measure() -> None:
    FILES.mkdir(parents=True, exist_ok=True)
    api = Path("api/models/org/large")
    write(api / "revision/main", {"sha": COMMIT})
    write(api / "tree" / COMMIT, [shard(number + 1) for number in range(SHARDS)])
    os.environ["HF_ENDPOINT"] = url = serve()
    Path("model.toml").write_text('model.large.repo = "org/large"')
    record(CASE, "lock", median("mlimg lock model.toml", "rm -rf store model.lock"))

    one = f"curl -fsS {url}/{FILES}/$0 | tee bare/$0 | openssl sha256"
    bare = f"ls {FILES} | xargs -n1 -P{SHARDS} sh -c '{one}'"
    record(CASE, "curl and openssl", median(bare, "rm -rf bare; mkdir bare").seconds)
    record(CASE, "build", median("mlimg build model.lock", "rm -rf bare store"))
    stored = sum(path.stat().st_size for path in Path("store").rglob("*"))
    record(CASE, "copies in the store", stored / (SHARDS * SIZE))

    half = f'[ "$(du -sb store | cut -f1)" -gt {SHARDS * SIZE // 2} ]'
    start = "rm -rf store; mkdir store; mlimg build model.lock &"
    run(f"{start} until {half}; do sleep 0.05; done; kill -9 $!")
    SENT.clear()
    run("mlimg build model.lock")
    record(CASE, "fetched after a kill halfway, %", 100 * sum(SENT) / (SHARDS * SIZE))
    run("rm -rf store org api")
    del os.environ["HF_ENDPOINT"]
