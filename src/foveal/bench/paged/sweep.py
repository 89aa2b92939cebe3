"""What the sweep draws for paged attention: models whole, or divided over 2 to 8 GPUs.

A window is shorter than the mean request, and a batch has more requests than chunks.
"""

from collections.abc import Sequence
from typing import Any

from foveal.bench.draws import SKEWS, Draw, Span
from foveal.bench.paged.cases import Case

_DECODES = {"batch": Span(3, 320), "keys": Span(400, 60000), "lengths": SKEWS}
_MIXED = {"batch": Span(4, 200), "keys": Span(400, 16000), "chunks": (1, 1, 2, 3)}
_MIXED |= {"chunk_tokens": Span(40, 3000)}

# Query heads and KV heads.
_MANY_KV = (32, 8), (28, 4), (16, 2), (40, 8), (24, 2), (14, 2), (64, 4)  # Llama, Qwen, GLM-4.5
_ONE_KV = (8, 1), (16, 1), (7, 1), (12, 1), (5, 1)  # the same, with a GPU for each KV head
_GEMMA = (16, 8), (8, 4)


def _draw(count: int, heads: Sequence[tuple[int, int]], size: int = 128, /, **fields: Any) -> Draw:
    return Draw(count, [Case(1, 1, *pair, size) for pair in heads], _DECODES | fields)


SWEEP = (
    _draw(7, _MANY_KV, layout=("NHD", "HND")),
    _draw(1, _MANY_KV, window=(4096,), keys=Span(5000, 30000)),  # Mistral
    _draw(5, _ONE_KV, page_size=(1,)),
    _draw(2, [(32, 8), (16, 4)], tokens=(2, 3, 4)),
    _draw(4, [(28, 4), (8, 1), (24, 2), (40, 8)], tokens=(4, 5, 6)),
    _draw(7, [(32, 8), (8, 1), *_MANY_KV[1:]], **_MIXED),
    _draw(1, _MANY_KV, window=(4096,), **_MIXED | {"keys": Span(5000, 30000)}),
    _draw(4, [(64, 8), (32, 4)], 64, window=(0, 128)),  # gpt-oss
    _draw(3, _GEMMA, 256, window=(0, 1024), keys=Span(1200, 30000), page_size=(48,)),
    _draw(3, [(32, 32), (16, 16), (8, 8)], 96, page_size=(256,), **_MIXED),  # Phi-3
    _draw(3, [(32, 8), (28, 4), (64, 4)], cache=("fp8",)),
)
