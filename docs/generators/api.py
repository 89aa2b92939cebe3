"""The API reference: each public name's signature and first sentences, beside its topic's page."""

import importlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

_MODULES = "foveal", "foveal.distributed", "foveal.compat", "foveal.integrations.transformers"
_ONLY_RETURNED = {"foveal.Plan"}  # whose constructors are not public
_SECTIONS = {  # each name, or module, with the page that explains it
    "Attention": {
        "foveal.mla_decode": "mla-decode.md",
        "foveal.paged_attention": "paged-attention.md",
        "foveal.flash_attention": "flash-attention.md",
        "foveal.merge_states": "serving.md#merging-results",
    },
    "Sparse attention": {
        "foveal.indexer_logits": "indexer.md#logits",
        "foveal.top_k": "indexer.md#top-k",
        "foveal.select_keys": "indexer.md#both",
        "foveal.sparse_mla": "sparse-mla.md",
    },
    "Batches and caches": {
        "foveal.Batch": "serving.md#batches",
        "foveal.Quantized": "quantization.md",
        "foveal.quantize": "quantization.md#quantize",
        "foveal.dequantize": "quantization.md#dequantize",
        "foveal.append_kv": "quantization.md#append_kv",
    },
    "Serving": {
        "foveal.check_errors": "serving.md#bad-index-contents",
        "foveal.plan": "serving.md#plans",
        "foveal.Plan": "serving.md#plans",
        "foveal.warm_up": "warm-up.md",
    },
    "Sharded keys": {"foveal.distributed": "distributed.md"},
    "Other libraries": {
        "foveal.compat": "migration.md",
        "foveal.integrations.transformers": "transformers.md",
    },
}


def _public() -> dict[str, Any]:
    modules = map(importlib.import_module, _MODULES)
    found = {f"{x.__name__}.{name}": getattr(x, name) for x in modules for name in x.__all__}
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


def _signature(name: str, x: Any) -> str:
    """Without its types."""
    given = inspect.signature(x).parameters.values()
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in given])
    return textwrap.fill(f"{name}{bare}", 96, subsequent_indent="    ", break_on_hyphens=False)


def _entry(name: str, x: Any, page: str) -> str:
    makers = [key for key, value in vars(x).items() if isinstance(value, classmethod)]
    calls = {f"{name}.{key}": getattr(x, key) for key in makers} or {name: x}
    summary = " ".join(inspect.cleandoc(x.__doc__).partition("\n\n")[0].split())
    line = f"[`{name}`]({page}): {summary}"
    signatures = "\n".join(_signature(*call) for call in calls.items())
    return line if name in _ONLY_RETURNED else f"{line}\n\n```text\n{signatures}\n```"


def _blocks() -> Iterator[str]:
    left = _public()
    for title, pages in _SECTIONS.items():
        yield f"## {title}"
        for key, page in pages.items():
            for name in [name for name in left if key in (name, name.rpartition(".")[0])]:
                yield _entry(name, left.pop(name), page)
    if left:
        raise ValueError(f"{list(left)} are public, but have no page; add them to {__file__}")


def reference() -> str:
    return "\n\n".join(_blocks())
