"""convert_deepseek, on small models with random weights and the true head sizes."""

import copy
import functools

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.tiny_models import (
    VOCABULARY,
    greedy,
    in_steps,
    new_cache,
    on_foveal,
    prompts,
    tiny,
    transformers,
    worst_error,
)

import foveal
from foveal.integrations.transformers import _latent, convert_deepseek

V3, V32 = "DeepseekV3", "DeepseekV32"
BOUND = 1e-2  # of a float32 model's logits: queries and attention's output are in bfloat16
ROWS = "xxxxxxxxxxxx", "...xxxxxxxxx", "xxx..xxx.xxx"
FORMATS = {"bf16": (1152, 0), "fp8_ds_mla": (656, 0), "mxfp4": (288, 18)}


def converted(model, **options):
    twin = copy.deepcopy(model)
    convert_deepseek(twin, **options)
    return twin


def round_latents(model, format):
    """The model's own layers then attend to the values that a cache in this format holds."""

    def expand(original, latent, rope):
        stored = foveal.quantize(torch.cat([latent, rope], -1), format, backend="reference")
        rounded = foveal.dequantize(stored, dtype=torch.float32, backend="reference")
        return original(*rounded.split([512, 64], -1))

    for layer in model.model.layers:
        layer.self_attn.expand_kv = functools.partial(expand, layer.self_attn.expand_kv)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [V3, V32])
def test_logits_are_those_of_the_original(name, cache):
    """V3.2 selects every key of so short a prompt."""
    model, batch = tiny(name), prompts(*ROWS)
    found = in_steps(converted(model), *batch, [6, 10, 11], cache)
    assert worst_error(found, in_steps(model, *batch, [])) < BOUND


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
        {
            "max_position_embeddings": 160,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 40.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "original_max_position_embeddings": 4,
            },
        },
    ],
    ids=["lite", "yarn"],
)
def test_other_configurations(changes):
    model, batch = tiny(V3, **changes), prompts(*ROWS)
    found = in_steps(converted(model), *batch, [6, 10, 11])
    assert worst_error(found, in_steps(model, *batch, [])) < BOUND


@pytest.mark.parametrize("cache", FORMATS)
@pytest.mark.parametrize("name", [V3, V32])
def test_attends_to_what_the_format_holds(name, cache):
    """One layer, since a second would round latents that differ a little to other codes."""
    model, (ids, mask) = tiny(name, num_hidden_layers=1), prompts("xxxxxx", "..xxxx")
    ours, (size, scales) = converted(model, cache_format=cache), FORMATS[cache]
    exact = in_steps(model, ids, mask, [])
    round_latents(model, cache)
    found, expected = (in_steps(x, ids, mask, [1, 2, 3, 4, 5]) for x in (ours, model))
    assert worst_error(found, expected) < BOUND
    assert cache == "bf16" or worst_error(found, exact) > 2 * worst_error(found, expected)
    with torch.no_grad():
        layer = ours(ids[:, :1]).past_key_values.layers[0]
    others = scales if name == V3 else 144 + 16 * (cache == "mxfp4")
    assert (layer.keys.nbytes, layer.values.nbytes) == (2 * size, 2 * others)


def test_v32_attends_to_nearly_the_original_s_keys_and_no_others(monkeypatch):
    """FP8 swaps keys that nearly tie, so the original then gets the choices of the converted."""
    count, length = 16, 64
    model = tiny(V32, num_hidden_layers=1, index_topk=count)
    ids, mask = prompts("x" * length, "." * 9 + "x" * (length - 9))
    slots, chosen = [], []

    def select_keys(*args, block_table, **keywords):
        found = foveal.select_keys(*args, block_table=block_table, **keywords)
        slots.append(torch.where(found < 0, found[:, :1], found).view(2, -1, count))
        slots[-1] = slots[-1] % block_table.shape[1]
        return found

    monkeypatch.setattr(_latent, "select_keys", select_keys)
    found, ours = in_steps(converted(model), ids, mask, [length - 1]), torch.cat(slots, 1)
    indexer = model.model.layers[0].self_attn.indexer
    unforced = in_steps(model, ids, mask, [])
    indexer.register_forward_hook(lambda module, inputs, theirs: chosen.append(theirs) or ours)
    assert worst_error(found, in_steps(model, ids, mask, [])) < BOUND
    is_sparse = mask.cumsum(1) > count
    shared = (chosen[0][..., None] == ours[:, :, None]).any(3)[is_sparse].float().mean(1)
    assert shared.mean() > 0.95 and shared.min() >= 0.8
    errors = (found - unforced).norm(dim=1) / unforced.norm(dim=1)
    assert errors.median() < BOUND


