"""Stages that need only torch."""

from __future__ import annotations

import os

import torch
import torch.distributed
import torch.multiprocessing

from .stage import Options, require


def small_integers(seed: int) -> torch.Tensor:
    """Every precision holds these, and their products' sums, exactly."""
    return torch.randint(
        -3, 4, (128, 128), generator=torch.Generator().manual_seed(seed)
    ).float()


def product(options: Options) -> str:
    left, right = small_integers(1), small_integers(2)
    for rank in range(options.ranks):
        found = left.to(f"cuda:{rank}").half() @ right.to(f"cuda:{rank}").half()
        require(
            torch.equal(found.float().cpu(), left @ right),
            f"GPU {rank} computed a wrong matrix product",
        )
    return f"a matrix product with torch {torch.__version__}"


def fp8_product(_: Options) -> str:
    left, right, one = (
        small_integers(1),
        small_integers(2),
        torch.ones((), device="cuda"),
    )
    in_fp8 = [matrix.to("cuda").to(torch.float8_e4m3fn) for matrix in (left, right)]
    found = torch._scaled_mm(
        in_fp8[0], in_fp8[1].t(), scale_a=one, scale_b=one, out_dtype=torch.float32
    )
    # Before 2.5, it also returns the largest value.
    found = found[0] if isinstance(found, tuple) else found
    require(
        torch.equal(found.cpu(), left @ right.t()),
        "the GPU computed a wrong FP8 matrix product",
    )
    return "the right numbers"


def reduce_as(rank: int, ranks: int) -> None:
    torch.cuda.set_device(rank)
    meeting = f"file://{os.path.abspath('ranks')}"
    torch.distributed.init_process_group(
        "nccl", init_method=meeting, rank=rank, world_size=ranks
    )
    # Large enough to need NCCL's shared memory and pinned buffers.
    values = torch.full((1 << 22,), rank + 1.0, device=f"cuda:{rank}")
    torch.distributed.all_reduce(values)
    require((values == ranks * (ranks + 1) / 2).all(), f"GPU {rank} got a wrong sum")
    torch.distributed.destroy_process_group()


def all_reduce(options: Options) -> str:
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(reduce_as, args=(options.ranks,), nprocs=options.ranks)
    return f"the right sum on {options.ranks} GPUs"
