"""Checks of what a quantization wrote. An export that failed can still leave files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from . import tiny
from .stage import Failure, Options, require

TYPES = {"fp8": "torch.float8_e4m3fn", "int8": "torch.int8"}


def written(name: str) -> Path:
    path = Path(tiny.QUANTIZED, name)
    require(path.is_file(), f"the checkpoint has no {name}")
    return path


def tensors_in(name: str) -> dict[str, torch.Tensor]:
    try:
        tensors: dict[str, torch.Tensor] = load_file(written(name))
    except SafetensorError as error:
        raise Failure(f"{name} is damaged: {error}") from error
    for key, tensor in tensors.items():
        require(tensor.float().isfinite().all(), f"{key} has NaN or infinite values")
        require(
            "scal" not in key or (tensor.float() > 0).all(),
            f"the scale {key} is not positive",
        )
    return tensors


def require_algorithm(config: Any, options: Options) -> None:
    stated = config.get("quantization") or {}
    found = stated.get("quant_algo"), stated.get("kv_cache_quant_algo")
    is_right = (
        found == ("FP8", "FP8")
        if options.precision == "fp8"
        else str(found[0]).startswith("W8A8")
    )
    require(
        is_right,
        f"its config has {found[0]} weights and a {found[1]} KV cache, not {options.precision}",
    )


def require_quantized(
    tensors: dict[str, torch.Tensor], layer: str, scales: list[str], options: Options
) -> None:
    for name in ["weight", *scales]:
        require(f"{layer}.{name}" in tensors, f"it has no {layer}.{name}")
    found = str(tensors[f"{layer}.weight"].dtype)
    require(
        found == TYPES[options.precision],
        f"{layer}.weight is {found}, not {options.precision}",
    )


def hugging_face(options: Options) -> str:
    """Also runs the original model with the stored weights, which shows damage anywhere in them."""
    require_algorithm(json.loads(written("hf_quant_config.json").read_text()), options)
    tensors, model = tensors_in("model.safetensors"), tiny.load("cpu")
    layers = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for layer in layers:
        require_quantized(tensors, layer, ["weight_scale", "input_scale"], options)
        weight = tensors[f"{layer}.weight"].float() * tensors[
            f"{layer}.weight_scale"
        ].float().reshape(-1, 1)
        tensors[f"{layer}.weight"] = weight * tensors.get(f"{layer}.pre_quant_scale", 1)
    missing = model.load_state_dict(tensors, strict=False).missing_keys
    require(not missing, f"it has no {', '.join(missing)}")
    return f"{len(layers)} {options.precision} layers with scales; reloaded, {tiny.compare(model)}"


def tensorrt_llm(options: Options) -> str:
    config = json.loads(written("config.json").read_text())
    require_algorithm(config, options)
    split = config.get("mapping", {}).get("tp_size")
    require(
        split == options.ranks, f"it is split for {split} ranks, not {options.ranks}"
    )
    parts = ["attention.qkv", "attention.dense", "mlp.fc", "mlp.gate", "mlp.proj"]
    for rank in range(options.ranks):
        tensors = tensors_in(f"rank{rank}.safetensors")
        for block in (f"transformer.layers.{number}" for number in range(tiny.LAYERS)):
            for part in parts:
                require_quantized(
                    tensors,
                    f"{block}.{part}",
                    ["weights_scaling_factor", "activation_scaling_factor"],
                    options,
                )
            cache_scale = f"{block}.attention.kv_cache_scaling_factor"
            require(
                options.precision != "fp8" or cache_scale in tensors,
                f"it has no {cache_scale}",
            )
    return f"{tiny.LAYERS * len(parts)} {options.precision} layers with scales, on each of {options.ranks} ranks"
