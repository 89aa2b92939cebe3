"""DeepSeek's attention layer as absorbed MLA, with the weights of the layer that it replaces."""

from typing import Any, NoReturn

import torch

from foveal.cache.batch import Batch
from foveal.formats import ROPE
from foveal.indexer.select import select_keys
from foveal.integrations.transformers._attention import check_keywords, check_mask, flash
from foveal.integrations.transformers._forms import make_mask
from foveal.integrations.transformers._mask import NAME, Mask
from foveal.integrations.transformers._sequences import packed
from foveal.integrations.transformers._storage import Stored, indexer_queries
from foveal.mla import mla_decode
from foveal.mla.sparse import sparse_mla

Angles = tuple[torch.Tensor, torch.Tensor]  # cos and sin, [rows or 1, tokens, 1, ROPE / 2]


class LatentAttention(torch.nn.Module):
    """It has the submodules of the original, under their names, so checkpoints do not change."""

    def __init__(self, original: Any, format: str) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        self.config, self.layer_idx, self.format = original.config, original.layer_idx, format
        self.scaling, self.training = original.scaling, original.training
        self.heads, self.rank = original.num_heads, original.kv_lora_rank
        self.head_sizes = [original.qk_nope_head_dim, original.v_head_dim]
        self.is_sparse = hasattr(original, "indexer")
        self.has_low_rank_q = original.q_lora_rank is not None
        self.is_interleaved = self.is_sparse or original.config.rope_interleave

    def extra_repr(self) -> str:
        return f"format={self.format!r}"

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        position_embeddings: Angles,
        attention_mask: Any = None,
        cache: Any = None,
        past_key_values: Any = None,  # what transformers 5.17 calls the cache
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        self._check_unchanged()
        check_keywords(keywords)
        if self.training and self.config.attention_dropout:
            raise ValueError("a converted model has no attention dropout; call model.eval()")
        cache = past_key_values if cache is None else cache
        mask = self._mask(attention_mask, hidden_states, cache, keywords)
        angles = tuple(x[..., None, : ROPE // 2] for x in position_embeddings)
        with torch.no_grad():
            heads = self._attend(hidden_states, angles, mask, cache)
        if torch.is_grad_enabled():
            heads = _WithoutGradient.apply(heads, hidden_states, *self.parameters())
        return self.o_proj(heads.flatten(2)), None

    def _check_unchanged(self: Any) -> None:
        if (name := self.config._attn_implementation) != NAME:
            raise ValueError(
                f"attn_implementation is {name!r}, but a converted model runs only {NAME!r}; set"
                f" that, or for {name!r} load the model again and do not convert it"
            )

    def _mask(self, mask: Any, hidden: torch.Tensor, cache: Any, keywords: dict[str, Any]) -> Mask:
        (rows, tokens, _), offsets = hidden.shape, keywords.get("cu_seq_lens_q")
        has_counts = self.is_sparse and torch.is_tensor(mask) and mask.ndim < 4
        if mask is None or (has_counts and offsets is not None):
            past = 0 if cache is None else cache.get_seq_length(self.layer_idx)
            room = tokens if cache is None else cache.get_mask_sizes(tokens, self.layer_idx)[0]
            mask = make_mask(rows, tokens, room, past, device=hidden.device)
        elif has_counts:
            mask = _from_counts(mask, tokens)
        check_mask(mask)
        if not mask.causal or mask.window is not None:
            raise ValueError("the mask is not plainly causal; use the model without converting it")
        return packed(mask.on(hidden.device), keywords)

    def _attend(
        self: Any, hidden: torch.Tensor, angles: Angles, mask: Mask, cache: Any
    ) -> torch.Tensor:
        """Returns `[rows, tokens, heads, value size]`."""
        low_q = self.q_a_layernorm(self.q_a_proj(hidden)) if self.has_low_rank_q else None
        q = self.q_proj(hidden) if low_q is None else self.q_b_proj(low_q)
        q, q_rope = q.unflatten(2, (self.heads, -1)).split([self.head_sizes[0], ROPE], 3)
        latent, k_rope = self.kv_a_proj_with_mqa(hidden).split([self.rank, ROPE], 2)
        latent = self.kv_a_layernorm(latent)
        q_rope = _rotated(q_rope, angles, self.is_interleaved).to(q.dtype)
        k_rope = _rotated(k_rope[:, :, None], angles, self.is_interleaved)[:, :, 0].to(q.dtype)
        # Among a prompt's own keys, heads of 192 and 128 take far less work than 576 and 512.
        is_expanded = not self.is_sparse and q.shape[1] > 1 and mask.is_prompt
        if cache is not None or not is_expanded:
            indexer_k = self._indexer_keys(hidden, angles) if self.is_sparse else None
            stored = Stored.of(torch.cat([latent, k_rope], 2), indexer_k, self.format)
            if cache is not None:
                stored = stored.appended_to(cache, self.layer_idx)
            mask.check_fits(q.shape[0], q.shape[1], stored.keys.shape[2])
        if is_expanded:
            expanded = self.kv_b_proj(latent).unflatten(2, (self.heads, -1))
            q, (k, v) = torch.cat([q, q_rope], 3), expanded.split(self.head_sizes, 3)
            for form in (*mask.others, mask):
                out = flash(q, k, v, form, k_rope, softmax_scale=self.scaling)
            return out

        to_key, to_value = matrix_of(self).unflatten(0, (self.heads, -1)).split(self.head_sizes, 1)
        absorbed = torch.cat([_by_head(q, to_key), q_rope], 3).bfloat16()
        if self.is_sparse:
            out = self._sparse(absorbed, stored, mask, hidden, low_q, angles)
        else:
            out = self._dense(absorbed, stored, mask)
        return _by_head(out.to(q.dtype), to_value.mT)

    def _dense(self, q: torch.Tensor, stored: Stored, mask: Mask) -> torch.Tensor:
        if mask.offsets is not None and q.shape[1] > 1:
            raise ValueError(
                "position_ids start again after keys in the cache, but a converted V3 packs only"
                " prompts; pass packed sequences with an empty cache"
            )
        table = mask.table()
        if table.order is not None:
            q = q.take_along_dim(table.order[..., None, None], 1)
        batch = Batch.paged(table.lengths, table.slots)
        out = mla_decode(q.flatten(0, 1), stored.latent_keys(), batch, softmax_scale=self.scaling)
        out = out.unflatten(0, q.shape[:2])
        if table.order is not None:
            out = out.take_along_dim(table.order.argsort(1)[..., None, None], 1)
        return out

    def _indexer_keys(self: Any, hidden: torch.Tensor, angles: Angles) -> torch.Tensor:
        keys = self.indexer.k_norm(self.indexer.wk(hidden))
        return _partly_rotated(keys[:, :, None], angles)[:, :, 0]

    def _sparse(
        self: Any,
        q: torch.Tensor,
        stored: Stored,
        mask: Mask,
        hidden: torch.Tensor,
        low_q: torch.Tensor,
        angles: Angles,
    ) -> torch.Tensor:
        indexer, table, count = self.indexer, mask.table(), self.config.index_topk
        queries = indexer.wq_b(low_q).unflatten(2, (-1, stored.indexer_size))
        codes, scales = indexer_queries(_partly_rotated(queries, angles).flatten(0, 1))
        # The model's constant factors are left out: they change no ranking.
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        weights = weights.flatten(0, 1).float() * scales
        slots = select_keys(
            codes, stored.indexer_keys(), weights, table.ends, count,
            starts=table.starts, block_table=table.slots,
        )  # fmt: skip
        out = sparse_mla(
            q.flatten(0, 1), stored.latent_keys(), slots,
            softmax_scale=self.scaling, lengths=table.ends - table.starts,
        )  # fmt: skip
        return out.unflatten(0, q.shape[:2])


class _WithoutGradient(torch.autograd.Function):
    """Makes a backward pass fail, which would otherwise leave out attention's share."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return heads.view_as(heads)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise RuntimeError("a converted model has no gradients; train it without convert_deepseek")


def _is_plain(projection: Any) -> bool:
    """Whether it is neither quantised nor wrapped."""
    return type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter


def matrix_of(layer: Any) -> torch.Tensor:
    """What a layer's `kv_b_proj` multiplies by. No copy is kept, which could go stale."""
    projection, like = layer.kv_b_proj, layer.kv_a_layernorm.weight
    if _is_plain(projection):
        return projection.weight
    return projection(torch.eye(len(like), dtype=like.dtype, device=like.device)).T


def _by_head(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """`[rows, tokens, heads, m]` times `[heads, m, n]`."""
    products = torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices)
    return products.transpose(0, 1).unflatten(0, x.shape[:2])


def _rotated(x: torch.Tensor, angles: Angles, is_interleaved: bool) -> torch.Tensor:
    """The pairs come out as two halves either way, which changes no score."""
    cos, sin = angles
    a, b = x.unflatten(3, (-1, 2)).unbind(4) if is_interleaved else x.chunk(2, 3)
    return torch.cat([torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)], 3)


def _partly_rotated(x: torch.Tensor, angles: Angles) -> torch.Tensor:
    """The indexer's heads have their RoPE part first."""
    return torch.cat([_rotated(x[..., :ROPE], angles, False), x[..., ROPE:]], 3)


def _from_counts(counts: Any, tokens: int) -> Mask:
    """Later versions of transformers give V3.2's layers no mask, but `[rows, room + 1]` counts.

    They are the real tokens before each position, up to the last live one. The room that is not
    yet used comes first, counted from below zero.
    """
    if (mask := getattr(counts, "_foveal_mask", None)) is None:
        rows, room = counts.shape[0], counts.shape[1] - 1
        unused, column = -counts[0, 0], torch.arange(room, device=counts.device)
        keep = (counts.diff() > 0)[:, (column + unused) % room] & (column < room - unused)
        mask = Mask((rows, 1, tokens, room), counts.device, True, None, room - unused, keep)
        mask.real = keep
        if not torch.compiler.is_compiling():
            counts._foveal_mask = mask  # for the other layers
    return mask
