"""The drop-ins take NumPy's scalars, and 0 or 1 for a flag, as their originals do."""

from functools import partial

import numpy
import pytest
import torch
from support.cache_bytes import FN, FP32
from support.tensors import index, normal, zeros

from foveal.compat import aiter, flash_attn, flash_mla
from foveal.compat.aiter.ops.triton import fp8_mqa_logits, mha, unified_attention

pytestmark = pytest.mark.usefixtures("on_reference")
ints = partial(index, dtype=torch.int32)
SCALE, WINDOW = {"softmax_scale": 0.25}, {"window_size": (2, 0)}


def prompts(function, **options):
    return function(*normal(3, 1, 5, 2, 8), **options)


def unified(**options):
    return unified_attention.unified_attention(
        normal(2, 2, 8), *normal(2, 1, 5, 2, 8), zeros(2, 2, 8), ints([0, 2]), 2, ints([5]), 5,
        block_table=ints([[0]]), softcap=0, q_descale=None, k_descale=None, v_descale=None,
        **options,
    )  # fmt: skip


def aiter_mla(**options):
    batch = ints([0, 2]), ints([0, 1]), ints([0]), ints([5])
    given = normal(2, 1, 576), normal(1, 5, 1, 576), zeros(2, 1, 512), *batch, 2
    return aiter.mla.mla_decode_fwd(*given, **options)[0]


def dense_mla(**options):
    given = normal(1, 2, 1, 576), normal(1, 5, 1, 576), ints([[0]]), ints([5]), 512
    return flash_mla.flash_mla_with_kvcache(*given, *flash_mla.get_mla_metadata(), **options)[0]


def sparse_mla(**options):
    given = normal(1, 1, 576), normal(5, 1, 576), ints([[[0, 3]]])
    return flash_mla.flash_mla_sparse_fwd(*given, **options)[0]


def logits(**options):
    codes = normal(1, 4, 32, dtype=FN), normal(5, 32, dtype=FN)
    factors = normal(5, dtype=FP32), normal(1, 4, dtype=FP32)
    return fp8_mqa_logits.fp8_mqa_logits(*codes, *factors, ints([1]), ints([4]), **options)


def top_k(**options):
    out = ints([[0, 0]])
    aiter.top_k_per_row_decode(normal(1, 5, dtype=FP32), 1, ints([5]), out, 1, 5, 1, 2, **options)
    return out


CALLS = {
    "flash_attn": (partial(prompts, flash_attn.flash_attn_func), SCALE | WINDOW | {"causal": True}),
    "kvcache": (partial(prompts, flash_attn.flash_attn_with_kvcache), SCALE | WINDOW),
    "mha": (partial(prompts, mha.flash_attn_func), SCALE | WINDOW | {"causal": False}),
    "unified": (unified, SCALE | WINDOW | {"causal": True}),
    "aiter_mla": (aiter_mla, {"sm_scale": 0.25, "causal": False}),
    "dense_mla": (dense_mla, SCALE | {"causal": True, "enable_batch_invariant": False}),
    "sparse_mla": (sparse_mla, {"sm_scale": 0.25}),
    "logits": (logits, {"clean_logits": True}),
    "top_k": (top_k, {"stable": True}),
}
FORMS = [
    {bool: int, float: numpy.float32, tuple: lambda sides: (numpy.int64(sides[0]), sides[1])},
    {bool: numpy.bool_, float: numpy.float16, tuple: numpy.array},
]


@pytest.mark.parametrize(("call", "options"), CALLS.values(), ids=CALLS)
def test_the_result_is_that_for_python_values(call, options):
    expected = call(**options)
    for forms in FORMS:
        torch.manual_seed(0)
        loose = {name: forms[type(value)](value) for name, value in options.items()}
        assert torch.equal(call(**loose), expected)


def test_flash_attn_has_the_version_of_its_interface():
    assert flash_attn.__version__ == "2.8.4"
