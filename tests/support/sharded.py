"""What each rank runs under torchrun: every case, against the unsharded result.

All ranks draw the same whole problem, and keep their part. The arguments are the group's back end,
and "usual" or "thorough".
"""

import datetime
import itertools
import re
import sys
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist
import torch.fx.experimental._config

import foveal
from foveal import distributed
from foveal.distributed import _ring
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import index
from support.sharded_problems import (
    BF16,
    EVERYONE,
    FP32,
    LAST,
    PAGE,
    RANK,
    RANKS,
    assert_matches,
    documented_bytes,
    fp8,
    sharded,
    through_the_host,
)
from support.tensors import normal


def check_mla(q, owners, tail_rank=None, tail=0, group=None, **options):
    (whole, batch), (kv, own) = sharded([576], 64, owners, tail_rank, tail)
    options |= {"softmax_scale": 0.07, "return_lse": True}
    found = distributed.mla_decode(q, fp8(kv), own, group=group, tail_rank=tail_rank, **options)
    assert_matches(found, foveal.mla_decode, q, fp8(whole), batch, **options | {"out": None})
    return found


def case_mla():
    q, out = normal(4, 16, 576), normal(4, 16, 512)
    for owners in (EVERYONE, [LAST]):  # the second leaves the other ranks without keys
        with mock.patch.object(
            dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor
        ) as spy:
            assert check_mla(q, owners, out=out)[0] is out
        ((whole, own, _),) = (call.args for call in spy.call_args_list)
        assert whole.nbytes - own.nbytes == documented_bytes(
            "Decode", tokens=4, heads=16, width=512
        )
    everyones = out.new_empty(RANKS * 4, 16, 512)
    dist.all_gather_into_tensor(everyones, out)
    assert torch.equal(everyones, out.repeat(RANKS, 1, 1))


def case_mla_drafts():
    check_mla(fp8(normal(8, 64, 576)), EVERYONE, LAST, 2)
    check_mla(fp8(normal(8, 64, 576)), EVERYONE, causal=False)
    if not HAS_GPU:  # where it would take binaries of its own
        check_mla(normal(8, 3, 576), EVERYONE, 0, 2, tree_mask=normal(4, 2, 2) > 0)


def case_a_group_of_the_last_three():
    members = EVERYONE[-3:]
    group = dist.new_group(members)
    if RANK in members:
        check_mla(normal(4, 16, 576), members, group=group)
        check_ring(50, group=group)
    else:
        with pytest.raises(TypeError, match="a group that has this one"):
            distributed.positions(50, group=group)


def case_paged():
    tokens, q = [5, 1, 0, 2], normal(9, 8, 128)  # the last token is of no request
    (whole, batch), (cache, own) = sharded([2, 2, 128], 16, EVERYONE[-2:], LAST, 5, tokens)
    caches, wholes = cache.unbind(2), whole.unbind(2)
    sinks = normal(8, dtype=FP32) + 4
    for options in ({}, {"sinks": sinks, "softcap": 3.0, "softmax_scale": 0.2, "max_q_len": 5}):
        found = distributed.paged_attention(
            q, *caches, own, tail_rank=LAST, return_lse=True, **options
        )
        assert_matches(found, foveal.paged_attention, q, *wholes, batch, **options)
    for sink in 1e35, torch.inf:
        options |= {"sinks": torch.full_like(sinks, sink), "return_lse": True}
        out, lse = distributed.paged_attention(q, *caches, own, tail_rank=LAST, **options)
        assert not out.any() and (lse[:8] == sink).all() and lse[8].isneginf().all()
    nobody = foveal.Batch.paged(index([]), index([]).view(0, 1))
    assert distributed.paged_attention(q[:0], *caches, nobody).shape == (0, 8, 128)


def check_ring(length, size=128, dtype=BF16, group=None, rope=0, store=lambda x: x, **options):
    q, k, v = (
        normal(2, length, heads, n, dtype=dtype)
        for heads, n in ((4, size + rope), (2, size), (2, 128))
    )
    rope, at = normal(2, length, rope) if rope else None, distributed.positions(length, group=group)
    own = [store(x[:, at]) for x in (q, k, v)]
    found = distributed.flash_attention(
        *own, length=length, group=group, k_rope=None if rope is None else rope[:, at],
        return_lse=True, **options,
    )  # fmt: skip
    wholes, rows = map(store, (q, k, v)), (slice(None), at)
    assert_matches(found, foveal.flash_attention, *wholes, k_rope=rope, rows=rows, **options)


