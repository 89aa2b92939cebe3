"""vLLM's back ends for dense MLA: absorbed attention over the latent cache, and prefill."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len
from vllm.v1.attention.backends.mla.prefill.base import MLADimensions, MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

import foveal
from foveal.formats import is_head_size
from foveal.integrations._engines import Step, claim_scratch, layouts, meta, resized
from foveal.integrations.vllm import _common
from foveal.integrations.vllm._common import StepBatch, scaled

# The most new tokens of a request that `mla_decode` takes. From about 170 on, it is fewer
# operations to expand DeepSeek's keys and values.
ABSORBED_TOKENS = 128

Keys = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # whole, or with their RoPE part apart


@dataclass
class Decodes(mla.MLACommonDecodeMetadata):
    batch: StepBatch
    tree_mask: torch.Tensor | None  # the causal rule among this rank's keys, under DCP


class Builder(mla.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla.QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        is_sharded = vllm_config.parallel_config.decode_context_parallel_size > 1
        self.reorder_batch_threshold = 1 if is_sharded else ABSORBED_TOKENS  # vLLM adds drafts
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        self._masks, size = None, self.reorder_batch_threshold
        if self.dcp_world_size > 1 and size > 1:
            shape = vllm_config.scheduler_config.max_num_seqs, size, size
            self._masks = torch.zeros(shape, dtype=torch.bool, device=device)

    def _causal_masks(
        self, own_keys: torch.Tensor, all_keys: torch.Tensor, starts: torch.Tensor
    ) -> torch.Tensor | None:
        """Which of a rank's last keys each token sees. It has only some of the tokens' own keys."""
        if self._masks is None:
            return None
        tokens, nth = starts.diff(), torch.arange(self._masks.shape[1], device=self.device)
        ends = ((all_keys - tokens)[:, None] + nth + 1).clamp_(min=0)
        ranks = self.dcp_world_size, get_dcp_group().rank_in_group
        own_ends = get_dcp_local_seq_lens(ends, *ranks, self.cp_kv_cache_interleave_size)
        position = (own_keys - tokens)[:, None, None] + nth
        return torch.lt(position, own_ends[:, :, None], out=self._masks[: len(tokens)])

    def _build_decode(
        self, block_table_tensor: torch.Tensor, seq_lens_device: torch.Tensor,
        query_start_loc_device: torch.Tensor, dcp_tot_seq_lens_device: Any,
        **sizes_on_host: Any,
    ) -> Decodes:  # fmt: skip
        foveal.check_errors()  # a replayed graph cannot raise them
        table, lens = block_table_tensor, seq_lens_device
        batch = StepBatch(lens, table, query_start_loc_device)
        masks = self._causal_masks(lens, dcp_tot_seq_lens_device, query_start_loc_device)
        return Decodes(table, lens, dcp_tot_seq_lens_device, batch, masks)


def _prefill(
    q: torch.Tensor, keys: Keys, v: torch.Tensor, q_indptr: torch.Tensor, kv_indptr: torch.Tensor,
    scale: float, causal: bool, with_lse: bool, out: torch.Tensor | None = None,
) -> Any:  # fmt: skip
    """`flash_attention`, with the LSE in vLLM's `[heads, tokens]`."""
    k, k_rope = keys if isinstance(keys, tuple) else (keys, None)
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32) if with_lse else None
    out = foveal.flash_attention(
        q, k, v, foveal.Batch.ragged(kv_indptr, q_indptr=q_indptr), k_rope=k_rope,
        softmax_scale=scale, causal=causal, out=out, lse=None if lse is None else lse.T,
    )  # fmt: skip
    return (out, lse) if with_lse else out


