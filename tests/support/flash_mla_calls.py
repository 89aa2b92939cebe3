"""Sparse calls of the FlashMLA drop-in, and a recorder of the ops that a call runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveal.compat.flash_mla import get_mla_metadata
from support.sparse_variants import PLAIN, RECORDS

OPTIONS = {"lengths": True, "sinks": True}
PREFILL, DECODE = PLAIN._replace(**OPTIONS), RECORDS._replace(page_size=53, **OPTIONS)


def prefill_call(problem):
    given = problem.lay_out()
    return {
        "q": given["q"],
        "kv": given["kv"].unsqueeze(1),
        "indices": given["indices"].unsqueeze(1),
        "sm_scale": problem.softmax_scale,
        "attn_sink": given["sinks"],
        "topk_length": given["lengths"],
    }


def decode_call(problem):
    """Two tokens a request."""
    if problem.variant.lengths:
        problem.lengths[1::2] = problem.lengths[::2]
    given = problem.lay_out()
    cache = given["kv"].data
    return {
        "q": given["q"].unflatten(0, (-1, 2)),
        "k_cache": cache.unsqueeze(2) if cache.ndim == 3 else cache[:, None, None],
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": get_mla_metadata()[0],
        "is_fp8_kvcache": True,
        "indices": given["indices"].unflatten(0, (-1, 2)),
        "attn_sink": given["sinks"],
        "topk_length": given["lengths"][::2] if problem.variant.lengths else None,
    }


class Recorder(TorchDispatchMode):
    """Notes every op that does more than allocate or view."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or func is torch.ops.aten.new_empty.default):
            self.calls.append((func, args))
        return func(*args, **kwargs or {})
