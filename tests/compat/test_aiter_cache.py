"""The AITER drop-in's cache writes and quantisation."""

import pytest
import torch
from support.cache_bytes import (
    BF16,
    E8M0,
    FN,
    FP4,
    JUNK,
    NAN,
    assert_same_bytes,
    assert_values,
    junk,
    octets,
    raw,
    scalar,
    spread,
)
from support.machine import DEVICE
from support.plain_attention import parameters_of

from foveal.compat import aiter
from foveal.compat.aiter.ops.triton import quant as triton_quant
from foveal.compat.aiter.utility import fp4_utils

SIGNATURES = {
    aiter.concat_and_cache_mla: "kv_c k_pe kv_cache slot_mapping kv_cache_dtype scale",
    fp4_utils.dynamic_mxfp4_quant: "x scaling_mode='even' shuffle=False",
    fp4_utils.mxfp4_to_f32: "x",
    fp4_utils.e8m0_to_f32: "scale_e8m0_biased",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature(function):
    assert parameters_of(function) == SIGNATURES[function].split()


def write_call(keys, dtype=BF16):
    keys = keys.to(DEVICE)
    return {
        "kv_c": keys[:, :512],
        "k_pe": keys[:, 512:],
        "kv_cache": junk(2, 3, 576, dtype=dtype),
        "slot_mapping": torch.tensor([4, -1, 0], device=DEVICE),
        "kv_cache_dtype": "auto" if dtype == BF16 else "fp8",
        "scale": scalar(0.3),
    }


@pytest.mark.parametrize("dtype", [BF16, FN, torch.uint8])
def test_concat_and_cache_mla(backend, dtype, monkeypatch, capsys):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    monkeypatch.setenv("FOVEAL_LOG", "1")
    keys = torch.randn(5, 576, dtype=BF16)  # the last two are padding
    call = write_call(keys, dtype)
    assert aiter.concat_and_cache_mla(**call) is None
    if dtype != BF16:
        keys = (keys.float() / scalar(0.3, "cpu")).to(FN if dtype == FN else aiter.dtypes.fp8)
    expected = raw(junk(6, 576, dtype=dtype))
    expected[[4, 0]] = raw(keys)[[0, 2]]
    assert_same_bytes(call["kv_cache"].view(6, 576), expected)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"foveal.append_kv: {backend.replace('hopper', 'portable')}")


