"""Errors that kernels find in index tensors, and that the host raises later without waiting.

Each op has a 64-bit word of pinned host memory. A kernel stores a `Fault` in its low byte, and the
number of the request or token above that.
"""

import enum
import functools
from collections.abc import Mapping

import numpy
import torch

_MOST_OPS = 32
_CLEAN = bytes(8 * _MOST_OPS)


class Fault(enum.IntEnum):
    """Named after the argument whose contents are bad."""

    Q_INDPTR = 1
    KV_INDPTR = enum.auto()
    KV_LENS = enum.auto()
    BLOCK_TABLE = enum.auto()
    KV_INDICES = enum.auto()
    LAST_PAGE_LENS = enum.auto()
    FIRST_KEYS = enum.auto()
    TREE_MASK = enum.auto()
    BATCH = enum.auto()
    SLOTS = enum.auto()
    POSITIONS = enum.auto()
    COS = enum.auto()
    PREFIXES = enum.auto()
    SPANS = enum.auto()


_PAGES = "request {} has a page that is not in the cache; pass the numbers of its pages"
_MESSAGES = {
    Fault.Q_INDPTR: "request {} has no valid range of tokens; pass offsets that rise within q",
    Fault.KV_INDPTR: "request {} has no valid range of keys; pass offsets that rise within them",
    Fault.KV_LENS: "request {} has a length below 0, or more keys than room; pass one that fits",
    Fault.BLOCK_TABLE: _PAGES,
    Fault.KV_INDICES: _PAGES,
    Fault.LAST_PAGE_LENS: "that of request {} is out of range; pass 0 to the page size",
    Fault.FIRST_KEYS: "that of request {} is negative; pass positions from 0 up",
    Fault.TREE_MASK: "request {} has more tokens than it has rows; pad the masks to the largest",
    Fault.BATCH: "its requests see more keys than can be counted; split the call",
    Fault.SLOTS: "that of token {} is past the cache; pass page * page_size + offset, or -1",
    Fault.POSITIONS: "that of token {} is not a row of cos and sin; pass longer tables",
    Fault.COS: "request {} has a query past its last row; pass longer tables",
    Fault.PREFIXES: "request {} no longer has the pages of its group; call share_prefixes again",
    Fault.SPANS: "request {} has one that is no range; pass 0 <= start <= stop, and pad with zeros",
}

_ops: list[tuple[str, Mapping[str, str]]] = []
_drop_in_faults: dict[int, tuple[str, str, str]] = {}
_boards: list[numpy.ndarray] = []


def enrol(name: str, labels: Mapping[str, str]) -> int:
    """The number of a new op's word. `labels` are its caller's names for the arguments."""
    if len(_ops) == _MOST_OPS:
        raise RuntimeError(f"{name} is one op more than the {_MOST_OPS} that have an error word")
    _ops.append((name, labels))
    return len(_ops) - 1


def enrol_fault(call: str, argument: str, message: str) -> int:
    """The number of a fault that a drop-in finds by itself, after those of `Fault`."""
    number = len(Fault) + len(_drop_in_faults) + 1
    _drop_in_faults[number] = call, argument, message
    return number


def description(fault: int, index: int, op: int = 0) -> str:
    if fault in _drop_in_faults:
        name, argument, message = _drop_in_faults[fault]
    else:
        (name, labels), argument = _ops[op], Fault(fault).name.lower()
        argument, message = labels.get(argument, argument), _MESSAGES[Fault(fault)]
    return f"foveal.{name} had bad contents in {argument}: {message.format(index)}"


@functools.cache
def _board(is_pinned: bool) -> torch.Tensor:
    words = torch.empty(_MOST_OPS, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
    words.numpy().fill(0)
    _boards.append(words.numpy())
    return words


def error_word(op: int, is_gpu: bool) -> torch.Tensor:
    """It lives as long as the process, since captured graphs keep its address."""
    return _board(is_gpu)[op : op + 1]


def check_errors() -> None:
    """Raise `ValueError`, once, if a kernel has found bad contents in an index tensor.

    Every eager call does this first. The replay of a CUDA graph runs no Python, so call it once a
    step. It does not wait for the device, and so knows only of kernels that have already run.
    """
    for board in _boards:
        if board.tobytes() != _CLEAN:
            _raise_all(board)


def _raise_all(board: numpy.ndarray) -> None:
    found = []
    for op in board.nonzero()[0]:
        word, board[op] = int(board[op]), 0
        found.append(f"an earlier call of {description(word & 0xFF, word >> 8, op)}.")
    if found:  # else another thread was quicker
        raise ValueError(
            f"{' And '.join(found)} The results that depend on them are NaN or -1, and such tokens"
            " were not appended. With FOVEAL_CHECK=1, the call itself raises"
        )
