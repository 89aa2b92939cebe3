"""Problems for the indexer's logits, their layout in memory, and their answer in float64."""

from dataclasses import dataclass

import torch

import foveal
from support.indexer_variants import Variant
from support.machine import DEVICE, HAS_GPU
from support.mla_variants import FN

WILD = 2**31 - 1
HAS_SHORT_SUMS = (
    HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() in [(8, 9), (9, 0)]
)


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.itemsize])


def assert_same_bits(x, y):
    assert x.dtype == y.dtype and torch.equal(bits(x), bits(y))


def framed(rows, columns, dtype, offset=0, device=DEVICE):
    """Return junk, and a view in the middle of it whose rows are aligned but for the offset."""
    width = (columns + 47) // 16 * 16
    frame = torch.randint(2, 256, (rows + 2, width * dtype.itemsize), dtype=torch.uint8)
    frame = frame.to(device).view(dtype)
    return frame, frame[1:-1, 16 + offset : 16 + offset + columns]


def assert_margin_untouched(frame, before, out):
    rest = frame.clone()
    place = out.shape, out.stride(), out.storage_offset()
    rest.as_strided(*place).copy_(before.as_strided(*place))
    assert_same_bits(rest, before)


def far_apart(x):
    """A copy with the same alignment, whose last row lies past 2**31 elements and 2**32 bytes."""
    step = x.stride(0) + (max(2**31, 2**32 // x.itemsize) // (len(x) - 1) // 64 + 1) * 64
    strides, offset = (step, *x.stride()[1:]), x.storage_offset() % 64
    last = sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
    memory = torch.empty(offset + last + 1, dtype=x.dtype, device=x.device)
    return memory.as_strided(x.shape, strides, offset).copy_(x)


def _with_gaps(x, gap):
    """Put `gap` bytes in front of each row. They are 0x7F and 0x80, the two flavours' NaNs."""
    if not gap:
        return x
    wide = x.new_full((*x.shape[:-1], gap + x.shape[-1]), 0x7F)
    wide[..., ::2] = 0x80
    wide[..., gap:] = x
    return wide[..., gap:]


def _strided(x):
    """Copy x so that its first axis is innermost, and no two elements are next to each other."""
    order = tuple(reversed(range(x.ndim)))
    return torch.stack([x.permute(order)] * 2, -1)[..., 1].permute(order)


@dataclass
class Problem:
    """The inputs of the logits on the CPU, with FP8 as bytes."""

    variant: Variant
    q: torch.Tensor  # [row, head, column]
    weights: torch.Tensor
    keys: torch.Tensor  # [request, position, column]; one request has all rows without a table
    scales: torch.Tensor
    starts: torch.Tensor
    ends: torch.Tensor

    @property
    def length(self):
        return self.keys.shape[1]

    def inside(self, columns=None, device="cpu"):
        """Bool [row, column]."""
        at = torch.arange(self.length if columns is None else columns, device=device)
        starts, ends = self.starts.to(device)[:, None], self.ends.to(device)[:, None]
        return (at >= starts) & (at < ends) & (at < self.length)

    def lay_out(self, device=DEVICE, poison=True):
        """Return the call's arguments. With poison, whatever no row needs is NaN or a wild page."""
        variant, nan = self.variant, 0x7F if self.variant.dtype == FN else 0x80
        inside = self.inside() | (not poison)
        owned = inside.unflatten(0, (len(self.keys), -1)).any(1)
        keys = self.keys.masked_fill(~owned[..., None], nan).flatten(0, 1)
        scales = self.scales.masked_fill(~owned, torch.nan).flatten()
        q = self.q.masked_fill(~inside.any(1)[:, None, None], nan).to(device)
        small = {"weights": self.weights, "ends": self.ends}
        if variant.starts:
            small["starts"] = self.starts
        if variant.is_paged:
            is_read = owned.unflatten(1, (-1, variant.page_size)).any(2)
            table = 1 + torch.randperm(is_read.numel())  # page 0 is no one's
            keys, scales = (
                x.new_full((1 + len(table), variant.page_size, *x.shape[1:]), junk).index_copy(
                    0, table, x.unflatten(0, (-1, variant.page_size))
                )
                for x, junk in ((keys, nan), (scales, torch.nan))
            )
            wild = torch.where(table % 2 == 0, WILD, -WILD)
            table = torch.where(is_read.flatten(), table, wild)
            small["block_table"] = table.view(is_read.shape).int()
        view = _strided if variant.gap else lambda x: x
        if variant.cache == "records":
            pages = torch.cat([keys.flatten(1), scales.view(torch.uint8)], 1).to(device)
            pages = _with_gaps(pages, variant.gap).unflatten(1, (variant.page_size, 1, -1))
            k = foveal.Quantized(pages, format="fp8_indexer")
        else:
            codes = _with_gaps(keys.to(device), variant.gap).view(variant.dtype)
            k = foveal.Quantized(codes, view(scales.to(device)))
        if variant.gap:
            q = _with_gaps(q.transpose(0, 1), variant.gap).transpose(0, 1)
        small = {name: view(x.to(device, copy=True)) for name, x in small.items()}
        return {"q": q.view(variant.dtype), "k": k, **small}

    def expected(self):
        """The logits of all keys, and what they would be if no weight were negative."""
        q, keys = (x.to(DEVICE).view(self.variant.dtype).double() for x in (self.q, self.keys))
        q, weights = (x.unflatten(0, (len(keys), -1)) for x in (q, self.weights.to(DEVICE)))
        total = size = 0
        for head in range(self.variant.heads):
            term = (q[:, :, head] @ keys.mT).clamp_min(0) * weights[:, :, head, None]
            total, size = total + term, size + term.abs()
        scales = self.scales.to(DEVICE)[:, None]
        return (total * scales).flatten(0, 1), (size * scales.abs()).flatten(0, 1)

    def assert_close(self, out, backend, fill=True):
        """Bound each row's L2 error, beyond that of any rounding to 16 bits."""
        assert len(out) == len(self.q)
        if fill:
            assert (out[~self.inside(out.shape[1], DEVICE)] == -torch.inf).all()
        expected, sizes = self.expected()
        columns = min(out.shape[1], self.length)
        found, inside = out[:, :columns].double(), self.inside(columns, DEVICE)
        errors = (found - expected[:, :columns]).abs()
        if out.itemsize == 2:
            info = torch.finfo(out.dtype)
            size = found.abs().clamp_min(info.tiny)  # a GPU's log2 is inexact at powers of two
            errors -= size / size.frexp().mantissa * info.eps / 4
        errors = errors.clamp_min(0).where(inside, 0).norm(dim=1)
        # A row with a few keys may have only products near 0, so it gets at least its usual size.
        usual = (sizes.square().mean(1) * inside.sum(1)).sqrt()
        sizes = sizes[:, :columns].where(inside, 0).norm(dim=1).maximum(usual)
        # The FP8 tensor cores of sm_89 and sm_90 keep about 13 bits of a sum.
        is_short = HAS_SHORT_SUMS and backend != "reference" and self.variant.dtype == FN
        worst = (errors / sizes.clamp_min(1e-300)).max().item()
        assert worst <= (1e-3 if is_short else 1e-5)

    def new_out(self, columns=None, device=DEVICE):
        columns = self.length if columns is None else columns
        return framed(len(self.q), columns, self.variant.out, int(self.variant.gap > 0), device)

    def check(self, backend, given=None, columns=None, fill=True):
        """Compute the logits, and assert that they are right and have overwritten nothing else."""
        frame, out = self.new_out(columns)
        before, junk = frame.clone(), out.clone()
        given = given or self.lay_out()
        assert foveal.indexer_logits(**given, fill=fill, out=out, backend=backend) is out
        self.assert_close(out, backend, fill)
        assert_margin_untouched(frame, before, out)
        if not fill:
            outside = ~self.inside(out.shape[1], DEVICE)
            assert_same_bits(out[outside], junk[outside])
        return out


def random_problem(variant, spans, length):
    """A row for each (start, end), repeated until the rows suit the variant's kernel.

    The keys are rounded up to whole pages. Every other row has no negative weight.
    """
    spans = torch.as_tensor(spans, dtype=torch.int32)
    requests = -(-len(spans) // variant.tokens) if variant.is_paged else 1
    rows = max(requests * variant.tokens, len(spans))
    assert variant.is_paged or variant.has_q_tiles == (rows >= 16)
    starts, ends = spans[torch.arange(rows) % len(spans)].T.contiguous()
    length += -length % variant.page_size
    q, keys = (
        bits(torch.randn(*shape, variant.size).to(variant.dtype))
        for shape in ((rows, variant.heads), (requests, length))
    )
    weights, scales = torch.randn(rows, variant.heads), torch.rand(requests, length) + 0.3
    weights[::2].abs_()
    return Problem(variant, q, weights, keys, scales, starts * variant.starts, ends)


def random_spans(rows, length):
    return torch.randint(0, length + 1, (rows, 2)).sort().values


def causal_spans(rows, length):
    return [(0, length - rows + 1 + row) for row in range(rows)]


def refill(given, others):
    """Copy the tensors of some arguments into those of others, which have the same shapes."""
    for name, x in given.items():
        if isinstance(x, foveal.Quantized):
            refill(_parts(x), _parts(others[name]))
        elif isinstance(x, torch.Tensor):
            bits(x).copy_(bits(others[name]))


def _parts(k):
    return {"data": k.data, "scale": k.scale}
