"""The forms of transformers' masks that Foveal finds, and all that it refuses."""

import operator

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.tiny_models import in_steps, on_foveal, prompts, tiny, transformers, worst_error
from transformers import masking_utils

import foveal
from foveal.integrations.transformers import _mask, convert_deepseek

ATTEND = transformers.AttentionInterface()["foveal"]
MAKE_MASK = transformers.AttentionMaskInterface()["foveal"]
KEYS = 12
RULES = {
    "causal": masking_utils.causal_mask_function,
    "full": masking_utils.bidirectional_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(4),
    "two-sided": masking_utils.sliding_window_bidirectional_mask_function(4),
    "own window": lambda row, head, q, k: (k <= q + 1) & (k >= q - 2),
    "own causal": lambda row, head, q, k: k <= q,
    "chunks": lambda row, head, q, k: (k <= q) & ((k + row) // 5 == (q + row) // 5),
    "blocks": lambda row, head, q, k: k // 5 == q // 5,
    "prefix": lambda row, head, q, k: (k <= q) | (k < 4),
    "image": lambda row, head, q, k: (k <= q) | ((k // 4 == 1) & (q // 4 == 1)),
    "images in a window": lambda row, head, q, k: (
        ((k <= q) | ((k + row) // 5 == (q + row) // 5)) & (k > q - 3)
    ),
}
INEXPRESSIBLE = {
    "image past a window": lambda row, head, q, k: ((k <= q) & (k > q - 3)) | ((k < 6) & (q < 6)),
    "overlapping spans": lambda row, head, q, k: (k <= q) | ((q < 6) & (k <= q + 2)),
    "dilated": lambda row, head, q, k: (k <= q) & ((q - k) % 2 == 0),
    "first key": lambda row, head, q, k: (k <= q) & ((k > q - 3) | (k == 0)),
    "strict": lambda row, head, q, k: k < q,
    "window by row": lambda row, head, q, k: (k <= q) & (k > q - 3 - row),
}


def heads(rows, tokens, dtype=torch.float32, size=64):
    return torch.randn(rows, 2, tokens, size, device=DEVICE).to(dtype)


def masks(rule, tokens, real, rows=3):
    """Ours, and transformers' dense one."""
    sizes = rows, tokens, KEYS, KEYS - tokens, 0, rule, real
    dense = masking_utils.sdpa_mask(*sizes, allow_is_causal_skip=False, device=DEVICE)
    return MAKE_MASK(*sizes, local_size=4, device=DEVICE), dense


def expected_of(q, k, v, dense):
    return torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), dense
    ).transpose(1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_real_tokens_see_what_the_dense_mask_shows(monkeypatch, rule, dtype):
    monkeypatch.setattr(_mask, "_MOST_FLAGS", 3 * KEYS * 5)
    padded = prompts("x" * KEYS, "...xxxxxxxxx", ".xxxxxxxx...")[1].bool()
    for tokens in (KEYS, 6, 1):
        for real in (None, padded):
            q, k, v = heads(3, tokens, dtype), heads(3, KEYS, dtype), heads(3, KEYS, dtype)
            mask, dense = masks(RULES[rule], tokens, real)
            counted = slice(None) if real is None else real[:, -tokens:]
            found, expected = ATTEND(None, q, k, v, mask)[0], expected_of(q, k, v, dense)
            assert found.isfinite().all()
            bound = 1e-5 if dtype == torch.float32 else 1.5e-3
            assert worst_error(found[counted], expected[counted]) < bound


@pytest.mark.parametrize("rule", ["causal", "full", "window", "two-sided"])
def test_a_plain_rule_is_not_evaluated(monkeypatch, rule):
    monkeypatch.delattr(_mask, "_evaluated")
    mask = MAKE_MASK(1, 2**20, 2**20, mask_function=RULES[rule], local_size=4, device=DEVICE)
    assert mask.causal == (rule in ("causal", "window"))
    assert mask.window == {"window": (3, 0), "two-sided": (4, 4)}.get(rule)


@pytest.mark.parametrize(
    ("keywords", "rule"),
    [({}, "causal"), ({"is_causal": False}, "full"), ({"sliding_window": 4}, "window")],
)
def test_without_a_mask_the_keywords_decide(keywords, rule):
    q, k, v = (heads(3, KEYS) for _ in range(3))
    expected = expected_of(q, k, v, masks(RULES[rule], KEYS, None)[1])
    assert worst_error(ATTEND(None, q, k, v, None, **keywords)[0], expected) < 1e-5


@pytest.mark.skipif(HAS_GPU, reason="the ops' own tests cover the kernels with dropout")
def test_dropout_is_applied():
    q, k = heads(1, 1, torch.float16), heads(1, 1, torch.float16)
    outs = torch.cat([ATTEND(None, q, k, k, None, dropout=0.5)[0] for _ in range(8)])
    assert set((outs / k.transpose(1, 2)).unique().tolist()) == {0, 2}


@pytest.mark.parametrize("rule", INEXPRESSIBLE)
def test_other_masks_raise(rule):
    x, (mask, _) = heads(3, KEYS), masks(INEXPRESSIBLE[rule], KEYS, None)
    with pytest.raises(ValueError, match=r'is not causal.*attn_implementation="sdpa"'):
        ATTEND(None, x, x, x, mask)


def test_spans_with_gaps_or_packed_sequences_raise():
    x, offsets = heads(1, KEYS), torch.tensor([0, 9, KEYS], device=DEVICE).int()
    for real, keywords in (prompts("x..xxxxxxxxx")[1] > 0, {}), (None, {"cu_seq_lens_q": offsets}):
        with pytest.raises(ValueError, match=r'spans that see both ways.*"sdpa"'):
            ATTEND(None, x, x, x, masks(RULES["image"], KEYS, real, 1)[0], **keywords)


def test_a_window_over_gaps_raises():
    x, (mask, _) = heads(1, KEYS), masks(RULES["window"], KEYS, prompts("xxx..xxxxxxx")[1] > 0, 1)
    with pytest.raises(ValueError, match=r'padding between tokens.*attn_implementation="sdpa"'):
        ATTEND(None, x, x, x, mask)


def test_a_window_of_no_keys_is_not_evaluated_and_raises_only_where_it_is_used(monkeypatch):
    monkeypatch.delattr(_mask, "_evaluated")
    experts = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    model = tiny("Qwen2Moe", head_dim=64, experts_implementation="eager", **experts)
    batch, x = prompts("xxxx", "..xx"), heads(1, 4)
    assert model.config.sliding_window == 0
    assert worst_error(in_steps(on_foveal(model), *batch, [3]), in_steps(model, *batch, [])) < 1e-4
    with pytest.raises(ValueError, match="window of 0 keys"):
        ATTEND(None, x, x, x, MAKE_MASK(1, 4, 4, local_size=0, device=DEVICE))


@pytest.mark.parametrize("name", ["Llama", "DeepseekV3", "DeepseekV32"])
def test_offsets_that_could_be_misread_raise(name):
    model, offsets = on_foveal(tiny(name)), torch.tensor([0, 1, 4], device=DEVICE).int()
    if name != "Llama":
        convert_deepseek(model)
    for rows, q, k, message in [
        (2, offsets, offsets, "a batch of 2 rows; pack all"),
        (1, None, offsets, "cu_seq_lens_q is None; pass both"),
        (1, offsets, offsets[::2], r"cu_seq_lens_k has shape \[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(prompts(*["xxxx"] * rows)[0], cu_seq_lens_q=q, cu_seq_lens_k=k)


def test_arithmetic_on_a_mask_names_what_to_use():
    mask = MAKE_MASK(1, 4, 4, device=DEVICE)
    names = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lt le gt ge eq ne iadd"
    calls = [(name, mask, other) for name in names.split() for other in (1.0, torch.ones(1))]
    calls += [(name, other, mask) for name, _, other in calls]
    calls += [(name, mask) for name in ("neg", "pos", "abs", "invert")] + [("setitem", mask, 0, 0)]
    for name, *operands in calls:
        with pytest.raises(ValueError, match='attn_implementation="eager"'):
            getattr(operator, name)(*operands)
    assert mask in [None, mask] and mask in {mask}


def test_only_the_conversion_is_public():
    assert [x for x in dir(foveal.integrations.transformers) if x[0] != "_"] == ["convert_deepseek"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_attentions": True}, r'output_attentions is given.*"eager"'),
        ({"position_bias": torch.zeros(1)}, r'position_bias is given.*"eager"'),
        ({"indices": torch.zeros(1)}, r'indices is given.*; use attn_implementation="eager"'),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, r'shape \[1, 1, 4, 4\].*"sdpa"'),
        ({"attention_mask": prompts(".xxx")[1], "cu_seq_lens_q": torch.zeros(2)}, "with padding"),
    ],
)
def test_an_unsupported_option_names_what_to_use(keywords, message):
    with pytest.raises(ValueError, match=message):
        on_foveal(tiny("Llama"))(prompts("xxxx")[0], **keywords)


def test_an_unsupported_layer_names_what_to_use():
    for x, message in (heads(1, 4, size=12), "size of 12"), (heads(1, 4).double(), "float64"):
        with pytest.raises(ValueError, match=rf'{message}.*attn_implementation="sdpa"'):
            ATTEND(None, x, x, x, None)
    x = heads(3, KEYS + 1)
    with pytest.raises(ValueError, match=r'13 tokens and 13 keys.*"eager"'):
        ATTEND(None, x, x, x, masks(RULES["causal"], KEYS, None)[0])


def test_a_full_static_cache_raises():
    with pytest.raises(ValueError, match="room for 4 keys of 5"):
        MAKE_MASK(1, 2, 4, torch.tensor(3, device=DEVICE), device=DEVICE)


@pytest.mark.parametrize("name", ["DeepseekV32", "Bloom"])
def test_a_model_that_needs_a_dense_mask_says_so(name):
    if name == "Bloom":
        config = transformers.BloomConfig(vocab_size=96, n_layer=1, attn_implementation="foveal")
        model = transformers.BloomForCausalLM(config).to(DEVICE)
    else:
        model = on_foveal(tiny(name))
    with pytest.raises(ValueError, match='attn_implementation="eager"'):
        model(prompts("xxxx")[0])


def test_a_mask_follows_the_layers_to_another_device():
    mask, meta = masks(RULES["causal"], 1, prompts("." + "x" * 11)[1].bool(), 1)[0], "meta"
    moved = mask.on(torch.device(meta))
    assert {x.device.type for x in (moved.keep, *moved.key_range)} == {meta}
    assert mask.on(torch.device(meta)) is moved and mask.keep.device == DEVICE
