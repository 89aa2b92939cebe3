"""Every op traces whole, for any batch size, and tells PyTorch the truth about what it writes."""

import copy
from functools import partial
from operator import attrgetter

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.public import PUBLIC_OPS
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal.bench.host import small_calls
from foveal.compat._alarms import REPORT_FLAGS
from foveal.compat.flash_attn import flash_attn_with_kvcache
from foveal.ops.prefixes import HEADER_WORDS
from foveal.runtime.op import REGISTERED

COMPILER = "inductor" if HAS_GPU else "aot_eager"


def calls(requests):
    """Those of `bench host`, and what reaches the other registered ops."""
    torch.manual_seed(requests)
    found = small_calls(DEVICE, requests)
    (q, *caches, batch), (_, new, _) = found["paged_attention"].args, found["append_kv, pair"].args
    latents, index_keys = found["mla_decode"].args[0], found["select_keys"].args[1]
    paging = {"cache_seqlens": batch._indices[2], "block_table": batch._indices[3], "causal": True}
    kvcache = partial(flash_attn_with_kvcache, q[:, None].clone(), *caches, **paging)
    prompts = [x.clone().requires_grad_() for x in found["flash_attention, dense"].args]
    packed, slots = foveal.quantize(latents, "mxfp4"), torch.arange(requests, device=DEVICE)
    return found | {
        "quantize, indexer": partial(foveal.quantize, foveal.dequantize(index_keys), "fp8_indexer"),
        "quantize, records": partial(foveal.quantize, latents, "fp8_ds_mla"),
        "dequantize, indexer": partial(foveal.dequantize, index_keys),
        "dequantize, mxfp4": partial(foveal.dequantize, packed),
        "append_kv, mxfp4": partial(foveal.append_kv, packed, latents[:, 0].clone(), slots),
        "flash_attention, gradients": partial(foveal.flash_attention, *prompts),
        "paged_attention, shared": partial(
            foveal.paged_attention, q, *caches, found["share_prefixes"]()
        ),
        "kvcache": kvcache,
        "kvcache, appending": partial(kvcache, *(x[:, None].clone() for x in new)),
    }


def tensors(x):
    if isinstance(x, foveal.Quantized):
        return tensors((x.data, x.scale))
    if isinstance(x, foveal.Batch):  # of its words, the header is written whatever it finds
        return [] if x._prefixes is None else [x._prefixes[:HEADER_WORDS]]
    if isinstance(x, tuple | list):
        return [tensor for item in x for tensor in tensors(item)]
    return [x] if isinstance(x, torch.Tensor) else []


def effects(function, call):
    """The bytes of the results, the arguments and any gradients, from a copy of the arguments."""
    args, keywords = copy.deepcopy((call.args, call.keywords))
    found = tensors(function(*args, **keywords))
    if found and found[0].requires_grad:
        found += torch.autograd.grad(found[0], args, found[0].detach())
    return [x.detach().contiguous().view(torch.uint8) for x in (*found, *tensors(args))]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in REGISTERED:
            self.seen[func] = args
        return func(*args, **kwargs or {})


def registered_calls(call):
    """Each registered op that the call reaches, with its arguments."""
    with Recorder() as recorder:
        effects(call.func, call)
    return recorder.seen


# These have every public and every registered op.
NAMES = [
    *("mla_decode", "paged_attention", "sparse_mla", "merge_states", "flash_attention, gradients"),
    *("indexer_logits", "top_k", "top_blocks", "select_keys", "kvcache", "kvcache, appending"),
    *(f"quantize, {form}" for form in ("fp8", "mxfp4", "indexer")),
    *(f"dequantize, {form}" for form in ("fp8", "indexer")),
    *(f"append_kv, {form}" for form in ("latent", "pair", "indexer")),
    "flash_attention, ragged",
    "share_prefixes",
    "paged_attention, shared",
]
MORE = ["flash_attention, dense", "quantize, records", "dequantize, mxfp4", "append_kv, mxfp4"]
each_call = pytest.mark.parametrize(
    "name", [*NAMES, *(pytest.param(x, marks=[pytest.mark.matrix] * (not HAS_GPU)) for x in MORE)]
)


@pytest.fixture(scope="module")
def tables():
    """No other size equals 5 or 7, which torch.compile would take for one symbol."""
    return calls(5), calls(7)


def test_the_table_has_every_op(tables, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", "reference")
    assert {*NAMES, *MORE} == set(tables[0])
    table = {name: tables[0][name] for name in NAMES}
    assert {call.func for call in table.values()} >= {getattr(foveal, x) for x in PUBLIC_OPS}
    reached = {REGISTERED[op] for call in table.values() for op in registered_calls(call)}
    assert reached == set(REGISTERED.values()) - {REPORT_FLAGS}  # test_drop_in_faults.py has it


@pytest.mark.parametrize("name", [x for x in NAMES if "gradients" not in x])
def test_a_plan_names_the_public_function(tables, on_reference, name):
    call = tables[0][name]
    assert attrgetter(foveal.plan(call).op)(foveal) is call.func


@each_call
def test_one_graph_serves_every_batch_size(tables, name):
    op = tables[0][name].func

    def layer(*args, **keywords):
        return op(*args, **keywords)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=COMPILER, fullgraph=True, dynamic=True)
    for table, stance in zip(tables, ("default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            found = effects(compiled, table[name])
        for a, b in zip(found, effects(op, table[name]), strict=True):
            assert torch.equal(a, b)


def allclose_or_same_bytes(a, b, allclose=torch.allclose, **options):
    """opcheck looks for undeclared writes with `allclose`, which PyTorch lacks for FP8."""
    if a.itemsize == 1:
        return torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    return allclose(a, b, **options)


@each_call
def test_opcheck(tables, name, monkeypatch):
    monkeypatch.setattr(torch, "allclose", allclose_or_same_bytes)
    for op, args in registered_calls(tables[0][name]).items():
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
