"""mla_decode reads every code of every format exactly, as a value and as part of a key."""

from dataclasses import replace

import torch
from support.machine import DEVICE, INTERPRETING
from support.mla_problems import random_problem
from support.mla_stored import MXFP4, RECORD, decode
from support.mla_values import as_bytes, every_code
from support.mla_variants import (
    FN,
    FNUZ,
    FNUZ_CACHE,
    HALF,
    PACKED,
    PAGED,
    RECORDS,
    TILE_CONFIGS,
    UNALIGNED,
    each,
)

ALL = [PAGED, FNUZ_CACHE, UNALIGNED, UNALIGNED._replace(cache=RECORD), *TILE_CONFIGS]
FORMATS = [PAGED, FNUZ_CACHE, HALF, RECORDS, PACKED]


def with_one_key_each(variant, keys):
    """Return the problem, and its rows of the tokens that own those keys, and so see them."""
    problem = random_problem([1] * len(keys), variant)
    tree = None if problem.tree is None else torch.ones_like(problem.tree)
    scales = {"q_scale": 1.0, "kv_scale": 1.0, "softmax_scale": 1.0}
    problem = replace(problem, keys=list(keys.to(DEVICE).split(1)), tree=tree, **scales)
    return problem, slice(variant.tokens - 1, None, variant.tokens)


def results(problem, backend):
    return problem.results(
        "auto" if backend == "hopper" and not problem.variant.on_hopper else backend
    )


def test_mxfp4_keys_have_every_code_in_both_nibbles_and_every_finite_scale():
    packed, scales = every_code(MXFP4).split([288, 18], -1)
    assert set((packed % 16).flatten().tolist()) == set((packed // 16).flatten().tolist())
    assert set((packed[0] % 16).tolist()) == set(range(16))
    assert set(scales[:, :16].flatten().tolist()) == set(range(255))


@each(ALL, [*FORMATS, ALL[3]])
def test_values_are_exact(backend, variant):
    keys = every_code(variant.cache)
    problem, rows = with_one_key_each(variant, keys)
    problem.q.view(torch.uint8).zero_()
    values = decode(keys, variant.cache)[:, None, :512].expand(-1, variant.heads, -1)
    for out in results(problem, backend)[::2]:
        assert torch.equal(out[rows].double().cpu(), values)


@each(ALL, [FNUZ_CACHE, PACKED])
def test_keys_are_exact(backend, variant):
    """Each head picks one column of a lone key, whose score is then the LSE."""
    key, step = every_code(variant.cache)[:1], 5 if INTERPRETING else 1
    requests = -(-576 // (variant.heads * step))
    problem, rows = with_one_key_each(variant, as_bytes(key).repeat(requests, 1).view(key.dtype))
    column = torch.arange(requests * variant.heads).view(requests, -1) * step % 576
    q = torch.eye(576)[column].repeat_interleave(variant.tokens, 0)
    _, lse, *_ = results(replace(problem, q=q.to(variant.query).to(DEVICE)), backend)
    expected = decode(key, variant.cache)[0, column]
    torch.testing.assert_close(lse[rows].double().cpu(), expected, rtol=2e-6, atol=1e-6)


# Where in a key to write which bytes: in its latent part and in its RoPE part.
NANS = {
    FN: [(7, [0x7F]), (300, [0xFF]), (570, [0x7F])],
    FNUZ: [(7, [0x80]), (570, [0x80])],
    RECORD: [(7, [0x7F]), (300, [0xFF]), (516, [0, 0, 0xC0, 0x7F]), (600, [0xC0, 0x7F])],
    MXFP4: [(288, [255]), (303, [255]), (305, [255])],
}


@each([x for x in ALL if x.cache in NANS], FORMATS)
def test_nan_codes_are_nan(backend, variant):
    """MXFP4 has its scale byte 255 over codes of zero, and over others. The last key is clean."""
    nans, like = NANS[variant.cache], every_code(variant.cache)
    keys = torch.zeros(len(nans) + 1, like.shape[1], dtype=torch.uint8)
    for key, (at, codes) in zip(keys, nans, strict=False):
        key[at : at + len(codes)] = torch.tensor(codes)
    if variant.cache == MXFP4:
        keys[1:-1, :288] = 0x22
    problem, rows = with_one_key_each(variant, keys.view(like.dtype))
    for out in results(problem, backend)[::2]:
        assert out[rows][:-1].isnan().all() and (out[rows][-1] == 0).all()
