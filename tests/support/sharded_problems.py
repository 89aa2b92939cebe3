"""Problems that the ranks of sharded.py draw alike, and each rank's part of them."""

import itertools
import os
import re

import torch
from triton import cdiv

import foveal
from foveal.distributed import _ring
from support.machine import DEVICE, ROOT
from support.mla_problems import assert_lse_close, assert_rows_close, index
from support.tensors import normal

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
EVERYONE, LAST = list(range(RANKS)), RANKS - 1
BF16, FP32 = torch.bfloat16, torch.float32
PAGE = (ROOT / "docs/guide/distributed.md").read_text()
LENGTHS = [150, 2, 70, 5]


def fp8(x, scale=0.5):
    return foveal.Quantized((x / scale).to(torch.float8_e4m3fn), x.new_full([1], scale, dtype=FP32))


def assert_matches(found, op, *args, rows=slice(None), bound=None, **options):
    expected = op(*args, **options | {"backend": "reference", "return_lse": True})
    assert_rows_close(found[0], expected[0][rows].double(), bound)
    assert_lse_close(found[1], expected[1][rows])


def documented_bytes(call, **sizes):
    formula = re.search(rf"\| {call} \|.*\| `([^`]*)` \|", PAGE)[1]
    return eval(formula, {"pad": lambda n: cdiv(n, 16) * 16, "ranks": RANKS, **sizes})


def paged(requests, page_size, tokens):
    """Each request's keys in pages of its own, NaN elsewhere, and their batch."""
    pages = max(cdiv(max(map(len, requests)), page_size), 1)
    cache = requests[0].new_full(
        (len(requests), pages * page_size, *requests[0].shape[1:]), torch.nan
    )
    for room, keys in zip(cache, requests, strict=True):
        room[: len(keys)] = keys
    table = index(range(len(requests) * pages)).view(-1, pages)
    q_indptr = tokens and index([0, *itertools.accumulate(tokens)])
    batch = foveal.Batch.paged(index(list(map(len, requests))), table, q_indptr=q_indptr)
    return cache.view(-1, page_size, *cache.shape[2:]), batch


def sharded(shape, page_size, owners, tail_rank=None, tail=0, tokens=None):
    """The whole cache and this rank's. Keys go to random `owners`, but for each `tail`."""
    requests, own = [normal(length, *shape) for length in LENGTHS], []
    for keys in requests:
        owner = torch.tensor(owners)[torch.randint(len(owners), [len(keys)])]
        if tail:
            owner[-tail:] = tail_rank
        own.append(keys[(owner == RANK).to(DEVICE)])
    return paged(requests, page_size, tokens), paged(own, page_size, tokens)


def through_the_host(sent, received, group, exchange=_ring.start_exchange):
    """gloo cannot send from a GPU, and NCCL refuses two ranks on one."""
    if not sent.is_meta:
        copies = sent.cpu(), received.cpu()
        for transfer in exchange(*copies, group):
            transfer.wait()
        received.copy_(copies[1])
    return []
