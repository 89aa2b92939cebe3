"""The check of a layer's output against transformers' eager attention in float32."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from foveal.bench import accuracy
from foveal.bench.layers.inputs import Inputs, cache_of

BOUND = 2e-2  # the projections and RoPE round to bfloat16 too
_REQUESTS, _CHUNK = 4, 512


class Expected(NamedTuple):
    requests: list[int]
    out: torch.Tensor  # [requests, tokens, hidden size]


@torch.no_grad()
def expected(inputs: Inputs) -> Expected:
    case, theirs = inputs.case, inputs.theirs
    layer, outs = copy.deepcopy(theirs.layer).float(), []
    layer.config._attn_implementation = "eager"
    requests = accuracy.evenly_spaced(case.batch, _REQUESTS)
    for request in requests:
        cache = cache_of(theirs.keys[request, None].float(), theirs.values[request, None].float())
        given = inputs.hidden[request, None], inputs.cos, inputs.sin
        seen = case.past
        for hidden, cos, sin in zip(*(x.float().split(_CHUNK, 1) for x in given), strict=True):
            tokens = hidden.shape[1]
            mask = hidden.new_full((tokens, seen + tokens), -math.inf).triu(seen + 1)
            outs.append(layer(hidden, (cos, sin), mask[None, None], cache)[0][0])
            seen += tokens
    return Expected(requests, torch.cat(outs).unflatten(0, (len(requests), -1)))


def judge(expected: Expected, outputs: Sequence[torch.Tensor]) -> dict[str, Any]:
    size = expected.out.norm(dim=-1)
    errors = [((x[expected.requests] - expected.out).norm(dim=-1) / size).max() for x in outputs]
    error = float(torch.stack(errors).nan_to_num(math.inf, math.inf).max())
    is_correct = error <= BOUND and all(bool(x.isfinite().all()) for x in outputs)
    return accuracy.verdict(error, is_correct, len(expected.requests))
