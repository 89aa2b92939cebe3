"""The indexer of DeepSeek's sparse attention: its logits, an exact top-k, and both together."""

from typing import Any, NamedTuple

import torch

from foveal.formats import (
    FLOAT_DTYPES,
    FP8,
    FP8_DTYPES,
    INDEXER,
    INDEXER_SIZES,
    Quantized,
    format_of,
    parts_of,
)
from foveal.ops.batch import (
    MAX_REQUESTS,
    MAX_SLOTS,
    check_indices,
    check_lengths,
    check_offsets,
    room_of,
)
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.op import Op
from foveal.runtime.record import OptionalTensor, Result
from foveal.runtime.sizes import cdiv, maximum, minimum, next_power_of_2, specialized
from foveal.runtime.target import Target, target_of

MAX_HEADS = 64
MAX_ROWS = 2**24
MAX_COLUMNS = 2**30  # Kernels count columns in 32 bits, and need room for tiles past the end.
MAX_K = 8192  # It is at most half a default chunk, so each level has less work than the one before.
DEFAULT_CHUNK = 16384  # A top-k CTA of every back end can hold at least this many columns.
BLOCK_SIZES = 1, 2, 4, 8, 16, 32, 64, 128
_MIN_CHUNK = 4096
_DEFAULT_BYTES = 2**30


class IndexerInputs(NamedTuple):
    """What the logits are computed from. A row is one query token, with all its heads."""

    q: torch.Tensor  # [rows, heads, head dim]
    k: torch.Tensor  # [keys, head dim], or with a table [pages, page size, head dim], or records
    weights: torch.Tensor
    ends: torch.Tensor
    k_scale: OptionalTensor = None  # like k without its last axis; None if k has records
    starts: OptionalTensor = None
    block_table: OptionalTensor = None
    q_indptr: OptionalTensor = None
    blocks: OptionalTensor = None  # [rows, n]: the only blocks of keys that have logits
    block_size: int = 0

    @property
    def columns(self) -> int:
        """The most logits of a row."""
        return self.keys if self.blocks is None else self.blocks.shape[1] * self.block_size

    @property
    def page_size(self) -> int:
        return 1 if self.block_table is None else self.k.shape[1]

    @property
    def keys(self) -> int:
        return max_keys(self.k, self.block_table)

    @property
    def tokens(self) -> int:
        """The most rows that share their keys. Only a table without a `q_indptr` limits them."""
        if self.block_table is None or self.q_indptr is not None:
            return self.q.shape[0]
        return self.q.shape[0] // maximum(self.block_table.shape[0], 1)

    def pages(self) -> tuple[torch.Tensor, torch.Tensor]:
        """View the codes as [pages, page size, head dim], and the scales as [pages, page size]."""
        if self.k_scale is None:
            codes, scales = INDEXER.split("k", self.k.flatten(2), None, self.q.shape[2])
            return codes.view(self.q.dtype), scales.view(torch.float32)[..., 0]
        if self.block_table is None:
            return self.k[:, None], self.k_scale[:, None]
        return self.k, self.k_scale


class IndexerLogits(NamedTuple):
    inputs: IndexerInputs
    out: Result
    fill: bool
    is_packed: bool = False  # Each row starts with its first key. DeepGEMM's callers may ask that.

    @property
    def keys(self) -> int:
        keys = self.inputs.keys
        return (
            keys
            if self.is_packed or self.inputs.blocks is not None
            else minimum(keys, self.out.shape[1])
        )


class TopK(NamedTuple):
    logits: torch.Tensor
    out: Result
    selected: int  # how many columns each row selects
    starts: OptionalTensor = None
    ends: OptionalTensor = None
    block_table: OptionalTensor = None
    page_size: int = 0
    q_indptr: OptionalTensor = None
    positions: bool = False
    block_size: int = 0  # the columns of a block, for `top_blocks`


