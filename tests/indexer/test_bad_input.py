"""Bad input to the indexer raises an error that names the argument, and nothing is written."""

import pytest
import torch
from support.indexer_problems import random_problem
from support.indexer_rankings import ranking
from support.indexer_variants import DECODE, FEW, HALF, ODD_RECORDS, TOKEN_PAGES
from support.machine import DEVICE, HAS_GPU
from support.mla_variants import BF16, FN, FNUZ, each

import foveal
from foveal import Quantized

JUNK = 77


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype, device=DEVICE)


def codes(*shape):
    return zeros(*shape, dtype=torch.uint8).view(FN)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def records(pages):
    return Quantized(pages, format="fp8_indexer")


def cases(table):
    """Each is (argument, its new value from the old, error, words of the message)."""
    ids = [f"{name}-{nth}" for nth, (name, *_) in enumerate(table)]
    return pytest.mark.parametrize(("name", "change", "error", "words"), table, ids=ids)


def assert_refused(op, given, out, name, change, error, words):
    arguments = {**given, "out": out.fill_(JUNK)}
    arguments[name] = change(arguments.get(name))
    with pytest.raises(error, match=words):
        op(**arguments)
    assert (out == JUNK).all()


def assert_both_refuse(variant, *case):
    given = random_problem(variant, [(0, 64)] * 4, 64).lay_out()
    assert_refused(foveal.indexer_logits, given, zeros(4, 64), *case)
    assert_refused(foveal.select_keys, {**given, "count": 8}, ints(4, 8), *case)


RANGES = [
    ("ends", lambda x: x.short(), TypeError, "ends has dtype"),
    ("ends", lambda x: x[:3], ValueError, "ends has shape"),
    ("ends", lambda x: x[:, None], ValueError, "ends has shape"),
    ("ends", lambda x: x.tolist(), TypeError, "ends is a list"),
    ("ends", lambda x: x.to("meta"), ValueError, "ends is on meta"),
    ("starts", lambda x: zeros(4), TypeError, "starts has dtype"),
    ("starts", lambda x: ints(5), ValueError, "starts has shape"),
    ("starts", lambda x: 0, TypeError, "starts is a int"),
    ("backend", lambda x: "fast", ValueError, "'fast'"),
]
TABLES = [
    ("block_table", lambda x: x.long(), TypeError, "block_table has dtype"),
    ("block_table", lambda x: x[0], ValueError, "block_table has shape"),
    ("block_table", lambda x: x.tolist(), TypeError, "block_table is a list"),
    ("block_table", lambda x: x[[0, 0, 0]], ValueError, "3 requests for 4 rows"),
    ("block_table", lambda x: x[:0], ValueError, "0 requests for 4 rows"),
    ("block_table", lambda x: None, ValueError, "block_table is None"),
]
OUTS = [
    ("out", lambda x: x.double(), TypeError, "out has dtype"),
    ("out", lambda x: x[:3], ValueError, "out has shape"),
    ("out", lambda x: x[0], ValueError, "out has shape"),
    ("out", lambda x: x[:1].expand(4, -1), ValueError, "overlap"),
    ("out", lambda x: x.view(-1, 4).T, ValueError, "out has strides"),
    ("out", lambda x: x.to("meta"), ValueError, "out is on meta"),
    ("out", lambda x: x.tolist(), TypeError, "out is a list"),
]


