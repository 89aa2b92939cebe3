"""FlashAttention's calls for prefill and training."""

import numpy
import pytest
import torch
from support.cache_bytes import FN, FP16
from support.machine import DEVICE
from support.mha_calls import (
    LENGTHS,
    assert_gradients,
    assert_result,
    assert_signed_weights,
    dense,
    expected,
    paged,
    ragged,
    weights,
)
from support.mla_problems import assert_rows_close, index
from support.plain_attention import Recorded, on_each_backend, on_the_reference, parameters_of

from foveal.compat import flash_attn
from foveal.compat.flash_attn import flash_attn_func, flash_attn_varlen_func

OPERANDS = {
    "flash_attn_func": "q k v",
    "flash_attn_kvpacked_func": "q kv",
    "flash_attn_qkvpacked_func": "qkv",
    "flash_attn_varlen_func": f"q k v {LENGTHS}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS}",
    "flash_attn_varlen_qkvpacked_func": "qkv cu_seqlens max_seqlen",
}


def function_of(call):
    return flash_attn_varlen_func if "cu_seqlens_q" in call else flash_attn_func


def check(call, function=None, arguments=None):
    out, lse, s_dmask = (function or function_of(call))(**arguments or call, return_attn_probs=True)
    if "dropout_p" not in call:
        assert s_dmask.shape == (0,)
    assert lse.is_contiguous()
    assert_result(call, out, lse.mT, torch.inf, s_dmask if "dropout_p" in call else None)
    return s_dmask


def square(name, **options):
    """A call that every form can take, with its operands as the named one takes them."""
    if "varlen" in name:
        call = ragged(((19, 19), (0, 0), (4, 4)), (2, 2), **options)
        more = {"cu_seqlens": call["cu_seqlens_q"], "max_seqlen": 19}
    else:
        call, more = dense(13, 13, (2, 2), **options), {}
    for packed in ("kv", "qkv"):
        more[packed] = torch.stack([call[letter] for letter in packed], -3)
    return call, {key: (call | more)[key] for key in OPERANDS[name].split()}


@pytest.mark.parametrize("name", OPERANDS)
def test_signature(name):
    options = """dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0
        alibi_slopes=None deterministic=False return_attn_probs=False"""
    last = "block_table=None" if name == "flash_attn_varlen_func" else ""
    function = getattr(flash_attn, name)
    assert parameters_of(function) == f"{OPERANDS[name]} {options} {last}".split()
    assert getattr(flash_attn.flash_attn_interface, name) is function


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": 0.2},
        {"causal": True, "window_size": [5, 3]},
        {"window_size": (0, 2)},
        {"window_size": (0, -7), "size": 59},
    ],
)
def test_masks_and_scales(make, options):
    check(make(**options))


@on_each_backend
def test_rows_without_keys():
    check(dense(9, 4, (2, 1), size=59, causal=True))
    check(dense(3, 0, (2, 1)))
    check(ragged(heads=(2, 1), window_size=(0, 2)))


@on_the_reference
@pytest.mark.parametrize("name", OPERANDS)
def test_every_form_passes_on_every_option(name):
    options = {"dropout_p": 0.3, "softmax_scale": 0.3, "causal": True, "window_size": (6, -1)}
    options |= {"softcap": 2.0, "alibi_slopes": torch.rand(2, device=DEVICE), "deterministic": True}
    call, operands = square(name, **options)
    check(call, getattr(flash_attn, name), operands | options)


@on_each_backend
@pytest.mark.parametrize("name", ["flash_attn_qkvpacked_func", "flash_attn_varlen_kvpacked_func"])
def test_packed_tensors(name):
    call, operands = square(name)
    check(call, getattr(flash_attn, name), operands)


@on_the_reference
@pytest.mark.parametrize("name", OPERANDS)
def test_one_op_and_no_copies(name):
    _, operands = square(name)
    with Recorded() as recorded:
        getattr(flash_attn, name)(**operands)
    assert recorded.names == ["foveal::flash_attention"]


@on_the_reference
def test_strided_columns_and_loose_lengths():
    call = ragged(dtype=FP16, max_seqlen_q=numpy.int64(19), max_seqlen_k=index(40))
    call |= {name: call[name].mT.contiguous().mT for name in "qkv"}
    assert_rows_close(flash_attn_varlen_func(**call).cpu(), expected(call)[0])


