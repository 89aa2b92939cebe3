"""The attention function that a model's layers call, and its choice between two ops."""

from typing import Any

import torch

from foveal.formats import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    HEAD_STEP,
    MAX_HEAD_SIZE,
    WIDE_HEAD_SIZE,
    are_head_sizes,
)
from foveal.integrations.transformers._mask import Mask, packed, plain_mask, unsupported
from foveal.ops.attention import scale_and_softcap, window_sides
from foveal.ops.batch import Batch, Indices
from foveal.ops.flash import flash_attention
from foveal.ops.paged import MAX_SPANS, PAGED_ATTENTION, PagedAttention
from foveal.runtime.autograd import needs_gradient

# Keywords that would change the result. Layers also pass on many that are not about attention.
_REFUSED = {
    "output_attentions": ("Foveal never forms the attention weights", "eager"),
    "position_bias": ("Foveal adds no matrix to the scores", "eager"),
    "head_mask": ("Foveal masks no heads", "eager"),
    "indices": ("Foveal's attention function selects no keys", "eager"),
    "block_indices": ("Foveal selects no blocks of keys", "eager"),
    "block_table": ("Foveal does not read transformers' paged cache", "sdpa"),
    "read_index": ("Foveal does not read transformers' paged cache", "sdpa"),
}


def check_keywords(keywords: dict[str, Any], config: object = None) -> None:
    for name, (reason, instead) in _REFUSED.items():
        if (value := keywords.get(name)) is not None and value is not False:
            problem = f"{name} is given, but {reason}"
            raise unsupported(problem, instead, config if name == "indices" else None)


def check_mask(mask: object) -> None:
    if not isinstance(mask, Mask):
        raise unsupported(
            f"a layer's attention_mask is a {type(mask).__name__} of shape"
            f" {list(getattr(mask, 'shape', ()))}, but Foveal takes only [rows, keys] padding,"
            " given to the model"
        )
    if mask.refusal is not None:
        raise unsupported(mask.refusal)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """Take `[rows, heads, tokens or keys, head dim]`; return `[rows, tokens, heads, head dim]`."""
    check_keywords(keywords, getattr(module, "config", None))
    dropout = dropout if getattr(module, "training", True) else 0.0
    q, k, v = _operands(query, key, value)
    sinks = keywords.get("sinks") if s_aux is None else s_aux
    if attention_mask is None:
        mask = _implied_mask(module, q, k, keywords)
    else:
        check_mask(attention_mask)
        mask = attention_mask.on(q.device)
        mask.check_fits(q.shape[0], q.shape[1], k.shape[1], mask.config)
    scoring = {"softmax_scale": scaling, "softcap": softcap, "sinks": sinks, "dropout": dropout}
    for form in (*mask.others, packed(mask, keywords)):
        if form.spans is not None and form.key_range is None:
            raise unsupported(
                "the attention mask has spans that see both ways, which Foveal does not combine"
                " with packed sequences or with padding between tokens"
            )
        if not dropout and _suits_paged(q, k, v, sinks, form):
            out = _paged(q, k, v, form, scaling, softcap, sinks)
        else:
            out = flash(q, k, v, form, None, **scoring)
            if form.spans is not None:
                out = _redo_spans(out, q, k, v, form, scoring)
    return out, None


def _operands(*heads_first: torch.Tensor) -> list[torch.Tensor]:
    """Views with the heads after the tokens."""
    found, device = [], heads_first[0].device.type
    if device == "meta":  # which has no autocast, and under warm_up stands for the model's device
        device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    for name, x in zip(("query", "key", "value"), heads_first, strict=True):
        if torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        if x.dtype not in FLOAT_DTYPES:
            raise unsupported(f"{name} has dtype {x.dtype}, and Foveal takes {FLOAT_DTYPES}")
        found.append((x if x.stride(-1) == 1 else x.contiguous()).transpose(1, 2))
    if not are_head_sizes(*(sizes := [x.shape[-1] for x in found[1:]])):
        raise unsupported(
            f"key has a head size of {sizes[0]}, and value of {sizes[1]}, but Foveal takes"
            f" multiples of {HEAD_STEP} up to {MAX_HEAD_SIZE}, or {WIDE_HEAD_SIZE} for both"
        )
    return found


