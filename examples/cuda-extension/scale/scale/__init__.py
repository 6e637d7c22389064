"""Multiplies a tensor on the GPU."""

from pathlib import Path

import torch

torch.ops.load_library(str(next(Path(__file__).parent.glob("kernel*.so"))))
scale = torch.ops.scale.scale
