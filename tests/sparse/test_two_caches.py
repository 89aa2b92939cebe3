"""`sparse_mla` over two caches in one softmax, as DeepSeek-V4 has them."""

from dataclasses import replace

import pytest
import torch
import transformers as hf
from support.graphs import capture
from support.machine import DEVICE, HAS_GPU, INTERPRETING
from support.mla_problems import assert_close, assert_rows_close, assert_same, index
from support.mla_stored import V4, decode
from support.sparse_problems import random_problem, two_caches
from support.sparse_variants import OPTIONS, PLAIN, RECORDS, TWO_CACHES, V4_FEW, V4_WIDE
from support.tensors import zeros
from transformers.models.deepseek_v4 import modeling_deepseek_v4

import foveal


def each(cases, interpreted):
    cases = interpreted if INTERPRETING else cases
    return pytest.mark.parametrize(("variant", "page_size"), cases, ids=str)


v4 = each([(V4_FEW, 2), (V4_WIDE, 64)], [(V4_FEW, 2)])


@each(TWO_CACHES, [TWO_CACHES[0], TWO_CACHES[4], TWO_CACHES[6]])
def test_both_lists_join_one_softmax(backend, variant, page_size):
    sizes = [(3, 128, 512), (150, 70, 333), (1, 1, 1), (40, 300, 5), (2, 0, 9), (2, 9, 0)]
    for tokens, k, extra_k in sizes if HAS_GPU else [(2, 21, 37), (1, 0, 3), (1, 3, 0)]:
        two_caches(tokens, k, extra_k, variant, page_size).check(backend)


@v4
def test_either_list_may_be_short_or_empty(backend, variant, page_size):
    problem = two_caches(6, 130, 70, variant, page_size, spoilt=0)
    problem.lengths.copy_(index([0, 0, 1, 64, 2**30, -5]))
    problem.extra.lengths.copy_(index([0, 3, 0, 65, 1, 2**30]))
    problem.check(backend)
    for lengths in {"lengths": None}, {"extra": replace(problem.extra, lengths=None)}:
        replace(problem, **lengths).select([0, 2]).check(backend)


@v4
def test_the_plan_counts_only_the_listed_keys(kernel, variant, page_size):
    problem = two_caches(2, 1000, 500, variant, page_size)
    problem.lengths.copy_(index([3, 128]))
    problem.extra.lengths.copy_(index([0, 70]))
    segments = [x for x in problem.plan(kernel).segments if x.rows.start == 0]
    assert sum(len(x.keys) for x in segments) == 3 + 128 + 70


@v4
def test_batch_invariance_holds_under_any_padding(kernel, variant, page_size):
    problem = two_caches(5, 70, 90 if INTERPRETING else 700, variant, page_size)
    whole = problem.attend(kernel, batch_invariant=True)
    alone = problem.select([3])
    for part in alone, alone.extra:
        part.indices = torch.nn.functional.pad(part.indices, (0, 100), value=7)
    assert_same(alone.attend(kernel, batch_invariant=True), [x[3:4] for x in whole])


@pytest.mark.gpu
@v4
def test_a_prompt_and_a_graph_that_follows_its_lists(kernel, variant, page_size):
    problem = two_caches(2300, 128, 512, variant, page_size)
    given = problem.lay_out(poison=False)
    graph, result = capture(lambda: problem.attend(kernel, given))
    other = two_caches(2300, 128, 512, variant, page_size)
    for old, new in (problem, other), (problem.extra, other.extra):
        old.indices, old.lengths = new.indices, new.lengths
    for name, new in problem.lay_out(poison=False).items():
        if name.endswith(("indices", "lengths")):
            given[name].copy_(new)
    graph.replay()
    some = list(range(0, 2300, 23))
    assert_close([x[some] for x in result], problem.select(some).expected())


