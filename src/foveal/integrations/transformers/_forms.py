"""The mask function: once a forward pass, it finds which of Foveal's forms a model's mask has."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import masking_utils

from foveal.integrations.transformers._mask import Mask, unsupported

Rule = Callable[..., Any]  # transformers' (row, head, token, key) -> whether the key is seen
_MOST_FLAGS = 2**26  # of a dense mask at a time
_INEXPRESSIBLE = (
    "the model's attention mask is not causal, full, a sliding window or packed sequences, and"
    " Foveal has no other"
)
_UNREADABLE = (
    "Foveal must read this attention mask on the host, which neither a CUDA graph nor a meta tensor"
    " allows"
)
_TRACED_RULE = (
    "Foveal reads this attention mask on the host. If the call has neither a cache nor an"
    " attention_mask, transformers takes it for packed: pass use_cache=True or an attention_mask"
)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Rule = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: object = None,
    **_: Any,
) -> Mask:
    """`attention_mask` has False for padding. The host reads the device only to learn a form."""
    if isinstance(attention_mask, Mask):  # over a static cache, `generate` makes it beforehand
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise unsupported(
            f"attention_mask has shape {list(attention_mask.shape)}, and not [rows, keys]"
        )
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    if local_size == 0:  # Qwen2-MoE's, when no layer has a window
        refusal = "a layer has a sliding window of 0 keys"
        return Mask(shape, device, True, None, kv_length, refusal=refusal)
    live = q_offset + q_length - kv_offset
    if isinstance(live, torch.Tensor) and q_length > 1 and may_read(device):
        live = q_length if live.is_meta else int(live)  # on meta, a static cache counts as empty
    form = _known_form(mask_function, local_size)
    if form == (False, None):
        live = kv_length
    elif not isinstance(live, torch.Tensor) and live > kv_length:
        raise ValueError(f"the cache has room for {kv_length} keys of {live}; make it longer")
    if form is None:
        mask = _evaluated(mask_function, shape, device, live, kv_offset, use_vmap)
    else:
        mask = Mask(shape, device, *form, live)
    if mask.refusal is not None:
        return mask
    keep = mask.keep
    if attention_mask is not None:
        real = attention_mask[:, kv_offset : kv_offset + mask.width]
        real = torch.nn.functional.pad(real, (0, mask.width - real.shape[1]))
        keep = real.expand(batch_size, -1) if keep is None else keep & real
    mask = replace(mask, real=keep, config=config)
    return _unpadded(mask) if keep is None else _padded(mask, keep)


def plain_mask(
    rows: int, tokens: int, keys: int, device: torch.device, causal: bool, window: Any = None
) -> Mask:
    """For a layer that is given none."""
    return _unpadded(Mask((rows, 1, tokens, keys), device, causal, window, keys))


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def may_read(device: torch.device) -> bool:
    return not (torch.compiler.is_compiling() or _is_capturing(device))


def _is_same(a: Any, b: Any) -> bool:
    """Whether two closures have the same code over the same values."""
    if isinstance(b, tuple):
        return isinstance(a, tuple) and len(a) == len(b) and all(map(_is_same, a, b))
    if not callable(b):
        return type(a) is type(b) and a == b
    if getattr(a, "__code__", None) is not b.__code__:
        return False
    return _is_same(*(tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b)))


def _known_form(rule: Rule, size: int | None) -> tuple[bool, tuple[int, int] | None] | None:
    """Whether it is causal, and its window, if it is one of transformers' plain rules."""
    if rule is masking_utils.causal_mask_function:
        return True, None
    if rule is masking_utils.bidirectional_mask_function:
        return False, None
    return None if size is None else _known_window(rule, size)


