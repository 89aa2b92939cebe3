"""AITER's names for dtypes. `fp8` is e4m3fnuz on gfx942, and e4m3fn everywhere else."""

import torch

from foveal.runtime.target import target_of

__all__ = [
    "bf16", "fp4x2", "fp8", "fp8_e8m0", "fp16", "fp32", "i4x2", "i8", "i16", "i32", "i64", "u8",
    "u32", "u64",
]  # fmt: skip


def _native_fp8() -> torch.dtype:
    if torch.version.hip and torch.cuda.is_available():  # importing must not start CUDA on NVIDIA
        if target_of(torch.device("cuda", torch.cuda.current_device())).arch == "gfx942":
            return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn


fp8 = _native_fp8()
fp8_e8m0 = torch.float8_e8m0fnu
fp4x2 = torch.float4_e2m1fn_x2
i4x2 = torch.int4  # type: ignore[attr-defined]
bf16 = torch.bfloat16
fp16 = torch.float16
fp32 = torch.float32
i8 = torch.int8
u8 = torch.uint8
i16 = torch.int16
i32 = torch.int32
u32 = torch.uint32
i64 = torch.int64
u64 = torch.uint64