@cases(
    [
        ("q", lambda x: None, TypeError, "q is a NoneType"),
        ("q", lambda x: Quantized(x, zeros(1)), TypeError, "fold their scales into weights"),
        ("q", lambda x: zeros(4, 4, 64, dtype=BF16), TypeError, "q has dtype"),
        ("q", lambda x: x[0], ValueError, "q has shape"),
        ("q", lambda x: x[0, 0, 0], ValueError, "q has shape"),
        ("q", lambda x: x[:, :0], ValueError, "1 to 64 heads"),
        ("q", lambda x: codes(4, 65, 64), ValueError, "1 to 64 heads"),
        ("q", lambda x: x[..., :48], ValueError, "q has shape"),
        ("q", lambda x: codes(4, 4, 128)[..., ::2], ValueError, "q has strides"),
        ("k", lambda k: k.data, TypeError, "k is a Tensor"),
        ("k", lambda k: Quantized(k.data), TypeError, "no scale"),
        ("k", lambda k: Quantized(None, k.scale), TypeError, "k.data is a NoneType"),
        ("k", lambda k: Quantized(k.data, k.scale, "mxfp4"), TypeError, "k has format"),
        ("k", lambda k: Quantized(k.data.view(FNUZ), k.scale), TypeError, "k.data has dtype"),
        ("k", lambda k: Quantized(k.data[:, :32], k.scale), ValueError, "k.data has shape"),
        ("k", lambda k: Quantized(k.data[None], k.scale[None]), ValueError, "block_table"),
        ("k", lambda k: Quantized(k.data.T, k.scale), ValueError, "k.data has strides"),
        ("k", lambda k: Quantized(k.data, k.scale[:1]), ValueError, "one for each key"),
        ("k", lambda k: Quantized(k.data, k.scale.half()), TypeError, "k.scale has dtype"),
        ("k", lambda k: Quantized(k.data, 1.0), TypeError, "k.scale is a float"),
        ("weights", lambda x: x.bfloat16(), TypeError, "weights has dtype"),
        ("weights", lambda x: x[:, :3], ValueError, "weights has shape"),
        ("weights", lambda x: None, TypeError, "weights is a NoneType"),
        ("ends", lambda x: None, TypeError, "ends is a NoneType"),
        ("block_table", lambda x: ints(4, 1), ValueError, "k.data has shape"),
        *RANGES,
        *OUTS,
    ]
)
def test_ragged_keys(name, change, error, words):
    assert_both_refuse(FEW, name, change, error, words)


def shifted(pages):
    return zeros(pages.numel() + 1, dtype=torch.uint8)[1:].view(pages.shape)


@cases(
    [
        ("k", lambda k: Quantized(k.data), TypeError, "no scale"),
        ("k", lambda k: Quantized(k.data, zeros(1), k.format), TypeError, "k has format"),
        ("k", lambda k: records(k.data.view(torch.int8)), TypeError, "k.data has dtype"),
        ("k", lambda k: records(k.data[..., :128]), ValueError, "k.data has shape"),
        ("k", lambda k: records(k.data[:, ::2]), ValueError, "contiguous pages"),
        ("k", lambda k: records(shifted(k.data)), ValueError, "multiples of 4 bytes"),
        ("k", lambda k: records(k.data[:, :0]), ValueError, "pages of 0 keys"),
        ("q", lambda x: x.view(FNUZ), TypeError, "q has dtype .*fnuz, expected .*e4m3fn;"),
        *TABLES,
    ]
)
def test_records(name, change, error, words):
    assert_both_refuse(DECODE, name, change, error, words)


@cases(
    [
        ("fill", lambda x: 1, TypeError, "fill is a int"),
        ("out", lambda x: x.int(), TypeError, "out has dtype"),
    ]
)
def test_options_of_the_logits(name, change, error, words):
    given = random_problem(FEW, [(0, 64)] * 4, 64).lay_out()
    assert_refused(foveal.indexer_logits, given, zeros(4, 64), name, change, error, words)


BAD_COUNTS = [0, -1, 8193, 8.0, True, None]


@cases(
    [
        *(("count", lambda x, n=n: n, ValueError, "count is .* 1 to 8192") for n in BAD_COUNTS),
        *(
            ("max_scratch_bytes", lambda x, n=n: n, ValueError, "max_scratch_bytes is")
            for n in (-1, 0, 1e9, None)
        ),
        ("count", lambda x: 7, ValueError, "out has shape"),
        ("out", lambda x: x.long(), TypeError, "out has dtype"),
    ]
)
def test_options_of_select_keys(name, change, error, words):
    given = {**random_problem(FEW, [(0, 64)] * 4, 64).lay_out(), "count": 8}
    assert_refused(foveal.select_keys, given, ints(4, 8), name, change, error, words)


