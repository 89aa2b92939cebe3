"""vLLM's back end for heads of keys and values: decoders, encoders and cross-attention."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention import backend as base
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops import dcp

import foveal
from foveal.formats import are_head_sizes
from foveal.integrations._engines import Step, claim_scratch, layouts, meta, resized
from foveal.integrations.vllm import INT4_DTYPE, _common, _int4, calibration_path
from foveal.integrations.vllm._common import StepBatch, scaled
from foveal.integrations.vllm._spans import Spans, takes_spans

_ENCODERS = base.AttentionType.ENCODER, base.AttentionType.ENCODER_ONLY


@dataclass
class Metadata:
    """One step, as views of vLLM's own buffers. Nothing is planned, so a graph follows them."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor  # under DCP, this rank's keys from before the step
    block_table: torch.Tensor
    num_actual_tokens: int
    max_query_len: int
    causal: bool | torch.Tensor  # DiffusionGemma has one for each request
    spans: torch.Tensor | None = None

    @functools.cached_property
    def cached(self) -> StepBatch:
        return StepBatch(self.seq_lens, self.block_table, self.query_start_loc)

    @functools.cached_property
    def new(self) -> foveal.Batch:
        return foveal.Batch.ragged(self.query_start_loc, q_indptr=self.query_start_loc)


def _kind_of(causal: bool | torch.Tensor) -> Hashable:
    return causal.dtype if isinstance(causal, torch.Tensor) else causal


