"""What the sweep draws for sparse attention.

Heads are those of DeepSeek-V3.2 (64 in the indexer, 128 in MLA) and GLM-5 (32 and 64). MLA's are
also divided over 2 to 8 GPUs. Every case selects 2048 keys, as they do and as SGLang requires.
"""

from collections.abc import Mapping
from typing import Any

from foveal.bench.draws import Draw, Span
from foveal.bench.sparse.cases import ATTEND, LOGITS, SELECT, TOP_K, Case

_PREFILL = {"batch": Span(30, 4000), "keys": Span(4200, 60000)}
_DECODE = {"batch": Span(3, 200), "keys": Span(2500, 60000), "lengths": ("equal", "log-uniform")}
# Each octave of a row's length has top-k binaries of its own, so selections keep to a few.
_ONE_LEVEL = _PREFILL | {"batch": Span(140, 4000), "keys": Span(16500, 32700)}
_TWO_LEVELS = _DECODE | {"keys": Span(33000, 60000)}


def _draw(count: int, step: str, fields: Mapping[str, Any], *heads: int) -> Draw:
    return Draw(count, [Case(1, 1, step, "lengths" in fields, n) for n in heads], fields)


SWEEP = (
    _draw(5, LOGITS, _PREFILL, 64, 32),
    _draw(6, LOGITS, _DECODE, 64),
    _draw(3, TOP_K, _ONE_LEVEL, 64),
    _draw(4, TOP_K, _TWO_LEVELS, 64),
    _draw(4, SELECT, _ONE_LEVEL, 64),
    _draw(4, SELECT, _TWO_LEVELS, 64),
    _draw(6, ATTEND, _PREFILL, 16, 128, 8),
    _draw(8, ATTEND, _DECODE, 16, 64, 8),
)
