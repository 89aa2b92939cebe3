"""SGLang's back ends for heads of keys and values, and for dense MLA."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from sglang.kernels.ops.attention.trtllm_mha_page_table import build_trtllm_mha_page_table
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_memory, get_parallel, get_schedule

import foveal
from foveal.integrations._engines import Step, layouts, meta, resized, warm_up_once, with_prefixes
from foveal.integrations.sglang import NAME
from foveal.integrations.sglang._refusals import (
    check_engine,
    check_keywords,
    is_absorbed,
    layers_of,
    refuse,
)
from foveal.ops.batch import MAX_REQUESTS


@dataclass
class Metadata:
    """One step. A graph computes it anew from SGLang's buffers at each replay."""

    q_indptr: torch.Tensor
    kv_lens: torch.Tensor
    max_q_len: int
    cached: foveal.Batch
    in_window_pool: Any  # the batch of layers with a window, if they have pages of their own
    window_slots: Any

    @cached_property
    def kv_indptr(self) -> torch.Tensor:
        return _indptr(self.kv_lens)


def _indptr(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


class _Backend(AttentionBackend):
    forward_metadata: Any
    needs_cpu_seq_lens = False
    skips_prefill_metadata_on_idle_dp_rank = extend_dummy_seqs_capped_by_req_pool = True

    def __init__(self, runner: Any) -> None:
        check_engine(runner)
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool, self._page_size = runner.req_to_token_pool, runner.page_size
        rows = self.req_to_token_pool.req_to_token
        if (requests := self.req_to_token_pool.size) > MAX_REQUESTS:
            refuse(f"{requests} requests", f"pass --max-running-requests {MAX_REQUESTS} or fewer")
        self._pages = -(-rows.shape[1] // self._page_size)
        self._unit_scale = torch.ones(1, device=rows.device)
        chunk = get_schedule().chunked_prefill_size
        whole = max(get_schedule().max_prefill_tokens, rows.shape[1])
        tokens = requests + (chunk if chunk and chunk > 0 else whole)
        padding = 2 * get_parallel().tp_size  # SGLang may round a batch up to a multiple of this
        self._limits = {
            "tokens": tokens + padding,
            "requests": min(requests + padding, MAX_REQUESTS),
        }
        self._warm: set[Hashable] = set()
        self._caches_prefixes = not get_memory().disable_radix_cache

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The metadata is made inside the graph, so it needs no buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if in_capture and not forward_batch.forward_mode.is_decode_or_idle():
            refuse("full graphs of a prefill", "pass --cuda-graph-backend-prefill breakable")
        if getattr(forward_batch, "bidir_blocks", None):
            refuse("spans of a prompt that see both ways")
        foveal.check_errors()  # a replayed graph cannot raise them

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata = None  # its tables are large
        kv_lens = forward_batch.seq_lens.to(torch.int32)  # one dtype, so one set of binaries
        if forward_batch.forward_mode.is_decode_or_idle():
            q_indptr = torch.arange(len(kv_lens) + 1, dtype=torch.int32, device=kv_lens.device)
            max_q_len = 1
        else:
            if forward_batch.global_num_token_non_padded_cpu == 0:
                kv_lens = torch.zeros_like(kv_lens)  # an idle rank's request may outgrow the table
            q_indptr = _indptr(forward_batch.extend_seq_lens)
            max_q_len = int(max(1, *forward_batch.extend_seq_lens_cpu))
        table = kv_lens.new_empty((len(kv_lens), self._pages))
        window_table = mapping = in_window_pool = window_slots = None
        if self.kv_layers.routes_to(IdSpaceKind.SLIDING_WINDOW):
            window_table = torch.empty_like(table)
            mapping = self.token_to_kv_pool.full_to_swa_index_mapping
            in_window_pool = foveal.Batch.paged(kv_lens, window_table, q_indptr=q_indptr)
            window_slots = mapping[forward_batch.out_cache_loc]
        build_trtllm_mha_page_table(
            self.req_to_token_pool.req_to_token, forward_batch.req_pool_indices, kv_lens, table,
            self._page_size, window_table, mapping,
        )  # fmt: skip
        cached = self._shared(foveal.Batch.paged(kv_lens, table, q_indptr=q_indptr))
        self.forward_metadata = Metadata(
            q_indptr, kv_lens, max_q_len, cached, in_window_pool, window_slots
        )

    def _shared(self, batch: foveal.Batch) -> foveal.Batch:
        return with_prefixes(batch, self._page_size, self._caches_prefixes)

    def _paged(self, buffer: torch.Tensor, scale: torch.Tensor | None = None) -> Any:
        """A pool's `[slots, heads, size]`, or its `[pages, heads, page size, size]`, as a cache."""
        is_flat = buffer.ndim == 3
        pages = buffer.unflatten(0, (-1, self._page_size)) if is_flat else buffer.transpose(1, 2)
        if pages.itemsize > 1:
            return pages
        return foveal.Quantized(pages, self._unit_scale if scale is None else scale.data)

    def _any_batch(self, requests: int, in_window_pool: bool = False) -> foveal.Batch:
        table = meta(requests, self._pages)
        batch = foveal.Batch.paged(meta(requests), table, q_indptr=meta(requests + 1))
        return batch if in_window_pool else self._shared(batch)

    @torch.compiler.disable
    def _warm_up(self, step: Step, kind: Hashable, **limits: int) -> None:
        parallel = get_parallel()
        ranks = max(1, parallel.tp_size * parallel.pp_size * parallel.dp_size // parallel.nnodes)
        device = self._unit_scale.device
        warm_up_once(step, self._limits | limits, kind, device, ranks, parallel.tp_rank)


def _grouped(
    layer: Any, caches: Any, sinks: Any, batch: foveal.Batch, longest: int, out: Any, q: Any,
    slots: Any, *new: Any,
) -> torch.Tensor:  # fmt: skip
    """Append any `new` keys and values, and attend."""
    if new:
        foveal.append_kv(caches, new, slots)
    window = layer.sliding_window_size
    return foveal.paged_attention(
        q, caches[0], caches[1], batch, softmax_scale=layer.scaling, softcap=layer.logit_cap,
        window=(window, 0) if window is not None and window >= 0 else None, sinks=sinks,
        max_q_len=longest, out=out,
    )  # fmt: skip


class GqaBackend(_Backend):
    def forward_extend(
        self, q: torch.Tensor, k: torch.Tensor | None, v: torch.Tensor | None, layer: Any,
        forward_batch: Any, save_kv_cache: bool = True, sinks: torch.Tensor | None = None,
        **keywords: Any,
    ) -> torch.Tensor:  # fmt: skip
        check_keywords(keywords)
        step, stored = self.forward_metadata, self.kv_layers.read(layer.layer_id)
        batch, slots = step.cached, forward_batch.out_cache_loc
        if not stored.owner:
            batch, slots = step.in_window_pool, step.window_slots[: len(slots)]
        caches = tuple(map(self._paged, stored.kv(), (layer.k_scale, layer.v_scale)))
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        new = (k, v) if save_kv_cache and k is not None and v is not None else ()
        if (seen := (layer.layer_id, len(new))) not in self._warm:
            kind = layouts(q, *new, slots, sinks, *stored.kv()), len(stored.key())
            options = layer.sliding_window_size, layer.logit_cap
            at_sizes = partial(self._at_sizes, layer, caches, sinks, (q, slots, *new))
            self._warm_up(at_sizes, (kind, options), longest=self._limits["tokens"])
            self._warm.add(seen)
        out = forward_batch._attn_output
        out = None if out is None else out.view(*q.shape[:2], layer.v_head_dim)
        return _grouped(layer, caches, sinks, batch, step.max_q_len, out, q, slots, *new).flatten(1)

    def _at_sizes(
        self, layer: Any, caches: Any, sinks: Any, tensors: tuple[torch.Tensor, ...], tokens: int,
        requests: int, longest: int,
    ) -> None:  # fmt: skip
        if longest <= tokens:
            rows = (resized(x, tokens) for x in tensors)
            batch = self._any_batch(requests, not self.kv_layers.read(layer.layer_id).owner)
            _grouped(layer, caches, sinks, batch, longest, None, *rows)

    forward_decode = forward_extend


def _expanded(
    layer: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, q_indptr: torch.Tensor,
    kv_indptr: torch.Tensor, causal: bool, with_lse: Any,
) -> Any:  # fmt: skip
    batch, scale = foveal.Batch.ragged(kv_indptr, q_indptr=q_indptr), layer.scaling
    return foveal.flash_attention(
        q, k, v, batch, softmax_scale=scale, causal=causal, return_lse=with_lse
    )


class MlaBackend(_Backend):
    """SGLang chooses for each step between absorbed attention and expanded keys, as for FA3."""

    needs_cpu_seq_lens = True  # for that choice

    def __init__(self, runner: Any) -> None:
        from sglang.srt.environ import envs
        from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

        super().__init__(runner)
        handlers.AttentionBackendRegistry.register(NAME, handlers.handle_attention_fa3)
        self._dtype = runner.model_config.dtype
        most_keys = max(envs.SGLANG_MAX_KV_CHUNK_CAPACITY.get(), self._limits["tokens"])
        for layer in layers_of(runner):
            kind = layer.tp_q_head_num, layer.qk_head_dim, layer.v_head_dim, runner.kv_cache_dtype
            if is_absorbed(layer):
                self._warm_up(self._absorbed_step(layer), kind)
            else:
                self._warm_up(self._expanded_step(layer), kind, keys=most_keys)

    def forward_extend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layer: Any, forward_batch: Any,
        save_kv_cache: bool = True, **keywords: Any,
    ) -> Any:  # fmt: skip
        check_keywords(keywords)
        step, q = self.forward_metadata, q.view(-1, layer.tp_q_head_num, layer.qk_head_dim)
        if is_absorbed(layer):
            slots = forward_batch.out_cache_loc if save_kv_cache else None
            return self._absorbed(layer, q, k, slots, step.cached).flatten(1)
        kv_indptr, is_prefix = step.q_indptr, bool(forward_batch.attn_attend_prefix_cache)
        if is_prefix:
            kv_indptr = forward_batch.prefix_chunk_cu_seq_lens[forward_batch.prefix_chunk_idx]
        elif forward_batch.mha_one_shot:
            kv_indptr = step.kv_indptr
        with_lse = bool(forward_batch.mha_return_lse)
        return _expanded(layer, q, k, v, step.q_indptr, kv_indptr, not is_prefix, with_lse)

    forward_decode = forward_extend

    def _absorbed(
        self, layer: Any, q: torch.Tensor, k: torch.Tensor, slots: torch.Tensor | None,
        batch: foveal.Batch,
    ) -> torch.Tensor:  # fmt: skip
        # SGLang's own writes to an FP8 latent cache have no scale, so these have none.
        cache = self._paged(self.kv_layers.read(layer.layer_id).key())
        if slots is not None:
            foveal.append_kv(cache, k, slots)
        return foveal.mla_decode(q, cache, batch, softmax_scale=layer.scaling)

    def _absorbed_step(self, layer: Any) -> Step:
        def step(tokens: int, requests: int) -> None:
            q, k = (
                meta(tokens, heads, layer.qk_head_dim, dtype=self._dtype)
                for heads in (layer.tp_q_head_num, 1)
            )
            self._absorbed(layer, q, k, meta(tokens, dtype=torch.int64), self._any_batch(requests))

        return step

    def _expanded_step(self, layer: Any) -> Step:
        heads, size, v_size = layer.tp_q_head_num, layer.qk_head_dim, layer.v_head_dim
        plain = size - self.kv_layers.layer(layer.layer_id).view.qk_rope_head_dim

        def step(tokens: int, requests: int, keys: int) -> None:
            q, k = (meta(rows, heads, size, dtype=self._dtype) for rows in (tokens, keys))
            v = meta(keys, heads, plain + v_size, dtype=self._dtype)[..., plain:]
            for causal, with_lse in (True, False), (True, True), (False, True):
                _expanded(layer, q, k, v, meta(requests + 1), meta(requests + 1), causal, with_lse)

        return step
