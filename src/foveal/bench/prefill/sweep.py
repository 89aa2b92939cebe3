"""What the sweep draws for flash attention: models whole, or divided over 2 to 8 GPUs.

A window is shorter than every prompt.
"""

from collections.abc import Sequence
from typing import Any

from foveal.bench.draws import Draw, Span
from foveal.bench.prefill.cases import Case

_DENSE = {"batch": Span(1, 12), "keys": Span(200, 12000)}
_RAGGED = {"batch": Span(2, 48), "keys": Span(200, 8000), "shortest": Span(8, 190)}
_SKEWED = {"batch": Span(3, 48), "keys": Span(100, 2500), "lengths": ("log-uniform", "one-long")}
_LONG = {"batch": Span(1, 8), "keys": Span(2500, 12000), "shortest": Span(1100, 2400)}

# Query heads and KV heads.
_GQA = (32, 8), (8, 1), (28, 4), (16, 2), (40, 8), (12, 1), (64, 4)  # Llama, Qwen, GLM-4.5
_MLA = (16, 16), (8, 8), (32, 32), (128, 128)  # DeepSeek-V3, Kimi K2


def _draw(count: int, heads: Sequence[tuple[int, int]], size: int = 128, /, **fields: Any) -> Draw:
    value_size = 128 if size == 192 else size
    return Draw(count, [Case(1, 1, *pair, size, value_size) for pair in heads], fields)


SWEEP = (
    _draw(5, _GQA, **_DENSE),
    _draw(6, _GQA[::-1], **_RAGGED),
    _draw(5, _GQA, **_SKEWED),
    _draw(4, _MLA, 192, **_RAGGED),
    _draw(3, _MLA, 192, rope_size=(64,), **_SKEWED),
    _draw(2, [(64, 8), (8, 1)], 64, **_RAGGED),  # gpt-oss
    _draw(2, [(64, 8), (16, 2)], 64, window=(128,), **_LONG),
    _draw(
        2, [(12, 12), (16, 16)], 64, causal=(False,), **_RAGGED | {"keys": Span(200, 512)}
    ),  # BERT
    _draw(2, [(16, 8), (8, 1)], 256, **_RAGGED),  # Gemma 3, Qwen3-Next
    _draw(2, [(16, 8), (8, 4)], 256, window=(1024,), **_LONG),
    _draw(2, [(16, 16), (4, 4)], 80, causal=(False,), **_RAGGED),  # Qwen2-VL's images
    _draw(2, [(32, 32), (16, 16)], 96, **_DENSE),  # Phi-3
    _draw(3, _GQA, dtype=("fp8",), **_RAGGED),
)
