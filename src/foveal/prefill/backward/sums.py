"""The small kernels that end the backward pass. Unlike atomics, they add in a fixed order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.prefill.backward.queries import SinkTerms

ELEMENTS = tl.constexpr(1024)  # that a program takes at a time


class Partials(NamedTuple):
    """Contiguous floats `[rows, parts, size]`, whose sum is a gradient `[rows, size]`."""

    scratch: Any  # pointer
    offset: Any
    rows: Any
    parts: Any
    size: Any  # constexpr


@triton.jit
def add_partials_kernel(partials: Partials, gradient: tl.tensor) -> None:
    element = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    row, column = element // partials.size, element % partials.size
    pointers = partials.scratch + (partials.offset + row * partials.parts * partials.size + column)
    total = tl.zeros([ELEMENTS], tl.float32)
    for part in range(partials.parts):
        total += tl.load(pointers + part * partials.size, row < partials.rows, 0.0)
    tl.store(gradient + element, total.to(gradient.dtype.element_ty), row < partials.rows)


@triton.jit
def add_sink_terms_kernel(terms: SinkTerms, tokens: tl.tensor, gradient: tl.tensor) -> None:
    """A program for each head."""
    head = tl.program_id(0)
    pointer = terms.view.ptr + terms.offset + head.to(tl.int64) * terms.view.stride[2]
    total = tl.zeros([ELEMENTS], tl.float32)
    for first in range(0, tokens, ELEMENTS):
        token = first + tl.arange(0, ELEMENTS)
        total += tl.load(pointer + token, token < tokens, 0.0)
    tl.store(gradient + head, tl.sum(total).to(gradient.dtype.element_ty))