class Prefill(MLAPrefillBackend):
    """vLLM gathers and expands the cached keys in chunks, and merges the results."""

    @staticmethod
    def get_name() -> str:
        return "FOVEAL"

    @classmethod
    def supports_mla_dimensions(cls, mla_dimensions: MLADimensions) -> bool:
        plain, rope = mla_dimensions.qk_nope_head_dim, mla_dimensions.qk_rope_head_dim
        sizes = plain, plain + rope, mla_dimensions.v_head_dim
        return all(map(is_head_size, sizes))

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self, q: torch.Tensor, k: Keys, v: torch.Tensor, return_softmax_lse: bool,
        out: torch.Tensor | None = None, output_scale: None = None,
    ) -> Any:  # fmt: skip
        starts = self._prefill_metadata.query_start_loc
        return _prefill(q, k, v, starts, starts, self.scale, True, return_softmax_lse, out)

    def run_prefill_context_chunk(
        self, chunk: Any, q: torch.Tensor, k: Keys, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> Any:
        starts = chunk.query_start_loc, chunk.cu_seq_lens
        return _prefill(q, k, v, *starts, self.scale, False, True, out)


class Impl(mla.MLACommonImpl):
    can_return_lse_for_decode = supports_dcp = True
    supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False  # a 16-bit query is the more accurate
        self._config = config = get_current_vllm_config()
        sizes = self.num_heads, self.head_size, self.qk_head_dim, self.v_head_dim
        self._kind: tuple[Any, ...] = *sizes, self.kv_cache_dtype
        self._warm_for: tuple[int, ...] | None = None
        self._keeps_rope_apart = False
        _common.report_draft_backend(config)
        if config.attention_config.mla_prefill_backend is None:  # the layer chooses it next
            config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum["FOVEAL"]

    def _cache(self, kv_cache: torch.Tensor, scale: torch.Tensor) -> Any:
        if self.kv_cache_dtype == "fp8_ds_mla":
            return foveal.Quantized(kv_cache, None, "fp8_ds_mla")
        return scaled(kv_cache, scale)

    def do_kv_cache_update(
        self, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor, kv_cache_dtype: str, k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:  # fmt: skip
        if kv_cache.numel():
            cache, slots = self._cache(kv_cache, k_scale), slot_mapping.flatten()
            foveal.append_kv(cache, kv_c_normed, slots, new_rope=k_pe.squeeze(1))

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        decodes = attn_metadata.decode
        self._warm_up(kv_c_and_k_pe_cache, layer._k_scale, decodes.block_table)
        cache, scale = kv_c_and_k_pe_cache, layer._k_scale
        return self._decode(q, cache, scale, decodes.batch, decodes.tree_mask)

    def _decode(
        self, query: Any, kv_cache: torch.Tensor, scale: torch.Tensor, batch: StepBatch,
        tree_mask: torch.Tensor | None,
    ) -> Any:  # fmt: skip
        q, q_rope = query if isinstance(query, tuple) else (query, None)
        found = foveal.mla_decode(
            q, self._cache(kv_cache, scale), batch.shared(kv_cache.shape[1], self._config),
            softmax_scale=self.scale, q_rope=q_rope, tree_mask=tree_mask,
            return_lse=self.need_to_return_lse_for_decode,
        )  # fmt: skip
        return found if self.need_to_return_lse_for_decode else (found, None)

    def forward_mha(
        self, q: torch.Tensor, kv_c_normed: torch.Tensor, k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, k_scale: torch.Tensor,
        output: torch.Tensor, output_scale: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        cache, prefills = kv_c_and_k_pe_cache, attn_metadata.prefill
        self._warm_up(cache, k_scale, prefills.block_table)
        self._keeps_rope_apart = isinstance(prefills.prefill_backend, Prefill)
        super().forward_mha(
            q, kv_c_normed, k_pe, cache, attn_metadata, k_scale, output, output_scale
        )
        self._keeps_rope_apart = False

    def _concat_k_nope_k_pe(self, k_nope: torch.Tensor, k_pe: torch.Tensor) -> Keys:
        """`flash_attention` reads the RoPE part where it is, which saves a copy of every key."""
        if self._keeps_rope_apart:
            return k_nope, k_pe.squeeze(1)
        return super()._concat_k_nope_k_pe(k_nope, k_pe)

    def _limits(self) -> dict[str, int]:
        scheduler = self._config.scheduler_config
        return {"tokens": scheduler.max_num_batched_tokens, "requests": scheduler.max_num_seqs}

    def _any_query(self, tokens: int) -> Any:
        """An absorbed query of meta tensors, laid out as vLLM does. DCP joins its parts."""
        new = partial(meta, tokens, dtype=self._config.model_config.dtype)
        if self.dcp_world_size > 1:
            return new(self.num_heads * self.dcp_world_size, self.head_size)
        rope = new(self.num_heads, self.qk_head_dim)[..., self.qk_nope_head_dim :]
        return new(self.num_heads, self.kv_lora_rank), rope

    def _absorbed_steps(
        self, kv_cache: torch.Tensor, scale: torch.Tensor, table: torch.Tensor
    ) -> list[tuple[Step, dict[str, int]]]:
        most = max_decode_query_len(self._config) if self.dcp_world_size > 1 else 1

        def decode(tokens: int, requests: int) -> None:
            new = partial(meta, tokens, dtype=self._config.model_config.dtype)
            keys = new(self.kv_lora_rank), new(1, self.qk_rope_head_dim)
            slots = meta(tokens, dtype=torch.int64)
            self.do_kv_cache_update(*keys, kv_cache, slots, self.kv_cache_dtype, scale)
            batch = StepBatch(meta(requests), resized(table, requests), meta(requests + 1))
            masks = meta(requests, most, most, dtype=torch.bool) if most > 1 else None
            decoded = tokens if masks is None else min(tokens, requests * most)
            self._decode(self._any_query(decoded), kv_cache, scale, batch, masks)

        return [(decode, self._limits())]

    def _steps(
        self, kv_cache: torch.Tensor, scale: torch.Tensor, table: torch.Tensor
    ) -> list[tuple[Step, dict[str, int]]]:
        """The layer's calls at any sizes, laid out as vLLM does, and the limits of those sizes."""
        dtype, heads = self._config.model_config.dtype, self.num_heads
        latent, plain, rope = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim

        def prefill(tokens: int, requests: int, keys: int) -> None:
            q, starts = meta(tokens, heads, plain + rope, dtype=dtype), meta(requests + 1)
            for causal, with_lse in (True, False), (True, True), (False, True):
                count = tokens if causal else keys
                expanded = meta(count, heads, plain + self.v_head_dim, dtype=dtype)
                k, v = expanded.split([plain, self.v_head_dim], -1)
                k_rope = meta(count, latent + rope, dtype=dtype)[:, latent:]
                _prefill(q, (k, k_rope), v, starts, starts, self.scale, causal, with_lse)

        steps = self._absorbed_steps(kv_cache, scale, table)
        if self._config.attention_config.mla_prefill_backend.name == "FOVEAL":
            keys = Builder.determine_chunked_prefill_workspace_size(self._config)
            steps.append((prefill, self._limits() | {"keys": keys}))
        return steps

    def _warm_up(self, kv_cache: torch.Tensor, scale: torch.Tensor, table: torch.Tensor) -> None:
        if kv_cache.stride() == self._warm_for:  # vLLM changes the number of pages as it starts
            return
        kind = self._kind, layouts(kv_cache, table)
        for step, limits in self._steps(kv_cache, scale, table):
            _common.warm_up(step, limits, kind, kv_cache.device, self._config)
        self._warm_for = kv_cache.stride()

    def reserve_workspace(self) -> None:
        config, is_record = self._config, self.kv_cache_dtype == "fp8_ds_mla"
        dtype = torch.uint8 if self.kv_cache_dtype.startswith("fp8") else config.model_config.dtype
        width = self.get_fp8_ds_mla_row_bytes() if is_record else self.head_size
        cache = meta(1, config.cache_config.block_size, width, dtype=dtype)
        device = next(self.kv_b_proj.parameters()).device
        for step, limits in self._steps(cache, meta(1, dtype=torch.float32), meta(1, 1)):
            claim_scratch(step, limits, self._kind, device)


class Backend(_common.Refusals, mla.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = [*_common.CACHE_DTYPES, "fp8_ds_mla"]

    @staticmethod
    def get_name() -> str:
        return "FOVEAL_MLA"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
