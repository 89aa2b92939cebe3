"""What a model's layers get in place of a dense attention mask, and how that is made."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from transformers import masking_utils

from foveal.ops.batch import Batch
from foveal.runtime.private import assert_async

NAME = "foveal"
_NOT_A_TENSOR = "the model works on its attention mask itself, and Foveal makes no dense one"


def unsupported(problem: str, instead: str = "sdpa", config: object = None) -> ValueError:
    """An error with a remedy. Pass the model's `config` if converting it would solve it."""
    is_convertible = getattr(config, "model_type", None) in ("deepseek_v32", "deepseek_v4")
    remedy = "call convert_deepseek, or use" if is_convertible else "use"
    return ValueError(f'{problem}; {remedy} attn_implementation="{instead}"')


class _NoSuchAttribute(ValueError, AttributeError):
    """A refusal that is also an AttributeError, because accelerate calls `hasattr(mask, "to")`."""


class Packing(NamedTuple):
    """The tokens and keys that are not padding, gathered into a ragged batch."""

    tokens: tuple[torch.Tensor, torch.Tensor]  # the row and the column of each
    keys: tuple[torch.Tensor, torch.Tensor]
    places: torch.Tensor  # [rows, tokens]: where each token went
    batch: Batch


class Table(NamedTuple):
    """The keys that are not padding, as pages of one token in a cache of `rows * room` keys."""

    slots: torch.Tensor  # [rows, width]
    lengths: torch.Tensor  # [rows]
    starts: torch.Tensor  # [rows * tokens]: the entries of its row that each token sees
    ends: torch.Tensor
    order: torch.Tensor | None  # [rows, tokens]: moves a row's padding before its tokens


