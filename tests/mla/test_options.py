"""No argument of mla_decode is ignored: each changes the result as it changes the oracle's."""

from dataclasses import replace

import pytest
import torch
from support.machine import HAS_GPU
from support.mla_problems import assert_close, random_problem
from support.mla_variants import (
    APART,
    DRAFTS,
    FN,
    INVARIANT,
    PAGED,
    TILE_CONFIGS,
    TREE,
    VARIANTS,
    WIDE_FP8,
    each,
)


def other_query(problem, columns):
    q = problem.q.float()
    q[..., columns] *= -1
    return replace(problem, q=q.to(problem.q.dtype))


def other_keys(problem, columns):
    keys = problem.key_values()
    for k in keys:
        k[..., columns] *= -1
    return problem.with_keys(keys)


def changes(problem):
    """Problems that differ in one argument, and take the same binaries."""
    variant, rope = problem.variant, slice(problem.variant.rank, None)
    yield "softmax_scale", replace(problem, softmax_scale=0.07)
    yield "q_rope", other_query(problem, rope)
    yield "kv_rope", other_keys(problem, rope)
    if variant.query == FN:
        yield "q.scale", replace(problem, q_scale=0.5)
    if variant.cache == FN:
        yield "kv.scale", replace(problem, kv_scale=0.5)
    if variant.mask == "tree":
        yield "tree_mask", replace(problem, tree=~problem.tree)


def assert_follows(backend, problem, changed, name):
    """The change is large enough that a kernel which ignored it would fail."""
    expected = changed.expected()
    assert not torch.allclose(problem.expected()[1], expected[1], rtol=1e-2, atol=1e-2), name
    assert_close(changed.results(backend), expected)


@each([PAGED, *TILE_CONFIGS], [DRAFTS, APART])
def test_values_apply(backend, variant):
    problem = random_problem([300, 9] if HAS_GPU else [9], variant)
    problem.check(backend)
    for name, changed in changes(problem):
        assert_follows(backend, problem, changed, name)


def masks(variant):
    """A GPU builds only the kernels of VARIANTS."""
    found = (variant._replace(mask=mask) for mask in ("causal", "none", "tree"))
    return [x for x in found if x != variant and (x in VARIANTS or not HAS_GPU)]


@each([x for x in (DRAFTS, TREE, WIDE_FP8) if masks(x)], [DRAFTS])
def test_causal_and_tree_mask_apply(backend, variant):
    problem = random_problem([70, 6] if HAS_GPU else [6], variant)
    problem.check(backend)
    for other in masks(variant):
        tree = random_problem([0] * len(problem.keys), other).tree
        assert_follows(backend, problem, replace(problem, variant=other, tree=tree), other.mask)


@each([TREE])
def test_tree_mask_is_refused_without_causal(backend, variant):
    with pytest.raises(ValueError, match="causal is False, but tree_mask"):
        random_problem([6], variant).decode(backend, causal=False)


@each([PAGED])
def test_batch_invariant_changes_the_partition_and_not_the_result(kernel, variant):
    problem = random_problem([8192 if HAS_GPU else 400], variant)
    invariant = replace(problem, variant=INVARIANT)
    assert problem.plan(kernel).segments != invariant.plan(kernel).segments
    assert_close(invariant.decode(kernel), problem.expected())
