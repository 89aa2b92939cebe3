"""Repairs to bfloat16 in Triton's interpreter, which truncates casts and takes dots as integers.

Other arithmetic in bfloat16 stays wrong there, so kernels do it in float32.
"""

import functools
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def repair_interpreter() -> None:
    """Route casts between float32 and bfloat16 through PyTorch, by patching private names."""
    original, original_dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot

    def convert(data: Any, source: tl.dtype, result: tl.dtype, rounding: Any) -> Any:
        if (source, result) == (tl.float32, tl.bfloat16) and "RTZ" not in str(rounding):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, result) == (tl.bfloat16, tl.float32):
            return torch.tensor(data).view(torch.bfloat16).float().view(torch.uint32).numpy()
        return original(data, source, result, rounding)

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle(
            convert(x.data, tl.bfloat16, tl.float32, None).view("f4"), tl.float32
        )

    def dot(builder: Any, a: Any, b: Any, *others: Any) -> Any:
        return original_dot(builder, widened(a), widened(b), *others)

    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = convert, dot
