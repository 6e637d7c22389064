"""A tiny random Llama with its tokenizer and calibration text, and what it is known to compute."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from .stage import Options, require

# TensorRT-LLM picks code paths by substrings of these, so they are fixed and relative.
MODEL, CALIBRATION, QUANTIZED = "model", "calibration", "quantized"
VOCABULARY, LAYERS, END = 512, 2, 2
# Eight rows of sixteen tokens, past the special ones.
ROWS = [
    [3 + (row * 101 + column * column * 7) % (VOCABULARY - 3) for column in range(16)]
    for row in range(8)
]
PROMPTS = ROWS[:2]


def make(options: Options) -> str:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(1)
    # The 70B's head size, with heads that divide among the ranks.
    groups = max(2, options.ranks)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256 * groups,
        intermediate_size=512 * groups,
        num_hidden_layers=LAYERS,
        num_attention_heads=2 * groups,
        num_key_value_heads=groups,
        max_position_embeddings=256,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=END,
    )
    model = LlamaForCausalLM(config).eval()
    # So that it never ends a text at once.
    model.lm_head.weight.data[END] = 0
    torch.save(logits(model), "expected.pt")
    model.half().save_pretrained(MODEL)

    words = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    tokenizer = Tokenizer(
        models.WordLevel(
            {word: number for number, word in enumerate(words)}, unk_token=words[0]
        )
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {
        "unk_token": words[0],
        "bos_token": words[1],
        "eos_token": words[END],
        "pad_token": words[END],
    }
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        MODEL
    )
    Path(CALIBRATION).mkdir()
    lines = (
        json.dumps({"text": " ".join(words[number] for number in row)}) + "\n"
        for row in ROWS
    )
    Path(CALIBRATION, "train.jsonl").write_text("".join(lines))
    return f"{model.num_parameters():,} parameters"


def load(device: str) -> Any:
    from transformers import LlamaForCausalLM

    return (
        LlamaForCausalLM.from_pretrained(MODEL)
        .to(device, torch.float32 if device == "cpu" else torch.half)
        .eval()
    )


def logits(model: Any) -> torch.Tensor:
    with torch.no_grad():
        return model(torch.tensor(ROWS, device=model.device)).logits.float().cpu()


def expected() -> torch.Tensor:
    return torch.load("expected.pt", weights_only=True)


def compare(model: Any) -> str:
    found = logits(model)
    require(found.isfinite().all(), "its outputs have NaN or infinite values")
    error = float((found - expected()).norm() / expected().norm())
    require(error < 0.2, f"its outputs are {error:.0%} off the original's")
    return f"outputs within {error:.1%} of the original's"


def judge(continuations: list[list[int]]) -> str:
    """Near ties may fall either way once quantized, so a first token need only be a likely one."""
    require(
        len(continuations) == len(PROMPTS) and all(continuations),
        f"it generated nothing: {continuations}",
    )
    for tokens, scores in zip(continuations, expected()[:, -1]):
        require(
            all(0 <= token < VOCABULARY for token in tokens),
            f"it generated tokens that do not exist: {tokens}",
        )
        place = int((scores > scores[tokens[0]]).sum()) + 1
        require(
            place <= 16,
            f"its first token is only number {place} of the original model's {VOCABULARY} choices",
        )
    return (
        f"{sum(map(len, continuations))} tokens, starting as the original model would"
    )