@pytest.mark.parametrize("name", [V3, V32])
@torch.no_grad()
def test_packed_sequences(name):
    model, lengths, ids = tiny(name), [7, 1, 4], prompts("x" * 12)[0]
    expected = torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
    offsets = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}
    found = converted(model)(ids, None, positions, **packing).logits
    assert worst_error(found, expected) < BOUND


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}],
    ids=str,
)
@pytest.mark.parametrize("name", [V3, V32])
def test_generates_the_same_tokens(name, options):
    if HAS_GPU and not set(options) <= {"cache_implementation"}:
        pytest.skip("the CPU covers what transformers does to the cache")
    rows = [[59, 88, 75, 76, 3, 81, 13, 36], [0, 0, 0, 35, 41, 14, 16, 89]]
    if "prompt_lookup_num_tokens" in options:  # drafts that are refused crop the cache
        rows = [[74, 5, 61, 24, 74, 5]]
    model, ids = tiny(name), torch.tensor(rows, device=DEVICE)
    batch, beams = (ids, (ids > 0).long()), options.get("num_beams", 1)
    expected = greedy(
        model, *batch, 4, num_beams=beams, output_logits=True, return_dict_in_generate=True
    )
    if beams == 1:  # an error within BOUND moves two logits apart by 0.14 of their rms at most
        logits = torch.stack(expected.logits)
        margins = -logits.topk(2).values.diff()[..., 0] / logits.square().mean(2).sqrt()
        assert margins.min() > 3 * BOUND * (2 * VOCABULARY) ** 0.5
    assert torch.equal(greedy(converted(model), *batch, 4, **options), expected.sequences)


@pytest.mark.parametrize("name", [V3, V32])
def test_a_bfloat16_model_is_as_accurate_as_the_original(name):
    model, batch = tiny(name), prompts(*ROWS)
    expected = in_steps(model, *batch, [])
    original = worst_error(in_steps(model.bfloat16(), *batch, []), expected)
    assert worst_error(in_steps(converted(model), *batch, [6, 10, 11]), expected) < 2 * original


@pytest.mark.parametrize(
    "name", [pytest.param(V3, marks=[] if HAS_GPU else pytest.mark.matrix), V32]
)
def test_a_static_decode_compiles(name):
    torch.compiler.reset()
    backend = "inductor" if HAS_GPU else "eager"
    model, batch = converted(tiny(name, num_hidden_layers=1)), prompts("xxxxxxx", "...xxxx")
    mode = "reduce-overhead" if backend == "inductor" else None
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=mode)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "return_dict_in_generate": True}
    expected = greedy(model, *batch, 4, output_logits=True, **options).logits
    options |= {"disable_compile": False, "compile_config": config}
    found = greedy(model, *batch, 4, output_logits=True, **options).logits
    assert worst_error(torch.stack(found), torch.stack(expected)) < BOUND


def test_a_wrapped_projection_is_absorbed_as_it_acts():
    model, batch = tiny(V3), prompts(*ROWS)
    for layer in model.model.layers:
        mix = torch.nn.Linear(512, 512, bias=False).to(DEVICE)
        layer.self_attn.kv_b_proj = torch.nn.Sequential(mix, layer.self_attn.kv_b_proj)
    found = in_steps(converted(model), *batch, [6, 10, 11])
    assert worst_error(found, in_steps(model, *batch, [])) < BOUND


def test_a_projection_may_change_after_the_conversion():
    model, batch = tiny(V3, num_hidden_layers=1), prompts(*ROWS)
    ours, mix = converted(model), torch.nn.Linear(512, 512, bias=False).to(DEVICE)
    for layer in (x.model.layers[0].self_attn for x in (model, ours)):
        layer.kv_b_proj = torch.nn.Sequential(mix, layer.kv_b_proj)
    for _ in range(2):
        assert worst_error(in_steps(ours, *batch, [6, 11]), in_steps(model, *batch, [])) < BOUND
        mix.weight.data.neg_()


