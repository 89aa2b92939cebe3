"""Packed sequences see nothing of each other, however a caller marks them."""

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.tiny_models import new_cache, on_foveal, prompts, tiny, transformers, worst_error

from foveal.integrations.transformers import convert_deepseek

ATTEND = transformers.AttentionInterface()["foveal"]
MAKE_MASK = transformers.AttentionMaskInterface()["foveal"]
LENGTHS = [6, 1, 1, 4]
POSITIONS = torch.cat([torch.arange(n, device=DEVICE) for n in LENGTHS])[None]
IDS = prompts("x" * 12)[0]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def apart(model):
    return torch.cat([model(part).logits for part in IDS.split(LENGTHS, 1)], 1)


@pytest.mark.parametrize("marks", ["x" * 12, "..xxxxxxxxxxxx.", "xxxxxx..xxxxxx"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["Llama", "DeepseekV3", "DeepseekV32"])
def test_positions_that_start_again_pack_with_a_cache_and_padding(name, cache, marks):
    model, mask = tiny(name), prompts(marks, marks)[1]
    ours, real = on_foveal(model), mask.bool()
    if name != "Llama":
        convert_deepseek(ours)
    ids, positions = (mask.masked_scatter(real, x.repeat(2, 1)) for x in (IDS, POSITIONS))
    found = ours(ids, mask, positions, past_key_values=new_cache(ours, cache)).logits[real]
    bound = 1e-4 if name == "Llama" else 1e-2
    assert worst_error(found, apart(model)[0].repeat(2, 1)) < bound


@pytest.mark.parametrize("name", ["Llama"] if HAS_GPU else ["Llama", "Gemma2"])
def test_a_later_chunk_may_begin_sequences(name):
    model = tiny(name)
    ours, cache = on_foveal(model), new_cache(model, "dynamic")
    parts = [
        ours(ids, None, positions, past_key_values=cache).logits
        for ids, positions in zip(IDS.split([3, 9], 1), POSITIONS.split([3, 9], 1), strict=True)
    ]
    assert worst_error(torch.cat(parts, 1), apart(model)) < 1e-4


@pytest.mark.skipif(HAS_GPU, reason="a failed assertion on a GPU ends the process's use of it")
def test_a_traced_call_refuses_positions_that_start_again():
    torch.compiler.reset()
    model = tiny("Llama", num_hidden_layers=1)
    compiled = torch.compile(on_foveal(model), fullgraph=True, backend="aot_eager")
    found = compiled(IDS, None, torch.arange(12)[None], use_cache=True).logits
    assert worst_error(found, model(IDS).logits) < 1e-4
    with pytest.raises(RuntimeError, match="position_ids start again"):
        compiled(IDS, None, POSITIONS, use_cache=True)


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens_q"])
def test_packing_keeps_the_chunks_of_chunked_attention(by):
    def chunks(row, head, q, k):
        return (k <= q) & (k // 5 == q // 5)

    mask = MAKE_MASK(1, 12, 12, mask_function=chunks, device=DEVICE)
    offsets = torch.tensor([0, *LENGTHS], device=DEVICE).cumsum(0).int()
    q, k, v = torch.randn(3, 1, 2, 12, 64, device=DEVICE)
    marks = {by: POSITIONS if by == "position_ids" else offsets}
    found = ATTEND(None, q, k, v, mask, **marks)[0]
    at, sequence = torch.arange(12, device=DEVICE), (POSITIONS == 0).cumsum(1)
    seen = chunks(0, 0, at[:, None], at) & (sequence == sequence.T)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), seen
    )
    assert worst_error(found, expected.transpose(1, 2)) < 1e-5
