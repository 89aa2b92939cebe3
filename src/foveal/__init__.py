"""Attention kernels for LLM inference.

The public API is the names here, and those in `compat`, `distributed` and `integrations`.
"""

from foveal import compat, distributed
from foveal.cache.batch import Batch
from foveal.formats import Quantized
from foveal.indexer.logits import indexer_logits
from foveal.indexer.select import select_keys
from foveal.indexer.top_k import top_k
from foveal.mla import mla_decode
from foveal.mla.sparse import sparse_mla
from foveal.ops.append import append_kv
from foveal.ops.merge_states import merge_states
from foveal.ops.quantize import dequantize, quantize
from foveal.paged import paged_attention
from foveal.prefill import flash_attention
from foveal.runtime.errors import check_errors
from foveal.runtime.plans import Plan
from foveal.runtime.probe import plan
from foveal.runtime.warm_up import warm_up

try:
    import triton as _triton  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("PyTorch for a GPU brings Triton. With PyTorch for CPUs, install foveal[cpu]")
    raise

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Plan",
    "Quantized",
    "append_kv",
    "check_errors",
    "compat",
    "dequantize",
    "distributed",
    "flash_attention",
    "indexer_logits",
    "merge_states",
    "mla_decode",
    "paged_attention",
    "plan",
    "quantize",
    "select_keys",
    "sparse_mla",
    "top_k",
    "warm_up",
]


def __dir__() -> list[str]:
    """Without the internal packages, which importing them has bound here."""
    return [name for name in globals() if name in (*__all__, "integrations") or name[:2] == "__"]
