import pytest
import torch
from support.graphs import capture
from support.machine import DEVICE
from support.memory import Shelves, gigabytes
from support.mla_problems import assert_close, assert_same
from support.mla_variants import BF16, FP16

import foveal
from foveal.runtime import launch


def attend(scores, values):
    return torch.einsum("thk,kd->thd", scores.softmax(-1), values), scores.logsumexp(-1)


def two_states(tokens=5, heads=3, width=64, dtype=BF16):
    """The four arguments, and attention over all the keys."""
    scores = 3 * torch.randn(tokens, heads, 40, dtype=torch.float64, device=DEVICE)
    values = 1 + torch.rand(40, width, dtype=torch.float64, device=DEVICE)
    parts = [attend(scores[..., part], values[part]) for part in (slice(31), slice(31, None))]
    return [x for out, lse in parts for x in (out.to(dtype), lse.float())], attend(scores, values)


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(5, 16, 512), (37, 3, 80), (2, 1, 1), (1, 2, 2048), (0, 4, 64)], ids=str
)
def test_equals_one_pass(backend, dtype, shape):
    states, expected = two_states(*shape, dtype)
    result = foveal.merge_states(*states, backend=backend)
    assert result[0].dtype == dtype
    assert_close(result, expected)


@pytest.mark.parametrize("mark", [-torch.inf, torch.inf])
def test_empty_states_are_ignored_whatever_they_hold(backend, mark):
    (out_a, lse_a, out_b, lse_b), _ = two_states(tokens=3)
    expected = (
        torch.stack([out_b[0], out_a[1], 0 * out_a[2]]),
        torch.stack([lse_b[0], lse_a[1], lse_a[2] - torch.inf]),
    )
    out_a[::2], lse_a[::2], out_b[1:], lse_b[1:] = torch.nan, mark, torch.inf, mark
    assert_same(foveal.merge_states(out_a, lse_a, out_b, lse_b, backend=backend), expected)


def test_lses_far_apart(backend):
    (out_a, lse_a, out_b, lse_b), _ = two_states()
    assert_same(
        foveal.merge_states(out_a, lse_a - 3e38, out_b, lse_b + 3e38, backend=backend),
        (out_b, lse_b + 3e38),
    )


def test_views_and_in_place(backend):
    (out_a, lse_a, out_b, lse_b), _ = two_states()
    expected = foveal.merge_states(out_a, lse_a, out_b, lse_b, backend=backend)
    padded = out_a.new_zeros(3, 5, 67)[..., 3:].transpose(0, 1).copy_(out_a)
    result = foveal.merge_states(
        padded, lse_a.T.contiguous().T, out_b, lse_b, out=padded, backend=backend
    )
    assert result[0] is padded
    assert_same(result, expected)


@pytest.mark.parametrize("name", ["out_a", "lse_a", "out_b", "lse_b"])
def test_a_gradient_is_refused_and_not_lost(name):
    states, expected = two_states()
    call = dict(zip(("out_a", "lse_a", "out_b", "lse_b"), states, strict=True))
    call[name].requires_grad_()
    found = foveal.merge_states(**call)
    with pytest.raises(RuntimeError, match=f"merge_states, which has no gradient for {name}"):
        found[0].sum().backward()
    with torch.no_grad():
        assert_close(foveal.merge_states(**call), expected)


@pytest.mark.gpu
def test_offsets_past_32_bits(kernel):
    states, _ = two_states(5, 16, 512)
    expected, step = foveal.merge_states(*states, backend=kernel), 2**31 - 2**20
    with gigabytes(4 * step + 2**20) as memory:
        *far, out = map(Shelves(memory, step).place, [*states, torch.zeros_like(states[0])])
        result = [x.clone() for x in foveal.merge_states(*far, out=out, backend=kernel)]
    assert_same(result, expected)


@pytest.mark.gpu
def test_any_number_of_rows_takes_one_binary(kernel):
    """The last has more programs than a grid axis."""
    compiled = set()
    for tokens, heads in [(1, 1), (16, 16), (17, 3), (66_000, 4)]:
        states, _ = two_states(1, heads, 512)
        expected = foveal.merge_states(*states, backend=kernel)
        many = [x.expand(tokens, *x.shape[1:]) for x in states]
        out = states[0].new_full(many[0].shape, torch.nan)
        result = foveal.merge_states(*many, out=out, backend=kernel)
        assert all((x == wanted).all() for x, wanted in zip(result, expected, strict=True))
        compiled.add(launch._outcome.cache_info().misses)
    assert len(compiled) == 1


@pytest.mark.gpu
def test_a_graph_follows_states_that_were_empty(kernel):
    states, expected = two_states(5, 16, 512)
    given = [torch.full_like(x, -torch.inf) for x in states]
    graph, result = capture(lambda: foveal.merge_states(*given, backend=kernel))
    for old, new in zip(given, states, strict=True):
        old.copy_(new)
    graph.replay()
    assert_close(result, expected)


BAD = {
    r"out_a has shape \[5, 192\]": lambda x: {"out_a": x["out_a"].flatten(1)},
    r"out_a has 2112 columns": lambda x: {"out_a": x["out_a"].repeat(1, 1, 33)},
    r"out_a has 3221225472 rows": lambda x: {
        "out_a": x["out_a"][:1].to("meta").expand(2**30, -1, -1)
    },
    r"out_b has dtype torch.float16": lambda x: {"out_b": x["out_b"].half()},
    r"out_b has shape \[4, 3, 64\]": lambda x: {"out_b": x["out_b"][1:]},
    r"out_b is a NoneType": lambda x: {"out_b": None},
    r"lse_a has shape \[3, 5\]": lambda x: {"lse_a": x["lse_a"].T},
    r"lse_b has dtype torch.bfloat16": lambda x: {"lse_b": x["lse_b"].bfloat16()},
    r"out has shape .* may overlap": lambda x: {"out": x["out"][:1].expand(5, -1, -1)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    call = dict(zip(("out_a", "lse_a", "out_b", "lse_b"), two_states()[0], strict=True))
    call["out"] = torch.full_like(call["out_a"], 7)
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.merge_states(**call | BAD[message](call))
    assert (call["out"] == 7).all()
