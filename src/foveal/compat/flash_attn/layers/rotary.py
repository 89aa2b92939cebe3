"""`flash_attn.layers.rotary`: `apply_rotary` for packed tensors, and a module with its tables."""

from typing import Any

import torch

from foveal.compat._arguments import check_axes, in_callers_words, is_int, overwrite
from foveal.compat._flash import DENSE
from foveal.compat.flash_attn._prefill import unpacked
from foveal.compat.flash_attn.ops.triton.rotary import apply_rotary
from foveal.runtime import checks

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """Each pair of columns `(a, b)` as `(-b, a)`."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False
) -> torch.Tensor:
    """The rotation in the operands' own precision, by tables `[S, pairs]` or `[B, S, pairs]`."""
    if (width := 2 * cos.shape[-1]) > x.shape[-1]:
        raise ValueError(
            f"cos has shape {list(cos.shape)}, but a head has {x.shape[-1]} columns; pass at most"
            " one angle for each pair"
        )
    axis, part = -1 if interleaved else -2, x[..., :width]
    cos, sin = (torch.stack([t, t], axis).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    return torch.cat([part * cos + rotate_half(part, interleaved) * sin, x[..., width:]], -1)


def apply_rotary_emb(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cos_k: torch.Tensor | None = None,
    sin_k: torch.Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
    num_heads_q: int | None = None,
) -> torch.Tensor:
    """Rotate in place the q and k of `[B, S, 3, H, D]`, or of `[B, S, num_heads_q + 2 * Hk, D]`.

    The keys are rotated by `cos_k` and `sin_k`, if those are given.
    """
    is_stacked = getattr(qkv, "ndim", 5) != 4
    q, k, v = unpacked("qkv", qkv, DENSE) if is_stacked else _split_heads(qkv, num_heads_q)
    if num_heads_q is not None and num_heads_q != q.shape[2]:
        raise ValueError(f"num_heads_q is {num_heads_q}, but qkv has {q.shape[2]}; pass None")
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    with in_callers_words({"x": "qkv"}):
        q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    with in_callers_words({"cos": "cos_k", "sin": "sin_k"}):
        k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, torch.stack([q, k, v], 2) if is_stacked else torch.cat([q, k, v], 2))


def apply_rotary_emb_kv_(
    kv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
) -> torch.Tensor:
    """Rotate in place the k of `[B, S, 2, Hk, D]`."""
    k, v = unpacked("kv", kv, DENSE)
    with in_callers_words({"x": "kv"}):
        k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwrite(kv, torch.stack([k, v], 2))


def _split_heads(qkv: torch.Tensor, num_heads_q: Any) -> tuple[torch.Tensor, ...]:
    heads = qkv.shape[2]
    if not (is_int(num_heads_q) and 0 < num_heads_q <= heads and (heads - num_heads_q) % 2 == 0):
        raise ValueError(
            f"num_heads_q is {num_heads_q!r}, and qkv has {heads} heads; pass the number of query"
            " heads, after which come as many heads of k as of v"
        )
    kv_heads = (heads - num_heads_q) // 2
    return qkv.split([num_heads_q, kv_heads, kv_heads], 2)


class RotaryEmbedding(torch.nn.Module):
    """RoPE on the first `dim` columns, or with a `scale_base` XPos, which also scales q and k.

    Models subclass it and read its tables, so the private names are FlashAttention's too.
    """

    inv_freq: torch.Tensor
    scale: torch.Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, checks.finite_float("base", base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> torch.Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> torch.Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """Make the tables anew, unless they are long enough and can serve such a tensor."""
        kept = self._cos_cached
        is_alike = kept is not None and (kept.device, kept.dtype) == (device, dtype)
        if is_alike and seqlen <= self._seq_len_cached:
            return
        inv_freq = self.inv_freq
        if inv_freq.dtype != torch.float32:  # a cast of the model has rounded it
            inv_freq = self._compute_inv_freq(device)
        position = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = position * inv_freq.to(position.device)
        tables, gain = torch.stack([angles.cos(), angles.sin()]), torch.ones_like(angles)
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.to(angles) ** ((position - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / gain).to(dtype)
        self._cos_cached, self._sin_cached = (tables * gain).to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: torch.Tensor,
        kv: torch.Tensor | None = None,
        seqlen_offset: int | torch.Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Rotate in place the packed `qkv`, or beside `kv` the queries `[B, S, H, D]` and `kv`.

        `max_seqlen` is the length of the tables. A tensor of offsets needs it on the first call.
        """
        if kv is not None or not isinstance(qkv, torch.Tensor):
            check_axes("qkv", qkv, DENSE)
        if max_seqlen is None and is_int(seqlen_offset):
            max_seqlen = qkv.shape[1] + seqlen_offset  # type: ignore[assignment]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError(
                "max_seqlen is None, and seqlen_offset is no int; pass the number of positions"
            )
        of_q = of_k = self._cos_cached, self._sin_cached
        if self.scale is not None:
            of_k = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            arguments: Any = *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            return apply_rotary_emb_qkv_(qkv, *arguments)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
