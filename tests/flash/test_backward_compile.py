"""The backward pass builds for every target, within its shared memory and without heavy spills."""

import itertools
import re
from unittest import mock

import pytest
import torch
from support.binaries import TARGETS, assert_no_idle_barrier, build, sass
from support.flash_backward_problems import (
    DENSE,
    FP32,
    MLA,
    ON_HOPPER,
    SHARED,
    VARIANTS,
    Problem,
    Variant,
    fixed_head_splits,
    hopper_at_any_length,
)
from support.machine import IS_TRITON_3_6
from support.mla_variants import BF16

import foveal
from foveal.backends.hopper.warp_barriers import STATIC_BYTES
from foveal.backends.portable import flash_backward
from foveal.backends.portable.flash_backward import arguments
from foveal.ops.flash import FLASH_ATTENTION_BACKWARD

compiles = pytest.mark.compiles
# Its slices are padded to 384 columns, which only the smallest tiles have room for.
WIDEST = Variant(256, 256, rope=120)
LOPSIDED = Variant(256, 256, rope=8)


def backward_record(given):
    """Return the record that the backward op gets. That op does not run."""
    with mock.patch.object(FLASH_ATTENTION_BACKWARD, "_run") as run, torch.enable_grad():
        found = foveal.flash_attention(**given)
        found = found if isinstance(found, tuple) else (found,)
        torch.autograd.grad(found, given["q"], list(map(torch.empty_like, found)))
    return run.call_args.args[0]


def small(variant):
    return backward_record(Problem(variant, [(5, 5)] * 2).arguments("cpu"))


def config_of(variant, arch):
    forward = FLASH_ATTENTION_BACKWARD.describe(small(variant)).forward
    return flash_backward.choose(forward, TARGETS[arch])


def build_backward(variant, arch, backend="portable"):
    """Build all but the prepare kernel, which the forward pass's tests cover."""
    record = small(variant)
    without_prepare = mock.patch.object(arguments, "prepare_launches", return_value=())
    with fixed_head_splits(variant), without_prepare:
        return build(FLASH_ATTENTION_BACKWARD, record, backend, arch, variant)


def one_for_each_config(arch):
    """Map each tile config to its widest variant, which takes the most shared memory."""
    by_width = sorted([WIDEST, *VARIANTS], key=lambda x: x.size + x.v_size)
    return {config_of(variant, arch): variant for variant in by_width}


def cases():
    for arch in TARGETS:
        has_own_configs = arch in ("sm_89", "sm_90", "gfx942")
        usual = [*one_for_each_config(arch).values()] if has_own_configs else [DENSE]
        for variant in [WIDEST, LOPSIDED, *VARIANTS]:
            is_smoke = (variant, arch) == (SHARED, "sm_90")  # it has the small kernels too
            marks = (
                [pytest.mark.smoke] if is_smoke else [pytest.mark.matrix] * (variant not in usual)
            )
            yield pytest.param(variant, arch, marks=marks, id=f"{arch}-{variant}")


@compiles
@pytest.mark.parametrize(("variant", "arch"), list(cases()))
def test_backward(variant, arch):
    names = {binary.name for binary in build_backward(variant, arch)}
    assert {"query_gradients_kernel", "key_gradients_kernel"} <= names