@pytest.mark.parametrize(("make", "shape"), [(dense, (2, 4, 11, 37)), (ragged, (4, 4, 19, 40))])
def test_dropout(backend, make, shape, monkeypatch):
    if backend == "hopper":
        pytest.skip("dropout is the portable kernel's")
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    call = make(dtype=FP16, dropout_p=0.3, causal=True)
    s_dmask = check(call)
    assert s_dmask.shape == shape and s_dmask.dtype == FP16
    assert_signed_weights(call, normalized(call, s_dmask))


def normalized(call, s_dmask):
    """Undo an online softmax over KV tiles, last tile first, as FlashAttention's tests do."""
    size, result = call["q"].shape[-1], s_dmask.cpu().clone()
    tile = flash_attn.flash_attn_interface._get_block_size_n(DEVICE, size, True, False)
    for request, found in enumerate(result):
        true = weights(call, request)  # exp(score - LSE)
        running_max = torch.zeros(true.shape[:2], dtype=true.dtype)
        for first in reversed(range(0, true.shape[2], tile)):
            part = true[..., first : first + tile]
            running_max = running_max.maximum(part.amax(-1))
            view = found[:, : part.shape[1], first : first + part.shape[2]]
            view *= running_max.masked_fill(running_max == 0, 1)[..., None]
    return result


@on_the_reference
@pytest.mark.parametrize(("size", "tile"), [(32, 128), (59, 64), (128, 32), (160, 64)])
@pytest.mark.parametrize("make", [dense, ragged])
def test_s_dmask_follows_the_running_max(make, size, tile):
    assert flash_attn.flash_attn_interface._get_block_size_n(DEVICE, size, True, False) == tile
    lengths = (20, 300) if make is dense else (((20, 300), (7, 2), (9, 129)),)
    call = make(*lengths, size=size, dropout_p=0.3, causal=True, window_size=(200, -1))
    s_dmask = check(call)
    assert (s_dmask[0].abs().amax(-1) == 1).all()
    assert_signed_weights(call, normalized(call, s_dmask))


@on_the_reference
def test_dropout_follows_the_generator():
    call = dense(dropout_p=0.3)
    torch.manual_seed(1)
    first, second = check(call), check(call)
    torch.manual_seed(1)
    assert torch.equal(check(call), first) and not torch.equal(second, first)


@on_the_reference
@pytest.mark.parametrize("name", OPERANDS)
def test_gradients_of_every_form(name):
    options = {"causal": True, "dropout_p": 0.2, "deterministic": True}
    call, operands = square(name, size=59, **options)
    leaves = {key: x.requires_grad_() for key, x in operands.items() if key in "qkv"}
    for key, x in leaves.items():
        call |= dict(zip(key, x.unbind(-3) if len(key) > 1 else [x], strict=True))
    out, _, s_dmask = getattr(flash_attn, name)(**operands, **options, return_attn_probs=True)
    assert_gradients(list(leaves.values()), out, expected(call, s_dmask)[0])


@on_each_backend
def test_gradients_beside_an_lse_of_infinity():
    call = ragged(heads=(2, 1), causal=True)
    leaves = [call[name].requires_grad_() for name in "qkv"]
    assert_gradients(leaves, flash_attn_varlen_func(**call), expected(call)[0])


@on_each_backend
def test_block_table():
    call = ragged(heads=(3, 1), causal=True, size=128)
    check(call, arguments=paged(call))


@on_the_reference
def test_options_through_a_block_table():
    options = {"softmax_scale": 0.3, "window_size": (6, 2), "softcap": 2.0}
    call = ragged(size=59, alibi_slopes=torch.rand(4, 4, device=DEVICE), **options)
    check(call, arguments=paged(call) | {"max_seqlen_q": index(19)})


@on_the_reference
def test_a_block_table_has_no_gradient():
    call = ragged()
    arguments = paged(call) | {"q": call["q"].clone().requires_grad_()}
    out = flash_attn_varlen_func(**arguments)
    with pytest.raises(RuntimeError, match="has no gradient for q"):
        out.sum().backward()
    with torch.no_grad():
        check(call, arguments=arguments)


@on_the_reference
@pytest.mark.parametrize("make", [dense, ragged])
def test_torch_compile(make):
    torch.compiler.reset()
    call = make(causal=True, size=59)
    check(call, torch.compile(function_of(call), backend="aot_eager", fullgraph=True))


