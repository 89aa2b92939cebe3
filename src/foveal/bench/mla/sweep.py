"""What the sweep draws for MLA decode.

Heads are those of DeepSeek-V3 (128), Kimi K2 (64), MiniCPM3 (40) and GLM-4.7-Flash (20), whole or
divided over 2 to 8 GPUs. The shortest request still has a key for each draft token.
"""

from foveal.bench.draws import SKEWS, Draw, Span
from foveal.bench.mla.cases import Case

_FIELDS = {"batch": Span(3, 320), "keys": Span(400, 60000), "lengths": SKEWS}


def _draw(count: int, cache: str, query: str, page_size: int, *sizes: tuple[int, int]) -> Draw:
    """Each of `sizes` is heads and tokens."""
    plain = Case(1, 1, page_size=page_size, query=query, cache=cache)
    return Draw(count, [plain._replace(heads=h, tokens=n) for h, n in sizes], _FIELDS)


SWEEP = (
    _draw(9, "fp8", "bf16", 64, (16, 1), (8, 1), (10, 1), (16, 1), (5, 1)),
    _draw(7, "fp8", "bf16", 1, (16, 2), (8, 4), (8, 3), (10, 2)),
    _draw(6, "fp8", "bf16", 64, (16, 3), (32, 2), (20, 2), (16, 4), (20, 3)),
    _draw(5, "fp8", "fp8", 64, (128, 2), (64, 2), (40, 3), (32, 4)),
    _draw(7, "bf16", "bf16", 16, (32, 1), (20, 1)),
    _draw(6, "bf16", "bf16", 128, (64, 1), (40, 1)),
)
