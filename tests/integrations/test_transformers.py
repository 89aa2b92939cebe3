"""attn_implementation="foveal" against eager attention, on small models with random weights."""

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.tiny_models import (
    greedy,
    in_steps,
    new_cache,
    on_foveal,
    prompts,
    tiny,
    transformers,
    worst_error,
)

from foveal.integrations.transformers import _attention

# Of the logits, against float32. In 16 bits the whole model is rounded, and not only attention.
BOUNDS = {torch.float32: 1e-4, torch.float16: 1e-2}
MODELS = ["Llama", "Gemma2", "GptOss"]  # plain; a window and a softcap; a window and sinks
BATCHES = {
    "plain": (["x" * 12] * 2, [7, 10, 11]),
    "left": (["x" * 12, "...xxxxxxxxx", "........xxxx"], [7, 10, 11]),
    "right": (["x" * 12, "xxxx........", "..xxxxxx...."], []),
    "gaps": (["x" * 12, "xxxx.....xxx", "..xxxxxx.xxx"], [9, 10, 11]),
}


@pytest.fixture
def ops(monkeypatch):
    """The name and the keys of each call of an op."""
    calls = []

    def watch(name, label, keys_of):
        op = getattr(_attention, name)

        def watched(*args, **keywords):
            calls.append((label, keys_of(args)))
            return op(*args, **keywords)

        monkeypatch.setattr(_attention, name, watched)

    watch("PAGED_ATTENTION", "paged", lambda args: args[0].k)
    watch("flash_attention", "flash", lambda args: args[1])
    return calls


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_eager_attention(name, dtype, batch, cache):
    if HAS_GPU and name != "Llama" and (dtype == torch.float32 or batch in ("right", "gaps")):
        pytest.skip("the CPU covers this, which would take more binaries")
    model, (rows, stops) = tiny(name), BATCHES[batch]
    ids, mask = prompts(*rows)
    found = in_steps(on_foveal(model).to(dtype), ids, mask, stops, cache)
    assert worst_error(found, in_steps(model, ids, mask, [])) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_a_chunk_may_have_padding_among_its_tokens(dtype):
    model, (ids, mask) = tiny("Llama"), prompts("xxx..xx.x..x", ".....xxxxxx.")
    found = in_steps(on_foveal(model).to(dtype), ids, mask, [5])
    assert worst_error(found, in_steps(model, ids, mask, [])) < BOUNDS[dtype]


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize("name", ["Llama"] if HAS_GPU else MODELS)
def test_generates_the_same_tokens(name, options):
    model, batch = tiny(name), prompts("xxxxxxx", "...xxxx")
    assert torch.equal(
        greedy(on_foveal(model), *batch, **options), greedy(model, *batch, **options)
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_a_prompt_takes_flash_attention_and_a_decode_reads_the_cache_in_place(ops, cache):
    model, (ids, _) = on_foveal(tiny("Llama")).half(), prompts("x" * 9, "x" * 9)
    cache = new_cache(model, cache)
    model(ids[:, :8], past_key_values=cache)
    model(ids[:, 8:], prompts("x" * 9, "..xxxxxxx")[1], past_key_values=cache)
    assert [name for name, _ in ops] == ["flash", "flash", "paged", "paged"]
    assert [k.data_ptr() for _, k in ops[2:]] == [x.keys.data_ptr() for x in cache.layers]


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("name", ["Llama"] if HAS_GPU else ["Llama", "Gemma2"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(name, by):
    model, lengths = tiny(name), [8, 1, 3, 2, 10]
    ids = prompts("x" * 24)[0]
    expected = torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
    if by == "position_ids":
        found = on_foveal(model)(ids.view(2, 12), None, positions.view(2, 12), use_cache=False)
    else:
        offsets = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
        found = on_foveal(model)(ids, None, positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert worst_error(found.logits.view_as(expected), expected) < BOUNDS[torch.float32]


@pytest.mark.matrix
@torch.no_grad()
def test_a_traced_call_without_a_cache_says_what_to_pass():
    torch.compiler.reset()
    model, (ids, mask) = tiny("Llama", num_hidden_layers=1), prompts("xxxx")
    compiled = torch.compile(on_foveal(model), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="pass use_cache=True or an attention_mask"):
        compiled(ids, use_cache=False)
    for keywords in {"use_cache": True}, {"use_cache": False, "attention_mask": mask}:
        found = compiled(ids, **keywords).logits
        assert worst_error(found, model(ids).logits) < BOUNDS[torch.float32]


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@torch.no_grad()
def test_an_encoder_and_cross_attention(dtype):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=96, d_model=128, init_std=0.1, attn_implementation="eager", **sizes
    )
    model = transformers.BartModel(config).eval().to(DEVICE)
    ids, mask = prompts("xxxxxx", "xxx...", ".xxx..")
    inputs = ids, mask, prompts(*["x" * 9] * 3)[0]
    found = on_foveal(model).to(dtype)(*inputs).last_hidden_state
    assert worst_error(found, model(*inputs).last_hidden_state) < BOUNDS[dtype]


@pytest.mark.skipif(HAS_GPU, reason="the ops' own tests cover the backward kernels")
def test_gradients_are_those_of_eager_attention():
    eager, (ids, mask) = tiny("GptOss"), prompts("x" * 9, "...xxxxxx")
    ours = on_foveal(eager)
    for model in (eager, ours):
        model(ids, mask).logits[mask.bool()].square().sum().backward()
    for found, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() <= 1e-4 * expected.grad.norm()


@torch.no_grad()
def test_autocast_chooses_the_dtype(ops):
    model, (ids, _) = tiny("Llama"), prompts("x" * 9)
    with torch.autocast(DEVICE.type, torch.float16):
        found = on_foveal(model)(ids, use_cache=False).logits
    assert {k.dtype for _, k in ops} == {torch.float16}
    assert worst_error(found, model(ids).logits) < BOUNDS[torch.float16]


def test_a_static_decode_compiles_to_one_graph():
    torch.compiler.reset()
    model, batch, graphs = on_foveal(tiny("Llama")).half(), prompts("xxxxxxx", "...xxxx"), []
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    options = {"cache_implementation": "static"}
    found = greedy(model, *batch, disable_compile=False, compile_config=config, **options)
    assert torch.equal(found, greedy(model, *batch, **options))
    assert len(graphs) == 1 and "foveal.paged_attention" in graphs[0].code


@pytest.mark.gpu
def test_generate_compiles_a_static_cache_by_its_own_settings():
    torch.compiler.reset()
    model, batch = on_foveal(tiny("Llama")).half(), prompts("xxxxxxx", "...xxxx")
    options = {"output_logits": True, "return_dict_in_generate": True}
    out = greedy(model, *batch, cache_implementation="static", disable_compile=False, **options)
    ids = out.sequences[:, :-1]
    mask = torch.nn.functional.pad(batch[1], (0, ids.shape[1] - 7), value=1)
    expected = in_steps(tiny("Llama"), ids, mask, []).split(mask.sum(1).tolist())
    expected = torch.stack([row[-6:] for row in expected])
    assert worst_error(torch.stack(out.logits, 1), expected) < BOUNDS[torch.float16]


@pytest.mark.gpu
@torch.no_grad()
def test_only_the_first_layer_of_a_prompt_waits_for_the_device():
    model, (ids, mask) = on_foveal(tiny("Llama")).half(), prompts("x" * 9, "..xxxxxxx")
    expected = in_steps(model, ids, mask, [8])  # compiles

    def forbid(layer, args):
        reads_positions = layer is model.model.layers[0] and args[0].shape[1] > 1
        torch.cuda.set_sync_debug_mode("default" if reads_positions else "error")

    for layer in model.model.layers:
        layer.register_forward_pre_hook(forbid)
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        assert torch.equal(in_steps(model, ids, mask, [8]), expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")
