"""FlashAttention's rotary embedding."""

import pytest
import torch
from support.cache_bytes import BF16
from support.machine import DEVICE
from support.mla_problems import assert_rows_close, index
from support.plain_attention import angles, parameters_of, rotate
from support.wild import assert_reported

from foveal.compat.flash_attn.layers import rotary
from foveal.compat.flash_attn.ops.triton.rotary import apply_rotary

both_layouts = pytest.mark.parametrize("interleaved", [False, True])


def tables(length=20, pairs=6):
    return [x.to(DEVICE) for x in angles(length, pairs)]


def turned(x, cos, sin, offsets, interleaved=False):
    """Each request of `x` by the oracle."""
    rows = [
        rotate(one.cpu(), cos.cpu(), sin.cpu(), range(at, at + len(one)), interleaved)
        for one, at in zip(x, offsets, strict=True)
    ]
    return torch.cat(rows).to(DEVICE)


def assert_turned(found, x, *arguments):
    assert found.dtype == x.dtype
    assert_rows_close(found.flatten(0, 1), turned(x, *arguments).double())


def test_signatures():
    lengths = "seqlen_offsets=0 cu_seqlens=None max_seqlen=None"
    flags = "interleaved=False inplace=False"
    for function, parameters in {
        apply_rotary: f"x cos sin {lengths} {flags} conjugate=False",
        rotary.apply_rotary_emb_func: f"x cos sin {flags} {lengths}",
        rotary.apply_rotary_emb_kv_: "kv cos sin interleaved=False seqlen_offsets=0",
        rotary.apply_rotary_emb_qkv_: """qkv cos sin cos_k=None sin_k=None interleaved=False
            seqlen_offsets=0 num_heads_q=None""",
        rotary.RotaryEmbedding: "dim base=10000.0 interleaved=False scale_base=None device=None",
    }.items():
        assert parameters_of(function) == parameters.split()


@both_layouts
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [0, 15, (3, 11)])
def test_dense(interleaved, inplace, offsets):
    x, (cos, sin) = torch.randn(2, 5, 3, 16, device=DEVICE).to(BF16), tables()
    given, each = (index(offsets), offsets) if offsets == (3, 11) else (offsets, [offsets] * 2)
    before = x.clone()
    found = rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, given)
    assert_turned(found, before, cos, sin, each, interleaved)
    assert found is x if inplace else torch.equal(x, before)


@both_layouts
def test_conjugate_and_the_plain_form(interleaved):
    x, (cos, sin) = torch.randn(2, 5, 3, 16, device=DEVICE), tables(5)
    found = apply_rotary(x, cos, sin, interleaved=interleaved, conjugate=True)
    assert_turned(found, x, cos, -sin, [0, 0], interleaved)
    for pair in (cos, sin), (cos.expand(2, -1, -1), sin.expand(2, -1, -1)):
        found = rotary.apply_rotary_emb_torch(x, *pair, interleaved)
        assert_turned(found, x, cos, sin, [0, 0], interleaved)


@pytest.mark.parametrize("offsets", [2, (4, 9, 0)])
def test_varlen(offsets):
    x, (cos, sin) = torch.randn(12, 3, 16, device=DEVICE), tables()
    given, each = (offsets, [offsets] * 3) if offsets == 2 else (index(offsets), offsets)
    found = apply_rotary(x, cos, sin, given, index([0, 3, 3, 10]), 7)
    assert_rows_close(found[:10], turned(x[:10].split([3, 0, 7]), cos, sin, each).double())
    assert torch.equal(found[10:], x[10:])


