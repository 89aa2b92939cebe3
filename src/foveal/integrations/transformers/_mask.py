"""What a model's layers get in place of a dense mask, and the index tensors that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch

from foveal.cache.batch import Batch

NAME = "foveal"
_NOT_A_TENSOR = "the model works on its attention mask itself, and Foveal makes no dense one"


def unsupported(problem: str, instead: str = "sdpa", config: object = None) -> ValueError:
    """`config` is the model's, if converting a DeepSeek V3.2 would solve the problem."""
    is_convertible = getattr(config, "model_type", None) == "deepseek_v32"
    remedy = "call convert_deepseek, or use" if is_convertible else "use"
    return ValueError(f'{problem}; {remedy} attn_implementation="{instead}"')


class _NoSuchAttribute(ValueError, AttributeError):
    """A refusal like any other, which still lets `hasattr` answer: accelerate asks for `to`."""


class Packing(NamedTuple):
    """The tokens and the keys that count, moved together into a ragged batch."""

    tokens: tuple[torch.Tensor, torch.Tensor]  # the row and the column of each
    keys: tuple[torch.Tensor, torch.Tensor]
    places: torch.Tensor  # [rows, tokens]: where each token went
    batch: Batch


class Table(NamedTuple):
    """The keys that count, as pages of one token in a cache of `rows * room`."""

    slots: torch.Tensor  # [rows, width]
    lengths: torch.Tensor  # [rows]
    starts: torch.Tensor  # [rows * tokens]: the entries of its row that each token sees
    ends: torch.Tensor
    order: torch.Tensor | None  # [rows, tokens]: moves a row's padding before its tokens


@dataclass(eq=False)
class Mask:
    """Which keys each token sees. One forward pass makes it, and all its layers share it.

    A row's tokens have the last of its `live` keys, unless all tokens see the same keys.
    """

    ndim: ClassVar[int] = 4  # by which transformers knows a mask that is already made

    shape: tuple[int, int, int, int]  # rows, 1, tokens, and the keys that a row has room for
    device: torch.device
    causal: bool
    window: tuple[int, int] | None
    live: int | torch.Tensor  # a static cache counts its keys on the device
    keep: torch.Tensor | None = None  # bool [rows, width], if some keys are padding
    offsets: torch.Tensor | None = None  # int32, of packed sequences among all rows' keys
    key_offsets: torch.Tensor | None = None  # if a caller gives those of the keys apart
    spans: tuple[torch.Tensor, torch.Tensor] | None = None  # if a row's keys are `first:end`
    refusal: str | None = None  # raised by a layer: models also make masks that none of theirs uses
    others: tuple["Mask", ...] = ()  # on meta, the other forms that real padding could give it
    real: torch.Tensor | None = None  # as `keep`, but with the padding that the form can ignore
    config: object = None  # the model's, for the remedy of a refusal
    _made: dict[object, Any] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The keys of a row that may be live, as far as the host knows."""
        return self.shape[3] if isinstance(self.live, torch.Tensor) else self.live

    @property
    def is_dense(self) -> bool:
        return self.keep is None and self.offsets is None and not torch.is_tensor(self.live)

    @property
    def is_prompt(self) -> bool:
        """There are no keys from earlier calls."""
        return not torch.is_tensor(self.live) and self.live == self.shape[2]

    def on(self, device: torch.device) -> "Mask":
        """For a model whose layers are on several devices."""
        if device == self.device:
            return self
        if device not in self._made:
            names = [name for name in ("live", "keep", "offsets") if self._has(name)]
            moved = {name: getattr(self, name).to(device) for name in names}
            spans = self.spans and (self.spans[0].to(device), self.spans[1].to(device))
            self._made[device] = replace(self, device=device, spans=spans, _made={}, **moved)
        return self._made[device]

    def check_fits(self, rows: int, tokens: int, keys: int) -> None:
        if self.shape != (rows, 1, tokens, keys):
            raise unsupported(
                f"the attention mask has shape {list(self.shape)}, but a layer has {rows} rows of"
                f" {tokens} tokens and {keys} keys; Foveal has no mask for tokens or keys that a"
                " layer adds or drops itself",
                "eager",
            )

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """What the first layer makes serves all the others."""
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def packing(self) -> Packing:
        return self.once("packing", self._packing)

    def table(self) -> Table:
        return self.once("table", self._table)

    def columns(self) -> torch.Tensor:
        """Of the tokens' own keys."""
        return self._range(self.shape[2]) + (self.live - self.shape[2])

    def _has(self, name: str) -> bool:
        return isinstance(getattr(self, name), torch.Tensor)

    def _range(self, size: int) -> torch.Tensor:
        return torch.arange(size, device=self.device)

    def _kept(self) -> torch.Tensor:
        if self.keep is not None:
            return self.keep
        return (self._range(self.width) < self.live).expand(self.shape[0], -1)

    def _packing(self) -> Packing:
        """No size depends on the contents: what is dropped goes last, and is of no request."""
        (rows, _, tokens, _), keys = self.shape, self._kept()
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
        (rows, _, tokens, room), keys, columns = self.shape, self._kept(), self.columns()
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
        """A table's starts and ends. The last token of a sequence has its last key."""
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
        raise _NoSuchAttribute(
            *unsupported(f"attention_mask.{name} is read: {_NOT_A_TENSOR}", "eager").args
        )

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
    """The order along the last axis that puts them first, and changes nothing else."""
    return (~flags).to(torch.uint8).argsort(dim=-1, stable=True)


def _before(flags: torch.Tensor) -> torch.Tensor:
    """How many are set before each, and then in all."""
    return torch.nn.functional.pad(flags.flatten().cumsum(0, dtype=torch.int32), (1, 0))
