"""Gemma 3 and 4, MiMo V2 and DeepSeek V4, with their true head dims, against eager attention."""

import copy
import sys

import pytest
import torch
from support.machine import DEVICE
from support.tiny_models import (
    built,
    greedy,
    in_steps,
    on_foveal,
    prompts,
    tiny,
    tiny_config,
    transformers,
    worst_error,
)

from foveal.integrations.transformers import convert_deepseek

BOUNDS = {torch.float32: 1e-4, torch.float16: 1e-2}  # as for the other models
V4_BOUND = 1e-2  # as for V3: a float32 model's attention is in bfloat16
IMAGE, IMAGE_TOKENS = 95, 9  # more tokens than the window has
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "patch_size": 2}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", ["Gemma4Text", "MiMoV2Flash"])
def test_logits_are_those_of_eager_attention(name, dtype, cache):
    model = tiny(name)
    for batch in prompts("x" * 12), prompts("x" * 12, "...xxxxxxxxx"):
        found = in_steps(on_foveal(model).to(dtype), *batch, [7, 10, 11], cache)
        assert worst_error(found, in_steps(model, *batch, [])) < BOUNDS[dtype]


def with_images(name):
    """A model, and its inputs for two rows. One has two images, and one has padding and one."""
    ids, mask = prompts("x" * 24, "....." + "x" * 19)
    ids.clamp_(max=IMAGE - 1)
    for row, start in (0, 1), (0, 13), (1, 8):
        ids[row, start : start + IMAGE_TOKENS] = IMAGE
    draw, kinds = torch.Generator().manual_seed(2), (ids == IMAGE).long()
    if name == "Gemma3":
        vision = VISION | {"num_attention_heads": 1, "image_size": 6}
        settings = {"mm_tokens_per_image": IMAGE_TOKENS, "image_token_index": IMAGE}
        text = tiny_config("Gemma3Text")
        inputs = {"pixel_values": torch.rand(3, 3, 6, 6, generator=draw), "token_type_ids": kinds}
    else:
        vision = VISION | {"num_attention_heads": 1, "num_key_value_heads": 1}
        vision, settings = vision | {"pooling_kernel_size": 2}, {"image_token_id": IMAGE}
        text = tiny_config("Gemma4Text", use_bidirectional_attention="vision")
        inputs = {
            "pixel_values": torch.rand(3, 4 * IMAGE_TOKENS, 12, generator=draw),
            "image_position_ids": torch.cartesian_prod(*[torch.arange(6)] * 2).repeat(3, 1, 1),
            "mm_token_type_ids": kinds,
        }
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=vision, attn_implementation="eager", **settings
    )
    model = built(f"{name}ForConditionalGeneration", config)
    return model, ids, mask, {key: x.to(DEVICE) for key, x in inputs.items()}


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", ["Gemma3", "Gemma4"])
@torch.no_grad()
def test_the_tokens_of_an_image_see_each_other(name, dtype):
    model, ids, mask, inputs = with_images(name)
    ours, causal = on_foveal(model).to(dtype), {k: x for k, x in inputs.items() if "type" not in k}
    assert ours.config.text_config._attn_implementation == "foveal"
    found, expected, wrong = (
        x(ids, attention_mask=mask, **keywords).logits[mask.bool()]
        for x, keywords in ((ours, inputs), (model, inputs), (model, causal))
    )
    assert worst_error(found, expected) < BOUNDS[dtype] and worst_error(wrong, expected) > 0.1


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_with_images_generates_the_same_tokens(cache):
    model, ids, mask, inputs = with_images("Gemma3")
    found, expected = (
        greedy(x, ids, mask, cache_implementation=cache, **inputs)
        for x in (on_foveal(model), model)
    )
    assert torch.equal(found, expected)


def test_gradients_pass_through_images():
    model, ids, mask, inputs = with_images("Gemma3")
    grads = []
    for x in on_foveal(model), model:
        x(ids, attention_mask=mask, **inputs).logits[mask.bool()].square().sum().backward()
        layer = x.model.language_model.layers[0].self_attn
        grads.append(torch.stack([layer.k_proj.weight.grad, layer.v_proj.weight.grad]).flatten(1))
    assert worst_error(*grads) < BOUNDS[torch.float32]


@pytest.fixture(scope="module")
def v4():
    model = tiny("DeepseekV4")
    convert_deepseek(ours := copy.deepcopy(model))
    return ours, model


@pytest.mark.parametrize("stops", [[], [3, 17, 22, 23]], ids=["prompt", "steps"])
def test_deepseek_v4_gives_the_logits_of_eager_attention(v4, stops, monkeypatch):
    """The last tokens select 3 of 6 compressed keys in one layer, and see all 3 in another.

    Eager attention gets the same queries and keys as a converted layer's, rounded to bfloat16.
    """
    source = sys.modules[type(v4[1]).__module__]
    eager = source.eager_attention_forward

    def on_rounded(module, q, k, v, *others, **keywords):
        return eager(module, *(x.bfloat16().float() for x in (q, k, v)), *others, **keywords)

    monkeypatch.setattr(source, "eager_attention_forward", on_rounded)
    batch = prompts("x" * 24, "..." + "x" * 21)
    assert worst_error(*(in_steps(x, *batch, stops) for x in v4)) < V4_BOUND


def test_deepseek_v4_keeps_its_checkpoint_and_generates(v4):
    assert list(v4[0].state_dict()) == list(v4[1].state_dict())
    assert torch.equal(*(greedy(x, *prompts("x" * 14), tokens=4) for x in v4))


def test_deepseek_v4_refuses_what_it_would_get_wrong(v4):
    (ours, model), ids = v4, prompts("x" * 8)[0]
    with pytest.raises(RuntimeError, match="no gradients"):
        ours(ids, use_cache=False).logits.sum().backward()
    with pytest.raises(ValueError, match="packs sequences"):
        ours(ids, position_ids=torch.arange(8, device=DEVICE)[None] % 4)
    with pytest.raises(ValueError, match=r"cache_format is 'mxfp4'.*pass 'bf16'"):
        convert_deepseek(model, cache_format="mxfp4")
    with pytest.raises(ValueError, match=r'head_dim is 64.*"eager"'):
        convert_deepseek(tiny("DeepseekV4", head_dim=64))
    assert model.config._attn_implementation == "eager"
