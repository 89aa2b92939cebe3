"""The absorbed MLA layer and the latent cache that `convert_deepseek` gives V3 and V3.2.

The latent keys are kept as bytes in transformers' own caches, which grow, crop and reorder them as
usual. A layer's "keys" are `[rows, 1, keys, bytes]` of latent keys. Its "values" hold the rest of
each key: the indexer's codes and their scale, and then MXFP4's scales.
"""

from typing import Any, NamedTuple

import torch
from transformers import QuantizedCache

from foveal.formats import HEAD_STEP, MAX_HEAD_SIZE, Quantized
from foveal.formats.base import FLOAT_DTYPES, RANKS, ROPE
from foveal.formats.ds_mla import RECORD, RECORD_LATENT
from foveal.formats.fp8 import FP8
from foveal.formats.half import BF16
from foveal.formats.indexer import INDEXER, INDEXER_SIZES, SCALE_BYTES
from foveal.formats.mxfp4 import MXFP4
from foveal.integrations.transformers._attention import check_mask, flash
from foveal.integrations.transformers._converted import ConvertedLayer
from foveal.integrations.transformers._mask import Mask, make_mask, packed, unsupported
from foveal.ops.batch import Batch
from foveal.ops.indexer import MAX_HEADS, MAX_K, select_keys
from foveal.ops.mla import mla_decode, sparse_mla
from foveal.ops.quantize import quantize

# Per-tensor FP8 is left out, because its one scale for the whole cache would need calibration.
FORMATS = BF16.name, RECORD.name, MXFP4.name
_ALIGNMENT = 16  # bytes


def _indexer_pages(x: torch.Tensor) -> torch.Tensor:
    return quantize(x, "fp8_indexer", scale_rule="exact").data


