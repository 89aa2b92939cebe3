"""The results that a case should give, in float64: sampled rows, or sampled heads' gradients."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from foveal.bench import accuracy
from foveal.bench.accuracy import BOUNDS, Expected, sampled_requests, sampled_tokens
from foveal.bench.prefill.cases import Case
from foveal.bench.prefill.inputs import Inputs
from foveal.prefill import reference
from foveal.prefill.operands import Operands, Options

_MOST_SCORES = 2**24  # that autograd holds at a time
_BLOCK = 64  # tokens whose gradients are compared together, as one row may cancel to nothing
_LEAST_SHARE = 1e-3  # of v's gradient. With one key to see, those of q and k are zero

Index = tuple[slice, slice]  # of tokens and of heads


class Head(NamedTuple):
    """One KV head of one prompt. Each field is for q, k and v."""

    indices: tuple[Index, Index, Index]
    gradients: list[torch.Tensor]


class Gradients(NamedTuple):
    heads: list[Head]
    requests: int
    bound: float


def _flat(case: Case, x: Any) -> Any:
    """With one axis for the tokens of all prompts."""
    return x if x is None or case.is_ragged else x.flatten(0, 1)


def _spans(case: Case) -> list[slice]:
    """Of the prompts that have tokens."""
    ends = itertools.accumulate(filter(None, case.prompts()), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _attend(case: Case, run: range, prompt: dict[str, Any], scales: dict[str, Any]) -> Any:
    """`(out, lse)` of a run of a prompt's tokens: a request without the keys that follow it."""
    given: dict[str, Any] = dict.fromkeys(Operands._fields)
    keys = slice(run.stop if case.causal else None)
    for name, x in prompt.items():
        if x is not None:
            given[name] = x[None, slice(run.start, run.stop) if name == "q" else keys]
    given.update({f"{name}_scale": scale for name, scale in scales.items()})
    given["options"] = Options(case.window - 1, 0 if case.causal else -1, False, "-inf")
    out, lse = reference.attend(Operands(**given), (case.head_size**-0.5, 0.0, 0.0))
    return out[0], lse[0]


def _runs(x: Inputs, spans: Sequence[slice]) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    flat = {name: _flat(x.case, getattr(x, name)) for name in ("q", "k", "v", "k_rope")}
    for span in spans:
        prompt = {name: part[span] for name, part in flat.items() if part is not None}
        for run in sampled_tokens(span.stop - span.start):
            yield span.start + run.start, *_attend(x.case, run, prompt, x.scales)


def _head(x: Inputs, span: slice, kv_head: int) -> Head:
    case, tokens, group = x.case, span.stop - span.start, x.case.heads // x.case.kv_heads
    of_q = span, slice(kv_head * group, (kv_head + 1) * group)
    of_kv = span, slice(kv_head, kv_head + 1)
    leaves = {
        name: _flat(case, getattr(x, name))[index].double().requires_grad_()
        for name, index in zip("qkv", (of_q, of_kv, of_kv), strict=True)
    }
    out_grad, step = _flat(case, x.out_grad)[of_q], max(_MOST_SCORES // (group * tokens), 1)
    for first in range(0, tokens, step):
        out, _ = _attend(case, range(tokens)[first : first + step], leaves, {})
        out.backward(out_grad[first : first + step].double())
    return Head((of_q, of_kv, of_kv), [leaf.grad for leaf in leaves.values()])


def expected(inputs: Inputs) -> Expected | Gradients:
    """A key's gradient takes all its head's scores, so only the first and the last head have it."""
    case, spans = inputs.case, _spans(inputs.case)
    if not case.backward:
        spans = [spans[nth] for nth in sampled_requests(len(spans), case.keys)]
        return Expected.of(_runs(inputs, spans), len(spans), BOUNDS[case.dtype])
    heads = [_head(inputs, spans[0], 0), _head(inputs, spans[-1], case.kv_heads - 1)]
    return Gradients(heads, min(len(spans), 2), BOUNDS[case.dtype])


def _block_sizes(x: torch.Tensor) -> torch.Tensor:
    """The root mean square of each block's rows. Blocks are about equal."""
    squares = x.square().sum((1, 2))[None]
    return torch.nn.functional.adaptive_avg_pool1d(squares, math.ceil(len(x) / _BLOCK)).sqrt()


def _errors(head: Head, gradients: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    least = _LEAST_SHARE * _block_sizes(head.gradients[-1])
    for found, index, wanted in zip(gradients, head.indices, head.gradients, strict=True):
        misses = _block_sizes(found.flatten(0, -3)[index] - wanted)
        yield (misses / _block_sizes(wanted).maximum(least)).max()


def judge(wanted: Expected | Gradients, outputs: Sequence[Any]) -> dict[str, Any]:
    if isinstance(wanted, Expected):
        return accuracy.judge(wanted, outputs)
    errors = [error for found in outputs for head in wanted.heads for error in _errors(head, found)]
    is_finite = all(x.isfinite().all() for found in outputs for x in found)
    error = float(torch.stack(errors).max()) if is_finite else math.inf
    return accuracy.verdict(error, error <= wanted.bound, wanted.requests)
