"""FlashAttention's forward and backward passes, called as ring-flash-attention and SGLang do."""

import inspect

import pytest
import torch
from support.machine import DEVICE
from support.mha_calls import LENGTHS, assert_result, dense, expected, paged, ragged, spans
from support.mla_problems import assert_rows_close, index, offsets
from support.plain_attention import on_each_backend, on_the_reference, parameters_of

from foveal.compat.flash_attn import flash_attn_interface as interface

OPTIONS = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
GIVEN = "dout q k v out softmax_lse dq dk dv"
SIGNATURES = {
    "_flash_attn_forward": f"q k v {OPTIONS} return_softmax",
    "_flash_attn_varlen_forward": f"""q k v {LENGTHS} dropout_p softmax_scale causal
        window_size_left=-1 window_size_right=-1 softcap=0.0 alibi_slopes=None return_softmax=False
        block_table=None leftpad_k=None seqused_k=None zero_tensors=False num_splits=0""",
    "_flash_attn_backward": f"{GIVEN} {OPTIONS} deterministic rng_state=None",
    "_flash_attn_varlen_backward": f"""{GIVEN} {LENGTHS} {OPTIONS} deterministic rng_state=None
        zero_tensors=False""",
}


def run(direction, call, **more):
    """Like ring-flash-attention, pass by name, and None for what has neither value nor default."""
    function = getattr(interface, f"_flash_attn{'_varlen' * ('cu_seqlens_q' in call)}_{direction}")
    spec, given = inspect.getfullargspec(function), call | more
    arguments = dict.fromkeys(spec.args[: len(spec.args) - len(spec.defaults or ())])
    left, right = given.pop("window_size", (-1, -1))
    arguments |= {"dropout_p": 0.0, "causal": False, "softcap": 0.0}
    return function(**arguments | given | {"window_size_left": left, "window_size_right": right})


def backward(call, dout, out, lse, **more):
    """The gradients go to every other head of larger tensors, whose other heads must stay NaN."""
    rooms = [call[name].repeat_interleave(2, -2).fill_(torch.nan) for name in "qkv"]
    grads = {f"d{name}": x[..., ::2, :] for name, x in zip("qkv", rooms, strict=True)}
    row_sums = run("backward", call, **grads | more, dout=dout, out=out, softmax_lse=lse)
    torch.testing.assert_close(row_sums, (dout.float() * out.float()).sum(-1).mT)
    assert all(x[..., 1::2, :].isnan().all() for x in rooms)
    return list(grads.values())


def assert_true_gradients(found, call, dout, s_dmask=None):
    leaves = {name: call[name].cpu().double().requires_grad_() for name in "qkv"}
    out = expected(call | leaves, s_dmask)[0]
    trues = torch.autograd.grad(out, list(leaves.values()), dout.cpu())
    for x, true in zip(found, trues, strict=True):
        assert_rows_close(x.cpu().flatten(), true.flatten())


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    function = getattr(interface, name)
    assert inspect.isfunction(function) and getattr(interface, f"_wrapped{name}") is function
    assert parameters_of(function) == SIGNATURES[name].split()


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_every_option_reaches_both_passes(make):
    options = {"softmax_scale": 0.3, "window_size": (9, 2), "softcap": 2.0, "dropout_p": 0.3}
    call = make(size=59, alibi_slopes=torch.rand(4, device=DEVICE), **options)
    out, lse, s_dmask, rng_state = run("forward", call, return_softmax=True)
    assert_result(call, out, lse.mT, torch.inf, s_dmask)
    assert lse.is_contiguous() and (rng_state.shape, rng_state.dtype) == ((2,), torch.int64)
    dout, state = torch.randn_like(out), torch.get_rng_state()
    found = backward(call, dout, out, lse, rng_state=rng_state)
    assert torch.equal(torch.get_rng_state(), state)
    assert_true_gradients(found, call, dout, s_dmask)
    assert run("forward", call)[2].shape == (0,)


@on_each_backend
@pytest.mark.parametrize("is_varlen", [False, True])
def test_a_ring_gives_the_gradients_of_the_whole(is_varlen):
    """The last rank's queries see the earlier keys in full, and their own under the causal rule."""
    whole = dense(12, 31, (2, 1), causal=True)
    parts = [
        whole | {name: whole[name][:, keys] for name in "kv"} | {"causal": causal}
        for keys, causal in ((slice(19), False), (slice(19, None), True))
    ]
    for part in parts if is_varlen else ():
        for name, length in ("q", 12), ("k", part["k"].shape[1]):
            part[f"cu_seqlens_{name}"] = index(offsets([length] * 2))
            part[f"max_seqlen_{name}"] = length
        part |= {name: part[name].flatten(0, 1) for name in "qkv"}
    outs, lses = (torch.stack(x) for x in zip(*(run("forward", p)[:2] for p in parts), strict=True))
    lse = lses.logsumexp(0)
    out = (outs * (lses - lse).exp().mT[..., None]).sum(0).to(outs.dtype)
    dout = torch.randn_like(out)
    dqs, dks, dvs = zip(*(backward(part, dout, out, lse) for part in parts), strict=True)
    dk, dv = (torch.cat([x.reshape(2, -1, 1, 64) for x in xs], 1) for xs in (dks, dvs))
    assert_true_gradients([sum(dqs), dk, dv], whole, dout.view_as(whole["q"]))


