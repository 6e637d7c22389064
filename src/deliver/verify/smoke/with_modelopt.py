"""Quantizes with ModelOpt alone, on the GPU or the CPU."""

from __future__ import annotations

import copy
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint

from . import tiny
from .stage import Options, require


def settings(precision: str) -> Any:
    if precision == "int8":
        return copy.deepcopy(mtq.INT8_SMOOTHQUANT_CFG)
    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    # Older versions have no preset for the KV cache, and the newest have lists for dictionaries.
    by_hand = {
        f"*.{part}_proj.output_quantizer": {
            "num_bits": (4, 3),
            "axis": None,
            "enable": True,
        }
        for part in "kv"
    }
    cache = copy.deepcopy(
        getattr(mtq, "FP8_KV_CFG", {"quant_cfg": by_hand})["quant_cfg"]
    )
    if isinstance(cache, list):
        config["quant_cfg"] += cache
    else:
        config["quant_cfg"].update(
            {key: value for key, value in cache.items() if key != "default"}
        )
    return config


def quantize(options: Options) -> str:
    model = tiny.load(options.device)
    before = tiny.logits(model)
    mtq.quantize(model, settings(options.precision), tiny.logits)
    # Some versions return from that with a model that cannot run, or gives NaN.
    detail = tiny.compare(model)
    require(
        not torch.equal(before, tiny.logits(model)),
        "its outputs are unchanged, so nothing was quantized",
    )
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=tiny.QUANTIZED)
    return detail
