"""A batch of requests: which rows of the query and which parts of the cache belong to each."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from foveal.runtime import checks
from foveal.runtime.record import OptionalTensor
from foveal.runtime.sizes import minimum

MAX_REQUESTS = 8192
MAX_KEYS = 2**30  # of a request: positions are 32-bit, with room for KV tiles past the end
MAX_SLOTS = 2**31 - 1  # of a cache whose keys are selected by int32 indices
_REMEDY = "pass an int32 tensor on the query's device"


class Batch:
    """Index tensors that place each request. Make one with `ragged`, `paged` or `indexed`.

    Page numbers are int32, and lengths and offsets int32 or int64. The tensors are on the query's
    device, with any strides. They are wrapped, not copied, and only kernels read them: update them
    in place, and a captured CUDA graph follows.

    Without `q_indptr`, the requests share the query's tokens equally, in order. With it
    (`[requests + 1]`), request i has tokens `q_indptr[i]:q_indptr[i + 1]`, and tokens of no request
    see no key. A request's keys include those of its query tokens, which come last.
    """

    __slots__ = "_indices", "_page_size", "_prefixes"

    def __init__(
        self, *, _indices: "Indices", _prefixes: OptionalTensor = None, _page_size: int = 0
    ) -> None:
        self._indices, self._prefixes, self._page_size = _indices, _prefixes, _page_size

    @classmethod
    def ragged(cls, kv_indptr: torch.Tensor, *, q_indptr: torch.Tensor | None = None) -> "Batch":
        """Contiguous keys: request i has rows `kv_indptr[i]:kv_indptr[i + 1]` of the cache."""
        checks.check_type("kv_indptr", kv_indptr, torch.Tensor, _REMEDY)
        return cls(_indices=Indices(q_indptr, kv_indptr))

    @classmethod
    def paged(
        cls,
        kv_lens: torch.Tensor,
        block_table: torch.Tensor,
        *,
        q_indptr: torch.Tensor | None = None,
    ) -> "Batch":
        """A block table: request i has `kv_lens[i]` keys, in the pages `block_table[i]`.

        Entries past a request's last page are never followed.
        """
        checks.check_type("kv_lens", kv_lens, torch.Tensor, _REMEDY)
        checks.check_type("block_table", block_table, torch.Tensor, _REMEDY)
        return cls(_indices=Indices(q_indptr, kv_lens=kv_lens, table=block_table))

    @classmethod
    def indexed(
        cls,
        kv_indptr: torch.Tensor,
        kv_indices: torch.Tensor,
        last_page_lens: torch.Tensor | None = None,
        *,
        q_indptr: torch.Tensor | None = None,
    ) -> "Batch":
        """A page list: request i has the pages `kv_indices[kv_indptr[i]:kv_indptr[i + 1]]`.

        The last of them holds `last_page_lens[i]` keys. For pages of one token it is not read.
        """
        checks.check_type("kv_indptr", kv_indptr, torch.Tensor, _REMEDY)
        checks.check_type("kv_indices", kv_indices, torch.Tensor, _REMEDY)
        return cls(
            _indices=Indices(q_indptr, kv_indptr, table=kv_indices, last_page_lens=last_page_lens)
        )


def check_batch(batch: object) -> None:
    if not isinstance(batch, Batch):
        checks.check_type(
            "batch", batch, Batch, "make one with foveal.Batch.paged, .indexed or .ragged"
        )


def check_indices(
    name: str, x: torch.Tensor, shape: list[int | str], device: torch.device, remedy: str
) -> None:
    """Check that `x` is an int32 tensor of this shape. `remedy` is for a wrong shape."""
    checks.check_tensor(name, x, [torch.int32], device)
    checks.check_shape(name, x, shape, remedy=remedy)


def check_lengths(
    name: str, x: torch.Tensor, shape: list[int | str], device: torch.device, remedy: str
) -> None:
    """Do `check_indices` for lengths or offsets, which may also be int64."""
    checks.check_tensor(name, x, [torch.int32, torch.int64], device)
    checks.check_shape(name, x, shape, remedy=remedy)


class Indices(NamedTuple):
    """A Batch's index tensors, as a group in an op's record.

    Ragged keys have `kv_indptr` alone. A block table has `kv_lens` and a two-dimensional `table`,
    and a page list has `kv_indptr` and a flat one. With `kv_lens` alone, the cache is unpaged.
    """

    q_indptr: OptionalTensor = None
    kv_indptr: OptionalTensor = None
    kv_lens: OptionalTensor = None
    table: OptionalTensor = None
    last_page_lens: OptionalTensor = None

    @property
    def size(self) -> int:
        return self.kv_indptr.shape[0] - 1 if self.kv_lens is None else self.kv_lens.shape[0]

    @property
    def table_name(self) -> str:
        return "kv_indices" if self.kv_lens is None else "block_table"

    @property
    def is_ragged(self) -> bool:
        """The cache has no axis of pages."""
        return self.table is None and self.kv_lens is None

    @property
    def is_unpaged(self) -> bool:
        """Page i is all of request i's cache."""
        return self.table is None and self.kv_lens is not None

    def most_keys(self, pages: int, page_size: int) -> int:
        """The longest request that tensors of these shapes can describe."""
        if not self.is_ragged:
            pages = 1 if self.is_unpaged else self.table.shape[-1]
        return minimum(pages * page_size, MAX_KEYS)

    def as_pages(self, x: torch.Tensor) -> torch.Tensor:
        """Part of a cache with all four axes. Ragged keys count as pages of one token."""
        x = x.unsqueeze(1) if self.is_ragged else x
        return x.unsqueeze(2) if x.ndim == 3 else x

    def for_pages(self, page_size: int) -> "Indices":
        """A page of one token is always full, and callers disagree on what to pass for it."""
        return self._replace(last_page_lens=None) if page_size == 1 else self

    def check(
        self, tokens: int, page_size: int, device: torch.device, most: int = MAX_REQUESTS
    ) -> None:
        each, offsets = "give one for each request", "give each request's start, then the end"
        if self.kv_lens is None:
            check_lengths("kv_indptr", self.kv_indptr, ["requests + 1"], device, offsets)
            if self.size < 0:
                raise ValueError("kv_indptr has shape [0]; an empty batch has kv_indptr = [0]")
            if self.table is not None:
                remedy = "flatten it, or use Batch.paged"
                check_indices("kv_indices", self.table, ["pages"], device, remedy)
        else:
            check_lengths("kv_lens", self.kv_lens, ["requests"], device, each)
            if self.table is not None:
                remedy = "give a row for each request"
                check_indices("block_table", self.table, [self.size, "pages"], device, remedy)
        checks.check_limit("batch", self.size, most, "requests")
        if self.last_page_lens is not None:
            check_lengths("last_page_lens", self.last_page_lens, [self.size], device, each)
        elif self.kv_lens is None and page_size > 1:
            raise ValueError(f"last_page_lens is None, but pages hold {page_size} tokens; {each}")
        if self.q_indptr is not None:
            check_lengths("q_indptr", self.q_indptr, [self.size + 1], device, offsets)
        elif (tokens % self.size or not tokens) if self.size else tokens:
            raise ValueError(
                f"q has {tokens} tokens for {self.size} requests; pass as many for each request,"
                " or give the batch a q_indptr that says whose they are"
            )

    def on_host(self, added: int = 0) -> "Indices":
        """Copies, with `added` more keys in `kv_lens`. A graph capture cannot wait for them."""
        checks.check_host_may_read("index tensors", self.device)
        host = Indices(*(None if x is None else x.cpu().long() for x in self))
        return host._replace(kv_lens=host.kv_lens + added) if added else host

    def check_contents(
        self,
        tokens: int,
        pages: int,
        page_size: int,
        first_key: Callable[[int, int, int], int] = lambda request, tokens, keys: 0,
    ) -> list[tuple[int, int]]:
        """Read the tensors on the host. Returns each request's numbers of tokens and keys.

        Pages that lie before a request's `first_key` are never read, and may be anything.
        """
        host = self.on_host()
        if host.q_indptr is not None:
            check_offsets("q_indptr", host.q_indptr, tokens)
        if host.kv_lens is not None:
            width = 1 if host.is_unpaged else host.table.shape[1]
            _check_range("kv_lens", host.kv_lens, 0, width * page_size)
        else:
            end = pages if host.table is None else len(host.table)
            check_offsets("kv_indptr", host.kv_indptr, end)
        if host.last_page_lens is not None:
            used = torch.where(host.kv_indptr.diff() > 0, host.last_page_lens, 0)
            _check_range("last_page_lens", used, 0, page_size)
        sizes = []
        for request, (rows, owned, length) in enumerate(host.requests(tokens, page_size)):
            checks.check_limit(f"request {request}", length, MAX_KEYS, "keys")
            sizes.append((rows.stop - rows.start, length))
            if unread := first_key(request, *sizes[-1]) // page_size:
                owned = torch.cat([owned[:unread] * 0, owned[unread:]])
            _check_range(f"request {request}'s pages in {host.table_name}", owned, 0, pages - 1)
        return sizes

    @property
    def device(self) -> torch.device:
        return (self.kv_indptr if self.kv_lens is None else self.kv_lens).device

    def requests(self, tokens: int, page_size: int) -> Iterator[tuple[slice, torch.Tensor, int]]:
        """Each request's rows of q, its pages and its number of keys. Reads device memory."""
        if self.q_indptr is None:
            rows = [request * tokens // max(self.size, 1) for request in range(self.size + 1)]
        else:
            rows = self.q_indptr.tolist()
        starts = None if self.kv_indptr is None else self.kv_indptr.tolist()
        for request in range(self.size):
            if starts is None:
                length = int(self.kv_lens[request])
                row = self.kv_lens.new_tensor([request]) if self.is_unpaged else self.table[request]
                pages = row[: -(-length // page_size)]
            else:
                start, stop = starts[request : request + 2]
                if self.table is None:
                    pages = torch.arange(start, stop, device=self.device)
                else:
                    pages = self.table[start:stop]
                length = len(pages) * page_size
                if length and self.last_page_lens is not None:
                    length += int(self.last_page_lens[request]) - page_size
            yield slice(rows[request], rows[request + 1]), pages, length


def room_of(cache: torch.Tensor, block_table: torch.Tensor | None) -> int:
    """The keys that a request has room for: in its row of the table, or else in one page."""
    return cache.shape[1] * (1 if block_table is None else block_table.shape[1])


def check_offsets(name: str, offsets: torch.Tensor, end: int) -> None:
    """Check on the host that offsets rise from 0 to at most `end`."""
    _check_range(name, offsets, 0, end)
    _check_range(f"the steps of {name}", offsets.diff(), 0, end)


def _check_range(name: str, values: torch.Tensor, low: int, high: int) -> None:
    wrong = ((values < low) | (values > high)).nonzero()
    if len(wrong):
        at = int(wrong[0])
        raise ValueError(
            f"{name}: entry {at} is {int(values[at])}; pass a value from {low} to {high}"
        )
