"""Flash attention builds for every target, within its shared memory and without heavy spills."""

import itertools

import pytest
import torch
from support.binaries import (
    PLACES,
    TARGETS,
    assert_no_barrier_for_some_warps,
    assert_no_idle_barrier,
    assert_query_stays_in_registers,
    build,
    compile_cases,
    sass,
)
from support.flash_problems import fixed_config, random_problem
from support.flash_variants import (
    DENSE,
    FLUSHED,
    FP8,
    FP32,
    MLA,
    SMALL,
    TALL,
    VARIANTS,
    WIDE,
    Variant,
    in_short_loop,
)
from support.mla_variants import BF16, FN
from support.ops import record_of

import foveal
from foveal.backends.common.softmax import FLUSH_INTERVAL
from foveal.ops.flash import FLASH_ATTENTION

compiles = pytest.mark.compiles


def small(variant, keys=5):
    return random_problem(variant, [(5, keys)] * 2, device="cpu")


def tiles_of(variant, arch):
    return small(variant).program("portable", TARGETS[arch]).tiles()


def build_attention(variant, backend, arch, keys=5):
    record = small(variant, keys).record()
    with fixed_config(variant):
        return build(FLASH_ATTENTION, record, backend, arch, variant)[-1]


def one_for_each_config(arch):
    """Map each tile config to its widest variant, which takes the most shared memory."""
    by_width = sorted(VARIANTS[::-1], key=lambda x: (x.size + x.v_size) * x.dtype.itemsize)
    return {tiles_of(variant, arch): variant for variant in by_width}


def cases():
    usual = {("portable", arch): one_for_each_config(arch).values() for arch in TARGETS}
    usual["hopper", "sm_90"] = [MLA, DENSE, WIDE, FP8, TALL, *in_short_loop([MLA, SMALL])]
    smoke = {place: [MLA] for place in PLACES if "sm_90" in place}
    yield from compile_cases(PLACES, VARIANTS, usual, smoke)
    yield from compile_cases([("hopper", "sm_90")], in_short_loop(VARIANTS), usual)


@compiles
@pytest.mark.parametrize(("variant", "backend", "arch"), list(cases()))
def test_attention(variant, backend, arch):
    binary = build_attention(variant, backend, arch)
    if backend == "hopper":
        assert_no_idle_barrier(binary)
        assert_no_barrier_for_some_warps(binary)
        assert_query_stays_in_registers(binary)


@compiles
@pytest.mark.parametrize(
    "variant", [pytest.param(x, marks=[pytest.mark.matrix] * (x != MLA)) for x in FLUSHED], ids=str
)
def test_portable_with_an_accumulator_flush(variant):
    binary = build_attention(variant, "portable", "sm_90", FLUSH_INTERVAL.value + 1)
    assert binary is not build_attention(variant, "portable", "sm_90") or variant.dtype == FP32


@compiles
@pytest.mark.parametrize(
    ("variant", "backend", "copy", "product"),
    [
        (MLA, "portable", "LDGSTS.E.BYPASS.128", "HGMMA"),
        (MLA, "hopper", "UTMALDG", "HGMMA"),
        (FP8, "hopper", "UTMALDG", "QGMMA"),
    ],
    ids=str,
)
def test_wide_copies_and_tensor_cores(variant, backend, copy, product):
    code = sass(build_attention(variant, backend, "sm_90"), "-sass")
    assert copy in code and product in code and (" HMMA" in code) == (product == "QGMMA")
    assert code.count("WARPGROUP.ARRIVE") < code.count("GMMA."), "ptxas has serialised the wgmmas"


@pytest.mark.parametrize("arch", TARGETS)
def test_the_table_has_every_tile_config(arch):
    kinds = (BF16, ""), (BF16, "dropout"), (BF16, "softcap"), (FN, ""), (FP32, "")
    sizes = 8, 128, 136, 192, 256
    found = {
        tiles_of(Variant(size, v_size, dtype, features=features, halved=halved), arch)
        for (dtype, features), size, v_size, halved in itertools.product(
            kinds, sizes, sizes, (False, True)
        )
    }
    found |= {tiles_of(Variant(512, 512), arch)}
    assert found == set(one_for_each_config(arch))


def launch_for(requests, tokens, arch):
    """Return the tiles and the launch that the heuristics choose for 16 heads of 192/128."""
    q, v = (torch.empty(n, dtype=BF16).expand(requests, tokens, 16, n) for n in (192, 128))
    record = record_of(lambda: foveal.flash_attention(q, q, v))
    program = FLASH_ATTENTION.program(record, "portable", TARGETS[arch])
    return program.tiles(), program.launches[-1]


def test_gfx942_has_the_published_tuning():
    tiles, launch = launch_for(1, 8192, "gfx942")
    assert tiles.startswith("128 rows x 64 keys")
    assert launch.options == {"num_warps": 4, "num_stages": 2, "waves_per_eu": 1}


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
@pytest.mark.parametrize(("requests", "tokens"), [(1, 1280), (500, 64)])
def test_short_prompts_get_lower_blocks(arch, requests, tokens):
    tiles, launch = launch_for(requests, tokens, arch)
    assert tiles.startswith("64 rows") and launch.ctas >= TARGETS[arch].num_sms
    assert launch_for(1, 8192, arch)[0].startswith("128 rows")


@pytest.mark.parametrize(
    ("shape", "window", "is_short", "ctas"),
    [
        ((32, 512, 16, 128), None, True, 132),
        ((32, 513, 16, 128), None, False, 132),
        ((1, 2**17, 16, 128), (256, 0), True, 132),
        ((1, 2**17, 16, 128), (257, 0), False, 132),
        ((1, 2048, 8, 64), None, False, 128),
        ((1, FLUSH_INTERVAL.value, 8, 64), None, True, 264),
        ((1, FLUSH_INTERVAL.value + 1, 8, 64), None, False, 132),
        ((1, 2**17, 8, 64), (4096, 0), True, 264),
    ],
    ids=str,
)
def test_which_calls_take_the_short_loop(shape, window, is_short, ctas):
    q = torch.empty(shape[-1], dtype=BF16).expand(shape)
    record = record_of(lambda: foveal.flash_attention(q, q, q, window=window))
    launch = FLASH_ATTENTION.program(record, "hopper", TARGETS["sm_90"]).launches[-1]
    assert (launch.arguments[-1].is_short.value, launch.ctas) == (is_short, ctas)


def test_a_ragged_batch_that_might_need_a_flush_takes_the_long_loop():
    """Its mean is short, but the host cannot know that no request has all the keys."""
    q = torch.empty(128, dtype=BF16).expand(FLUSH_INTERVAL.value + 1, 16, 128)
    starts = torch.zeros(1000, dtype=torch.int32)
    batch = foveal.Batch.ragged(starts, q_indptr=starts)
    record = record_of(lambda: foveal.flash_attention(q, q, q, batch))
    launch = FLASH_ATTENTION.program(record, "hopper", TARGETS["sm_90"]).launches[-1]
    assert not launch.arguments[-1].is_short.value


def test_an_expanded_fp8_prefix_is_widened_once():
    q, v = (torch.empty(n, 512, 2, 128, dtype=FN).expand(64, -1, -1, -1) for n in (64, 1))
    q, v = (foveal.Quantized(x, torch.ones(1)) for x in (q, v))
    record = record_of(lambda: foveal.flash_attention(q, v, v))
    program = FLASH_ATTENTION.program(record, "hopper", TARGETS["sm_90"])
    assert program.scratch_bytes <= 2 * v.data[0].numel() + 128
