"""DeepSeek V4's attention layer: one softmax over a window's keys and compressed ones.

The keys stay in transformers' own cache. The model's compressor makes the compressed ones, and
says which of them each token sees.
"""

from typing import Any

import torch

from foveal.formats import BF16, V4_WIDTH
from foveal.integrations.transformers._attention import check_mask
from foveal.integrations.transformers._converted import ConvertedLayer
from foveal.integrations.transformers._mask import Mask, packed, unsupported
from foveal.ops.mla import sparse_mla


class CompressedAttention(ConvertedLayer):
    def __init__(self, original: Any, format: str) -> None:
        if format != BF16.name:
            raise ValueError(
                f"cache_format is {format!r}, but DeepSeek V4 keeps transformers' own cache; pass"
                f" {BF16.name!r}"
            )
        if original.head_dim != V4_WIDTH:
            raise unsupported(
                f"config.head_dim is {original.head_dim}, and Foveal has kernels only for"
                f" {V4_WIDTH}",
                "eager",
            )
        super().__init__(original, format)
        self.sinks, self.compressor = original.sinks, original.compressor
        self.rope_layer_type, self.window = original.rope_layer_type, original.sliding_window

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        position_embeddings: dict[str, tuple[torch.Tensor, torch.Tensor]],
        position_ids: torch.Tensor,
        attention_mask: Any,
        cache: Any = None,
        past_key_values: Any = None,  # what transformers 5.17 calls the cache
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

        self.check_call(keywords)
        cache, hidden = past_key_values if cache is None else cache, hidden_states
        masks = attention_mask if isinstance(attention_mask, dict) else {}  # 5.17 has only one
        window_mask = masks.get("sliding_attention", attention_mask)
        mask = _checked(window_mask, hidden.device, keywords | {"position_ids": position_ids})
        cos, sin = position_embeddings[self.rope_layer_type]
        with torch.no_grad():
            low_q = self.q_a_norm(self.q_a_proj(hidden))
            q = self.q_b_norm(self.q_b_proj(low_q).unflatten(2, (-1, V4_WIDTH)))
            q = apply_rotary_pos_emb(q, cos, sin, 2)
            keys = apply_rotary_pos_emb(self.kv_norm(self.kv_proj(hidden))[:, None], cos, sin)
            if cache is not None:
                keys = cache.update(keys, keys, self.layer_idx)[0]
            mask.check_fits(q.shape[0], q.shape[1], keys.shape[2])
            extra = {}
            if self.compressor is not None:
                state = (masks["compression"], cache) if masks else (cache, self.layer_idx)
                found = self.compressor(hidden, low_q, position_ids, *state)
                extra = self._selected(*found, q.shape[1])
            out = sparse_mla(
                q.flatten(0, 1).bfloat16(), _slots(keys),
                mask.once("window", lambda: _window_slots(mask, self.window)),
                softmax_scale=self.scaling, sinks=self.sinks, **extra,
            )  # fmt: skip
            # The keys are also the values, so the output has their rotation, which this undoes.
            heads = apply_rotary_pos_emb(out.view(q.shape).to(q.dtype), cos, -sin, 2)
        groups = self.without_gradient(heads, hidden).reshape(
            *q.shape[:2], self.config.o_groups, -1
        )
        return self.o_b_proj(self.o_a_proj(groups).flatten(2)), None

    def _selected(
        self: Any, keys: torch.Tensor, seen: torch.Tensor | None, tokens: int
    ) -> dict[str, torch.Tensor]:
        """`sparse_mla`'s second cache. `seen` says whether a token sees a key.

        In transformers 5.17 it is a bias, which is 0 for those keys, or None for all.
        """
        rows, _, count, _ = keys.shape
        if not count:
            return {}
        if seen is None:
            seen = keys.new_ones(rows, tokens, count)
        elif seen.is_floating_point():
            seen = seen[:, 0] == 0
        most = self.config.index_topk if getattr(self.compressor, "indexer", None) else count
        best, columns = seen.float().topk(min(most, count), sorted=False)
        return {"extra_kv": _slots(keys), "extra_indices": _indices(columns, best > 0, count)}


def _checked(mask: Any, device: torch.device, keywords: dict[str, Any]) -> Mask:
    check_mask(mask)
    mask = packed(mask.on(device), keywords)
    if not mask.causal or mask.offsets is not None or mask.spans is not None:
        raise unsupported(
            "the mask is not causal, or packs sequences, which the compressor would mix; pass one"
            " sequence a row, or load the model again",
            "eager",
        )
    return mask


def _slots(keys: torch.Tensor) -> torch.Tensor:
    return keys.reshape(-1, V4_WIDTH).bfloat16()


def _indices(columns: torch.Tensor, is_seen: torch.Tensor, room: int) -> torch.Tensor:
    """Turn `[rows, tokens, k]` columns of rows of `room` keys into slots, with -1 for no key."""
    starts = torch.arange(len(columns), device=columns.device)[:, None, None] * room
    return torch.where(is_seen, starts + columns, -1).flatten(0, 1).int()


def _window_slots(mask: Mask, window: int) -> torch.Tensor:
    rows, _, _, room = mask.shape
    columns = mask.columns()[:, None] - torch.arange(window, device=mask.device)
    is_seen = (columns >= 0) & mask.kept()[:, columns.clamp_min(0)]
    return _indices(columns.expand(rows, -1, -1), is_seen, room)
