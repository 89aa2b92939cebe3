"""The AITER drop-in's cache write and MXFP4 helpers."""

import pytest
import torch
from cache_bytes import (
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
from machine import DEVICE
from plain_attention import parameters_of

from foveal.compat import aiter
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
    assert line.startswith(f"foveal.append_kv: {backend}")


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


@pytest.mark.parametrize("option", [{"shuffle": True}, {"scaling_mode": "floor"}], ids=str)
def test_dynamic_mxfp4_quant_refuses_other_layouts_and_rules(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        fp4_utils.dynamic_mxfp4_quant(torch.ones(2, 32), **option)


def test_unpacking():
    values = fp4_utils.mxfp4_to_f32(octets([0x10, 0x32, 0x54, 0x76, 0x98, 0xFE]))
    assert_values(values, [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -4, -6])
    scales = fp4_utils.e8m0_to_f32(octets([0, 1, 127, 254, 255]))
    assert_values(scales, [2.0**-127, 2.0**-126, 1, 2.0**127, NAN])
    assert values.dtype == scales.dtype == torch.float32
    for function in (fp4_utils.mxfp4_to_f32, fp4_utils.e8m0_to_f32):
        with pytest.raises(TypeError, match=r"has dtype torch\.float32"):
            function(scales)
