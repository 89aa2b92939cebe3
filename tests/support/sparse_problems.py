"""Sparse MLA problems: keys, each token's choice of them, and an oracle of their own."""

from dataclasses import dataclass, replace
from functools import partial

import torch

import foveal
from support.cache_bytes import scalar
from support.machine import DEVICE
from support.mla_problems import SCALE, assert_close, nan_byte
from support.mla_stored import MXFP4, RECORD, V4, decode, encode, v4_pages
from support.mla_variants import FN, FNUZ
from support.sparse_variants import PLAIN, Variant

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
Q_SCALE, KV_SCALE = 0.25, 0.375


@dataclass
class Problem:
    variant: Variant
    q: torch.Tensor  # as stored
    keys: torch.Tensor  # [slots, stored width]
    indices: torch.Tensor
    lengths: torch.Tensor | None
    sinks: torch.Tensor | None
    softmax_scale: float = SCALE
    extra: "Problem | None" = None  # only its keys, indices and lengths count

    def select(self, tokens):
        """A batch of these tokens, over the same cache."""
        q = self.q.view(torch.uint8)[tokens].view(self.q.dtype)
        lengths = None if self.lengths is None else self.lengths[tokens]
        extra = self.extra and self.extra.select(tokens)
        return replace(self, q=q, indices=self.indices[tokens], lengths=lengths, extra=extra)

    def counted(self):
        """Bool [token, entry]."""
        found = (self.indices >= 0) & (self.indices < len(self.keys))
        if self.lengths is not None:
            found &= torch.arange(found.shape[1], device=found.device) < self.lengths[:, None]
        return found

    def _cache(self, poison):
        """With poison, the unselected keys and the memory around the cache are NaN."""
        keys, page_size = self.keys.view(torch.uint8).clone(), self.variant.page_size
        junk = nan_byte(self.keys.dtype) * poison
        unused = torch.full((len(keys),), poison, device=keys.device)
        unused[self.indices[self.counted()].long()] = False
        keys[unused] = junk
        pages = keys if page_size is None else keys.unflatten(0, (-1, page_size))

        def surrounded(part):
            room = part.new_full((*(n + 2 for n in part.shape[:-1]), part.shape[-1]), junk)
            inner = room[(slice(1, -1),) * (part.ndim - 1)].copy_(part)
            return inner.view(self.keys.dtype)

        variant, scale, rope = self.variant, None, None
        if variant.cache == V4:
            return foveal.Quantized(v4_pages(pages, junk), format=V4), None
        if variant.cache == MXFP4:
            pages, scale = pages.split([variant.width // 2, variant.width // 32], -1)
            scale = surrounded(scale)
        elif variant.cache in (FN, FNUZ):
            scale = scalar(KV_SCALE, keys.device)
        if variant.apart:
            pages, rope = pages.tensor_split([pages.shape[-1] * variant.rank // variant.width], -1)
            rope = surrounded(rope)
        kv, format = surrounded(pages), variant.cache if variant.cache in (RECORD, MXFP4) else None
        return kv if kv.itemsize == 2 else foveal.Quantized(kv, scale, format), rope

    def lay_out(self, poison=True, device=None):
        """The arguments of `sparse_mla`."""
        moved = {k: v.to(device, copy=True) for k, v in vars(self).items() if torch.is_tensor(v)}
        own = replace(self, **moved)
        (kv, kv_rope), q, q_rope = own._cache(poison), own.q, None
        if self.variant.apart:
            q, q_rope = (part.contiguous() for part in q.tensor_split([self.variant.rank], -1))
        if q.itemsize == 1:
            q = foveal.Quantized(q, scalar(Q_SCALE, q.device))
        rest = {name: getattr(own, name) for name in ("indices", "lengths", "sinks")}
        if self.extra:
            other = self.extra.lay_out(poison, device)
            rest |= {f"extra_{name}": other[name] for name in ("kv", "indices", "lengths")}
        return {"q": q, "kv": kv, "q_rope": q_rope, "kv_rope": kv_rope, **rest}

    def expected(self):
        """Float64: the output, the LSE with and without the sinks, and the largest score."""
        variant, rows = self.variant, []
        parts = [self, self.extra] if self.extra else [self]
        keys = decode(torch.cat([x.keys for x in parts]), variant.cache)
        keys = keys * (KV_SCALE if variant.cache in (FN, FNUZ) else 1)
        indices = torch.cat(
            [x.indices.long() + nth * len(self.keys) for nth, x in enumerate(parts)], 1
        )
        all_counted = torch.cat([x.counted() for x in parts], 1)
        queries = self.q.double() * (Q_SCALE if self.q.itemsize == 1 else 1)
        none = keys.new_full((variant.heads, 1), -torch.inf)
        sinks = none if self.sinks is None else self.sinks.double()[:, None]
        for q, slots, counted in zip(queries, indices, all_counted, strict=True):
            own = keys[slots[counted]]
            scores = q @ own.T * self.softmax_scale
            with_sinks, without = torch.cat([sinks, scores], 1), torch.cat([none, scores], 1)
            out = with_sinks.softmax(1)[:, 1:] @ own[:, : variant.rank]
            rows.append((out, with_sinks.logsumexp(1), without.logsumexp(1), without.amax(1)))
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    def attend(self, backend, arguments=None, function=foveal.sparse_mla, **options):
        options = {"softmax_scale": self.softmax_scale, "return_lse": True, **options}
        return function(**(arguments or self.lay_out()), backend=backend, **options)

    def plan(self, backend, **options):
        return self.attend(backend, None, partial(foveal.plan, foveal.sparse_mla), **options)

    def check(self, backend, arguments=None, **options):
        result = self.attend(backend, arguments, **options)
        assert_close(result, self.expected())
        return result


def random_problem(tokens, k, variant=PLAIN, slots=400, spoilt=0.2, device=DEVICE):
    """About a part `spoilt` of the entries select nothing, in every way that an int32 can."""
    slots += -slots % (variant.page_size or 1)
    q = torch.randn(tokens, variant.heads, variant.width, device=device)
    q /= Q_SCALE if variant.query.itemsize == 1 else 1
    keys = torch.randn(slots, variant.width // 32, 32, device=device)
    keys *= 0.25 + torch.rand(*keys.shape[:2], 1, device=device)  # so that scales differ
    keys /= KV_SCALE if variant.cache in (FN, FNUZ) else 1
    draw = partial(torch.randint, dtype=torch.int32, device=device)
    wrong = torch.tensor([-1, -1, -2, slots, slots + 1, INT_MIN, INT_MAX]).to(device, torch.int32)
    is_spoilt = torch.rand(tokens, k, device=device) < spoilt
    indices = torch.where(is_spoilt, wrong[draw(len(wrong), (tokens, k))], draw(slots, (tokens, k)))
    lengths = draw(k // 2, k + 1, (tokens,)) if variant.lengths else None
    sinks = 3 + 2 * torch.randn(variant.heads, device=device) if variant.sinks else None
    stored = encode(keys.flatten(1), variant.cache)
    return Problem(variant, q.to(variant.query), stored, indices, lengths, sinks)


def two_caches(tokens, k, extra_k, variant, page_size, **options):
    """The second cache is the smaller, so some slots that the first has are past it."""
    problem = random_problem(tokens, k, variant, **options)
    second = variant._replace(page_size=page_size)
    return replace(problem, extra=random_problem(tokens, extra_k, second, 150, **options))
