"""mlimg and its peers, each driven as a skilled user would, from a wish to a push."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from harness import daemon, run


@dataclass(frozen=True)
class Wish:
    """An image with `requirements.txt` and `code`, and perhaps one more package."""

    host: str
    files: str
    base: str = "base"
    wheel: str = ""
    deb: str = ""
    name: str = "app"
    uses_cache: bool = False


class Builder(ABC):
    name: str
    # Empties its caches.
    forget: str

    @abstractmethod
    def command(self, wish: Wish) -> str:
        """Writes the project's files, and returns what builds and pushes it."""

    @abstractmethod
    def build_and_push(self, context: str, tag: str, uses_cache: bool = False) -> str:
        """The quickest command for the Dockerfile in `context`."""

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()


class Mlimg(Builder):
    name = "mlimg"
    forget = "rm -rf store"

    def command(self, wish: Wish) -> str:
        wheels = json.dumps(wish.wheel.split())
        text = f"""\
base.image = "{wish.host}/{wish.base}"
pip = {{ requirements = ["requirements.txt"], packages = {wheels} }}
copy = [{{ from = "code", to = "/app/", late = true, pin = false }}]
"""
        if wish.deb:
            text += f"""\
[apt]
packages = ["{wish.deb}"]
base-sources = false
repository = [{{ url = "{wish.files}/debs", suite = "./", trusted = true }}]
"""
        Path(f"{wish.name}.toml").write_text(text)
        cache = f"--cache {wish.host}/cache" if wish.uses_cache else ""
        push = f"--push {wish.host}/{wish.name} --json >pushed.json"
        return f"mlimg build {wish.name}.toml {cache} {push}"

    def build_and_push(self, context: str, tag: str, uses_cache: bool = False) -> str:
        cache = f"--cache {tag}-cache" if uses_cache else ""
        return f"mlimg build {context} {cache} --push {tag}"


def write_context(wish: Wish) -> None:
    """Split by hand, so that what changes comes after the large layer."""
    mounts = "RUN --mount=type=cache,target=/cache --mount=type=bind,src=in,target=/in"
    uv = f"{mounts} /in/uv pip install -q --system --break-system-packages"
    uv += f" --cache-dir /cache --link-mode copy --index-url {wish.files}/simple"
    lines = [f"FROM {wish.host}/{wish.base}"]
    lines.append(f"{uv} --compile-bytecode --no-deps -r /in/requirements.txt")
    if wish.wheel:
        # uv would compile all that is installed again.
        site = "/usr/local/lib/python3.11/dist-packages"
        lines.append(
            f"{uv} {wish.wheel} && python3 -m compileall -q {site}/{wish.wheel}"
        )
    if wish.deb:
        source = f"echo 'deb [trusted=yes] {wish.files}/debs ./' >/etc/apt/sources.list"
        lines.append(f"RUN {source} && apt-get update && apt-get install -y {wish.deb}")
    lines.append("COPY code /app/")
    run("mkdir -p context/in; cp code context")
    run('cp -pu requirements.txt "$(command -v uv)" context/in')
    Path("context/Dockerfile").write_text("\n".join(lines))


class Buildah(Builder):
    name = "buildah"
    forget = "rm -rf buildah buildah-run tmp"

    def command(self, wish: Wish) -> str:
        write_context(wish)
        tag = f"{wish.host}/{wish.name}"
        return self.build_and_push("context", tag, wish.uses_cache)

    def build_and_push(self, context: str, tag: str, uses_cache: bool = False) -> str:
        # It insists on netavark, though isolation by chroot never runs that.
        run("mkdir -p helpers; ln -sf /bin/true helpers/netavark")
        helpers = f"[engine]\nhelper_binaries_dir = ['{Path.cwd()}/helpers']"
        Path("containers.conf").write_text(helpers)
        program = "TMPDIR=$PWD/tmp CONTAINERS_CONF=$PWD/containers.conf"
        # Its mounts then end with it.
        program += " unshare --mount buildah --root $PWD/buildah"
        program += " --runroot $PWD/buildah-run --storage-driver overlay"
        flags = "--layers --isolation chroot --tls-verify=false"
        flags += " --ulimit nofile=4096:4096 --ulimit nproc=4096:4096"
        if not uses_cache:
            return f"mkdir -p tmp; {program} build {flags} -t docker://{tag} {context}"
        # It cannot fill a cache from an image that goes straight to a registry.
        flags += f" --cache-from {tag}-cache --cache-to {tag}-cache"
        push = f"{program} push --tls-verify=false {tag}"
        return f"mkdir -p tmp; {program} build {flags} -t {tag} {context}; {push}"


class BuildKit(Builder):
    name = "BuildKit"
    forget = "docker system prune -af; docker builder prune -af"

    def command(self, wish: Wish) -> str:
        write_context(wish)
        tag = f"{wish.host}/{wish.name}"
        return self.build_and_push("context", tag, wish.uses_cache)

    def build_and_push(self, context: str, tag: str, uses_cache: bool = False) -> str:
        flags = "--network host --progress plain --build-arg BUILDKIT_INLINE_CACHE=1"
        flags += f" --cache-from {tag}" if uses_cache else ""
        return f"docker build {flags} -t {tag} {context}; docker push {tag}"

    @contextmanager
    def running(self) -> Iterator[None]:
        """An engine of its own, as this removes all images."""
        here = Path.cwd()
        os.environ["DOCKER_HOST"] = socket = f"unix://{here}/docker.socket"
        os.environ["DOCKER_BUILDKIT"] = "1"
        Path("docker.json").write_text("{}")
        engine = ["dockerd", "--host", socket, "--storage-driver=overlay2"]
        engine += [f"--data-root={here}/docker", f"--exec-root={here}/docker-run"]
        engine += [f"--pidfile={here}/pid", "--bridge=none", "--iptables=false"]
        engine += [f"--containerd-namespace=bench-{os.getpid()}"]
        with daemon([*engine, "--config-file=docker.json"], "docker info"):
            yield
