"""`bench layers`: a whole attention layer of transformers, with its projections."""

import argparse
import copy
import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from foveal.bench import accuracy
from foveal.bench.family import Family, Grid, Peer, causal_pairs, choices, each, mode_names, normal

LAYERS = PREFILL, DECODE, LATENT = "llama-prefill", "llama-decode", "deepseek-decode"
HEADS = {PREFILL: 32, DECODE: 32, LATENT: 128}  # of Llama-3-8B and DeepSeek-V3
SIZE, GROUP = 128, 4  # the head dim, and Llama's GQA ratio
RANK, ROPE, Q_RANK = 512, 64, 1536
SHAPES = (32,), (8192,)


class Case(NamedTuple):
    batch: int
    keys: int  # of a prompt, or in the cache before a decode
    layer: str = PREFILL
    heads: int = HEADS[PREFILL]  # the hidden size is in proportion
    spaced: bool = False

    @property
    def tokens(self) -> int:
        return self.keys if self.layer == PREFILL else 1

    @property
    def past(self) -> int:
        return 0 if self.layer == PREFILL else self.keys

    @property
    def hidden_size(self) -> int:
        return self.heads * (56 if self.layer == LATENT else SIZE)

    @property
    def key_width(self) -> int:
        """The number of values that the cache holds for a token."""
        return RANK + ROPE if self.layer == LATENT else 2 * SIZE * self.heads // GROUP

    @property
    def weights(self) -> int:
        shared = self.hidden_size * (self.key_width + self.heads * SIZE)
        if self.layer != LATENT:
            return shared + self.hidden_size * self.heads * SIZE
        queries = Q_RANK * (self.hidden_size + self.heads * (SIZE + ROPE))
        return shared + queries + RANK * self.heads * 2 * SIZE

    @property
    def shape(self) -> str:
        return f"{self.batch} x {self.keys}"

    @property
    def queries(self) -> str:
        return f"{self.layer}, {self.heads}"

    def variant(self, is_basic: bool) -> list[str]:
        return ["bf16", "DynamicCache", *mode_names("equal", self.spaced)]

    def least_bytes(self) -> int:
        each = (self.past + self.tokens) * self.key_width + 2 * self.tokens * self.hidden_size
        return 2 * (self.weights + self.batch * each)

    def needed_bytes(self) -> int:
        """transformers expands all latent keys, once in its graph and once for the check."""
        expanded = 2 * self.batch * self.keys * self.heads * (3 * SIZE + ROPE)
        return 8 * self.least_bytes() + 2 * expanded * (self.layer == LATENT)

    def flops(self) -> int:
        widths = 2 * RANK + ROPE if self.layer == LATENT else 2 * SIZE
        pairs = causal_pairs(self.tokens, self.past + self.tokens)
        return 2 * self.batch * (self.tokens * self.weights + pairs * self.heads * widths)

    def baselines(self) -> dict[str, Self]:
        return {}


GROUPS = {layer: [Grid([Case(1, 1, layer, HEADS[layer])], *SHAPES)] for layer in LAYERS}


# Inputs: one layer with random weights, both on Foveal and on transformers' own attention.


_DTYPE = torch.bfloat16


class Side(NamedTuple):
    """One implementation's layer, mask and cache contents."""

    layer: Any
    mask: Any  # a model makes it once for all its layers
    keys: torch.Tensor  # of the cache
    values: torch.Tensor


class Inputs(NamedTuple):
    case: Case
    hidden: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    ours: Side
    theirs: Side

    def keywords(self) -> dict[str, Any]:
        return {"inputs": self}

    def new_out(self) -> torch.Tensor:
        return torch.full_like(self.hidden, torch.nan)


def cache_of(keys: torch.Tensor, values: torch.Tensor) -> Any:
    """A `DynamicCache` that holds these, without the copy that appending them would make."""
    from transformers import DynamicCache, DynamicLayer

    cache, layer = DynamicCache(), DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    cache.layers.append(layer)
    return cache


@torch.no_grad()
def run(inputs: Inputs, side: Side) -> torch.Tensor:
    cache = cache_of(side.keys, side.values)
    return side.layer(inputs.hidden, (inputs.cos, inputs.sin), side.mask, cache)[0]


def attention_layer(inputs: Inputs, backend: str | None = None) -> torch.Tensor:
    """Run Foveal's layer. `backend` is ignored, since a model always takes the default."""
    return run(inputs, inputs.ours)


