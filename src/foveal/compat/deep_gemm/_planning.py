"""DeepGEMM's calls that divide the work. Foveal's kernels do that themselves, at every launch."""

import torch

from foveal.indexer.ranges import MAX_COLUMNS
from foveal.runtime.checks import check_count, check_shape, check_tensor

_MOST_SMS = 2**16
_num_sms = 0  # as set, or 0 for all


def _all_sms() -> int:
    if not torch.cuda.is_available():
        return 1
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def get_num_sms() -> int:
    """What `set_num_sms` was given, or else the current GPU's SMs, or 1 without a GPU."""
    return _num_sms or _all_sms()


def set_num_sms(new_num_sms: int) -> None:
    """Sets what `get_num_sms` returns, with 0 for all. Foveal's kernels may still use every SM."""
    global _num_sms
    check_count("new_num_sms", new_num_sms, 0, _MOST_SMS)
    _num_sms = new_num_sms


def get_mqa_logits_metadata(
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    num_kv_tokens: int,
    num_heads: int,
) -> torch.Tensor:
    """An empty `schedule_meta` for ragged keys, which is never read. Launches nothing."""
    check_tensor("cu_seq_len_k_start", cu_seq_len_k_start, [torch.int32])
    return cu_seq_len_k_start.new_empty(0)


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """An uninitialised `schedule_meta`, which is never read. Launches nothing.

    It has DeepGEMM's shape, because callers copy it into the buffers of their CUDA graphs.
    """
    check_tensor("context_lens", context_lens, [torch.int32])
    check_count("block_kv", block_kv, 1, MAX_COLUMNS)
    check_count("num_sms", num_sms, 0, _MOST_SMS)
    check_indices(indices, context_lens, context_lens.shape[1:].numel())
    return context_lens.new_empty(num_sms + 1, 2)


def check_indices(indices: torch.Tensor | None, context_lens: torch.Tensor, next_n: int) -> None:
    """They name each row's request, which changes no logit: a row has its own length and pages."""
    if indices is None:
        return
    if next_n != 1:
        raise ValueError(
            f"indices is given, but next_n is {next_n}; leave it out, or give each query token its"
            " own row of block_table"
        )
    check_tensor("indices", indices, [torch.int32], context_lens.device)
    check_shape("indices", indices, context_lens.shape[:1], remedy="give one for each row")
