"""Wheels and layers of a chosen size, from seeded bytes."""

from __future__ import annotations

import base64
import hashlib
import json
import random
import subprocess
import tarfile
import zipfile
from pathlib import Path
from typing import Iterable, Iterator

NOISE = random.Random(0).getrandbits(8 << 20).to_bytes(1 << 20, "little")
Members = Iterable["tuple[str, int]"]


def content(size: int, noisy: float) -> Iterator[bytes]:
    """Each 32 KiB starts with that share of noise, which deflate cannot shrink."""
    for start in range(0, size, 1 << 15):
        length, place = min(size - start, 1 << 15), (start + size) % (900 << 10)
        yield NOISE[place : place + int(length * noisy)].ljust(length, b"\0")


def wheel(folder: Path, name: str, members: Members, noisy: float = 0.4) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
    rows = [f"{info}/{file},," for file in ("METADATA", "WHEEL", "RECORD")]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member, size in members:
            hasher = hashlib.sha256()
            with archive.open(f"{name}/{member}", "w", force_zip64=True) as file:
                for piece in content(size, noisy):
                    file.write(piece)
                    hasher.update(piece)
            digest = base64.urlsafe_b64encode(hasher.digest()).decode().rstrip("=")
            rows.append(f"{name}/{member},sha256={digest},{size}")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
        archive.writestr(f"{info}/METADATA", metadata)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "\n".join(rows))


def tar(members: Members, noisy: float) -> Iterator[bytes]:
    for name, size in members:
        header = tarfile.TarInfo(name)
        header.size = size
        yield header.tobuf(tarfile.GNU_FORMAT)
        yield from content(size, noisy)
        yield bytes(-size % 512)
    yield bytes(1024)


class Layout:
    """An OCI layout that starts as a copy of the layout `base`."""

    def __init__(self, name: str) -> None:
        self.folder = Path(name)
        copy = f"rm -rf {name}; cp -rl base {name}; rm {name}/index.json"
        subprocess.run(copy, shell=True, check=True)
        (entry,) = json.loads(Path("base/index.json").read_text())["manifests"]
        self.manifest = json.loads(self.blob(entry["digest"]).read_text())
        config = self.blob(self.manifest["config"]["digest"])
        self.config = json.loads(config.read_text())

    def blob(self, digest: str) -> Path:
        return self.folder / "blobs" / digest.replace(":", "/")

    def adopt(self, file: Path, kind: str, digest: str) -> dict[str, object]:
        size = file.stat().st_size
        file.rename(self.blob(f"sha256:{digest}"))
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": size}

    def add(self, chunks: Iterable[bytes], level: int = 1) -> None:
        """Compresses a tar on all cores, and hashes it on the way in and out."""
        command = f"pigz -{level} | tee layer.tgz | openssl dgst -sha256 -r"
        hasher, pipe = hashlib.sha256(), subprocess.PIPE
        with subprocess.Popen(command, shell=True, stdin=pipe, stdout=pipe) as pigz:
            assert pigz.stdin
            for chunk in chunks:
                hasher.update(chunk)
                pigz.stdin.write(chunk)
            digest = pigz.communicate()[0][:64].decode()
        layer = self.adopt(Path("layer.tgz"), "layer.v1.tar+gzip", digest)
        self.manifest["layers"].append(layer)
        self.config["rootfs"]["diff_ids"].append(f"sha256:{hasher.hexdigest()}")
        self.config["history"].append({})

    def document(self, kind: str, value: object) -> dict[str, object]:
        text = json.dumps(value).encode()
        Path("document").write_bytes(text)
        digest = hashlib.sha256(text).hexdigest()
        return self.adopt(Path("document"), f"{kind}.v1+json", digest)

    def save(self) -> None:
        self.manifest["config"] = self.document("config", self.config)
        entry = self.document("manifest", self.manifest)
        index = {"schemaVersion": 2, "manifests": [entry]}
        (self.folder / "index.json").write_text(json.dumps(index))