BAD = {
    "kv_cache_dtype is 'fp8_e5m2'": lambda: {"kv_cache_dtype": "fp8_e5m2"},
    "kv_cache has dtype torch.bfloat16, but kv_cache_dtype is 'fp8'": lambda: {
        "kv_cache": junk(2, 3, 576, dtype=BF16)
    },
    "kv_cache has dtype torch.uint8, but kv_cache_dtype is 'auto'": lambda: {
        "kv_cache_dtype": "auto"
    },
    r"^kv_cache has shape \[2, 3, 512\]": lambda: {"kv_cache": junk(2, 3, 512)},
    "^scale is a NoneType": lambda: {"scale": None},
    "^scale has dtype torch.float64": lambda: {"scale": scalar(1).double()},
    "^k_pe is a NoneType": lambda: {"k_pe": None},
    r"^k_pe has shape \[3, 32\]": lambda: {"k_pe": junk(3, 32, dtype=BF16)},
    r"^slot_mapping has shape \[4\]": lambda: {"slot_mapping": torch.arange(4, device=DEVICE)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_write(message):
    call = write_call(spread(3, 576), torch.uint8) | BAD[message]()
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        aiter.concat_and_cache_mla(**call)
    assert (raw(call["kv_cache"]) == JUNK).all()


def test_dynamic_mxfp4_quant_follows_the_even_rule(backend, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    x = torch.tensor([[6.5, -1] * 16 + [7, 3] * 16] * 3, device=DEVICE)
    data, scales = fp4_utils.dynamic_mxfp4_quant(x)
    assert (data.dtype, scales.dtype) == (FP4, E8M0)
    assert raw(data).tolist() == [[0xA7] * 16 + [0x36] * 16] * 3
    assert raw(scales).tolist() == [[127, 128]] * 3
    values = fp4_utils.mxfp4_to_f32(data) * fp4_utils.e8m0_to_f32(scales).repeat_interleave(32, 1)
    assert_values(values, [[6, -1] * 16 + [8, 3] * 16] * 3)


def test_the_other_mxfp4_calls():
    x = torch.tensor([[6.5, -1] * 16 + [7, 3] * 4], device=DEVICE)  # the second block is short
    data, scales = triton_quant.dynamic_mxfp4_quant(x)
    assert (data.tolist(), scales.tolist()) == ([[0xA7] * 16 + [0x36] * 4], [[127, 128]])
    for function in aiter.per_1x32_f4_quant_hip, aiter.get_hip_quant(aiter.QuantType.per_1x32):
        data, scales = function(x)
        assert (data.dtype, scales.dtype) == (FP4, E8M0)
        assert (raw(data).tolist(), raw(scales).tolist()) == (
            [[0x95] * 16 + [0x36] * 4],
            [[128] * 2],
        )


def test_shuffled_scales():
    x = spread(70, 320).to(DEVICE)
    scales, shuffled = (fp4_utils.dynamic_mxfp4_quant(x, shuffle=s)[1] for s in (False, True))
    row, column = torch.arange(70)[:, None], torch.arange(10)
    at = row // 32 * 512 + column // 8 * 256
    at += column % 4 * 64 + row % 16 * 4 + column % 8 // 4 * 2 + row % 32 // 16
    assert shuffled.shape == (256, 16) and shuffled.dtype == E8M0
    assert torch.equal(raw(shuffled).flatten()[at], raw(scales))
    assert_same_bytes(fp4_utils.e8m0_shuffle(scales), shuffled)


@pytest.mark.parametrize("dtype", [BF16, FN])
def test_reshape_and_cache_flash(dtype):
    new, caches = torch.randn(2, 4, 2, 64).to(BF16), junk(2, 2, 3, 2, 64, dtype=dtype)
    slots, name = torch.tensor([4, -1, 0], device=DEVICE), "auto" if dtype == BF16 else "fp8"
    aiter.reshape_and_cache_flash(*new.to(DEVICE), *caches, slots, name, scalar(0.5), scalar(2))
    if dtype == FN:
        new = (new / torch.tensor([0.5, 2]).view(2, 1, 1, 1)).to(FN)
    expected = raw(junk(2, 6, 2, 64, dtype=dtype))
    expected[:, [4, 0]] = raw(new)[:, [0, 2]]
    assert_same_bytes(caches.flatten(1, 2), expected)
    with pytest.raises(TypeError, match=r"^value has dtype torch\.int64"):
        key = torch.zeros(3, 2, 64, device=DEVICE)
        aiter.reshape_and_cache_flash(key, key.long(), *caches, slots, name, scalar(1), scalar(1))


def written(function, x, dtype, *scales_shape):
    """The codes and scales of a call that fills them. The codes are strided."""
    out, scales = junk(*x.shape, 2, dtype=dtype)[..., 0], x.new_zeros(scales_shape)
    function(out, x, scales)
    return out, scales


QUANTISERS = {  # with the values that share a scale
    "dynamic": (1024, lambda x, to: written(aiter.dynamic_per_tensor_quant, x, to, 1)),
    "triton": (
        1024,
        lambda x, to: triton_quant.dynamic_per_tensor_quant_fp8_i8(
            junk(4, 256, dtype=to), x, scalar(0)
        ),
    ),
    "tensor": (1024, lambda x, to: aiter.per_tensor_quant(x, quant_dtype=to)),
    "tensor_hip": (1024, lambda x, to: aiter.per_tensor_quant_hip(x, quant_dtype=to)),
    "dynamic_rows": (256, lambda x, to: written(aiter.dynamic_per_token_scaled_quant, x, to, 4, 1)),
    "triton_rows": (
        256,
        lambda x, to: written(triton_quant.dynamic_per_token_quant_fp8_i8, x, to, 4),
    ),
    "rows": (256, lambda x, to: aiter.pertoken_quant(x, quant_dtype=to)),
    "rows_hip": (256, lambda x, to: aiter.per_token_quant_hip(x, quant_dtype=to)),
    "groups": (
        128,
        lambda x, to: aiter.get_hip_quant(aiter.QuantType.per_1x128)(x, quant_dtype=to),
    ),
    "blocks": (32, lambda x, to: aiter.per_1x32_mx_quant_hip(x, quant_dtype=to)),
}
LIMITS = {FN: 448, torch.float8_e4m3fnuz: 240, torch.int8: 127}


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("name", QUANTISERS)
def test_dynamic_quantisation(name, dtype):
    (size, function), x = QUANTISERS[name], torch.randn(4, 256)
    data, scales = function(x.to(DEVICE), dtype)
    groups = x.view(-1, size)
    true_scales = groups.abs().amax(1, True) / LIMITS[dtype]
    true = groups / true_scales
    assert data.shape == x.shape and data.dtype == dtype
    assert torch.equal(scales.cpu().reshape(-1, 1), true_scales)
    true = (true.round() if dtype == torch.int8 else true).to(dtype)
    assert torch.equal(data.cpu().float().reshape(-1, size), true.float())


@pytest.mark.parametrize("dtype", [FN, torch.int8])
@pytest.mark.parametrize("name", QUANTISERS)
def test_the_scale_of_zeros_can_hold_a_1(name, dtype):
    data, scales = QUANTISERS[name][1](torch.zeros(4, 256, device=DEVICE), dtype)
    assert not data.float().any()
    for scale in scales.unique():
        one = junk(1, dtype=dtype)
        aiter.static_per_tensor_quant(one, torch.ones(1, device=DEVICE), scale)
        assert one.float() * scale == 1


def test_given_scales_and_bounds():
    x, out = torch.tensor([[1.0, -3000, NAN]], device=DEVICE), junk(1, 3, dtype=FN)
    assert triton_quant.static_per_tensor_quant_fp8_i8(out, x, scalar(2)) is out
    assert_values(out.float(), [[0.5, -448, NAN]])
    aiter.dynamic_per_token_scaled_quant(out, x, scale := scalar(0), scale_ub=scalar(112))
    assert scale == 0.25
    assert_values(out.float(), [[4, -448, NAN]])
    data, scale = aiter.pertoken_quant(x, x_scale=scalar(0.5), scale_dtype=BF16, dtypeMax=3)
    assert (data.tolist(), scale.tolist(), scale.dtype) == ([[0, -3, 0]], [[500]], BF16)
    assert aiter.per_tensor_quant_hip(x, scalar(0.5))[0].tolist() == [[2, -128, 0]]


def test_transposed_group_scales_keep_their_shape():
    x = torch.randn(3, 256, device=DEVICE)
    scales, transposed = (aiter.per_group_quant_hip(x, transpose_scale=t)[1] for t in (False, True))
    assert transposed.shape == (3, 2) and torch.equal(transposed.view(2, 3), scales.T)


BAD_QUANTISATION = {
    "^scaling_mode is 'floor'": lambda x: fp4_utils.dynamic_mxfp4_quant(x, "floor"),
    r"^x has shape \[2, 31\]": lambda x: fp4_utils.dynamic_mxfp4_quant(x[:, 1:]),
    "^out has dtype torch.float32": lambda x: aiter.dynamic_per_tensor_quant(x, x, scalar(0)),
    r"^scale has shape \[2, 32\]": lambda x: aiter.static_per_tensor_quant(x.to(FN), x, x),
    r"^scales has shape \[1\]": lambda x: written(aiter.dynamic_per_token_scaled_quant, x, FN, 1),
    "^quant_dtype is torch.bfloat16": lambda x: aiter.pertoken_quant(x, quant_dtype=BF16),
    "^x has shape .* groups of 128": aiter.per_group_quant_hip,
    "^scale_type is torch.float8_e8m0fnu": lambda x: aiter.per_group_quant_hip(x, scale_type=E8M0),
    "^qType is .*per_128x128": lambda x: aiter.get_hip_quant(aiter.QuantType.per_128x128),
}


@pytest.mark.parametrize("message", BAD_QUANTISATION)
def test_bad_quantisation(message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        BAD_QUANTISATION[message](torch.ones(2, 32, device=DEVICE))


def test_unpacking():
    values = fp4_utils.mxfp4_to_f32(octets([0x10, 0x32, 0x54, 0x76, 0x98, 0xFE]))
    assert_values(values, [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -4, -6])
    scales = fp4_utils.e8m0_to_f32(octets([0, 1, 127, 254, 255]))
    assert_values(scales, [2.0**-127, 2.0**-126, 1, 2.0**127, NAN])
    assert values.dtype == scales.dtype == torch.float32
    for function in (fp4_utils.mxfp4_to_f32, fp4_utils.e8m0_to_f32):
        with pytest.raises(TypeError, match=r"has dtype torch\.float32"):
            function(scales)
