"""PyTorch's checkpointing, transforms and tracers take the ops as they take SDPA."""

from functools import partial

import pytest
import torch
from support.machine import DEVICE
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal.bench.host import small_calls
from foveal.compat.flash_attn import flash_attn_func, flash_attn_varlen_func

Policy = checkpoint.CheckpointPolicy


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ours(x):
    return foveal.flash_attention(x, x, x)


def theirs(x):
    x = x.transpose(1, 2)
    return scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2)


def varlen(x, longest=48):
    starts = torch.arange(2, dtype=torch.int32, device=x.device) * x.shape[1]
    return flash_attn_varlen_func(*[x[0]] * 3, starts, starts, longest, longest, causal=True)[None]


def into_out(x):
    foveal.flash_attention(*[x.detach()] * 3, out=(out := torch.empty_like(x)))
    return x * out


FORMS = {
    "native": ours,
    "dropout": lambda x: foveal.flash_attention(x, x, x, dropout=0.3),
    "drop-in": lambda x: flash_attn_func(x, x, x, causal=True),
    "varlen": varlen,
    "out": into_out,
}


@pytest.mark.parametrize("saved", ["flash_att", "foveal", "no op"])
@pytest.mark.parametrize("form", FORMS)
def test_selective_checkpointing_gives_the_same_gradients(on_reference, form, saved):
    x, w = (normal(*s, dtype=torch.bfloat16).requires_grad_() for s in ((1, 48, 2, 64), (64, 64)))

    def layer(x, w):
        return (FORMS[form](x) @ w).square()

    def policy(ctx, op, *args, **kwargs):
        return Policy.MUST_SAVE if saved in str(op) else Policy.PREFER_RECOMPUTE

    def gradients(layer):
        torch.manual_seed(1)
        loss = layer(x, w).sum()
        junk = [torch.full_like(x, torch.nan) for _ in range(8)]  # in the memory that was freed
        del junk
        return torch.autograd.grad(loss, (x, w))

    contexts = partial(checkpoint.create_selective_checkpoint_contexts, policy)
    wrapped = partial(checkpoint.checkpoint, layer, use_reentrant=False, context_fn=contexts)
    assert all(map(torch.equal, gradients(wrapped), gradients(layer)))


def loss_of(attend):
    return lambda x: attend(x).square().sum()


class Module(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(x)


def exported(attend, x, **options):
    tokens = {"x": {1: torch.export.Dim("tokens", max=4096)}}
    other = torch.cat([x, x], 1)
    program = torch.export.export(Module(attend), (other,), dynamic_shapes=tokens, **options)
    return program.run_decompositions().module()(x)


def batched_gradients(attend, x):
    x = x.clone().requires_grad_()
    grads = torch.stack([x, -2 * x]).detach()
    return torch.autograd.grad(attend(x), x, grads, is_grads_batched=True)[0]


USES = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x, 2 * x])),
    "vmap of the last axis": lambda f, x: torch.vmap(f, -1)(torch.stack([x, 2 * x], -1)),
    "grad": lambda f, x: torch.func.grad(loss_of(f))(x),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(loss_of(f)))(torch.stack([x, -x])),
    "grad of vmap": lambda f, x: torch.func.grad(loss_of(torch.vmap(f)))(torch.stack([x, -x])),
    "jacrev": lambda f, x: torch.func.jacrev(lambda x: f(x)[0, -1, 0, :2])(x),
    "batched gradients": batched_gradients,
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "make_fx": lambda f, x: make_fx(f, tracing_mode="symbolic")(-x)(x),
    "make_fx of grad": lambda f, x: make_fx(torch.func.grad(loss_of(f)))(-x)(x),
    "export": exported,
    "strict export": partial(exported, strict=True),
    "jit.trace": lambda f, x: torch.jit.trace(f, -x)(x),
    "a subclass": lambda f, x: f(TwoTensor(-x, x)).b,
}


@pytest.mark.filterwarnings("ignore")  # of SDPA's slow rules, and of torch.jit's age
@pytest.mark.parametrize("use", USES)
def test_it_gives_what_sdpa_gives(on_reference, use):
    if use == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    x = normal(1, 6, 2, 16)
    ours(x)  # a prepared call must not be taken for the next
    with sdpa_kernel(SDPBackend.MATH):  # on a GPU, its fused backward fails under vmap
        expected = USES[use](theirs, x)
    torch.testing.assert_close(USES[use](ours, x), expected, atol=1e-4, rtol=1e-4)


def test_autocast_casts_as_for_sdpa(on_reference):
    x = normal(1, 6, 2, 16).requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = ours(x)
        assert found.dtype == theirs(x).dtype
    assert torch.equal(found, ours(x.bfloat16()))
    assert torch.autograd.grad(found.sum(), x)[0].dtype == torch.float32


def test_the_flop_counter_counts_as_for_sdpa(on_reference):
    x, counts = normal(2, 6, 2, 16).requires_grad_(), []
    with FlopCounterMode(display=False) as counter:
        loss = ours(x).sum()
        counts.append(counter.get_total_flops())
        loss.backward()
    product = 2 * x.numel() * x.shape[1]
    assert [*counts, counter.get_total_flops()] == [2 * product, 7 * product]


def test_a_length_from_a_tensor_is_traced_whole(on_reference):
    def layer(x, longest):
        return varlen(x, longest.max().item())

    x = normal(1, 48, 2, 64, dtype=torch.bfloat16)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, torch.tensor([48, 3])), varlen(x))


@pytest.mark.parametrize("name", ["mla_decode", "paged_attention", "sparse_mla", "top_k"])
def test_vmap_of_the_other_ops(on_reference, name):
    call = small_calls(DEVICE)[name]
    inputs = torch.stack([call.args[0], -call.args[0]])

    def layer(x, **more):
        return call.func(x, *call.args[1:], **call.keywords, **more)

    assert torch.equal(torch.vmap(layer)(inputs), torch.stack([*map(layer, inputs)]))
    with pytest.raises(ValueError, match="out is written, but vmap does not map it"):
        torch.vmap(partial(layer, out=layer(inputs[0])))(inputs)