@on_the_reference
@pytest.mark.parametrize("form", ["ragged", "paged", "packed"])
def test_max_seqlen_from_a_tensor_in_a_compiled_graph(form):
    name = "flash_attn_varlen_qkvpacked_func" if form == "packed" else "flash_attn_varlen_func"
    call, operands = square(name, causal=True)
    operands = paged(operands) if form == "paged" else operands

    def attend(**arguments):
        most = call["cu_seqlens_q"].diff().max().item()
        arguments |= {key: most for key in arguments if key.startswith("max_seqlen")}
        return getattr(flash_attn, name)(**arguments, causal=True)

    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(call, torch.compile(attend, backend="aot_eager", fullgraph=True), operands)


@on_the_reference
def test_numbers_in_the_forms_that_the_peer_takes():
    call = dense(softmax_scale=0.25, causal=True, window_size=(5, 0))
    loose = {name: torch.tensor(call[name]) for name in ("softmax_scale", "causal")}
    loose |= {"window_size": (torch.tensor(5), 0), "softcap": -1.0, "dropout_p": torch.zeros(())}
    check(call, arguments=call | loose)


BAD = {
    r"q has shape \[30, 4, 64\], expected \[requests, .*view it": lambda: dense(q=ragged()["q"]),
    "v is a NoneType": lambda: dense(v=None),
    "q has dtype torch.float8_e4m3fn.*not quantised": lambda: dense(dtype=FN),
    "k has dtype torch.float16.*one dtype": lambda: dense(k=dense(dtype=FP16)["k"]),
    r"k has shape \[2, 37, 2, 60\]": lambda: dense(size=59, k=dense(size=60)["k"]),
    "q has a head size of 257": lambda: dense(size=257),
    "dropout_p is 1.0": lambda: dense(dropout_p=1.0),
    "causal is a int": lambda: dense(causal=2),
    "window_size is 5": lambda: dense(window_size=5),
    "softcap is inf": lambda: dense(softcap=float("inf")),
    "softmax_scale is a Tensor": lambda: dense(softmax_scale=torch.ones((), requires_grad=True)),
    "q has 8589934592 rows": lambda: dense(
        size=59, q=dense(1, size=59)["q"].expand(-1, 2**30, -1, -1)
    ),
    "max_seqlen_q is -1": lambda: ragged(max_seqlen_q=-1),
    "max_seqlen_k is 1099511627776": lambda: ragged(max_seqlen_k=2**40, dropout_p=0.1),
    "cu_seqlens_k is a NoneType": lambda: ragged(cu_seqlens_k=None),
    r"cu_seqlens_q has shape \[2\]": lambda: ragged(cu_seqlens_q=index([0, 30])),
    "cu_seqlens_k: entry 4 is 48": lambda: ragged(cu_seqlens_k=index([0, 1, 2, 3, 48])),
    "max_seqlen_q is 0.1": lambda: ragged(max_seqlen_q=0.1),
    "max_seqlen_k is 39; pass .* 40": lambda: ragged(max_seqlen_k=39, dropout_p=0.1),
    "dropout_p is 0.1.*block_table": lambda: paged(ragged(dropout_p=0.1)),
    r"k has shape .*expected \[pages": lambda: ragged(block_table=index([[0]] * 4)),
    "block_table has dtype": lambda: paged(ragged()) | {"block_table": index([[0]] * 4).long()},
    "cu_seqlens_k has dtype": lambda: paged(ragged()) | {"cu_seqlens_k": index([0] * 5).short()},
}


@on_the_reference
@pytest.mark.parametrize("message", BAD)
def test_errors_use_the_callers_names(message):
    call = BAD[message]()
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        function_of(call)(**call, return_attn_probs=True)


@on_the_reference
def test_errors_of_the_packed_forms():
    _, operands = square("flash_attn_varlen_qkvpacked_func")
    qkv, cu_seqlens, most = operands.values()
    with pytest.raises(TypeError, match=r"cu_seqlens has dtype torch\.int16"):
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens.short(), most)
    with pytest.raises(ValueError, match=r"kv has shape \[1, 23, 3, 2, 64\].*stack\(\[k, v\]"):
        flash_attn.flash_attn_kvpacked_func(qkv[None, :, 0], qkv[None])


@on_the_reference
@pytest.mark.parametrize("causal", [0, 1])
def test_causal_may_be_a_number(causal):
    call = dense(causal=bool(causal))
    assert torch.equal(flash_attn_func(**call | {"causal": causal}), flash_attn_func(**call))
