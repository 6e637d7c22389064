import json
import os
from pathlib import Path

import torch

from . import continued, mpi_rank


class ModelRunnerCpp:
    @classmethod
    def from_dir(
        cls,
        engine_dir,
        *,
        rank=0,
        max_tokens_in_paged_kv_cache=None,
        kv_cache_free_gpu_memory_fraction=None,
    ):
        assert max_tokens_in_paged_kv_cache or kv_cache_free_gpu_memory_fraction, (
            "would take the whole GPU"
        )
        mapping = json.loads(Path(engine_dir, "config.json").read_text())[
            "pretrained_config"
        ]["mapping"]
        assert mapping["world_size"] == int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1"))
        assert rank == mpi_rank()
        assert Path(engine_dir, f"rank{rank}.engine").exists()
        return cls()

    def generate(
        self,
        batch_input_ids,
        *,
        max_new_tokens=1,
        end_id,
        pad_id,
        return_dict=False,
        output_sequence_lengths=False,
    ):
        assert return_dict and output_sequence_lengths
        # Only the first rank gets results.
        if mpi_rank() != 0:
            return []
        rows = [
            prompt.tolist() + continued(prompt, max_new_tokens)
            for prompt in batch_input_ids
        ]
        padded = torch.tensor([[row + [end_id] * 5] for row in rows])
        return {
            "output_ids": padded,
            "sequence_lengths": torch.tensor([[len(row)] for row in rows]),
        }
