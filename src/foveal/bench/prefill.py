"""`bench prefill`: its cases, sweep, inputs, checks, peers and flags."""

import argparse
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal import Batch
from foveal.bench import accuracy
from foveal.bench.accuracy import BOUNDS, Expected, attention, sampled_requests, sampled_tokens
from foveal.bench.family import (
    FA3_MODULE,
    Attend,
    Draw,
    Family,
    Grid,
    Peer,
    Span,
    causal_pairs,
    check_heads,
    choices,
    each,
    mode_names,
    normal,
    numbers,
    peer_window,
    spread,
    switch,
    varied,
    window_sides,
    with_out,
    with_scale,
)
from foveal.formats import FORMATS, HEAD_STEP, MAX_HEAD_SIZE, WIDE_HEAD_SIZE
from foveal.ops.attention import MAX_HEADS
from foveal.ops.batch import MAX_KEYS

DTYPES = ("bf16", "fp16", "fp8")
FA3, CUDNN, FLASH = "FA3", "SDPA cuDNN", "SDPA flash"


class Case(NamedTuple):
    """A batch of whole prompts, which have as many query tokens as keys."""

    batch: int
    keys: int  # the prompts' mean length, or their maximum if `shortest` is set
    heads: int = 32
    kv_heads: int = 32
    head_size: int = 128
    value_size: int = 128
    rope_size: int = 0  # the keys' last columns, which are passed as a `k_rope` for all heads
    dtype: str = "bf16"
    lengths: str = "equal"
    shortest: int = 0  # unless it is 0, lengths are uniform from this to `keys`
    causal: bool = True
    window: int = 0  # the keys that a token sees, with its own; 0 for all
    backward: bool = False  # time the backward instead of the forward
    spaced: bool = False

    def __str__(self) -> str:
        return ", ".join([self.shape, self.queries, *self.variant(False)])

    @property
    def shape(self) -> str:
        shortest = f"{self.shortest} to " * (self.shortest > 0)
        return f"{self.batch} x {shortest}{self.keys}"

    @property
    def queries(self) -> str:
        kv_heads = f"/{self.kv_heads}" * (self.kv_heads != self.heads)
        value_size = f"/{self.value_size}" * (self.value_size != self.head_size)
        parts = [f"{self.heads}{kv_heads} x {self.head_size}{value_size}"]
        parts += [f"k_rope {self.rope_size}"] * (self.rope_size > 0)
        parts += ["non-causal"] * (not self.causal)
        return ", ".join(parts + [f"window {self.window}"] * (self.window > 0))

    def variant(self, is_basic: bool) -> list[str]:
        return [self.dtype, *["backward"] * self.backward, *mode_names(self.lengths, self.spaced)]

    @property
    def is_ragged(self) -> bool:
        return self.shortest > 0 or self.lengths != "equal"

    @property
    def in_dtype(self) -> torch.dtype:
        return FORMATS[self.dtype].dtypes[0]

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == "fp8" else self.in_dtype

    def prompts(self) -> list[int]:
        """The length of each prompt."""
        if not self.shortest:
            return spread(self.batch, self.keys, self.lengths)
        draw, choices = random.Random(0), self.keys - self.shortest + 1
        return [self.shortest + int(draw.random() * choices) for _ in range(self.batch)]

    def least_bytes(self) -> int:
        """A backward reads the inputs and the output, and moves as much again in gradients."""
        kv = self.kv_heads * (self.head_size - self.rope_size + self.value_size) + self.rope_size
        token = (self.heads * self.head_size + kv) * self.in_dtype.itemsize
        token += self.heads * self.value_size * self.out_dtype.itemsize
        return sum(self.prompts()) * token * (2 if self.backward else 1)

    def needed_bytes(self) -> int:
        """All the rivals' outputs exist at once. The check holds one prompt's keys in float64."""
        check = 16 * max(self.prompts()) * self.kv_heads * (self.head_size + self.value_size)
        return 6 * self.least_bytes() + check

    def flops(self) -> int:
        """A backward has five products: the scores again, and one for each gradient."""
        pairs = sum(
            causal_pairs(n, n, self.window) if self.causal else n * n for n in self.prompts()
        )
        with_keys, with_values = (3, 2) if self.backward else (1, 1)
        return 2 * pairs * self.heads * (with_keys * self.head_size + with_values * self.value_size)

    def baselines(self) -> dict[str, "Case"]:
        return {"our bf16": self._replace(dtype="bf16")} if self.dtype == "fp8" else {}