def bind(op: Callable[..., Any], inputs: Inputs) -> Callable[[], torch.Tensor]:
    return partial(op, inputs)


def _modules(case: Case) -> tuple[Any, Any]:
    """transformers' attention layer, and its rotary embedding."""
    sizes = {"hidden_size": case.hidden_size, "num_attention_heads": case.heads}
    if case.layer == LATENT:
        name, folder = "DeepseekV3", "deepseek_v3"
        sizes |= {"num_key_value_heads": case.heads, "q_lora_rank": Q_RANK}
    else:
        name, folder = "Llama", "llama"
        sizes |= {"num_key_value_heads": case.heads // GROUP, "head_dim": SIZE}
    code = vars(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"))
    config = code[f"{name}Config"](**sizes, attn_implementation="sdpa")
    return code[f"{name}Attention"](config, 0).eval(), code[f"{name}RotaryEmbedding"](config)


def make_inputs(case: Case, device: torch.device) -> Inputs:
    try:
        from foveal.integrations.transformers import _latent, _mask, convert_deepseek
    except ImportError as error:
        raise ValueError(str(error)) from error
    generator = torch.Generator(device).manual_seed(0)
    with device:
        layer, rotary = _modules(case)
    for weight in layer.to(_DTYPE).parameters():
        if weight.ndim == 2:  # so that scores have a standard deviation of about 1
            weight.data.normal_(std=weight.shape[1] ** -0.5, generator=generator)
    hidden = normal((case.batch, case.tokens, case.hidden_size), _DTYPE, generator)
    keys = case.past + case.tokens
    cos, sin = rotary(hidden, torch.arange(case.past, keys, device=device)[None])
    heads, sizes = (1, (RANK, ROPE)) if case.layer == LATENT else (case.heads // GROUP, (SIZE,) * 2)
    k, v = (normal((case.batch, heads, case.past, size), _DTYPE, generator) for size in sizes)
    theirs = Side(layer, None, k, v)  # without padding, `sdpa` gets no mask
    holder = torch.nn.ModuleList([copy.deepcopy(layer)])
    if case.layer == LATENT:
        convert_deepseek(holder)
        k, v = _latent.Stored.of(torch.cat([k, v], 3)[:, 0], None, "bf16")[:2]
    ours: Any = holder[0]
    ours.config._attn_implementation = "foveal"
    mask = _mask.make_mask(case.batch, case.tokens, keys, case.past, device=device)
    return Inputs(case, hidden, cos, sin, Side(ours, mask, k, v), theirs)


# The check of a layer's output against transformers' eager attention in float32.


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
    error = accuracy.worst_error((x[expected.requests] for x in outputs), expected.out)
    is_correct = error <= BOUND and all(bool(x.isfinite().all()) for x in outputs)
    return accuracy.verdict(error, is_correct, len(expected.requests))


# The command's flags, and the family's description.


SDPA = Peer(
    name="sdpa",
    kernel='the same layer with attn_implementation="sdpa"',
    module="transformers",
    nearest=lambda case: case,
    prepare=each(lambda inputs: partial(run, inputs, inputs.theirs)),
    arch=None,
    package="transformers",
)


def _without_gpu(case: Case) -> Case:
    return case._replace(heads=GROUP)


def _variants(args: argparse.Namespace) -> list[Case]:
    if args.backend:
        raise ValueError("--backend is given, but a model takes the default; set FOVEAL_BACKEND")
    if set(args.lengths or ()) - {"equal"}:
        raise ValueError("--lengths is given, but a layer's requests are equally long; drop it")
    cases = [Case(1, 1, layer, HEADS[layer], args.spaced) for layer in args.layer or LAYERS]
    return cases if torch.cuda.is_available() else list(map(_without_gpu, cases))


FAMILY = Family(
    name="layers",
    title="Attention layers of transformers",
    op=attention_layer,
    case_type=Case,
    queries_heading="layer, heads",
    groups=GROUPS,
    flags={"--layer": choices(LAYERS, "default: all three")},
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=[SDPA],
    without_gpu=_without_gpu,
    shapes=SHAPES,
    cpu_shapes=((2,), (64,)),
    bind=bind,
    judge=judge,
    runs_on_meta=False,  # transformers does not promise that its layers do
    is_compute_bound=True,
)
