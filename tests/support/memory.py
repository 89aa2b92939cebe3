"""Tensors at odd strides and far offsets, and what a call takes from the allocator."""

import contextlib
import fcntl
import gc

import torch

import foveal
from support.machine import DEVICE, HAS_GPU


def spread(x, axis, step):
    """The same values as every `step`th slice of a larger tensor."""
    raw = x.view(torch.uint8) if x.itemsize == 1 else x
    shape = list(x.shape)
    shape[axis] *= step
    slices = (slice(None),) * axis + (slice(step - 1, None, step),)
    return raw.new_full(shape, 77)[slices].copy_(raw).view(x.dtype)


def on_parts(change, x, scale=lambda x: x):
    if isinstance(x, foveal.Quantized):
        return foveal.Quantized(
            change(x.data), x.scale if x.scale is None else scale(x.scale), x.format, x.calibration
        )
    return x if x is None else change(x)


@contextlib.contextmanager
def gigabytes(size):
    """Bytes that only one worker holds at a time, since they all share a card."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        memory = torch.empty(size, dtype=torch.uint8, device=DEVICE)
        yield memory
        memory.untyped_storage().resize_(0)
        if HAS_GPU:
            torch.cuda.empty_cache()


class Shelves:
    """Hands out views of some memory, whose first axes all have a stride of `step` bytes."""

    def __init__(self, memory, step):
        self.memory, self.step, self.taken = memory, step, 0

    def place(self, x, first=0, skew=0):
        """A view with x's values from index `first` on. A lone scale stays where it is."""
        if x.ndim == 1:
            return x
        start, size = self.taken + skew, x[0].numel() * x.itemsize
        self.taken += -(-(skew + size) // 16) * 16
        assert self.taken <= self.step
        rows = self.memory.as_strided((first + len(x), size), (self.step, 1), start)
        rows[first:] = x.view(torch.uint8).flatten(1)
        return rows.view(x.dtype).unflatten(1, x.shape[1:])


def peak_bytes(call):
    call()
    gc.collect()  # or other tests' garbage, if freed during the call, would hide some of its memory
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
