"""The support table: the dispatcher's answer to a small call of each op and format, on each GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench.dispatch import Request, requests_of
from foveal.bench.host import small_calls
from foveal.bench.report import Table
from foveal.cache.formats import FORMATS, INDEXER
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.target import Target

_TARGETS = (
    Target("cuda", "sm_90", 132, 227 * 1024),
    Target("cuda", "sm_80", 108, 163 * 1024),
    Target("cuda", "sm_89", 128, 99 * 1024),
    Target("cuda", "sm_100", 148, 227 * 1024),
    Target("cuda", "sm_120", 170, 99 * 1024),
    Target("hip", "gfx942", 304, 64 * 1024),
    Target("hip", "gfx950", 256, 160 * 1024),
)
_PLAIN = [name for name, format in FORMATS.items() if not format.scale_rules]  # one code a value
Call = Callable[..., Any]  # takes `backend`


def _stored(format: str, *shape: int) -> Any:
    values = torch.empty(shape, device="cpu")
    return values if format == "float32" else foveal.quantize(values, format)


def _query(format: str, *shape: int) -> torch.Tensor:
    return _stored("fp16" if format == "fp16" else "bf16", *shape)


def _gradients(backend: str) -> None:
    q = _query("bf16", 1, 64, 8, 128).requires_grad_()
    foveal.flash_attention(q, q, q, backend=backend).sum().backward()


def _calls() -> dict[tuple[str, str], Call]:
    """By op and format."""
    index = partial(torch.zeros, dtype=torch.int32, device="cpu")
    batch, small = foveal.Batch.paged(index(2), index(2, 1)), small_calls(torch.device("cpu"))
    found: dict[tuple[str, str], Call] = {}

    def add(op: Callable[..., Any], format: str, *args: Any, **keywords: Any) -> None:
        found[f"`{op.__name__}`", format] = partial(op, *args, **keywords)

    for op, keys in (foveal.mla_decode, batch), (foveal.sparse_mla, index(2, 64)):
        for name in FORMATS:
            add(
                op,
                name,
                _query(name, 2, 16, 576),
                _stored(name, 2, 64, 576),
                keys,
                softmax_scale=1.0,
            )
    for name in _PLAIN:
        cache = _stored(name, 2, 16, 2, 128)
        add(foveal.paged_attention, name, _query(name, 2, 8, 128), cache, cache, batch)
    for name in *_PLAIN, "float32":
        add(foveal.flash_attention, name, *[_stored(name, 1, 64, 8, 128)] * 3)
    prompts = small["flash_attention, dense"]
    found["`flash_attention` with dropout", "bf16"] = partial(prompts, dropout=0.1)
    found["`flash_attention`'s gradients", "bf16"] = _gradients
    for op, name in (
        ("indexer_logits", INDEXER.name),
        ("select_keys", INDEXER.name),
        ("top_k", "float32"),
        ("merge_states", "bf16"),
    ):
        found[f"`{op}`", name] = small[op]
    for name in *FORMATS, INDEXER.name:
        width = 128 if name == INDEXER.name else 576
        values, kv = _query("bf16", 2, 64, width), _stored(name, 2, 64, width)
        add(foveal.quantize, name, values, name)
        add(foveal.dequantize, name, kv)
        add(foveal.append_kv, name, kv, values[:, 0], index(2))
    return found


def _answer(request: Request, target: Target) -> str:
    try:
        backend, reason, _ = request.choice(target)
    except UnsupportedError as error:
        return f"none: {str(error).rpartition('this call: ')[2].partition('. Pass')[0]}"
    refusal = reason.partition("hopper cannot serve this call: ")[2]
    is_notable = refusal and target.arch == "sm_90"
    return f"`{backend}`" + f" (not `hopper`: {refusal})" * bool(is_notable)


def table() -> str:
    """Formats with the same answers share a line."""
    formats: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for (op, format), call in requests_of(_calls)[0].items():
        *_, request = requests_of(partial(call, backend="auto"))[1]
        answers = tuple(_answer(request, target) for target in _TARGETS)
        formats.setdefault(op, {}).setdefault(answers, []).append(format)
    lines = [
        [op, ", ".join(names), *answers]
        for op, groups in formats.items()
        for answers, names in groups.items()
    ]
    return Table("", ["op", "formats", *(x.arch for x in _TARGETS)], lines).markdown("---")