@dataclass(eq=False)
class Mask:
    """Which keys each token sees. One forward pass makes it, and all its layers share it.

    A row's query tokens own the last of its `live` keys, unless all tokens see the same keys.
    """

    ndim: ClassVar[int] = 4  # this tells transformers that the mask is already made

    shape: tuple[int, int, int, int]  # rows, 1, tokens, and the keys that a row has room for
    device: torch.device
    causal: bool
    window: tuple[int, int] | None
    live: int | torch.Tensor  # a static cache counts its keys on the device
    keep: torch.Tensor | None = None  # bool [rows, width], if some keys are padding
    offsets: torch.Tensor | None = None  # int32, of packed sequences among all rows' keys
    key_offsets: torch.Tensor | None = None  # if a caller passes separate offsets for keys
    key_range: tuple[torch.Tensor, torch.Tensor] | None = None  # if a row's keys are `first:end`
    spans: list[list[tuple[int, int]]] | None = None  # in which a row's tokens also see later keys
    refusal: str | None = None  # raised by the layer, since models also make unused masks
    others: tuple["Mask", ...] = ()  # on meta, the other forms that real padding could give it
    real: torch.Tensor | None = None  # like `keep`, but also marks padding that the form can ignore
    config: object = None  # the model's, for the remedy of a refusal
    _made: dict[object, Any] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The most keys that can be live in a row, as far as the host knows."""
        return self.shape[3] if isinstance(self.live, torch.Tensor) else self.live

    @property
    def is_dense(self) -> bool:
        return self.keep is None and self.offsets is None and not torch.is_tensor(self.live)

    @property
    def is_prompt(self) -> bool:
        """Whether there are no keys from earlier calls."""
        return not torch.is_tensor(self.live) and self.live == self.shape[2]

    def on(self, device: torch.device) -> "Mask":
        """This mask on another device, for a model whose layers are spread over several."""
        if device == self.device:
            return self
        if device not in self._made:
            fields = {"live": self.live, "keep": self.keep, "offsets": self.offsets}
            moved: Any = {name: x.to(device) for name, x in fields.items() if torch.is_tensor(x)}
            key_range = self.key_range and (
                self.key_range[0].to(device),
                self.key_range[1].to(device),
            )
            self._made[device] = replace(
                self, device=device, key_range=key_range, _made={}, **moved
            )
        return self._made[device]

    def check_fits(self, rows: int, tokens: int, keys: int, config: object = None) -> None:
        if self.shape != (rows, 1, tokens, keys):
            raise unsupported(
                f"the attention mask has shape {list(self.shape)}, but a layer has {rows} rows of"
                f" {tokens} tokens and {keys} keys; Foveal has no mask for tokens or keys that a"
                " layer adds or drops itself",
                "eager",
                config,
            )

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """Cache `make()` under `name`, so that the first layer computes it for all the others."""
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def packing(self) -> Packing:
        return self.once("packing", self._packing)

    def table(self) -> Table:
        return self.once("table", self._table)

    def columns(self) -> torch.Tensor:
        """The column of each query token's own key."""
        return self._range(self.shape[2]) + (self.live - self.shape[2])

    def _range(self, size: int) -> torch.Tensor:
        return torch.arange(size, device=self.device)

    def kept(self) -> torch.Tensor:
        """Bool `[rows, width]`: the keys that are live and not padding."""
        if self.keep is not None:
            return self.keep
        return (self._range(self.width) < self.live).expand(self.shape[0], -1)

    def _packing(self) -> Packing:
        """Padding moves to the end, outside every request, so no shape depends on the contents."""
        (rows, _, tokens, _), keys = self.shape, self.kept()
        bounds = self._range(rows + 1) * self.width if self.offsets is None else self.offsets
        if self.causal or self.window is not None or self.offsets is not None:
            columns = self.columns()
            real = keys[:, columns]
            q_indptr = _before(keys & (self._range(self.width) >= columns[:1]))[bounds]
        else:
            real = keys.new_ones(rows, tokens)
            q_indptr = (self._range(rows + 1) * tokens).int()
        token_order, key_order = _true_first(real.flatten()), _true_first(keys.flatten())
        return Packing(
            (token_order // tokens, token_order % tokens),
            (key_order // self.width, key_order % self.width),
            token_order.argsort().view(rows, tokens),
            Batch.ragged(_before(keys)[bounds], q_indptr=q_indptr),
        )

    def _table(self) -> Table:
        (rows, _, tokens, room), keys, columns = self.shape, self.kept(), self.columns()
        counts, row = keys.cumsum(1, dtype=torch.int32), self._range(rows)[:, None]
        ends = counts[:, columns].flatten()
        starts, order = torch.zeros_like(ends), None
        if self.offsets is not None:
            starts, ends = self._entries_of_sequences(self.offsets, keys)
        if self.keep is not None and tokens > 1:
            order = _true_first(~keys[:, columns])
        slots = (_true_first(keys) + row * room).int()
        return Table(slots, counts[:, -1].contiguous(), starts, ends, order)

    def _entries_of_sequences(
        self, offsets: torch.Tensor, keys: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A `Table`'s starts and ends. A sequence's last token owns its last key."""
        row_starts = self._range(self.shape[0])[:, None] * self.width
        own = row_starts + self.columns()
        sequence = (torch.bucketize(own, offsets, right=True) - 1).clamp(0, len(offsets) - 2)
        of_keys = offsets if self.key_offsets is None else self.key_offsets
        first = of_keys[sequence]
        end = (own + 1 + (of_keys - offsets)[sequence + 1]).maximum(first)
        before = _before(keys)
        starts, ends = (before[x] - before[row_starts] for x in (first, end))
        return starts.flatten(), ends.flatten()

    def __getattr__(self, name: str) -> NoReturn:
        problem = f"attention_mask.{name} is read: {_NOT_A_TENSOR}"
        raise _NoSuchAttribute(*unsupported(problem, "eager", self.config).args)

    def _as_tensor(self, *operands: object) -> NoReturn:
        raise unsupported(_NOT_A_TENSOR, "eager", self.config)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | torch.Tensor):
            self._as_tensor()
        return self is other

    __hash__ = object.__hash__
    __getitem__ = __setitem__ = __lt__ = __le__ = __gt__ = __ge__ = _as_tensor
    __neg__ = __pos__ = __abs__ = __invert__ = __matmul__ = __rmatmul__ = _as_tensor
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _as_tensor
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _as_tensor
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _as_tensor

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(_NOT_A_TENSOR, "eager")


def _true_first(flags: torch.Tensor) -> torch.Tensor:
    """The stable order along the last axis that puts the set flags first."""
    return (~flags).to(torch.uint8).argsort(dim=-1, stable=True)


def _before(flags: torch.Tensor) -> torch.Tensor:
    """The exclusive prefix sum of the flattened flags, followed by their total."""
    return torch.nn.functional.pad(flags.flatten().cumsum(0, dtype=torch.int32), (1, 0))


# The mask function, which finds once per forward pass which of Foveal's forms the mask has.


Rule = Callable[..., Any]  # transformers' (row, head, token, key) -> whether the key is seen
_MOST_FLAGS = 2**26  # the elements of a dense mask that are evaluated at a time
_INEXPRESSIBLE = (
    "the model's attention mask is not causal, full, a sliding window, packed sequences or spans"
    " that see both ways, and Foveal has no other"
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
    """The mask function that is registered with transformers.

    `attention_mask` is False for padding. The host reads the device only to learn the mask's form.
    """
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
    if isinstance(live, torch.Tensor) and q_length > 1 and _may_read(device):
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
    """A mask without padding, for a layer that is given none."""
    return _unpadded(Mask((rows, 1, tokens, keys), device, causal, window, keys))


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _may_read(device: torch.device) -> bool:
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
    """`(causal, window)` if the rule is one of transformers' plain ones, and otherwise None."""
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
    """The start and end of the set flags along the last axis, and whether they have a gap."""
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
    """Find the form of an unknown rule by evaluating it for every token and key."""
    if _is_capturing(device) or device.type == "meta":
        return Mask(shape, device, True, None, live, refusal=_UNREADABLE)
    (rows, _, tokens, room), live = shape, int(live)
    step, parts = max(_MOST_FLAGS // (rows * room), 1), []
    for at in range(0, tokens, step):
        seen = masking_utils.sdpa_mask(
            rows, min(step, tokens - at), room, kv_offset + live - tokens + at, kv_offset, rule,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        assert seen is not None  # since no skip is allowed
        parts.append(_bounds(seen[:, 0]))
    first, end, has_gap = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    own = torch.arange(live - tokens, live, device=device)
    mask = Mask(shape, device, True, None, live)
    if (has_gap | (first > own) | (end <= own) | (end > live)).any():
        return replace(mask, refusal=_INEXPRESSIBLE)
    fitted = _fitted(mask, own, first, end)
    return fitted if fitted.refusal is None else _with_spans(mask, own, first, end)


def _with_spans(mask: Mask, own: torch.Tensor, first: torch.Tensor, end: torch.Tensor) -> Mask:
    """Fit a causal mask, and spans in which each token sees up to the same end, as in an image."""
    looks_ahead = end > own + 1
    if (looks_ahead[:, :-1] & (end.diff() != 0)).any():
        return replace(mask, refusal=_INEXPRESSIBLE)
    begins = looks_ahead & ~looks_ahead.roll(1, 1)  # a row's last token has no later key
    row, token = begins.nonzero(as_tuple=True)
    spans: list[list[tuple[int, int]]] = [[] for _ in range(len(first))]
    for nth, start, stop in torch.stack([row, own[token], end[row, token]], 1).tolist():
        spans[nth].append((start, stop))
    return _fitted(replace(mask, spans=spans), own, first, (own + 1).expand_as(end))


def _fitted(mask: Mask, own: torch.Tensor, first: torch.Tensor, end: torch.Tensor) -> Mask:
    """Find sequences and a window under which the token at `own` sees the keys `first:end`."""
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
    return replace(mask, keep=None, key_range=(first, first + mask.live))


def _padded(mask: Mask, keep: torch.Tensor) -> Mask:
    column = torch.arange(mask.width, device=mask.device)
    keep = keep & (column < mask.live)
    if mask.window is not None and mask.causal and mask.shape[2] == 1:
        keep = keep & (column >= mask.live - 1 - mask.window[0])
        mask = replace(mask, window=None)
    if mask.window is None and mask.spans is None and not _may_read(mask.device):
        return replace(mask, keep=keep)  # this form is right for any padding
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
    if mask.spans is not None:
        rows = zip(mask.spans, first.tolist(), end.tolist(), strict=True)
        mask = replace(mask, spans=[_clipped(*row) for row in rows])
    # Under a causal mask, only padding sees the padding to the right.
    if not (has_left or has_gaps or (has_right and not mask.causal)):
        return _unpadded(mask)
    return replace(mask, keep=keep) if has_gaps else _gapless(mask, keep, first, end)


def _clipped(spans: list[tuple[int, int]], first: int, end: int) -> list[tuple[int, int]]:
    """The parts of the spans that are not padding."""
    parts = ((max(start, first), min(stop, end)) for start, stop in spans)
    return [(start, stop) for start, stop in parts if start < stop]


def _gapless(mask: Mask, keep: torch.Tensor, first: torch.Tensor, end: torch.Tensor) -> Mask:
    if mask.offsets is not None or not (mask.causal or mask.window is None):
        return replace(mask, keep=keep)
    if mask.causal:
        end = torch.zeros_like(end) + mask.live
    return replace(mask, keep=keep, key_range=(first.int(), end.int()))


# Packed sequences. transformers passes them to the layers, and not to the mask function.


_UNREADABLE_POSITIONS = (
    "position_ids start again, which Foveal cannot read inside torch.compile or a CUDA graph; pass"
    " cu_seq_lens_q and cu_seq_lens_k too"
)


def packed(mask: Mask, keywords: dict[str, Any]) -> Mask:
    """The mask, divided into the sequences of `cu_seq_lens_q`, or else of `position_ids`."""
    offsets, key_offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if offsets is not None:
        _check_offsets(mask, offsets, key_offsets)
        return _divided(mask, offsets, key_offsets)
    if key_offsets is not None:
        raise ValueError("cu_seq_lens_k is given, but cu_seq_lens_q is None; pass both")
    positions, (rows, _, tokens, _) = keywords.get("position_ids"), mask.shape
    if not (isinstance(positions, torch.Tensor) and mask.causal and tokens > 1):
        return mask
    if positions.shape not in ((1, tokens), (rows, tokens)) or mask.device.type == "meta":
        return mask  # positions of several axes, as in M-RoPE, also go back within an image
    if torch.compiler.is_compiling():
        return _by_positions(mask, positions) or mask
    return mask.once("positions", lambda: _by_positions(mask, positions)) or mask


def _check_offsets(mask: Mask, offsets: torch.Tensor, key_offsets: torch.Tensor | None) -> None:
    if mask.shape[0] != 1:  # only their values could tell one row's offsets from all rows'
        raise ValueError(
            f"cu_seq_lens_q is given for a batch of {mask.shape[0]} rows; pack all the"
            " sequences into one row, as DataCollatorWithFlattening does"
        )
    if key_offsets is not None and key_offsets.shape != offsets.shape:
        raise ValueError(
            f"cu_seq_lens_k has shape {list(key_offsets.shape)}, and cu_seq_lens_q"
            f" {list(offsets.shape)}; pass the same offsets as both"
        )
    if mask.keep is not None or not mask.is_prompt:
        raise ValueError(
            "cu_seq_lens_q is given with padding, or with keys in the cache; leave it out, or"
            " pass packed sequences alone"
        )


def _divided(mask: Mask, offsets: torch.Tensor, key_offsets: torch.Tensor | None = None) -> Mask:
    """Add sequence boundaries to those that the mask has, such as chunked attention's."""

    def joined(more: torch.Tensor) -> torch.Tensor:
        more = more.clamp(-1, 2**31 - 1).to(mask.device, torch.int32)  # bad ones stay bad
        return more if mask.offsets is None else torch.cat([mask.offsets, more]).sort().values

    of_keys = None if key_offsets is None else joined(key_offsets)
    return replace(mask, offsets=joined(offsets), key_offsets=of_keys, key_range=None, _made={})


def _by_positions(mask: Mask, positions: torch.Tensor) -> Mask | None:
    """Divide the mask where the positions restart. Returns None if that adds no boundary."""
    rows, columns = mask.shape[0], mask.columns()
    positions = positions.to(mask.device).expand(rows, -1)
    real = None if mask.real is None else mask.real.to(mask.device)[:, columns]
    begins = _restarts(positions, real)
    row_starts = torch.arange(rows + 1, device=mask.device) * mask.width
    keys = row_starts[:-1, None] + columns[1:]
    if mask.offsets is not None:
        begins = begins & ~torch.isin(keys, mask.offsets)
    if not _may_read(mask.device):
        assert_async(~begins.any(), _UNREADABLE_POSITIONS)
        return None
    starts = keys[begins]
    return _divided(mask, torch.cat([row_starts, starts]).sort().values) if len(starts) else None


def _restarts(positions: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    """Whether each token after a row's first begins a new sequence.

    It does if it follows a real token, and its position is 0 or lower than that token's.
    """
    own = positions[:, 1:]
    if real is None:
        return (own == 0) | (own < positions[:, :-1])
    column = torch.arange(positions.shape[1], device=positions.device)
    previous = torch.where(real, column, -1).cummax(1).values[:, :-1]
    goes_back = (own == 0) | (own < positions.gather(1, previous.clamp_min(0)))
    return real[:, 1:] & (previous >= 0) & goes_back
