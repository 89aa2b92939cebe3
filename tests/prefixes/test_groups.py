"""What `share_prefixes` finds, and what it refuses."""

import random

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import WILD, index, offsets
from support.shared_problems import groups_in

import foveal
from foveal import Batch
from foveal.integrations._engines import with_prefixes
from foveal.runtime.probe import requests_of


def paged(rows, lengths=None, tokens=None, page_size=128):
    width = max(map(len, rows), default=0) + 1
    table = index([row + [WILD] * (width - len(row)) for row in rows]).view(len(rows), width)
    lengths = lengths or [len(row) * page_size for row in rows]
    return Batch.paged(index(lengths), table, q_indptr=tokens and index(offsets(tokens)))


def found(backend, batch, page_size=128):
    groups = groups_in(foveal.share_prefixes(batch, page_size, backend=backend))[1]
    return [(keys.start, keys.stop, sorted({x for x, _ in members})) for keys, members in groups]


def pages(first, count):
    return list(range(first, first + count))


def test_nested_groups_in_any_order_among_loners(backend):
    system, first, second = pages(0, 4), pages(10, 8), pages(20, 9)
    rows = [system + first, pages(50, 20), system + second, system + first, system + second, system]
    rows = [[*row, 100 + nth] for nth, row in enumerate(rows)]
    assert found(backend, paged(rows)) == [
        (0, 512, [0, 2, 3, 4, 5]),
        (512, 1536, [0, 3]),
        (512, 1664, [2, 4]),
    ]


def test_equal_pages_after_a_difference_and_unused_entries_mean_nothing(backend):
    assert found(backend, paged([[nth, *pages(10, 20)] for nth in range(4)])) == []
    assert found(backend, paged([pages(0, 20)] * 4, [1, 200, 256, 0])) == []
    assert found(backend, paged([pages(0, 20), [1, 0, *pages(2, 18)]])) == []


def test_a_request_shares_neither_its_last_page_nor_its_tokens(backend):
    rows = [pages(0, 20)] * 3
    assert found(backend, paged(rows, [1100, 2560, 2560])) == [
        (0, 1024, [0, 1, 2]),
        (1024, 2432, [1, 2]),
    ]
    assert found(backend, paged(rows, [1027, 1027, 2000], [4, 3, 9])) == []
    assert found(backend, paged(rows, [1028, 1027, 2000], [4, 3, 0])) == [(0, 1024, [0, 1])]


def test_a_short_range_joins_the_next(backend):
    rows = [pages(0, 2) + pages(10 + 20 * (nth % 2), 9) for nth in range(4)]
    assert found(backend, paged(rows)) == [(0, 1280, [0, 2]), (0, 1280, [1, 3])]


def test_there_are_four_levels(backend):
    rows = [[*pages(0, 32 * nth), 1000 + nth] for nth in range(1, 8)]
    expected = [(4096 * nth, 4096 * (nth + 1), list(range(nth, 7))) for nth in range(4)]
    assert found(backend, paged(rows)) == expected


def test_requests_that_part_early_do_not_use_up_the_levels(backend):
    rows = [[*pages(0, count), 1000 + nth] for nth, count in enumerate([2, 4, 6, 8, 64, 64, 64])]
    assert found(backend, paged(rows))[-1] == (512, 8192, [4, 5, 6])


def test_a_warm_up_leaves_out_alone():
    batch = paged([pages(0, 9)] * 3)
    out, (_, _, lengths, table, _) = foveal.share_prefixes(batch, 128), batch._indices
    requests_of(lambda: foveal.share_prefixes(Batch.paged(lengths[:3], table[:3]), 128, out=out))
    assert out._indices is batch._indices and len(groups_in(out)[1]) == 1


def test_an_empty_batch(backend):
    assert found(backend, paged([])) == []