def test_a_position_outside_the_tables_gives_nan(kernel, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", kernel)
    x, (cos, sin) = torch.randn(3, 2, 1, 16, device=DEVICE), tables()
    found = apply_rotary(x, cos, sin, index([19, -1, 4]))
    assert found.isnan().all(-1).flatten().tolist() == [False, True, True, False, False, False]
    assert_reported("apply_rotary", ["seqlen_offsets"])
    assert_turned(found[2:], x[2:], cos, sin, [4])


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_gradient_turns_back(inplace, is_leaf):
    leaf, seed = torch.randn(2, 2, 5, 3, 16, device=DEVICE)
    leaf, (cos, sin) = leaf.clone().requires_grad_(), tables()
    x, before = leaf if is_leaf else leaf * 1, leaf.detach().clone()
    found = rotary.apply_rotary_emb(x, cos, sin, inplace=inplace)
    assert torch.equal(x, found if inplace else before)
    assert_turned(torch.autograd.grad(found, leaf, seed)[0], seed, cos, -sin, [0, 0])


@both_layouts
@pytest.mark.parametrize("heads", [None, 4])
def test_packed_qkv(interleaved, heads):
    flat, of_q, of_k = torch.randn(2, 5, 6, 16, device=DEVICE), tables(), tables()
    sizes = [4, 1, 1] if heads else [2, 2, 2]
    q, k, v = flat.clone().split(sizes, 2)
    qkv = flat if heads else flat.unflatten(2, (3, 2))
    assert rotary.apply_rotary_emb_qkv_(qkv, *of_q, *of_k, interleaved, 3, heads) is qkv
    found = flat.split(sizes, 2)
    assert_turned(found[0], q, *of_q, [3, 3], interleaved)
    assert_turned(found[1], k, *of_k, [3, 3], interleaved)
    assert torch.equal(found[2], v)


@pytest.mark.parametrize("scale_base", [None, 8])
def test_the_module(scale_base):
    module = rotary.RotaryEmbedding(12, 100, True, scale_base, DEVICE)
    qkv = torch.randn(2, 5, 3, 2, 16, device=DEVICE)
    position, column = torch.arange(9.0)[:, None], torch.arange(0, 12, 2)
    angle = position * 100 ** (-column / 12)
    gain = ((column + 4.8) / 16.8) ** ((position - 4) / scale_base) if scale_base else 1
    with torch.inference_mode():
        module(qkv[:, :1].clone())  # these tables are too short
        packed = module(qkv.clone(), seqlen_offset=4)
    leaf = qkv.clone().requires_grad_()
    q, kv = module(leaf[:, :, 0] * 1, leaf[:, :, 1:] * 1, index([4, 4]))
    for found in packed, torch.cat([q[:, :, None], kv], 2).detach():
        for nth, factor in enumerate([gain, 1 / gain]):
            true = angle.cos() * factor, angle.sin() * factor, [4, 4], True
            assert_turned(found[:, :, nth], qkv[:, :, nth], *true)
        assert torch.equal(found[:, :, 2], qkv[:, :, 2])
    assert not module.state_dict()


def test_a_cast_of_the_module_keeps_its_angles():
    x = torch.randn(1, 2, 3, 1, 16, device=DEVICE).to(BF16)
    exact, cast = (rotary.RotaryEmbedding(16).to(DEVICE, dtype) for dtype in (torch.float32, BF16))
    assert torch.equal(cast(x.clone(), seqlen_offset=3000), exact(x, seqlen_offset=3000))


def test_torch_compile():
    def rotated(x, cos, sin, cu_seqlens):
        most = cu_seqlens.diff().max().item()
        return rotary.apply_rotary_emb(x * 1, cos, sin, False, True, most - 7, cu_seqlens, most)

    arguments = torch.randn(10, 3, 16, device=DEVICE, requires_grad=True), *tables()
    arguments += (index([0, 3, 10]),)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(rotated, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(*arguments), rotated(*arguments))


BAD = {
    r"x has shape \[5, 6, 16\]": lambda x, t: apply_rotary(x[0], *t),
    "cos has shape .* a head has 10 columns": lambda x, t: apply_rotary(x[..., :10], *t),
    "cos has 20 rows, but .* need 21": lambda x, t: apply_rotary(x, *t, 16),
    "seqlen_offsets is -1": lambda x, t: apply_rotary(x, *t, -1),
    r"seqlen_offsets has shape \[1\]": lambda x, t: apply_rotary(x, *t, index([0])),
    "x has shape .* overlap": lambda x, t: apply_rotary(x[:1].expand_as(x), *t, inplace=True),
    "num_heads_q is None": lambda x, t: rotary.apply_rotary_emb_qkv_(x, *t),
    "num_heads_q is 3": lambda x, t: rotary.apply_rotary_emb_qkv_(x, *t, num_heads_q=3),
    "cos_k has 2 rows": lambda x, t: rotary.apply_rotary_emb_qkv_(
        x, *t, *tables(2), num_heads_q=2
    ),
    "kv has shape": lambda x, t: rotary.apply_rotary_emb_kv_(x, *t),
    "max_seqlen is None": lambda x, t: rotary.RotaryEmbedding(8)(x, seqlen_offset=index([0, 0])),
}  # fmt: skip


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_raises_before_any_write(message):
    x = torch.ones(2, 5, 6, 16, device=DEVICE)
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](x, tables())
    assert (x == 1).all()