def case_ring():
    for length, causal in itertools.product([0, 1, 3, 203], [True, False]):
        check_ring(length, causal=causal)
    if not HAS_GPU:
        check_ring(37, dtype=FP32, sinks=normal(4) + 3, softcap=2.0, softmax_scale=0.3)
        x, sinks = normal(1, 2, 2, 128), normal(2).fill_(torch.inf)
        options = {"length": 2 * RANKS, "sinks": sinks, "return_lse": True}
        out, lse = distributed.flash_attention(x, x, x, **options)
        assert not out.any() and lse.isposinf().all()
        check_ring(37, rope=64)
        check_ring(37, store=fp8)


def case_ring_traffic_overlap_and_balance():
    length, events, work, sizes = 16 * RANKS, [], [], []
    exchange, attend = _ring.start_exchange, foveal.flash_attention

    def watched_exchange(sent, received, group):
        events.append("start")
        sizes.extend([sent.nbytes, received.nbytes])
        transfers = exchange(sent, received, group)
        return [*transfers, mock.Mock(wait=lambda: events.append("wait"))]

    def watched_attend(q, k, v, **options):
        events.append("attend")
        work.append(q.shape[1] * k.shape[1] // (1 + options["causal"]))
        return attend(q, k, v, **options)

    with (
        mock.patch.object(_ring, "start_exchange", watched_exchange),
        mock.patch.object(_ring.flash, "flash_attention", watched_attend),
    ):
        check_ring(length)
    assert events == ["start", "attend", "wait"] * LAST + ["attend"]
    assert work == [128] * RANKS
    shape = {"requests": 2, "length": length, "kv_heads": 2, "head_dim": 128, "value_dim": 128}
    assert sum(sizes) == 2 * documented_bytes("Ring", **shape, rope_dim=0, itemsize=2)


def case_one_rank_has_a_bad_shard():
    """It raises and writes nothing, the others get NaN, and the group stays in step."""
    (_, (kv, batch)), out = sharded([576], 64, EVERYONE), normal(4, 16, 512)
    q, before, x = normal(4, 16, 576), out.clone(), normal(1, 5 if RANK == LAST else 4, 2, 128)
    calls = {
        "kv.data has shape": lambda: distributed.mla_decode(
            q, fp8(kv[..., :512] if RANK == LAST else kv), batch, softmax_scale=0.1, out=out
        ),
        "q has 5 tokens, but this rank has 4": lambda: distributed.flash_attention(
            x, x, x, length=4 * RANKS, causal=False
        ),
    }
    for message, call in calls.items():
        if RANK == LAST:
            with pytest.raises(ValueError, match=message):
                call()
            assert torch.equal(out, before)
        else:
            assert call().isnan().all()


def case_a_kernel_that_raises_on_one_rank_holds_up_no_other():
    _, (kv, batch) = sharded([576], 64, EVERYONE)
    call = partial(distributed.mla_decode, normal(4, 16, 576), kv, batch, softmax_scale=0.07)
    if RANK == LAST:
        failing = mock.patch("foveal.ops.mla.mla_decode", autospec=True)
        with failing as kernel, pytest.raises(torch.OutOfMemoryError):
            kernel.side_effect = torch.OutOfMemoryError
            call()
    else:
        assert call().isnan().all()


def case_refusals():
    _, (cache, batch) = sharded([2, 128], 16, EVERYONE)
    q, x = normal(4, 8, 128), normal(1, 4, 2, 128)
    decode = distributed.paged_attention, {"q": q, "k": cache, "v": cache, "batch": batch}
    ring = distributed.flash_attention, {"q": x, "k": x, "v": x, "length": 4 * RANKS}
    refusals = [
        *((op, {"window": (9, 0)}, "argument 'window'") for op in (decode, ring)),
        *((op, {"alibi_slopes": normal(8)}, "argument 'alibi_slopes'") for op in (decode, ring)),
        *((op, {"return_lse": "no"}, "return_lse is a str") for op in (decode, ring)),
        *((op, {"sinks": normal(3)}, "sinks has shape") for op in (decode, ring)),
        *((op, {"out": normal(3)}, "out has shape") for op in (decode, ring)),
        *((op, {"softcap": -1.0}, "softcap is -1") for op in (decode, ring)),
        (decode, {"q": q[:1].expand(2**36, -1, -1)}, "q has .* rows"),
        (decode, {"q": normal(8, 8, 128)}, "tail_rank is None"),
        (decode, {"tree_mask": normal(4, 1, 1) > 0}, "tail_rank is None"),
        (decode, {"tree_mask": normal(4, 2, 2) > 0, "tail_rank": 0}, "tree_mask has shape"),
        (decode, {"tail_rank": RANKS}, f"tail_rank is {RANKS}"),
        (decode, {"tail_rank": 0, "causal": False}, "but causal is False"),
        (decode, {"out": fp8(q)}, "out is a Quantized"),
        (ring, {"dropout": 0.1}, "argument 'dropout'"),
        (ring, {"batch": batch}, "keyword argument 'batch'"),
        (ring, {"k": x[0]}, "several lengths need a call each"),
        (ring, {"length": -1}, "length is -1"),
    ]
    for (op, arguments), change, message in refusals:
        with pytest.raises((TypeError, ValueError), match=message):
            op(**arguments | change)


def case_a_backward_pass_raises():
    _, (kv, batch) = sharded([576], 64, EVERYONE)
    q, x = normal(4, 16, 576).requires_grad_(), normal(1, 4, 2, 128).requires_grad_()
    decoded = distributed.mla_decode(q, kv, batch, softmax_scale=0.07)
    for out in decoded, distributed.flash_attention(x, x, x, length=4 * RANKS):
        with pytest.raises(RuntimeError, match="has no gradient"):
            out.sum().backward()


def case_nothing_is_read_on_the_host():
    """Meta tensors have nothing to read. NCCL's calls are also captured, and follow the lengths."""
    if sys.argv[2] != "thorough":  # PyTorch's meta kernels take seconds to import
        return
    (whole, batch), (kv, own) = sharded([576], 64, EVERYONE)
    q, kv, x = normal(4, 16, 576), fp8(kv), normal(2, 8, 2, 128)

    def step():
        ring = distributed.flash_attention(x, x, x, length=8 * RANKS)
        return ring, distributed.mla_decode(q, kv, own, softmax_scale=0.07, return_lse=True)

    meta = [x.to("meta") for x in (q, kv.data, kv.scale, *own._indices[2:4], x)]
    shard = foveal.Quantized(*meta[1:3]), foveal.Batch.paged(*meta[3:5])
    assert distributed.mla_decode(meta[0], *shard, softmax_scale=0.07).shape == (4, 16, 512)
    assert distributed.flash_attention(*meta[5:] * 3, length=8 * RANKS).shape == x.shape
    if dist.get_backend() == "nccl":
        expected, graph = step()[0], torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            ring, found = step()
        for each in (batch, own):  # with one rank they are equal
            each._indices[2].sub_(1)
        graph.replay()
        assert_matches(found, foveal.mla_decode, q, fp8(whole), batch, softmax_scale=0.07)
        assert torch.equal(ring, expected)


def case_the_example_of_the_docs():
    if HAS_GPU:  # where it would take binaries of its own
        return
    names = {}
    exec(*re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), names)
    assert names["out"].isfinite().all() and names["prefilled"].shape[1] == len(names["own"]) > 0


