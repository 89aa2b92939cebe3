"""Attention kernels for LLM inference.

The public API is the names here, and those in `compat`, `distributed` and `integrations`.
"""

try:
    import triton as _triton  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("PyTorch for a GPU brings Triton. With PyTorch for CPUs, install foveal[cpu]")
    raise

from foveal import compat, distributed
from foveal.formats import Quantized
from foveal.ops.append import append_kv
from foveal.ops.batch import Batch
from foveal.ops.flash import flash_attention
from foveal.ops.indexer import indexer_logits, select_keys, top_blocks, top_k
from foveal.ops.merge_states import merge_states
from foveal.ops.mla import mla_decode, sparse_mla
from foveal.ops.paged import paged_attention
from foveal.ops.prefixes import share_prefixes
from foveal.ops.quantize import dequantize, quantize
from foveal.runtime.errors import check_errors
from foveal.runtime.plans import Plan
from foveal.runtime.probe import plan
from foveal.runtime.warm_up import warm_up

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
    "share_prefixes",
    "sparse_mla",
    "top_blocks",
    "top_k",
    "warm_up",
]


def __dir__() -> list[str]:
    """Without the internal packages, which importing them has bound here."""
    return [name for name in globals() if name in (*__all__, "integrations") or name[:2] == "__"]
