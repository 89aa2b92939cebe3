"""A backward pass through an op without a gradient raises, wherever its results were put."""

import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
from support.machine import DEVICE
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import foveal
from foveal.bench.host import small_calls
from foveal.compat.aiter.ops.triton.unified_attention import unified_attention
from foveal.compat.flash_attn import flash_attn_with_kvcache
from foveal.compat.flash_mla import flash_mla_sparse_fwd

pytestmark = pytest.mark.usefixtures("on_reference")

ATTENTION = ["mla_decode", "paged_attention", "sparse_mla", "merge_states"]
refused = partial(pytest.raises, RuntimeError, match="which has no gradient for")


def first(found):
    return found[0] if isinstance(found, tuple) else found


def layer_of(name, place=0):
    """A function of the call's argument at that place, and that argument."""
    call = small_calls(DEVICE)[name]

    def layer(x, **more):
        args = *call.args[:place], x, *call.args[place + 1 :]
        return first(call.func(*args, **call.keywords, **more))

    return layer, call.args[place]


def learnt(x):
    return x * torch.ones((), dtype=x.dtype, device=x.device, requires_grad=True)


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize(
    ("name", "place"), [*((x, 0) for x in ATTENTION), ("paged_attention", 2), ("indexer_logits", 2)]
)
def test_the_forward_pass_works_and_the_backward_pass_raises(name, place, has_out):
    layer, x = layer_of(name, place)
    expected, x = layer(x), learnt(x)
    out = {"out": torch.empty_like(expected)} if has_out else {}
    found = layer(x, **out)
    assert torch.equal(found, expected)
    with refused():
        (x.sum() + out.get("out", found).sum()).backward()


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_so_it_is_in_a_wrapped_layer(wrap, has_out):
    attend, x = layer_of("paged_attention")

    def layer(x):
        return x + attend(2 * x, out=torch.empty_like(x) if has_out else None)

    wrapped = partial(checkpoint, layer, use_reentrant=False)
    if wrap == "compile":
        wrapped = torch.compile(layer, backend="aot_eager", fullgraph=True)
    found = wrapped(learnt(x))
    assert torch.equal(found, layer(x))
    with refused():
        found.sum().backward()


def test_a_call_that_was_prepared_in_another_mode_or_without_a_gradient():
    layer, x = layer_of("paged_attention")
    for given, mode in itertools.product([x, learnt(x), x], [False, True, False]):
        with torch.set_grad_enabled(mode):
            assert layer(given).requires_grad == (mode and given.requires_grad)


def made_without_grad(x):
    with torch.no_grad():
        return x[:2], x[2:]


@pytest.mark.parametrize(
    "parts", [lambda x: (x[:2], x[2:]), lambda x: x.split(2), made_without_grad]
)
def test_out_may_be_any_view_of_a_buffer_that_is_used_again(parts):
    (layer, q), graphs = layer_of("paged_attention"), []
    buffer = q.new_empty(4, *q.shape[1:])
    for out in parts(buffer) * 2:
        graphs.append(weakref.ref(saved := q.clone()))
        x = learnt(saved)
        assert torch.equal(layer(x, out=out), layer(q))
    assert [graph() is None for graph in graphs] == [True, True, True, False]
    with refused():
        torch.autograd.grad(x.sum() + buffer.sum(), x)


@pytest.mark.parametrize("size", [60, 64])
def test_keys_that_flash_attn_appends(size):
    q, k, v = torch.randn(3, 1, 2, 2, size, dtype=torch.bfloat16, device=DEVICE)
    caches = q.new_zeros(2, 1, 8, 2, size)
    flash_attn_with_kvcache(q, *caches, learnt(k), v, cache_seqlens=0)
    with refused(match="goes for the call that wrote them"):
        flash_attn_with_kvcache(q, *caches, cache_seqlens=2).sum().backward()


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "fp8_ds_mla"])
def test_codes_do_not_cut_it_off(format):
    x = learnt(torch.randn(4, 576, dtype=torch.bfloat16, device=DEVICE))
    found = foveal.dequantize(foveal.quantize(x, format))
    with refused():
        (x + found).sum().backward()


def test_a_cache_neither_cuts_it_off_nor_keeps_a_graph():
    calls = small_calls(DEVICE)
    (caches, (k, v), slots), attend = calls["append_kv, pair"].args, calls["paged_attention"]
    saved = k.clone()
    k, alive = learnt(saved), weakref.ref(saved)
    foveal.append_kv(caches, (k, v), slots)
    del k, saved
    gc.collect()
    assert alive() is None and not caches[0].requires_grad
    with refused():
        attend().sum().backward()
    with torch.no_grad():
        assert not attend().requires_grad


def test_the_drop_ins():
    calls = small_calls(DEVICE)
    (q, k, v, batch), latents = calls["paged_attention"].args, calls["mla_decode"].args[0]
    starts, _, lengths, table, _ = batch._indices
    unified_attention(
        learnt(q), k, v, out := torch.empty_like(q), starts, 1, lengths, 64, 0.1, True, (-1, -1),
        table, 0, None, None, None,
    )  # fmt: skip
    chosen = lengths.new_zeros(2, 1, 4)
    for found in (
        out,
        flash_attn_with_kvcache(learnt(q)[:, None], k, v, cache_seqlens=lengths, block_table=table),
        flash_mla_sparse_fwd(learnt(latents), latents[:, :1], chosen, 0.1)[0],
    ):
        with refused():
            found.sum().backward()


def test_indices_and_other_branches_lose_nothing():
    logits, (attend, q) = torch.randn(2, 64, device=DEVICE), layer_of("paged_attention")
    logits.gather(1, foveal.top_k(logits.requires_grad_(), 4).long()).sum().backward()
    assert logits.grad.sum() == 8
    (q.requires_grad_().sum() + attend(q).detach().sum()).backward()
    assert (q.grad == 1).all()


@pytest.mark.parametrize("name", ["paged_attention", "flash_attention, dense"])
def test_a_tangent_is_not_dropped(name):
    layer, x = layer_of(name)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        layer(forward_ad.make_dual(x, x.clone()))