class SelectKeys(NamedTuple):
    inputs: IndexerInputs
    out: Result
    selected: int  # how many keys each row selects
    max_scratch_bytes: int
    positions: bool = False

    @property
    def padded_keys(self) -> int:
        """The columns of a row of logits in scratch, which starts at a multiple of 32 bytes."""
        return maximum(cdiv(self.inputs.columns, 8), 1) * 8

    @property
    def logits_bytes(self) -> int:
        """The scratch of a row's logits. Those of blocks also have their keys there."""
        return self.padded_keys * (4 if self.inputs.blocks is None else 8)

    def row_bytes(self, target: Target) -> int:
        """The scratch of one row, with default chunks, so that a budget suits every back end."""
        levels = top_k_levels(self.inputs.columns, self.selected, DEFAULT_CHUNK, target)
        return self.logits_bytes + levels.row_bytes


def owner_bytes(x: IndexerInputs | TopK, rows: int) -> int:
    """The scratch in which kernels note each row's request."""
    return 0 if x.q_indptr is None else 4 * rows


class TopKLevels(NamedTuple):
    """The levels of a top-k. Each keeps the best of every chunk, until a row fits one chunk."""

    selected: int
    chunk: int
    widths: tuple[int, ...]  # the most candidates of a row at each level

    @property
    def row_bytes(self) -> int:
        """The scratch of one row. Each level's scores and columns are aligned to 16 bytes."""
        return 8 * sum(self.widths[1:])


def top_k_levels(columns: int, selected: int, max_chunk: int, target: Target) -> TopKLevels:
    if not target.is_gpu:  # The interpreter gets small chunks, so that tests reach every level.
        max_chunk = maximum(4 * next_power_of_2(selected), 256)
    chunk = specialized(minimum(maximum(next_power_of_2(columns), _MIN_CHUNK), max_chunk))
    widths = [columns]
    while widths[-1] > chunk:
        widths.append(cdiv(cdiv(widths[-1], chunk) * selected, 4) * 4)
    return TopKLevels(selected, chunk, tuple(widths))


