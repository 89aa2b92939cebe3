"""What both forms of `append_kv` know of each token: its slot, and the rotation of its key."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import faults
from foveal.backends.common.faults import report
from foveal.runtime import checks
from foveal.runtime.arguments import ERROR_WORD, Int64, View, strided

MAX_ROWS = 2**31 - 1  # tokens times heads: kernels count them in 32 bits
# A fused multiply-add would round the rotation otherwise than the reference does.
COMPILER_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
_INDEX_DTYPES = (torch.int64, torch.int32)
_TABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_slots(slots: torch.Tensor, tokens: int, device: torch.device) -> None:
    checks.check_tensor("slots", slots, _INDEX_DTYPES, device)
    checks.check_shape("slots", slots, [tokens], remedy="pass one for each token")


def is_rotated(cos: object, sin: object, positions: object, interleaved: bool) -> bool:
    """Raises unless the arguments agree on it."""
    if cos is None and sin is None and positions is None:
        if not interleaved:
            raise ValueError(
                "interleaved is False, but nothing is rotated; pass cos, sin and positions, or"
                " leave it out"
            )
        return False
    if cos is None or sin is None or positions is None:
        name = "cos" if cos is None else "sin" if sin is None else "positions"
        raise TypeError(f"{name} is None; pass all of cos, sin and positions, or none")
    return True


def check_tables(cos: Any, sin: Any, device: torch.device, size: int, whole: bool = False) -> None:
    """They rotate some of `size` columns, or all of them if `whole`."""
    checks.check_tensor("cos", cos, _TABLE_DTYPES, device)
    checks.check_tensor("sin", sin, _TABLE_DTYPES, device)
    shape: list[int | str] = ["positions", size // 2 if whole else "pairs"]
    checks.check_shape("cos", cos, shape, remedy="pass one angle for each pair")
    if not 0 < cos.shape[1] <= size // 2:
        raise ValueError(
            f"cos has shape {list(cos.shape)}, but a head has {size} columns; pass one angle for"
            f" each of 1 to {size // 2} pairs"
        )
    checks.check_shape("sin", sin, cos.shape, remedy="give it the shape of cos")


def check_positions(positions: Any, slots: torch.Tensor) -> None:
    checks.check_tensor("positions", positions, _INDEX_DTYPES, slots.device)
    checks.check_shape("positions", positions, slots.shape, remedy="pass one for each token")


def check_ranges(
    slots: torch.Tensor, capacity: int, positions: torch.Tensor | None, cos: torch.Tensor | None
) -> None:
    """Slots and positions are in range. This reads the device."""
    slots = slots.long()
    if past := (slots >= capacity).nonzero().flatten()[:1].tolist():
        raise ValueError(
            f"slots[{past[0]}] is {int(slots[past[0]])}, but the cache holds {capacity} tokens;"
            " pass page * page_size + offset, or -1 to skip a token"
        )
    if positions is not None and cos is not None:
        outside = (slots >= 0) & ((positions < 0) | (positions >= len(cos)))
        if past := outside.nonzero().flatten()[:1].tolist():
            raise ValueError(
                f"positions[{past[0]}] is {int(positions[past[0]])}, but cos has"
                f" {len(cos)} rows; pass a row of the tables"
            )


def rotate_reference(
    x: torch.Tensor, cos: Any, sin: Any, positions: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """`[tokens, heads, size]` as float32, with as many first columns rotated as the tables say."""
    x, width, axis = x.float(), 2 * cos.shape[1], -1 if interleaved else -2
    cos, sin = (table[positions, None].float() for table in (cos, sin))
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)


class Slots(NamedTuple):
    slots: Any  # View [tokens]
    positions: Any  # likewise, or None
    capacity: Any
    errors: Any = ERROR_WORD


def slots_of(x: Any, slot_of: Callable[[str], int], capacity: int) -> Slots:
    """The kernel's argument, for operands that have `slots` and `positions`."""
    slots, positions = (
        None if getattr(x, name) is None else strided(slot_of(name), getattr(x, name))
        for name in ("slots", "positions")
    )
    return Slots(slots, positions, Int64(capacity))


class Rotation(NamedTuple):
    cos: Any
    sin: Any
    length: Any  # of the tables
    pairs: Any
    distance: Any  # between the two columns of a pair


def rotation_of(x: Any, slot_of: Callable[[str], int], interleaved: bool) -> Rotation | None:
    """The kernel's argument, for operands that have `cos` and `sin`."""
    if x.cos is None:
        return None
    cos, sin = (strided(slot_of(name), getattr(x, name)) for name in ("cos", "sin"))
    length, pairs = x.cos.shape
    return Rotation(cos, sin, Int64(length), pairs, 1 if interleaved else pairs)


@triton.jit
def rows_at(x: View, index: tl.tuple) -> tl.tensor:
    """Pointers to x[index]. Strides are 64-bit, so offsets are."""
    rows = x.ptr
    for axis in tl.static_range(len(index)):
        rows += index[axis] * x.stride[axis]
    return rows


@triton.jit
def has_angles(rotation: Rotation, position: tl.tensor) -> tl.tensor:
    return (position >= 0) & (position < rotation.length)


@triton.jit
def find_slots(places: Slots, rotation: Rotation, token: tl.tensor, exists: tl.tensor) -> tuple:
    """Return the tokens' slots, their positions, and which are to be written.

    A negative slot is padding. Any other token that cannot be written is reported.
    """
    slot = tl.load(rows_at(places.slots, (token,)), exists, -1).to(tl.int64)
    position, fault = slot, tl.where(slot < places.capacity, 0, faults.SLOTS)
    if rotation is not None:
        position = tl.load(rows_at(places.positions, (token,)), exists, -1).to(tl.int64)
        is_lost = (slot >= 0) & (fault == 0) & ~has_angles(rotation, position)
        fault = tl.where(is_lost, faults.POSITIONS, fault)
    report(places.errors, fault, token)
    return slot, position, (slot >= 0) & (fault == 0)


@triton.jit
def rotate(
    x: tl.tensor, rows: tl.tensor, rotation: Rotation, position: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """`x` holds the float32 values that start at `rows`. Those that are not `live` stay."""
    column = tl.arange(0, x.shape[1])[None, :]
    live &= column < 2 * rotation.pairs
    is_interleaved = rotation.distance == 1
    is_first = tl.where(is_interleaved, column % 2 == 0, column < rotation.pairs)
    partner = tl.where(is_first, column + rotation.distance, column - rotation.distance)
    pair = tl.where(is_interleaved, column // 2, tl.minimum(column, partner)).to(tl.int64)
    cos = tl.load(rows_at(rotation.cos, (position, pair)), live, 0.0).to(tl.float32)
    sin = tl.load(rows_at(rotation.sin, (position, pair)), live, 0.0).to(tl.float32)
    own, other = x * cos, tl.load(rows + partner, live, 0.0).to(tl.float32) * sin
    return tl.where(live, tl.where(is_first, own - other, own + other), x)
