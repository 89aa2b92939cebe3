import gc
import runpy
import weakref
from dataclasses import replace

import pytest
import torch
from support import mha_calls
from support.cache_bytes import scalar
from support.machine import DEVICE, HAS_GPU, ROOT
from support.mla_problems import (
    BOUNDS,
    assert_close,
    assert_lse_close,
    assert_rows_close,
    index,
    offsets,
    random_problem,
)
from support.mla_variants import BF16, FN, FP16, Variant
from support.plain_attention import Recorded, attend, on_each_backend, parameters_of
from support.wild import assert_reported

import foveal
from foveal.compat import aiter

SIGNATURES = {
    aiter.mla.mla_decode_fwd: """q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens
        max_seqlen_q page_size=1 nhead_kv=1 sm_scale=None logit_cap=0.0 num_kv_splits=None
        num_kv_splits_indptr=None work_meta_data=None work_indptr=None work_info_set=None
        reduce_indptr=None reduce_final_map=None reduce_partial_map=None q_scale=None kv_scale=None
        intra_batch_mode=False return_logits=False return_lse=False g_kv_indptr=None cp_world_size=1
        cp_rank=0 causal=True""",
    aiter.mla.mla_prefill_fwd: """q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens
        max_seqlen_q sm_scale=None logit_cap=0.0 num_kv_splits=None""",
    aiter.get_mla_metadata_info_v1: """batch_size max_seqlen_qo num_head_qo q_dtype kv_dtype
        is_sparse fast_mode=True num_kv_splits=32 intra_batch_mode=False max_split_per_batch=-1""",
    aiter.get_mla_metadata_v1: """seqlens_qo_indptr seqlens_kv_indptr kv_last_page_lens
        num_heads_per_head_k num_heads_k is_causal work_metadata_ptrs work_info_set work_indptr
        reduce_indptr reduce_final_map reduce_partial_map page_size=1 kv_granularity=16
        max_seqlen_qo=-1 uni_seqlen_qo=-1 fast_mode=True topk=-1 max_split_per_batch=-1
        intra_batch_mode=False is_cp_round_robin=False mla_version=0 dtype_q_nope=None
        dtype_q_rope=None dtype_kv_nope=None dtype_kv_rope=None dtype_q=None dtype_kv=None""",
    aiter.dynamic_per_tensor_quant: "out input scale",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature(function):
    assert parameters_of(function) == SIGNATURES[function].split()


ALL_FP8 = Variant("indexed", 1, FN, q_indptr=True)
DRAFTS = Variant("indexed", 16, cache=BF16, q_indptr=True, heads=4, tokens=3)
GROUPED = Variant("indexed", 4, FP16, FP16, q_indptr=True, heads=6, tokens=2, kv_heads=2, rank=256)
LENGTHS = [150, 0, 1]  # with several tokens, the last request may have fewer keys than tokens


def prefill_call(problem, arguments):
    (q, kv, batch, *_), variant = arguments, problem.variant
    qo_indptr, kv_indptr, _, kv_indices, last_page_lens = batch._indices
    shape, dtype = (*problem.q.shape[:2], variant.rank), FP16 if variant.query == FP16 else BF16
    return {
        "q": q.data,
        "kv_buffer": kv.data if variant.kv_heads > 1 else kv.data.unsqueeze(2),
        "o": torch.full(shape, 7, dtype=dtype, device=DEVICE),
        "qo_indptr": qo_indptr,
        "kv_indptr": kv_indptr,
        "kv_indices": kv_indices,
        # For pages of one token, some callers pass whole lengths here.
        "kv_last_page_lens": kv_indptr.diff() if last_page_lens is None else last_page_lens,
        "max_seqlen_q": variant.tokens,
    }


def decode_call(problem):
    arguments = problem.lay_out()
    return prefill_call(problem, arguments) | {
        "page_size": problem.variant.page_size,
        "nhead_kv": problem.variant.kv_heads,
        # Engines pass scales with 16-bit tensors too, and AITER does not apply them.
        "q_scale": getattr(arguments.q, "scale", scalar(123.0)),
        "kv_scale": getattr(arguments.kv, "scale", scalar(123.0)),
    }


@on_each_backend
@pytest.mark.parametrize("variant", [ALL_FP8, DRAFTS, GROUPED], ids=str)
def test_decode(backend, variant, monkeypatch, capsys):
    monkeypatch.setenv("FOVEAL_LOG", "1")
    problem = replace(random_problem(LENGTHS, variant), softmax_scale=variant.width**-0.5)
    call = decode_call(problem)
    out, lse = aiter.mla.mla_decode_fwd(**call, return_lse=True)
    assert out is call["o"]
    assert_close((out, lse), problem.expected())
    (line,) = capsys.readouterr().err.splitlines()
    assert f"mla_decode: {backend}" in line


@on_each_backend
def test_decode_follows_its_scales_and_not_its_hints():
    problem = replace(random_problem([70], ALL_FP8), q_scale=0.2, kv_scale=0.5, softmax_scale=0.07)
    hints = {"num_kv_splits": 3, "work_indptr": index([-1]), "intra_batch_mode": True}
    out, lse = aiter.mla.mla_decode_fwd(**decode_call(problem), **hints, sm_scale=0.07)
    assert lse is None
    assert_rows_close(out, problem.expected()[0])


@on_each_backend
def test_decode_without_the_causal_mask():
    problem = random_problem([20, 0, 1], DRAFTS._replace(mask="none"))
    result = aiter.mla.mla_decode_fwd(**decode_call(problem), causal=False, return_lse=True)
    assert_close(result, problem.expected())


@on_each_backend
@pytest.mark.parametrize(("variant", "scale"), [(DRAFTS, None), (GROUPED, 0.07)], ids=str)
def test_prefill(variant, scale):
    problem = random_problem([9, 70, 0, 5], variant, tokens=[9, 2, 0, 1])
    problem.softmax_scale = scale or variant.width**-0.5
    call = prefill_call(problem, problem.lay_out()) | {"max_seqlen_q": 9}
    out, lse = aiter.mla.mla_prefill_fwd(**call, sm_scale=scale, num_kv_splits=4)
    assert out is call["o"] and lse.shape == (12, 1, variant.heads, 1)
    assert_close((out, lse[:, 0, :, 0]), problem.expected())


def cache(*shape, dtype=FN):
    return {"kv_buffer": torch.empty(shape, dtype=dtype, device=DEVICE)}


BAD = {
    "^sm_scale is nan": {"sm_scale": float("nan")},
    "^causal is a NoneType": {"causal": None},
    "^qo_indptr has dtype torch.float32.*pass qo_indptr.to": {"qo_indptr": torch.arange(2.0)},
    "^kv_scale is a float": {"kv_scale": 1.0},
    "^q_scale has shape": {
        "q": torch.empty(1, 16, 576, dtype=FN, device=DEVICE),
        "q_scale": torch.ones(16, device=DEVICE),
    },
    "^logit_cap is 30": {"logit_cap": 30.0},
    "^g_kv_indptr is a NoneType": {"cp_world_size": 2, "max_seqlen_q": 2},
    "^cp_rank is 2": {"cp_world_size": 2, "cp_rank": 2},
    "^kv_buffer has shape .* page_size is 16": {"page_size": 16},
    "^kv_buffer has shape .* nhead_kv is 2": {"nhead_kv": 2},
    "^kv_buffer has shape .* nhead_kv is 1": cache(9, 1, 2, 576),
    "^kv_buffer has 3 KV heads": cache(9, 1, 3, 576, dtype=BF16) | {"nhead_kv": 3},
    "^kv_buffer has shape .* as wide as q, viewed that way$": cache(9, 1, 1, 512),
    "^kv_buffer has dtype torch.uint8": cache(9, 2, 1, 656, dtype=torch.uint8),
    "^kv_buffer has dtype torch.float32": cache(9, 1, 1, 576, dtype=torch.float32),
    "^kv_buffer is a NoneType": {"kv_buffer": None},
    "^kv_scale is None": {"kv_scale": None},
    "^q_scale is None": {"q_scale": None},
    r"^o has shape \[1, 16, 256\], expected \[1, 16, 512\]": {
        "o": torch.full((1, 16, 256), 7, dtype=BF16, device=DEVICE)
    },
}


@pytest.mark.parametrize("message", BAD)
def test_decode_refuses(message):
    call = decode_call(random_problem([5], ALL_FP8)) | BAD[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        aiter.mla.mla_decode_fwd(**call)
    assert (call["o"] == 7).all()


BAD_PREFILL = {
    "^logit_cap is 30": {"logit_cap": 30.0},
    "^kv_buffer has dtype .* takes no scale": cache(9, 16, 1, 576),
    "^kv_buffer has shape": cache(9, 16, 576, dtype=BF16),
    "^kv_last_page_lens is None": {"kv_last_page_lens": None},
}


@pytest.mark.parametrize("message", BAD_PREFILL)
def test_prefill_refuses(message):
    problem = random_problem([5], DRAFTS)
    call = prefill_call(problem, problem.lay_out()) | BAD_PREFILL[message]
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        aiter.mla.mla_prefill_fwd(**call)
    assert (call["o"] == 7).all()


def plan(**options):
    """For 4 tokens, and 8 heads on each of 2 KV heads."""
    sizes = aiter.get_mla_metadata_info_v1(1, 4, 16, BF16, BF16, is_sparse=False)
    buffers = [torch.empty(shape, dtype=dtype) for shape, dtype in sizes]
    indices = [index([0, 4])] * 3
    aiter.get_mla_metadata_v1(*indices, 8, 2, True, *buffers, max_seqlen_qo=4, **options)
    return buffers


def test_planner_takes_several_tokens_and_kv_heads():
    buffers = plan(uni_seqlen_qo=4)
    assert [x.ndim for x in buffers] == [1, 1, 2, 1, 2, 1] and buffers[0].dtype == torch.uint64


@pytest.mark.parametrize(
    "option",
    [{"mla_version": x} for x in (None, 0, aiter.MlaVersion.V32)] + [{"is_cp_round_robin": True}],
    ids=str,
)
def test_planner_takes_what_decode_computes(option):
    assert len(plan(**option)) == 6


@pytest.mark.parametrize("option", [{"topk": 2048}, {"mla_version": aiter.MlaVersion.V40}], ids=str)
def test_planner_refuses_what_decode_would_get_wrong(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        plan(**option)


def test_sparse_sizes_are_the_dense_ones():
    sparse, dense = (aiter.get_mla_metadata_info_v1(1, 1, 16, FN, FN, x) for x in (True, False))
    assert sparse == dense


@pytest.mark.parametrize(("given", "splits"), [(None, 1), (4, 4)])
def test_meta_param(given, splits):
    found, indptr = aiter.mla.get_meta_param(given, 2, 900, 16, 1, FN)
    assert (found, indptr.tolist()) == (splits, [0, splits, 2 * splits])
    assert indptr.dtype == torch.int32 and indptr.device.type == torch.device(DEVICE).type
    with pytest.raises(ValueError, match="num_kv_splits is 0"):
        aiter.mla.get_meta_param(0, 2, 900, 16, 1, FN)


def test_logits_are_one_split():
    call = decode_call(random_problem([5, 3], ALL_FP8))
    logits, _ = aiter.mla.mla_decode_fwd(**call, return_logits=True)
    assert logits.dtype == torch.float32 and torch.equal(logits, call["o"].float()[:, None])


@on_each_backend
def test_decode_over_records():
    records = foveal.quantize(torch.randn(9, 1, 576, device=DEVICE), "fp8_ds_mla")
    call = decode_call(random_problem([9], DRAFTS._replace(page_size=1, tokens=1)))
    call |= {"kv_buffer": records.data.view(9, 656), "kv_indices": index([*range(9)])}
    out, _ = aiter.mla.mla_decode_fwd(**call | {"kv_indptr": index([0, 9])})
    keys = foveal.dequantize(records, dtype=torch.float32)[:, 0].double()
    assert_rows_close(out, (call["q"].double() @ keys.T / 24).softmax(-1) @ keys[:, :512])


@on_each_backend
@pytest.mark.parametrize("tokens", [[1, 1, 1], [4, 2, 3]])
def test_the_ranks_of_context_parallelism_merge_to_the_whole(tokens):
    lengths, ranks, states = [23, 2, 4], 3, []
    q, keys = torch.randn(sum(tokens), 4, 576).to(BF16), torch.randn(29, 1, 576).to(BF16)
    for rank in range(ranks):
        own = [part[rank::ranks] for part in torch.arange(29).split(lengths)]
        states.append(aiter.mla.mla_decode_fwd(
            q.to(DEVICE), keys[:, None].to(DEVICE), q.new_empty(len(q), 4, 512, device=DEVICE),
            index(offsets(tokens)), index(offsets(map(len, own))), index(torch.cat(own).tolist()),
            None, max(tokens), return_lse=True, g_kv_indptr=index(offsets(lengths)),
            cp_world_size=ranks, cp_rank=rank,
        ))  # fmt: skip
    outs, lses = (torch.stack(parts).cpu().double() for parts in zip(*states, strict=True))
    pairs = zip(q.split(tokens), keys.split(lengths), strict=True)
    true = [attend(rows, k, k[..., :512], 1 / 24, True) for rows, k in pairs]
    true_out, true_lse = map(torch.cat, zip(*true, strict=True))
    assert_rows_close((outs * lses.softmax(0)[..., None]).sum(0), true_out, BOUNDS[BF16])
    assert_lse_close(lses.logsumexp(0).float(), true_lse)


def stage_1_call(problem, splits=None):
    """The positional arguments up to `output`, and the scales. Without `splits` it has a plan."""
    call = decode_call(problem)
    tokens, heads, width = call["o"].shape
    plan_buffers = plan()[:3] if splits is None else [None] * 3
    shape = (1, 1) if splits is None else (tokens, splits)
    scratch = [torch.full((*shape, heads, n), torch.nan, device=DEVICE) for n in (width, 1)]
    sizes = call["max_seqlen_q"], call["page_size"], call["nhead_kv"], problem.softmax_scale
    tensors = [call[name] for name in parameters_of(aiter.mla.mla_decode_fwd)[:7] if name != "o"]
    scales = call["q_scale"], call["kv_scale"]
    return [*tensors, None, *plan_buffers, *sizes, *scratch, call["o"]], scales


FORMS = {
    "with an LSE": lambda q, kv: ((None, q, kv), {}),
    "before there was an LSE": lambda q, kv: ((q, kv), {}),
    "one keyword": lambda q, kv: ((q,), {"kv_scale": kv}),
    "keywords": lambda q, kv: ((), {"q_scale": q, "kv_scale": kv}),
}


@on_each_backend
@pytest.mark.parametrize("variant", [ALL_FP8, DRAFTS], ids=str)
@pytest.mark.parametrize(("form", "splits"), list(zip(FORMS, [(0,), (), (), (32,)], strict=True)))
def test_stage_1_and_the_reduction(variant, form, splits):
    problem = random_problem(LENGTHS, variant)
    arguments, scales = stage_1_call(problem)
    more, keywords = FORMS[form](*scales)
    assert aiter.mla_decode_stage1_asm_fwd(*arguments, *more, **keywords) is None
    data, split_lse, out = arguments[-3:]
    lse = torch.full(out.shape[:2], torch.nan, device=DEVICE)
    aiter.mla_reduce_v1(data, split_lse[..., 0], *plan()[3:], variant.tokens, *splits, out, lse)
    assert_close((out, lse), problem.expected())


def test_the_reduction_serves_other_tensors_and_otherwise_launches_nothing():
    problems = [random_problem(lengths, ALL_FP8) for lengths in ([9, 4], [5])]
    calls = [stage_1_call(problem) for problem in problems]
    for arguments, scales in calls:
        aiter.mla_decode_stage1_asm_fwd(*arguments, *scales)
    for problem, ((*_, data, split_lse, out), _) in zip(problems, calls, strict=True):
        other, maps = torch.zeros_like(out), plan()[3:]
        aiter.mla_reduce_v1(data, split_lse, *maps, 1, final_output=other)
        assert_rows_close(other, problem.expected()[0])
        with Recorded() as recorded:
            aiter.mla_reduce_v1(data, split_lse, *maps, 1, out, None)
        assert not recorded.names


def test_results_last_only_as_long_as_the_scratch():
    arguments, scales = stage_1_call(random_problem([5], ALL_FP8))
    aiter.mla_decode_stage1_asm_fwd(*arguments, *scales)
    out = weakref.ref(arguments[-1])
    del arguments
    gc.collect()
    assert out() is None


@pytest.mark.parametrize("splits", [1, 3])
def test_stage_1_without_a_plan_writes_splits_that_a_caller_can_merge(splits):
    problem = random_problem([70, 1], ALL_FP8)
    arguments, scales = stage_1_call(problem, splits)
    if splits == 1:  # as in SGLang
        arguments[-3] = arguments[-1][:, None]
    data, split_lse, out = arguments[-3:]
    lse, counts = torch.zeros(2, 16, device=DEVICE), index([9, 9])
    aiter.mla_decode_stage1_asm_fwd(*arguments, lse, *scales, None, 1, 0, counts, 1, True)
    assert_close((out, lse), problem.expected())
    assert torch.equal((data * split_lse.softmax(1)).sum(1), out.float())
    assert torch.equal(split_lse.logsumexp(1)[..., 0], lse) and counts.tolist() == [1, 1]


def test_the_stages_refuse():
    arguments, scales = stage_1_call(random_problem([5], ALL_FP8), 2)
    (data, split_lse, out), maps = arguments[-3:], plan()[3:]
    with pytest.raises(ValueError, match=r"^lse has shape \[2, 16\]"):
        aiter.mla_decode_stage1_asm_fwd(*arguments, data.new_zeros(2, 16), *scales)
    with pytest.raises(ValueError, match=r"^splitLse has shape \[1, 1, 16, 1\]"):
        aiter.mla_decode_stage1_asm_fwd(*arguments[:-2], split_lse[:, :1], out, *scales)
    with pytest.raises(TypeError, match=r"^KV has dtype torch\.float32"):
        aiter.mla_decode_stage1_asm_fwd(arguments[0], data.clone(), *arguments[2:], *scales)
    with pytest.raises(ValueError, match=r"^partial_lse .* not the splitLse .*merge_states"):
        aiter.mla_reduce_v1(data, split_lse, *maps, 1, 0, out)
    assert (out == 7).all()
    aiter.mla_decode_stage1_asm_fwd(*arguments, *scales)
    with pytest.raises(ValueError, match=r"^final_output has shape \[1, 8, 512\]"):
        aiter.mla_reduce_v1(data, split_lse, *maps, 1, 0, out[:, :8])


@on_each_backend
@pytest.mark.parametrize("causal", [False, True])
def test_the_prefill_stages_as_the_engines_call_them(causal):
    call = mha_calls.ragged(heads=(2, 2), size=192, v_size=128, dtype=FN, causal=causal)
    indptrs, order = (call["cu_seqlens_q"], call["cu_seqlens_k"]), torch.randperm(47, device=DEVICE)
    sizes = aiter.get_ps_metadata_info_v1(batch_size=4, num_head_k=2, max_qlen=19)
    plan = [torch.full((1,), 9).expand(shape).to(dtype, copy=True) for shape, dtype in sizes]
    aiter.get_ps_metadata_v1(*indptrs, indptrs[1].diff(), 1, 2, *plan, need_lse=causal)
    assert int(plan[3][-1]) == causal and not plan[5].any()
    scratch = [torch.empty(256 * causal, 2, *n, device=DEVICE) for n in ([128], [])]
    out, lse = torch.zeros(30, 2, 128, dtype=BF16, device=DEVICE), scratch[0].new_zeros(30, 2)
    k, v = (call[name].view(torch.uint8)[order.argsort()].view(FN) for name in "kv")
    aiter.mla_prefill_ps_asm_fwd(
        call["q"], k, v, *indptrs, order.int(), *plan[1:3], 19, 0.1, causal, *scratch, out,
        scalar(0.5), None, scalar(2),
    )  # fmt: skip
    aiter.mla_reduce_v1(*scratch, *plan[3:], 256, 0, out, lse)
    true_out, true_lse = mha_calls.expected(call | {"softmax_scale": 0.05})
    assert_close((out.cpu(), lse.cpu()), (2 * true_out, true_lse))


@pytest.mark.parametrize("dtype", [FN, torch.float8_e4m3fnuz, BF16])
def test_a_prefill_key_outside_the_cache_spoils_only_its_request(kernel, dtype, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", "portable" if dtype == torch.float8_e4m3fnuz else kernel)
    x, offset = torch.ones(2, 1, 64, device=DEVICE).to(dtype), index([0, 1, 2])
    out, scratch = torch.zeros_like(x, dtype=BF16), torch.empty(0)
    aiter.mla_prefill_ps_asm_fwd(
        x, x, x, offset, offset, index([0, 2]), None, None, 1, 0.1, True, scratch, scratch, out
    )
    assert (out[0] == 1).all() and out[1].isnan().all()
    assert_reported("mla_prefill_ps_asm_fwd", ["kv_page_indices"])


@on_each_backend
@pytest.mark.usefixtures("uninstalled")
def test_example():
    example = runpy.run_path(str(ROOT / "examples" / "aiter_mla_decode.py"))
    for _ in range(2):  # the second round reuses the plan with fresh tensors
        data = example["make_input"](4, 1024 if HAS_GPU else 70, DEVICE)
        out = example["custom_kernel"](data)
        (q, q_scale), (kv, kv_scale) = example["quantize"](data[0]), data[1]["fp8"]
        keys = kv.view(4, -1, 576).double() * kv_scale.double()
        weights = (q.double() * q_scale.double() @ keys.mT / 24).softmax(-1)
        assert out.dtype == BF16
        assert_rows_close(out, weights @ keys[..., :512])
    assert len(example["_plans"]) == 1