@on_each_backend
def test_rows_of_no_request_are_zeros():
    call = ragged(heads=(2, 1), causal=True)
    longer = call | {name: torch.cat([call[name], call[name][:3]]) for name in "qkv"}
    out, lse, _, _ = run("forward", longer, zero_tensors=True)
    dout = torch.randn_like(out)
    found = backward(longer, dout, out, lse, zero_tensors=True)
    assert not any(x[-3:].any() for x in (out, *found))
    assert_true_gradients([x[:-3] for x in found], call, dout[:-3])


def trimmed(call, firsts, stops):
    """The call with only each request's keys from its first up to its stop."""
    parts = [torch.arange(keys.start, keys.stop) for _, keys in spans(call)]
    parts = [part[first:stop] for part, first, stop in zip(parts, firsts, stops, strict=True)]
    kept = {name: call[name][torch.cat(parts)] for name in "kv"}
    return call | kept | {"cu_seqlens_k": index(offsets([len(part) for part in parts]))}


@on_each_backend
@pytest.mark.parametrize("has_pages", [False, True])
@pytest.mark.parametrize("names", ["leftpad_k", "seqused_k", "leftpad_k seqused_k"])
def test_part_of_each_request_s_keys(names, has_pages):
    call = ragged(heads=(3, 1), size=128, causal=True)
    bounds = {"leftpad_k": [7, 0, 3, 0], "seqused_k": [33, 1, 2, 0]}
    given = {name: bounds[name] for name in names.split()}
    part = trimmed(call, given.get("leftpad_k", [0] * 4), given.get("seqused_k", [None] * 4))
    given = {name: index(x) for name, x in given.items()}
    out, lse, _, _ = run("forward", paged(call) if has_pages else call, **given)
    assert_result(part, out, lse.mT, torch.inf)


@on_the_reference
def test_part_of_the_keys_with_dropout_and_each_request_s_slopes():
    call = ragged(dropout_p=0.3, alibi_slopes=torch.rand(4, 4, device=DEVICE))
    firsts, stops = [7, 0, 1, 0], [33, 1, 4, 0]
    given = {"leftpad_k": index(firsts), "seqused_k": index(stops), "return_softmax": True}
    out, lse, s_dmask, _ = run("forward", call, **given)
    assert_result(trimmed(call, firsts, stops), out, lse.mT, torch.inf, s_dmask)


@on_the_reference
@pytest.mark.parametrize(
    "given", [{"seqused_k": [41, 3, 4, 0]}, {"leftpad_k": [0, 0, -1, 0]}], ids=str
)
def test_a_neighbour_s_keys_are_out_of_reach(given, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match="leftpad_k and seqused_k"):
        run("forward", ragged(), **{name: index(x) for name, x in given.items()})


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_torch_compile(make):
    call = make(causal=True)
    dout = torch.randn_like(call["q"])
    kind = "_varlen" * (make is ragged)
    first, second = (getattr(interface, f"_flash_attn{kind}_{x}ward") for x in ("for", "back"))

    def both(q, k, v, *lengths):
        options = *lengths, 0.0, 0.125, True, -1, -1, 0.0, None, False
        out, lse, _, rng_state = first(q, k, v, *options)
        grads = [torch.empty_like(x) for x in (q, k, v)]
        second(dout, q, k, v, out, lse, *grads, *options, rng_state)
        return grads

    torch.compiler.reset()
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    assert_true_gradients(compiled(*list(call.values())[:-1]), call, dout)


BAD_BACKWARD = {
    "rng_state is a NoneType.*with dropout": lambda c: {"dropout_p": 0.1},
    r"rng_state has shape \[1\]": lambda c: {"dropout_p": 0.1, "rng_state": index([1]).long()},
    r"softmax_lse has shape \[30, 4\]": lambda c: {"softmax_lse": c["softmax_lse"].T},
    "out has dtype torch.float32": lambda c: {"out": c["out"].float()},
    r"dout has shape \[29, 4, 64\]": lambda c: {"dout": c["dout"][1:]},
    r"dk has shape \[30, 4, 64\]": lambda c: {"dk": torch.empty_like(c["q"])},
    "dv has shape .* may overlap": lambda c: {"dv": c["v"][:1].expand_as(c["v"])},
    "v has shape .* the keys and heads of k": lambda c: {"v": c["v"][1:]},
    "cu_seqlens_k has dtype": lambda c: {"cu_seqlens_k": c["cu_seqlens_k"].short()},
}


@on_the_reference
@pytest.mark.parametrize("message", BAD_BACKWARD)
def test_the_backward_pass_checks_before_it_writes(message):
    call = ragged()
    out, lse, _, _ = run("forward", call)
    call |= {"dout": out, "out": out, "softmax_lse": lse, "dq": torch.zeros_like(out)}
    with pytest.raises((TypeError, ValueError), match=message):
        run("backward", call | BAD_BACKWARD[message](call))
    assert not call["dq"].any()


@pytest.mark.parametrize("name", ["leftpad_k", "seqused_k"])
def test_bounds_are_checked(name):
    with pytest.raises(ValueError, match=rf"{name} has shape \[1\]"):
        run("forward", ragged(), **{name: index([0])})
