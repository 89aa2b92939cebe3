"""DeepSeek V4's attention in vLLM: one softmax over a window's keys and compressed ones.

V4's layers take no back end from the flag, so `adopt` gives them a subclass. vLLM still writes the
caches, runs the indexer and lists each token's keys. The subclass reads both caches in place, for
prompts too, and leaves out the heads with which vLLM pads Q for FlashMLA.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.compressor import CompressorStateCache
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.v1.attention.backends.mla.compressor_utils import get_dspark_swa_index_width

import foveal
from foveal.formats import V4_RECORD
from foveal.integrations._engines import Step, claim_scratch, layouts, meta, resized
from foveal.integrations.vllm import WITHOUT_FLAG, _common

_INDEXED_RATIO = 4  # at this ratio an indexer selects, and at 128 a token sees all compressed keys
_LIST_STEP = 128  # vLLM pads a list of all compressed keys to a multiple of this


class Selection(NamedTuple):
    """The keys that some tokens see in one cache."""

    cache: torch.Tensor  # uint8 [pages, page size, 584]
    slots: torch.Tensor  # [tokens, width], or with an axis of one KV head before the last
    lengths: torch.Tensor

    def arguments(self, prefix: str) -> dict[str, Any]:
        kv = foveal.Quantized(self.cache, format=V4_RECORD.name)
        named = {"kv": kv, "indices": self.slots.flatten(1), "lengths": self.lengths}
        return {prefix + name: x for name, x in named.items()}


class WindowBuilder(DeepseekV4FlashMLAAttention.swa_backend_cls.get_builder_cls()):  # type: ignore[misc]
    def build(self, *args: Any, **kwargs: Any) -> Any:
        foveal.check_errors()  # a replayed graph cannot raise them
        return super().build(*args, **kwargs)

    def build_tile_scheduler(self, num_decode_tokens: int) -> dict[str, None]:
        """Foveal needs none of FlashMLA's plans, as in a step without decodes."""
        return super().build_tile_scheduler(0)


class WindowBackend(DeepseekV4FlashMLAAttention.swa_backend_cls):
    @staticmethod
    def get_builder_cls() -> type[WindowBuilder]:
        return WindowBuilder


