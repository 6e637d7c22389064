"""The same builds on the host, and in a container with no privilege and no volume."""

from __future__ import annotations

from pathlib import Path

import dockerfiles
import wheels
from harness import index, record, registry, run
from peers import BuildKit, Mlimg, Wish

# Memory that cannot be reclaimed, under the names of either version of cgroups.
WATCHED = r"""
stat=$(ls /sys/fs/cgroup/memory.stat /sys/fs/cgroup/memory/memory.stat 2>/dev/null)
while sleep 0.2; do
    awk '/^(anon|rss|shmem) / { sum += $2 } END { printf "%d\n", sum / 1048576 }' $stat
done >/tmp/memory &
"$@" || exit
echo "most: $(sort -n /tmp/memory | tail -1)"
"""
IMAGE = """\
FROM oci:../base
COPY mlimg uv /usr/local/bin/
COPY . /project
WORKDIR /project
ENV MLIMG_CONFIG=settings.toml
"""
FLAGS = "--network host --security-opt seccomp=unconfined"
FLAGS += " --security-opt apparmor=unconfined"


def compare(case: str, command: str) -> None:
    """`command` lacks only the registry's host, at its end."""
    with registry() as host:
        wheels.push_base(host, "base")
        run("rm -rf store")
        record(case, "on the host", run(f"{command} {host}/app").seconds)
        run("rm -rf store")
    with registry() as host:
        wheels.push_base(host, "base")
        timing = run(f"docker run {FLAGS} mlimg sh watched {command} {host}/app")
        record(case, "in a container", timing.seconds)
        most = Path("log").read_text().split("most: ")[-1]
        record(f"{case}, MiB", "in a container", int(most))
        run("docker container prune --force")


def measure() -> None:
    index(Path("wheels"))
    with wheels.default_index(None) as files, registry() as host, BuildKit().running():
        dockerfiles.name_the_index(files)
        wheels.push_base(host, "base")
        run("rm -rf store plain inside app.lock; mkdir inside; echo first >code")
        Mlimg().command(Wish(host, files))
        dockerfiles.write_context(
            host, dockerfiles.NAMED_INDEX, "uv", dockerfiles.OLD_PIN
        )
        Path("inside/Dockerfile").write_text(IMAGE)
        Path("inside/watched").write_text(WATCHED)
        project = "app.toml app.lock code requirements.txt settings.toml plain"
        programs = '"$(command -v mlimg)" "$(command -v uv)"'
        run(f"mlimg lock app.toml; cp -aL {project} {programs} inside")
        run("mlimg buildx build --load -t mlimg inside")
        compare("The manifest in a container", "mlimg build app.toml --locked --push")
        compare("The Dockerfile in a container", "mlimg build plain --no-lock --push")
        run(BuildKit.forget)
