"""A script written for AITER's persistent MLA decode. Only its first two statements name Foveal.

`custom_kernel` has the signature of GPU MODE's mixed-mla task: it keeps a plan for each shape,
quantises the query, and decodes over pages of one token. Run this file to check and time it.
"""

import foveal

foveal.compat.install("aiter")

# ruff: noqa: E402
import statistics
from typing import Any

import aiter
import torch
from aiter import dtypes, get_mla_metadata_info_v1, get_mla_metadata_v1
from aiter.mla import mla_decode_fwd

SPLITS = 32
_plans: dict[tuple[Any, ...], dict[str, torch.Tensor]] = {}


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes = torch.empty_like(x, dtype=dtypes.fp8)
    scale = torch.empty(1, dtype=dtypes.fp32, device=x.device)
    aiter.dynamic_per_tensor_quant(codes, x, scale)
    return codes, scale


def make_plan(
    qo_indptr: torch.Tensor, kv_indptr: torch.Tensor, keys: int, config: dict[str, Any]
) -> dict[str, torch.Tensor]:
    heads, tokens, device = config["num_heads"], config["q_seq_len"], kv_indptr.device
    sizes = get_mla_metadata_info_v1(
        config["batch_size"], tokens, heads, dtypes.fp8, dtypes.fp8,
        is_sparse=False, fast_mode=False, num_kv_splits=SPLITS, intra_batch_mode=True,
    )  # fmt: skip
    metadata, work_indptr, work_info, reduce_indptr, final_map, partial_map = (
        torch.empty(shape, dtype=dtype, device=device) for shape, dtype in sizes
    )
    lengths = kv_indptr.diff()
    get_mla_metadata_v1(
        qo_indptr, kv_indptr, lengths, heads, config["num_kv_heads"], True,
        metadata, work_info, work_indptr, reduce_indptr, final_map, partial_map,
        page_size=1, kv_granularity=16, max_seqlen_qo=tokens, uni_seqlen_qo=tokens,
        fast_mode=False, max_split_per_batch=SPLITS, intra_batch_mode=True,
        dtype_q=dtypes.fp8, dtype_kv=dtypes.fp8,
    )  # fmt: skip
    return {
        "kv_indices": torch.arange(keys, dtype=dtypes.i32, device=device),
        "kv_last_page_lens": lengths,
        "work_meta_data": metadata,
        "work_indptr": work_indptr,
        "work_info_set": work_info,
        "reduce_indptr": reduce_indptr,
        "reduce_final_map": final_map,
        "reduce_partial_map": partial_map,
    }


def custom_kernel(data: tuple[Any, ...]) -> torch.Tensor:
    q, kv_data, qo_indptr, kv_indptr, config = data
    kv, kv_scale = kv_data["fp8"]
    shape = config["batch_size"], config["q_seq_len"], len(kv), q.device
    if shape not in _plans:
        _plans[shape] = make_plan(qo_indptr, kv_indptr, len(kv), config)
    q_fp8, q_scale = quantize(q)
    out = q.new_empty(len(q), config["num_heads"], config["v_head_dim"])
    mla_decode_fwd(
        q_fp8, kv.unsqueeze(1), out, qo_indptr, kv_indptr,
        max_seqlen_q=config["q_seq_len"], page_size=1, nhead_kv=config["num_kv_heads"],
        sm_scale=config["sm_scale"], logit_cap=0.0, num_kv_splits=SPLITS,
        q_scale=q_scale, kv_scale=kv_scale, intra_batch_mode=True, **_plans[shape],
    )  # fmt: skip
    return out


def make_input(batch: int, keys: int, device: str) -> tuple[Any, ...]:
    q = torch.randn(batch, 16, 576, dtype=dtypes.bf16, device=device)
    kv = torch.randn(batch * keys, 1, 576, dtype=dtypes.bf16, device=device)
    qo_indptr = torch.arange(batch + 1, dtype=dtypes.i32, device=device)
    config = {
        "batch_size": batch, "num_heads": 16, "num_kv_heads": 1, "qk_head_dim": 576,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 512, "q_seq_len": 1,
        "kv_seq_len": keys, "sm_scale": 1 / 24,
    }  # fmt: skip
    return q, {"fp8": quantize(kv)}, qo_indptr, qo_indptr * keys, config


def worst_error(data: tuple[Any, ...], out: torch.Tensor) -> float:
    """The largest relative error of a row, against attention with the query before quantisation."""
    q, kv_data, _, _, config = data
    kv, kv_scale = kv_data["fp8"]
    keys = kv.view(len(q), -1, 576).float() * kv_scale
    expected = (q.float() @ keys.mT * config["sm_scale"]).softmax(-1) @ keys[..., :512]
    return float(((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def eager_us(data: tuple[Any, ...]) -> float:
    """CUDA events around one call on an idle GPU with a cold L2, so the host's time counts."""
    flush, times = torch.empty(256 << 20, dtype=dtypes.u8, device="cuda"), []
    for _ in range(51):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.max()
        torch.cuda.synchronize()
        start.record()
        custom_kernel(data)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def main() -> None:
    if not torch.cuda.is_available():
        data = make_input(4, 1024, "cpu")
        print(f"No GPU, so no times. 4 x 1024: error {worst_error(data, custom_kernel(data)):.1e}")
        return
    print(torch.cuda.get_device_name())
    times = []
    for batch in (4, 32, 64, 256):
        for keys in (1024, 8192):
            data = make_input(batch, keys, "cuda")
            error = worst_error(data, custom_kernel(data))
            times.append(eager_us(data))
            print(f"{batch:3} x {keys}: {times[-1]:6.1f} us, error {error:.1e}")
    print(f"geometric mean: {statistics.geometric_mean(times):.1f} us")


if __name__ == "__main__":
    main()