class Builder(base.AttentionMetadataBuilder):
    _cudagraph_support = base.AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[x] for x in layer_names]
        self._impl, self._spans = layers[0].impl, Spans(layers, vllm_config, device)
        self.supports_draft_decode_metadata_update = not self._impl.is_sharded
        if self._impl.is_sharded:
            requests = vllm_config.scheduler_config.max_num_seqs
            self._own_lens = torch.zeros(requests, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        foveal.check_errors()  # a replayed graph cannot raise them
        step = common_attn_metadata
        spans = self._spans.update(step)
        if self._impl.is_sharded and (spans is not None or torch.is_tensor(step.causal)):
            self._impl.refuse_sharding("tokens that see later keys in some requests")
        lens = self._own_context(step) if self._impl.is_sharded else step.seq_lens
        return Metadata(
            step.query_start_loc, lens, step.block_table_tensor, step.num_actual_tokens,
            step.max_query_len, step.causal, spans,
        )  # fmt: skip

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        metadata = self.build(0, common_attn_metadata)
        metadata.spans = self._spans.for_graph(common_attn_metadata)
        return metadata

    def _own_context(self, step: Any) -> torch.Tensor:
        """How many of each request's earlier keys this rank has, at an address that stays."""
        earlier = (step.seq_lens - step.query_start_loc.diff()).clamp_(min=0)
        run = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
        own = get_dcp_local_seq_lens(earlier, self._impl.dcp_world_size, self._impl.dcp_rank, run)
        return self._own_lens[: len(own)].copy_(own)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """vLLM has updated the buffers, which may now have other requests."""
        metadata.cached.forget_prefixes()


class Impl(base.AttentionImpl):
    can_return_lse_for_decode = supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = base.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.sliding_window, self.logits_soft_cap = sliding_window, logits_soft_cap
        self.sinks, self.alibi_slopes = sinks, None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        self._is_encoder = attn_type in _ENCODERS
        self.is_sharded = self.dcp_world_size > 1 and not self._is_encoder
        self._config = get_current_vllm_config()
        self._kind = num_heads, attn_type, sliding_window, logits_soft_cap, self.is_sharded
        self._warm: set[Hashable] = set()
        self._is_int4 = kv_cache_dtype == INT4_DTYPE and not self._is_encoder
        self._calibration: torch.Tensor | None = None
        writes_int4 = self._is_int4 and kv_sharing_target_layer_name is None
        self._calibration_path = calibration_path(self._config) if writes_int4 else None
        if self._is_int4:
            _int4.refuse_transfers(self._config)
        _common.report_draft_backend(self._config)
        if self.is_sharded:
            unsupported = {
                "a sliding window": sliding_window is not None,
                "ALiBi": alibi_slopes is not None,
                "a shared cache": kv_sharing_target_layer_name is not None,
                "cross-attention": attn_type != base.AttentionType.DECODER,
                "image spans": self._config.model_config.is_mm_prefix_lm,
            }
            for name in filter(unsupported.get, unsupported):
                self.refuse_sharding(name)

    def refuse_sharding(self, feature: str) -> NoReturn:
        raise ValueError(
            f"--decode-context-parallel-size is {self.dcp_world_size}, which Foveal does not"
            f" support in a layer with {feature}; pass 1"
        )

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Load any calibration. Warm up an encoder, which vLLM's own warm-up may not run."""
        # After a reload of the weights, captured graphs still read the first tensor.
        if self._calibration_path is not None and self._calibration is None:
            self._calibration = _int4.calibration_of(self, self._calibration_path, self._config)
        if not self._is_encoder:
            return
        heads = self.num_heads, self.num_kv_heads, self.num_kv_heads
        q, k, v = meta(1, sum(heads), self.head_size, dtype=act_dtype).split(heads, 1)
        tensors = q, k, v, meta(*q.shape, dtype=act_dtype)
        step = self._step(None, tensors, None, meta(0), meta(1, 1), False)
        kind = self._kind, layouts(*tensors, self.sinks, self.alibi_slopes)
        device = torch.device(self._config.device_config.device)
        _common.warm_up(step, self._limits(), kind, device, self._config)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return quant_key == kFp8StaticTensorSym and not (self._is_encoder or self.is_sharded)

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:  # fmt: skip
        if not self._is_encoder and kv_cache.numel():
            foveal.append_kv(self._caches(layer, kv_cache), (key, value), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tensors = query, key, value, output
        if attn_metadata is None:
            if not kv_cache.numel():  # vLLM profiles its memory without a cache
                self._claim_scratch(layer, tensors, output_scale)
            return output.fill_(0)
        # vLLM changes the number of pages as it starts, which selects no binary. Strides do.
        seen = kv_cache.stride(), output.dtype, _kind_of(attn_metadata.causal)
        if not self._is_encoder and seen not in self._warm:
            self._warm_up(layer, tensors, output_scale, kv_cache, attn_metadata)
            self._warm.add(seen)
        self._attend(layer, kv_cache, attn_metadata, output_scale, *tensors)
        return output

    def _cache_calibration(self, layer: Any) -> torch.Tensor | None:
        """That of the layer which writes the cache, which for a draft may be the main model's."""
        if self._is_int4 and (name := layer.kv_sharing_target_layer_name) is not None:
            writer: Impl = self._config.compilation_config.static_forward_context[name].impl
            return writer._calibration
        return self._calibration

    def _caches(self, layer: Any, kv_cache: torch.Tensor) -> tuple[Any, Any]:
        """vLLM's cache is `[pages, KV heads, page size, a key and then its value]`."""
        if self._is_int4:
            return _int4.caches(kv_cache, self._cache_calibration(layer))
        k, v = kv_cache.transpose(1, 2).tensor_split([self.head_size], -1)
        return scaled(k, layer._k_scale), scaled(v, layer._v_scale)

    def _batch(self, kv_cache: torch.Tensor, step: Metadata) -> foveal.Batch:
        if self.sliding_window is None and self.attn_type == base.AttentionType.DECODER:
            return step.cached.shared(kv_cache.shape[2], self._config)
        return step.cached.plain

    def _attend(
        self, layer: Any, kv_cache: torch.Tensor, step: Metadata, out_scale: torch.Tensor | None,
        q: Any, k: Any, v: Any, out: Any,
    ) -> None:  # fmt: skip
        tokens, causal = step.num_actual_tokens, not self._is_encoder and step.causal
        q, out, window = q[:tokens], out[:tokens], None
        if self.sliding_window is not None:
            window = self.sliding_window - 1, 0 if causal is True else self.sliding_window - 1
        options: dict[str, Any] = dict(
            softmax_scale=self.scale, causal=causal, window=window, softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes, sinks=self.sinks,
        )  # fmt: skip
        if self._is_encoder:
            foveal.flash_attention(q, k[:tokens], v[:tokens], step.new, out=out, **options)
        elif self.is_sharded:
            new = foveal.flash_attention(
                q, k[:tokens], v[:tokens], step.new, return_lse=True, **options
            )
            foveal.merge_states(*new, *self._attend_to_shards(layer, kv_cache, step, q), out=out)
        else:
            foveal.paged_attention(
                scaled(q, layer._q_scale), *self._caches(layer, kv_cache),
                self._batch(kv_cache, step), max_q_len=step.max_query_len,
                spans=step.spans if takes_spans(layer) else None, out=scaled(out, out_scale),
                **options,
            )  # fmt: skip

    def _attend_to_shards(
        self, layer: Any, kv_cache: torch.Tensor, step: Metadata, q: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attend to the keys from before the step, which DCP shards over the ranks.

        Every token sees all of them, so no rank needs a causal rule. A warm-up exchanges nothing.
        """
        group, heads = get_dcp_group(), self.num_heads
        q = q.repeat(1, group.world_size, 1) if q.is_meta else group.all_gather(q.contiguous(), 1)
        out, lse = foveal.paged_attention(
            q, *self._caches(layer, kv_cache), self._batch(kv_cache, step), causal=False,
            softmax_scale=self.scale, softcap=self.logits_soft_cap, max_q_len=step.max_query_len,
            return_lse=True,
        )  # fmt: skip
        is_all_to_all = self._config.parallel_config.dcp_comm_backend == "a2a"
        if q.is_meta:
            lse = lse[:, :heads]
            return out[:, :heads].contiguous(), lse.contiguous() if is_all_to_all else lse
        combine = dcp.dcp_a2a_lse_reduce if is_all_to_all else dcp.cp_lse_ag_out_rs
        return combine(out, lse, group, return_lse=True)

    def _limits(self) -> dict[str, int]:
        scheduler = self._config.scheduler_config
        tokens, requests = scheduler.max_num_batched_tokens, scheduler.max_num_seqs
        if chunk := self._config.model_config.attention_chunk_size:  # each chunk is a request
            requests = 2 * requests + tokens // chunk
        return {"tokens": tokens, "requests": requests, "longest": tokens}

    def _step(
        self, layer: Any, tensors: tuple[Any, ...], out_scale: torch.Tensor | None,
        kv_cache: torch.Tensor, table: torch.Tensor, causal: bool | torch.Tensor,
    ) -> Step:  # fmt: skip
        """The layer's calls at any sizes, on tensors that are laid out like these."""
        has_images = self._config.model_config.is_mm_prefix_lm and not self._is_encoder

        def step(tokens: int, requests: int, longest: int) -> None:
            if longest > tokens:
                return
            q, k, v, out = (None if x is None else resized(x, tokens) for x in tensors)
            if k is not None and v is not None:
                self.do_kv_cache_update(layer, k, v, kv_cache, meta(tokens, dtype=torch.int64))
            indices = meta(requests + 1), meta(requests), resized(table, requests)
            flags = resized(causal, requests) if isinstance(causal, torch.Tensor) else causal
            for spans in [None, *[meta(requests, 1, 2)] * (has_images and takes_spans(layer))]:
                metadata = Metadata(*indices, tokens, longest, flags, spans)
                self._attend(layer, kv_cache, metadata, out_scale, q, k, v, out)

        return step

    def _warm_up(
        self, layer: Any, tensors: tuple[Any, ...], out_scale: torch.Tensor | None,
        kv_cache: torch.Tensor, first: Metadata,
    ) -> None:  # fmt: skip
        by_head = layer._k_scale, self._cache_calibration(layer), self.sinks, self.alibi_slopes
        operands = *tensors, first.block_table, kv_cache, *by_head
        step = self._step(layer, tensors, out_scale, kv_cache, first.block_table, first.causal)
        kind = self._kind, layouts(*operands), _kind_of(first.causal), takes_spans(layer)
        _common.warm_up(step, self._limits(), kind, tensors[0].device, self._config)

    def _claim_scratch(
        self, layer: Any, tensors: tuple[Any, ...], out_scale: torch.Tensor | None
    ) -> None:
        width = self.head_size + tensors[-1].shape[-1]  # the output's heads are as wide as V's
        width = _int4.token_bytes(self.head_size) if self._is_int4 else width
        shape = 1, self.num_kv_heads, self._config.cache_config.block_size, width
        cache = meta(*shape, dtype=layer.kv_cache_torch_dtype)
        step = self._step(layer, tensors, out_scale, cache, meta(1, 1), True)
        kind = self._kind, shape, cache.dtype, takes_spans(layer)
        claim_scratch(step, self._limits(), kind, tensors[0].device)


class Backend(_common.Refusals, base.AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar = [*_common.CACHE_DTYPES, INT4_DTYPE]

    @staticmethod
    def get_name() -> str:
        return "FOVEAL_GQA"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return _int4.packed(spec)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return are_head_sizes(head_size, head_size)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return are_head_sizes(head_size, head_size_v)

    @classmethod
    def _yes(cls, *_: Any) -> bool:
        return True

    supports_attn_type = supports_non_causal = supports_sliding_window = supports_sink = _yes
    supports_per_head_quant_scales = supports_mm_prefix = _yes
