"""TensorRT-LLM's own way from a model to tokens."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path

import torch

from . import tiny
from .stage import Options, command, require

ENGINES = "engines"
NEW_TOKENS = 8
# The LLM class of 0.18 takes no lengths. Without them, the model's own applies.
LIMITS = {"max_batch_size": 2, "max_num_tokens": 256}
# By default the KV cache takes nine tenths of the GPU's memory.
CACHED_TOKENS = 2048


def quantize(options: Options) -> str:
    from tensorrt_llm.quantization import quantize_and_export

    is_fp8 = options.precision == "fp8"
    quantize_and_export(
        model_dir=tiny.MODEL,
        device="cuda",
        calib_dataset=tiny.CALIBRATION,
        dtype="float16",
        qformat="fp8" if is_fp8 else "int8_sq",
        kv_cache_dtype="fp8" if is_fp8 else None,
        calib_size=len(tiny.ROWS),
        batch_size=1,
        calib_max_seq_length=len(tiny.ROWS[0]),
        awq_block_size=128,
        output_dir=tiny.QUANTIZED,
        tp_size=options.ranks,
        pp_size=1,
        cp_size=1,
        seed=1,
        tokenizer_max_seq_length=128,
    )
    return "with quantize_and_export"


def build(options: Options) -> str:
    flags = {
        "checkpoint_dir": tiny.QUANTIZED,
        "output_dir": ENGINES,
        "max_input_len": 64,
        "max_seq_len": 128,
        **LIMITS,
    }
    if options.precision == "fp8":
        # As MLPerf has them. Their defaults differ between versions.
        flags.update(use_paged_context_fmha="enable", use_fp8_context_fmha="enable")
    code = subprocess.call(
        ["trtllm-build", *(f"--{name}={value}" for name, value in flags.items())]
    )
    require(code == 0, f"trtllm-build exited with {code}")
    engines = [Path(ENGINES, f"rank{rank}.engine") for rank in range(options.ranks)]
    for path in [*engines, Path(ENGINES, "config.json")]:
        require(
            path.is_file() and path.stat().st_size, f"trtllm-build wrote no {path.name}"
        )
    stated = json.loads(Path(ENGINES, "config.json").read_text())["pretrained_config"][
        "quantization"
    ]["quant_algo"]
    require(stated, "the engine is not quantized")
    return f"{len(engines)} of {sum(path.stat().st_size for path in engines) >> 20} MiB in all, {stated}"


def generate_as_rank(_: Options) -> None:
    import tensorrt_llm
    from tensorrt_llm.runtime import ModelRunnerCpp

    rank = tensorrt_llm.mpi_rank()
    runner = ModelRunnerCpp.from_dir(
        engine_dir=ENGINES, rank=rank, max_tokens_in_paged_kv_cache=CACHED_TOKENS
    )
    result = runner.generate(
        batch_input_ids=[
            torch.tensor(prompt, dtype=torch.int32) for prompt in tiny.PROMPTS
        ],
        max_new_tokens=NEW_TOKENS,
        end_id=tiny.END,
        pad_id=tiny.END,
        return_dict=True,
        output_sequence_lengths=True,
    )
    if rank == 0:
        rows = zip(tiny.PROMPTS, result["output_ids"], result["sequence_lengths"])
        new = [
            ids[0][len(prompt) : int(length[0])].tolist()
            for prompt, ids, length in rows
        ]
        Path("tokens.json").write_text(json.dumps(new))


def generate(options: Options) -> str:
    if options.ranks == 1:
        generate_as_rank(options)
    else:
        require(shutil.which("mpirun"), "there is no mpirun, which several ranks need")
        launcher = [
            "mpirun",
            "-n",
            str(options.ranks),
            "--allow-run-as-root",
            "--oversubscribe",
        ]
        code = subprocess.call(
            launcher + command("with_tensorrt_llm.generate_as_rank", options)
        )
        require(code == 0, f"mpirun exited with {code}")
    return tiny.judge(json.loads(Path("tokens.json").read_text()))


def generate_without_engine(options: Options) -> str:
    from tensorrt_llm import LLM, SamplingParams
    from tensorrt_llm.llmapi import KvCacheConfig

    is_quantized = options.precision == "fp8" and Path(tiny.QUANTIZED).exists()
    with LLM(
        model=tiny.QUANTIZED if is_quantized else tiny.MODEL,
        tokenizer=tiny.MODEL,
        tensor_parallel_size=options.ranks,
        kv_cache_config=KvCacheConfig(max_tokens=CACHED_TOKENS),
        **LIMITS,
    ) as model:
        results = model.generate(
            tiny.PROMPTS, SamplingParams(max_tokens=NEW_TOKENS, top_k=1)
        )
    detail = tiny.judge([list(result.outputs[0].token_ids) for result in results])
    return f"{detail}; {'FP8' if is_quantized else 'not quantized'}, and with no engine"