@cases(
    [
        ("logits", lambda x: x.tolist(), TypeError, "logits is a list"),
        ("logits", lambda x: x.double(), TypeError, "logits has dtype"),
        ("logits", lambda x: x[0], ValueError, "logits has shape"),
        ("logits", lambda x: x[:, ::2], ValueError, "logits has strides"),
        ("logits", lambda x: x[:1].expand(2**24 + 1, -1), ValueError, "rows, and the limit"),
        *(("count", lambda x, n=n: n, ValueError, "count is .* 1 to 8192") for n in BAD_COUNTS),
        ("count", lambda x: 7, ValueError, "out has shape"),
        *(
            ("page_size", lambda x, n=n: n, ValueError, "page_size is")
            for n in (None, 0, 3.0, 2**31)
        ),
        ("page_size", lambda x: 2, ValueError, r"pass logits\[:, :8\]"),
        *RANGES,
        *TABLES,
        *OUTS,
    ]
)
def test_top_k(name, change, error, words):
    given = {**ranking(HALF._replace(columns=12), torch.randn(4, 12)).lay_out(), "count": 8}
    assert_refused(foveal.top_k, given, ints(4, 8), name, change, error, words)


@each([ODD_RECORDS, TOKEN_PAGES], [TOKEN_PAGES])
@pytest.mark.parametrize("is_negative", [False, True])
def test_the_check_finds_a_page_outside_the_cache(backend, variant, is_negative, monkeypatch):
    """It lets pass the wild entries that no row reads."""
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    problem = random_problem(variant, [(7, 20)], 30)
    given = problem.lay_out()
    problem.check(backend, given, fill=False)
    page, nth = -1 if is_negative else len(given["k"].data), 19 // variant.page_size

    def spoil(table):
        table[0, nth] = page
        return table

    case = "block_table", spoil, ValueError, rf"block_table\[0, {nth}\] is {page}"
    given["backend"] = backend
    assert_refused(foveal.indexer_logits, given, problem.new_out()[1], *case)
    if not HAS_GPU:  # where it would first build binaries for this test alone
        assert_refused(foveal.select_keys, {**given, "count": 8}, ints(len(problem.q), 8), *case)


def test_the_check_lets_pass_a_page_past_the_columns_of_out(backend, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    problem = random_problem(TOKEN_PAGES, [(7, 20)], 30)
    given = problem.lay_out()
    given["block_table"][0, 12:] = -1
    problem.check(backend, given, columns=12, fill=False)


@pytest.mark.parametrize("page", [-1, 2**31 // 3])
def test_the_check_finds_a_page_whose_slots_are_not_int32(backend, page, monkeypatch):
    """The second request's last page is past its range, and may be anything."""
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    table = torch.tensor([[5, 0, 1], [2, 2**31 // 3 - 1, page]], dtype=torch.int32, device=DEVICE)
    given = {"logits": torch.arange(9.0, device=DEVICE).expand(2, 9), "count": 1}
    given |= {"ends": table.new_tensor([9, 6]), "block_table": table, "page_size": 3}
    given["backend"] = backend
    assert foveal.top_k(**given).tolist() == [[5], [2**31 - 3]]
    case = "ends", lambda x: x + 1, ValueError, rf"block_table\[1, 2\] is {page}; .* to 715827881"
    assert_refused(foveal.top_k, given, ints(2, 1), *case)


def test_sizes_past_the_limits_are_named_before_anything_is_allocated():
    given = random_problem(TOKEN_PAGES, [(0, 1)] * 1024, 1).lay_out()
    wide = given["block_table"].expand(-1, 2**30 + 1)
    with pytest.raises(ValueError, match="a row has 1073741825 keys, and the limit"):
        foveal.indexer_logits(**given | {"block_table": wide})
    k = Quantized(given["k"].data[:1].expand(2**31, -1, -1), given["k"].scale[:1].expand(2**31, -1))
    with pytest.raises(ValueError, match=r"k\.data has 2147483648 slots, and the limit"):
        foveal.select_keys(**given | {"k": k}, count=1)
