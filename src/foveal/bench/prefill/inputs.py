"""A case's tensors, and their form as Foveal's arguments."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from foveal.bench.cases import normal, window_sides
from foveal.bench.family import with_out
from foveal.bench.peers import Attend
from foveal.bench.prefill.cases import Case
from foveal.cache.batch import Batch
from foveal.formats import Quantized

_FP8_SCALES = 0.5, 2.0, 1.5  # those of q and k leave the scores as in 16 bits


class Inputs(NamedTuple):
    """Tensors start with an axis of prompts, and then one of tokens, unless they are ragged."""

    case: Case
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    k_rope: torch.Tensor | None
    out_grad: torch.Tensor | None
    indptr: torch.Tensor
    q_scale: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None

    @property
    def scales(self) -> dict[str, torch.Tensor | None]:
        return {"q": self.q_scale, "k": self.k_scale, "v": self.v_scale}

    def keywords(self) -> dict[str, Any]:
        case = self.case
        return {
            **{
                name: getattr(self, name)
                if scale is None
                else Quantized(getattr(self, name), scale)
                for name, scale in self.scales.items()
            },
            "batch": Batch.ragged(self.indptr, q_indptr=self.indptr) if case.is_ragged else None,
            "k_rope": self.k_rope,
            "causal": case.causal,
            "window": window_sides(case.window),
        }

    def new_out(self) -> torch.Tensor:
        shape = *self.q.shape[:-1], self.case.value_size
        return self.q.new_full(shape, torch.nan, dtype=self.case.out_dtype)


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Normal random values, drawn on the device."""
    generator, prompts = torch.Generator(device).manual_seed(0), case.prompts()
    tokens = (sum(prompts),) if case.is_ragged else (case.batch, case.keys)

    def draw(*sizes: int) -> torch.Tensor:
        return normal((*tokens, *sizes), case.in_dtype, generator)

    return Inputs(
        case,
        draw(case.heads, case.head_size),
        draw(case.kv_heads, case.head_size - case.rope_size),
        draw(case.kv_heads, case.value_size),
        draw(case.rope_size) if case.rope_size else None,
        draw(case.heads, case.value_size) if case.backward else None,
        torch.tensor([0, *itertools.accumulate(prompts)], dtype=torch.int32, device=device),
        *(torch.tensor([scale], device=device) for scale in _FP8_SCALES if case.dtype == "fp8"),
    )


def backward_of(forward: Callable[[Inputs], torch.Tensor], inputs: Inputs) -> Attend:
    """Runs the forward, and returns a call that gives the gradients of q, k and v."""
    leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in "qkv"}
    out = forward(inputs._replace(**leaves))
    return partial(
        torch.autograd.grad, out, list(leaves.values()), inputs.out_grad, retain_graph=True
    )


def bind(op: Callable[..., Any], inputs: Inputs) -> Attend:
    if inputs.case.backward:
        return backward_of(lambda x: op(**x.keywords()), inputs)
    return with_out(op, inputs)
