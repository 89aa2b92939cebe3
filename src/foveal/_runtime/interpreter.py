"""A repair to Triton's interpreter, which truncates where it should round to bfloat16."""

import functools
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def repair_interpreter() -> None:
    """Route casts between float32 and bfloat16 through PyTorch, by patching a private name."""
    original = interpreter._convert_float

    def convert(data: Any, source: tl.dtype, result: tl.dtype, rounding: Any) -> Any:
        if (source, result) == (tl.float32, tl.bfloat16) and "RTZ" not in str(rounding):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, result) == (tl.bfloat16, tl.float32):
            return torch.tensor(data).view(torch.bfloat16).float().view(torch.uint32).numpy()
        return original(data, source, result, rounding)

    interpreter._convert_float = convert