def case_torch_compile_and_warm_up():
    if sys.argv[2] != "thorough" or HAS_GPU:  # they take seconds to import
        return
    _, (kv, batch) = sharded([576], 64, EVERYONE)
    q, indices, kv = normal(4, 16, 576), batch._indices[2:4], kv.clone()
    cache, sinks, x = kv[:, :, None, :64].clone(), normal(16), normal(1, 4, 2, 128)
    torch.fx.experimental._config.use_duck_shape = False

    def layer(q, *indices):
        batch = foveal.Batch.paged(*indices)
        out = distributed.mla_decode(q, kv, batch, softmax_scale=0.07)
        return distributed.paged_attention(out[..., :64], cache, cache, batch, sinks=sinks)

    def step(n):
        layer(q[:n], *(each[:n] for each in indices))
        distributed.flash_attention(x, x, x, length=4 * RANKS)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for requests, stance in ((4, "default"), (2, "fail_on_recompile")):
        given = [x[:requests].clone() for x in (q, *indices)]
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*given), layer(*given))
    if RANK == 0:  # alone, since nothing is exchanged
        assert foveal.warm_up(step, {"n": 4}, progress=False) == 0


if __name__ == "__main__":
    if HAS_GPU:
        torch.cuda.set_device(DEVICE)
    if HAS_GPU and sys.argv[1] == "gloo":
        _ring.start_exchange = through_the_host
    dist.init_process_group(sys.argv[1], timeout=datetime.timedelta(seconds=400))
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            torch.manual_seed(0)
            case()
    dist.destroy_process_group()
    print(f"rank {RANK} is right", flush=True)
