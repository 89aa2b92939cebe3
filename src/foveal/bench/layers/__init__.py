"""`bench layers`."""

import argparse
from functools import partial

import torch

from foveal.bench.family import Family, choices
from foveal.bench.layers.cases import GROUP, GROUPS, HEADS, LAYERS, SHAPES, Case
from foveal.bench.layers.check import expected, judge
from foveal.bench.layers.inputs import attention_layer, bind, make_inputs, run
from foveal.bench.peers import Peer, each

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
    runs_on_meta=False,  # which transformers does not promise
    is_compute_bound=True,
)
