"""Bad index contents in the drop-ins that are made of PyTorch's ops, as loud as in the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.faults import report
from foveal.runtime import errors
from foveal.runtime.arguments import ERROR_WORD, Int64, View, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.library import Tensors
from foveal.runtime.op import Family, Op
from foveal.runtime.target import Target

_BLOCK = tl.constexpr(1024)
OFFSETS = "request {} has no valid range; pass offsets that rise within the tokens"


@triton.jit
def report_flags_kernel(
    flags: View, out: View, count: tl.tensor, fault: tl.tensor, word: tl.tensor
) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    found = tl.load(flags.ptr + at * flags.stride[0], at < count, 0)
    tl.store(out.ptr + at * out.stride[0], found, at < count)
    report(word, tl.where(found != 0, fault, 0), at)


def _program(tensors: Tensors, backend: str, target: Target, fault: int) -> Program:
    count = len(tensors[0])
    arguments = strided(0, tensors[0]), strided(1, tensors[1]), Int64(count), fault, ERROR_WORD
    launch = Launch(report_flags_kernel, triton.cdiv(count, _BLOCK.value), arguments, {})
    return Program((launch,) if count else ())


def _check_contents(tensors: Tensors, fault: int) -> None:
    for at in tensors[0].nonzero()[:1]:
        raise ValueError(errors.description(fault, int(at)))


def _reference(tensors: Tensors, scalars: Sequence[float], fault: int) -> None:
    _check_contents(tensors, fault)
    tensors[1].copy_(tensors[0])


class _Report(Op):
    @staticmethod
    def check_errors() -> None:
        """It is part of a call, and must not raise for what an earlier part has reported."""


REPORT_FLAGS = _Report(
    "report_flags",
    "Tensor flags, Tensor(a!) out",
    [],
    Family(lambda *_: None, _reference, _program, _check_contents),
    ["int fault"],
    results=("out",),
)


def raise_earlier() -> None:
    """For the start of a call that has alarms, and no other op."""
    if not torch.compiler.is_compiling():
        errors.check_errors()


class Alarm:
    """For one argument of a drop-in. `message` has a place for the number of the entry at fault."""

    def __init__(self, call: str, argument: str, message: str) -> None:
        self._options = (errors.enrol_fault(call, argument, message),)

    def __call__(self, is_bad: torch.Tensor) -> torch.Tensor:
        """Report any of these flags, and return them. A compiler drops a call that is not used."""
        flags = is_bad.flatten().to(torch.uint8)
        found: Any = REPORT_FLAGS((flags, torch.empty_like(flags)), (), None, self._options, True)
        return found.view(is_bad.shape) != 0


class Owners(NamedTuple):
    """For each token."""

    request: torch.Tensor  # a valid number, even if it has none
    has_request: torch.Tensor
    is_bad: torch.Tensor  # its request's offsets are


def owners_of(offsets: torch.Tensor, tokens: int, alarm: Alarm) -> Owners:
    """By the offsets of one request or more."""
    is_valid = (offsets >= 0) & (offsets <= tokens)
    is_bad = alarm(~(is_valid[:-1] & is_valid[1:]) | (offsets[1:] < offsets[:-1]))
    rising = offsets.long().where(is_valid, 0).cummax(0).values
    owner = torch.searchsorted(rising, torch.arange(tokens, device=offsets.device), right=True) - 1
    request = owner.clamp(0, is_bad.shape[0] - 1)
    return Owners(request, (owner == request) | is_bad[request], is_bad[request])
