"""sparse_mla in an engine: graphs, compilation, large calls, bad input, and a real model."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support.graphs import assert_chain_needs_no_wait, capture
from support.machine import DEVICE, HAS_GPU
from support.memory import Shelves, gigabytes, on_parts, peak_bytes
from support.mla_problems import SCALE, assert_close, assert_rows_close, assert_same, index
from support.mla_variants import BF16, FN, FP16, each
from support.sparse_problems import random_problem
from support.sparse_variants import MODEL, OPTIONS, PLAIN, RECORDS, VARIANTS, WIDE, WIDE_OPTIONS
from support.tensors import empty

import foveal
from foveal.runtime import launch


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 128])
@each([*MODEL, OPTIONS, WIDE_OPTIONS])
def test_graph_follows_indices_and_lengths(kernel, variant, tokens):
    problem = random_problem(tokens, 700, variant, spoilt=1)
    given = problem.lay_out(poison=False)
    if variant.lengths:
        given["lengths"].zero_()
    graph, result = capture(lambda: problem.attend(kernel, given))
    for spoilt in (0, 0.5, 1, 0.1):
        drawn = random_problem(tokens, 700, variant, spoilt=spoilt)
        for name in ("indices", "lengths", "sinks"):
            if given[name] is not None:
                problem = replace(problem, **{name: given[name].copy_(getattr(drawn, name))})
        graph.replay()
        assert_same(result, problem.check(kernel, given))


@pytest.mark.gpu
@each([x for x in VARIANTS if x.cache == FN])
def test_graph_follows_scales_after_a_larger_call(kernel, variant):
    problem, larger = random_problem(3, 700, variant), random_problem(40, 2048, variant)
    given = problem.lay_out()
    graph, result = capture(lambda: problem.attend(kernel, given))
    larger.attend(kernel)
    q_gain, kv_gain = 0.3 if variant.query == FN else 1, 1.7
    given["kv"].scale.mul_(kv_gain)
    if variant.query == FN:
        given["q"].scale.mul_(q_gain)
    graph.replay()
    out, lse, *_ = replace(problem, softmax_scale=SCALE * q_gain * kv_gain).expected()
    assert_close(result, (out * kv_gain, lse))


@pytest.mark.gpu
@each([OPTIONS, WIDE_OPTIONS])
def test_a_call_takes_its_planned_scratch_and_copies_nothing(kernel, variant):
    """The cache has gaps between its pages."""
    for tokens in (3, 300):
        problem = random_problem(tokens, 2048, variant)
        call = partial(problem.attend, kernel, problem.lay_out())
        assert (
            peak_bytes(call) == sum(x.nbytes for x in call()) + problem.plan(kernel).scratch_bytes
        )


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_call_waits_for_the_one_that_writes_its_query(kernel, invariant):
    problem = random_problem(3, 2000)
    given = problem.lay_out()

    def chain(between):
        queries = given["q"].expand(9, -1, -1, -1).clone()
        for step in range(8):
            own, out = given | {"q": queries[step]}, queries[step + 1, ..., :512]
            problem.attend(kernel, own, out=out, batch_invariant=invariant)
            between()
        return queries

    assert_chain_needs_no_wait(chain)


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_call_waits_for_the_one_that_writes_its_indices(kernel, invariant):
    problem = random_problem(3, 2000, slots=4096)
    given, logits = problem.lay_out(poison=False), torch.randn(8, 3, 4096, device=DEVICE)

    def chain(between):
        outs = empty(8, 3, 16, 512)
        for step in range(8):
            foveal.top_k(logits[step], 2000, out=given["indices"], backend=kernel)
            between()
            problem.attend(kernel, given, out=outs[step], batch_invariant=invariant)
            between()
        return outs

    assert_chain_needs_no_wait(chain)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each([PLAIN, OPTIONS, WIDE_OPTIONS])
def test_sizes_never_compile_and_nothing_waits_for_the_device(kernel, variant):
    random_problem(1, 1, variant).check(kernel, batch_invariant=True)
    compiled = launch._outcome.cache_info().misses
    for tokens, k, slots in [(1, 1, 16), (16, 16, 1000), (17, 1023, 77), (132, 2048, 4096)]:
        problem = random_problem(tokens, k, variant, slots)
        given = problem.lay_out()
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = problem.attend(kernel, given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(result, problem.expected())
    assert launch._outcome.cache_info().misses == compiled


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "tokens"), [(OPTIONS, 70_001), (WIDE, 2**16 + 3)], ids=str)
def test_every_row_of_a_long_prefill_is_written(kernel, variant, tokens):
    """With 128 heads, the output has more than 2**32 elements."""
    problem = random_problem(7, 70, variant)
    problem.q.copy_(problem.q[0].clone())
    expected = problem.check(kernel, batch_invariant=True)
    given, few = problem.lay_out(), torch.arange(tokens, device=DEVICE) % 7
    given |= {name: given[name][few] for name in ("indices", "lengths") if given[name] is not None}
    given["q"] = given["q"][:1].expand(tokens, -1, -1)
    with gigabytes(tokens * variant.heads * 1024) as memory:
        out = memory.fill_(0xFF).view(BF16).view(tokens, variant.heads, 512)
        result = problem.attend(kernel, given, out=out)
        for x, wanted in zip(result, expected, strict=True):
            assert all((x[nth::7] == wanted[nth]).all() for nth in range(7))


@each([PLAIN, WIDE, RECORDS, OPTIONS], [PLAIN, OPTIONS])
def test_keys_past_32_bits(backend, variant):
    problem = random_problem(2, 16, variant, slots=15, spoilt=0)
    given, page_size = problem.lay_out(), variant.page_size or 1
    expected, step, results = problem.check(backend, given), 1280 * page_size, []
    with gigabytes(2**32 + 32 * step) as memory:
        for first in (2**31 // step + 1, 2**32 // step + 1):
            kv = on_parts(lambda x, at=first: Shelves(memory, step).place(x, at), given["kv"])
            far = {"kv": kv, "indices": given["indices"] + first * page_size}
            results.append(problem.attend(backend, given | far))
    for result in results:
        assert_same(expected, result)


@each([PLAIN, WIDE, OPTIONS], [PLAIN])
def test_queries_indices_and_output_past_32_bits(backend, variant):
    problem = random_problem(5, 16, variant, slots=15)
    given, step = problem.lay_out(), 2**31 - 2**20
    expected = problem.check(backend, given)
    with gigabytes(4 * step + 2**22) as memory:
        shelves = Shelves(memory, step)
        far = {name: shelves.place(given[name]) for name in ("q", "indices")}
        out = shelves.place(torch.full_like(expected[0], torch.nan))
        result = [x.clone() for x in problem.attend(backend, given | far, out=out)]
    assert_same(expected, result)


BAD = {
    "^indices is a list": {"indices": [[0], [1]]},
    "^indices has dtype torch.int64": {"indices": index([[0], [1]]).long()},
    r"^indices has shape \[2\]": {"indices": index([0, 1])},
    r"^indices has shape \[3, 1\]": {"indices": index([[0]] * 3)},
    "^indices is on meta": {"indices": index([[0], [1]], "meta")},
    "^indices has 1048577 entries": {"indices": index([[0]]).expand(2, 2**20 + 1)},
    "^lengths is a int": {"lengths": 1},
    "^lengths has dtype torch.int16": {"lengths": index([1, 1]).short()},
    r"^lengths has shape \[1\]": {"lengths": index([1])},
    r"^sinks has shape \[15\]": {"sinks": empty(15)},
    r"^kv has shape \[9, 512\]": {"kv": empty(9, 512)},
    r"^kv has shape \[9, 4, 2, 576\]": {"kv": empty(9, 4, 2, 576)},
    "^kv has 2147483648 slots": {"kv": empty(1, 576).expand(2**31, 576)},
    "^kv has dtype .* but no scale": {"kv": empty(9, 576, dtype=FN)},
    "^q has dtype torch.bfloat16, but the cache": {"kv": empty(9, 576, dtype=FP16)},
    r"^q has shape \[2, 576\]": {"q": empty(2, 576)},
    "^softmax_scale is nan": {"softmax_scale": float("nan")},
    "^batch_invariant is a int": {"batch_invariant": 1},
    r"^out has shape \[2, 16, 576\]": {"out": empty(2, 16, 576).fill_(7)},
}


@pytest.mark.parametrize("message", BAD)
def test_refuses(message):
    call = random_problem(2, 5).lay_out() | {"out": empty(2, 16, 512).fill_(7)}
    call |= {"softmax_scale": 0.1} | BAD[message]
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.sparse_mla(**call)
    assert (call["out"] == 7).all()


@torch.no_grad()
def test_matches_the_attention_module_of_deepseek_v32(backend):
    """The module is DeepSeek's in all but its weights, its heads and its k."""
    transformers = pytest.importorskip("transformers")
    deepseek = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
    length, k = (700, 256) if HAS_GPU else (60, 24)
    yarn = {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = transformers.DeepseekV32Config(
        hidden_size=1024, q_lora_rank=512, num_attention_heads=16, num_key_value_heads=16,
        index_n_heads=8, index_topk=k, attn_implementation="eager",
        rope_parameters={"rope_type": "yarn", "original_max_position_embeddings": 4096, **yarn},
    )  # fmt: skip
    module = deepseek.DeepseekV32Attention(config, layer_idx=0).to(DEVICE, torch.float64)
    module.o_proj, seen, expand_kv = torch.nn.Identity(), {}, module.expand_kv

    def cached(latent, rope):  # the module goes on with the keys as a bfloat16 cache has them
        seen["kv"] = torch.cat([latent, rope], -1)[0, 0].to(BF16)
        return expand_kv(*seen["kv"].double()[None, None].split([512, 64], -1))

    module.expand_kv = cached
    module.q_b_proj.register_forward_hook(lambda _, __, q: seen.update(q=q))
    module.indexer.register_forward_hook(lambda _, __, chosen: seen.update(indices=chosen[0]))
    hidden = torch.randn(1, length, 1024, dtype=torch.float64, device=DEVICE)
    position = torch.arange(length, device=DEVICE)
    angles = deepseek.DeepseekV32RotaryEmbedding(config).to(DEVICE)(hidden, position[None])
    mask = hidden.new_full((1, 1, length, length), -torch.inf).triu(1)
    if hasattr(deepseek, "create_compression_mask"):  # it takes running counts of the tokens
        mask = torch.arange(length + 1, device=DEVICE)[None]
    expected = module(hidden, angles, mask)[0].view(length, 16, 128)

    to_key, to_value = module.kv_b_proj.weight.view(16, 256, 512).split(128, 1)
    q_nope, q_rope = seen["q"].view(1, length, 16, 192).transpose(1, 2).split([128, 64], -1)
    q_rope = deepseek.apply_rotary_pos_emb_interleave(q_rope, q_rope, *angles)[0]
    q = torch.cat([q_nope @ to_key, q_rope], -1)[0].transpose(0, 1).to(BF16)
    # An early token has fewer than k keys, and the module hides the rest with its causal mask.
    indices = seen["indices"].masked_fill(seen["indices"] > position[:, None], -1)
    assert indices.shape == (length, k) and (indices[k:] >= 0).all()
    tokens = position if HAS_GPU else position[[0, 9, k, length - 1]]
    out = foveal.sparse_mla(
        q[tokens], seen["kv"], indices[tokens], softmax_scale=module.scaling, backend=backend
    )
    values = torch.einsum("thr,hdr->thd", out.double(), to_value).to(BF16)
    assert_rows_close(values, expected[tokens])
