import pytest
import torch
from support.cache_bytes import (
    BF16,
    FN,
    FNUZ,
    FP16,
    JUNK,
    junk,
    junk_cache,
    raw,
    scalar,
    tensors_of,
)
from support.machine import DEVICE
from support.tensors import ones

import foveal


def rotation(**changes):
    positions = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    return {"cos": ones(9, 32), "sin": ones(9, 32), "positions": positions} | changes


def apart(format, rope):
    return {"kv": junk_cache(format, 4, 3, width=512), "kv_rope": rope}


def mxfp4(scale):
    return {"kv": foveal.Quantized(junk(4, 3, 288), scale, "mxfp4")}


def without_rope():
    return {"kv": junk_cache("bf16", 4, 3, width=512), "new": ones(2, 512)}


BAD = {
    "kv has dtype torch.float32": lambda: {"kv": junk(4, 3, 576, dtype=torch.float32)},
    "kv has dtype torch.uint8, which names no format": lambda: {"kv": junk(4, 3, 656)},
    "kv has dtype torch.float8_e4m3fn but no scale": lambda: {"kv": junk(4, 3, 576, dtype=FN)},
    "kv.format is 'int3'": lambda: {"kv": foveal.Quantized(junk(4, 3, 288), None, "int3")},
    r"kv has shape \[4, 3, 512\]": lambda: {"kv": junk_cache("bf16", 4, 3, width=512)},
    r"kv has shape \[4, 3, 2, 576\]": lambda: {"kv": junk_cache("bf16", 4, 3, 2)},
    r"kv has shape \[4, 3, 576\], expected \[capacity, 2, 576\]": lambda: {"new": ones(2, 2, 576)},
    r"kv has strides \(1, 12\)": lambda: {"kv": junk(576, 12, dtype=BF16).T},
    "kv has .* may overlap": lambda: {"kv": junk(1, 3, 576, dtype=BF16).expand(4, 3, 576)},
    r"kv.data has shape \[4, 3, 576\], but an fp8_ds_mla": lambda: {
        "kv": foveal.Quantized(junk(4, 3, 576), None, "fp8_ds_mla")
    },
    r"kv.scale has shape \[4, 3, 16\]": lambda: mxfp4(junk(4, 3, 16)),
    r"kv.scale has shape \[11, 24\]": lambda: mxfp4(junk(11, 24)),
    "kv.scale has dtype torch.float32": lambda: mxfp4(scalar(1)),
    "kv.scale has .* may overlap": lambda: mxfp4(junk(1, 18).expand(12, 18)),
    r"kv.scale has shape \[4, 3, 16\]; pass \[4, 3, 18\]": lambda: apart("mxfp4", junk(4, 3, 32)),
    "kv_rope has dtype torch.float16": lambda: apart("bf16", junk(4, 3, 64, dtype=FP16)),
    "kv_rope has dtype torch.float8_e4m3fnuz": lambda: apart("fp8", junk(4, 3, 64, dtype=FNUZ)),
    r"kv_rope has shape \[4, 3, 64\], expected \[4, 3, 32\]": lambda: apart(
        "mxfp4", junk(4, 3, 64)
    ),
    "kv_rope is a Quantized": lambda: apart("fp8", junk_cache("fp8", 4, 3, width=64)),
    "kv_rope is given, but an fp8_ds_mla": lambda: apart("fp8_ds_mla", junk(4, 3, 128)),
    "kv_rope is given, but the 512 columns": lambda: (
        without_rope() | {"kv_rope": junk(4, 3, 64, dtype=BF16)}
    ),
    "new is a NoneType": lambda: {"new": None},
    "new is on meta": lambda: {"new": ones(2, 576).to("meta")},
    "new has dtype torch.float64": lambda: {"new": ones(2, 576, dtype=torch.float64)},
    r"new has shape \[576\]": lambda: {"new": ones(576)},
    r"new has strides \(1, 2\)": lambda: {"new": ones(576, 2).T},
    "new has 384 columns": lambda: {"new": ones(2, 384)},
    "new has 576 columns beside new_rope": lambda: {"new_rope": ones(2, 64)},
    "new has keys of 320 values": lambda: {
        "kv": junk_cache("fp8_ds_mla", 4, 3),
        "new": ones(2, 320),
    },
    r"new_rope has shape \[2, 32\]": lambda: {"new": ones(2, 512), "new_rope": ones(2, 32)},
    "slots is a list": lambda: {"slots": [0, 1]},
    "slots has dtype torch.int16": lambda: {"slots": ones(2, dtype=torch.int16)},
    r"slots has shape \[3\]": lambda: {"slots": ones(3, dtype=torch.int32)},
    "sin is None": lambda: rotation(sin=None),
    "positions is None": lambda: rotation(positions=None),
    "cos is None": lambda: rotation(cos=None, sin=None),
    r"cos has shape \[9, 64\]": lambda: rotation(cos=ones(9, 64)),
    r"sin has shape \[8, 32\]": lambda: rotation(sin=ones(8, 32)),
    "positions has dtype torch.bfloat16": lambda: rotation(positions=ones(2)),
    r"positions has shape \[1\]": lambda: rotation(positions=ones(1, dtype=torch.int32)),
    "cos is given, but the 512 columns": lambda: without_rope() | rotation(),
    "interleaved is False, but nothing is rotated": lambda: {"interleaved": False},
    "interleaved is a str": lambda: rotation(interleaved="no"),
    "scale_rule is 'ceil', which bf16 does not have": lambda: {"scale_rule": "ceil"},
    "scale_rule is 'even', which fp8_ds_mla": lambda: {
        "kv": junk_cache("fp8_ds_mla", 4, 3),
        "scale_rule": "even",
    },
    "scale_rule is a list": lambda: {"scale_rule": ["ceil"]},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    slots = torch.arange(2, device=DEVICE)
    foveal.append_kv(junk_cache("bf16", 4, 3), ones(2, 576), slots)  # must not vouch for the next
    call = {"kv": junk_cache("bf16", 4, 3), "new": ones(2, 576), "slots": slots} | BAD[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.append_kv(**call)
    assert (raw(tensors_of(call["kv"])[0]) == JUNK).all()