class Attention(DeepseekV4FlashMLAAttention):
    _config: VllmConfig
    _warm: set[Hashable]

    def forward_mqa(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor
    ) -> None:
        steps = get_forward_context().attn_metadata
        q, out = q[:, : self.n_local_heads], output[:, : self.n_local_heads]
        if steps is None:  # vLLM profiles its memory without a cache
            self._claim_scratch(q, out)
            output.zero_()
            return
        caches = [self.swa_cache_layer.kv_cache, *[self.kv_cache] * (self.compress_ratio > 1)]
        if (kind := self._kind(q, out, caches)) not in self._warm:
            _common.warm_up(
                self._step(q, out, caches), self._limits(), kind, q.device, self._config
            )
            self._warm.add(kind)
        step = steps[self.swa_cache_layer.prefix]
        decodes = slice(step.num_decode_tokens)
        prefills = slice(decodes.stop, decodes.stop + step.num_prefill_tokens)
        for rows, slots, lengths in (
            (decodes, step.decode_swa_indices, step.decode_swa_lens),
            (prefills, step.prefill_swa_indices, step.prefill_swa_lens),
        ):
            if len(q[rows]):
                selections = [Selection(caches[0], slots, lengths)]
                if self.compress_ratio > 1:
                    selections.append(self._compressed(step, steps[self.prefix], positions, rows))
                self._attend(q[rows], out[rows], selections)

    def _compressed(self, step: Any, own: Any, positions: torch.Tensor, rows: slice) -> Selection:
        """The compressed keys of the step's decodes, or of its prefills, whose rows come after."""
        requests, is_valid = step.token_to_req_indices[rows], step.is_valid_token[rows]
        table, page_size = own.block_table, own.block_size // self.compress_ratio
        if self.compress_ratio == _INDEXED_RATIO:
            if rows.start:  # vLLM would compile its kernel again for another alignment
                requests, is_valid = requests.clone(), is_valid.clone()
            slots, lengths = compute_global_topk_indices_and_lens(
                self.topk_indices_buffer[rows], requests, table, page_size, is_valid
            )
        elif rows.stop == step.num_decode_tokens:
            slots, lengths = own.c128a_global_decode_topk_indices, own.c128a_decode_topk_lens
        else:  # and that kernel would be compiled for each width of these lists
            width = own.c128a_prefill_topk_indices.shape[1]
            entries = torch.arange(width, dtype=torch.int32, device=table.device)
            pages = table[:, (entries // page_size).clamp_(max=table.shape[1] - 1)]
            slots = (pages * page_size + entries % page_size)[requests]
            lengths = ((positions[rows] + 1) // self.compress_ratio * is_valid).int()
        return Selection(self.kv_cache, slots, lengths)

    def _attend(self, q: torch.Tensor, out: torch.Tensor, selections: list[Selection]) -> None:
        keys: dict[str, Any] = {}
        for prefix, selection in zip(("", "extra_"), selections, strict=False):
            keys |= selection.arguments(prefix)
        sinks = self.attn_sink[: self.n_local_heads]
        foveal.sparse_mla(q, softmax_scale=self.scale, sinks=sinks, out=out, **keys)

    def _claim_scratch(self, q: torch.Tensor, out: torch.Tensor) -> None:
        """Hold the most memory of a step for a moment: the longest lists, and the scratch."""
        limits, page_sizes = self._limits(), [self.swa_cache_layer.block_size]
        if self.compress_ratio > 1:
            page_sizes.append(self._config.cache_config.block_size // self.compress_ratio)
        keys = min(self._config.scheduler_config.max_num_seqs * self.max_model_len, 2**30)
        caches = [
            meta(-(-keys // size), size, V4_RECORD.record_bytes, dtype=torch.uint8)
            for size in page_sizes
        ]
        lists = q.new_empty(limits["tokens"], self._width(limits["lists"]), dtype=torch.int32)
        claim_scratch(self._step(q, out, caches), limits, self._kind(q, out, caches), lists.device)

    def _width(self, lists: int) -> int:
        """The width of a token's list of compressed keys."""
        is_indexed = self.compress_ratio == _INDEXED_RATIO
        return self.topk_indices_buffer.shape[1] if is_indexed else lists * _LIST_STEP

    def _kind(self, q: torch.Tensor, out: torch.Tensor, caches: list[torch.Tensor]) -> Hashable:
        return self.compress_ratio, layouts(q, out, *caches)

    def _limits(self) -> dict[str, int]:
        """`lists` counts the width of a list of all compressed keys, in vLLM's steps."""
        most = -(-self.max_model_len // (self.compress_ratio * _LIST_STEP))
        lists = most if self.compress_ratio > _INDEXED_RATIO else 1
        return {"tokens": self.max_num_batched_tokens, "lists": lists}

    def _step(self, q: torch.Tensor, out: torch.Tensor, caches: list[torch.Tensor]) -> Step:
        """The layer's calls at any sizes. An image or a DSpark draft widens a window's list."""
        windows = {self.window_size, self.window_size + self.max_image_tokens}
        if (drafts := self._config.speculative_config) is not None and drafts.use_dspark():
            windows.add(get_dspark_swa_index_width(self.window_size, drafts.num_speculative_tokens))

        def step(tokens: int, lists: int) -> None:
            for window in windows:
                selections = [
                    Selection(cache, meta(tokens, width), meta(tokens))
                    for cache, width in zip(caches, (window, self._width(lists)), strict=False)
                ]
                self._attend(resized(q, tokens), resized(out, tokens), selections)

        return step


def adopt(parent: torch.nn.Module, layer: Any, config: VllmConfig) -> bool:
    """Give V4's layer its subclass. Returns whether it is that layer, or one of its caches."""
    if type(layer) is DeepseekV4FlashMLAAttention:
        if envs.VLLM_BATCH_INVARIANT:
            raise ValueError(
                f"VLLM_BATCH_INVARIANT is set, which Foveal does not support; {WITHOUT_FLAG}"
            )
        layer.__class__ = Attention
        layer._config, layer._warm = config, set()
        layer.swa_cache_layer.backend_cls = WindowBackend
    is_part = type(layer) in (Attention, CompressorStateCache, DeepseekV4IndexerCache)
    return is_part or type(parent) is DeepseekV4FlashMLAAttention
