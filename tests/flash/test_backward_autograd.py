"""Flash attention in autograd's graph: what it records, what it refuses, and under tracers."""

import pytest
import torch
from support.flash_backward_problems import DENSE, FLOAT, SHARED, Problem
from support.machine import DEVICE
from support.memory import peak_bytes
from support.mla_variants import FN
from torch.utils.checkpoint import checkpoint

import foveal
from foveal.ops.flash import FLASH_ATTENTION, FlashAttention, new_results

pytestmark = pytest.mark.usefixtures("fresh_calls")


def small(variant=DENSE):
    return Problem(variant, [(5, 7)] * 2)


def detached():
    return {
        name: x.detach() for name, x in small().arguments("cpu").items() if name in ("q", "k", "v")
    }


@pytest.fixture
def no_launch(monkeypatch):
    monkeypatch.setitem(vars(FLASH_ATTENTION), "_run", lambda *_: pytest.fail("the op ran"))


def test_nothing_is_recorded_without_need():
    assert not foveal.flash_attention(**detached()).requires_grad
    given = small().arguments("cpu")
    with torch.no_grad():
        out = torch.empty_like(given["q"])
        assert foveal.flash_attention(**given, out=out) is out and not out.requires_grad


@pytest.mark.parametrize("name", ["q", "k", "k_rope", "v", "sinks"])
def test_any_one_input_may_need_a_gradient(name):
    problem = small(SHARED)
    given = problem.arguments("cpu")
    for other in problem.leaves:
        given[other].requires_grad_(other == name)
    grads = [problem.placed(x, "cpu") for x in problem.grads]
    torch.autograd.backward(foveal.flash_attention(**given), grads)
    problem.assert_close({name: given[name].grad.view_as(problem.leaves[name])})


def test_the_lse_alone_has_a_gradient(backend):
    problem = small(SHARED._replace(group=1, head_splits=1))
    problem.grads[0].zero_()
    given = problem.arguments()
    _, lse = foveal.flash_attention(**given, backend=backend)
    lse.backward(problem.placed(problem.grads[1]))
    problem.assert_close(
        {name: given[name].grad.cpu().view_as(x) for name, x in problem.leaves.items()}
    )


@pytest.mark.parametrize("empty_lse", ["inf", "0"])
def test_the_lse_of_an_empty_row_may_be_that_of_another_library(backend, empty_lse):
    problem = Problem(FLOAT, [(9, 4)])

    def call(q, k, v, batch, softmax_scale, backend, **_):
        out, lse = new_results(q, v, None, True)
        record = FlashAttention(
            q, k, v, out, softmax_scale, lse, right=0, q_indptr=batch._indices.q_indptr,
            kv_indptr=batch._indices.kv_indptr, empty_lse=empty_lse,
        )  # fmt: skip
        return FLASH_ATTENTION(record, backend, is_new=True)

    problem.check(backend, function=call)


@pytest.mark.parametrize("name", ["q", "out"])
def test_out_is_refused(no_launch, name):
    given = detached()
    given["out"] = torch.empty_like(given["q"])
    given[name].requires_grad_()
    with pytest.raises(
        ValueError, match=f"out is given and {name} has requires_grad=True.*out=None"
    ):
        foveal.flash_attention(**given)


@pytest.mark.parametrize("name", ["q", "v.scale", "sinks"])
def test_fp8_has_no_gradient(name):
    tensors = {name: x.to(FN) for name, x in detached().items()}
    tensors |= {f"{name}.scale": torch.ones(1) for name in "qkv"} | {"sinks": torch.ones(2)}
    tensors[name].requires_grad_()
    qkv = (foveal.Quantized(tensors[name], tensors[f"{name}.scale"]) for name in "qkv")
    out = foveal.flash_attention(*qkv, sinks=tensors["sinks"])
    with pytest.raises(RuntimeError, match="flash_attention, which has no gradient for"):
        out.sum().backward()


def test_learnt_slopes_have_no_gradient():
    out = foveal.flash_attention(**detached(), alibi_slopes=torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="no gradient for alibi_slopes; detach"):
        out.sum().backward()


def test_bad_input_is_named_as_without_gradients():
    with pytest.raises(TypeError, match="sinks is a list"):
        foveal.flash_attention(**small().arguments("cpu"), sinks=[0.0, 0.0])


def test_a_second_derivative_is_refused():
    given = small().arguments("cpu")
    loss = foveal.flash_attention(**given).sum()
    (first,) = torch.autograd.grad(loss, given["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="which has no gradient for"):
        first.sum().backward()


def test_a_changed_input_is_noticed():
    given = small().arguments("cpu")
    out = foveal.flash_attention(**given)
    given["k"].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_checkpointing_repeats_the_dropout():
    def call(**given):
        return checkpoint(foveal.flash_attention, use_reentrant=False, **given)

    problem = small(DENSE._replace(features="dropout"))
    first, second = (
        problem.gradients("reference", function=f, device="cpu")
        for f in (call, foveal.flash_attention)
    )
    assert all(map(torch.equal, first.values(), second.values()))


def test_a_call_that_needs_gradients_has_a_plan(backend):
    plan = foveal.plan(foveal.flash_attention, **small().arguments(), backend=backend)
    assert (plan.op, plan.backend) == ("flash_attention", backend)


def test_the_back_end_of_the_backward_pass(backend, monkeypatch, capsys):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    monkeypatch.setenv("FOVEAL_LOG", "1")
    Problem(DENSE, [(5, 7)]).gradients(None)
    assert f"foveal.flash_attention (backward): {backend} " in capsys.readouterr().err


def test_meta_tensors_have_gradients():
    given = small().arguments("meta")
    foveal.flash_attention(**given).sum().backward()
    assert given["k"].grad.shape == given["k"].shape


@pytest.mark.parametrize("variant", [DENSE, SHARED], ids=str)
def test_under_torch_compile(variant):
    function = torch.compile(foveal.flash_attention, fullgraph=True, backend="aot_eager")
    small(variant).check("auto", function=function)


def test_one_tensor_as_all_inputs_under_torch_compile():
    def loss(x):
        return foveal.flash_attention(x, x, x).sum()

    x = torch.randn(2, 5, 2, 128, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    found, eager = (torch.autograd.grad(f(x), x)[0] for f in (compiled, loss))
    torch.testing.assert_close(found, eager, rtol=2**-7, atol=2**-7)  # the order of three addends


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    def peak(tokens):
        given = Problem(DENSE, [(tokens, tokens)]).arguments()
        leaves = [given[name] for name in "qkv"]
        return peak_bytes(
            lambda: torch.autograd.grad(foveal.flash_attention(**given).sum(), leaves)
        )

    # Autograd's own thread may free a tensor of one call during the next, which would hide memory.
    with torch.autograd.set_multithreading_enabled(False):
        assert peak(32768) <= 8.5 * peak(4096)


def test_heads_of_512_have_no_backward():
    q = torch.randn(1, 4, 1, 512, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    out = foveal.flash_attention(q, q, q, backend="reference")
    with pytest.raises(ValueError, match="head size of 512, which has no backward pass"):
        out.sum().backward()
    assert q.grad is None
