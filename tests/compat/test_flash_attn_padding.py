"""`flash_attn.bert_padding`."""

import pytest
import torch
from support.machine import DEVICE
from support.mla_problems import index
from support.plain_attention import on_the_reference

from foveal.compat.flash_attn import bert_padding, flash_attn_varlen_func
from foveal.compat.flash_attn.bert_padding import pad_input, unpad_input

MASK = [[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_there_and_back(dtype):
    x, mask = torch.randn(3, 4, 2, 8, device=DEVICE, requires_grad=True), index(MASK).to(dtype)
    tokens, indices, cu_seqlens, longest, used = unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()]) and indices.tolist() == [1, 2, 8, 9, 11]
    assert (cu_seqlens.tolist(), used.tolist()) == ([0, 2, 2, 5], [2, 0, 3])
    assert cu_seqlens.dtype == used.dtype == torch.int32 and type(longest) is int and longest == 3
    padded, seed = pad_input(tokens, indices, 3, 4), torch.randn_like(x)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, seed)[0], seed * mask[..., None, None])


def test_unused_tokens_are_kept_but_not_counted():
    unused = index([[0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    x = torch.arange(12, device=DEVICE).view(3, 4)
    tokens, _, cu_seqlens, _, used = unpad_input(x, index(MASK), unused)
    assert tokens.tolist() == [1, 2, 3, 4, 8, 9, 11]
    assert (cu_seqlens.tolist(), used.tolist()) == ([0, 3, 4, 7], [2, 0, 3])


def test_rows_of_several_requests():
    x, lengths = torch.arange(8, device=DEVICE).view(2, 4), index([[1, 2, 0, 0], [4, 0, 0, 0]])
    found = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert found[0].tolist() == found[1].tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (found[2].tolist(), found[3]) == ([0, 1, 3, 7], 4)


def test_the_residual_s_gradient_adds_up():
    x = torch.zeros(3, 1, device=DEVICE, requires_grad=True)
    rows, residual = bert_padding.index_first_axis_residual(x, index([2, 0]))
    (rows.sum() + 2 * residual.sum()).backward()
    assert x.grad.flatten().tolist() == [3, 2, 3]


@on_the_reference
def test_a_padded_layer_in_one_compiled_graph():
    def layer(x, mask):
        tokens, indices, cu_seqlens, longest, _ = unpad_input(x, mask)
        q, k, v = tokens.unbind(1)
        out = flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, longest, longest)
        return pad_input(out, indices, *mask.shape)

    x, mask = torch.randn(3, 4, 3, 2, 64, device=DEVICE), index(MASK)
    torch.compiler.reset()
    settings = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(settings):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, mask), layer(x, mask))


def test_bad_arguments():
    x = torch.zeros(3, 5, 8, device=DEVICE)
    with pytest.raises(ValueError, match=r"attention_mask has shape \[3, 4\], expected \[3, 5\]"):
        unpad_input(x, index(MASK))
    with pytest.raises(TypeError, match=r"indices has dtype torch\.float32"):
        pad_input(x, x[:, 0, 0], 2, 2)
