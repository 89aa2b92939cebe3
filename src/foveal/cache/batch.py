"""A batch of requests: which rows of the query and which parts of the cache belong to each."""

import torch

from foveal.runtime.checks import check_type

_REMEDY = "pass an int32 tensor on the query's device"


class Batch:
    """Index tensors that place each request. Make one with `ragged`, `paged` or `indexed`.

    The tensors are int32, on the query's device, with any strides. They are wrapped, not copied,
    and only kernels read them: update them in place, and a captured CUDA graph follows.

    Without `q_indptr`, the requests share the query's tokens equally, in order. With it
    (`[requests + 1]`), request i has tokens `q_indptr[i]:q_indptr[i + 1]`, and tokens of no request
    see no key. A request's keys include those of its query tokens, which come last.
    """

    __slots__ = ("_indices",)
    _indices: tuple[torch.Tensor | None, ...]  # in the order of indices.Indices

    def __init__(self, *, _indices: tuple[torch.Tensor | None, ...]) -> None:
        self._indices = _indices

    @classmethod
    def ragged(cls, kv_indptr: torch.Tensor, *, q_indptr: torch.Tensor | None = None) -> "Batch":
        """Contiguous keys: request i has rows `kv_indptr[i]:kv_indptr[i + 1]` of the cache."""
        check_type("kv_indptr", kv_indptr, torch.Tensor, _REMEDY)
        return cls(_indices=(q_indptr, kv_indptr, None, None, None))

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
        check_type("kv_lens", kv_lens, torch.Tensor, _REMEDY)
        check_type("block_table", block_table, torch.Tensor, _REMEDY)
        return cls(_indices=(q_indptr, None, kv_lens, block_table, None))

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
        check_type("kv_indptr", kv_indptr, torch.Tensor, _REMEDY)
        check_type("kv_indices", kv_indices, torch.Tensor, _REMEDY)
        return cls(_indices=(q_indptr, kv_indptr, None, kv_indices, last_page_lens))


def check_batch(batch: object) -> None:
    if not isinstance(batch, Batch):
        check_type("batch", batch, Batch, "make one with foveal.Batch.paged, .indexed or .ragged")