def main_loop(code):
    """Return the instructions of the shortest loop that has a wgmma."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", code)]
    jumps = ((re.search(r"BRA.*0x(\w+)", text), at) for at, text in lines)
    spans = ((int(jump[1], 16), at) for jump, at in jumps if jump)
    loops = (" ".join(text for at, text in lines if first <= at <= last) for first, last in spans)
    return min((loop for loop in loops if "HGMMA" in loop), key=len)


@compiles
@pytest.mark.parametrize("variant", [DENSE, MLA], ids=str)
def test_the_loops_take_the_fast_paths_on_sm_90(variant):
    queries, keys = (x for x in build_backward(variant, "sm_90") if "gradients" in x.name)
    for binary, config in zip((queries, keys), config_of(variant, "sm_90"), strict=False):
        loop = main_loop(sass(binary, "-sass"))
        assert "LDGSTS.E.BYPASS.128" in loop and " HMMA" not in loop
        assert loop.count("WARPGROUP.ARRIVE") < loop.count("HGMMA"), "wgmmas are serialised"
        if IS_TRITON_3_6:
            assert not re.search(r"\b(LDL|STL|LDG)\b", loop)
            assert loop.count("MUFU.EX2") == config.block_n // 2, "P is computed twice"


@compiles
@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(x, marks=pytest.mark.smoke if x == DENSE else pytest.mark.matrix)
        for x in ON_HOPPER
    ],
    ids=str,
)
def test_hopper_keeps_a_matmul_in_flight(variant):
    with hopper_at_any_length():
        binary = build_backward(variant, "sm_90", "hopper")[1]
    assert binary.name == "flash_backward_kernel"
    assert binary.metadata.shared + STATIC_BYTES <= TARGETS["sm_90"].shared_bytes
    loop = main_loop(sass(binary, "-sass"))
    assert re.findall(r"DEPBAR.LE gsb0, 0x(\d)", loop) == ["1", "1", "1", "0"]
    assert loop.count("BAR.SYNC") == 1 and not re.search(r"\b(STL|LDG)\b", loop)
    assert "LDL" not in loop or variant.head_splits > 1  # whose float32 stores take more registers
    assert_no_idle_barrier(binary)


@pytest.mark.parametrize("arch", TARGETS)
def test_the_table_has_every_config(arch):
    kinds = [(BF16, ""), (BF16, "dropout"), (FP32, "")]
    shapes = [(8, 8, 0), (128, 128, 0), (192, 128, 0), (64, 256, 0), (256, 256, 0), (256, 8, 120)]
    found = {
        config_of(Variant(size, v_size, dtype, features, rope), arch)
        for (dtype, features), (size, v_size, rope) in itertools.product(kinds, shapes)
    }
    assert found == set(one_for_each_config(arch))
    assert all(configs.queries.block_m % configs.keys.block_n == 0 for configs in found)


def program_for(tokens, kv_heads, backend="portable", **options):
    """Return the program for one request with 32 heads of 128, on sm_90."""
    q, k = (torch.empty(1, tokens, n, 128, dtype=BF16, device="meta") for n in (32, kv_heads))
    record = backward_record({"q": q.requires_grad_(), "k": k, "v": k, **options})
    return FLASH_ATTENTION_BACKWARD.program(record, backend, TARGETS["sm_90"])


@pytest.mark.parametrize(("kv_heads", "shares"), [(32, 1), (8, 2), (1, 16)])
def test_few_kv_heads_still_fill_the_device(kv_heads, shares):
    launches = program_for(4096, kv_heads).launches
    assert launches[1].ctas == 4096 // 128 * kv_heads * shares
    assert len(launches) == (2 if shares == 1 else 4)


@pytest.mark.parametrize(("group", "splits"), [(8, 4), (7, 1), (71, 1)])
def test_long_work_tiles_are_split_only_for_bounded_scratch(group, splits):
    assert arguments._head_splits(512, group, 2 * 132, 8 * 132) == splits


def test_long_requests_need_no_partial_sums():
    assert program_for(160_000, 1).scratch_bytes <= 2 * 4 * 32 * (160_000 + 128)


@pytest.mark.parametrize(
    ("tokens", "options", "is_own"),
    [(256, {}, True), (255, {}, False), (4096, {"softcap": 30.0}, False)],
    ids=str,
)
def test_hopper_takes_long_and_plain_requests(tokens, options, is_own):
    program = program_for(tokens, 32, "hopper", **options)
    names = {launch.kernel.__name__ for launch in program.launches}
    assert ("flash_backward_kernel" in names) == is_own
    assert program.scratch_bytes <= (tokens + 64) * 32 * (9 + 4 * 128 * is_own)


@pytest.mark.parametrize("kv_heads", [32, 8, 1])
def test_hopper_s_scratch_grows_no_faster_than_the_length(kv_heads):
    short, long = (program_for(n, kv_heads, "hopper").scratch_bytes for n in (4096, 32768))
    assert long <= 8 * short