def _implied_mask(
    module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, keywords: dict[str, Any]
) -> Mask:
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
    if isinstance(window, int):
        window = window - 1, window - 1
    if window is not None and causal:
        window = window[0], 0
    return plain_mask(q.shape[0], q.shape[1], k.shape[1], q.device, causal, window)


def _suits_paged(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, mask: Mask
) -> bool:
    """Whether to use paged attention, which has split-KV and skips padding without a copy."""
    if mask.key_range is None or q.dtype not in HALF_DTYPES:
        return False
    if mask.spans is None and q.shape[1] > 1 and mask.is_dense and mask.is_prompt:
        return False
    if mask.spans is not None and max(map(len, mask.spans)) > MAX_SPANS:
        return False
    return not needs_gradient((q, k, v, sinks))


def _paged(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Any,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Run paged attention with each row of the cache as one page. Its length selects no binary."""
    (scale, softcap), (first_keys, kv_lens) = scale_and_softcap(q, scale, softcap), mask.key_range
    left, right = (-1, -1) if mask.window is None else window_sides(mask.window, mask.causal)
    tokens, spans = q.flatten(0, 1), None
    if mask.spans is not None:
        spans = mask.once("spans", lambda: _span_tensor(mask.spans, q.device))
    out = tokens.new_empty(*tokens.shape[:2], v.shape[3])
    call = PagedAttention(
        tokens, k, v, out, Indices(kv_lens=kv_lens), scale,
        causal=mask.causal, left=left, right=right, softcap=softcap, sinks=sinks,
        first_keys=first_keys, spans=spans,
    )  # fmt: skip
    return PAGED_ATTENTION(call, is_new=True)[0].unflatten(0, q.shape[:2])


def _span_tensor(spans: list[list[tuple[int, int]]], device: torch.device) -> torch.Tensor:
    most = max(1, *map(len, spans))
    padded = [row + [(0, 0)] * (most - len(row)) for row in spans]
    return torch.tensor(padded, dtype=torch.int32, device=device)


def _redo_spans(
    causal_out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Any,
    scoring: dict[str, Any],
) -> torch.Tensor:
    """Flash attention has no spans, so each takes a call that is not causal and ends with it."""
    out, past = causal_out.clone(), mask.live - q.shape[1]
    window = None if mask.window is None else (mask.window[0], -1)
    for row, first in enumerate(mask.once("first_keys", mask.key_range[0].tolist)):
        for start, stop in mask.spans[row]:
            tokens, keys = slice(start - past, stop - past), slice(first, stop)
            out[row, tokens] = flash_attention(
                q[None, row, tokens], k[None, row, keys], v[None, row, keys], causal=False,
                window=window, **scoring,
            )[0]  # fmt: skip
    return out


def flash(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Mask,
    k_rope: torch.Tensor | None = None,
    **scoring: Any,
) -> torch.Tensor:
    """`flash_attention` of `[rows, tokens or keys, ...]` under any mask."""

    def attend(tokens: torch.Tensor, keys_of: Any, batch: Batch | None) -> torch.Tensor:
        return flash_attention(
            tokens, keys_of(k), keys_of(v), batch,
            k_rope=None if k_rope is None else keys_of(k_rope),
            causal=mask.causal, window=mask.window, **scoring,
        )  # fmt: skip

    if mask.is_dense:
        return attend(q, lambda x: x[:, : mask.width], None)
    if mask.keep is None and mask.offsets is not None and mask.is_prompt:
        kv_indptr = mask.offsets if mask.key_offsets is None else mask.key_offsets
        batch = Batch.ragged(kv_indptr, q_indptr=mask.offsets)
        out = attend(q.flatten(0, 1), lambda x: x[:, : mask.width].flatten(0, 1), batch)
        return out.unflatten(0, q.shape[:2])
    packing = mask.packing()
    return attend(q[packing.tokens], lambda x: x[packing.keys], packing.batch)[packing.places]