@pytest.mark.parametrize("name", [V3, V32])
@torch.no_grad()
def test_the_offsets_of_the_keys_are_read(name):
    """The second sequence's four tokens get the last four of nine keys."""
    model, ids = tiny(name, num_hidden_layers=1), prompts("x" * 12)[0]
    positions = torch.arange(12, device=DEVICE)[None]
    q, k = torch.tensor([[0, 8, 12], [0, 3, 12]], device=DEVICE).int()
    found = converted(model)(ids, None, positions, cu_seq_lens_q=q, cu_seq_lens_k=k).logits
    expected = model(ids[:, 3:], None, positions[:, 3:]).logits
    assert worst_error(found[:, 8:], expected[:, 5:]) < BOUND


@torch.no_grad()
def test_v3_packs_no_sequences_after_cached_keys():
    model, ids = converted(tiny(V3, num_hidden_layers=1)), prompts("xxx")[0]
    model(ids, past_key_values=(cache := new_cache(model, "dynamic")))
    with pytest.raises(ValueError, match="position_ids start again after keys"):
        model(ids, None, torch.tensor([[3, 0, 1]], device=DEVICE), past_key_values=cache)


@pytest.mark.parametrize("name", [V3, V32])
def test_another_implementation_after_the_conversion_raises(name):
    model = converted(tiny(name, num_hidden_layers=1))
    for other in "sdpa", "eager":
        model.set_attn_implementation(other)
        with pytest.raises(ValueError, match=f"is '{other}'.*load the model again"):
            model(prompts("xx")[0])


def test_the_parameters_keep_their_names_and_memory():
    model = tiny(V32)
    before = {name: x.data_ptr() for name, x in model.state_dict().items()}
    convert_deepseek(model, cache_format="mxfp4")
    assert {name: x.data_ptr() for name, x in model.state_dict().items()} == before


def with_a_last_layer_on_meta():
    model = tiny(V3)
    model.model.layers[-1].self_attn.kv_b_proj.to("meta")
    return model


@pytest.mark.parametrize(
    ("make", "cache", "message"),
    [
        (lambda: tiny("Llama"), "bf16", r'LlamaForCausalLM.*attn_implementation="foveal"'),
        (lambda: tiny(V3), "fp4", r"cache_format is 'fp4'; pass one of"),
        (lambda: tiny(V3, kv_lora_rank=128), "bf16", r'kv_lora_rank is 128.*"sdpa"'),
        (lambda: tiny(V3, kv_lora_rank=256), "fp8_ds_mla", "256, and for cache_format='fp8_ds_"),
        (lambda: tiny(V3), "fp8", r"cache_format is 'fp8'.*pass 'fp8_ds_mla'"),
        (lambda: tiny(V32, index_topk=9000), "bf16", r'index_topk is 9000.*"sdpa"'),
        (lambda: tiny(V3).double(), "bf16", r'float64.*"sdpa"'),
        (with_a_last_layer_on_meta, "bf16", r"layers\.1\.self_attn has weights that are offloaded"),
        (lambda: converted(tiny(V3)), "mxfp4", "already converted"),
    ],
)
def test_a_failed_conversion_leaves_the_model_as_it_was(make, cache, message):
    model = make()
    before = list(model.modules()), model.config._attn_implementation
    with pytest.raises(ValueError, match=message):
        convert_deepseek(model, cache_format=cache)
    assert (list(model.modules()), model.config._attn_implementation) == before


def test_another_model_s_cache_is_refused_and_kept():
    model, (ids, _) = tiny(V3), prompts("xxxx")
    cache = new_cache(model, "dynamic")
    model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match=r"keys of 512 x torch\.float32.*pass a new cache"):
        converted(model)(ids, past_key_values=cache)
    assert cache.get_seq_length() == 4


def test_a_backward_pass_raises():
    logits = converted(tiny(V3))(prompts("x")[0]).logits
    with pytest.raises(RuntimeError, match="has no gradients"):
        logits.sum().backward()


@pytest.mark.skipif(HAS_GPU, reason="the CPU covers this, which would take another binary")
def test_v3_also_runs_unconverted():
    model, batch = tiny(V3), prompts(*ROWS)
    found = in_steps(on_foveal(model), *batch, [6, 11])
    assert worst_error(found, in_steps(model, *batch, [])) < 1e-4