_variant = partial(Case, 1, 1)
_PLAIN = _variant()
_MLA, _WIDE_MLA = (_variant(heads, heads, 192) for heads in (16, 128))
_OPTIONS = [
    _MLA._replace(rope_size=64),
    _variant(head_size=64, value_size=64),
    _variant(heads=16, kv_heads=16, head_size=256, value_size=256),
    _variant(kv_heads=8),
    _variant(causal=False),
    _variant(window=1024),
]
_SHAPES = (8, 1024), (2, 4096), (1, 16384)


def _grids(
    variants: Sequence[Case],
    peers: tuple[str, ...],
    shapes: Sequence[tuple[int, int]] = _SHAPES,
    backend: str | None = None,
) -> list[Grid]:
    return [
        Grid([case], (batch,), (keys,), backend, peers=peers)
        for case in variants
        for batch, keys in shapes
    ]


GROUPS = {
    "dense": _grids([_PLAIN, _MLA, _WIDE_MLA], (FA3, CUDNN)),
    "ragged": [Grid([_MLA._replace(shortest=64)], (4, 16, 64), (2048,), peers=(FA3,))],
    "options": _grids(_OPTIONS, (FA3,), [(2, 4096)]),
    "fp8": _grids([case._replace(dtype="fp8") for case in (_PLAIN, _MLA)], (FA3,), _SHAPES[::2]),
    "portable": _grids([_PLAIN], (FLASH,), backend="portable"),
    "portable-mla": _grids([_MLA], (CUDNN,), backend="portable"),
    "memory": [Grid([_MLA], (1,), (16384, 163840), if_it_fits=True, peers=(FA3,))],
    "backward": _grids([_variant(backward=True)], (CUDNN, FLASH)),
}


# The sweep. Its heads are those of real models, whole or divided over 2 to 8 GPUs.
#
# A window is shorter than every prompt.


_DENSE = {"batch": Span(1, 12), "keys": Span(200, 12000)}
_RAGGED = {"batch": Span(2, 48), "keys": Span(200, 8000), "shortest": Span(8, 190)}
_SHORT = _RAGGED | {"keys": Span(200, 512)}
_SKEWED = {"batch": Span(3, 48), "keys": Span(100, 2500), "lengths": ("log-uniform", "one-long")}
_LONG = {"batch": Span(1, 8), "keys": Span(2500, 12000), "shortest": Span(1100, 2400)}

# Query heads and KV heads.
_GQA_HEADS = (32, 8), (8, 1), (28, 4), (16, 2), (40, 8), (12, 1), (64, 4)  # Llama, Qwen, GLM-4.5
_MLA_HEADS = (16, 16), (8, 8), (32, 32), (128, 128)  # DeepSeek-V3, Kimi K2


def _draw(count: int, heads: Sequence[tuple[int, int]], size: int = 128, /, **fields: Any) -> Draw:
    value_size = 128 if size == 192 else size
    return Draw(count, [Case(1, 1, *pair, size, value_size) for pair in heads], fields)


SWEEP = (
    _draw(5, _GQA_HEADS, **_DENSE),
    _draw(6, _GQA_HEADS[::-1], **_RAGGED),
    _draw(5, _GQA_HEADS, **_SKEWED),
    _draw(4, _MLA_HEADS, 192, **_RAGGED),
    _draw(3, _MLA_HEADS, 192, rope_size=(64,), **_SKEWED),
    _draw(2, [(64, 8), (8, 1)], 64, **_RAGGED),  # gpt-oss
    _draw(2, [(64, 8), (16, 2)], 64, window=(128,), **_LONG),
    _draw(2, [(12, 12), (16, 16)], 64, causal=(False,), **_SHORT),  # BERT
    _draw(2, [(16, 8), (8, 1)], 256, **_RAGGED),  # Gemma 3, Qwen3-Next
    _draw(2, [(16, 8), (8, 4)], 256, window=(1024,), **_LONG),
    _draw(2, [(16, 16), (4, 4)], 80, causal=(False,), **_RAGGED),  # Qwen2-VL's images
    _draw(2, [(32, 32), (16, 16)], 96, **_DENSE),  # Phi-3
    _draw(3, _GQA_HEADS, dtype=("fp8",), **_RAGGED),
)


# Inputs.


_FP8_SCALES = 0.5, 2.0, 1.5  # of q, k and v; the first two cancel in the scores


class Inputs(NamedTuple):
    """Dense tensors start with `[prompts, tokens]`, and ragged ones with `[tokens]`."""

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
            **{name: with_scale(getattr(self, name), scale) for name, scale in self.scales.items()},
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


# Expected results in float64: sampled rows of a forward, or sampled heads of a backward.


