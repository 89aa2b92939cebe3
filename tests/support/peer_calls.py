"""One call made on a real library and on its drop-in, and everything in which the two differ."""

import importlib

import pytest
import torch

from support.cache_bytes import raw
from support.indexer_calls import codes, factors
from support.machine import DEVICE
from support.mla_problems import BOUNDS

LSE_BOUND = 1e-3
SLOTS, TOP_K = 1024, 256


def peer(module):
    try:
        return importlib.import_module(f"vllm.{module}")
    except Exception as error:  # a library built for another torch fails in many ways
        pytest.skip(f"needs vllm.{module} from `pip install vllm`: {error!r}")


def shuffled_table(lengths, page_size):
    """Every entry is a page of its own, so the cache needs `numel()` of them."""
    pages = -(-max(lengths) // page_size)
    return torch.randperm(len(lengths) * pages).view(-1, pages).int().to(DEVICE)


def sinks(heads):
    return torch.cat([torch.tensor([-torch.inf, torch.inf]), torch.randn(heads - 2) + 5]).to(DEVICE)


def chosen_keys(tokens, invalid):
    """Token 1 has no key, and the others have invalid entries anywhere."""
    found = torch.rand(tokens, SLOTS).topk(TOP_K).indices
    others = torch.tensor(invalid)[torch.randint(len(invalid), found.shape)]
    found = found.where(torch.rand(found.shape) < 0.8, others)
    found[1] = others[1]
    return found.int().to(DEVICE)


def written(logits, counts):
    """Without cleaning, the columns past a row's keys may hold anything."""
    is_past = torch.arange(logits.shape[1], device=DEVICE) >= counts.reshape(-1, 1)
    return logits.masked_fill(is_past, -torch.inf)


def ragged_logits_call(heads):
    """Its sums are exact in any order. Row 3 is empty."""
    starts = torch.randint(400, (77,))
    ends = starts + torch.randint(1, 601, (77,))
    starts[0], ends[0], ends[3] = 400, 1000, starts[3]
    return {
        "q": (codes(77, heads, 128), None),
        "kv": (codes(1000, 128), factors(1000, least=1)),
        "weights": factors(77, heads),
        "cu_seq_len_k_start": starts.int().to(DEVICE),
        "cu_seq_len_k_end": ends.int().to(DEVICE),
    }


def rows(ours, theirs):
    bound = BOUNDS[theirs.dtype]
    error, size = (ours.double() - theirs.double()).norm(dim=-1), theirs.double().norm(dim=-1)
    worst = (error / size).nan_to_num(0).max()
    yield from _where(~(error <= bound * size), f"rows are off by up to {worst:.2e} > {bound}")
    yield from _where((size == 0) != (ours == 0).all(-1), "rows are zeros on one side only")


def logs(ours, theirs):
    is_finite = theirs.isfinite()
    error = ((ours - theirs).abs() / theirs.abs().clamp_min(1)).where(is_finite, 0)
    yield from _where(~(error <= LSE_BOUND), f"are off by up to {error.max():.2e}", ours, theirs)
    yield from _where(~is_finite & (ours != theirs), "rows without keys differ", ours, theirs)


def exact(ours, theirs):
    yield from _where(ours != theirs, "values differ", ours, theirs)


def unread(ours, theirs):
    yield from ()


def _where(is_bad, what, ours=None, theirs=None):
    if is_bad.any():
        at = tuple(is_bad.nonzero()[0].tolist())
        values = "" if ours is None else f" (ours {ours[at].item()}, theirs {theirs[at].item()})"
        yield f"{int(is_bad.sum())} of {is_bad.numel()} {what}, the first at {at}{values}"


def _differences(ours, theirs, rule):
    for name in ("shape", "dtype", "device"):
        if getattr(ours, name) != getattr(theirs, name):
            yield f"{name} is {getattr(ours, name)}, and theirs {getattr(theirs, name)}"
    if ours.shape == theirs.shape:
        yield from rule(ours.cpu(), theirs.cpu())


def _copied(x):
    if isinstance(x, tuple):
        return tuple(map(_copied, x))
    return x.clone() if isinstance(x, torch.Tensor) else x


def assert_agree(ours, theirs, call, **rules):
    """Each function gets its own copy of the keywords `call`, and returns a tensor for each rule.

    Afterwards an `out` must be close, and other tensors among the arguments the same.
    """
    our_call, their_call = ({name: _copied(x) for name, x in call.items()} for _ in range(2))
    expected = theirs(**their_call)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()  # so that a fault of the peer is not blamed on the drop-in
    results = zip(rules.items(), ours(**our_call), expected, strict=True)
    found = [f"{name}: {x}" for (name, rule), a, b in results for x in _differences(a, b, rule)]
    for name, x in our_call.items():
        if name == "out":
            found += [f"argument out: {line}" for line in _differences(x, their_call[name], rows)]
        elif isinstance(x, torch.Tensor) and not torch.equal(raw(x), raw(their_call[name])):
            found.append(f"argument {name} is left with other contents")
    if found:
        pytest.fail("\n".join(["the drop-in differs from its peer", *found]), pytrace=False)
