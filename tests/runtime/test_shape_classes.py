"""A new shape is served by a class that is already prepared, with the arguments that it needs."""

import enum
import operator
import random
import tracemalloc
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fake_driver import FakeDriver, expected_launches
from support.steps import random_sizes, steps
from support.warming import CPU, warm_up

import foveal
from foveal.runtime import signatures, sizes
from foveal.runtime.op import Op
from foveal.runtime.signatures import Signature
from foveal.runtime.sizes import Graph, Size, Trace, decision_tree, finished

STEPS, LIMITS = steps(CPU), {"tokens": 600, "requests": 150, "pages": 400}


@pytest.fixture(params=["hopper", "portable"])
def card(request, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", request.param)
    return FakeDriver(monkeypatch)


def spy(name, owner=Op):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("name", STEPS)
def test_launches_are_those_of_the_plain_sizes(card, name):
    draw = random.Random(0)
    with spy("_run") as runs, spy("add", Signature) as traces:
        for _ in range(60):
            found = card.observe(STEPS[name](*random_sizes(draw, **LIMITS)))
            assert found[0] and found == expected_launches(runs.call_args.args[:3])
    assert traces.call_count <= 24


@pytest.mark.parametrize("name", ["paged_attention", "flash_attention, ragged", "append_kv, pair"])
def test_after_a_warm_up_no_call_is_traced_and_no_memory_is_kept(name, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", "hopper")
    card, draw = FakeDriver(monkeypatch), random.Random(1)
    warm_up(lambda **sizes: STEPS[name](*sizes.values())(), **LIMITS)

    def serve(count):
        for _ in range(count):
            card.observe(STEPS[name](*random_sizes(draw, **LIMITS)))

    monkeypatch.setattr(Signature, "add", lambda *_: pytest.fail("a call was traced"))
    serve(2000)
    tracemalloc.start()
    serve(1000)
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/foveal/*")])
    tracemalloc.stop()
    assert sum(x.size for x in kept.statistics("filename")) < 20_000


def test_layers_that_differ_find_their_calls_without_the_checks(card):
    calls = [STEPS[name](9, 3, 5) for name in ("paged_attention", "paged_attention, window")]
    for call in calls:
        call()
    with spy("_look_up") as slow:
        assert [len(card.observe(call)[0]) for call in calls * 2] == [2] * 4
    assert not slow.called


def test_index_tensors_may_start_anywhere(card):
    """Engines slice them at the number of decodes."""
    lengths, table = torch.zeros(9, dtype=torch.int32), torch.zeros(9, 3, dtype=torch.int32)
    k = torch.empty(4, 16, 2, 64, dtype=torch.bfloat16)
    with spy("add", Signature) as traces:
        for first in range(7):
            batch = foveal.Batch.paged(lengths[first:], table[first:])
            foveal.paged_attention(k.new_empty(9 - first, 8, 64), k, k.clone(), batch)
    assert traces.call_count == 2


def test_a_prepared_class_still_refuses_bad_shapes_and_overlaps(card):
    for tokens in 3, 4, 5:
        STEPS["merge_states"](tokens, 1, 1)()
    a, lse_a, b, lse_b = (call := STEPS["merge_states"](8, 1, 1)).args
    with pytest.raises(ValueError, match=r"out_b has shape \[7, 4, 128\]"):
        call.func(a, lse_a, b[:7], lse_b, out=a)
    both = torch.empty(12, 4, 128, dtype=a.dtype)
    call.func(a[:4], lse_a[:4], both[:4], lse_b[:4], out=both[4:8])
    with pytest.raises(ValueError, match="out starts 4096 bytes after out_b, which it overlaps"):
        call.func(a, lse_a, both[:8], lse_b, out=both[4:])


def test_views_that_interleave_at_one_size_are_checked_again_at_another(card):
    memory, lse = torch.empty(4096, dtype=torch.bfloat16), torch.empty(2, 1)

    def merge(stride):
        a, out = (memory.as_strided((2, 1, 64), (stride, 64, 1), start) for start in (0, 64))
        foveal.merge_states(torch.empty_like(a), lse, a, lse.clone(), out=out)

    for stride in 128, 256, 192:
        merge(stride)
    with pytest.raises(ValueError, match="which it overlaps"):
        merge(96)


OPERATIONS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "and_", "or_", "lt", "eq", "ge")),
    *(sizes.minimum, sizes.maximum, min, max, sizes.untraced(lambda a, b: abs(a - b))),
    lambda a, b: sizes.cdiv(a, b) if b else a,
    lambda a, b: a % b if b else sizes.next_power_of_2(a),
    lambda a, b: sizes.where(a > 3, a, -b),
    lambda a, b: a * b if a == b else a - b if a != 4 else sizes.where(a - b, a, 7),
    lambda a, b: sizes.where(a * 3, b, a) if a * 2 else sizes.where(a, 1, b) + a,
    lambda a, b: len(range(a % 3)) + b,
]


def test_each_value_that_selects_a_binary_keeps_its_class(card):
    """Traces that fix a size to different values part at guards that are not opposites."""
    calls = [STEPS["top_k"](5, 1, pages) for pages in (16, 40, 100, 300, 1000)]
    for call in calls * 2:
        call()
    with spy("add", Signature) as traces:
        assert len({card.observe(call)[0][0][0] for call in calls}) > 2
    assert not traces.called


def test_options_of_subclasses_are_their_plain_values(card):
    mxfp4, count = enum.StrEnum("Format", "mxfp4").mxfp4, enum.IntEnum("Count", {"k": 64}).k
    for rows in 3, 4, 5:
        x, ends = torch.empty(rows, 576, dtype=torch.bfloat16), torch.zeros(rows, dtype=torch.int32)
        for format in mxfp4, numpy.str_("fp8_ds_mla"), "mxfp4":
            assert foveal.quantize(x, format).format == format
        assert foveal.top_k(x.float(), count, ends).shape == (rows, 64)


def test_a_prepared_class_refuses_a_tensor_whose_storage_was_freed(card):
    for tokens in 3, 4, 5:
        STEPS["merge_states"](tokens, 1, 1)()
    (call := STEPS["merge_states"](8, 1, 1)).args[2].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="without memory"):
        call()


def test_windows_share_a_class(card):
    call = STEPS["flash_attn_with_kvcache"](1, 3, 50)
    with spy("add", Signature) as traces:
        for left in range(100, 130):
            call(window_size=(left, 0))
    assert traces.call_count == 2


def test_a_warm_up_keeps_more_classes_than_the_usual_limit(card, monkeypatch):
    monkeypatch.setattr(signatures, "_MOST_CLASSES", 1)
    warm_up(lambda pages: STEPS["top_k"](5, 1, pages)(), pages=1000)
    with spy("add", Signature) as traces:
        launched = {card.observe(STEPS["top_k"](5, 1, 2**n))[0][0][0] for n in range(10)}
    assert len(launched) > 1 and not traces.called


@given(st.integers(0, 2**30))
def test_the_decision_tree_computes_what_the_traced_code_does(seed):
    draw, graph, branches = random.Random(seed), Graph(), []
    code = [(draw.choice(OPERATIONS), draw.random(), draw.random()) for _ in range(12)]

    def run(*inputs):
        values = [*inputs, 0, 1, 5]
        for operation, *picks in code:
            values.append(operation(*(values[int(pick * len(values))] for pick in picks)))
        return values[-4:]

    names = {"select": lambda x, y: None}
    for x, y in ((draw.randint(0, 9), draw.randint(0, 9)) for _ in range(80)):
        if names["select"](x, y) is None:
            trace = Trace(graph)
            found = run(Size(trace, "x", x), Size(trace, "y", y))
            branches.append(finished(trace, found))
            names = dict(graph.objects)
            exec("\n ".join(["def select(x, y):", *decision_tree(graph, branches)[0]]), names)
        assert names["select"](x, y) == tuple(run(x, y))


@pytest.mark.parametrize("mixed", [sizes.maximum, lambda flag, b: sizes.where(b, b, flag)])
def test_a_choice_between_a_bool_and_an_int_is_an_int(mixed):
    trace = Trace(Graph())
    chosen = mixed(Size(trace, "a", 3) > 1, Size(trace, "b", 0))
    assert chosen
    body = decision_tree(trace.graph, [finished(trace, [chosen * 7])])[0]
    exec("\n ".join(["def select(a, b):", *body]), names := dict(trace.graph.objects))
    assert names["select"](3, 5) == (35,)