def new_rows(name: str, like: torch.Tensor, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a result with as many rows as `like`, which errors call `name`."""
    rows = like.shape[0] if like.ndim else 0
    if rows > MAX_ROWS:
        checks.check_limit(name, rows, MAX_ROWS, "rows")
    return new_tensor(like, (rows, columns), dtype)


def _check_ranges(x: IndexerInputs | TopK, rows: int, device: torch.device) -> None:
    for name, bounds in (("starts", x.starts), ("ends", x.ends)):
        if bounds is not None:
            check_lengths(name, bounds, [rows], device, "give one for each row")
    if x.block_table is None:
        if x.q_indptr is not None:
            raise ValueError("q_indptr is given, but block_table is None; pass both, or neither")
        return
    remedy = "give a row for each request"
    check_indices("block_table", x.block_table, ["requests", "pages"], device, remedy)
    requests = x.block_table.shape[0]
    if x.q_indptr is not None:
        remedy = "give each request's first row, then the end"
        check_lengths("q_indptr", x.q_indptr, [requests + 1], device, remedy)
        checks.check_limit("q_indptr", requests, MAX_REQUESTS, "requests")
    elif rows % requests if requests else rows:
        raise ValueError(
            f"block_table has {requests} requests for {rows} rows; pass as many rows for each"
            " request, or a q_indptr that says whose they are"
        )


def requests_of_rows(x: IndexerInputs | TopK, rows: int) -> torch.Tensor:
    """Return each row's request, or -1 if it has none, on the host. Without a table it is 0."""
    row = torch.arange(rows, device="cpu")
    if x.q_indptr is None:
        return row * (1 if x.block_table is None else len(x.block_table)) // max(rows, 1)
    offsets = x.q_indptr.cpu().long().contiguous()
    check_offsets("q_indptr", offsets, rows)
    return torch.searchsorted(offsets, row, right=True).remainder(len(offsets)) - 1


def _check_pages_read(x: IndexerInputs | TopK, shape: tuple[int, ...], pages: int) -> None:
    """Check that each entry that a row's range meets is a page. `shape` is [rows, columns].

    Ranges need no check, because kernels clamp them.
    """
    if x.block_table is None:
        return
    checks.check_host_may_read("block_table", x.block_table.device)
    (rows, columns), table, page_size = shape, x.block_table.cpu(), x.page_size
    request = requests_of_rows(x, rows)
    end = torch.full_like(request, columns) if x.ends is None else x.ends.cpu().long()
    end = end.clamp(0, columns).where(request >= 0, 0)
    start = 0 * end if x.starts is None else x.starts.cpu().clamp_min(0).minimum(end)
    if isinstance(x, IndexerInputs) and x.blocks is not None:  # each block is a range of its own
        blocks, stop = x.blocks.cpu().long(), end[:, None]
        start = (start[:, None] + blocks * x.block_size).where(blocks >= 0, stop).minimum(stop)
        start, end = start.flatten(), (start + x.block_size).minimum(stop).flatten()
        request = request.repeat_interleave(blocks.shape[1])
    first, is_bad = start // page_size, (table < 0) | (table >= pages)
    bad_before = torch.nn.functional.pad(is_bad.cumsum(1), (1, 0, 0, 1))  # and a row for -1
    is_met = bad_before[request, -(-end // page_size)] > bad_before[request, first]
    for nth in (is_met & (start < end)).nonzero()[:1, 0].tolist():
        own, at = int(request[nth]), int(first[nth])
        at += int(is_bad[own, at:].byte().argmax())
        raise ValueError(
            f"block_table[{own}, {at}] is {int(table[own, at])}; pass a page from 0 to {pages - 1}"
        )


def max_keys(k: torch.Tensor, table: Any) -> int:
    """Return the most keys that a row can have, or 0 for arguments that the checks will refuse."""
    if table is None:
        return k.shape[:1].numel()
    return room_of(k, table) if k.ndim > 1 and getattr(table, "ndim", 0) == 2 else 0


def key_parts(k: Quantized) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the data and the scales of k. The scales are None if its pages hold them."""
    remedy = (
        f"pass foveal.Quantized(codes, scales), or foveal.Quantized(pages, format={INDEXER.name!r})"
    )
    checks.check_type("k", k, Quantized, remedy)
    data, scale, format = parts_of("k", k)
    checks.check_type("k.data", data, torch.Tensor, remedy)
    flavour = format_of(data, None).name if data.dtype in FP8_DTYPES else None
    if format not in ((INDEXER.name,) if scale is None else (None, flavour)):
        found = "no scale" if scale is None else f"a scale and dtype {data.dtype}"
        raise TypeError(f"k has format {format!r} and {found}; {remedy}")
    return data, scale


def _check_inputs(x: IndexerInputs) -> None:
    q, device = x.q, x.q.device
    checks.check_tensor(
        "q", q, FP8_DTYPES, remedy="pass FP8 codes, and fold their scales into weights"
    )
    checks.check_shape("q", q, ["rows", "heads", "size"], remedy="flatten the batch axes")
    if not 1 <= q.shape[1] <= MAX_HEADS or q.shape[2] not in INDEXER_SIZES:
        raise ValueError(
            f"q has shape {list(q.shape)}; pass 1 to {MAX_HEADS} heads of a size in {INDEXER_SIZES}"
        )
    checks.check_limit("q", q.shape[0], MAX_ROWS, "rows")
    checks.check_unit_stride("q", q)
    checks.check_tensor("weights", x.weights, [torch.float32], device)
    checks.check_shape("weights", x.weights, q.shape[:2], remedy="give one for each row and head")
    checks.check_type("ends", x.ends, torch.Tensor, "pass where each row's keys end")
    _check_ranges(x, q.shape[0], device)
    if x.k_scale is None:
        _check_records(x)
    else:
        checks.check_tensor("k.data", x.k, [q.dtype], device, "store it like q")
        leading = ["keys"] if x.block_table is None else ["pages", "page_size"]
        remedy = "pass keys of q's size, in pages if and only if there is a block_table"
        checks.check_shape("k.data", x.k, [*leading, q.shape[2]], remedy=remedy)
        checks.check_unit_stride("k.data", x.k)
        checks.check_tensor("k.scale", x.k_scale, [torch.float32], device)
        checks.check_shape("k.scale", x.k_scale, x.k.shape[:-1], remedy="give one for each key")
    if x.page_size < 1:
        raise ValueError("k.data has pages of 0 keys; pass a page size from 1 up")
    checks.check_limit("a row", x.keys, MAX_COLUMNS, "keys")
    if x.blocks is not None:
        check_indices("blocks", x.blocks, [q.shape[0], "n"], device, "pass what top_blocks returns")
        checks.check_limit("blocks", x.columns, MAX_COLUMNS, "keys in a row")


def _check_block_size(size: int) -> None:
    if not checks.is_count(size, 1) or size not in BLOCK_SIZES:
        raise ValueError(f"block_size is {size!r}; pass a power of two up to {BLOCK_SIZES[-1]}")


def _inputs_of(
    q: torch.Tensor, k: Quantized, weights: torch.Tensor, ends: torch.Tensor,
    starts: OptionalTensor, table: OptionalTensor, q_indptr: OptionalTensor,
    blocks: OptionalTensor, size: int | None,
) -> IndexerInputs:  # fmt: skip
    """Return the record of the arguments that `indexer_logits` and `select_keys` share."""
    checks.check_type("q", q, torch.Tensor, "pass FP8 codes, and fold their scales into weights")
    data, scale = key_parts(k)
    if (blocks is None) != (size is None):
        found = "blocks is None" if blocks is None else "blocks is given"
        raise ValueError(f"block_size is {size!r}, but {found}; pass both or neither")
    if size is not None:
        _check_block_size(size)
    return IndexerInputs(q, data, weights, ends, scale, starts, table, q_indptr, blocks, size or 0)


def _check_records(x: IndexerInputs) -> None:
    checks.check_tensor("k.data", x.k, INDEXER.dtypes, x.q.device)
    remedy = f"quantise q to that, as {INDEXER.name!r} does its keys on every device"
    checks.check_tensor("q", x.q, FP8.dtypes, remedy=remedy)
    if x.block_table is None:
        raise ValueError(
            f"k has format {INDEXER.name!r}, but block_table is None; pass its pages' table"
        )
    INDEXER.check("k", x.k, None, has_heads=False)
    if (size := INDEXER.values_shape("k", x.k)[-1]) != x.q.shape[2]:
        raise ValueError(
            f"k.data has shape {list(x.k.shape)}, which is for keys of {size}; pass pages for keys"
            " of q's size"
        )


def _check_pages(x: IndexerInputs, columns: int) -> None:
    _check_pages_read(x, (x.q.shape[0], columns), x.k.shape[0])


def _check_logits(call: IndexerLogits) -> None:
    _check_inputs(x := call.inputs)
    columns = "columns" if x.blocks is None else x.columns
    checks.check_out("out", call.out, [x.q.shape[0], columns], FLOAT_DTYPES[::-1], x.q.device)
    if x.blocks is not None and not call.fill:
        raise ValueError("fill is False, but with blocks every column is written; drop fill")
    checks.check_limit("out", call.out.shape[1], MAX_COLUMNS, "columns")


def _check_top_k(call: TopK) -> None:
    logits, table, page_size = call.logits, call.block_table, call.page_size
    checks.check_tensor("logits", logits, FLOAT_DTYPES[::-1])
    checks.check_shape("logits", logits, ["rows", "columns"], remedy="flatten the batch axes")
    checks.check_unit_stride("logits", logits)
    checks.check_limit("logits", logits.shape[0], MAX_ROWS, "rows")
    checks.check_limit("logits", logits.shape[1], MAX_COLUMNS, "columns")
    _check_ranges(call, logits.shape[0], logits.device)
    if table is not None and table.shape[1] * page_size < logits.shape[1]:
        raise ValueError(
            f"block_table has {table.shape[1]} pages of {page_size} for {logits.shape[1]} columns;"
            f" pass logits[:, :{table.shape[1] * page_size}]"
        )
    shape = [logits.shape[0], call.selected]
    checks.check_out("out", call.out, shape, [torch.int32], logits.device)


def _check_top_k_contents(call: TopK) -> None:
    """Check that the slots of every page in range fit int32. The cache's size is not known."""
    _check_pages_read(call, call.logits.shape, MAX_SLOTS // max(call.page_size, 1))


def _check_select(call: SelectKeys) -> None:
    _check_inputs(x := call.inputs)
    checks.check_out("out", call.out, [x.q.shape[0], call.selected], [torch.int32], x.q.device)
    checks.check_limit("k.data", x.k.shape[0] * x.page_size, MAX_SLOTS, "slots")
    least = call.row_bytes(target_of(x.q.device)) + owner_bytes(x, x.q.shape[0])
    if call.max_scratch_bytes < least:
        raise ValueError(
            f"max_scratch_bytes is {call.max_scratch_bytes}, too little for one row of {x.columns}"
            f" keys; pass at least {least}"
        )


INDEXER_LOGITS = Op(
    "indexer_logits", "indexer", IndexerLogits, _check_logits,
    lambda call: _check_pages(call.inputs, call.keys),
)  # fmt: skip
TOP_K = Op("top_k", "indexer", TopK, _check_top_k, _check_top_k_contents)
TOP_BLOCKS = Op("top_blocks", "indexer", TopK, _check_top_k)
SELECT_KEYS = Op(
    "select_keys", "indexer", SelectKeys, _check_select,
    lambda call: _check_pages(call.inputs, call.inputs.keys),
)  # fmt: skip


def new_logits(q: torch.Tensor, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Allocate logits whose rows are aligned to 32 bytes or more, whatever their length."""
    checks.check_limit("a row", columns, MAX_COLUMNS, "keys")  # The allocator's error says less.
    padded = new_rows("q", q, columns + -columns % 16, dtype)
    return padded[..., :columns] if columns % 16 else padded


def indexer_logits(
    q: torch.Tensor,
    k: Quantized,
    weights: torch.Tensor,
    ends: torch.Tensor,
    *,
    starts: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    q_indptr: torch.Tensor | None = None,
    blocks: torch.Tensor | None = None,
    block_size: int | None = None,
    fill: bool = True,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`logits[m, n] = k.scale[n] * sum_h weights[m, h] * relu(q[m, h] . k[n])`, in range.

    Args:
        q: FP8 `[rows, heads, size]`, with 1 to 64 heads of 32, 64 or 128. Fold any scale of its own
            into `weights`.
        k: `Quantized(codes, scales)` with codes `[keys, size]` like q and a float32 scale for each
            key. With a table the keys are `[pages, page_size]`, or pages of "fp8_indexer" records.
        weights: Float32 `[rows, heads]`, of any sign.
        ends, starts: Int32 or int64 `[rows]`. A row has the keys `starts[row]:ends[row]`, clamped
            to the keys and to the columns of `out`. The default start is 0.
        block_table: Int32 `[requests, pages]`. Keys are then positions within a row's request.
        q_indptr: `[requests + 1]`, with a table: request i has rows `q_indptr[i]:q_indptr[i + 1]`,
            and a row of no request has no keys. Without it, requests share the rows equally.
        blocks, block_size: Int32 `[rows, n]`, as `top_blocks` returns it. Only those blocks' keys
            get logits, one block after another, in `n * block_size` columns. A column whose key is
            outside the row's range, as for a block of -1, is -inf.
        fill: Whether columns outside a row's range become -inf. Otherwise they are not written.
        out: `[rows, columns]` in float32 (the default), bfloat16 or float16. By default it has a
            column for each key, and its rows are padded, so it need not be contiguous.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".
    """
    inputs = _inputs_of(q, k, weights, ends, starts, block_table, q_indptr, blocks, block_size)
    checks.check_flag("fill", fill)
    if is_new := out is None:
        count = getattr(blocks, "shape", (0, 0))[1:2]  # the op refuses other blocks
        out = new_logits(
            q, sum(count) * block_size if block_size else max_keys(inputs.k, block_table)
        )
    return INDEXER_LOGITS(IndexerLogits(inputs, out, fill), backend, is_new)


def top_k(
    logits: torch.Tensor,
    count: int,
    ends: torch.Tensor | None = None,
    *,
    starts: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    page_size: int | None = None,
    q_indptr: torch.Tensor | None = None,
    positions: bool = False,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The columns of each row's `count` largest logits: exact, and the same on every run.

    Of equal logits the lower column wins. NaN counts as -inf, and -0 as 0.

    Args:
        logits: `[rows, columns]` in float32, bfloat16 or float16.
        count: From 1 to 8192.
        ends, starts: Int32 or int64 `[rows]`. A row has the columns `starts[row]:ends[row]`,
            clamped to those of `logits`, and the others may hold anything. The defaults are all.
        block_table, page_size: With an int32 `[requests, pages]`, column c comes back as
            `block_table[request, c // page_size] * page_size + c % page_size`, which is what
            `sparse_mla` takes.
        q_indptr: Which rows each request of the table has, as for `indexer_logits`.
        positions: Return positions within a row's request. Without a table those count from
            `starts`, and with one they are the columns, and not slots.
        out: Int32 `[rows, count]`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`: columns of `logits` in ascending order, and then -1 if a row has too few.
    """
    checks.check_type("logits", logits, torch.Tensor, "pass what indexer_logits returns")
    checks.check_count("count", count, 1, MAX_K)
    checks.check_flag("positions", positions)
    if block_table is None and page_size is not None:
        raise ValueError(
            f"page_size is {page_size!r}, but block_table is None; pass both or neither"
        )
    if block_table is not None:
        checks.check_count("page_size", page_size, 1, MAX_COLUMNS)
    if is_new := out is None:
        out = new_rows("logits", logits, count, torch.int32)
    call = TopK(logits, out, count, starts, ends, block_table, page_size or 0, q_indptr, positions)
    return TOP_K(call, backend, is_new)


def top_blocks(
    logits: torch.Tensor,
    count: int,
    block_size: int,
    ends: torch.Tensor | None = None,
    *,
    starts: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Each row's last block of columns, and the `count - 1` others with the largest logit in them.

    Args:
        logits, count, ends, starts, out, backend: As for `top_k`.
        block_size: A power of two up to 128. Block n begins at column `start + n * block_size`.

    Returns:
        `out`: blocks in ascending order, and then -1. `select_keys` takes them as `blocks`.
    """
    checks.check_type("logits", logits, torch.Tensor, "pass what indexer_logits returns")
    checks.check_count("count", count, 1, MAX_K)
    _check_block_size(block_size)
    if is_new := out is None:
        out = new_rows("logits", logits, count, torch.int32)
    call = TopK(logits, out, count, starts, ends, block_size=block_size)
    return TOP_BLOCKS(call, backend, is_new)


def select_keys(
    q: torch.Tensor,
    k: Quantized,
    weights: torch.Tensor,
    ends: torch.Tensor,
    count: int,
    *,
    starts: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    q_indptr: torch.Tensor | None = None,
    blocks: torch.Tensor | None = None,
    block_size: int | None = None,
    positions: bool = False,
    max_scratch_bytes: int = _DEFAULT_BYTES,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`top_k` of `indexer_logits`, with the same result, but without all the logits at once.

    Args:
        q, k, weights, ends, starts, block_table, q_indptr: As for `indexer_logits`.
        blocks, block_size: Select only among the keys of these blocks, from `top_blocks`.
        count: How many keys each row selects, from 1 to 8192.
        positions: As for `top_k`.
        max_scratch_bytes: The most that the kernels take from PyTorch's allocator, besides `out`.
            The reference refuses the same budgets, but works in float64 and takes more.
        out: Int32 `[rows, count]`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`: each row's keys in the order of their positions, and then -1. With a table they are
        slots of the cache, `page * page_size + offset`. `sparse_mla` takes either as it is.
    """
    inputs = _inputs_of(q, k, weights, ends, starts, block_table, q_indptr, blocks, block_size)
    checks.check_count("count", count, 1, MAX_K)
    checks.check_flag("positions", positions)
    if not checks.is_count(max_scratch_bytes, 0):
        raise ValueError(f"max_scratch_bytes is {max_scratch_bytes!r}; pass a Python int from 0 up")
    if is_new := out is None:
        out = new_rows("q", q, count, torch.int32)
    call = SelectKeys(inputs, out, count, min(max_scratch_bytes, 2**62), positions)
    return SELECT_KEYS(call, backend, is_new)