_MOST_SCORES = 2**24  # the most scores that autograd holds at a time
_BLOCK = 64  # tokens whose gradients are compared together, as one row may cancel to nothing
_LEAST_SHARE = 1e-3  # of dV, as a floor: dQ and dK are zero if a row sees one key

Index = tuple[slice, slice]  # of tokens and of heads


class Head(NamedTuple):
    """One KV head of one prompt. Each field has an entry for q, k and v."""

    indices: tuple[Index, Index, Index]
    gradients: list[torch.Tensor]


class Gradients(NamedTuple):
    heads: list[Head]
    requests: int
    bound: float


def _flat(case: Case, x: Any) -> Any:
    """A view with one axis for the tokens of all prompts."""
    return x if x is None or case.is_ragged else x.flatten(0, 1)


def _spans(case: Case) -> list[slice]:
    """The token range of each prompt that is not empty."""
    ends = itertools.accumulate(filter(None, case.prompts()), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _joined(x: Inputs) -> Inputs:
    """The same inputs, with any `k_rope` appended to every head of k."""
    if x.k_rope is None:
        return x
    rope = x.k_rope.unsqueeze(-2).expand(*x.k.shape[:-1], -1)
    return x._replace(k=torch.cat([x.k, rope], -1), k_rope=None)


def _attend(case: Case, run: range, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
    """`(out, lse)` of a run of one prompt's tokens. A causal run leaves out the later keys."""
    q, keys = q[run.start : run.stop].double(), slice(run.stop if case.causal else None)
    return attention(q, k[keys], v[keys], case.head_size**-0.5, case.causal, case.window)


def _runs(x: Inputs, spans: Sequence[slice]) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    q_scale, k_scale, v_scale = (1.0 if scale is None else scale for scale in x.scales.values())
    for span in spans:
        parts = {name: _flat(x.case, getattr(x, name)) for name in ("q", "k", "v", "k_rope")}
        own = _joined(x._replace(**{n: t[span] for n, t in parts.items() if t is not None}))
        # The scale of q goes to k, so that only the sampled tokens are converted.
        k, v = own.k.double().mul_(k_scale * q_scale), own.v.double().mul_(v_scale)
        for run in sampled_tokens(span.stop - span.start):
            yield span.start + run.start, *_attend(x.case, run, own.q, k, v)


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
        out, _ = _attend(case, range(tokens)[first : first + step], *leaves.values())
        out.backward(out_grad[first : first + step].double())
    return Head((of_q, of_kv, of_kv), [leaf.grad for leaf in leaves.values()])


def expected(inputs: Inputs) -> Expected | Gradients:
    """Gradients are computed for two KV heads only, since dK and dV need all a head's scores."""
    case, spans = inputs.case, _spans(inputs.case)
    if not case.backward:
        spans = [spans[nth] for nth in sampled_requests(len(spans), case.keys)]
        return Expected.of(_runs(inputs, spans), len(spans), BOUNDS[case.dtype])
    heads = [_head(inputs, spans[0], 0), _head(inputs, spans[-1], case.kv_heads - 1)]
    return Gradients(heads, min(len(spans), 2), BOUNDS[case.dtype])


def _block_sizes(x: torch.Tensor) -> torch.Tensor:
    """The root mean square of the rows in each of the nearly equal blocks of tokens."""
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


# Peers. They take whole keys, which are joined before the timing.


def _fa3(inputs: Inputs) -> Attend:
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    x, case = _joined(inputs), inputs.case
    longest = max(case.prompts())
    options = {"causal": case.causal, "window_size": peer_window(case.window), "num_splits": 1}
    plan = fa.get_scheduler_metadata(
        case.batch, longest, longest, case.heads, case.kv_heads, case.head_size, x.indptr.diff(),
        qkv_dtype=x.q.dtype, headdim_v=case.value_size, cu_seqlens_q=x.indptr, **options,
    )  # fmt: skip
    descales = {
        f"{name}_descale": scale.repeat(case.batch, case.kv_heads)
        for name, scale in x.scales.items()
        if scale is not None
    }
    q, k, v = (part.flatten(0, -3) for part in (x.q, x.k, x.v))
    return partial(
        fa.flash_attn_varlen_func, q, k, v, longest, x.indptr, longest, x.indptr,
        scheduler_metadata=plan, fa_version=3, **options, **descales,
    )  # fmt: skip


def _sdpa(backend: SDPBackend, inputs: Inputs) -> Attend:
    def forward(x: Inputs) -> torch.Tensor:
        q, k, v = (part.transpose(1, 2) for part in (x.q, x.k, x.v))
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=x.case.causal, enable_gqa=x.case.heads != x.case.kv_heads
            ).transpose(1, 2)

    x = _joined(inputs)
    return backward_of(forward, x) if x.case.backward else partial(forward, x)


def _sdpa_peer(name: str, backend: SDPBackend, has_one_size: bool) -> Peer:
    def nearest(case: Case) -> Case | None:
        is_plain = not (case.is_ragged or case.window or case.dtype == "fp8")
        fits = case.head_size == case.value_size or not has_one_size
        return case if is_plain and fits and case.head_size <= MAX_HEAD_SIZE else None

    prepare = each(partial(_sdpa, backend))
    return Peer(name, "its kernel", "torch", nearest, prepare, arch=None, package="torch")


def _nearest_for_fa3(case: Case) -> Case | None:
    """vLLM builds it without a backward."""
    return None if case.backward or case.head_size > MAX_HEAD_SIZE else case


PEERS = (
    Peer(FA3, "its kernel", FA3_MODULE, _nearest_for_fa3, each(_fa3)),
    _sdpa_peer(CUDNN, SDPBackend.CUDNN_ATTENTION, has_one_size=False),
    _sdpa_peer(FLASH, SDPBackend.FLASH_ATTENTION, has_one_size=True),
)


# The command's flags, and the family's description.


_CPU_HEADS_DIVISOR, _CPU_KEYS = 8, 64
_FLAGS = {
    "--heads": numbers(1, MAX_HEADS, "default: 32"),
    "--kv-heads": numbers(1, MAX_HEADS, "default: as many"),
    "--head-size": numbers(HEAD_STEP, WIDE_HEAD_SIZE, "of q and k; default: 128"),
    "--value-size": numbers(HEAD_STEP, WIDE_HEAD_SIZE, "default: the head size"),
    "--rope-size": numbers(0, MAX_HEAD_SIZE, "of the head size, passed as k_rope; default: 0"),
    "--dtype": choices(DTYPES, "of q, k and v; default: bf16"),
    "--shortest": numbers(1, MAX_KEYS, "ragged prompts, with lengths from this to --keys"),
    "--window": numbers(0, MAX_KEYS, "keys that a token sees, with its own; default: 0, for all"),
    "--non-causal": switch("causal=False"),
    "--backward": switch("time the backward, without its forward"),
}


def _variants(args: argparse.Namespace) -> list[Case]:
    plain = Case(1, 1, causal=not args.non_causal, backward=args.backward, spaced=args.spaced)
    return [
        case._replace(
            kv_heads=case.kv_heads if args.kv_heads else case.heads,
            value_size=case.value_size if args.value_size else case.head_size,
        )
        for case in varied(plain, args)
    ]


def _check(case: Case) -> None:
    sizes = {"head": case.head_size, "value": case.value_size, "rope": case.rope_size}
    check_heads(case.heads, case.kv_heads, {f"--{name}-size": n for name, n in sizes.items()})
    if case.rope_size >= case.head_size:
        raise ValueError(
            f"--rope-size is {case.rope_size}; pass less than the head size, {case.head_size}"
        )
    if case.shortest > case.keys:
        raise ValueError(f"--keys is {case.keys}; pass at least the shortest, {case.shortest}")
    for is_conflict, flag, other in (
        (case.shortest and case.lengths != "equal", "--shortest", "--lengths"),
        (case.window and not case.causal, "--window", "--non-causal"),
        (case.backward and case.dtype == "fp8", "--backward", "--dtype fp8"),
        (case.backward and case.rope_size, "--backward", "--rope-size"),
        (case.backward and case.head_size > MAX_HEAD_SIZE, "--backward", "--head-size 512"),
    ):
        if is_conflict:
            raise ValueError(f"{flag} does not go with {other}; drop one")


def _without_gpu(case: Case) -> Case:
    kv_heads = max(case.kv_heads // _CPU_HEADS_DIVISOR, 1)
    heads = case.heads // case.kv_heads * kv_heads
    return case._replace(heads=heads, kv_heads=kv_heads, shortest=min(case.shortest, _CPU_KEYS))


FAMILY = Family(
    name="prefill",
    title="Flash attention",
    op=foveal.flash_attention,
    case_type=Case,
    queries_heading="heads x size",
    groups=GROUPS,
    flags=_FLAGS,
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=PEERS,
    sweep=SWEEP,
    check=_check,
    without_gpu=_without_gpu,
    shapes=((1, 4), (1024, 4096, 16384)),
    cpu_shapes=((2,), (_CPU_KEYS, 256)),
    bind=bind,
    judge=judge,
    is_compute_bound=True,
)