@pytest.mark.parametrize(("page_size", "is_listed"), [(1, True), (16, False), (544, False)])
@pytest.mark.parametrize("requests", [12, *[300, 2000] * HAS_GPU])
def test_kernels_follow_the_reference(kernel, page_size, is_listed, requests):
    draw, rows = random.Random(requests), [[]]
    cuts = [draw.randint(0, 2600) // page_size for _ in range(5)]
    for _ in range(requests):
        own = draw.choices(range(2**31 - 1), k=draw.choice([0, 1, 1500 // page_size]))
        rows.append(draw.choice(rows[-9:] + [max(rows, key=len)] * 4)[: draw.choice(cuts)] + own)
    tokens, last = draw.choices([0, 1, 1, 1, 3, 8, 9], k=len(rows)), draw.randint(1, page_size)
    lengths = [max(len(row) * page_size - page_size + last, 0) for row in rows]
    batch = paged(rows, lengths, tokens)
    if is_listed:
        listed = index(offsets(map(len, rows))), index([x for row in rows for x in row])
        batch = Batch.indexed(*listed, q_indptr=batch._indices.q_indptr)
    ours, expected = (
        groups_in(foveal.share_prefixes(batch, page_size, backend=name))
        for name in (kernel, "reference")
    )
    assert ours == expected and expected[1]


def test_out_is_overwritten_and_wraps_the_new_tensors(backend):
    alike, apart = paged([pages(0, 9)] * 2), paged([pages(0, 9), pages(9, 9)])
    out = foveal.share_prefixes(alike, 128, backend=backend)
    address = out._prefixes.data_ptr()
    assert foveal.share_prefixes(apart, 128, out=out, backend=backend) is out
    assert out._prefixes.data_ptr() == address and out._indices is apart._indices
    assert groups_in(out)[1] == [] and apart._prefixes is None


def test_bad_input_is_refused_and_leaves_out_alone():
    batch = paged([pages(0, 9)] * 2)
    out = foveal.share_prefixes(batch, 128)
    before, table = groups_in(out), batch._indices.table
    for error, message, arguments in [
        (TypeError, "^batch is a Tensor", (table, 128, None)),
        (ValueError, "^batch is ragged", (Batch.ragged(index([0, 4])), 128, None)),
        (ValueError, "^page_size is 0", (batch, 0, None)),
        (ValueError, "^page_size is 16.0", (batch, 16.0, None)),
        (TypeError, "^out is a Batch that share_prefixes did not", (batch, 128, batch)),
        (ValueError, "^out was made for pages of 128 keys, and page_size is 64", (batch, 64, out)),
        (ValueError, "^out was made for 2 requests, and there are 1", (paged([[0]]), 128, out)),
        (TypeError, "^block_table has dtype", (Batch.paged(index([1, 1]), table.long()), 128, out)),
    ]:
        with pytest.raises(error, match=message):
            foveal.share_prefixes(*arguments[:2], out=arguments[2])
    assert groups_in(out) == before and out._indices is batch._indices


def test_attention_refuses_another_page_size():
    batch = foveal.share_prefixes(paged([[0]] * 2, [1, 1]), 128)
    q, cache = (torch.zeros(2, n, 576, dtype=torch.bfloat16, device=DEVICE) for n in (1, 64))
    message = "^batch has prefixes for pages of 128 keys, but those of kv? hold 64"
    with pytest.raises(ValueError, match=message):
        foveal.mla_decode(q, cache, batch, softmax_scale=1.0)
    with pytest.raises(ValueError, match=message):
        foveal.paged_attention(q[..., :64], *[cache[:, :, None, :64]] * 2, batch)


@pytest.mark.parametrize(
    ("requests", "caches_prefixes", "shares"),
    [(4, True, True), (3, True, False), (9, False, False)],
)
def test_an_engine_looks_for_prefixes_only_where_it_can_gain(requests, caches_prefixes, shares):
    table = torch.zeros(requests, 2, dtype=torch.int32, device=DEVICE)
    plain = foveal.Batch.paged(table[:, 0] + 20, table)
    assert (with_prefixes(plain, 16, caches_prefixes) is not plain) == shares
