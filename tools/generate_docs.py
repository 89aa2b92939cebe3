"""Fill the generated parts of the README and the manual, from the code and the committed results.

A generated part lies between `<!-- name -->` and `<!-- end -->`. Run `make docs` to update them.
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import result_pages
import torch

import foveal
from foveal.bench import result
from foveal.bench.host import small_calls
from foveal.bench.report import Table
from foveal.formats import FORMATS, INT4, V4_RECORD
from foveal.formats.indexer import INDEXER
from foveal.runtime.backends import UnsupportedError
from foveal.runtime.probe import Request, requests_of
from foveal.runtime.target import Target

ROOT = Path(__file__).parents[1]
_PART = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)

# The API reference: each public name's signature and summary, with a link to its topic's page.

_MODULES = (
    "foveal",
    "foveal.distributed",
    "foveal.compat",
    "foveal.integrations.transformers",
    "foveal.integrations.calibration",
)
_ONLY_RETURNED = {
    "foveal.Plan",
    "foveal.integrations.calibration.Calibration",
}  # their constructors are not public
_SECTIONS = {  # each name, or module, with the page that explains it
    "Attention": {
        "foveal.mla_decode": "../guide/mla-decode.md",
        "foveal.paged_attention": "../guide/paged-attention.md",
        "foveal.flash_attention": "../guide/flash-attention.md",
        "foveal.merge_states": "../guide/serving.md#merging-results",
    },
    "Sparse attention": {
        "foveal.indexer_logits": "../guide/indexer.md#logits",
        "foveal.top_blocks": "../guide/indexer.md#blocks",
        "foveal.top_k": "../guide/indexer.md#top-k",
        "foveal.select_keys": "../guide/indexer.md#both",
        "foveal.sparse_mla": "../guide/sparse-mla.md",
    },
    "Batches and caches": {
        "foveal.Batch": "../guide/serving.md#batches",
        "foveal.share_prefixes": "../guide/shared-prefixes.md",
        "foveal.Quantized": "quantization.md",
        "foveal.quantize": "quantization.md#quantize",
        "foveal.dequantize": "quantization.md#dequantize",
        "foveal.append_kv": "quantization.md#append_kv",
        "foveal.integrations.calibration": "../guide/four-bit.md#calibration",
    },
    "Serving": {
        "foveal.check_errors": "../guide/serving.md#bad-index-contents",
        "foveal.plan": "../guide/serving.md#plans",
        "foveal.Plan": "../guide/serving.md#plans",
        "foveal.warm_up": "../guide/warm-up.md",
    },
    "Sharded keys": {"foveal.distributed": "../guide/distributed.md"},
    "Other libraries": {
        "foveal.compat": "../compat/migration.md",
        "foveal.integrations.transformers": "../guide/transformers.md",
    },
}


def _public() -> dict[str, Any]:
    modules = map(importlib.import_module, _MODULES)
    found = {f"{x.__name__}.{name}": getattr(x, name) for x in modules for name in x.__all__}
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


def _signature(name: str, x: Any) -> str:
    """A call's signature without its annotations."""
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


def api_reference() -> str:
    return "\n\n".join(_blocks())


# The support table: the back end that serves a small call of each op and format, on each GPU.

_TARGETS = (
    Target("cuda", "sm_90", 132, 227 * 1024),
    Target("cuda", "sm_80", 108, 163 * 1024),
    Target("cuda", "sm_89", 128, 99 * 1024),
    Target("cuda", "sm_100", 148, 227 * 1024),
    Target("cuda", "sm_120", 170, 99 * 1024),
    Target("hip", "gfx942", 304, 64 * 1024),
    Target("hip", "gfx950", 256, 160 * 1024),
)
_PLAIN = [name for name, format in FORMATS.items() if format.is_plain]
Call = Callable[..., Any]  # takes `backend`


def _stored(format: str, *shape: int) -> Any:
    values = torch.empty(shape, device="cpu")
    return values if format == "float32" else foveal.quantize(values, format)


def _query(format: str, *shape: int) -> torch.Tensor:
    return _stored("fp16" if format == "fp16" else "bf16", *shape)


def _gradients(backend: str) -> None:
    q = _query("bf16", 1, 256, 2, 128).requires_grad_()
    foveal.flash_attention(q, q, q, backend=backend).sum().backward()


def _calls() -> dict[tuple[str, str], Call]:
    """A small call for each pair of an op and a format."""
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
    v4 = _stored(V4_RECORD.name, 2, 64, 512)
    add(
        foveal.sparse_mla,
        v4.format,
        _query("bf16", 2, 16, 512),
        v4,
        index(2, 64),
        softmax_scale=1.0,
    )
    for name in *_PLAIN, INT4.name:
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
        ("top_blocks", "float32"),
        ("share_prefixes", "any"),
        ("merge_states", "bf16"),
    ):
        found[f"`{op}`", name] = small[op]
    for name, width in (dict.fromkeys(FORMATS, 576) | {v4.format: 512, INDEXER.name: 128}).items():
        values, kv = _query("bf16", 2, 64, width), _stored(name, 2, 64, width)
        add(foveal.quantize, name, values, name)
        add(foveal.dequantize, name, kv)
        add(foveal.append_kv, name, kv, values[:, 0], index(2))
    heads, pair = _query("bf16", 2, 2, 128), [_stored(INT4.name, 2, 16, 2, 128) for _ in "kv"]
    add(foveal.quantize, INT4.name, heads, INT4.name)
    add(foveal.dequantize, INT4.name, pair[0])
    add(foveal.append_kv, INT4.name, pair, (heads, heads), index(2))
    return found


def _answer(request: Request, target: Target) -> str:
    try:
        backend, reason, _ = request.choice(target)
    except UnsupportedError as error:
        return f"none: {str(error).rpartition('this call: ')[2].partition('. Pass')[0]}"
    refusal = reason.partition("hopper cannot serve this call: ")[2]
    is_notable = refusal and target.arch == "sm_90"
    return f"`{backend}`" + f" (not `hopper`: {refusal})" * bool(is_notable)


def support_table() -> str:
    """Formats of an op that get the same answers share a line."""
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


def pages() -> list[Path]:
    return sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def results() -> dict[str, result.Result]:
    """The committed results, by the names of their files."""
    return {x.stem: result.load(x) for x in sorted((ROOT / "benchmarks").glob("*.json"))}


def generated() -> dict[Path, str]:
    """The text that each page, and the chart, should have."""
    found = results()
    parts = result_pages.parts(found) | {
        **result_pages.engine_parts(found),
        "headline": result_pages.headline(found),
        "support": support_table(),
        "api": api_reference(),
    }

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{parts[match[1]]}\n<!-- end -->"

    texts = {page: _PART.sub(fill, page.read_text("utf-8")) for page in pages()}
    chart = result_pages.svg([found[name] for name in result_pages.LINES])
    return texts | {ROOT / "docs" / "results" / "peers.svg": chart}


if __name__ == "__main__":
    for path, text in generated().items():
        if not path.exists() or text != path.read_text("utf-8"):
            path.write_text(text, "utf-8")
