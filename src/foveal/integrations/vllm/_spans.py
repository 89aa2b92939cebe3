"""vLLM's ranges of tokens that see each other, such as an image's, as `paged_attention`'s spans."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionType

from foveal.ops.paged import MAX_SPANS

_REMEDY = "use --attention-backend TRITON_ATTN"


def takes_spans(layer: Any) -> bool:
    """Whether the step's spans apply to this layer. Gemma 4's global layers stay causal."""
    return getattr(layer, "use_mm_prefix", False) and layer.attn_type == AttentionType.DECODER


def _room(tokens: int) -> int:
    """The most spans of a request that can matter in a step, since each has two of its tokens."""
    return max(1, min(MAX_SPANS, tokens // 2))


class Spans:
    """The spans of each step, for a group of layers, at an address that a graph can keep."""

    def __init__(self, layers: Iterable[Any], config: VllmConfig, device: torch.device) -> None:
        layers = [x for x in layers if takes_spans(x)]
        self._config, self._device = config, device
        self._is_used, self._is_zero = bool(layers), True
        # In these layers vLLM lets a span reach back past the window, and Foveal's spans do not.
        windows = (x.sliding_window for x in layers if not x.mm_prefix_clamp_sliding_window)
        self._longest = min(filter(None, windows), default=None)

    @functools.cached_property
    def _buffer(self) -> torch.Tensor:
        scheduler = self._config.scheduler_config
        room = _room(scheduler.max_num_batched_tokens)
        return torch.zeros(scheduler.max_num_seqs, room, 2, dtype=torch.int32, device=self._device)

    def update(self, step: Any) -> torch.Tensor | None:
        """Write the step's spans. If it has none, return None, which selects faster kernels."""
        if not self._is_zero:
            self._buffer.zero_()
        rows = self._among_new_tokens(step) if self._is_used and step.mm_req_doc_ranges else []
        most = max(map(len, rows), default=0)
        self._is_zero = not most
        if not most:
            return None
        if most > MAX_SPANS:
            raise ValueError(
                f"a request has {most} spans that see both ways in one step, and Foveal takes"
                f" {MAX_SPANS}; lower --max-num-batched-tokens, or {_REMEDY}"
            )
        padded = [row + [(0, 0)] * (most - len(row)) for row in rows]
        spans = async_tensor_h2d(padded, dtype=torch.int32, device=self._device)
        return self._buffer[: len(rows), :most].copy_(spans)

    def for_graph(self, step: Any) -> torch.Tensor | None:
        """The view that a graph must read, so that it is right for any step that replays it."""
        config = self._config
        is_mixed = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        longest = step.num_actual_tokens if is_mixed else step.max_query_len
        if not (self._is_used and config.model_config.is_mm_prefix_lm and longest > 1):
            return None
        return self._buffer[: len(step.seq_lens), : _room(longest)]

    def _among_new_tokens(self, step: Any) -> list[list[tuple[int, int]]]:
        """Each request's spans in which a new token has a later key. vLLM's ends are inclusive."""
        rows: list[list[tuple[int, int]]] = [[] for _ in range(len(step.seq_lens))]
        # These lengths are exact in a prompt. After it, they may be further past every span.
        ends = step.seq_lens_cpu_upper_bound.tolist()
        counts = step.query_start_loc_cpu.diff().tolist()
        for request, ranges in step.mm_req_doc_ranges.items():
            first_new, end = ends[request] - counts[request], ends[request]
            for start, last in ranges:
                shared = min(last + 1, end) - max(start, first_new)
                if shared > 0:
                    self._check_length(last + 1 - start)
                if shared > 1:
                    rows[request].append((start, last + 1))
        return rows

    def _check_length(self, length: int) -> None:
        if self._longest is not None and length > self._longest:
            raise ValueError(
                f"a span of {length} tokens must see past a layer's window of {self._longest},"
                f" which Foveal does not support; {_REMEDY}"
            )