@pytest.mark.gpu
@each(TWO_CACHES[:4], [])
@pytest.mark.parametrize("slots", [300, 40000])
def test_many_tokens_whether_their_pages_fit_scratch_or_not(variant, page_size, slots):
    tokens = max(1100, 33000 // variant.heads)
    problem = random_problem(tokens, 21, variant, slots)
    problem.check("auto")
    extra = random_problem(tokens, 37, variant._replace(page_size=page_size), 150)
    replace(problem, extra=extra).check("auto")


@pytest.mark.parametrize("variant", [V4_FEW] + [V4_WIDE] * (not INTERPRETING), ids=str)
def test_every_code_and_scale_is_decoded_exactly(backend, variant):
    """A token with one key returns that key."""
    exponents = [1, 100, 127, 140] if INTERPRETING else range(10, 240, 3)
    problem = random_problem(len(exponents), 1, variant._replace(sinks=False), spoilt=0)
    problem.q.zero_(), problem.lengths.fill_(1)
    slots = problem.indices[:, 0].copy_(torch.arange(len(exponents))).long()
    codes = (torch.arange(448, device=DEVICE) + 37 * slots[:, None]).byte()
    problem.keys[slots, :448] = codes.masked_fill(codes % 128 == 127, 0)
    problem.keys[slots, 576:583] = (
        index(list(exponents))[:, None] + index(range(9, 16)) % 7
    ).byte()
    expected = decode(problem.keys[slots], V4)[:, None].expand(-1, variant.heads, -1)
    is_normal = expected.abs() >= 2.0**-100
    out = problem.attend(backend, batch_invariant=True)[0].double()
    assert torch.equal(out[is_normal], expected[is_normal])


@v4
@pytest.mark.parametrize("group", [0, 6])
def test_small_scale_groups_keep_their_scores_beside_a_huge_one(backend, variant, page_size, group):
    problem = two_caches(40 if HAS_GPU else 2, 20, 70, variant, page_size, spoilt=0)
    for part in problem, problem.extra:
        part.keys[:, 576 + group] += 20
    problem.q[..., 64 * group : 64 * group + 64] = 0
    problem.check(backend)


@pytest.mark.parametrize(("at", "byte"), [(5, 0x7F), (447, 0xFF), (578, 0xFF)])
def test_a_nan_spoils_only_the_tokens_that_select_it(backend, at, byte):
    problem = random_problem(2, 3, V4_FEW, spoilt=0)
    problem.indices.copy_(index([[0, 1, 2], [3, 4, 5]])), problem.lengths.fill_(3)
    problem.keys[1, at] = byte
    out = problem.attend(backend)[0]
    assert out[0].isnan().all()
    assert_rows_close(out[1:], problem.expected()[0][1:])


def selection(is_seen):
    """The indices and lengths that list the keys of a bool [token, key]."""
    return is_seen.int().argsort(descending=True, stable=True).int(), is_seen.sum(1)


@pytest.mark.parametrize("format", ["bf16", V4])
def test_deepseek_v4_in_transformers(backend, format, monkeypatch):
    """Each layer's keys are its window's and then its compressed ones. Its mask selects them."""
    tokens, window = (12, 4) if INTERPRETING else (260, 128)
    layers = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    config = hf.DeepseekV4Config(
        vocab_size=64, hidden_size=64, num_hidden_layers=3, layer_types=layers,
        num_attention_heads=8, sliding_window=window, q_lora_rank=32, o_lora_rank=16, o_groups=2,
        n_routed_experts=2, num_experts_per_tok=1, moe_intermediate_size=32, index_n_heads=2,
        index_topk=window // 2, attn_implementation="eager",
    )  # fmt: skip
    eager, compressed = modeling_deepseek_v4.eager_attention_forward, []

    def stored(keys, page_size):
        keys = torch.nn.functional.pad(keys, (0, 0, 0, -len(keys) % page_size))
        return foveal.quantize(keys.view(-1, page_size, 512), format, backend=backend)

    def compared(module, q, kv, _, mask, scaling, **options):
        caches = stored(kv[0, 0, :tokens], 64), stored(kv[0, 0, tokens:], 2)
        sizes = tokens, kv.shape[2] - tokens
        keys = [foveal.dequantize(x).flatten(0, 1)[:n] for x, n in zip(caches, sizes, strict=True)]
        kv, q = torch.cat(keys).float()[None, None], q.bfloat16()
        module.sinks.normal_(2)
        expected = eager(module, q.float(), kv, kv, mask, scaling)
        (indices, lengths), (extra, extra_lengths) = map(
            selection, (mask[0, 0] == 0).split(sizes, 1)
        )
        out = foveal.sparse_mla(
            q[0].transpose(0, 1), caches[0], indices[:, :window], lengths=lengths,
            extra_kv=caches[1], extra_indices=extra, extra_lengths=extra_lengths,
            sinks=module.sinks, softmax_scale=scaling, backend=backend,
        )  # fmt: skip
        assert_rows_close(out, expected[0][0].double())
        compressed.append(int(extra_lengths.max()))
        return expected

    monkeypatch.setattr(modeling_deepseek_v4, "eager_attention_forward", compared)
    with torch.no_grad():
        hf.DeepseekV4Model(config).to(DEVICE)(torch.randint(64, (1, tokens), device=DEVICE))
    assert config.head_dim == 512 and compressed == [0, window // 2, tokens // 128]


def pages(*shape, stride=None):
    data = zeros(*shape, dtype=torch.uint8)
    return foveal.Quantized(data if stride is None else data.as_strided(shape, stride), format=V4)


BAD = {
    "extra_indices is None": (V4_FEW, {"extra_indices": None}),
    "extra_kv is None": (V4_FEW, {"extra_kv": None, "extra_indices": None}),
    "extra_kv has the format None, and kv has 'fp8_ds_v4'": (V4_FEW, {"extra_kv": zeros(4, 512)}),
    r"extra_kv.data has shape \[2, 2, 656\]": (V4_FEW, {"extra_kv": pages(2, 2, 656)}),
    "extra_kv.data has a page stride of 1152, but a page of 2 keys has 1168 bytes": (
        V4_FEW, {"extra_kv": pages(3, 2, 584, stride=(1152, 584, 1))}
    ),
    r"extra_indices has shape \[3, 4\]": (V4_FEW, {"extra_indices": index([[0] * 4] * 3)}),
    r"extra_lengths has shape \[1\]": (V4_FEW, {"extra_lengths": index([1])}),
    "whose keys have 512 values .* but q has 576": (V4_FEW, {"q": zeros(2, 8, 576)}),
    r"extra_kv has shape \[4, 512\]": (PLAIN, {"extra_kv": zeros(4, 512)}),
    "extra_kv has dtype torch.float16": (PLAIN, {"extra_kv": zeros(4, 576).half()}),
    "extra_kv has the format 'fp8_ds_v4'": (RECORDS, {"extra_kv": pages(2, 2, 584)}),
    "extra_kv.scale is given": (OPTIONS, {}),
}  # fmt: skip


@pytest.mark.parametrize("message", BAD)
def test_bad_input_raises_before_anything_is_written(message):
    variant, changes = BAD[message]
    problem, out = two_caches(2, 3, 4, variant, 2), zeros(2, variant.heads, 512) + 1
    with pytest.raises((TypeError, ValueError), match=message):
        problem.attend("auto", problem.lay_out() | changes, out=out)
    assert (out == 1).all()


def test_dense_mla_refuses_the_format():
    batch = foveal.Batch.paged(index([1]), index([[0]]))
    with pytest.raises(ValueError, match="mla_decode does not read; pass it to sparse_mla"):
        foveal.mla_decode(zeros(1, 8, 512), pages(1, 2, 584), batch, softmax_scale=1.0)
