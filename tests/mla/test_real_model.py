"""A model with real weights: its tokens, and the kernels on its activations."""

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import assert_rows_close, index
from support.real_model import LAYERS, activations, load

import foveal

PAGE_SIZE = 16


@pytest.mark.parametrize("tokens", [6, pytest.param(64, marks=pytest.mark.matrix)])
def test_generates_the_greedy_tokens_of_eager_attention(tokens):
    model, tokenizer = load()
    pytest.importorskip("foveal.integrations.transformers")
    texts = ["The capital of France is", "Once upon a time, in a small village by the sea,"]
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
    found = {}
    for name in ("eager", "foveal"):
        model.to(DEVICE).set_attn_implementation(name)
        found[name] = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    assert torch.equal(found["foveal"], found["eager"])
    assert "Paris" in tokenizer.decode(found["foveal"][0])


@pytest.fixture(params=LAYERS)
def heads(request):
    """Real attention has outlying channels, and gives the first key most of the weight."""
    return [x.to(DEVICE) for x in activations(700 if HAS_GPU else 70)[request.param]]


def causal_attention(q, k, v):
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)


def test_flash_attention_on_its_activations(kernel, heads):
    out = foveal.flash_attention(*(x[None] for x in heads), backend=kernel)
    assert_rows_close(out[0], causal_attention(*heads))


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_paged_decodes_on_its_activations(kernel, heads, format):
    """Each request is one of the tokens, and all share the pages of the text."""
    q, keys = heads[0], len(heads[0]) // PAGE_SIZE * PAGE_SIZE
    pages = [x[:keys].unflatten(0, (-1, PAGE_SIZE)) for x in heads[1:]]
    k, v = (foveal.quantize(x, format, backend="reference") for x in pages)
    held = (foveal.dequantize(x, dtype=torch.float32, backend="reference") for x in (k, v))
    expected = causal_attention(q[:keys], *(x.flatten(0, 1) for x in held))
    tokens = list(range(keys - 1, 0, -7 if HAS_GPU else -31))
    table = index([list(range(keys // PAGE_SIZE))] * len(tokens))
    batch = foveal.Batch.paged(index([at + 1 for at in tokens]), table)
    out = foveal.paged_attention(q[tokens], k, v, batch, backend=kernel)
    assert_rows_close(out, expected[tokens])