def _indexer_queries(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise `[tokens, heads, head dim]` to FP8, with a float32 scale per token and head.

    Each token is quantised as one page, so its heads' codes are contiguous. Only whole pages are
    viewed as another dtype, because Inductor cannot do that to every slice.
    """
    pages, codes = _indexer_pages(x).flatten(1), x.shape[1] * x.shape[2]
    scales = pages.view(torch.float32)[:, codes // SCALE_BYTES :]
    return pages.view(FP8.dtypes[0])[:, :codes].unflatten(1, x.shape[1:]), scales


class Stored(NamedTuple):
    """A layer's cache, or the part of it that one call adds."""

    keys: torch.Tensor
    others: torch.Tensor
    format: str
    indexer_size: int  # 0 without an indexer

    @classmethod
    def of(cls, latent: torch.Tensor, indexer: torch.Tensor | None, format: str) -> "Stored":
        """Encode latent keys and any indexer keys, each `[rows, tokens, width]`."""
        others = []
        if indexer is not None:
            pages = _indexer_pages(indexer.flatten(0, 1)[:, None])
            others.append(pages[:, 0].unflatten(0, indexer.shape[:2]))
        if format == BF16.name:
            keys = latent.bfloat16().view(torch.uint8)
        else:
            encoded: Any = quantize(latent, format)
            keys = encoded.data
            others += [encoded.scale] * (format == MXFP4.name)
        size = sum(part.shape[-1] for part in others)
        others.append(keys.new_zeros(*keys.shape[:2], -size % _ALIGNMENT * (indexer is not None)))
        indexer_size = 0 if indexer is None else indexer.shape[-1]
        return cls(keys[:, None], torch.cat(others, -1)[:, None], format, indexer_size)

    def appended_to(self, cache: Any, layer: int) -> "Stored":
        """Append these keys to a layer's cache, and return all that it then holds."""
        if isinstance(cache, QuantizedCache):
            raise ValueError(
                "the cache is a QuantizedCache, but a converted model quantises its own keys; pass"
                " a DynamicCache or a StaticCache, and choose with"
                " convert_deepseek(cache_format=...)"
            )
        held = cache.layers[layer].keys if layer < len(cache.layers) else None
        if held is not None and held.ndim == 4:
            if held.dtype != torch.uint8 or held.shape[3] != self.keys.shape[3]:
                raise ValueError(
                    f"the cache has keys of {held.shape[3]} x {held.dtype}, which are not this"
                    f" model's {self.format}; pass a new cache"
                )
        keys, others = cache.update(self.keys, self.others, layer)
        return Stored(keys, others, self.format, self.indexer_size)

    def latent_keys(self) -> torch.Tensor | Quantized:
        """The latent keys, as a paged cache with pages of one key."""
        data = _pages(self.keys)
        if self.format == BF16.name:
            return data.view(torch.bfloat16)
        at = self.indexer_size and self.indexer_size + SCALE_BYTES
        scale = _pages(self.others)[..., at:] if self.format == MXFP4.name else None
        return Quantized(data, scale, self.format)

    def indexer_keys(self) -> Quantized:
        """The indexer's keys, as a paged cache with pages of one key."""
        data = _pages(self.others)[..., : self.indexer_size + SCALE_BYTES]
        return Quantized(data, None, INDEXER.name)


def _pages(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, 1, x.shape[3])


# The attention layer.


Angles = tuple[torch.Tensor, torch.Tensor]  # cos and sin, [rows or 1, tokens, 1, ROPE / 2]


class LatentAttention(ConvertedLayer):
    """DeepSeek V3's or V3.2's attention layer as absorbed MLA."""

    def __init__(self, original: Any, format: str) -> None:
        _check_sizes(original, format)
        super().__init__(original, format)
        self.heads, self.rank = original.num_heads, original.kv_lora_rank
        self.head_sizes = [original.qk_nope_head_dim, original.v_head_dim]
        self.is_sparse = hasattr(original, "indexer")
        self.has_low_rank_q = original.q_lora_rank is not None
        self.is_interleaved = self.is_sparse or original.config.rope_interleave

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        position_embeddings: Angles,
        attention_mask: Any = None,
        cache: Any = None,
        past_key_values: Any = None,  # what transformers 5.17 calls the cache
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        self.check_call(keywords)
        cache = past_key_values if cache is None else cache
        mask = self._mask(attention_mask, hidden_states, cache, keywords)
        angles = tuple(x[..., None, : ROPE // 2] for x in position_embeddings)
        with torch.no_grad():
            heads = self._attend(hidden_states, angles, mask, cache)
        return self.o_proj(self.without_gradient(heads, hidden_states).flatten(2)), None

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
        if not mask.causal or mask.window is not None or mask.spans is not None:
            raise ValueError("the mask is not plainly causal; use the model without converting it")
        return packed(mask.on(hidden.device), keywords)

    def _attend(
        self: Any, hidden: torch.Tensor, angles: Angles, mask: Mask, cache: Any
    ) -> torch.Tensor:
        """Returns `[rows, tokens, heads, V's head dim]`."""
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

        to_key, to_value = _matrix_of(self).unflatten(0, (self.heads, -1)).split(self.head_sizes, 1)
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
        codes, scales = _indexer_queries(_partly_rotated(queries, angles).flatten(0, 1))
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


def _is_plain(projection: Any) -> bool:
    """Whether it is neither quantised nor wrapped."""
    return type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter


def _matrix_of(layer: Any) -> torch.Tensor:
    """The weight matrix of a layer's `kv_b_proj`. It is not cached, since it could go stale."""
    projection, like = layer.kv_b_proj, layer.kv_a_layernorm.weight
    if _is_plain(projection):
        return projection.weight
    return projection(torch.eye(len(like), dtype=like.dtype, device=like.device)).T


def _by_head(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """`[rows, tokens, heads, m]` times `[heads, m, n]`."""
    products = torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices)
    return products.transpose(0, 1).unflatten(0, x.shape[:2])


def _rotated(x: torch.Tensor, angles: Angles, is_interleaved: bool) -> torch.Tensor:
    """Apply RoPE. The pairs come out as two halves in either layout, which changes no score."""
    cos, sin = angles
    a, b = x.unflatten(3, (-1, 2)).unbind(4) if is_interleaved else x.chunk(2, 3)
    return torch.cat([torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)], 3)


def _partly_rotated(x: torch.Tensor, angles: Angles) -> torch.Tensor:
    """Apply RoPE to the indexer's heads, whose RoPE columns come first."""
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


# What a layer must be like to be converted.


def _check_sizes(layer: Any, cache_format: str) -> None:
    allowed: dict[str, Any] = {
        "kv_lora_rank": (RECORD_LATENT,) if cache_format == RECORD.name else RANKS,
        "qk_rope_head_dim": (ROPE,),
        "qk_nope_head_dim": range(HEAD_STEP, MAX_HEAD_SIZE - ROPE + 1, HEAD_STEP),
        "v_head_dim": range(HEAD_STEP, MAX_HEAD_SIZE + 1, HEAD_STEP),
    }
    if hasattr(layer, "indexer"):
        allowed["index_head_dim"] = tuple(size for size in INDEXER_SIZES if size >= ROPE)
        allowed["index_n_heads"] = range(1, MAX_HEADS + 1)
        allowed["index_topk"] = range(1, MAX_K + 1)
    for name, values in allowed.items():
        if (value := getattr(layer.config, name)) not in values:
            raise unsupported(
                f"config.{name} is {value}, and for cache_format={cache_format!r} Foveal has"
                f" kernels only for a value in {values}"
            )


@torch.no_grad()
def check_weights(name: str, layer: Any) -> None:
    projection, like = layer.kv_b_proj, layer.kv_a_layernorm.weight
    if like.is_meta or any(x.is_meta for x in projection.parameters()):
        raise unsupported(f"{name} has weights that are offloaded or not loaded")
    if like.dtype not in FLOAT_DTYPES:
        raise unsupported(f"{name} has dtype {like.dtype}, and Foveal takes {FLOAT_DTYPES}")
    matrix = _matrix_of(layer).data
    shape = [layer.num_heads * (layer.qk_nope_head_dim + layer.v_head_dim), layer.kv_lora_rank]
    if type(matrix) is not torch.Tensor or list(matrix.shape) != shape:
        raise unsupported(
            f"{name}.kv_b_proj is a {type(matrix).__name__} of shape {list(matrix.shape)}, and"
            f" Foveal needs all {shape} on one device"
        )
