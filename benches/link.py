"""A network of the benchmark's own, in which the servers may be behind a slow link."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from harness import SERVERS, run

NEW_NETWORK = 0x40000000


@contextmanager
def link(megabytes: int | None) -> Iterator[None]:
    """So many a second go each way. The machine's own loopback device is left alone."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(NEW_NETWORK) != 0:
            raise OSError(os.strerror(ctypes.get_errno()))
        run("ip link set lo up")
        if megabytes:
            run("tc qdisc add dev lo root handle 1: htb")
            rate = f"htb rate {megabytes}mbps burst 1m cburst 1m quantum 65536"
            for number, end in enumerate(["src", "dst"], 1):
                match = f"u32 match ip {end} {SERVERS} flowid 1:{number}"
                run(f"tc class add dev lo parent 1: classid 1:{number} {rate}")
                run(f"tc filter add dev lo parent 1: {match}")
        try:
            yield
        finally:
            libc.setns(outside.fileno(), NEW_NETWORK)
