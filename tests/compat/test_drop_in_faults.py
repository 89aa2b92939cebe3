"""Bad index contents and overlaps, in the parts of the drop-ins that are made of PyTorch's ops."""

import contextlib

import pytest
import torch
from support.machine import DEVICE
from support.mla_problems import index
from support.wild import assert_reported

import foveal
from foveal.compat import aiter
from foveal.compat.aiter.mla import mla_decode_fwd
from foveal.compat.aiter.ops.topk import top_k_per_row_decode
from foveal.compat.flash_attn.ops.triton.rotary import apply_rotary

BF16 = torch.bfloat16


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


@contextlib.contextmanager
def loud(backend, op, argument):
    """The reference raises at the call, so the rest of the block is for kernels."""
    if backend == "reference":
        with pytest.raises(ValueError, match=argument):
            yield
    else:
        yield
        assert_reported(op, [argument])


def nan_rows(x):
    return x.flatten(1).isnan().all(1).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("offsets", "firsts", "argument", "rows"),
    [
        ([0, 5, 2, 60], [0, 0, 0], "cu_seqlens", [5, 6, 7]),
        ([0, 99, 4, 6], [0, 0, 0], "cu_seqlens", [0, 1, 2, 3]),
        ([1, 4, 6, 6], [0, 8, 99], "seqlen_offsets", [5]),
    ],
)
def test_rotary(chosen, offsets, firsts, argument, rows):
    with loud(chosen, "apply_rotary", argument):
        found = apply_rotary(ones(8, 1, 8), ones(9, 4), ones(9, 4), index(firsts), index(offsets))
        assert nan_rows(found) == rows


def test_a_compiled_call_keeps_its_report(on_reference):
    compiled = torch.compile(apply_rotary, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="seqlen_offsets: token 1 has no row"):
        compiled(ones(1, 2, 1, 8), ones(9, 4), ones(9, 4), index([8]))


def gather(offsets, table, keys=None):
    cache = foveal.quantize(ones(3, 4, 32), "fp8_indexer", backend="reference").data
    keys = ones(6, 32, dtype=torch.uint8) if keys is None else keys(cache)
    scales = ones(6, 1, dtype=torch.float32)
    aiter.cp_gather_indexer_k_quant_cache(cache, keys, scales, index(table), index(offsets))
    return scales


@pytest.mark.parametrize(
    ("offsets", "table", "argument", "rows"),
    [
        ([0, 100, 4, 6], [[0], [1], [2]], "cu_seq_lens", [0, 1, 2, 3]),
        ([0, 2, 4, 6], [[0], [99], [2]], "block_table", [2, 3]),
        ([0, 5, 5, 6], [[0], [99], [2]], "block_table", [4]),
    ],
)
def test_the_gather_of_the_indexers_keys(chosen, offsets, table, argument, rows):
    with loud(chosen, "cp_gather_indexer_k_quant_cache", argument):
        assert nan_rows(gather(offsets, table)) == rows


def test_a_slot_that_would_wrap_around(chosen):
    cache, slots = ones(2, 16, 36, dtype=torch.uint8), index([0]).long() + (2**63 - 1)
    with loud(chosen, "append_kv", "slot"):
        aiter.indexer_k_quant_and_cache(ones(1, 32), cache, slots, 32, "ue8m0", preshuffle=True)
    assert (cache == 1).all()


def test_keys_that_reach_into_the_next_padded_request(chosen):
    q, k = ones(2, 2, 2, 128), ones(2, 4, 2, 128)
    offsets = {"cu_seqlens_q": index([0, 2, 4]), "cu_seqlens_kv": index([0, 7, 9])}
    with loud(chosen, "flash_attention", "kv_indptr|cu_seqlens"):
        assert nan_rows(aiter.flash_attn_func(q, k, k, **offsets)) == [0]


def decode_shard(starts, most, whole):
    out, offsets = ones(3, 16, 512), index([0, 4, 8, 12])
    mla_decode_fwd(
        ones(3, 16, 576), ones(12, 1, 1, 576), out, index(starts), offsets, index(list(range(12))),
        index([1] * 3), most, g_kv_indptr=index(whole), cp_world_size=2,
    )  # fmt: skip
    return out


def test_context_parallelism(chosen):
    assert (decode_shard([0, 2, 2, 3], 2**20, [0, 8, 16, 24]) == 1).all()
    with loud(chosen, "mla_decode", "tree_mask|max_seqlen_q"):
        assert nan_rows(decode_shard([0, 2, 2, 3], 1, [0, 8, 16, 24])) == [0, 1]
    with loud(chosen, "mla_decode_fwd", "g_kv_indptr"):
        assert nan_rows(decode_shard([0, 2, 2, 3], 2, [0, -500, 16, 24])) == [0, 1]


def test_overlaps(on_reference):
    with pytest.raises(ValueError, match=r"^dst_k starts .* kv_cache"):
        gather([0, 2, 4, 6], [[0], [1], [2]], lambda cache: cache.flatten()[4:196].view(6, 32))
    logits, indices = ones(2, 9, dtype=torch.float32), ones(2, 4, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"^values starts at the address of indices"):
        top_k_per_row_decode(
            logits, 1, index([9, 9]), indices, 2, 9, 1, k=4, values=indices.view(torch.float32)
        )
    kv, out = ones(4, 1, 1, 576), ones(1, 16, 512)
    lse, plan = kv.flatten().view(torch.float32)[:16].view(1, 16), index([0])
    with pytest.raises(ValueError, match=r"^lse starts at the address of KV"):
        aiter.mla_decode_stage1_asm_fwd(
            ones(1, 16, 576), kv, index([0, 1]), index([0, 1]), index([0]), index([1]), None, plan,
            plan, plan, 1, 1, 1, 0.1, out, out, out, lse,
        )  # fmt: skip
    assert (kv == 1).all() and (indices == 1).all()
