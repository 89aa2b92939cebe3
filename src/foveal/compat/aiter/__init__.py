"""AITER's attention, MLA, indexer, cache writes, quantisation and dtypes.

As in AITER, the package has every public name of the modules directly under `ops`.
"""

# ruff: noqa: F403
from foveal.compat.aiter import dtypes, mla, ops, paged_mqa_logits, utility
from foveal.compat.aiter.ops.attention import *
from foveal.compat.aiter.ops.cache import *
from foveal.compat.aiter.ops.enum import *
from foveal.compat.aiter.ops.mha import *
from foveal.compat.aiter.ops.quant import *
from foveal.compat.aiter.ops.topk import *

__version__ = "0.1.21"  # the release of AITER whose signatures these follow
__all__ = ["dtypes", "mla", "ops", "paged_mqa_logits", "utility"]
__all__ += ops.attention.__all__
__all__ += ops.cache.__all__
__all__ += ops.enum.__all__
__all__ += ops.mha.__all__
__all__ += ops.quant.__all__
__all__ += ops.topk.__all__
