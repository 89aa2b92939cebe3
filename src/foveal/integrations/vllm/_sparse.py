"""vLLM's back end for sparse MLA, and the indexer of DeepSeek-V3.2 and GLM-5.

vLLM has no back ends for the indexer: its attention layer calls DeepGEMM directly. So `adopt`
gives that layer a subclass, which calls `select_keys` instead. The buffer between the indexer and
the attention then holds slots of the cache, where vLLM's own holds positions.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import sparse_mla_attention as sparse
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v32.attention import DeepseekV32Attention, DeepseekV32Indexer
from vllm.v1.attention import backend as base

import foveal
from foveal.integrations._engines import Step, meta
from foveal.integrations.vllm import WITHOUT_FLAG, _mla


@dataclass(kw_only=True)
class Metadata(sparse.SparseMLACommonMetadata):
    ends: torch.Tensor = field(init=False)  # how many keys each token can select from
    used_table: torch.Tensor = field(init=False)
    q_indptr: torch.Tensor | None = field(init=False)  # None if the requests have equal tokens


class Builder(sparse.SparseMLACommonMetadataBuilder):
    """Prompts with no more keys than the indexer selects take dense prefill, as vLLM's rule is."""

    metadata_cls = Metadata
    _cudagraph_support = base.AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(_mla.ABSORBED_TOKENS, supports_spec_as_decode=True)
        self._ends = torch.zeros_like(self.req_id_per_token_buffer)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        foveal.check_errors()  # a replayed graph cannot raise them
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        tokens, request, starts = (
            step.num_actual_tokens,
            step.req_id_per_token,
            step.query_start_loc,
        )
        token = torch.arange(tokens, dtype=torch.int32, device=self.device)
        ends = (step.seq_lens - starts[1:] + 1)[request] + token
        step.ends = torch.mul(ends, token < starts[-1], out=self._ends[:tokens])
        # Scratch and grids follow the table's width. A graph, which only has decodes, needs all.
        pages = -(-step.max_seq_len // step.block_size) if step.num_prefills else None
        step.used_table = step.block_table[:, :pages]
        real_tokens = int(common_attn_metadata.query_start_loc_cpu[-1])
        is_uniform = real_tokens == tokens == step.num_reqs * step.max_query_len
        step.q_indptr = None if is_uniform else starts
        return step


class Impl(_mla.Impl):
    is_sparse = True
    can_return_lse_for_decode = supports_dcp = masked_mha_available = False

    def __init__(
        self, *args: Any, topk_indices_buffer: torch.Tensor, index_group_builder: Any = None,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(*args, **kwargs)
        attention, kernels = self._config.attention_config, self._config.kernel_config
        for name, value, served in (
            ("indexer_kv_dtype", attention.indexer_kv_dtype, ("auto", "fp8", "fp8_e4m3")),
            ("indexer_logits_dtype", attention.indexer_logits_dtype, ("auto", "float32")),
            ("sparse_indexer_topk_backend", kernels.sparse_indexer_topk_backend, ("auto",)),
        ):
            if value not in served:
                raise ValueError(f"{name} is {value!r}, which Foveal's indexer lacks; pass 'auto'")
        self._count = topk_indices_buffer.shape[1]
        self._kind = *self._kind, self._count, self.indexer and self.indexer.n_head

    def prepare_for_batch(self, attn_metadata: Any) -> None:
        """vLLM's layer calls this and the next to turn positions into slots, which are not here."""

    def record_logical_topk_ready(self) -> None:
        pass

    def select(self, layer: Any, q: torch.Tensor, weights: torch.Tensor, step: Metadata) -> None:
        """Write each token's selected slots to the layer's buffer."""
        own_table, _, cache, _ = get_attention_context(self.indexer.k_cache.prefix)
        if own_table.data_ptr() != step.block_table.data_ptr():
            raise ValueError(
                "the indexer's cache has other pages than the latent cache, which Foveal does not"
                f" support; {WITHOUT_FLAG}"
            )
        self._warm_up(layer.kv_cache, layer._k_scale, step.block_table)
        rows = step.num_actual_tokens
        batch = step.ends, step.used_table, step.q_indptr
        self._select(q[:rows], cache, weights[:rows], *batch, layer.topk_indices_buffer[:rows])

    def _select(
        self, q: torch.Tensor, cache: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor,
        table: torch.Tensor, q_indptr: torch.Tensor | None, out: torch.Tensor,
    ) -> None:  # fmt: skip
        foveal.select_keys(
            q, foveal.Quantized(cache, format="fp8_indexer"), weights, ends, self._count,
            block_table=table, q_indptr=q_indptr, out=out,
            max_scratch_bytes=envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB << 20,
        )  # fmt: skip

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        self._warm_up(layer.kv_cache, layer._k_scale, attn_metadata.block_table)
        cache, rows = self._cache(kv_c_and_k_pe_cache, layer._k_scale), len(q[0])
        slots, ends = layer.topk_indices_buffer[:rows], attn_metadata.ends[:rows]
        return self._attend(q, cache, slots, ends), None

    def _attend(self, q: Any, cache: Any, slots: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return foveal.sparse_mla(
            q[0], cache, slots, softmax_scale=self.scale, lengths=ends, q_rope=q[1]
        )

    def _absorbed_steps(
        self, kv_cache: torch.Tensor, scale: torch.Tensor, table: torch.Tensor
    ) -> list[tuple[Step, dict[str, int]]]:
        page_size, limits = kv_cache.shape[1], self._limits()
        width = max(table.shape[1], -(-self._config.model_config.max_model_len // page_size))

        def attend(tokens: int) -> None:
            slots, cache = meta(tokens, self._count), self._cache(kv_cache, scale)
            self._attend(self._any_query(tokens), cache, slots, meta(tokens))

        def select(tokens: int, requests: int, pages: int) -> None:
            indexer, cache = self.indexer, self.indexer.k_cache.kv_cache
            if not cache.numel():
                cache = meta(1, page_size, indexer.k_cache.head_dim, dtype=torch.uint8)
            q = meta(tokens, indexer.n_head, indexer.head_dim, dtype=torch.float8_e4m3fn)
            inputs = q, cache, meta(tokens, indexer.n_head, dtype=torch.float32), meta(tokens)
            used, out = meta(requests, width)[:, :pages], meta(tokens, self._count)
            self._select(*inputs, used, meta(requests + 1), out)
            if not tokens % requests:
                self._select(*inputs, used, None, out)

        steps: list[tuple[Step, dict[str, int]]] = [(attend, {"tokens": limits["tokens"]})]
        return steps + [(select, limits | {"pages": width})] * (self.indexer is not None)


class Backend(_mla.Backend):
    @staticmethod
    def get_name() -> str:
        return "FOVEAL_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_sparse(cls) -> bool:
        return True


# The indexer.


class IndexerBuilder(base.AttentionMetadataBuilder):
    """The indexer shares the attention's metadata. This only tells which table its cache has."""

    _cudagraph_support = base.AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # it is abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> torch.Tensor:
        return common_attn_metadata.block_table_tensor


class IndexerBackend(base.AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return Backend.get_name()

    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder


class IndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[IndexerBackend]:
        return IndexerBackend


class Attention(DeepseekV32Attention):
    skip_topk: bool

    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _sparse_indexer_and_attn(
        self, positions: Any, q_c: Any, q_nope: Any, q_pe: Any, index_q: Any, index_k: Any,
        index_weights: Any, kv_c: Any, k_pe: Any, ql_nope: Any, mqa_q: Any, output: Any,
        layer_name: str,
    ) -> None:  # fmt: skip
        """Select the keys, and let vLLM do the rest as for a layer that reuses a selection."""
        step, reuses = get_attention_context(layer_name)[0], self.skip_topk
        mode = get_forward_context().cudagraph_runtime_mode
        is_unused = self._dense_mha_metadata_layer_name and should_skip_indexer_scoring(step, mode)
        if step is None:
            self.impl.reserve_workspace()
        elif self.indexer is not None and not (reuses or is_unused):
            self.impl.select(self, index_q, index_weights, step)
        self.skip_topk = True
        try:
            _attend(
                self, positions, q_c, q_nope, q_pe, index_q, index_k, index_weights, kv_c, k_pe,
                ql_nope, mqa_q, output, layer_name,
            )  # fmt: skip
        finally:
            self.skip_topk = reuses


_attend = inspect.unwrap(DeepseekV32Attention._sparse_indexer_and_attn)


def adopt(parent: torch.nn.Module, name: str, layer: Any) -> None:
    """Give a new layer of a sparse model its subclass, or refuse one that has none."""
    if type(parent) is DeepseekV32Indexer and type(layer) is DeepseekV32IndexerCache:
        layer.__class__ = IndexerCache
    elif layer.get_attn_backend() is Backend and not isinstance(layer, Attention):
        if type(layer) is not DeepseekV32Attention:
            raise ValueError(
                f"{type(parent).__name__}.{name} has an indexer that Foveal does not serve; "
                + WITHOUT_FLAG
            )
        layer.__class__ = Attention
