"""Stands in for TensorRT-LLM. Its tokens are the original model's.

It takes only arguments that both 0.18 and 1.2 take.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

FAULT = os.environ.get("FAULT")


def mpi_rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", "0"))


def continued(prompt, count):
    import torch

    scores = torch.load("expected.pt")[:, -1]
    row = 0 if prompt[0] == 3 else 1
    return [
        int(scores[row].argmin() if FAULT == "garbage" else scores[row].argmax())
    ] * count


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    top_k: int = 0


class LLM:
    def __init__(
        self,
        model,
        tokenizer=None,
        tensor_parallel_size=1,
        *,
        kv_cache_config,
        max_batch_size,
        max_num_tokens,
    ):
        assert (
            Path(model, "hf_quant_config.json").exists()
            and Path(tokenizer, "tokenizer.json").exists()
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def generate(self, inputs, sampling_params=None):
        answers = (continued(prompt, sampling_params.max_tokens) for prompt in inputs)
        return [
            SimpleNamespace(outputs=[SimpleNamespace(token_ids=tokens)])
            for tokens in answers
        ]
