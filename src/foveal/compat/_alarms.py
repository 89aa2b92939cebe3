"""Lets drop-ins that are made of PyTorch's ops report bad index contents as the kernels do."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common.faults import report
from foveal.runtime import errors
from foveal.runtime.arguments import ERROR_WORD, Int64, View, strided
from foveal.runtime.launch import Launch, Program
from foveal.runtime.op import Op
from foveal.runtime.record import Result
from foveal.runtime.sizes import cdiv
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


class ReportFlags(NamedTuple):
    flags: torch.Tensor
    out: Result  # a copy of them
    fault: int


def _check_contents(call: ReportFlags) -> None:
    for at in call.flags.nonzero()[:1]:
        raise ValueError(errors.description(call.fault, int(at)))


class _Report(Op[ReportFlags]):
    """Every kernel back end runs the one kernel here."""

    @staticmethod
    def check_errors() -> None:
        """It is part of a call, and must not raise for what an earlier part has reported."""

    def program(self, call: ReportFlags, backend: str, target: Target) -> Program:
        flags, out, fault = self.describe(call)
        arguments = strided(flags), strided(out), Int64(flags.numel()), fault, ERROR_WORD
        launch = Launch(report_flags_kernel, cdiv(flags.numel(), _BLOCK.value), arguments, {})
        return Program((launch,) if flags.numel() else ())

    def reference(self, call: ReportFlags) -> None:
        call.out.copy_(call.flags)


REPORT_FLAGS = _Report("report_flags", "", ReportFlags, lambda _: None, _check_contents)


def raise_earlier() -> None:
    """Raise any earlier call's error. A drop-in that runs no op except alarms calls this first."""
    if not torch.compiler.is_compiling():
        errors.check_errors()


class Alarm:
    """Reports bad entries of one argument. `message` has a placeholder for the entry's number."""

    def __init__(self, call: str, argument: str, message: str) -> None:
        self._fault = errors.enrol_fault(call, argument, message)

    def __call__(self, is_bad: torch.Tensor) -> torch.Tensor:
        """Report any of these flags, and return them. A compiler drops a call that is not used."""
        flags = is_bad.flatten().to(torch.uint8)
        found = REPORT_FLAGS(ReportFlags(flags, torch.empty_like(flags), self._fault), is_new=True)
        return found.view(is_bad.shape) != 0


class Owners(NamedTuple):
    """The request that owns each token."""

    request: torch.Tensor  # a valid number, even if it has none
    has_request: torch.Tensor
    is_bad: torch.Tensor  # its request has bad offsets


def owners_of(offsets: torch.Tensor, tokens: int, alarm: Alarm) -> Owners:
    """Find each token's request from the offsets of one request or more, and report bad ones."""
    is_valid = (offsets >= 0) & (offsets <= tokens)
    is_bad = alarm(~(is_valid[:-1] & is_valid[1:]) | (offsets[1:] < offsets[:-1]))
    rising = offsets.long().where(is_valid, 0).cummax(0).values
    owner = torch.searchsorted(rising, torch.arange(tokens, device=offsets.device), right=True) - 1
    request = owner.clamp(0, is_bad.shape[0] - 1)
    return Owners(request, (owner == request) | is_bad[request], is_bad[request])