@torch.compiler.disable
def _known_window(rule: Rule, size: int) -> tuple[bool, tuple[int, int]] | None:
    if size > 0 and _is_same(rule, masking_utils.sliding_window_causal_mask_function(size)):
        return True, (size - 1, 0)
    if _is_same(rule, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return False, (size, size)
    return None


def _bounds(seen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Along the last axis: the first flag, the end of the last, and whether a gap lies between."""
    flags, count = seen.to(torch.uint8), seen.sum(-1)
    first = flags.argmax(-1)
    end = torch.where(count > 0, seen.shape[-1] - flags.flip(-1).argmax(-1), 0)
    return first, end, end - first != count


@torch.compiler.disable(reason=_TRACED_RULE)
def _evaluated(
    rule: Rule,
    shape: tuple[int, int, int, int],
    device: torch.device,
    live: int | torch.Tensor,
    kv_offset: int,
    use_vmap: bool,
) -> Mask:
    """Any other rule is asked about every pair of a token and a key."""
    if _is_capturing(device) or device.type == "meta":
        return Mask(shape, device, True, None, live, refusal=_UNREADABLE)
    (rows, _, tokens, room), live = shape, int(live)
    step, parts = max(_MOST_FLAGS // (rows * room), 1), []
    for at in range(0, tokens, step):
        seen = masking_utils.sdpa_mask(
            rows, min(step, tokens - at), room, kv_offset + live - tokens + at, kv_offset, rule,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        parts.append(_bounds(seen[:, 0]))
    first, end, has_gap = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    own = torch.arange(live - tokens, live, device=device)
    mask = Mask(shape, device, True, None, live)
    if (has_gap | (first > own) | (end <= own) | (end > live)).any():
        return replace(mask, refusal=_INEXPRESSIBLE)
    return _fitted(mask, own, first, end)


def _fitted(mask: Mask, own: torch.Tensor, first: torch.Tensor, end: torch.Tensor) -> Mask:
    """The sequences and the window in which each token, at `own`, sees the keys `first:end`."""
    rows, width = len(first), mask.width
    begins = first == own  # a token that sees nothing before it begins a sequence
    begins[:, 0] = False
    start = torch.where(begins, own, first[:, :1]).cummax(1).values
    following = torch.where(begins, own, width).roll(-1, 1)
    stop = following.flip(1).cummin(1).values.flip(1)
    left, right = int((own - first).max()), int((end - 1 - own).max())
    fits = (first == start.maximum(own - left)) & (end == stop.minimum(own + right + 1))
    if not fits.all():
        return replace(mask, refusal=_INEXPRESSIBLE)
    mask = replace(mask, causal=right == 0)
    if (first != start).any() or (right and (end != stop).any()):
        mask.window = left, right
    if first[:, 0].any():
        mask.keep = torch.arange(width, device=mask.device) >= first[:, :1]
    if begins.any():
        begins[:, 0] = True
        row, token = begins.nonzero(as_tuple=True)
        offsets = row * width + torch.where(token > 0, own[token], 0)
        mask.offsets = torch.nn.functional.pad(offsets, (0, 1), value=rows * width).int()
    return mask


def _unpadded(mask: Mask) -> Mask:
    if mask.offsets is not None:
        return replace(mask, keep=None)
    first = torch.zeros(mask.shape[0], dtype=torch.int32, device=mask.device)
    return replace(mask, keep=None, spans=(first, first + mask.live))


def _padded(mask: Mask, keep: torch.Tensor) -> Mask:
    column = torch.arange(mask.width, device=mask.device)
    keep = keep & (column < mask.live)
    if mask.window is not None and mask.causal and mask.shape[2] == 1:
        keep = keep & (column >= mask.live - 1 - mask.window[0])
        mask = replace(mask, window=None)
    if mask.window is None and not may_read(mask.device):
        return replace(mask, keep=keep)  # which is right for any padding
    return _by_padding(mask, keep)


@torch.compiler.disable
def _by_padding(mask: Mask, keep: torch.Tensor) -> Mask:
    if _is_capturing(mask.device):
        return replace(mask, refusal=_UNREADABLE)
    first, end, has_gap = _bounds(keep)
    if keep.is_meta:  # so that warm_up sees the calls of any padding
        return replace(mask, keep=keep, others=(_unpadded(mask), _gapless(mask, keep, first, end)))
    has_left, has_right, has_gaps = (
        torch.stack([first > 0, end < mask.live, has_gap]).any(1).tolist()
    )
    if has_gaps and mask.window is not None and mask.window[0] < mask.width - 1:
        refusal = (
            "attention_mask has padding between tokens, which Foveal's sliding window would not"
            " count"
        )
        return replace(mask, refusal=refusal)
    # Under a causal mask, only padding sees the padding to the right.
    if not (has_left or has_gaps or (has_right and not mask.causal)):
        return _unpadded(mask)
    return replace(mask, keep=keep) if has_gaps else _gapless(mask, keep, first, end)


def _gapless(mask: Mask, keep: torch.Tensor, first: torch.Tensor, end: torch.Tensor) -> Mask:
    if mask.offsets is not None or not (mask.causal or mask.window is None):
        return replace(mask, keep=keep)
    if mask.causal:
        end = torch.zeros_like(end) + mask.live
    return replace(mask, keep=keep, spans=(first.int(), end.int()))
